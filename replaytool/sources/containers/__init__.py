"""Containers turn a file into named arrays, and give none of them a meaning."""

from replaytool.sources.containers import arrays, delimited, documents, pickled, tables
from replaytool.sources.containers.base import Container

NPZ = Container("npz", (".npz",), arrays.open_npz)
NPY = Container("npy", (".npy",), arrays.open_npy)
HDF5 = Container("hdf5", (".h5", ".hdf5", ".hdf"), arrays.open_hdf5)
PICKLE = Container("pickle", (".pkl", ".pickle", ".p", ".pk", ".pt", ".pth"), pickled.open_pickle)
CSV = Container("csv", (".csv", ".tsv"), delimited.open_csv)
PARQUET = Container("parquet", (".parquet", ".pq"), tables.open_parquet)
ARROW = Container("arrow", (".arrow", ".feather"), tables.open_arrow)
JSON = Container("json", (".json", ".jsonl", ".ndjson"), documents.open_json)

CONTAINERS = (NPZ, NPY, HDF5, PICKLE, CSV, PARQUET, ARROW, JSON)

"""General-purpose file types, such as npz, HDF5, pickle, CSV and JSON, opened as named arrays.

A container turns a file into a flat dict of arrays, with names such as `obs` or `data/actions`.
It does not decide what those arrays mean. `sources.infer` does that for users' own files, and
some library formats open their files through these containers too.

Each container's name is also a value of `--format`. Zarr is not listed here because a Zarr group
is a folder and not a single file; see `arrays.zarr_contents`.
"""

from replaytool.sources.containers import arrays, delimited, documents, pickled, tables
from replaytool.sources.containers.base import Container

NPZ = Container("npz", (".npz",), arrays.open_npz)
NPY = Container("npy", (".npy",), arrays.open_npy)
HDF5 = Container("hdf5", (".h5", ".hdf5", ".hdf"), arrays.open_hdf5)
PICKLE = Container(
    "pickle",
    (".pkl", ".pickle", ".p", ".pk", ".pt", ".pth", ".joblib", ".jbl"),
    pickled.open_pickle,
    compressions=(".gz", ".gzip", ".z", ".bz2", ".xz", ".lzma"),
)
CSV = Container("csv", (".csv", ".tsv"), delimited.open_csv)
PARQUET = Container("parquet", (".parquet", ".pq"), tables.open_parquet)
ARROW = Container("arrow", (".arrow", ".feather"), tables.open_arrow)
JSON = Container("json", (".json", ".jsonl", ".ndjson"), documents.open_json)

CONTAINERS = (NPZ, NPY, HDF5, PICKLE, CSV, PARQUET, ARROW, JSON)

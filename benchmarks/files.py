"""People's own files, beside only reading their arrays and writing those to disk."""

import os
import pickle
import statistics
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import MB, fresh, memory, report, timed_convert

BLOCK = 100_000


def block() -> dict[str, np.ndarray]:
    """A hundred episodes with the sizes of HalfCheetah."""
    random = np.random.default_rng(0)
    seen = random.standard_normal((BLOCK // 1000, 1001, 17), np.float32).cumsum(1)
    return {
        "state": seen[:, :-1].reshape(BLOCK, -1),
        "action": random.random((BLOCK, 6), np.float32),
        "reward": random.random(BLOCK, np.float32),
        "next_state": seen[:, 1:].reshape(BLOCK, -1),
        "done": np.arange(BLOCK) % 1000 == 999,
    }


def write(path: Path, steps: int) -> None:
    arrays, count = block(), steps // BLOCK
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name, rows in arrays.items():
                file[name] = np.resize(rows, (steps, *rows.shape[1:]))
    elif path.suffix == ".parquet":
        table = pa.table({name: as_column(rows) for name, rows in arrays.items()})
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(count):
                writer.write_table(table)
    elif path.suffix == ".csv":
        wide = {k: v for k, v in arrays.items() if v.ndim == 2}
        columns = {f"{k}_{n}": v[:, n] for k, v in wide.items() for n in range(v.shape[1])}
        table = pa.table(columns | {k: v for k, v in arrays.items() if k not in wide})
        pyarrow.csv.write_csv(pa.concat_tables([table] * count), path)
    else:
        whole = {name: np.concatenate([rows] * count) for name, rows in arrays.items()}
        saved = whole if "arrays" in path.name else list(zip(*whole.values(), strict=True))
        path.write_bytes(pickle.dumps(saved))


def as_column(rows: np.ndarray) -> pa.Array:
    if rows.ndim == 1:
        return pa.array(rows)
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def read_and_write(path: str, output: str) -> float:
    """Every array, a block at a time, into one file that is then synced."""
    began = time.perf_counter()
    with open(output, "wb") as target:
        if path.endswith(".h5"):
            with h5py.File(path) as file:
                for rows in file.values():
                    for start in range(0, len(rows), BLOCK):
                        target.write(rows[start : start + BLOCK])
        else:
            for batch in pq.ParquetFile(path).iter_batches(use_threads=False):
                for column in batch.columns:
                    flat = column.flatten() if hasattr(column, "flatten") else column
                    target.write(flat.to_numpy(zero_copy_only=False))
        target.flush()
        os.fsync(target.fileno())
    return time.perf_counter() - began


def unpickle(path: str) -> tuple[float, int]:
    began = time.perf_counter()
    with open(path, "rb") as file:
        pickle.load(file)
    return time.perf_counter() - began, memory("VmHWM")


def run(folder: Path) -> None:
    output = folder / "out.zarr"
    for label, name in (("HDF5", "a.h5"), ("Parquet", "a.parquet")):
        write(path := folder / name, 5 * 10**6)
        pairs = [
            (*fresh(timed_convert, path, output, {})[:2], fresh(read_and_write, path, folder / "x"))
            for _ in range(5)
        ]
        ours, peak, bare = map(statistics.median, zip(*pairs, strict=True))
        detail = f"{ours:.1f} s, {peak / MB:.0f} MB at the peak"
        report(f"{label}, share of reading and writing", bare / ours, least=0.5, detail=detail)
        path.unlink()
    for steps in (BLOCK, 10 * BLOCK):
        write(path := folder / "a.csv", steps)
        seconds, peak, _ = fresh(timed_convert, path, output, {})
        size = path.stat().st_size / MB
        report(f"CSV of {size:.0f} MB, peak MB", peak / MB, detail=f"{size / seconds:.0f} MB/s")
    for kind, steps in (("arrays", 5 * 10**6), ("tuples", 3 * BLOCK)):
        write(path := folder / f"{kind}.pkl", steps)
        (seconds, peak, _), size = fresh(timed_convert, path, output, {}), path.stat().st_size
        bare_seconds, bare_peak = fresh(unpickle, path)
        detail = (
            f"{seconds:.1f} s; `pickle.load` takes {bare_peak / size:.1f} and {bare_seconds:.1f} s"
        )
        what = f"pickle of {kind}, {size / MB:.0f} MB, memory in file sizes"
        report(what, peak / size, detail=detail)

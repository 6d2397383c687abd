"""Opening Parquet and Arrow files, and converting their columns to NumPy arrays.

LeRobot, Minari, RLlib and users' own tables are read through this module. pyarrow is an optional
dependency, so the functions that open a file take `extra`: the name of the replaytool extra to
suggest if pyarrow is missing.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaytool.errors import MissingExtraError, require
from replaytool.fields import Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders.exact import with_text_dtype
from replaytool.sources.decoders.pickles import loads
from replaytool.sources.decoders.rows import merged, rows_per_block
from replaytool.sources.errors import DamagedError, MalformedError, blaming, expecting
from replaytool.sources.files import File
from replaytool.versions import pyarrow_runs_pickles
from replaytool.wording import short_repr


def is_parquet(file: File) -> bool:
    return file.head.startswith(b"PAR1") or file.suffix == ".parquet"


@contextmanager
def open_parquet(file: File, extra: str) -> Iterator[Any]:
    """Open a file as a `ParquetFile`. Any exception in the block is reported against the file."""
    parquet = require("pyarrow.parquet", extra)
    _refuse_unsafe_pyarrow()
    with blaming(file), file.open_seekable() as stream:
        stream.seek(max(0, file.size - 4))
        if file.head.startswith(b"PAR1") and stream.read() not in (b"PAR1", b"PARE"):
            raise DamagedError(
                "it has no Parquet footer, so its writer may have been stopped early"
            )
        yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)


def record_batches(table: Any, groups: list[int] | None = None) -> Iterator[Any]:
    """Yield the rows of a `ParquetFile`, or of some of its row groups, in bounded batches."""
    numbers = range(table.num_row_groups) if groups is None else groups
    for number in numbers:
        group = table.metadata.row_group(number)
        row_bytes = group.total_byte_size // max(1, group.num_rows)
        if row_bytes > MAX_EXPANDED_BYTES:
            raise MalformedError(
                f"a row of {row_bytes:,} bytes is past the limit of 2 GiB",
                "Write the table with less data in each row",
            )
        size = min(rows_per_block(row_bytes), 8192)
        yield from table.iter_batches(size, row_groups=[number], use_threads=False)


@contextmanager
def open_batches(file: File, extra: str) -> Iterator[Iterator[Any]]:
    """Open an Arrow file or stream as an iterator of record batches.

    Any exception in the block is reported against the file.
    """
    ipc = require("pyarrow.ipc", extra)
    _refuse_unsafe_pyarrow()
    options = ipc.IpcReadOptions(use_threads=False)
    with blaming(file), file.open_seekable() as stream:
        if file.head.startswith(b"ARROW1"):
            reader = ipc.open_file(stream, options=options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(stream, options=options)
        yield map(_validated, batches)


def _refuse_unsafe_pyarrow() -> None:
    if pyarrow_runs_pickles():
        raise MissingExtraError(
            "The installed pyarrow is so old that it would run code from the files that it opens",
            remedy='Run: pip install "pyarrow>=14.0.1"',
        )


def _validated(batch: Any) -> Any:
    """Check a batch, because pyarrow trusts a file's offsets, and crashes on a wrong one."""
    batch.validate(full=True)
    return batch


def arrays(column: Any, field: Any, name: str) -> dict[str, Array]:
    """Convert a column to NumPy arrays, keyed by `name`, or by `name/member` for a struct.

    Nested lists become axes. Text and bytes become arrays of objects. `field` is the column's Arrow
    field, whose metadata may give the shape of a row.
    """
    import pyarrow as pa

    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_struct(column.type):
        members = zip(column.type, column.flatten(), strict=True)
        return merged(arrays(values, member, f"{name}/{member.name}") for member, values in members)
    shape = [len(column)]
    while isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = column.value_lengths().to_numpy(zero_copy_only=False)
        if column.null_count or (lengths != lengths[:1]).any():
            raise MalformedError(
                f"the rows of {short_repr(name)} differ in length",
                "Pad them to one length, or remove the column",
            )
        shape.append(int(lengths[0]) if len(lengths) else 0)
        column = column.flatten()
        column = getattr(column, "storage", column)
    if column.null_count:
        raise MalformedError(
            f"the column {short_repr(name)} has missing values",
            "Fill them in, or remove the column",
        )
    values = np.asarray(column.to_numpy(zero_copy_only=False))
    with expecting("a column of tensors"):
        return {name: values.reshape(shape[0], *(_stated_shape(field) or shape[1:]))}


def row_arrays(batch: Any, number: int) -> dict[str, Any]:
    """Return one row of a batch by column. Lists become arrays that keep the column's dtype."""
    row: dict[str, Any] = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        cell = column[number]
        values = getattr(cell, "values", None)
        if not hasattr(values, "type"):
            row[field.name] = cell.as_py()
            continue
        for name, leaf in arrays(values, field, field.name).items():
            row[name] = with_text_dtype(leaf)
    return row


def _stated_shape(field: Any) -> list[int]:
    """Return the shape that was recorded for a column of flattened tensors, or an empty list."""
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        stated = metadata[b"ARROW:extension:metadata"]
        if stated.startswith(b"\x80"):  # a pickle
            return list(loads(stated))
        return list(json.loads(stated))
    if shape := getattr(field.type, "shape", None):  # if Ray is imported, the type is Ray's own
        return list(shape)
    return [int(size) for size in metadata.get(b"shape", b"").split(b",") if size]

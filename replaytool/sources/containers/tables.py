"""Parquet and Arrow files."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaytool.sources.containers import cells
from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.spill import Cells, spilled
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import arrow
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File


@contextmanager
def open_parquet(file: File, hints: ReadHints) -> Iterator[Contents]:
    with (
        arrow.open_parquet(file, "tables") as table,
        _contents(arrow.record_batches(table), hints) as contents,
    ):
        yield contents


@contextmanager
def open_arrow(file: File, hints: ReadHints) -> Iterator[Contents]:
    with arrow.open_batches(file, "tables") as batches, _contents(batches, hints) as contents:
        yield contents


@contextmanager
def _contents(batches: Iterator[Any], hints: ReadHints) -> Iterator[Contents]:
    batches = itertools.islice(filter(len, batches), 1 if hints.is_glance else None)
    if (first := next(batches, None)) is None:
        raise MalformedError("has no rows")
    if len(set(first.schema.names)) < first.num_columns:
        raise MalformedError("has two columns of one name", "Rename one")
    batches = itertools.chain([first], batches)
    steps = [first[name] for name in first.schema.names if hints.is_step_data(name)]
    if steps and all(map(_is_ragged, steps)):  # each row is an episode
        yield _episodes(batches, hints)
        return
    with spilled(map(_block, batches)) as contents:
        yield contents


def _is_ragged(column: Any) -> bool:
    lengths = getattr(column, "value_lengths", None)
    return lengths is not None and len(lengths().drop_null().unique()) > 1


def _episodes(batches: Iterator[Any], hints: ReadHints) -> Contents:
    rows: list[dict[str, Any]] = []
    size = 0
    for batch in batches:
        size += batch.nbytes
        rows += (arrow.row_arrays(batch, number) for number in range(len(batch)))
    return Contents(arrays_in(rows, size, hints))


def _block(batch: Any) -> dict[str, Cells]:
    block: dict[str, Cells] = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if not field.name.startswith("__index_level_"):  # the index of pandas
            block |= _leaves(column, field, field.name)
    return block


def _leaves(column: Any, field: Any, name: str) -> dict[str, Cells]:
    import pyarrow as pa

    count = len(column)
    if pa.types.is_struct(column.type):
        members = zip(column.type, column.flatten(), strict=True)
        parts = (_leaves(values, member, f"{name}/{member.name}") for member, values in members)
        return {key: leaf for part in parts for key, leaf in part.items()}
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count == count:
        return {name: Cells(count)}
    gaps = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    try:
        found = arrow.arrays(column if gaps is None else column.drop_null(), field, name)
    except MalformedError:
        return {name: Cells(count, problem="lists that differ in length, or have gaps")}
    leaves = {}
    for key, values in found.items():
        if values.dtype.hasobject and isinstance(next(values.flat, None), str):
            values = values.astype(str)
            if values.ndim == 1 and (lists := cells.lists(values.tolist())) is not None:
                values = lists
        if values.dtype.kind not in "biufU" or not values.size:
            leaves[key] = Cells(count, problem=f"values of the type {column.type}")
        else:
            leaves[key] = Cells.around(gaps, values)
    return leaves

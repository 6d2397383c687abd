"""The containers for Parquet and Arrow (Feather) tables.

Usually each row is a step. Each column then becomes an array, through the temporary file of
`spill`, and a struct column gives one array for each member. If the observations, actions and
rewards are all lists whose lengths vary, each row is an episode instead, and the whole table is
loaded and passed to `trees`.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaytool.sources.containers import cells
from replaytool.sources.containers.base import NOTHING_TO_CONVERT, Contents, ReadHints
from replaytool.sources.containers.quoting import quoted, shortened
from replaytool.sources.containers.spill import Cells, spill_columns
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import arrow
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File


@contextmanager
def open_parquet(file: File, hints: ReadHints) -> Iterator[Contents]:
    with (
        arrow.open_parquet(file, "tables") as table,
        _open_table(arrow.record_batches(table), hints) as contents,
    ):
        yield contents


@contextmanager
def open_arrow(file: File, hints: ReadHints) -> Iterator[Contents]:
    with arrow.open_batches(file, "tables") as batches, _open_table(batches, hints) as contents:
        yield contents


@contextmanager
def _open_table(batches: Iterator[Any], hints: ReadHints) -> Iterator[Contents]:
    """Turn Arrow record batches into arrays. The first batch shows whether rows are episodes."""
    batches = itertools.islice(filter(len, batches), 1 if hints.is_preview else None)
    first = next(batches, None)
    if first is None:
        raise MalformedError("the table has no rows", NOTHING_TO_CONVERT)
    if repeated := [name for name, count in Counter(first.schema.names).items() if count > 1]:
        cause = f"the table has two columns called {quoted(repeated[0])}"
        raise MalformedError(cause, "Rename one of them")
    batches = itertools.chain([first], batches)
    step_columns = [first[name] for name in first.schema.names if hints.is_step_data(name)]
    if step_columns and all(map(_is_ragged, step_columns)):
        yield _load_episode_rows(batches, hints)
        return
    with spill_columns(map(_parse_batch, batches)) as contents:
        yield contents


def _is_ragged(column: Any) -> bool:
    """Return whether a column holds lists of different lengths."""
    value_lengths = getattr(column, "value_lengths", None)
    return value_lengths is not None and len(value_lengths().drop_null().unique()) > 1


def _load_episode_rows(batches: Iterator[Any], hints: ReadHints) -> Contents:
    """Load a table in which each row is an episode."""
    rows: list[dict[str, Any]] = []
    size = 0
    for batch in batches:
        size += batch.nbytes
        rows.extend(arrow.row_arrays(batch, number) for number in range(len(batch)))
    return Contents(arrays_in(rows, size, hints))


def _parse_batch(batch: Any) -> dict[str, Cells]:
    """Return the cells of every column of a record batch, apart from the index of pandas."""
    block: dict[str, Cells] = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if not field.name.startswith("__index_level_"):
            block |= _parse_column(column, field, field.name)
    return block


def _parse_column(column: Any, field: Any, name: str) -> dict[str, Cells]:
    """Return the cells of an Arrow column by name. A struct has an entry for each member."""
    import pyarrow as pa

    parsed: dict[str, Cells] = {}
    if pa.types.is_struct(column.type):
        for member, member_column in zip(column.type, column.flatten(), strict=True):
            parsed |= _parse_column(member_column, member, f"{name}/{member.name}")
        return parsed
    count = len(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count == count:
        return {name: Cells(count)}
    gaps = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    try:
        arrays = arrow.arrays(column if gaps is None else column.drop_null(), field, name)
    except MalformedError:
        return {name: Cells(count, problem="lists that differ in length or have missing items")}
    for key, values in arrays.items():
        if values.dtype.hasobject and isinstance(next(values.flat, None), str):
            values = values.astype(str)
            lists = cells.parse_lists(values.tolist()) if values.ndim == 1 else None
            if lists is not None:
                values = lists
        if values.dtype.kind not in "biufU" or not values.size:
            problem = f"values of the unsupported type {shortened(str(column.type))}"
            parsed[key] = Cells(count, problem=problem)
        else:
            parsed[key] = Cells.from_filled(gaps, values)
    return parsed

"""The containers for Parquet and Arrow (Feather) tables.

Usually each row is a step. Each column then becomes an array, through the temporary file of
`spill`, and a struct column gives one array for each member. If the observations, actions and
rewards are all lists whose lengths vary, each row is an episode instead, and the whole table is
loaded and passed to `trees`.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from replaytool.sources.containers import cells
from replaytool.sources.containers.base import NOTHING_TO_CONVERT, Contents, ReadHints
from replaytool.sources.containers.encoded import decoded, is_image_file
from replaytool.sources.containers.quoting import quoted, shortened
from replaytool.sources.containers.spill import MIXED, Cells, spill_columns
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import arrow, exact
from replaytool.sources.decoders.views import problem_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File


@contextmanager
def _parquet_batches(file: File) -> Iterator[Iterator[Any]]:
    with arrow.open_parquet(file, "tables") as table:
        yield arrow.record_batches(table)


def open_parquet(file: File, hints: ReadHints) -> AbstractContextManager[Contents]:
    return _open_table(lambda: _parquet_batches(file), hints)


def open_arrow(file: File, hints: ReadHints) -> AbstractContextManager[Contents]:
    return _open_table(lambda: arrow.open_batches(file, "tables"), hints)


@contextmanager
def _open_table(
    open_batches: Callable[[], AbstractContextManager[Iterator[Any]]], hints: ReadHints
) -> Iterator[Contents]:
    """Open a table as arrays. Text that is lists in only some batches is read again, as text."""
    with ExitStack() as stack:

        def read(text_names: Collection[str]) -> Contents:
            batches = stack.enter_context(open_batches())
            return stack.enter_context(_read_table(batches, hints, text_names))

        contents = read(())
        problems = {name: problem_of(rows) or "" for name, rows in contents.items()}
        if mixed := [name for name, problem in problems.items() if problem == MIXED]:
            contents = read(mixed)
        yield contents


@contextmanager
def _read_table(
    batches: Iterator[Any], hints: ReadHints, text_names: Collection[str]
) -> Iterator[Contents]:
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
    with spill_columns(_parse_batch(batch, text_names) for batch in batches) as contents:
        yield decoded(contents)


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
    return arrays_in(rows, size, hints)


def _parse_batch(batch: Any, text_names: Collection[str]) -> dict[str, Cells]:
    """Return the cells of every column of a record batch, apart from the index of pandas."""
    block: dict[str, Cells] = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if not field.name.startswith("__index_level_"):
            block |= _parse_column(column, field, field.name, text_names)
    return block


def _parse_column(
    column: Any, field: Any, name: str, text_names: Collection[str]
) -> dict[str, Cells]:
    """Return the cells of an Arrow column by name. A struct has an entry for each member.

    Text is parsed as lists of numbers if it can be, unless the column is one of `text_names`.
    """
    import pyarrow as pa

    parsed: dict[str, Cells] = {}
    if pa.types.is_struct(column.type):
        if [member.name for member in column.type] == ["bytes", "path"]:
            files = column.flatten()[0]  # Hugging Face's datasets save an image in this way
            if column.null_count == len(column):
                return parsed
            if any(map(is_image_file, files.drop_null()[:1].to_pylist())):
                return _parse_column(files, column.type[0], name, text_names)
        for member, member_column in zip(column.type, column.flatten(), strict=True):
            parsed |= _parse_column(member_column, member, f"{name}/{member.name}", text_names)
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
        first = next(values.flat, None)
        if isinstance(first, str):
            may_be_lists = values.ndim == 1 and key not in text_names
            lists = cells.parse_lists(values.tolist()) if may_be_lists else None
            values = exact.with_text_dtype(values) if lists is None else lists
        is_images = isinstance(first, bytes) and any(map(is_image_file, values.flat))
        is_supported = values.dtype.kind in "biufMm" or isinstance(first, str) or is_images
        if not is_supported or not values.size:
            problem = f"values of the unsupported type {shortened(str(column.type))}"
            parsed[key] = Cells(count, problem=problem)
        else:
            parsed[key] = Cells.from_filled(gaps, values)
    return parsed

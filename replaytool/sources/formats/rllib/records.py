"""Reads RLlib's JSON and Parquet files into batches of steps.

A record is one line of JSON or one row of Parquet. It holds a whole batch, a chunk of an episode,
or a single transition, and single transitions are gathered into batches here. A record that cannot
be read gives a `Bad` event that says where it is, and reading continues after it. The RLlib format
iterates over one `Records` object for each worker's files.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from replaytool.errors import require
from replaytool.fields import BLOCK_BYTES
from replaytool.sources.base import Bad
from replaytool.sources.decoders import arrow, pickles
from replaytool.sources.decoders.text import numbered_lines, parse_line
from replaytool.sources.errors import MalformedError, bad, expecting, explained
from replaytool.sources.files import File
from replaytool.sources.formats.rllib.batches import (
    DEFAULT_POLICY,
    SCALARS,
    STRUCTURE,
    Batch,
    from_chunk,
    from_columns,
)
from replaytool.sources.formats.rllib.columns import Columns, NotANumberError
from replaytool.sources.formats.rllib.packing import is_packed
from replaytool.version_errors import is_version_error

Item: TypeAlias = Batch | Bad
Table: TypeAlias = list[tuple[int, dict[str, Any]]]  # single transitions, with their line numbers

_WHAT = "an RLlib record"
_MAX_TABLE_ROWS = 4096


class Records:
    """An iterable over the batches in one worker's files, each with the file that it is from.

    `square_columns` is the user's option of that name, which `Columns` explains. If `looks_ahead`
    is set, the files may be read a second time to interpret such a column. `columns` has the
    `Columns` of each policy that has been read so far.
    """

    def __init__(
        self, files: Sequence[File], square_columns: str | None, looks_ahead: bool = True
    ) -> None:
        self.columns: dict[str, Columns] = {}
        self._files = files
        self._square_columns = square_columns
        self._looks_ahead = looks_ahead

    def __iter__(self) -> Iterator[tuple[File, Item]]:
        for file in self._files:
            try:
                # An empty file is not an error here: it just has no records.
                impostor = file.impostor() if file.size else None
                if impostor:
                    raise bad(file, *impostor)
                items = (
                    self._read_parquet(file) if arrow.is_parquet(file) else self._read_json(file)
                )
                for item in items:
                    yield file, item
            except Exception as error:
                yield file, Bad(str(explained(file, error)))

    def _reader(self, policy: str) -> Columns:
        """Return the object that converts a policy's columns to arrays."""
        if policy not in self.columns:
            look_ahead = partial(self._look_ahead, policy) if self._looks_ahead else None
            self.columns[policy] = Columns(self._square_columns, look_ahead)
        return self.columns[policy]

    def _look_ahead(self, policy: str, name: str) -> bool | None:
        """Return whether a column has one list for each Tuple member, or None if no line shows."""
        second_pass = Records(self._files, None, looks_ahead=False)
        is_by_member = second_pass._reader(policy).is_by_member
        for _ in second_pass:
            if name in is_by_member:
                return is_by_member[name]
        return None

    def _batches(self, record: Mapping[str, Any]) -> list[Batch]:
        """Return a batch for each policy in a record that holds whole columns."""
        by_policy = record.get("policy_batches")
        if by_policy is None:
            by_policy = {DEFAULT_POLICY: record}
        batches: list[Batch] = []
        for policy, columns in by_policy.items():
            if columns is not None:
                batches += from_columns(columns, policy, self._reader(policy))
        return batches

    def _read_json(self, file: File) -> Iterator[Item]:
        """Yield the batches in a file whose lines are whole batches or single transitions."""
        fast_json = require("orjson", "rllib")
        table: Table = []
        table_bytes = 0
        for number, text in numbered_lines(file):
            try:
                with expecting(_WHAT):
                    record = _unwrapped(_parse(fast_json, text))
                    is_row = _is_transition(record)
                    items: Sequence[Item] = [] if is_row else self._batches(record)
            except Exception as error:
                is_row = False
                items = [Bad(str(explained(file, error, f", line {number}")))]
            is_full = table_bytes >= BLOCK_BYTES or len(table) >= _MAX_TABLE_ROWS
            if table and (not is_row or is_full or record.keys() != table[0][1].keys()):
                yield from self._table_batches(file, table)
                table = []
                table_bytes = 0
            if is_row:
                table.append((number, record))
                table_bytes += len(text)
            yield from items
        if table:
            yield from self._table_batches(file, table)

    def _table_batches(self, file: File, transitions: Table) -> Iterator[Item]:
        """Yield gathered transitions as one batch, or as several around any invalid lines."""
        pending = [transitions]  # a stack, with the earliest lines on top
        while pending:
            table = pending.pop()
            if not table:
                continue
            columns = {key: [record[key] for _, record in table] for key in table[0][1]}
            try:
                yield from self._transitions(columns)
            except Exception as error:
                if isinstance(error, NotANumberError) and error.row:
                    pending += table[error.row :], table[: error.row]
                elif (
                    isinstance(error, NotANumberError) or len(table) == 1 or is_version_error(error)
                ):
                    yield Bad(str(explained(file, error, f", line {table[0][0]}")))
                    pending.append(table[1:])
                else:  # halve the table, to find the line that is at fault
                    middle = len(table) // 2
                    pending += table[middle:], table[:middle]

    def _read_parquet(self, file: File) -> Iterator[Item]:
        """Yield the batches in a file whose rows are chunks, batches or single transitions."""
        with arrow.open_parquet(file, "rllib") as table:
            schema = table.schema_arrow
            # A row is a single transition if a column such as the rewards has no lists in it.
            scalar = next((schema.field(key) for key in SCALARS if key in schema.names), None)
            is_flat = scalar is not None and not scalar.type.num_fields
            row = 0
            for rows in arrow.record_batches(table):
                if is_flat and "type" not in schema.names:
                    columns = {f.name: _arrow_column(rows.column(f.name), f) for f in schema}
                    yield from self._transitions(columns)
                    continue
                for record in rows.to_pylist():
                    row += 1
                    try:
                        yield from self._row_batches(record)
                    except Exception as error:
                        yield Bad(str(explained(file, error, f", row {row}")))

    @expecting(_WHAT)
    def _transitions(self, columns: Mapping[str, Any]) -> list[Batch]:
        """Return the batch in columns that have one item for each transition."""
        reader = self._reader(DEFAULT_POLICY)
        return list(from_columns(columns, DEFAULT_POLICY, reader, by_row=True))

    @expecting(_WHAT)
    def _row_batches(self, record: Mapping[str, Any]) -> list[Batch]:
        """Return the batches in a Parquet row that holds a chunk or whole columns."""
        if chunk := record.get("item"):
            return list(from_chunk(chunk, self._reader(DEFAULT_POLICY)))
        return self._batches(_unwrapped(record))


def _parse(fast_json: Any, text: bytes) -> Any:
    """Parse a line of JSON, with the fast parser if it accepts the line."""
    try:
        return fast_json.loads(text)
    except ValueError:
        return parse_line(text)  # which accepts the bare NaN and Infinity that RLlib may write


def _unwrapped(record: Any) -> Any:
    """Return a record without the `{"value": ...}` that some versions of Ray put around it."""
    if set(record) != {"value"}:
        return record
    return json.loads(record["value"]) if isinstance(record["value"], str) else record["value"]


def _is_transition(record: Mapping[str, Any]) -> bool:
    """Return whether a record is a single transition, rather than a batch of them."""
    if "type" in record or not record.keys() & SCALARS:
        return False
    first = next(record[key] for key in SCALARS if key in record)
    return not isinstance(first, list) and not is_packed(first)


def _arrow_column(values: Any, field: Any) -> Any:
    """Return an Arrow column as an array, a dict of arrays, or a list of unpickled values.

    Return None if it holds only nulls, or is an extra column that cannot be made into an array.
    """
    kind = (field.metadata or {}).get(b"ARROW:extension:name") or str(field.type).encode()
    if b"arrow_pickled_object" in kind:
        return [pickles.loads(cell) for cell in getattr(values, "storage", values).to_pylist()]
    try:
        arrays = {} if kind == b"null" else arrow.arrays(values, field, field.name)
    except MalformedError:
        if field.name in STRUCTURE:
            raise
        return None
    nested = {path.removeprefix(f"{field.name}/"): leaf for path, leaf in arrays.items()}
    return arrays.get(field.name, nested or None)

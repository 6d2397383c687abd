"""Reading RLlib's files: lines of JSON, and rows of Parquet."""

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
from replaytool.sources.formats.rllib.columns import Columns, OddValueError
from replaytool.sources.formats.rllib.packing import is_packed
from replaytool.version_errors import is_version_error

Item: TypeAlias = Batch | Bad
Table: TypeAlias = list[tuple[int, dict[str, Any]]]  # single transitions, with their lines

_WHAT = "a record of RLlib's"
_MAX_TABLE_ROWS = 4096


class Records:
    """The batches of one worker's files. `told` is the user's reading of square columns."""

    def __init__(self, files: Sequence[File], told: str | None, looks_ahead: bool = True) -> None:
        self.columns: dict[str, Columns] = {}
        self._files, self._told, self._looks_ahead = files, told, looks_ahead

    def __iter__(self) -> Iterator[tuple[File, Item]]:
        for file in self._files:
            try:
                if file.size and (impostor := file.impostor()):
                    raise bad(file, *impostor)
                for item in self._parquet(file) if arrow.is_parquet(file) else self._json(file):
                    yield file, item
            except Exception as error:
                yield file, Bad(str(explained(file, error)))

    def _reader(self, policy: str) -> Columns:
        if policy not in self.columns:
            look_ahead = partial(self._shown_by_any_line, policy) if self._looks_ahead else None
            self.columns[policy] = Columns(self._told, look_ahead)
        return self.columns[policy]

    def _shown_by_any_line(self, policy: str, name: str) -> bool | None:
        scout = Records(self._files, None, looks_ahead=False)
        known = scout._reader(policy).is_by_member
        return next((known[name] for _ in scout if name in known), None)

    def _batches(self, record: Mapping[str, Any]) -> list[Batch]:
        by_policy = record.get("policy_batches")
        return [
            batch
            for policy, columns in (
                {DEFAULT_POLICY: record} if by_policy is None else by_policy
            ).items()
            if columns is not None
            for batch in from_columns(columns, policy, self._reader(policy))
        ]

    def _json(self, file: File) -> Iterator[Item]:
        """Lines are whole batches, or single transitions that are gathered into batches here."""
        table: Table = []
        size, fast_json = 0, require("orjson", "rllib")
        for number, text in numbered_lines(file):
            try:
                with expecting(_WHAT):
                    record = _unwrapped(_parse(fast_json, text))
                    is_row = _is_transition(record)
                    items: Sequence[Item] = [] if is_row else self._batches(record)
            except Exception as error:
                is_row, items = False, [Bad(str(explained(file, error, f", line {number}")))]
            is_full = size >= BLOCK_BYTES or len(table) >= _MAX_TABLE_ROWS
            if table and (not is_row or is_full or record.keys() != table[0][1].keys()):
                yield from self._table(file, table)
                table, size = [], 0
            if is_row:
                table.append((number, record))
                size += len(text)
            yield from items
        if table:
            yield from self._table(file, table)

    def _table(self, file: File, whole: Table) -> Iterator[Item]:
        coming = [whole]
        while coming:
            if not (table := coming.pop()):
                continue
            columns = {key: [record[key] for _, record in table] for key in table[0][1]}
            try:
                yield from self._transitions(columns)
            except Exception as error:
                if isinstance(error, OddValueError) and error.row:
                    coming += table[error.row :], table[: error.row]
                elif isinstance(error, OddValueError) or len(table) == 1 or is_version_error(error):
                    yield Bad(str(explained(file, error, f", line {table[0][0]}")))
                    coming.append(table[1:])
                else:  # halve it, to find the line at fault
                    coming += table[len(table) // 2 :], table[: len(table) // 2]

    def _parquet(self, file: File) -> Iterator[Item]:
        """Rows are chunks of episodes, whole batches, or single transitions."""
        with arrow.open_parquet(file, "rllib") as table:
            schema, row = table.schema_arrow, 0
            counted = next((schema.field(key) for key in SCALARS if key in schema.names), None)
            is_flat = counted is not None and not counted.type.num_fields
            for rows in arrow.record_batches(table):
                if is_flat and "type" not in schema.names:
                    columns = {f.name: _arrow_column(rows.column(f.name), f) for f in schema}
                    yield from self._transitions(columns)
                    continue
                for record in rows.to_pylist():
                    row += 1
                    try:
                        yield from self._row(record)
                    except Exception as error:
                        yield Bad(str(explained(file, error, f", row {row}")))

    @expecting(_WHAT)
    def _transitions(self, columns: Mapping[str, Any]) -> list[Batch]:
        reader = self._reader(DEFAULT_POLICY)
        return list(from_columns(columns, DEFAULT_POLICY, reader, by_row=True))

    @expecting(_WHAT)
    def _row(self, record: Mapping[str, Any]) -> list[Batch]:
        if chunk := record.get("item"):
            return list(from_chunk(chunk, self._reader(DEFAULT_POLICY)))
        return self._batches(_unwrapped(record))


def _parse(fast_json: Any, text: bytes) -> Any:
    try:
        return fast_json.loads(text)
    except ValueError:
        return parse_line(text)  # which accepts the bare NaN and Infinity that RLlib may write


def _unwrapped(record: Any) -> Any:
    if set(record) != {"value"}:
        return record
    return json.loads(record["value"]) if isinstance(record["value"], str) else record["value"]


def _is_transition(record: Mapping[str, Any]) -> bool:
    if "type" in record or not record.keys() & SCALARS:
        return False
    first = next(record[key] for key in SCALARS if key in record)
    return not isinstance(first, list) and not is_packed(first)


def _arrow_column(values: Any, field: Any) -> Any:
    """None for a column that holds nothing, or nothing that can be an array."""
    kind = (field.metadata or {}).get(b"ARROW:extension:name") or str(field.type).encode()
    if b"arrow_pickled_object" in kind:
        return [pickles.loads(cell) for cell in getattr(values, "storage", values).to_pylist()]
    try:
        found = {} if kind == b"null" else arrow.arrays(values, field, field.name)
    except MalformedError:
        if field.name in STRUCTURE:
            raise
        return None
    nested = {path.removeprefix(f"{field.name}/"): leaf for path, leaf in found.items()}
    return found.get(field.name, nested or None)

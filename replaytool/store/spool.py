"""Collecting episodes of unknown length, several at a time, in bounded memory.

Nobody knows where an episode will lie in the store until those before it are finished. So its
bytes first go to a spool file, and only their places are remembered.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import ArgumentError, ReplayError
from replaytool.fields import Array, Coded, is_observation
from replaytool.layout.checksums import crc32c
from replaytool.layout.shards import as_bytes
from replaytool.schema import TEXT, Schema, Values, difference, kinds_of, schema_of
from replaytool.store import disk
from replaytool.store.parts import ZEROS, Part, Table
from replaytool.store.text import Vocabulary

MAX_BUFFERED_BYTES = 8 << 20
_WRITE_BYTES = 256 << 10


class Draft:
    """An episode that has not ended yet."""

    def __init__(self, schema: Schema, order: int) -> None:
        self.schema = schema
        self.order = order
        self.length = 0
        self.total_reward = 0.0
        self.torn = False  # a write was interrupted, so the fields may be out of step
        self.buffers = [bytearray() for _ in schema]
        self.checksums = [0] * len(schema)
        self.extents: list[tuple[int, int, int, int]] = []  # stream, file, offset, size

    def check_whole(self) -> None:
        if self.torn:
            raise ReplayError("An earlier error interrupted this episode. Start a new one.")


def metadata_text(metadata: Mapping[str, Any] | None) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.dumps(dict(metadata or {}), default=plain, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"metadata must be a dict of JSON values, but {error}.") from error


class Spool:
    """Takes blocks of steps and gives parts. A call that refuses its input changes nothing."""

    def __init__(self, folder: Path) -> None:
        self.checksum = 0  # of all bytes written so far
        self.finished_bytes = 0  # since the last part
        self._folder = folder
        self._file: disk.NewFile | None = None
        self._files: list[str] = []
        self._pending = bytearray()
        self._buffered = 0
        self._drafts: dict[int, Draft] = {}
        self._begun = 0
        self._last_schema: Schema = {}
        self._tables: dict[tuple[Any, ...], Table] = {}
        self._vocabularies: dict[str, Vocabulary] = defaultdict(Vocabulary)

    @property
    def has_open_episodes(self) -> bool:
        return bool(self._drafts)

    def add(self, draft: Draft | None, block: Mapping[str, Values]) -> Draft:
        """Add steps to an episode, or to a new one if `draft` is None."""
        kinds = kinds_of(block)
        if draft is not None:
            draft.check_whole()
            if kinds != draft.schema:
                raise ArgumentError(
                    f"Step {draft.length} {difference(kinds, draft.schema)}, unlike the steps "
                    "before it. Give every step the same fields."
                )
        elif kinds != self._last_schema or not kinds:
            self._last_schema = schema_of(block)
        lengths = set(map(len, block.values()))
        if len(lengths) > 1:
            found = ", ".join(f"{name!r} has {len(values)}" for name, values in block.items())
            raise ArgumentError(f"Every field needs one row for each step, but {found}.")
        if self._buffered > MAX_BUFFERED_BYTES:
            for other in self._drafts.values():
                self._spill(other)
        if draft is None:
            draft = self._drafts[self._begun] = Draft(self._last_schema, self._begun)
            self._begun += 1
        draft.torn = True
        for number, name in enumerate(draft.schema):
            data = as_bytes(self._encode(draft, name, block[name])).data
            if len(data) >= _WRITE_BYTES and not draft.buffers[number]:
                self._store(draft, name, 2 * number, data)
            else:
                draft.buffers[number] += data
                self._buffered += len(data)
        draft.length += lengths.pop()
        draft.torn = False
        return draft

    def settle(self, draft: Draft, final: Mapping[str, Values] | None) -> Draft:
        """A copy of the draft, wholly written, with its final observation: a block of one row."""
        expected = {name: kind for name, kind in draft.schema.items() if is_observation(name)}
        if final is not None:
            kinds = kinds_of(final)
            if kinds != expected:
                raise ArgumentError(
                    f"The final observation {difference(kinds, expected)}, unlike the episode's "
                    "other observations. Give it the same fields."
                )
        self._spill(draft)
        draft.check_whole()
        draft = copy.copy(draft)
        draft.extents, draft.checksums = list(draft.extents), list(draft.checksums)
        for number, (name, kind) in enumerate(draft.schema.items()):
            if name not in expected:
                continue
            if final is not None:
                data = as_bytes(self._encode(draft, name, final[name])).data
                self._store(draft, name, 2 * number + 1, data)
            else:
                draft.extents.append((2 * number + 1, ZEROS, 0, kind.nbytes))
        return draft

    def finish(
        self, draft: Draft, episode_id: str, ending: int, metadata: str, task: int = 0
    ) -> None:
        """Enter a settled episode in the next part."""
        key = tuple(draft.schema.items())
        table = self._tables.get(key) or self._tables.setdefault(key, Table(draft.schema))
        has_final = any(stream % 2 and file != ZEROS for stream, file, _, _ in draft.extents)
        number = len(table.ids)
        if table.metadata and table.metadata[-1] == metadata:
            metadata = table.metadata[-1]  # one string for a run of equal ones
        additions: list[tuple[Any, list[Any]]] = [
            (table.flat_extents, [n for extent in draft.extents for n in (number, *extent)]),
            (table.flat_records, [draft.length, ending, has_final, draft.order, task]),
            (table.flat_checksums, draft.checksums),
            (table.returns, [draft.total_reward]),
            (table.metadata, [metadata]),
            (table.ids, [episode_id]),
        ]
        sizes = [len(column) for column, _ in additions]
        try:
            for column, values in additions:
                column.extend(values)
        except BaseException:  # Ctrl-C here must not leave half an episode for the last commit
            for (column, _), size in zip(additions, sizes, strict=True):
                del column[size:]
            raise
        self.finished_bytes += sum(extent[3] for extent in draft.extents)
        self.discard(draft)

    def discard(self, draft: Draft) -> None:
        if dropped := self._drafts.pop(draft.order, None):
            self._buffered -= sum(map(len, dropped.buffers))

    def seal(self) -> Part:
        """The episodes finished since the last call. Open episodes carry on in a new file."""
        self._flush()
        self.close()
        words = {name: list(vocabulary.words) for name, vocabulary in self._vocabularies.items()}
        part = Part(list(self._files), [t for t in self._tables.values() if t.ids], words)
        self._tables, self.finished_bytes = {}, 0
        return part

    def remove_spent_files(self) -> None:
        """Delete the files that no open episode needs. Call it once every part is stored."""
        needed = {extent[1] for draft in self._drafts.values() for extent in draft.extents}
        for number, path in enumerate(self._files):
            if path and number not in needed:
                disk.remove(Path(path))
                self._files[number] = ""

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _encode(self, draft: Draft, name: str, values: Values) -> Array:
        dtype = draft.schema[name].dtype
        if dtype == TEXT or isinstance(values, Coded):
            return np.ascontiguousarray(self._vocabularies[name].encode(values))
        return np.ascontiguousarray(values, dtype)

    def _spill(self, draft: Draft) -> None:
        torn, draft.torn = draft.torn, True
        for number, name in enumerate(draft.schema):
            if buffer := draft.buffers[number]:
                self._store(draft, name, 2 * number, memoryview(buffer))
                self._buffered -= len(buffer)
                draft.buffers[number] = bytearray()
        draft.torn = torn

    def _store(self, draft: Draft, name: str, stream: int, data: memoryview) -> None:
        if not data:
            return
        offset = self._write(data)
        draft.extents.append((stream, len(self._files) - 1, offset, len(data)))
        kind = draft.schema[name]
        values = np.frombuffer(data, kind.stored_dtype)
        if kind.dtype == TEXT:
            values = self._vocabularies[name].hashes(values)
        elif name == "reward":
            with np.errstate(all="ignore"):
                draft.total_reward += float(values.real.sum(dtype=np.float64))
        draft.checksums[stream // 2] = crc32c(values, draft.checksums[stream // 2])

    def _write(self, data: memoryview) -> int:
        if self._file is None:
            self._file = disk.NewFile(disk.unique_path(self._folder))
            self._files.append(str(self._file.path))
        if len(self._pending) + len(data) >= _WRITE_BYTES:
            self._flush()
        offset = self._file.size + len(self._pending)
        if len(data) >= _WRITE_BYTES:
            self._file.append(data)
        else:
            self._pending += data
        self.checksum = crc32c(data, self.checksum)
        return offset

    def _flush(self) -> None:
        if self._file is not None and self._pending:
            self._file.append(self._pending)
            self._pending = bytearray()

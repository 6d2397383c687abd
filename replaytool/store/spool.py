"""Collecting episodes of unknown length, several at a time, in bounded memory.

Nobody knows where an episode will lie in the store until those before it are finished. So its
bytes first go to a spool file, and only their places are remembered.
"""

import copy
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import ArgumentError, ReplayError
from replaytool.fields import Array, Coded, is_observation
from replaytool.layout.checksums import crc32c, extend_episode_checksum
from replaytool.layout.shards import as_bytes
from replaytool.schema import TEXT, Schema, Values, difference, kinds_of, schema_of
from replaytool.store import disk
from replaytool.store.codec_selection import Codecs, Encoding
from replaytool.store.frames import FrameStats, encode_frames
from replaytool.store.spooled import ZEROS, EpisodeTable, Spooled
from replaytool.store.value_range import ValueRange
from replaytool.store.vocabulary import Vocabulary
from replaytool.versions import sum_rows

MAX_BUFFERED_BYTES = 8 << 20
_WRITE_BYTES = 256 << 10


class OpenEpisode:
    """An episode that has not ended yet."""

    def __init__(self, schema: Schema, encodings: Mapping[str, Encoding], order: int) -> None:
        """`encodings` are those of the fields that go by frame."""
        self.schema = schema
        self.encodings = encodings
        self.frames = dict.fromkeys(encodings, FrameStats())
        self.order = order
        self.length = 0
        self.total_reward = 0.0
        self.has_final = False
        self.torn = False  # a write was interrupted, so the fields may be out of step
        self.buffers = [bytearray() for _ in schema]
        self.checksums = [0] * len(schema)
        self.extents = array("q")  # stream, file, offset and size, in turn

    def check_whole(self) -> None:
        if self.torn:
            raise ReplayError("An earlier error interrupted this episode. Start a new one.")


def metadata_text(metadata: Mapping[str, Any] | None) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.floating):
            return float(value)  # a long double has no Python type
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "c":
            return value.tolist()
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.dumps(dict(metadata or {}), default=plain, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        remedy = "Give a dict of JSON values"
        raise ArgumentError(f"The metadata cannot be saved: {error}", remedy=remedy) from error


class Spool:
    """Takes blocks of steps. A call that refuses its input changes nothing.

    With no folder it keeps only what describes the episodes, which is all that a dry run needs.
    """

    def __init__(self, folder: Path | None, codecs: Codecs) -> None:
        self.checksum = 0  # of all bytes written so far
        self.finished_bytes = 0  # since the last seal
        self._folder = folder
        self._codecs = codecs
        self._file: disk.NewFile | None = None
        self._files: list[str] = []
        self._pending = bytearray()
        self._buffered = 0
        self._open: dict[int, OpenEpisode] = {}
        self._begun = 0
        self._last_schema: Schema = {}
        self._last_encodings: dict[str, Encoding] = {}
        self._tables: dict[tuple[Any, ...], EpisodeTable] = {}
        self._vocabularies: dict[str, Vocabulary] = defaultdict(Vocabulary)

    @property
    def has_open_episodes(self) -> bool:
        return bool(self._open)

    def add(self, episode: OpenEpisode | None, block: Mapping[str, Values]) -> OpenEpisode:
        """Add steps to an episode, or to a new one if `episode` is None."""
        kinds = kinds_of(block)
        if episode is not None:
            episode.check_whole()
            if kinds != episode.schema:
                raise ArgumentError(
                    f"Step {episode.length} {difference(kinds, episode.schema)}, unlike the steps "
                    "before it",
                    remedy="Give every step the same fields",
                )
        elif kinds != self._last_schema or not kinds:
            encodings = self._codecs.encodings(schema := schema_of(block))
            self._last_encodings = {name: e for name, e in encodings.items() if e.by_frame}
            self._last_schema = schema
        lengths = set(map(len, block.values()))
        if len(lengths) > 1:
            found = ", ".join(f"{name!r} has {len(values)}" for name, values in block.items())
            raise ArgumentError(
                f"The fields differ in their rows: {found}",
                remedy="Give each field one row for each step",
            )
        if self._buffered > MAX_BUFFERED_BYTES:
            for other in self._open.values():
                self._spill(other)
        if episode is None:
            episode = OpenEpisode(self._last_schema, self._last_encodings, self._begun)
            self._open[self._begun] = episode
            self._begun += 1
        episode.torn = True
        for number, name in enumerate(episode.schema):
            if name in episode.encodings:
                self._store_frames(episode, name, 2 * number, block[name])
                continue
            data = as_bytes(self._encode(episode, name, block[name])).data
            if len(data) >= _WRITE_BYTES and not episode.buffers[number]:
                self._store(episode, name, 2 * number, data)
            else:
                episode.buffers[number] += data
                self._buffered += len(data)
        episode.length += lengths.pop()
        episode.torn = False
        return episode

    def finalize(self, episode: OpenEpisode, final: Mapping[str, Values] | None) -> OpenEpisode:
        """The episode wholly written, with its final observation: a block of one row."""
        expected = {name: kind for name, kind in episode.schema.items() if is_observation(name)}
        if final is not None:
            kinds = kinds_of(final)
            if kinds != expected:
                raise ArgumentError(
                    f"The final observation {difference(kinds, expected)}, unlike the episode's "
                    "other observations",
                    remedy="Give it the same fields",
                )
            if any(len(values) != 1 for values in final.values()):
                raise ArgumentError("The final observation is not one row", remedy="Give just one")
        self._spill(episode)
        episode.check_whole()
        episode = copy.copy(episode)
        episode.has_final = bool(final)
        episode.extents, episode.checksums = episode.extents[:], list(episode.checksums)
        episode.frames = dict(episode.frames)
        for number, (name, kind) in enumerate(episode.schema.items()):
            if name not in expected:
                continue
            stream, by_frame = 2 * number + 1, name in episode.encodings
            if final is None:
                episode.extents.extend((stream, ZEROS, 0, 0 if by_frame else kind.nbytes))
            elif by_frame:
                self._store_frames(episode, name, stream, final[name])
            else:
                data = as_bytes(self._encode(episode, name, final[name])).data
                self._store(episode, name, stream, data)
        return episode

    def finish(
        self, episode: OpenEpisode, episode_id: str, ending: int, metadata: str, task: int = 0
    ) -> None:
        """Enter a settled copy among the finished episodes."""
        key = tuple(episode.schema.items())
        table = self._tables.get(key) or self._tables.setdefault(key, EpisodeTable(episode.schema))
        number = len(table.ids)
        if table.metadata and table.metadata[-1] == metadata:
            metadata = table.metadata[-1]  # one string for a run of equal ones
        extents = zip(*[iter(episode.extents)] * 4, strict=True)
        additions: list[tuple[Any, Iterable[Any]]] = [
            *((table.frames.setdefault(name, []), [each]) for name, each in episode.frames.items()),
            (table.flat_extents, (n for extent in extents for n in (number, *extent))),
            (table.flat_records, [episode.length, ending, episode.has_final, episode.order, task]),
            (table.flat_checksums, episode.checksums),
            (table.returns, [episode.total_reward]),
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
        self.finished_bytes += sum(episode.extents[3::4])
        self.discard(episode)

    def discard(self, episode: OpenEpisode) -> None:
        if dropped := self._open.pop(episode.order, None):
            self._buffered -= sum(map(len, dropped.buffers))

    def seal(self) -> Spooled:
        """The episodes finished since the last call. Open episodes carry on in a new file."""
        self._flush()
        self.close()
        words = {name: list(vocabulary.words) for name, vocabulary in self._vocabularies.items()}
        sealed = Spooled(list(self._files), [t for t in self._tables.values() if t.ids], words)
        self._tables, self.finished_bytes = {}, 0
        return sealed

    def remove_spent_files(self) -> None:
        """Delete the files that no open episode needs. All that was sealed must be stored."""
        needed = {file for episode in self._open.values() for file in episode.extents[1::4]}
        for number, path in enumerate(self._files):
            if path and number not in needed:
                disk.remove(Path(path))
                self._files[number] = ""

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _encode(self, episode: OpenEpisode, name: str, values: Values) -> Array:
        dtype = episode.schema[name].dtype
        if dtype == TEXT or isinstance(values, Coded):
            text = values if isinstance(values, Coded) else np.asarray(values)
            return np.ascontiguousarray(self._vocabularies[name].encode(text))
        return np.ascontiguousarray(values, dtype)

    def _spill(self, episode: OpenEpisode) -> None:
        torn, episode.torn = episode.torn, True
        for number, name in enumerate(episode.schema):
            if buffer := episode.buffers[number]:
                self._store(episode, name, 2 * number, memoryview(buffer))
                self._buffered -= len(buffer)
                episode.buffers[number] = bytearray()
        episode.torn = torn

    def _store(self, episode: OpenEpisode, name: str, stream: int, data: memoryview) -> None:
        if not data:
            return
        offset = self._write(data)
        episode.extents.extend((stream, len(self._files) - 1, offset, len(data)))
        kind = episode.schema[name]
        hashes = self._vocabularies[name].hashes() if kind.dtype == TEXT else None
        if name == "reward" and hashes is None:
            values = np.frombuffer(data, kind.stored_dtype)
            with np.errstate(all="ignore"):
                episode.total_reward += float(sum_rows(values.real))
        column = stream // 2
        episode.checksums[column] = extend_episode_checksum(episode.checksums[column], data, hashes)

    def _store_frames(self, episode: OpenEpisode, name: str, stream: int, values: Values) -> None:
        assert not isinstance(values, Coded)
        if not len(values):
            return
        chunks, content, frames = encode_frames(values, episode.encodings[name], episode.length)
        for chunk in chunks:
            offset = self._write(chunk)
            episode.extents.extend((stream, len(self._files) - 1, offset, len(chunk)))
        column = stream // 2
        for data in content:
            episode.checksums[column] = extend_episode_checksum(episode.checksums[column], data)
        is_final = stream % 2
        frames = frames._replace(range=ValueRange()) if is_final else frames
        episode.frames[name] = episode.frames[name].join(frames)

    def _write(self, data: bytes | memoryview) -> int:
        if self._folder is None:
            return 0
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

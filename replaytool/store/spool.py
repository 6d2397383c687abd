"""Collecting episodes of unknown length, several at a time, in bounded memory.

An episode's position in the store is unknown until all the episodes before it have finished. So its
bytes are first appended to a temporary "spool" file, and only their locations, called extents, are
kept in memory. Writers and conversion workers each fill a `Spool`, and `Staging` later copies the
finished episodes into the store.

Steps arrive in blocks. A block is a dict of arrays that each have one row for each step. An
episode's final observation is the one that follows its last action.
"""

import copy
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import ArgumentError, ReplayError
from replaytool.fields import Array, Coded, is_observation
from replaytool.frames import EncodedFrames
from replaytool.layout.checksums import crc32c, extend_episode_checksum
from replaytool.layout.shards import as_bytes
from replaytool.schema import TEXT, Schema, Values, difference, kinds_of, schema_of
from replaytool.store import disk
from replaytool.store.codec_selection import Codecs, Encoding
from replaytool.store.frames import Encoded, FrameEncoder
from replaytool.store.spooled import ZEROS, EpisodeTable, Spooled
from replaytool.store.vocabulary import Vocabulary
from replaytool.versions import sum_rows
from replaytool.wording import list_some, short_repr

MAX_BUFFERED_BYTES = 8 << 20
_WRITE_BYTES = 256 << 10


class OpenEpisode:
    """The state of an episode that has not ended yet.

    `encoders` has only the fields that are encoded frame by frame. `buffers` and
    `checksums` have an entry for every field. `order` counts the episodes that began before this
    one.
    """

    def __init__(self, schema: Schema, encodings: Mapping[str, Encoding], order: int) -> None:
        self.schema = schema
        self.encoders = {name: FrameEncoder(encoding) for name, encoding in encodings.items()}
        self.order = order
        self.length = 0
        self.total_reward = 0.0
        self.has_final = False
        self.is_broken = False  # an interrupted write may have left the fields with unequal lengths
        self.buffers = [bytearray() for _ in schema]
        self.checksums = [0] * len(schema)
        self.extents = array("q")  # four numbers for each: stream, file, offset and size

    def check_intact(self) -> None:
        """Raise an error if an interrupted write has left the episode unusable."""
        if self.is_broken:
            raise ReplayError(
                "An earlier error interrupted a write to this episode, so it cannot be stored. "
                "Start a new episode. With a Writer, first call end_episode, which discards this "
                "one and raises this error once more."
            )


def metadata_text(metadata: Mapping[str, Any] | None) -> str:
    """Return metadata as one line of JSON, converting NumPy values, paths and bytes."""

    def to_json_value(value: Any) -> Any:
        if isinstance(value, np.floating):
            return float(value)  # a long double has no Python type
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "c":
            return value.tolist()
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        raise TypeError(f"it contains a value of type {type(value).__name__}")

    try:
        return json.dumps(dict(metadata or {}), default=to_json_value, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"The metadata cannot be saved as JSON: {error}",
            remedy="Give a dict that contains only strings, numbers, booleans, lists and dicts",
        ) from error


def describe_lengths(block: Mapping[str, Sized]) -> str:
    """Return a short list of fields and their lengths, for an error about unequal lengths.

    One field of each length comes first, so that the mismatch shows even if the list is cut short.
    """
    examples: dict[int, str] = {}
    for name, values in block.items():
        examples.setdefault(len(values), name)
    names = dict.fromkeys([*examples.values(), *block])
    return list_some([f"{short_repr(name)} has {len(block[name]):,}" for name in names], limit=6)


def _as_frames(values: Values) -> Array | EncodedFrames:
    assert not isinstance(values, Coded)  # text is never encoded frame by frame
    return values


class Spool:
    """Writes blocks of steps to temporary files, and keeps track of the finished episodes.

    For each episode, call `add` any number of times, then `finalize`, and then `finish` or
    `discard`. `seal` hands over the finished episodes. A call that rejects its input changes
    nothing. If `folder` is None, no data is written and the episodes are only described, which is
    all that a dry run needs.

    Attributes:
        checksum: The checksum of all the bytes written so far.
        finished_bytes: The size of the episodes that have finished since the last `seal`.
    """

    def __init__(self, folder: Path | None, codecs: Codecs) -> None:
        self.checksum = 0
        self.finished_bytes = 0
        self._folder = folder
        self._codecs = codecs
        self._file: disk.NewFile | None = None
        self._files: list[str] = []
        self._pending = bytearray()
        self._buffered = 0
        self._open: dict[int, OpenEpisode] = {}
        self._num_started = 0
        self._last_schema: Schema = {}
        self._last_encodings: dict[str, Encoding] = {}
        self._tables: dict[tuple[Any, ...], EpisodeTable] = {}
        self._vocabularies: dict[str, Vocabulary] = defaultdict(Vocabulary)

    @property
    def has_open_episodes(self) -> bool:
        return bool(self._open)

    def next_order(self) -> int:
        """Return the next place in the order of episodes, for one that begins now."""
        self._num_started += 1
        return self._num_started - 1

    def add(
        self, episode: OpenEpisode | None, block: Mapping[str, Values], order: int | None = None
    ) -> OpenEpisode:
        """Add a block of steps to an episode, or to a new one if that is None, and return it.

        A new episode comes after all others, unless it has an `order` from `next_order`.
        """
        kinds = kinds_of(block)
        if episode is not None:
            episode.check_intact()
            if kinds != episode.schema:
                raise ArgumentError(
                    f"Step {episode.length} {difference(kinds, episode.schema)}, unlike the steps "
                    "before it in the episode",
                    remedy="Give every step the same fields, with the same dtypes and shapes",
                )
        elif kinds != self._last_schema or not kinds:
            schema = schema_of(block)
            encodings = self._codecs.encodings(schema)
            self._last_encodings = {
                name: encoding for name, encoding in encodings.items() if encoding.by_frame
            }
            self._last_schema = schema
        lengths = set(map(len, block.values()))
        if len(lengths) > 1:
            raise ArgumentError(
                f"The fields have different numbers of rows: {describe_lengths(block)}",
                remedy="Give each field one row for each step",
            )
        if self._buffered > MAX_BUFFERED_BYTES:
            for other in self._open.values():
                self._spill(other)
        if episode is None:
            order = self.next_order() if order is None else order
            episode = OpenEpisode(self._last_schema, self._last_encodings, order)
            self._open[order] = episode
        episode.is_broken = True
        for number, name in enumerate(episode.schema):
            if name in episode.encoders:
                if len(block[name]):
                    encoded = episode.encoders[name].add(_as_frames(block[name]))
                    self._store_frames(episode, 2 * number, encoded)
                continue
            data = as_bytes(self._encode(episode, name, block[name])).data
            if len(data) >= _WRITE_BYTES and not episode.buffers[number]:
                self._store(episode, name, 2 * number, data)
            else:
                episode.buffers[number] += data
                self._buffered += len(data)
        episode.length += lengths.pop()
        episode.is_broken = False
        return episode

    def finalize(self, episode: OpenEpisode, final: Mapping[str, Values] | None) -> OpenEpisode:
        """Write out an episode, and return a copy that has its final observation and checksums.

        `final` is a block of one row, or None. The original episode stays open, so the caller can
        examine the copy before deciding whether to `finish` it.
        """
        expected = {name: kind for name, kind in episode.schema.items() if is_observation(name)}
        if final is not None:
            kinds = kinds_of(final)
            if kinds != expected:
                raise ArgumentError(
                    f"The final observation {difference(kinds, expected)}, unlike the episode's "
                    "other observations",
                    remedy="Give it the same fields, dtypes and shapes as those observations",
                )
            if any(len(values) != 1 for values in final.values()):
                raise ArgumentError(
                    "The final observation does not have exactly one row",
                    remedy="Give only the observation that follows the episode's last action",
                )
        self._spill(episode)
        episode.check_intact()
        episode = copy.copy(episode)
        episode.has_final = bool(final)
        episode.extents = episode.extents[:]
        episode.checksums = list(episode.checksums)
        episode.encoders = {name: copy.copy(each) for name, each in episode.encoders.items()}
        for number, (name, kind) in enumerate(episode.schema.items()):
            encoder = episode.encoders.get(name)
            if encoder:
                self._store_frames(episode, 2 * number, encoder.flush())
            if name not in expected:
                continue
            stream = 2 * number + 1
            if final is None:
                episode.extents.extend((stream, ZEROS, 0, 0 if encoder else kind.nbytes))
            elif encoder:
                self._store_frames(episode, stream, encoder.add_final(_as_frames(final[name])))
            else:
                data = as_bytes(self._encode(episode, name, final[name])).data
                self._store(episode, name, stream, data)
        return episode

    def finish(
        self, episode: OpenEpisode, episode_id: str, ending: int, metadata: str, task: int = 0
    ) -> None:
        """Record the result of `finalize` as a finished episode. `metadata` is JSON text."""
        key = tuple(episode.schema.items())
        table = self._tables.get(key)
        if table is None:
            table = EpisodeTable(episode.schema)
            self._tables[key] = table
        number = len(table.ids)
        if table.metadata and table.metadata[-1] == metadata:
            metadata = table.metadata[-1]  # equal metadata shares one string, to save memory
        extents = zip(*[iter(episode.extents)] * 4, strict=True)  # in groups of four
        additions: list[tuple[Any, Iterable[Any]]] = [
            *(
                (table.frames.setdefault(name, []), [encoder.stats])
                for name, encoder in episode.encoders.items()
            ),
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
        """Stop tracking an open episode. Any bytes that were written for it stay in the file."""
        if dropped := self._open.pop(episode.order, None):
            self._buffered -= sum(map(len, dropped.buffers))

    def seal(self) -> Spooled:
        """Close the current file, and return the episodes that have finished since the last call.

        Episodes that are still open continue in a new file.
        """
        self._flush()
        self.close()
        words = {name: list(vocabulary.words) for name, vocabulary in self._vocabularies.items()}
        tables = [table for table in self._tables.values() if table.ids]
        sealed = Spooled(list(self._files), tables, words)
        self._tables = {}
        self.finished_bytes = 0
        return sealed

    def remove_unneeded_files(self) -> None:
        """Delete the files that no open episode uses. All sealed episodes must be staged first."""
        needed = {file for episode in self._open.values() for file in episode.extents[1::4]}
        for number, path in enumerate(self._files):
            if path and number not in needed:
                disk.remove(Path(path))
                self._files[number] = ""

    def close(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            file.close()

    def _encode(self, episode: OpenEpisode, name: str, values: Values) -> Array:
        """Return values as a contiguous array of the stored dtype, with text as integer codes."""
        dtype = episode.schema[name].dtype
        if dtype == TEXT or isinstance(values, Coded):
            text = values if isinstance(values, Coded) else np.asarray(values)
            return np.ascontiguousarray(self._vocabularies[name].encode(text))
        return np.ascontiguousarray(values, dtype)

    def _spill(self, episode: OpenEpisode) -> None:
        """Move an episode's buffered bytes from memory to the spool file."""
        was_broken = episode.is_broken
        episode.is_broken = True
        for number, name in enumerate(episode.schema):
            if buffer := episode.buffers[number]:
                self._store(episode, name, 2 * number, memoryview(buffer))
                self._buffered -= len(buffer)
                episode.buffers[number] = bytearray()
        episode.is_broken = was_broken

    def _store(self, episode: OpenEpisode, name: str, stream: int, data: memoryview) -> None:
        """Write a field's bytes, and update the episode's extents, checksum and total reward."""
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

    def _store_frames(self, episode: OpenEpisode, stream: int, encoded: Encoded) -> None:
        """Write encoded frames, and update the episode's extents and checksum."""
        for chunk in encoded.chunks:
            offset = self._write(chunk)
            episode.extents.extend((stream, len(self._files) - 1, offset, len(chunk)))
        column = stream // 2
        for data in encoded.content:
            episode.checksums[column] = extend_episode_checksum(episode.checksums[column], data)

    def _write(self, data: bytes | memoryview) -> int:
        """Append bytes to the spool file, batching small writes, and return their offset."""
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

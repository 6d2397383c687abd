"""A replaytool store as a source, for merging, subsetting, resizing and recompressing."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.fields import Coded
from replaytool.jpeg import Jpegs
from replaytool.layout.checksums import extend_episode_checksum, word_hashes
from replaytool.layout.codecs import Jpeg
from replaytool.layout.manifest import METADATA, is_store
from replaytool.reader.columns import Column
from replaytool.reader.episodes import Episode
from replaytool.reader.index import EpisodeIndex, index_of
from replaytool.reader.store import open_store
from replaytool.schema import Values
from replaytool.sources.base import Bad, End, Event, Format, Found, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.files import File, files_under
from replaytool.sources.scan import scan

_TASK_BYTES = 128 << 20


def find(files: Sequence[File], options: Options) -> Found:
    named = (file for file in files if file.location.name == METADATA and not file.member)
    roots = [file for file in named if is_store(file.path.parent)]
    contents = files_under((root.folder for root in roots), files)
    for root in roots:
        yield from contents[root.folder].values()
        try:
            yield from _tasks(root, index_of(open_store(root.path.parent, mmap=False)), options)
        except DamagedStoreError as error:
            yield Task.broken([root], BadReplayError(str(error)))


def subset_tasks(index: EpisodeIndex, options: Options) -> Iterator[Task]:
    """It is opened again, since a field that was added meanwhile has moved its checksums."""
    [root] = scan(index.snapshot.path / METADATA, None, []).files
    return _tasks(root, copy.copy(index), options)


def _tasks(root: File, index: EpisodeIndex, options: Options) -> Iterator[Task]:
    step_bytes = sum(column.array.row_bytes for column in index.snapshot.steps.values())
    wanted = [number for number, episode_id in enumerate(index.ids) if options.wants(episode_id)]
    tasks = index.lengths[wanted].cumsum() * step_bytes // _TASK_BYTES
    for task in sorted(set(tasks.tolist())):
        start, stop = tasks.searchsorted([task, task + 1])
        some = index.pick(wanted[start:stop])
        name, steps = f"{root.folder.name}/{some.ids[0]}", int(some.lengths.sum())
        read_some = partial(read, some, some.ids, options)
        fps = index.snapshot.manifest.fps
        size, lossy = steps * step_bytes, frozenset(_jpeg_codecs(index))
        yield Task(
            name,
            [root],
            read_some,
            some.ids,
            steps,
            fps,
            nbytes=size,
            jpeg_fields=lossy,
            description=index.snapshot.tables.description,
        )


def _jpeg_codecs(index: EpisodeIndex) -> dict[str, Jpeg]:
    codecs = {name: column.array.codec for name, column in index.snapshot.steps.items()}
    return {name: codec for name, codec in codecs.items() if isinstance(codec, Jpeg)}


def read(index: EpisodeIndex, ids: Sequence[str], options: Options) -> Iterator[Event]:
    copier = _Copier(index, options.choose(index.snapshot.fields))
    for position, episode_id in enumerate(ids):
        try:
            yield from copier.episode(position, episode_id)
        except DamagedStoreError as error:
            yield Bad(f"{error.cause}. Run `replaytool verify` on the store.", [episode_id])


class _Copier:
    """A copy gets fresh checksums, which must not vouch for damage. So it checks the old ones."""

    def __init__(self, index: EpisodeIndex, names: list[str]) -> None:
        snapshot = index.snapshot
        self._index, self._names = index, names
        self._columns = {name: number for number, name in enumerate(snapshot.manifest.fields)}
        self._words = {n: tuple(f.categories) for n, f in snapshot.fields.items() if f.categories}
        self._hashes = {name: word_hashes(words) for name, words in self._words.items()}
        self._jpeg = _jpeg_codecs(index)
        self._step = rows_per_block(sum(snapshot.steps[name].array.row_bytes for name in names))

    def episode(self, position: int, episode_id: str) -> Iterator[Event]:
        index, sums = self._index, dict.fromkeys(self._names, 0)
        episode, snapshot = Episode(index, position), index.snapshot
        first, number = int(index.starts[position]), int(index.numbers[position])
        for start in range(first, first + len(episode), self._step):
            rows = start, min(start + self._step, first + len(episode))
            yield Steps(episode_id, self._block(episode, snapshot.steps, *rows, sums))
        finals = snapshot.finals if index.has_final[position] else {}
        final = self._block(episode, finals, number, number + 1, sums)
        for name, found in sums.items():
            if found != snapshot.tables.checksums[number, self._columns[name]]:
                raise self._mismatch(episode, name)
        yield End(episode_id, episode.terminated, episode.truncated, final, episode.metadata)

    def _block(
        self,
        episode: Episode,
        columns: Mapping[str, Column],
        start: int,
        stop: int,
        sums: dict[str, int],
    ) -> dict[str, Values]:
        """These rows, with text and JPEG files as such, once they are added to the checksums."""
        block: dict[str, Values] = {}
        for name in (name for name in sums if name in columns):
            if codec := self._jpeg.get(name):
                files = columns[name].files(start, stop)
                block[name] = Jpegs(files, codec.frame_shape, None, codec.quality, is_stored=True)
                sums[name] = extend_episode_checksum(sums[name], b"".join(files))
                continue
            block[name] = rows = columns[name].read(start, stop)
            if words := self._words.get(name):
                if not 0 <= rows.min() <= rows.max() < len(words):
                    raise self._mismatch(episode, name)
                block[name] = Coded(rows, words)
            data = np.ascontiguousarray(rows)
            sums[name] = extend_episode_checksum(sums[name], data, self._hashes.get(name))
        return block

    def _mismatch(self, episode: Episode, name: str) -> DamagedStoreError:
        cause = f"{name!r} of episode {episode.id!r} does not match its checksum"
        return DamagedStoreError(f"{self._index.snapshot.path}: {cause}")


FORMAT = Format("replaytool", find, is_derived=True)

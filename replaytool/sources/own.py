"""A replaytool store as a source, for merging, subsetting, resizing and recompressing."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.fields import Array, Coded
from replaytool.layout.checksums import crc32c, word_hashes
from replaytool.layout.manifest import METADATA, is_store
from replaytool.reader.episodes import Episode
from replaytool.reader.index import EpisodeIndex, index_of
from replaytool.reader.store import open_store
from replaytool.sources.base import Bad, End, Event, Format, Found, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.files import File, files_under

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
        yield Task(name, [root], read_some, some.ids, steps, fps, nbytes=steps * step_bytes)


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
        self._columns = {name: number for number, name in enumerate(snapshot.fields)}
        self._words = {n: tuple(f.categories) for n, f in snapshot.fields.items() if f.categories}
        self._hashes = {name: word_hashes(words) for name, words in self._words.items()}
        self._step = rows_per_block(sum(snapshot.steps[name].array.row_bytes for name in names))

    def episode(self, position: int, episode_id: str) -> Iterator[Event]:
        index, sums = self._index, dict.fromkeys(self._names, 0)
        episode = Episode(index, position)
        for start in range(0, len(episode), self._step):
            rows = start, min(start + self._step, len(episode))
            block = {name: index.rows(position, name, *rows) for name in sums}
            yield Steps(episode_id, self._counted(episode, block, sums))
        last = episode.final_observation or {}
        final = self._counted(
            episode, {name: row[None] for name, row in last.items() if name in sums}, sums
        )
        expected = index.snapshot.tables.checksums[index.numbers[position]]
        for name, found in sums.items():
            if found != expected[self._columns[name]]:
                raise self._mismatch(episode, name)
        yield End(episode_id, episode.terminated, episode.truncated, final, episode.metadata)

    def _counted(
        self, episode: Episode, block: dict[str, Array], sums: dict[str, int]
    ) -> dict[str, Array | Coded]:
        """The block with its text as such, once it is added to the checksums."""
        values: dict[str, Array | Coded] = dict(block)
        for name, rows in block.items():
            if words := self._words.get(name):
                if not 0 <= rows.min() <= rows.max() < len(words):
                    raise self._mismatch(episode, name)
                values[name], rows = Coded(rows, words), self._hashes[name][rows]
            sums[name] = crc32c(np.ascontiguousarray(rows), sums[name])
        return values

    def _mismatch(self, episode: Episode, name: str) -> DamagedStoreError:
        cause = f"{name!r} of episode {episode.id!r} does not match its checksum"
        return DamagedStoreError(f"{self._index.snapshot.path}: {cause}")


FORMAT = Format("replaytool", find, is_derived=True)

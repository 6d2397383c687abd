"""The source format for replaytool's own stores.

Reading a store as a source is how `convert` merges stores, copies some of their episodes, resizes
their images or changes their compression. Episodes keep their ids and metadata, and lossy frames
are handed on without being decoded. The work is divided into tasks, each of which is a run of
episodes for one worker process. The format registry uses `FORMAT`, and conversion calls
`subset_tasks` when its source is an open `Store` rather than a path.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.fields import Coded
from replaytool.layout.checksums import extend_episode_checksum, word_hashes
from replaytool.layout.codecs import LossyCodec
from replaytool.layout.manifest import METADATA, is_store
from replaytool.reader.columns import Column
from replaytool.reader.episodes import Episode
from replaytool.reader.index import EpisodeIndex, index_of
from replaytool.reader.store import open_store
from replaytool.schema import Values
from replaytool.sources.base import Bad, End, Event, Format, Found, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.files import File, files_under, natural_key
from replaytool.sources.scan import scan
from replaytool.urls import Url

_TASK_BYTES = 128 << 20


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the tasks of each store among the files, and the store's files, to claim them."""
    roots = _roots([file for file in files if file.location.name == METADATA and not file.member])
    contents = files_under((root.folder for root in roots), files)
    for root in roots:
        yield from contents[root.folder].values()
        try:
            store = open_store(root.path.parent, mmap=False)
            yield from _tasks(root, index_of(store), options)
        except DamagedStoreError as error:
            yield Task.broken([root], BadReplayError(str(error)))


def _roots(candidates: Sequence[File]) -> list[File]:
    """Return those of these `zarr.json` files that are the roots of stores."""
    roots: list[File] = []
    for file in sorted(candidates, key=lambda file: len(file.location.parts)):
        if not isinstance(file.path, Url):
            is_root = is_store(file.path.parent)
        else:
            # Each check costs a request, so the arrays of a store that was found are skipped.
            is_inner = any(file.location.is_relative_to(root.folder) for root in roots)
            is_root = not is_inner and b'"replaytool":' in file.own_head
        if is_root:
            roots.append(file)
    return sorted(roots, key=lambda root: natural_key(root.name))


def subset_tasks(index: EpisodeIndex, options: Options) -> Iterator[Task]:
    """Return the tasks that copy the episodes of an open store, or of a selection from one."""
    [root] = scan(index.snapshot.path / METADATA, None, []).files
    # Copying the index opens the store again. That is needed because adding a field to the store
    # in the meantime would have moved its checksums.
    return _tasks(root, copy.copy(index), options)


def _tasks(root: File, index: EpisodeIndex, options: Options) -> Iterator[Task]:
    """Yield tasks that each copy about `_TASK_BYTES` of the selected episodes."""
    step_bytes = sum(column.array.row_bytes for column in index.snapshot.steps.values())
    wanted = [number for number, episode_id in enumerate(index.ids) if options.wants(episode_id)]
    task_numbers = index.lengths[wanted].cumsum() * step_bytes // _TASK_BYTES
    for task_number in sorted(set(task_numbers.tolist())):
        start, stop = task_numbers.searchsorted([task_number, task_number + 1])
        subset = index.pick(wanted[start:stop])
        steps = int(subset.lengths.sum())
        yield Task(
            f"{root.folder.name}/{subset.ids[0]}",
            [root],
            partial(read, subset, subset.ids, options),
            episodes=subset.ids,
            steps=steps,
            fps=index.snapshot.manifest.fps,
            nbytes=steps * step_bytes,
            lossy_codecs=_lossy_codecs(index),
            description=index.snapshot.tables.description,
        )


def _lossy_codecs(index: EpisodeIndex) -> dict[str, str]:
    """Return the name of each lossy field's codec."""
    codecs = {name: column.array.codec for name, column in index.snapshot.steps.items()}
    return {name: codec.name for name, codec in codecs.items() if isinstance(codec, LossyCodec)}


def read(index: EpisodeIndex, ids: Sequence[str], options: Options) -> Iterator[Event]:
    """Yield the events of an index's episodes. A damaged episode does not stop the others."""
    copier = _Copier(index, options.choose(index.snapshot.fields))
    for position, episode_id in enumerate(ids):
        try:
            yield from copier.episode(position, episode_id)
        except DamagedStoreError as error:
            remedy = "Run `replaytool verify` on the store to find all of its damage"
            yield Bad(f"{error.cause}. {remedy}.", [episode_id])


class _Copier:
    """Reads the named fields of a store's episodes, and checks them against their checksums.

    The new store gets checksums of its own, so damage that was not caught here would look valid
    from then on.
    """

    def __init__(self, index: EpisodeIndex, names: list[str]) -> None:
        snapshot = index.snapshot
        self._index = index
        self._names = names
        self._field_numbers = {name: number for number, name in enumerate(snapshot.manifest.fields)}
        self._categories = {
            name: tuple(field.categories)
            for name, field in snapshot.fields.items()
            if field.categories
        }
        self._word_hashes = {name: word_hashes(words) for name, words in self._categories.items()}
        self._lossy = _lossy_codecs(index)
        step_bytes = sum(snapshot.steps[name].array.row_bytes for name in names)
        self._block_rows = rows_per_block(step_bytes)

    def episode(self, position: int, episode_id: str) -> Iterator[Event]:
        """Yield the events of the episode at a position in the index, or raise if it's damaged."""
        index = self._index
        snapshot = index.snapshot
        episode = Episode(index, position)
        checksums = dict.fromkeys(self._names, 0)
        first_row = int(index.starts[position])
        stop_row = first_row + len(episode)
        for start in range(first_row, stop_row, self._block_rows):
            stop = min(start + self._block_rows, stop_row)
            yield Steps(episode_id, self._block(episode, snapshot.steps, start, stop, checksums))
        number = int(index.numbers[position])
        finals = snapshot.finals if index.has_final[position] else {}
        final = self._block(episode, finals, number, number + 1, checksums)
        for name, checksum in checksums.items():
            if checksum != snapshot.tables.checksums[number, self._field_numbers[name]]:
                raise self._mismatch(episode, name)
        yield End(episode_id, episode.terminated, episode.truncated, final, episode.metadata)

    def _block(
        self,
        episode: Episode,
        columns: Mapping[str, Column],
        start: int,
        stop: int,
        checksums: dict[str, int],
    ) -> dict[str, Values]:
        """Return rows `start` to `stop` of the columns, and add them to the running `checksums`.

        A categorical field comes with its words, and a lossy field is still encoded.
        """
        block: dict[str, Values] = {}
        for name in checksums:
            if name not in columns:
                continue
            if name in self._lossy:
                block[name] = frames = columns[name].encoded(start, stop)
                data = b"".join(filter(None, frames.files))
                checksums[name] = extend_episode_checksum(checksums[name], data)
                continue
            rows = columns[name].read(start, stop)
            block[name] = rows
            if words := self._categories.get(name):
                if not 0 <= rows.min() <= rows.max() < len(words):
                    raise self._mismatch(episode, name)
                block[name] = Coded(rows, words)
            checksums[name] = extend_episode_checksum(
                checksums[name], np.ascontiguousarray(rows), self._word_hashes.get(name)
            )
        return block

    def _mismatch(self, episode: Episode, name: str) -> DamagedStoreError:
        cause = f"the field {name!r} of episode {episode.id!r} does not match its checksum"
        return DamagedStoreError(f"{self._index.snapshot.path}: {cause}")


FORMAT = Format("replaytool", find, is_derived=True)

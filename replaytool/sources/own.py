"""A replaytool store as a source, for merging, subsetting, resizing and recompressing."""

from collections.abc import Iterator, Sequence
from functools import partial

from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.fields import Array, Coded
from replaytool.layout.manifest import METADATA, is_store
from replaytool.reader.index import index_of
from replaytool.reader.store import Store, open_store
from replaytool.sources.base import Bad, End, Event, Found, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.files import File
from replaytool.verification.files import Inspection

_TASK_BYTES = 128 << 20


def find(files: Sequence[File], options: Options) -> Found:
    for root in files:
        if root.location.name != METADATA or root.member or not is_store(root.path.parent):
            continue
        yield from (file for file in files if file.location.is_relative_to(root.folder))
        try:
            store = open_store(root.path.parent, mmap=False)
        except DamagedStoreError as error:
            yield Task.broken([root], BadReplayError(str(error)))
            continue
        step_bytes = sum(
            column.array.row_bytes for column in index_of(store).snapshot.steps.values()
        )
        wanted = [
            n for n, episode_id in enumerate(index_of(store).ids) if options.wants(episode_id)
        ]
        tasks = index_of(store).lengths[wanted].cumsum() * step_bytes // _TASK_BYTES
        for task in sorted(set(tasks.tolist())):
            start, stop = tasks.searchsorted([task, task + 1])
            some = store.select(wanted[start:stop])
            ids = some._index.ids
            name = f"{root.folder.name}/{ids[0]}"
            yield Task(name, [root], partial(read, some, options), ids, some.num_steps, store.fps)


def read(store: Store, options: Options) -> Iterator[Event]:
    snapshot = index_of(store).snapshot
    names = options.choose(store.fields)
    words = {name: tuple(f.categories) for name, f in store.fields.items() if f.categories}
    step = rows_per_block(sum(snapshot.steps[name].array.row_bytes for name in names))

    def coded(name: str, values: Array) -> Array | Coded:
        return Coded(values, words[name]) if name in words else values

    # A copy gets fresh checksums, which must not vouch for damaged values.
    inspection, numbers = (
        Inspection(store.path, snapshot.manifest),
        index_of(store).numbers.tolist(),
    )
    unsound = {number: name for name in names for number in inspection.unsound(name, numbers)}
    for episode, number in zip(store.episodes, numbers, strict=True):
        if number in unsound:
            cause = f"{unsound[number]!r} of episode {episode.id!r} does not match its checksum"
            yield Bad(f"{store.path}: {cause}. Run `replaytool verify` on it.")
            continue
        for start in range(0, len(episode), step):
            stop = min(start + step, len(episode))
            yield Steps(
                episode.id,
                {n: coded(n, index_of(store).rows(episode.index, n, start, stop)) for n in names},
            )
        last = episode.final_observation or {}
        final = {name: coded(name, row[None]) for name, row in last.items()} or None
        yield End(episode.id, episode.terminated, episode.truncated, final, episode.metadata)

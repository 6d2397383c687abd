"""MineRL's data API, versions 0.1 to 0.4, on a store. No thread or process is started."""

import itertools
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from replaytool import system
from replaytool.arguments import Names, as_names, as_path, integer
from replaytool.compat.minerl.spelling import Spelling
from replaytool.errors import ArgumentError, NotFoundError, UnknownNameError, did_you_mean
from replaytool.fields import Sample, nest
from replaytool.layout.manifest import METADATA
from replaytool.lazy import cached
from replaytool.reader.computed import chosen_fields
from replaytool.reader.episodes import Episode
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import index_of
from replaytool.reader.order import shuffled
from replaytool.reader.store import Store, open_store

_STEPS_AT_ONCE = 64


class _LimitError(ArgumentError, AssertionError):
    """MineRL checks this with an assert."""


def make(
    environment: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    num_workers: int = 4,
    worker_batch_size: int = 32,
    minimum_size_to_dequeue: int = 32,
    force_download: bool = False,
    *,
    replays: Names | None = None,
) -> "DataPipeline":
    """Open `data_dir`, which is a store or a folder that holds `<environment>.zarr`.

    It defaults to $MINERL_DATA_ROOT. `replays` names the streams to read, if not all.
    The arguments about workers and downloads are accepted and ignored.
    """
    data_dir = data_dir or os.environ.get("MINERL_DATA_ROOT")
    if not data_dir:
        raise ArgumentError("There is no data folder. Pass data_dir, or set MINERL_DATA_ROOT.")
    return DataPipeline(data_dir, environment, num_workers, replays=replays)


def _find_store(folder: Path, environment: str | None) -> Path:
    # MineRL's own constructor takes the environment's folder, not the root.
    root = folder.parent if folder.name == environment else folder
    store = root / f"{environment}.zarr"
    if (folder / METADATA).exists() or (folder.suffix == ".zarr" and folder.exists()):
        return folder
    if environment is None:
        raise ArgumentError(f"{folder} is not a store. Name the environment to look for in it.")
    if store.exists():
        return store
    places = [root / f"{environment}{suffix}" for suffix in ("", ".tar", ".zip")]
    source = next((place for place in places if place.exists()), places[0])
    command = system.command_line(["replaytool", "convert", str(source), str(store)])
    raise NotFoundError(f"{store}: no such store. Convert the replays once, with:\n  {command}")


class DataPipeline:
    """What `make` returns. Each iterator takes `replays`, a list of the streams to read."""

    def __init__(
        self,
        data_directory: str | os.PathLike[str],
        environment: str | None = None,
        num_workers: int = 4,
        worker_batch_size: int = 32,
        min_size_to_dequeue: int = 32,
        random_seed: int = 42,
        *,
        replays: Names | None = None,
    ) -> None:
        store = open_store(_find_store(as_path(data_directory), environment))
        self.data_dir = str(store.path)
        self.number_of_workers, self.worker_batch_size = num_workers, worker_batch_size
        metadata = store.episodes[0].metadata
        if environment is not None and str(metadata.get("environment")).startswith("MineRL"):
            own = [name for name in index_of(store).ids if name.split("/")[-2:-1] == [environment]]
            if not own:
                held = {name.split("/")[-2] for name in index_of(store).ids if "/" in name}
                raise UnknownNameError(
                    f"{store.path}: has no {environment}. {did_you_mean(environment, held)}"
                )
            store = store.select(own)
        self.environment = environment or metadata.get("environment")
        self.store = store
        self.store = self._chosen(replays)
        self._spelling = Spelling(store, store.episodes[0].metadata.get("data_version", 4))

    @cached
    def observation_space(self) -> Any:
        from replaytool.compat.minerl.spaces import space_of

        return space_of(self._spelling, "observation")

    @cached
    def action_space(self) -> Any:
        from replaytool.compat.minerl.spaces import space_of

        return space_of(self._spelling, "action")

    @property
    def spec(self) -> SimpleNamespace:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return SimpleNamespace(name=self.environment, **spaces)

    def get_trajectory_names(self) -> list[str]:
        """The streams' names, in the store's order."""
        return [name.rpartition("/")[2] for name in index_of(self.store).ids]

    def load_data(
        self,
        stream_name: str,
        skip_interval: int = 0,
        include_metadata: bool = False,
        include_monitor_data: bool = False,
    ) -> Iterator[list[Any]]:
        """One stream, step by step, as `[obs, action, reward, next_obs, done]`."""
        if include_monitor_data:
            _ignored("include_monitor_data", "The store has it under info/monitor")
        store = self._chosen([str(stream_name)])
        metadata = [self._spelling.metadata(store.episodes[0].metadata)] * bool(include_metadata)
        return self._steps(store, metadata)

    def _steps(self, store: Store, metadata: list[dict[str, Any]]) -> Iterator[list[Any]]:
        groups = ("observation", ""), ("action", ""), ("observation", "next_")
        for _, block in self._pieces(store, [0], _STEPS_AT_ONCE):
            trees = [self._spelling.leaves(block, *group) for group in groups]
            for row, reward in enumerate(block["reward"]):
                # Copies, so that one step kept in a buffer does not keep its whole block alive.
                seen, action, successor = (
                    nest(((keys, rows[row].copy()) for keys, rows in leaves), OrderedDict)
                    for leaves in trees
                )
                yield [seen, action, reward, successor, block["is_last"][row], *metadata]

    def batch_iter(
        self,
        batch_size: int,
        seq_len: int,
        num_epochs: int = -1,
        preload_buffer_size: int = 2,
        seed: int | None = None,
        include_metadata: bool = False,
        *,
        replays: Names | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """`(obs, action, reward, next_obs, done)`, shaped `(batch_size, seq_len, ...)`.

        Each row continues in the next batch. As in MineRL, nothing is padded, so a limited
        number of epochs ends when the first row cannot be filled.
        """
        if include_metadata:
            _ignored("include_metadata", "Use sarsd_iter or load_data, which give it")
        store, spelling = self._chosen(replays), self._spelling
        lanes = store.lanes(
            batch_size, seq_len, spelling.fields, seed=_seed(seed), epochs=_epochs(num_epochs)
        )
        full = itertools.takewhile(lambda batch: batch["mask"].all(), lanes)
        if (first := next(full, None)) is None:
            raise ArgumentError(
                f"{store.num_episodes} replays with {store.num_steps:,} steps in all cannot fill "
                f"{batch_size} rows of {seq_len} steps. Use a batch_size of at most "
                f"{store.num_episodes}, a shorter seq_len, or num_epochs=-1."
            )
        return _generator(map(spelling.transition, itertools.chain(iter([first]), full)))

    def sarsd_iter(
        self,
        num_epochs: int = -1,
        max_sequence_len: int = 32,
        queue_size: int | None = None,
        seed: int | None = None,
        include_metadata: bool = False,
        *,
        replays: Names | None = None,
    ) -> Iterator[list[Any]]:
        """Consecutive windows of each stream, with no batch axis. A length of -1 gives it whole."""
        store, spelling, key = self._chosen(replays), self._spelling, _seed(seed)
        whole = max_sequence_len == -1
        length = store.num_steps if whole else integer("max_sequence_len", max_sequence_len, 1)
        epochs = itertools.islice(itertools.count(), _epochs(num_epochs))
        order = (n for epoch in epochs for n in shuffled(store.num_episodes, key, epoch).tolist())
        return (
            [
                *spelling.transition(piece),
                *([spelling.metadata(episode.metadata)] if include_metadata else []),
            ]
            for episode, piece in self._pieces(store, order, length)
        )

    def seq_iter(
        self,
        num_epochs: int = -1,
        max_sequence_len: int = 32,
        seed: int | None = None,
        *,
        replays: Names | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """The windows of `sarsd_iter` in MineRL 0.1's order: `(obs, reward, done, action)`."""
        windows = self.sarsd_iter(num_epochs, max_sequence_len, seed=seed, replays=replays)
        return ((seen, reward, done, action) for seen, action, reward, _, done in windows)

    def _pieces(
        self, store: Store, order: Iterable[int], length: int
    ) -> Iterator[tuple[Episode, Sample]]:
        index = index_of(store)
        gather = Gather(index, chosen_fields(index, self._spelling.fields))
        for number in order:
            episode = store.episodes[number]
            rows = index.starts[number] + np.arange(len(episode), dtype=np.int64)
            for start in range(0, len(rows), length):
                yield (
                    episode,
                    gather(
                        RowSelection(rows[start : start + length], np.array([number], np.int64))
                    ),
                )

    def _chosen(self, replays: Names | None) -> Store:
        if replays is None:
            return self.store
        numbers = {name: number for number, name in enumerate(self.get_trajectory_names())}
        names = [Path(name).name for name in as_names("replays", replays)]
        for name in names:
            if name not in numbers:
                raise UnknownNameError(
                    f"There is no replay {name!r}. {did_you_mean(name, numbers)}"
                )
        return self.store.select([numbers[name] for name in names])


class BufferedBatchIter:
    """Shuffled single transitions. No buffer is needed, so the shuffle covers all the data."""

    def __init__(self, data_pipeline: DataPipeline, buffer_target_size: int = 50000) -> None:
        self.data_pipeline, self.buffer_target_size = data_pipeline, buffer_target_size

    def buffered_batch_iter(
        self,
        batch_size: int,
        num_epochs: int | None = None,
        num_batches: int | None = None,
        *,
        seed: int | None = None,
        replays: Names | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        if (num_epochs is None) == (num_batches is None):
            raise _LimitError("Pass exactly one of num_epochs and num_batches.")
        spelling = self.data_pipeline._spelling
        steps = self.data_pipeline._chosen(replays).sequences(1, fields=spelling.fields)
        batches = steps.batches(batch_size, seed=_seed(seed), epochs=num_epochs, drop_last=True)
        limit = None if num_batches is None else integer("num_batches", num_batches, 1)
        return (
            spelling.transition({name: rows[:, 0] for name, rows in batch.items()})
            for batch in itertools.islice(batches, limit)
        )


def _ignored(argument: str, remedy: str) -> None:
    warnings.warn(
        f"{argument} has no effect here, and never worked in MineRL. {remedy}.", stacklevel=3
    )


def _generator(items: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """MineRL returns generators, which scripts may `close`."""
    yield from items


def _seed(seed: int | None) -> int:
    """With no seed, the order follows NumPy's global state, as it does in MineRL."""
    return int(np.random.randint(2**31)) if seed is None else integer("seed", seed, None)


def _epochs(count: int | None) -> int | None:
    return None if count is None or integer("num_epochs", count, None) <= 0 else int(count)

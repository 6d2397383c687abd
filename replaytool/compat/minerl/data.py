"""A replacement for `minerl.data`, from MineRL 0.1 to 0.4, that reads from a store.

`make` returns a `DataPipeline`, whose iterators yield observations and actions with the same keys
and dtypes as MineRL's. MineRL calls a recorded episode a stream or a trajectory, and the `replays`
argument selects these by name. Unlike MineRL, this module starts no worker threads or processes, so
its arguments about workers and queues are accepted and ignored.
"""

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
from replaytool.errors import (
    ArgumentError,
    NotFoundError,
    ReplayWarning,
    UnknownNameError,
    did_you_mean,
)
from replaytool.fields import Array, Sample, nest
from replaytool.layout.manifest import METADATA
from replaytool.lazy import cached
from replaytool.reader.computed import chosen_fields
from replaytool.reader.episodes import Episode
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import index_of
from replaytool.reader.order import shuffled
from replaytool.reader.store import Store, open_store
from replaytool.wording import counted, list_some, short_repr

_STEPS_AT_ONCE = 64


class _LimitError(ArgumentError, AssertionError):
    """Both limits or neither were given. It is an AssertionError, because MineRL's is one."""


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
    """Open an environment's converted data, and return a pipeline that iterates over it.

    Args:
        environment: The environment's name, such as "MineRLTreechop-v0". It is optional if
            `data_dir` is a store.
        data_dir: A store, or a folder that holds one called `<environment>.zarr`. The default is
            the environment variable MINERL_DATA_ROOT.
        num_workers: Ignored.
        worker_batch_size: Ignored.
        minimum_size_to_dequeue: Ignored.
        force_download: Ignored. Nothing is ever downloaded.
        replays: The names of the streams to read. The default is all of them.

    Returns:
        A `DataPipeline` for the environment.

    Raises:
        ValueError: If no folder is given or set, or it is not a store and `environment` is None.
        FileNotFoundError: If the store does not exist. The message has the command that makes it.
        KeyError: If the store does not have the environment, or a stream in `replays`.
    """
    data_dir = data_dir or os.environ.get("MINERL_DATA_ROOT")
    if not data_dir:
        raise ArgumentError(
            "No data folder was given. Pass data_dir, or set the environment variable "
            "MINERL_DATA_ROOT."
        )
    return DataPipeline(data_dir, environment, num_workers, replays=replays)


def _find_store(folder: Path, environment: str | None) -> Path:
    """Return `folder` if it is a store, and otherwise the environment's store in or beside it."""
    # MineRL's own constructor takes the environment's folder, not the root.
    root = folder.parent if folder.name == environment else folder
    store = root / f"{environment}.zarr"
    if (folder / METADATA).exists() or (folder.suffix == ".zarr" and folder.exists()):
        return folder
    if environment is None:
        raise ArgumentError(
            f"{folder}: this is not a store, and no environment was given. Pass the path of a "
            "store, or pass the environment's name to open <environment>.zarr in this folder."
        )
    if store.exists():
        return store
    candidates = [root / f"{environment}{suffix}" for suffix in ("", ".tar", ".zip")]
    source = next((path for path in candidates if path.exists()), candidates[0])
    command = system.command_line(["replaytool", "convert", str(source), str(store)])
    raise NotFoundError(
        f"{store}: there is no such store. Convert MineRL's data once, with:\n  {command}"
    )


def _select_environment(store: Store, environment: str) -> Store:
    """Return the episodes of one environment, whose ids end in `<environment>/<stream>`."""
    ids = index_of(store).ids
    matching = [name for name in ids if name.split("/")[-2:-1] == [environment]]
    if not matching:
        environments = sorted({name.split("/")[-2] for name in ids if "/" in name})
        remedy = "Leave out the environment to read the whole store"
        if environments:
            remedy = f"Pass one that it has: {list_some(list(map(short_repr, environments)))}"
        raise UnknownNameError(
            f"{store.path}: the store has no episodes of the environment {short_repr(environment)}",
            remedy=remedy,
        )
    return store.select(matching)


class DataPipeline:
    """One environment's recorded streams, with MineRL's ways of iterating over them.

    It is usually created by `make`.

    Args:
        data_directory: A store, a folder that holds `<environment>.zarr`, or the environment's own
            folder beside that store.
        environment: The environment's name. It is optional if `data_directory` is a store.
        num_workers: Ignored.
        worker_batch_size: Ignored.
        min_size_to_dequeue: Ignored.
        random_seed: Ignored. Pass `seed` to an iterator instead.
        replays: The names of the streams to read. The default is all of them.

    Attributes:
        data_dir: The path of the store.
        environment: The environment's name.
        store: The selected streams, as a `replaytool.Store`.
        number_of_workers: The `num_workers` that was given.
        worker_batch_size: The `worker_batch_size` that was given.

    Raises:
        ValueError: If `data_directory` is not a store and `environment` is None.
        FileNotFoundError: If the store does not exist.
        KeyError: If the store does not have the environment, or a stream in `replays`.
    """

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
        self.number_of_workers = num_workers
        self.worker_batch_size = worker_batch_size
        metadata = store.episodes[0].metadata
        if environment is not None and str(metadata.get("environment")).startswith("MineRL"):
            store = _select_environment(store, environment)
        self.environment = environment or metadata.get("environment")
        self.store = store
        self.store = self._chosen(replays)
        self._spelling = Spelling(store, store.episodes[0].metadata.get("data_version", 4))

    @cached
    def observation_space(self) -> Any:
        """The observations' Gymnasium `Dict` space. It needs the `gymnasium` extra."""
        from replaytool.compat.minerl.spaces import space_of

        return space_of(self._spelling, "observation")

    @cached
    def action_space(self) -> Any:
        """The actions' Gymnasium `Dict` space, with `no_op`. It needs the `gymnasium` extra."""
        from replaytool.compat.minerl.spaces import space_of

        return space_of(self._spelling, "action")

    @property
    def spec(self) -> SimpleNamespace:
        """An object with the environment's `name`, `observation_space` and `action_space`."""
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return SimpleNamespace(name=self.environment, **spaces)

    def get_trajectory_names(self) -> list[str]:
        """Return the names of the streams, in the store's order. MineRL's order is random."""
        return [name.rpartition("/")[2] for name in index_of(self.store).ids]

    def load_data(
        self,
        stream_name: str,
        skip_interval: int = 0,
        include_metadata: bool = False,
        include_monitor_data: bool = False,
    ) -> Iterator[list[Any]]:
        """Iterate over one stream, a step at a time.

        Args:
            stream_name: A name from `get_trajectory_names`, or a path that ends in one.
            skip_interval: Ignored, as in MineRL.
            include_metadata: Whether to add the stream's metadata dict to each step.
            include_monitor_data: Ignored, with a warning.

        Returns:
            An iterator over lists of `[obs, action, reward, next_obs, done]`, in which observations
            and actions are nested `OrderedDict`s. `done` is true only at the last step.

        Raises:
            KeyError: If there is no such stream.
        """
        if include_monitor_data:
            _warn_ignored(
                "include_monitor_data",
                "Remove it, and read any monitor data from the store's fields under 'info/monitor'",
            )
        store = self._chosen([str(stream_name)])
        metadata = self._spelling.metadata(store.episodes[0].metadata) if include_metadata else None
        return self._steps(store, metadata)

    def _steps(self, store: Store, metadata: dict[str, Any] | None) -> Iterator[list[Any]]:
        """Yield each step of a store's first episode, with the `metadata` if there is any."""
        for _, block in self._windows(store, [0], _STEPS_AT_ONCE):
            observations = self._spelling.leaves(block, "observation")
            actions = self._spelling.leaves(block, "action")
            next_observations = self._spelling.leaves(block, "observation", "next_")
            for row, reward in enumerate(block["reward"]):
                step = [
                    _nested_row(observations, row),
                    _nested_row(actions, row),
                    reward,
                    _nested_row(next_observations, row),
                    block["is_last"][row],
                ]
                if metadata is not None:
                    step.append(metadata)
                yield step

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
        """Iterate over batches of sequences, in which each row continues in the next batch.

        When a row's stream ends, another follows it within the same sequence, and `done` marks the
        boundary. As in MineRL, nothing is padded, so a limited number of epochs stops as soon as
        any row cannot be filled.

        Args:
            batch_size: The number of rows in a batch.
            seq_len: The number of steps in a row.
            num_epochs: The number of passes over the streams, or 0 or less to go on for ever.
            preload_buffer_size: Ignored.
            seed: The seed for the order. Without one, it follows NumPy's global random state.
            include_metadata: Ignored, with a warning.
            replays: The names of the streams to read. The default is all of the pipeline's.

        Returns:
            An iterator over tuples of `(obs, action, reward, next_obs, done)`. Observations and
            actions are nested dicts, and every array has the shape `(batch_size, seq_len, ...)`.

        Raises:
            ValueError: If `num_epochs` is limited, and the streams cannot fill even one batch.
            KeyError: If `replays` names a stream that the pipeline does not have.
        """
        if include_metadata:
            _warn_ignored(
                "include_metadata", "To get metadata, use sarsd_iter or load_data instead"
            )
        store = self._chosen(replays)
        spelling = self._spelling
        lanes = store.lanes(
            batch_size, seq_len, spelling.fields, seed=_seed(seed), epochs=_epochs(num_epochs)
        )
        full_batches = itertools.takewhile(lambda batch: batch["mask"].all(), lanes)
        first = next(full_batches, None)
        if first is None:
            raise ArgumentError(
                f"{counted(store.num_episodes, 'stream')} with {counted(store.num_steps, 'step')} "
                f"in all cannot fill one batch with batch_size={batch_size} and seq_len={seq_len}. "
                f"Use a batch_size of at most {store.num_episodes}, a shorter seq_len, or "
                "num_epochs=-1."
            )
        # A list's iterator lets go of the first batch once it is used, which the list would not.
        batches = itertools.chain(iter([first]), full_batches)
        return _generator(map(spelling.transition, batches))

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
        """Iterate over consecutive windows of each stream, as MineRL 0.2 does.

        The streams are shuffled in each epoch. Windows do not overlap or cross from one stream into
        another, so a stream's last window may be shorter.

        Args:
            num_epochs: The number of passes over the streams, or 0 or less to go on for ever.
            max_sequence_len: The most steps in a window, or -1 for whole streams.
            queue_size: Ignored.
            seed: The seed for the order. Without one, it follows NumPy's global random state.
            include_metadata: Whether to add the stream's metadata dict to each window.
            replays: The names of the streams to read. The default is all of the pipeline's.

        Returns:
            An iterator over lists of `[obs, action, reward, next_obs, done]`. Every array has the
            shape `(steps, ...)`, with no batch axis.

        Raises:
            KeyError: If `replays` names a stream that the pipeline does not have.
        """
        store = self._chosen(replays)
        shuffle_seed = _seed(seed)
        if max_sequence_len == -1:
            length = store.num_steps
        else:
            length = integer("max_sequence_len", max_sequence_len, 1)
        epochs = itertools.islice(itertools.count(), _epochs(num_epochs))
        order = (
            number
            for epoch in epochs
            for number in shuffled(store.num_episodes, shuffle_seed, epoch).tolist()
        )

        def as_list(episode: Episode, window: Sample) -> list[Any]:
            items = list(self._spelling.transition(window))
            if include_metadata:
                items.append(self._spelling.metadata(episode.metadata))
            return items

        return (as_list(episode, window) for episode, window in self._windows(store, order, length))

    def seq_iter(
        self,
        num_epochs: int = -1,
        max_sequence_len: int = 32,
        seed: int | None = None,
        *,
        replays: Names | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """Iterate over the same windows as `sarsd_iter`, in the form that MineRL 0.1 gives.

        Args:
            num_epochs: The number of passes over the streams, or 0 or less to go on for ever.
            max_sequence_len: The most steps in a window, or -1 for whole streams.
            seed: The seed for the order. Without one, it follows NumPy's global random state.
            replays: The names of the streams to read. The default is all of the pipeline's.

        Returns:
            An iterator over tuples of `(obs, reward, done, action)`.

        Raises:
            KeyError: If `replays` names a stream that the pipeline does not have.
        """
        windows = self.sarsd_iter(num_epochs, max_sequence_len, seed=seed, replays=replays)
        return ((obs, reward, done, action) for obs, action, reward, _, done in windows)

    def _windows(
        self, store: Store, order: Iterable[int], length: int
    ) -> Iterator[tuple[Episode, Sample]]:
        """Yield consecutive windows of up to `length` steps, from the episodes in `order`."""
        index = index_of(store)
        gather = Gather(index, chosen_fields(index, self._spelling.fields))
        for number in order:
            episode = store.episodes[number]
            rows = index.starts[number] + np.arange(len(episode), dtype=np.int64)
            for start in range(0, len(rows), length):
                selection = RowSelection(rows[start : start + length], np.array([number], np.int64))
                yield episode, gather(selection)

    def _chosen(self, replays: Names | None) -> Store:
        """Return the streams with these names, or all of the pipeline's if `replays` is None."""
        if replays is None:
            return self.store
        numbers = {name: number for number, name in enumerate(self.get_trajectory_names())}
        names = [Path(name).name for name in as_names("replays", replays)]
        for name in names:
            if name not in numbers:
                advice = did_you_mean(name, numbers) or "Call get_trajectory_names() to list them."
                raise UnknownNameError(
                    f"{self.data_dir}: none of the pipeline's streams is called "
                    f"{short_repr(name)}. {advice}"
                )
        return self.store.select([numbers[name] for name in names])


class BufferedBatchIter:
    """A source of batches of shuffled single transitions, as in MineRL 0.4.

    MineRL shuffles within a buffer. A store needs none, so here the shuffle covers all the data.

    Args:
        data_pipeline: The pipeline to read, from `make`.
        buffer_target_size: Ignored.

    Attributes:
        data_pipeline: The pipeline that was given.
        buffer_target_size: The size that was given.
    """

    def __init__(self, data_pipeline: DataPipeline, buffer_target_size: int = 50000) -> None:
        self.data_pipeline = data_pipeline
        self.buffer_target_size = buffer_target_size

    def buffered_batch_iter(
        self,
        batch_size: int,
        num_epochs: int | None = None,
        num_batches: int | None = None,
        *,
        seed: int | None = None,
        replays: Names | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """Iterate over batches of shuffled transitions. An incomplete last batch is dropped.

        Args:
            batch_size: The number of transitions in a batch.
            num_epochs: The number of passes over the data.
            num_batches: The number of batches to give, instead of a number of epochs.
            seed: The seed for the order. Without one, it follows NumPy's global random state.
            replays: The names of the streams to read. The default is all of the pipeline's.

        Returns:
            An iterator over tuples of `(obs, action, reward, next_obs, done)`. Every array has the
            shape `(batch_size, ...)`.

        Raises:
            AssertionError: Unless exactly one of `num_epochs` and `num_batches` is given, as in
                MineRL. The error is also a ValueError.
            KeyError: If `replays` names a stream that the pipeline does not have.
        """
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


def _nested_row(leaves: list[tuple[tuple[str, ...], Array]], row: int) -> Any:
    """Return one row of some `(keys, array)` pairs, as nested `OrderedDict`s."""
    # The values are copied, so that keeping one step does not keep its whole block in memory.
    return nest(((keys, rows[row].copy()) for keys, rows in leaves), OrderedDict)


def _warn_ignored(argument: str, remedy: str) -> None:
    text = f"{argument} has no effect here, and did not work in MineRL either. {remedy}."
    warnings.warn(ReplayWarning(text, code="minerl-ignored-argument"), stacklevel=3)


def _generator(items: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """Yield the items from a true generator, because scripts may call `close` on MineRL's."""
    yield from items


def _seed(seed: int | None) -> int:
    """Return the seed, or draw one from NumPy's global state, which MineRL's order follows."""
    return int(np.random.randint(2**31)) if seed is None else integer("seed", seed, None)


def _epochs(count: int | None) -> int | None:
    """Return a number of epochs, or None for no limit, which MineRL writes as 0 or less."""
    if count is None or integer("num_epochs", count, None) <= 0:
        return None
    return int(count)

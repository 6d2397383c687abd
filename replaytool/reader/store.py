"""`open_store` and `Store`, the starting point for all reading.

A store is a folder of episodes in Zarr format, written by `convert` or `create_store`. `Store`
describes it, makes subsets of its episodes, and creates the samplers that training uses. The work
itself is done by the other modules of this package.
"""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

from replaytool.arguments import (
    Names,
    as_location,
    as_path,
    byte_count,
    integer,
    is_flag,
    resolved,
    with_storage_options,
)
from replaytool.errors import ArgumentError
from replaytool.fields import Array, Field, Fields, select_fields
from replaytool.layout.manifest import CONVERSION_LOG
from replaytool.reader.episodes import Episode, Episodes
from replaytool.reader.index import EpisodeIndex, Indexed, reopen
from replaytool.reader.lanes import Lanes
from replaytool.reader.passes import Schedule
from replaytool.reader.sequences import Sequences
from replaytool.reader.snapshot import Snapshot
from replaytool.reader.statistics import field_statistics
from replaytool.reader.summary import summary
from replaytool.reader.transitions import Transitions
from replaytool.reader.whole_field import whole_field
from replaytool.urls import Location, StorageOptions
from replaytool.wording import counted, short_repr

Selection: TypeAlias = int | str | slice | Iterable[int | str | Episode] | Callable[[Episode], Any]


def open_store(
    path: str | os.PathLike[str],
    max_resident_bytes: float = 2**30,
    mmap: bool = True,
    threads: int = 1,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float | None = None,
    storage_options: StorageOptions = None,
) -> "Store":
    """Open a store for reading. There is nothing to close afterwards.

    For example:

        store = open_store("out.zarr")
        for batch in store.transitions().batches(256):
            batch["observation"], batch["action"], batch["reward"]

    Args:
        path: The folder that `convert` or `create_store` wrote, or its URL, such as
            "s3://bucket/out.zarr". A remote store's files are fetched when they are first read.
        max_resident_bytes: The most bytes of the store's files that may count in this process's
            resident memory (RSS). The store itself may be far larger than this.
        mmap: Whether to memory-map uncompressed fields, so that episodes and sequences are views
            and not copies. Prefer False on a network file system, where an I/O error is then an
            exception, and not a signal that kills the process.
        threads: The most threads to decode compressed fields with. They end before each read
            returns.
        cache_dir: For a URL, the local folder that keeps what is fetched. Processes and stores can
            share it. The default is `$REPLAYTOOL_CACHE`, or else `~/.cache/replaytool`.
        cache_bytes: The most that the cache may hold. The default is half of the disk's free
            space, and at most 100 GB.
        storage_options: For a URL, the options of fsspec's file system, such as `{"anon": True}`.
            Pickles leave out any that may be secret.

    Returns:
        A `Store` of the episodes that the folder holds now. To see episodes that are appended
        later, open it again.

    Raises:
        ReplayError: If the path does not exist (it is also a `FileNotFoundError`), if it is not a
            store, if the store is damaged or needs a newer release, or if an argument is invalid.
            For a URL, this and any later read also raise if the server fails or refuses access.

    Warns:
        ReplayWarning: If the server cannot be reached, and the cache is used without it. The code
            is "store-offline".
    """
    budget = byte_count("max_resident_bytes", max_resident_bytes)
    threads = integer("threads", threads, 1)
    cache = None if cache_dir is None else str(as_path(cache_dir).resolve())
    limit = None if cache_bytes is None else byte_count("cache_bytes", cache_bytes, 1)
    [root] = with_storage_options([resolved(as_location(path))], storage_options)
    return Store(EpisodeIndex(Snapshot(root, budget, bool(mmap), threads, cache, limit)))


class Store(Indexed):
    """A read-only collection of episodes: a whole store on disk, or a subset of one.

    Get one from `open_store`, and subsets from `select` and `split`. Look at the data with
    `episodes` and `array`, and train with `transitions`, `sequences` or `lanes`. A store pickles
    as its path and its selection, without the data.

    Each step has fields, with names like "observation/image", "action" and "reward". Step t holds
    the observation, the action taken there, and the reward that the action earned. In a `fields`
    argument, a name also selects everything under it, so "observation" selects all its parts.

    Besides the stored fields, these are computed when you name them:

    - "next_observation": the following step's observation. On an episode's last step it is the
      final observation, which is the one after the last action. If that was not recorded, a
      terminated episode repeats its last observation, and any other loses its last step.
    - "terminated" and "truncated": true on the last step of an episode that ended in that way.
    - "is_first" and "is_last": true on an episode's first and last step.
    - "episode_index": the episode's number in this store or subset.
    - "step_index": the step's number in its episode.
    - "row_index": the step's row in the result of `array`.
    - "return_to_go": the sum of "reward" from this step to the episode's end, discounted by
      `gamma`.

    A stored field takes precedence over a computed field of the same name.
    """

    @property
    def path(self) -> Location:
        """The absolute path of the store's folder. For a remote one, `str` of this is its URL."""
        return self._index.snapshot.path

    @property
    def num_episodes(self) -> int:
        """The number of episodes in this store or subset."""
        return len(self._index)

    @property
    def num_steps(self) -> int:
        """The total number of steps in those episodes."""
        return int(self._index.lengths.sum())

    @property
    def fps(self) -> float | None:
        """The number of steps in a second of recorded time, or None if that is not known."""
        return self._index.snapshot.manifest.fps

    @property
    def fields(self) -> Mapping[str, Field]:
        """A `Field` for each stored field, by name, with the shape and dtype of one step."""
        return Fields(self._index.snapshot.fields)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the metadata that all episodes share, such as the environment or the robot."""
        return copy.deepcopy(dict(self._index.snapshot.tables.description.metadata))

    @property
    def episodes(self) -> Episodes:
        """A read-only list of `Episode` objects, which can also be indexed by episode id."""
        return Episodes(self)

    @property
    def conversions(self) -> list[dict[str, Any]]:
        """A log entry for each conversion into this store: its format, notes and skipped inputs."""
        return self._index.snapshot.tables.lines(CONVERSION_LOG)

    def select(self, episodes: Selection) -> "Store":
        """Return a subset of the episodes, without copying any data.

        Args:
            episodes: Any one of these:

                - An episode's number or id, or a list of numbers, ids or `Episode` objects. The
                  order is kept, and an episode may be repeated.
                - A slice, such as `slice(100)`.
                - A glob to match ids with, such as "expert/*".
                - A list, array or tensor with one boolean for each episode.
                - A function that takes an `Episode`, and returns whether to keep it.

        Returns:
            A `Store` of those episodes, which are numbered from 0 again.

        Raises:
            ReplayError: If an episode does not exist, if a mask has the wrong length, or if no
                episode is selected.
        """
        if isinstance(episodes, str) and episodes in self._index.positions:
            episodes = [episodes]  # as a glob, an id could match other episodes too
        if isinstance(episodes, slice | str):
            return Store(self._index.subset(episodes))
        if callable(episodes):
            positions = [episode.index for episode in self.episodes if episodes(episode)]
        else:
            positions = self._positions(episodes)
        return Store(self._index.pick(positions))

    def split(self, fraction: float, seed: int = 0) -> tuple["Store", "Store"]:
        """Divide the episodes at random into two subsets, such as for training and validation.

        Args:
            fraction: The share of the episodes that goes to the first subset, between 0 and 1.
                The count is rounded, and each subset gets at least one episode.
            seed: The seed of the choice. The same seed gives the same split on every machine.

        Returns:
            Two `Store` objects that have no episode in common.

        Raises:
            ReplayError: If `fraction` is not between 0 and 1, or if there is only one episode.
        """
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise ArgumentError(
                f"fraction must be between 0 and 1, not {short_repr(fraction)}",
                remedy="Pass the share of the episodes for the first subset, such as 0.9",
            )
        seed = integer("seed", seed, None)
        total = len(self._index.unique_numbers)
        if total < 2:
            raise ArgumentError(
                "There is only 1 distinct episode, and split never divides an episode",
                remedy="Use a store or subset that has at least 2 episodes",
            )
        cut = min(max(round(total * float(fraction)), 1), total - 1)
        first = self._index.subset((seed, slice(cut)))
        second = self._index.subset((seed, slice(cut, None)))
        return Store(first), Store(second)

    def summary(self, episodes: bool = False) -> dict[str, Any]:
        """Return the overview that `replaytool stats` shows, which is fast for any store.

        Args:
            episodes: Whether to add the key "episodes", which lists each episode's id, number of
                steps, total reward and ending. If the store has instructions, each episode also
                has "task", which is that of its first step. No other step data is read.

        Returns:
            A dict of JSON values, with the keys "path", "format_version", "num_episodes",
            "num_steps", "fps", "duration_seconds", "disk_bytes", "lengths", "returns", "endings",
            "metadata", "fields" and "conversions". Sizes on disk and the fields' ranges of values
            are those of the whole store, even for a subset.
        """
        return summary(self._index, episodes)

    def statistics(self, fields: Names | None = None) -> dict[str, dict[str, Any]]:
        """Compute the mean, standard deviation, extremes and quantiles of stored fields.

        This reads all the steps of those fields, a block at a time. Pass the result to
        `normalize` or `save_statistics`.

        Args:
            fields: A name or a list of names of stored fields. None means all of them.

        Returns:
            A dict for each field, by name. Its "mean", "std", "min", "max", "q01", "q10", "q50",
            "q90" and "q99" are float64 arrays with the shape of one step, or with one value for
            each channel of an image. "count" is the number of steps, or of pixels. All are exact,
            unless "quantiles_estimated" is true: the quantiles then come from an even sample of
            about 64 MiB. Only finite values are used, and an element that has none gives NaN.

        Raises:
            ReplayError: If a name is not that of a stored field, or if a field is complex.

        Warns:
            ReplayWarning: If a field has NaN or infinite values. The code is
                "statistics-skipped-values".
        """
        stored = self._index.snapshot.steps
        names = list(stored) if fields is None else select_fields(fields, stored)
        # A comprehension is a stack frame only before Python 3.12, which would move a warning.
        return dict(zip(names, map(partial(field_statistics, self._index), names), strict=True))

    def array(self, name: str, gamma: float = 1.0) -> Array:
        """Return one field of all the steps, with the episodes end to end.

        Args:
            name: The full name of one stored or computed field. `Store` lists the computed ones.
            gamma: The discount factor of "return_to_go".

        Returns:
            A read-only array of shape `(num_steps, ...)`. It is a view of the store's files if
            the field is uncompressed and the steps are mapped in one piece. Otherwise it is a
            copy, which must fit in memory.

        Raises:
            ReplayError: If there is no such field. It is also a `KeyError`.

        Warns:
            ReplayWarning: If a next observation is unknown for some last steps, which then repeat
                their own observation. The code is "next-observation-repeated".
        """
        return whole_field(self._index, name, gamma)

    def sequences(
        self,
        seq_len: int,
        stride: int = 1,
        fields: Names | None = None,
        pad: Sequence[int] | None = None,
        offsets: Mapping[str, Iterable[int]] | None = None,
        gamma: float = 1.0,
        fill: str = "edge",
    ) -> Sequences:
        """Return a dataset of all the runs of `seq_len` consecutive steps within an episode.

        Sequences never cross an episode boundary, so without `pad`, an episode that is shorter
        than `seq_len` gives none. They are ordered by episode, and then by their first step.

        Args:
            seq_len: The number of steps in a sequence.
            stride: The number of steps from the start of one sequence to the start of the next.
            fields: A name or a list of names, of stored fields or of the computed ones that
                `Store` lists. None means all the stored fields.
            pad: `(before, after)`, the number of steps by which a sequence may extend past the
                start and the end of its episode. Each is at most `seq_len - 1`. This adds the key
                "mask", which is true on real steps and false on padding.
            offsets: The steps to read for particular fields, counted from the sequence's start.
                For example, `{"observation": [-1, 0], "action": range(16)}` reads two
                observations and sixteen actions. These fields are included whatever `fields`
                says, steps outside the episode are padded, and each name adds "mask/<name>".
            gamma: The discount factor of "return_to_go".
            fill: What padding holds: "edge" repeats the episode's nearest step, and "zero" is
                zeros.

        Returns:
            A `Sequences` dataset. Index it for one sequence, or call its `batches` method.

        Raises:
            ReplayError: If a field does not exist (it is also a `KeyError`), if no episode is long
                enough, or if an argument is invalid.
        """
        return Sequences(self, seq_len, stride, fields, pad, offsets, gamma, fill)

    def transitions(
        self,
        fields: Names | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int = 1,
        fill: str = "edge",
        terminal: str | None = None,
    ) -> Transitions:
        """Return a dataset of one-step or n-step transitions, for methods such as Q-learning.

        Whatever the options, the target for a transition is
        `reward + discount * value(next_observation)`.

        A transition covers k steps, where k is `n_step` unless the episode ends sooner. "reward"
        is their discounted sum, and "next_observation" is the observation after them. "discount"
        is `gamma ** k`, or 0 if "terminated". "terminated" and "truncated" describe the last of
        the k steps, and every other field is that of the first.

        An episode's last step is left out if the episode did not terminate and the observation
        after that step was not recorded.

        Args:
            fields: A name or a list of names, of stored fields, "discount", or the computed ones
                that `Store` lists. None means "observation", "action", "reward",
                "next_observation", "terminated", "truncated" and "discount", where they exist.
            n_step: The most steps that a transition covers.
            gamma: The discount factor, of "reward", "discount" and "return_to_go".
            stack: The number of frames to stack. Above 1, observations and next observations get
                an extra axis that holds the latest `stack` frames, oldest first.
            fill: What a stack holds before the episode's start: "edge" repeats the first frame,
                and "zero" is zeros.
            terminal: The name of a stored field of 0s and 1s that marks terminal states inside
                episodes, as in D4RL's antmaze. A transition stops at such a step, and counts as
                terminated.

        Returns:
            A `Transitions` dataset. Index it for one transition, or call its `batches` method.

        Raises:
            ReplayError: If a field does not exist (it is also a `KeyError`), if no step has a
                known next observation, or if an argument is invalid.
        """
        return Transitions(self, fields, n_step, gamma, stack, fill, terminal)

    def lanes(
        self,
        batch_size: int,
        seq_len: int,
        fields: Names | None = None,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        gamma: float = 1.0,
    ) -> Lanes:
        """Return batches for a recurrent model, in which each batch continues the one before.

        Each row of the batch is a "lane" that plays whole episodes back to back, so the model can
        carry its state from batch to batch. Every step comes once in each epoch.

        A batch always has two more keys. "is_first" is true where an episode starts, so reset the
        state there. "mask" is false where a lane has run out of episodes and holds only padding,
        so leave those steps out of the loss.

        Args:
            batch_size: The number of lanes, on each rank.
            seq_len: The number of steps that each lane advances in one batch.
            fields: A name or a list of names, of stored fields or of the computed ones that
                `Store` lists. None means all the stored fields.
            shuffle: Whether to shuffle the episodes in each epoch.
            seed: The seed of the shuffle. Use the same seed on every rank.
            epochs: How many epochs one loop over the result covers. A lane runs straight on from
                one epoch into the next. None means that the loop never ends.
            rank: This process's number in distributed training, from 0 to `world_size - 1`.
            world_size: The number of processes. They get different episodes and equally many
                batches, so a rank's last batches may be all padding.
            gamma: The discount factor of "return_to_go".

        Returns:
            A `Lanes`, which yields dicts from field names to writable arrays of shape
            `(batch_size, seq_len, ...)`.

        Raises:
            ReplayError: If a field does not exist (it is also a `KeyError`), if there are fewer
                episodes than ranks, or if an argument is invalid.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        return Lanes(self, seq_len, fields, schedule, gamma)

    def _positions(self, chosen: Any) -> list[int]:
        """Return the positions of the episodes that a mask, or one or more keys, select."""
        if hasattr(chosen, "tolist"):
            chosen = chosen.tolist()  # an array or a tensor
        keys = list(chosen) if isinstance(chosen, Iterable) else [chosen]
        if not keys or not all(map(is_flag, keys)):
            return list(map(self.episodes._position, keys))
        if len(keys) != self.num_episodes:
            raise ArgumentError(
                f"The mask given to select has {counted(len(keys), 'value')} for "
                f"{counted(self.num_episodes, 'episode')}",
                remedy="Pass one True or False for each episode",
            )
        return [position for position, is_chosen in enumerate(keys) if is_chosen]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._index,)

    def __repr__(self) -> str:
        shapes = ", ".join(
            f"{field.name} {field.dtype}{list(field.shape)}" for field in self.fields.values()
        )
        counts = f"{counted(self.num_episodes, 'episode')}, {counted(self.num_steps, 'step')}"
        return f"<Store {str(self.path)!r}: {counts}; {shapes}>"


_Fields = Fields  # the pickles of release 0.1.0 refer to it by this name


def _reopen(*saved: Any) -> Store:
    """Rebuild a store that release 0.1.0 pickled. Those pickles call this function by name."""
    return Store(reopen(*saved))

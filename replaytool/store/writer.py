"""`create_store` and `Writer`, with which users write episodes to a store from their own code.

This module turns the user's dicts, lists and numbers into arrays, and tracks which thread is
building which episode. `Recording` does the writing.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

import numpy as np

from replaytool.arguments import as_array, flag
from replaytool.casts import exact_cast
from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayWarning, close_or_warn
from replaytool.fields import BLOCK_BYTES, Array, flatten, is_observation
from replaytool.schema import TEXT
from replaytool.store.codec_selection import CodecArgument, Compress
from replaytool.store.recording import Recording
from replaytool.store.spool import OpenEpisode, describe_lengths
from replaytool.versions import Self
from replaytool.wording import short_repr


def create_store(
    path: str | os.PathLike[str],
    *,
    append: bool = False,
    overwrite: bool = False,
    compress: Compress = False,
    fps: float | None = None,
    codec: CodecArgument = None,
    metadata: Mapping[str, Any] | None = None,
    names: Mapping[str, Iterable[str]] | None = None,
) -> "Writer":
    """Open a store for writing, and return its writer. Use it in a `with` block.

    Args:
        path: The store's folder. By convention its name ends in ".zarr".
        append: Whether to add to the store at `path`. If there is none, it is created.
        overwrite: Whether to replace the store at `path`. The old one remains until the first
            commit.
        compress: True to use Zstd for every field of at least 1 KiB per step, or the names of the
            fields to use it for.
        fps: The number of steps per second, if it is known.
        codec: "raw", "zstd", "jpeg" or "video", for every field that suits it, or a dict of those
            by field name. The last two take a quality from 1 to 100, as in "jpeg:85". Fields are
            raw by default. An append keeps the store's codecs.
        metadata: JSON values that describe all the episodes, such as the robot's type.
        names: A label for each element of a field, such as `{"action": ["wrist", "elbow"]}`.

    Returns:
        A `Writer`, which is the only one that can write to the store until it is closed.

    Raises:
        FileExistsError: `path` holds something other than a store, or holds a store and neither
            `append` nor `overwrite` is set.
        ValueError: An argument is invalid, or asks an append to change a field's codec.
        TypeError: An argument has the wrong type.
        ReplayError: Another writer has the store open, or it is damaged or cannot be written. The
            errors above are also instances of this class.
    """
    return Writer(
        Recording(
            path,
            append=append,
            overwrite=overwrite,
            compress=compress,
            fps=fps,
            codec=codec,
            metadata=metadata,
            names=names,
        )
    )


class Writer:
    """Writes episodes to a store, either whole or step by step. Get one from `create_store`.

    Finished episodes are committed every few seconds while the writer is in use, and also when it
    is closed, garbage collected or left open at exit. If an exception ends the `with` block, the
    finished episodes are kept and any open one is discarded.

    The first step decides the store's fields, dtypes and shapes. Arrays keep their dtype. Python
    numbers have none, so they take their field's dtype if that changes no value. A reward that is
    first given as a Python number is stored as float64.

    Threads may share a writer, and each has its own open episode for `add_step`. A forked process
    cannot use it.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._open: dict[threading.Thread, OpenEpisode | None] = {}
        self._is_concurrent = False  # whether two threads have had episodes open at the same time
        self._threads_that_ended_episodes: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._has_ended_episode = False
        weakref.finalize(self, close_or_warn, recording.close, recording.path.parent)

    def add_episode(
        self,
        steps: Mapping[str, Any],
        *,
        terminated: bool = False,
        truncated: bool = False,
        final_observation: Any = None,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Add a whole episode.

        Args:
            steps: A flat or nested dict of arrays, each with one row for each step. Nested keys are
                joined with "/". If the observations have one more row than the other fields, that
                row is the final observation.
            terminated: Whether the episode ended in a terminal state.
            truncated: Whether it was cut short, such as by a time limit. If both flags are true it
                counts as terminated, and if neither is, as unfinished.
            final_observation: The observation after the last action, as the environment returned
                it, or as a dict with full field names such as "observation/image".
            id: A unique name for the episode. The default is "episode_N", with the next free
                number.
            metadata: JSON values that describe this episode.

        Returns:
            True if the episode was added, or False if the store already has an identical episode
                with this `id`.

        Raises:
            ValueError: The fields have different lengths or do not match the store's, the final
                observation is given twice, or a different episode has this `id`. Nothing is added.
            TypeError: An argument has the wrong type.
            ReplayError: The writer is closed, or the store cannot be written. The errors above are
                also instances of this class.
        """
        terminated = _flag("terminated", terminated)
        truncated = _flag("truncated", truncated)
        with self._recording.exclusive():
            return self._add_whole(
                self._arrays(steps), terminated, truncated, final_observation, id, metadata
            )

    def add_step(self, step: Mapping[str, Any]) -> None:
        """Add one step to this thread's open episode, starting an episode if there is none.

        Args:
            step: A flat or nested dict, usually of an "observation", the "action" taken after
                seeing it, and the "reward" for that action. The values are copied.

        Raises:
            ValueError: The fields, dtypes or shapes differ from those of earlier steps. The step is
                not added, and the episode stays open.
            TypeError: `step` is not a dict.
            ReplayError: The writer is closed, or the store cannot be written. The errors above are
                also instances of this class.
        """
        with self._recording.exclusive():
            block = {name: value[None] for name, value in self._arrays(step).items()}
            thread = self._thread_to_add_to()
            self._open[thread] = self._recording.add(self._open.get(thread), block)
            self._recording.commit_if_due()

    def end_episode(
        self,
        *,
        terminated: bool = False,
        truncated: bool = False,
        final_observation: Any = None,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Finish the episode that `add_step` built.

        Args:
            terminated: Whether the episode ended in a terminal state.
            truncated: Whether it was cut short, such as by a time limit. If both flags are true it
                counts as terminated, and if neither is, as unfinished.
            final_observation: The observation after the last action, as the environment returned
                it, or as a dict with full field names such as "observation/image".
            id: A unique name for the episode. The default is "episode_N", with the next free
                number.
            metadata: JSON values that describe this episode.

        Returns:
            True if the episode was added, or False if the store already has an identical episode
                with this `id`.

        Raises:
            ValueError: No episode is open, the final observation does not match the other
                observations, or a different episode has this `id`. An open episode stays open.
            TypeError: An argument has the wrong type.
            ReplayError: The writer is closed, or the store cannot be written. The errors above are
                also instances of this class.
        """
        with self._recording.exclusive():
            thread = self._thread_to_end()
            episode = self._open.get(thread)
            if episode is None:
                raise ArgumentError(
                    "This thread has no open episode to end. Call add_step before end_episode."
                )
            terminated = _flag("terminated", terminated)
            truncated = _flag("truncated", truncated)
            final = self._final(final_observation)
            try:
                added = self._recording.end(episode, terminated, truncated, final, id, metadata)
                self._open[thread] = None
                self._has_ended_episode = True
                self._threads_that_ended_episodes.add(thread)
            finally:
                self._drop_unusable_episodes()
            self._recording.commit_if_due()
            return added

    def commit(self) -> None:
        """Make every finished episode durable, and visible to readers that open the store later.

        Raises:
            ReplayError: The writer is closed, or the store cannot be written. On Windows, that
                includes a reader having it open, in which case a later commit adds the episodes.
        """
        with self._recording.exclusive():
            self._recording.commit()

    def close(self) -> None:
        """Commit, and release the store for other writers. Closing again does nothing.

        The steps of an open episode are kept, as an unfinished episode.

        Raises:
            ReplayError: The store cannot be written. If the cause is a reader on Windows, the
                episodes are kept beside the store, and its next writer commits them.
        """
        if self._recording.is_forked:
            return
        with self._recording.exclusive():
            if self._recording.closed:
                return
            try:
                self._drop_unusable_episodes()
                for episode in filter(None, self._open.values()):
                    self._recording.end(episode)
            finally:
                self._recording.close()
        unended = [
            thread
            for thread, episode in self._open.items()
            if episode and thread not in self._threads_that_ended_episodes
        ]
        if unended and self._is_concurrent and self._has_ended_episode:
            text = (
                f"{self._recording.path}: the thread {short_repr(unended[0].name)} added steps "
                "but never called end_episode, so they were stored as a separate, unfinished "
                "episode. If several threads took turns adding to one episode, that episode is now "
                "split. Add all the steps of an episode from one thread."
            )
            warnings.warn(ReplayWarning(text, code="unended-thread-episode"), stacklevel=2)
        if not self._recording.num_episodes:
            text = (
                f"{self._recording.path}: no episode was added, so no store was written. "
                "Call add_episode or add_step before closing the writer."
            )
            warnings.warn(ReplayWarning(text, code="nothing-recorded"), stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._recording.close()

    def __repr__(self) -> str:
        return f"<Writer {str(self._recording.path)!r}: {self._recording.num_episodes:,} episodes>"

    def _add_whole(
        self,
        arrays: dict[str, Array],
        terminated: bool,
        truncated: bool,
        final_observation: Any,
        id: str | None,
        metadata: Mapping[str, Any] | None,
    ) -> bool:
        """Write an episode in blocks of bounded size, and discard it if any part fails."""
        length = _episode_length(arrays)
        extra = {name: rows[length:] for name, rows in arrays.items() if len(rows) > length}
        if extra and final_observation is not None:
            raise ArgumentError(
                "The final observation is given twice: the observations have one more row than the "
                "other fields, and final_observation was passed too. Remove one of them."
            )
        step_bytes = sum(rows[:1].nbytes for rows in arrays.values())
        block_steps = max(1, BLOCK_BYTES // max(1, step_bytes))
        episode = None
        try:
            for start in range(0, length, block_steps):
                rows = slice(start, min(start + block_steps, length))
                block = {name: array[rows] for name, array in arrays.items()}
                episode = self._recording.add(episode, block)
            assert episode is not None
            final = extra or self._final(final_observation)
            added = self._recording.end(episode, terminated, truncated, final, id, metadata)
        except BaseException:
            if episode is not None:
                self._recording.discard(episode)
            raise
        self._recording.commit_if_due()
        return added

    def _thread_to_add_to(self) -> threading.Thread:
        """Return the current thread, after giving it any episode that it should continue.

        If threads have only ever added steps one at a time, and the last one exited with its
        episode open, the current thread takes that episode over.
        """
        thread = threading.current_thread()
        if self._open.get(thread) is None:
            busy = [owner for owner, episode in self._open.items() if episode]
            if busy and not self._is_concurrent and not busy[0].is_alive():
                self._open[thread] = self._open.pop(busy[0])
            elif busy:
                self._is_concurrent = True
        return thread

    def _thread_to_end(self) -> threading.Thread:
        """Return the thread whose episode `end_episode` should finish.

        This is normally the current thread. If exactly one episode is open, another thread may end
        it, unless that thread is itself one of several that record concurrently.
        """
        thread = threading.current_thread()
        busy = [owner for owner, episode in self._open.items() if episode]
        may_end_any = thread not in self._open or not self._is_concurrent
        return busy[0] if may_end_any and len(busy) == 1 else thread

    def _drop_unusable_episodes(self) -> None:
        """Discard episodes that an error interrupted, and forget exited threads that have none."""
        for thread, episode in list(self._open.items()):
            if episode is not None and episode.is_broken:
                self._recording.discard(episode)
                self._open[thread] = None
            if self._open[thread] is None and not thread.is_alive():
                del self._open[thread]

    def _arrays(self, tree: Mapping[str, Any]) -> dict[str, Array]:
        """Return a nested dict of values as a flat dict of arrays."""
        if not isinstance(tree, Mapping):
            raise ArgumentTypeError(
                "A step or an episode must be a dict of fields, such as "
                f'{{"observation": ..., "action": ...}}, not {type(tree).__name__}.'
            )
        return {name: self._array(name, value) for name, value in flatten(tree).items()}

    def _final(self, observation: Any) -> dict[str, Array] | None:
        """Return a final observation as a block of one row, keyed by full field names."""
        if observation is None:
            return None
        as_given = flatten(observation)
        prefixed = flatten(observation, "observation")
        is_known = prefixed.keys() <= self._recording.schema.keys()
        has_full_names = all(map(is_observation, as_given)) and not is_known
        leaves = as_given if has_full_names else prefixed
        return {name: self._array(name, value)[None] for name, value in leaves.items()}

    def _array(self, name: str, value: Any) -> Array:
        """Return a value as an array. Python numbers take the field's dtype if that is exact."""
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        array = as_array(name, value)
        if array.dtype.kind not in "bif" or not _is_python_numbers(value):
            return array
        if array.ndim and _was_rounded(value, array):
            raise ArgumentError(
                f"{short_repr(name)} has large integers that NumPy would round to floats. "
                "Pass a NumPy array with an explicit dtype instead of a list."
            )
        kind = self._recording.schema.get(name)
        if kind:
            dtype = kind.dtype
        elif name == "reward":
            dtype = "float64"  # a first reward of 0 must not make the field an integer one
        else:
            return array
        if dtype == TEXT or dtype == array.dtype:
            return array
        cast = exact_cast(array, dtype)
        return array if cast is None else cast


def _flag(name: str, value: Any) -> bool:
    """Return `terminated` or `truncated` as a bool. None counts as False."""
    remedy = "It says how the whole episode ended, so if you have one for each step, pass the last"
    return value is not None and flag(name, value, remedy)


def _was_rounded(numbers: Any, array: Array) -> bool:
    """Return whether making `array` from a list rounded any of its large integers."""
    if array.dtype.kind != "f":
        return False
    large = np.abs(array) >= 2**53
    return bool(np.any(large) and (np.array(numbers, object) != array.astype(object))[large].any())


def _is_python_numbers(value: Any) -> bool:
    """Return whether a value, or the first item in nested lists, is a Python number or bool."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (bool, int, float)


def _episode_length(arrays: Mapping[str, Array]) -> int:
    """Return the number of steps, or raise `ArgumentError` if the fields' lengths disagree."""
    for name, rows in arrays.items():
        if not rows.ndim:
            raise ArgumentError(
                f"{short_repr(name)} is a single value, but a field needs one row for each step. "
                "If it describes the whole episode, pass it in metadata instead."
            )
    observation_lengths = {len(rows) for name, rows in arrays.items() if is_observation(name)}
    step_lengths = {len(rows) for name, rows in arrays.items() if not is_observation(name)}
    if not step_lengths:
        step_lengths = observation_lengths
    length = min(step_lengths, default=0)
    if len(step_lengths) > 1 or observation_lengths not in (set(), {length}, {length + 1}):
        raise ArgumentError(
            f"The episode's fields have different numbers of rows: {describe_lengths(arrays)}. "
            "Give every field one row for each step. The observations may all have one more row, "
            "for the final observation."
        )
    if not length:
        raise ArgumentError("The episode has no steps. Give every field at least one row.")
    return length

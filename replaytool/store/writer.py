"""`create_store`: writing your own episodes."""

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
from replaytool.errors import ArgumentError, ArgumentTypeError, close_or_warn
from replaytool.fields import BLOCK_BYTES, Array, flatten, is_observation
from replaytool.schema import TEXT
from replaytool.store.codec_selection import CodecArgument, Compress
from replaytool.store.recording import Recording
from replaytool.store.spool import OpenEpisode
from replaytool.versions import Self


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
    """Open a store for writing; use it in a `with` block.

    `codec` is "raw", "zstd", "jpeg" or "jpeg:Q", or a dict that gives fields theirs. `compress` is
    Zstd, for all large fields or for those named. `append=True` adds to the store at `path`, or
    creates it. `overwrite=True` replaces it at the first commit. `metadata` is what holds for every
    episode, and `names` gives fields a label for each element of a step.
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
    """Streams episodes into a store.

    Finished episodes are committed every few seconds, and when the writer is closed, dropped or
    left open at exit. Arrays keep their dtype. Plain Python numbers have none, so they take
    their field's if that changes no value; a reward given that way starts as float64.

    Threads may share a writer. Each has its own open episode for `add_step`.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._open: dict[threading.Thread, OpenEpisode | None] = {}
        self._is_concurrent = False
        self._enders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._has_ended = False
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
        """Add a whole episode, given as a flat or nested dict of arrays with a row for each step.

        Observations with one row more than the other fields supply the final observation.
        Returns False, adding nothing, if the store has this very episode under this `id`.
        """
        ending = _flag("terminated", terminated), _flag("truncated", truncated)
        with self._recording.exclusive():
            return self._add_whole(self._arrays(steps), ending, final_observation, id, metadata)

    def add_step(self, step: Mapping[str, Any]) -> None:
        """Add one step to the open episode: the observation, the action taken, its reward."""
        with self._recording.exclusive():
            block = {name: value[None] for name, value in self._arrays(step).items()}
            thread = self._claim()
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
        """Finish the episode that `add_step` built. Returns what `add_episode` would."""
        with self._recording.exclusive():
            thread = self._thread_to_end()
            episode = self._open.get(thread)
            if episode is None:
                raise ArgumentError("No episode is open. Call add_step before end_episode.")
            ending = _flag("terminated", terminated), _flag("truncated", truncated)
            final = self._final(final_observation)
            try:
                added = self._recording.end(episode, *ending, final, id, metadata)
                self._open[thread], self._has_ended = None, True
                self._enders.add(thread)
            finally:
                self._drop_spent_episodes()
            self._recording.commit_if_due()
            return added

    def commit(self) -> None:
        """Make every finished episode durable and visible to readers that open the store now."""
        with self._recording.exclusive():
            self._recording.commit()

    def close(self) -> None:
        """Commit and release the store. Steps of an open episode are kept, as an unfinished one."""
        if self._recording.is_forked:
            return
        with self._recording.exclusive():
            if self._recording.closed:
                return
            try:
                self._drop_spent_episodes()
                for episode in filter(None, self._open.values()):
                    self._recording.end(episode)
            finally:
                self._recording.close()
        strays = [t for t, episode in self._open.items() if episode and t not in self._enders]
        if strays and self._is_concurrent and self._has_ended:
            warnings.warn(
                f"{self._recording.path}: the steps of {strays[0].name} were never ended, and are "
                "an episode of their own. If threads took turns at one episode, it is now split: "
                "add all its steps from one thread.",
                stacklevel=2,
            )
        if not self._recording.num_episodes:
            message = f"{self._recording.path}: no episode was added, so no store was written."
            warnings.warn(message, stacklevel=2)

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
        ending: tuple[bool, bool],
        final_observation: Any,
        id: str | None,
        metadata: Mapping[str, Any] | None,
    ) -> bool:
        length = _episode_length(arrays)
        extra = {name: rows[length:] for name, rows in arrays.items() if len(rows) > length}
        if extra and final_observation is not None:
            raise ArgumentError(
                "The final observation is given twice: as an extra row and as an argument. "
                "Drop one of them."
            )
        step = max(1, BLOCK_BYTES // max(1, sum(rows[:1].nbytes for rows in arrays.values())))
        episode = None
        try:
            for start in range(0, length, step):
                rows = slice(start, min(start + step, length))
                episode = self._recording.add(episode, {k: v[rows] for k, v in arrays.items()})
            assert episode is not None
            final = extra or self._final(final_observation)
            added = self._recording.end(episode, *ending, final, id, metadata)
        except BaseException:
            if episode is not None:
                self._recording.discard(episode)
            raise
        self._recording.commit_if_due()
        return added

    def _claim(self) -> threading.Thread:
        """This thread. One that ended while it alone added steps hands its episode on to it."""
        thread = threading.current_thread()
        if self._open.get(thread) is None:
            busy = [each for each, episode in self._open.items() if episode]
            if busy and not self._is_concurrent and not busy[0].is_alive():
                self._open[thread] = self._open.pop(busy[0])
            elif busy:
                self._is_concurrent = True
        return thread

    def _thread_to_end(self) -> threading.Thread:
        """This one, unless it is not one of several actors and only one has an open episode."""
        thread = threading.current_thread()
        busy = [each for each, episode in self._open.items() if episode]
        may_end_any = thread not in self._open or not self._is_concurrent
        return busy[0] if may_end_any and len(busy) == 1 else thread

    def _drop_spent_episodes(self) -> None:
        """Those that an error tore, and the empty places of threads that have ended."""
        for thread, episode in list(self._open.items()):
            if episode is not None and episode.torn:
                self._recording.discard(episode)
                self._open[thread] = None
            if self._open[thread] is None and not thread.is_alive():
                del self._open[thread]

    def _arrays(self, tree: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(tree, Mapping):
            raise ArgumentTypeError(f"Expected a dict of fields, not a {type(tree).__name__}.")
        return {name: self._array(name, value) for name, value in flatten(tree).items()}

    def _final(self, observation: Any) -> dict[str, Array] | None:
        """A final observation as a block of one row, given bare or under its full names."""
        if observation is None:
            return None
        given, bare = flatten(observation), flatten(observation, "observation")
        is_known = bare.keys() <= self._recording.schema.keys()
        leaves = given if all(map(is_observation, given)) and not is_known else bare
        return {name: self._array(name, value)[None] for name, value in leaves.items()}

    def _array(self, name: str, value: Any) -> Array:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        array = as_array(name, value)
        if array.dtype.kind not in "bif" or not _is_plain(value):
            return array
        if array.ndim and _was_rounded(value, array):
            raise ArgumentError(
                f"{name!r} has whole numbers that NumPy would round. Pass an array, with a dtype."
            )
        kind = self._recording.schema.get(name)
        dtype = kind.dtype if kind else "float64" if name == "reward" else array.dtype
        if dtype == TEXT or dtype == array.dtype:
            return array
        cast = exact_cast(array, dtype)
        return array if cast is None else cast


def _flag(name: str, value: Any) -> bool:
    remedy = "It says how the whole episode ended. If you have a flag for each step, pass the last"
    return value is not None and flag(name, value, remedy)


def _was_rounded(numbers: Any, array: Array) -> bool:
    large = array.dtype.kind == "f" and np.abs(array) >= 2**53
    return bool(np.any(large) and (np.array(numbers, object) != array.astype(object))[large].any())


def _is_plain(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (bool, int, float)


def _episode_length(arrays: Mapping[str, Array]) -> int:
    for name, rows in arrays.items():
        if not rows.ndim:
            raise ArgumentError(
                f"{name!r} is a single value, not a row for each step. Pass it in metadata=."
            )
    observed = {len(rows) for name, rows in arrays.items() if is_observation(name)}
    others = {len(rows) for name, rows in arrays.items() if not is_observation(name)} or observed
    length = min(others, default=0)
    if len(others) > 1 or observed not in (set(), {length}, {length + 1}):
        found = ", ".join(f"{name!r} has {len(rows)}" for name, rows in arrays.items())
        raise ArgumentError(
            "Every field needs one row for each step, and observations may have one more, "
            f"but {found}."
        )
    if not length:
        raise ArgumentError("The episode has no steps. Give it at least one.")
    return length

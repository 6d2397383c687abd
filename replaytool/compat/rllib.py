"""A replay buffer for RLlib's DQN that keeps its steps on disk.

`ReplayBuffer` replaces the plain and the prioritised episode buffer of RLlib's new API stack. This
module needs `ray[rllib]`, but it never starts Ray.
"""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from replaytool.arguments import fraction, integer
from replaytool.buffer import memory, pickling, processes
from replaytool.buffer.ring import Ring
from replaytool.buffer.transitions import transitions
from replaytool.compat.rllib_values import STRUCTURES, rebuilt, sliced, stored_values
from replaytool.errors import ArgumentError, ArgumentTypeError, MissingExtraError
from replaytool.fields import Array
from replaytool.wording import counted

try:
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils import metrics as metric_names
    from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
except ImportError as error:
    # The extra replaytool[rllib] only reads and writes RLlib's files, so it does not bring Ray.
    raise MissingExtraError(
        f"This needs RLlib, which is not installed or cannot be imported ({error})",
        remedy='Run: pip install "ray[rllib]"',
    ) from error

_DEFAULT_BETA = 0.4  # as in DQN's default configuration
_LEAST_PRIORITY = 1e-12  # as in RLlib's prioritised buffer


class _OpenEpisode(NamedTuple):
    """An episode that may get more steps: its `env` in the underlying buffer, and its last row."""

    env: int
    last_row: int


class ReplayBuffer(PrioritizedEpisodeReplayBuffer):  # type: ignore[misc]
    """A replacement for RLlib's episode replay buffers that keeps its steps in a folder.

    Name the class in DQN's configuration, as a string. The other keys are its arguments:

        config = DQNConfig().training(
            replay_buffer_config={
                "type": "replaytool.compat.rllib.ReplayBuffer",
                "capacity": 1_000_000,
                "alpha": 0.6,  # optional
            }
        )

    It supports Box, Discrete, Dict and Tuple spaces, but not recurrent modules, multi-agent
    episodes or the old API stack. Any thread may call any method. A pickle contains all its steps.

    Args:
        capacity: The most steps to keep. The oldest are dropped one at a time.
        path: The folder for the steps. By default it is a temporary one.
        resume: What to do with steps that the folder already has, as for `replaytool.ReplayBuffer`.
        alpha: The exponent for prioritised replay, from 0 to 1. With 0, sampling is uniform.
        beta: The exponent of the importance weights, from 0 to 1, if `sample` is not given one.
            None means 0.4.
        batch_size_B: The number of transitions to draw, if `sample` is not given one.
        metrics_num_episodes_for_smoothing: The number of values in each averaged metric.
        **kwargs: Other settings, which are ignored, as they are by RLlib's buffers.

    Attributes:
        buffer: The underlying `replaytool.ReplayBuffer`. Call its `checkpoint` to save the latest
            steps, or its `close` to let another algorithm write. `set_state` replaces it.

    Raises:
        FileExistsError: If something other than a replay buffer is at `path`.
        ReplayError: If an argument is invalid, or the folder is damaged.
    """

    def __init__(
        self,
        capacity: int = 10_000,
        *,
        path: str | os.PathLike[str] | None = None,
        resume: bool | None = None,
        alpha: float = 0.0,
        beta: float | None = None,
        batch_size_B: int = 16,
        metrics_num_episodes_for_smoothing: int = 100,
        **kwargs: Any,
    ) -> None:
        # The direct parent's initialiser is skipped, because it allocates trees of priorities.
        EpisodeReplayBuffer.__init__(
            self, integer("capacity", capacity, 1), batch_size_B=batch_size_B, batch_length_T=1
        )
        self._alpha = fraction("alpha", alpha)
        self._beta = _DEFAULT_BETA if beta is None else fraction("beta", beta)
        self._smoothing = metrics_num_episodes_for_smoothing
        # The ring's own mutex is not enough, because `set_state` replaces the ring.
        self._mutex = processes.new_mutex()
        self._spaces: dict[str, Any] = {}
        self._use(memory.ReplayBuffer(path, capacity, None, alpha, resume=resume))
        self._path = None if path is None else self.buffer.path

    def _use(self, buffer: memory.ReplayBuffer) -> None:
        """Make this the underlying buffer, and forget what was known about any earlier one."""
        self.buffer = buffer
        ring = memory.ring_of(buffer)
        # These are by episode id, and the one that has waited longest for a step is first.
        self._open_episodes: OrderedDict[Any, _OpenEpisode] = OrderedDict()
        self._free_envs: list[int] = []
        self._last_drawn: Array = np.empty(0, np.int64)
        self._max_priority = max(1.0, ring.priorities.greatest) if ring.priorities else 1.0
        self._counted_rows = (0, 0)
        self._num_episodes = 0

    def add(self, episodes: Any, weight: float | None = None) -> None:
        """Add the steps of episodes. A chunk continues the earlier one that has the same `id_`.

        Args:
            episodes: A `SingleAgentEpisode`, or a list of them. Their lookback, infos and extra
                model outputs are not stored.
            weight: The priority of the new steps. By default it is the highest so far.

        Raises:
            TypeError: If they are multi-agent episodes, or batches of the old API stack.
            ValueError: If they come from a recurrent module, or their observations or actions
                differ in form from the earlier ones. The episodes before the faulty one may
                have been added.
            ReplayError: If another buffer is writing to the folder, or the disk refused a write.
        """
        chunks = episodes if isinstance(episodes, list | tuple) else [episodes]
        for chunk in chunks:
            _check_episode(chunk)
        if weight is not None and not 0 <= weight < np.inf:
            raise ArgumentError(
                f"weight is {weight}, but it must be finite and at least 0",
                remedy="Pass None to give the new steps the highest priority so far",
            )
        with self._mutex, memory.ring_of(self.buffer).mutex:
            priority = self._max_priority if weight is None else max(weight, _LEAST_PRIORITY)
            for chunk in filter(len, chunks):
                self._add_chunk(chunk, priority)

    def _add_chunk(self, chunk: Any, priority: float) -> None:
        ring = memory.ring_of(self.buffer)
        count = len(chunk)
        observations, actions = stored_values(ring, chunk)
        is_last = np.arange(count, dtype=np.int64) == count - 1
        env = self._env_for(chunk.id_)
        self.get_num_episodes()  # the count must be current before it is adjusted
        self.buffer.add_batch(
            sliced(observations, slice(None, -1)),
            actions,
            np.asarray(chunk.get_rewards(), np.float64),
            sliced(observations, slice(1, None)),
            is_last & bool(chunk.is_terminated),
            is_last & bool(chunk.is_truncated),
            np.full(count, env, np.int64),
        )
        self._track(chunk, env)
        self._count_added(count)
        self._spaces = {
            "observation_space": chunk.observation_space,
            "action_space": chunk.action_space,
        }
        if ring.priorities is not None:
            # The ring would use the highest priority that it holds now, which may have fallen.
            rows = np.arange(max(ring.first, ring.stop - count), ring.stop, dtype=np.int64)
            memory.set_priorities(ring, rows, np.full(len(rows), priority))

    def _env_for(self, episode_id: Any) -> int:
        """Return an open episode's `env`, or else the free one that `_track` will reserve."""
        if episode_id in self._open_episodes:
            return self._open_episodes[episode_id].env
        if not self._free_envs:
            self._free_envs.append(len(self._open_episodes))
        # An abandoned episode must not be continued by one that starts from the same observation.
        memory.ring_of(self.buffer).end_episode(self._free_envs[-1])
        return self._free_envs[-1]

    def _track(self, chunk: Any, env: int) -> None:
        """Note a chunk that was added, and forget the episodes that are done or have no steps."""
        ring = memory.ring_of(self.buffer)
        if self._open_episodes.pop(chunk.id_, None) is None:
            self._free_envs.pop()
        if chunk.is_done:
            self._free_envs.append(env)
        else:
            self._open_episodes[chunk.id_] = _OpenEpisode(env, ring.stop - 1)
        while self._open_episodes:
            oldest = next(iter(self._open_episodes.values()))
            if oldest.last_row >= ring.first:
                break
            self._open_episodes.popitem(last=False)
            self._free_envs.append(oldest.env)

    def _count_added(self, count: int) -> None:
        """Update the counters and metrics, just after `count` steps have been added."""
        ring = memory.ring_of(self.buffer)
        old_first, old_stop = self._counted_rows
        started = _count_unlinked(ring, "previous", ring.stop - count, ring.stop)
        dropped = evicted = 0
        # Otherwise the ring has reloaded its folder, and `get_num_episodes` counts afresh.
        if old_stop + count == ring.stop:
            dropped = ring.first - old_first
            evicted = _count_unlinked(ring, "following", old_first, ring.first)
            self._num_episodes += started - evicted
            self._counted_rows = ring.first, ring.stop
        self._num_timesteps_added += count
        self._num_episodes_evicted += evicted
        self._log_total(metric_names.NUM_ENV_STEPS_ADDED, count)
        self._log_total(metric_names.NUM_ENV_STEPS_EVICTED, dropped)
        self._log_total(metric_names.NUM_EPISODES_ADDED, started)
        self._log_total(metric_names.NUM_EPISODES_EVICTED, evicted)
        self._log_mean(metric_names.NUM_ENV_STEPS_STORED, len(self.buffer))
        self._log_mean(metric_names.NUM_EPISODES_STORED, self.get_num_episodes())

    def _log_total(self, name: str, value: int) -> None:
        self.metrics.log_value(name, value, reduce="sum")
        self.metrics.log_value(f"{name}_lifetime", value, reduce="lifetime_sum")

    def _log_mean(self, name: str, value: float) -> None:
        self.metrics.log_value(name, value, reduce="mean", window=self._smoothing)

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,
        batch_length_T: int | None = None,
        n_step: int | Sequence[int] | None = None,
        beta: float | None = None,
        gamma: float = 0.99,
        include_infos: bool = False,
        include_extra_model_outputs: bool = False,
        sample_episodes: bool = True,
        to_numpy: bool = False,
        lookback: int = 0,
        **kwargs: Any,
    ) -> list[Any]:
        """Return random transitions, drawn with replacement.

        Args:
            num_items: The number of transitions.
            batch_size_B: Another name for `num_items`.
            batch_length_T: This must be None, 0 or 1, because sequences are not supported.
            n_step: How many steps each transition spans, or a pair `(low, high)` from which each
                draws its own number, excluding `high`. A transition spans fewer steps if it
                reaches the end of its episode, or the episode's newest step.
            beta: The exponent of the importance weights. By default it is the buffer's own.
            gamma: The discount factor, from 0 to 1.
            include_infos: This must be False, because infos are not stored.
            include_extra_model_outputs: This must be False, because they are not stored.
            sample_episodes: This must be True.
            to_numpy: Whether the episodes hold arrays, rather than lists.
            lookback: This must be 0.
            **kwargs: Other settings, which are ignored.

        Returns:
            A one-step `SingleAgentEpisode` for each transition, whose reward is the discounted sum.
            Its extra model outputs are "n_step", the number of steps that it really spans, and
            "weights", its importance weight relative to the greatest in the whole buffer.

        Raises:
            ValueError: If the buffer is empty, or an argument is invalid or not supported.
        """
        if lookback or (batch_length_T or 0) > 1 or not sample_episodes:
            raise ArgumentError(
                "This buffer returns single transitions, and not the sequences that recurrent "
                f"modules need (batch_length_T={batch_length_T}, lookback={lookback}, "
                f"sample_episodes={sample_episodes})",
                remedy="Use a module without state, or RLlib's own EpisodeReplayBuffer",
            )
        if include_infos or include_extra_model_outputs:
            raise ArgumentError(
                "This buffer does not store infos or extra model outputs",
                remedy="Sample without them, or use RLlib's own EpisodeReplayBuffer",
            )
        if num_items is None:
            num_items = self.batch_size_B if batch_size_B is None else batch_size_B
        elif batch_size_B is not None:
            raise ArgumentError("num_items and batch_size_B mean the same. Pass only one of them.")
        size = integer("num_items", num_items, 1)
        low, high = _n_step_range(n_step)
        beta = self._beta if beta is None else fraction("beta", beta)
        gamma = fraction("gamma", gamma)
        with self._mutex, memory.ring_of(self.buffer).mutex:
            rows, weights = self._draw(size, beta)
            episodes = self._episodes(rows, weights, self.rng.integers(low, high, size), gamma)
            self._last_drawn = rows
            self._count_sampled(rows, episodes)
        return [episode.to_numpy() for episode in episodes] if to_numpy else episodes

    def _draw(self, size: int, beta: float) -> tuple[Array, Array]:
        """Return random rows and their importance weights."""
        ring = memory.ring_of(self.buffer)
        memory.refuse_if_empty(ring)
        if ring.priorities is None:
            return self.rng.integers(ring.first, ring.stop, size), np.ones(size)
        rows, _ = memory.prioritised(ring, self.rng.random(size), beta)
        probabilities = (
            ring.priorities.records(rows)["priority"] ** ring.alpha / ring.priorities.total
        )
        return rows, (probabilities / ring.priorities.least_probability) ** -beta

    def _episodes(self, rows: Array, weights: Array, n_steps: Array, gamma: float) -> list[Any]:
        """Return a one-step episode for each row, which spans at most its own number of steps."""
        ring = memory.ring_of(self.buffer)
        if STRUCTURES not in ring.metadata:
            raise ArgumentError(
                f"{ring.path}: none of the steps came from RLlib, so their spaces are not known",
                remedy="Add an episode before you sample",
            )
        observed, acted = (ring.metadata[STRUCTURES][key] for key in ("observation", "action"))
        episodes: list[Any] = [None] * len(rows)
        for n_step in np.unique(n_steps).tolist():
            positions = np.flatnonzero(n_steps == n_step)
            batch, counts = transitions(ring, rows[positions], n_step, gamma)
            for index, position in enumerate(positions):
                episodes[position] = SingleAgentEpisode(
                    observations=[
                        rebuilt(batch, "observation", observed, index),
                        rebuilt(batch, "next_observation", observed, index),
                    ],
                    actions=[rebuilt(batch, "action", acted, index)],
                    rewards=[batch["reward"][index]],
                    terminated=bool(batch["terminated"][index]),
                    truncated=bool(batch["truncated"][index]),
                    extra_model_outputs={
                        "weights": [float(weights[position])],
                        "n_step": [int(counts[index])],
                    },
                    len_lookback_buffer=0,
                    **self._spaces,
                )
        return episodes

    def _count_sampled(self, rows: Array, episodes: list[Any]) -> None:
        distinct = len(np.unique(rows))
        spans = [episode.get_extra_model_outputs("n_step", 0) for episode in episodes]
        self.sampled_timesteps += len(rows)
        self._log_total(metric_names.NUM_ENV_STEPS_SAMPLED, len(rows))
        self._log_total(metric_names.NUM_ENV_STEPS_PER_SAMPLE, distinct)
        self._log_mean(metric_names.ENV_STEP_UTILIZATION, distinct / len(rows))
        self._log_mean(metric_names.ACTUAL_N_STEP, sum(spans) / len(rows))

    def update_priorities(self, priorities: npt.ArrayLike, module_id: str | None = None) -> None:
        """Set the priorities of the last sample's transitions. With `alpha=0`, this does nothing.

        Args:
            priorities: One number for each transition, usually its absolute TD error. Numbers
                below 1e-12 are raised to that, so that every step can still be drawn.
            module_id: This is ignored, because there is only one module.

        Raises:
            ValueError: If a priority is not finite, or their number differs from the sample's.
        """
        if not self._alpha:
            return
        values = np.maximum(np.asarray(priorities, np.float64).ravel(), _LEAST_PRIORITY)
        with self._mutex:
            if len(values) != len(self._last_drawn):
                raise ArgumentError(
                    f"priorities has {counted(len(values), 'value')}, but the buffer expects "
                    f"{len(self._last_drawn):,}",
                    remedy="Call update_priorities once after sample, with one for each transition",
                )
            memory.set_priorities(memory.ring_of(self.buffer), self._last_drawn, values)
            self._max_priority = float(values.max(initial=self._max_priority))
            self._last_drawn = np.empty(0, np.int64)

    def get_num_timesteps(self, module_id: str | None = None) -> int:
        """Return the number of steps that the buffer holds. `module_id` is ignored."""
        with self._mutex:
            return len(self.buffer)

    def get_num_episodes(self, module_id: str | None = None) -> int:
        """Return the number of episodes that have a step in the buffer. `module_id` is ignored."""
        with self._mutex, memory.ring_of(self.buffer).mutex:
            ring = memory.ring_of(self.buffer)
            if self._counted_rows != (ring.first, ring.stop):
                self._num_episodes = _count_unlinked(ring, "following", ring.first, ring.stop)
                self._counted_rows = ring.first, ring.stop
            return self._num_episodes

    def get_metrics(self) -> Any:
        """Return RLlib's metrics of the steps and episodes added, stored, evicted and sampled."""
        with self._mutex:
            return self.metrics.reduce()

    def get_state(self) -> dict[str, Any]:
        """Return a snapshot of the steps, priorities and counters, for a checkpoint.

        On the new API stack, RLlib 2.61 leaves every replay buffer out of an algorithm's own
        checkpoints. So save this result yourself, or give the buffer a `path` and `resume=True`.

        Returns:
            A dict of plain Python values. It holds a copy of the folder's compressed files, so it
            does not depend on the folder, and it needs as much memory as they need disk space.

        Raises:
            ReplayError: If the disk refused a write.
        """
        with self._mutex, memory.ring_of(self.buffer).mutex:
            ring = memory.ring_of(self.buffer)
            ring.checkpoint()
            return {
                "manifest": ring.saved,
                "files": pickling.files_of(ring, protocol=4),  # this protocol gives copies
                "max_priority": self._max_priority,
                "last_drawn": self._last_drawn.tolist(),
                "steps_added": self._num_timesteps_added,
                "steps_sampled": self.sampled_timesteps,
                "episodes_evicted": self._num_episodes_evicted,
            }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the steps, priorities and counters with those of a snapshot.

        The buffer keeps its own settings. If its `path` holds other steps, they are left alone,
        and the snapshot goes to `<path>.restored<n>`, with a warning. Later chunks of an episode
        that was unfinished in the snapshot count as a new episode.

        Args:
            state: A result of `get_state`.

        Raises:
            ValueError: If the state is from another class of buffer.
        """
        if "manifest" not in state:
            raise ArgumentError(
                "This state is not from a replaytool.compat.rllib.ReplayBuffer",
                remedy="Restore it into the type of buffer that made it",
            )
        with self._mutex:
            self._use(self._restored(state["manifest"], state["files"]))
            self._max_priority = state["max_priority"]
            self._last_drawn = np.array(state["last_drawn"], np.int64)
            self._num_timesteps_added = state["steps_added"]
            self.sampled_timesteps = state["steps_sampled"]
            self._num_episodes_evicted = state["episodes_evicted"]

    def _restored(
        self, manifest: dict[str, Any] | None, files: pickling.Files
    ) -> memory.ReplayBuffer:
        """Return an underlying buffer that has a snapshot's files, and close the present one."""
        if self._path is not None:
            self.buffer.close()  # closing can write, so it must precede the comparison of folders
            folder = pickling.restored(self._path, manifest, files)
            return memory.ReplayBuffer(folder, self.capacity, None, self._alpha, resume=True)
        buffer = memory.ReplayBuffer(None, self.capacity, None, self._alpha, resume=True)
        pickling.restored(buffer.path, manifest, files)
        buffer.refresh()
        self.buffer.close()  # closing deletes the steps, so it must follow all that can fail
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        options = {
            "capacity": self.capacity,
            "alpha": self._alpha,
            "beta": self._beta,
            "batch_size_B": self.batch_size_B,
            "metrics_num_episodes_for_smoothing": self._smoothing,
            "path": None if self._path is None else str(self._path),
        }
        return {"options": options, "state": self.get_state()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        # With resume=False the folder is not read. It is not emptied either, as nothing is added.
        ReplayBuffer.__init__(self, **pickled["options"], resume=False)
        self.set_state(pickled["state"])


def _check_episode(episode: Any) -> None:
    """Raise an error unless this is an episode of one agent, whose module has no state."""
    if isinstance(episode, MultiAgentEpisode):
        raise ArgumentTypeError(
            "This buffer does not support multi-agent episodes",
            remedy="Use RLlib's own MultiAgentEpisodeReplayBuffer",
        )
    if not isinstance(episode, SingleAgentEpisode):
        raise ArgumentTypeError(
            f"This buffer takes a SingleAgentEpisode, not a {type(episode).__name__}, so it does "
            "not support RLlib's old API stack",
            remedy="Use the new API stack, or RLlib's own MultiAgentReplayBuffer",
        )
    if "state_out" in episode.extra_model_outputs:
        raise ArgumentError(
            "The episode has the states of a recurrent module, which this buffer does not support",
            remedy="Use a module without state, or RLlib's own EpisodeReplayBuffer",
        )


def _n_step_range(n_step: Any) -> tuple[int, int]:
    """Return the least number of steps in a transition, and one more than the greatest."""
    if isinstance(n_step, tuple | list) and len(n_step) == 2:
        low = integer("n_step[0]", n_step[0], 1)
        return low, integer("n_step[1]", n_step[1], low + 1)
    low = 1 if n_step is None else integer("n_step", n_step, 1)
    return low, low + 1


def _count_unlinked(ring: Ring, link: str, start: int, stop: int) -> int:
    """Return how many of these rows have no "previous" step, or no "following" step."""
    if start == stop:
        return 0
    return int((ring.steps.column(link, np.arange(start, stop, dtype=np.int64)) < 0).sum())

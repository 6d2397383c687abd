"""Joins fragments of RLlib's output into episodes.

A fragment is a run of consecutive steps, and a trajectory is one agent's part of an RLlib episode,
which becomes one episode of the store. The fragments of a trajectory are spread over many batches.
They interleave with those of other trajectories, and may come out of order, be written twice, or
be missing. An episode id may also be used again for a different episode. The RLlib format feeds
each worker's batches to an `Assembler`, which tells these cases apart.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from replaytool.fields import Array
from replaytool.sources.base import Bad, End, Event, Note, Steps
from replaytool.sources.decoders.compare import differs
from replaytool.sources.decoders.rows import cut
from replaytool.sources.formats.rllib.batches import DEFAULT_POLICY, Batch
from replaytool.sources.formats.rllib.fragments import HASH_BYTES, Fragment, Key, fragments

_MAX_WAITING_BYTES = 32 << 20
_OBSERVATION_JUMP = Note.counted(
    "rllib-observation-jumps",
    1,
    "episode was ended early, where 'new_obs' differs from the next row's 'obs'. If the "
    "environment was not reset there, check how those columns were written",
    "episodes were ended early, where 'new_obs' differs from the next row's 'obs'. If the "
    "environment was not reset there, check how those columns were written",
    warning=True,
)
_MISSING_START = Note.counted(
    "rllib-partial-episodes",
    1,
    "episode starts midway, because the steps before it are not in the files. Check that the "
    "source has all of the run's files",
    "episodes start midway, because the steps before them are not in the files. Check that the "
    "source has all of the run's files",
    warning=True,
)


@dataclass(slots=True)
class Trajectory:
    """What is remembered about a trajectory once its steps have been yielded.

    Attributes:
        name: The episode's id in the store.
        first_t: The step number of its first row.
        reuse_count: How many earlier trajectories had the same key.
        hashes: A hash of each row so far, by which repeated rows are recognised.
        has_ended: Whether it has ended.
        is_discarded: Whether it is skipped, because part of it was in a damaged record.
        damage_count: How many records had been damaged when its latest fragment arrived.
        next_observation: The next observation of its latest row.
        repeats: Fragments that repeat earlier rows, but have not reached the latest row yet. They
            are either duplicates, or the start of another episode that begins in the same way.
    """

    name: str
    first_t: int
    reuse_count: int
    hashes: bytearray = field(default_factory=bytearray)
    has_ended: bool = False
    is_discarded: bool = False
    damage_count: int = 0
    next_observation: Mapping[str, Array] | None = None
    repeats: list[Fragment] = field(default_factory=list)

    @property
    def next_t(self) -> int:
        """The step number that would continue this trajectory."""
        return self.first_t + len(self.hashes) // HASH_BYTES

    @property
    def repeated_rows(self) -> int:
        return sum(fragment.length for fragment in self.repeats)


class Assembler:
    """Turns one worker's batches into events, for episodes whose ids start with `prefix`.

    Call `add` with each batch in order, and then `finish`. Rows are yielded as soon as their
    position is known, and only a four-byte hash of each stays in memory.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._trajectories: dict[Key, Trajectory] = {}
        self._waiting: dict[Key, dict[int, Fragment]] = {}  # by their first step number
        self._waiting_bytes = 0
        self._damaged_file: str | None = None
        self._damage_count = 0
        self._has_ending_flags = False

    def add(self, batch: Batch) -> Iterator[Event]:
        """Yield the events for a batch, keeping back fragments that arrive too early."""
        for key, fragment in fragments(batch):
            trajectory = self._trajectories.get(key)
            expected_t = trajectory.next_t if trajectory else 0
            t = fragment.t
            if t is not None and t > expected_t and t not in self._waiting.get(key, ()):
                # The steps before this fragment may still arrive.
                self._waiting.setdefault(key, {})[t] = fragment
                self._waiting_bytes += _estimated_bytes(fragment)
                continue
            yield from self._attach(key, fragment)
            waiting = self._waiting.get(key, {})
            for t in sorted(waiting):
                if t > self._trajectories[key].next_t:
                    break
                self._waiting_bytes -= _estimated_bytes(waiting[t])
                yield from self._attach(key, waiting.pop(t))
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            yield from self._give_up_waiting()

    def note_damage(self, file: str) -> None:
        """Remember that a record of `file` was unreadable, so open episodes may have lost steps."""
        self._damaged_file = file
        self._damage_count += 1

    def _may_have_lost_steps(self, trajectory: Trajectory) -> bool:
        """Return whether a record was damaged since an open trajectory's latest fragment."""
        return not trajectory.has_ended and trajectory.damage_count < self._damage_count

    def finish(self) -> Iterator[Event]:
        """Yield the fragments that are still waiting, and end every open trajectory."""
        yield from self._give_up_waiting()
        for key, trajectory in self._trajectories.items():
            if trajectory.repeats:
                yield _duplicates_note(trajectory.repeated_rows)
            # In data that never flags an ending, a missing one is no sign of lost steps.
            has_lost_steps = self._may_have_lost_steps(trajectory) and self._has_ending_flags
            yield from self._abandon(key, trajectory, has_lost_steps)

    def _give_up_waiting(self) -> Iterator[Event]:
        """Attach every waiting fragment, although the steps before it have not arrived."""
        waiting = self._waiting
        self._waiting = {}
        self._waiting_bytes = 0
        for key, by_time in waiting.items():
            for t in sorted(by_time):
                yield from self._attach(key, by_time[t])

    def _attach(self, key: Key, fragment: Fragment) -> Iterator[Event]:
        """Drop a fragment's repeated rows, and continue or begin a trajectory with the rest."""
        trajectory = self._trajectories.get(key)
        if trajectory is None:
            starts_midway = fragment.t is not None and fragment.t > 0
            yield from self._begin(key, [fragment], 0, starts_midway)
            return

        t = self._first_step_number(key, fragment, trajectory)
        offset = HASH_BYTES * (t - trajectory.first_t)
        overlap = trajectory.hashes[offset : offset + len(fragment.hashes)] if offset >= 0 else b""
        if overlap and key.episode is not None and fragment.hashes.startswith(overlap):
            if t + fragment.length < trajectory.next_t:
                trajectory.repeats.append(fragment._replace(t=t))
                return
            repeated = len(overlap) // HASH_BYTES
            yield _duplicates_note(repeated + trajectory.repeated_rows)
            trajectory.repeats.clear()
            if repeated == fragment.length:
                return
            fragment = fragment.without_first(repeated)
            t = trajectory.next_t

        may_have_lost_steps = self._may_have_lost_steps(trajectory)
        follows = t == trajectory.next_t and not trajectory.has_ended
        # With neither step numbers nor next observations, a gap left by damage would not show.
        may_hide_gap = (
            fragment.t is None and not trajectory.next_observation and may_have_lost_steps
        )
        if follows and not may_hide_gap and not _observation_jumps(trajectory, fragment):
            yield from self._extend(key, trajectory, fragment)
            return
        if follows and not may_have_lost_steps:
            yield _OBSERVATION_JUMP

        # This is another episode under the same id, or the same one after missing steps. Repeats
        # that lead straight up to the fragment were no duplicates, but that episode's first steps.
        repeats = trajectory.repeats
        if repeats and repeats[-1].t == t - repeats[-1].length:
            pieces = [*repeats, fragment]
        else:
            pieces = [fragment]
            yield _duplicates_note(trajectory.repeated_rows)
        yield from self._abandon(key, trajectory, may_have_lost_steps)
        starts_midway = t > trajectory.next_t or (follows and may_have_lost_steps)
        yield from self._begin(key, pieces, trajectory.reuse_count + 1, starts_midway)

    def _first_step_number(self, key: Key, fragment: Fragment, trajectory: Trajectory) -> int:
        """Return the step number of a fragment's first row, inferring it if the file has none.

        Tables have no step numbers. But ids that are strings are unique, so a fragment that has
        its trajectory's first row, and does not continue it, must repeat it from the start.
        """
        if fragment.t is not None:
            return fragment.t
        if trajectory.repeats:
            latest = trajectory.repeats[-1]
            return (latest.t or 0) + latest.length
        restarts = (
            isinstance(key.episode, str)
            and fragment.hashes[:HASH_BYTES] == trajectory.hashes[:HASH_BYTES]
        )
        if restarts and (trajectory.has_ended or _observation_jumps(trajectory, fragment)):
            return trajectory.first_t
        return trajectory.next_t

    def _begin(
        self, key: Key, pieces: list[Fragment], reuse_count: int, starts_midway: bool
    ) -> Iterator[Event]:
        """Begin a trajectory with these fragments, in place of any earlier one with its key."""
        if key.episode is None:
            name = f"episode_{reuse_count}"
        elif reuse_count:
            name = f"{key.episode}~{reuse_count + 1}"
        else:
            name = str(key.episode)
        if key.agent or key.policy != DEFAULT_POLICY:
            name += f"/{key.policy}/agent_{key.agent}"
        trajectory = Trajectory(f"{self._prefix}/{name}", pieces[0].t or 0, reuse_count)
        self._trajectories[key] = trajectory
        if starts_midway and self._damaged_file:
            trajectory.is_discarded = True
            yield Bad(self._damage_reason(trajectory, "its first steps"))
        elif starts_midway:
            yield _MISSING_START
        for fragment in pieces:
            yield from self._extend(key, trajectory, fragment)

    def _extend(self, key: Key, trajectory: Trajectory, fragment: Fragment) -> Iterator[Event]:
        """Add a fragment to a trajectory, and end it if the fragment's last row is flagged."""
        trajectory.hashes += fragment.hashes
        trajectory.damage_count = self._damage_count
        # These are copies, so that the whole batch is not kept in memory.
        trajectory.next_observation = {
            name: values[-1:].copy() for name, values in fragment.next_observations.items()
        }
        if not trajectory.is_discarded:
            yield Steps(trajectory.name, fragment.fields)
        if fragment.terminated or fragment.truncated:
            self._has_ending_flags = True
            yield from self._end(key, trajectory, fragment.terminated, fragment.truncated)

    def _abandon(self, key: Key, trajectory: Trajectory, has_lost_steps: bool) -> Iterator[Event]:
        """End an open trajectory as unfinished, or discard it if it lost steps to damage."""
        if trajectory.has_ended:
            return
        if has_lost_steps and not trajectory.is_discarded:
            trajectory.is_discarded = True
            yield Bad(self._damage_reason(trajectory, "some of its steps"), [trajectory.name])
        yield from self._end(key, trajectory, terminated=False, truncated=False)

    def _end(
        self, key: Key, trajectory: Trajectory, terminated: bool, truncated: bool
    ) -> Iterator[Event]:
        final = trajectory.next_observation
        trajectory.next_observation = None
        trajectory.has_ended = True
        metadata = {"eps_id": key.episode, "agent": key.agent or 0, "policy": key.policy}
        if not trajectory.is_discarded:
            yield End(trajectory.name, terminated, truncated, final or None, metadata)

    def _damage_reason(self, trajectory: Trajectory, missing_steps: str) -> str:
        return (
            f"{trajectory.name}: this episode seems to have had {missing_steps} in an unreadable "
            f"record of {self._damaged_file}. Fix that record to recover the episode."
        )


def _duplicates_note(count: int) -> Note:
    return Note.counted(
        "rllib-duplicate-rows",
        count,
        "duplicate row was dropped, because RLlib wrote the same step more than once",
        "duplicate rows were dropped, because RLlib wrote the same steps more than once",
    )


def _observation_jumps(trajectory: Trajectory, fragment: Fragment) -> bool:
    """Return whether a fragment's first observation is not the one that the trajectory expects."""
    if not trajectory.next_observation:
        return False
    return bool(differs(trajectory.next_observation, cut(fragment.fields, slice(1)))[0])


def _estimated_bytes(fragment: Fragment) -> int:
    """Return roughly the memory that a fragment takes, with its next observations."""
    return 2000 + 2 * sum(values.nbytes for values in fragment.fields.values())

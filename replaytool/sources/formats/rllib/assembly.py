"""Rebuilding trajectories from fragments that interleave, repeat, and sometimes go missing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from replaytool.fields import Array
from replaytool.sources.base import Bad, End, Event, Note, Steps
from replaytool.sources.decoders.rows import cut
from replaytool.sources.decoders.transitions import differs
from replaytool.sources.formats.rllib.batches import DEFAULT_POLICY, Batch
from replaytool.sources.formats.rllib.fragments import Fragment, Key, fragments

_MAX_WAITING_BYTES = 32 << 20
_DUPLICATES = "Rows dropped because RLlib wrote them twice"


@dataclass(slots=True)
class Trajectory:
    name: str
    first_t: int
    copy: int
    hashes: bytearray = field(default_factory=bytearray)
    ended: bool = False
    void: bool = False  # part of it was in a damaged record
    damages: int = 0  # how many records had been damaged when its last fragment came
    successor: Mapping[str, Array] | None = None
    echo: list[Fragment] = field(default_factory=list)  # a repeat that has not caught up yet

    @property
    def next_t(self) -> int:
        return self.first_t + len(self.hashes) // 4


class Assembler:
    """Turns one worker's batches into events. Rows stream through; four bytes of each stay."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._trajectories: dict[Key, Trajectory] = {}
        self._waiting: dict[Key, dict[int, Fragment]] = {}
        self._waiting_bytes = 0
        self._damage: str | None = None
        self._damages = 0
        self._any_ending = False

    def add(self, batch: Batch) -> Iterator[Event]:
        for key, fragment in fragments(batch):
            known = self._trajectories.get(key)
            expected = known.next_t if known else 0
            t = fragment.t
            if t is not None and t > expected and t not in self._waiting.get(key, ()):
                # Early, or after a gap: the steps before it may yet come.
                self._waiting.setdefault(key, {})[t] = fragment
                self._waiting_bytes += _nbytes(fragment)
                continue
            yield from self._place(key, fragment)
            waiting = self._waiting.get(key, {})
            for t in sorted(waiting):
                if t > self._trajectories[key].next_t:
                    break
                self._waiting_bytes -= _nbytes(waiting[t])
                yield from self._place(key, waiting.pop(t))
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            yield from self._give_up_waiting()

    def note_damage(self, reason: str) -> None:
        self._damage = reason
        self._damages += 1

    def _is_suspect(self, trajectory: Trajectory) -> bool:
        return not trajectory.ended and trajectory.damages < self._damages

    def finish(self) -> Iterator[Event]:
        yield from self._give_up_waiting()
        for key, trajectory in self._trajectories.items():
            if trajectory.echo:
                yield Note(_DUPLICATES, sum(fragment.length for fragment in trajectory.echo))
            lost = self._is_suspect(trajectory) and self._any_ending
            yield from self._abandon(key, trajectory, lost)

    def _give_up_waiting(self) -> Iterator[Event]:
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        for key, by_time in waiting.items():
            for t in sorted(by_time):
                yield from self._place(key, by_time[t])

    def _place(self, key: Key, fragment: Fragment) -> Iterator[Event]:
        known = self._trajectories.get(key)
        if known is None:
            yield from self._begin(key, [fragment], 0, gap=bool(fragment.t and fragment.t > 0))
            return
        t = self._time_of(key, fragment, known)
        offset = 4 * (t - known.first_t)
        seen = known.hashes[offset : offset + len(fragment.hashes)] if offset >= 0 else b""
        if seen and key.episode is not None and fragment.hashes.startswith(seen):
            repeated = len(seen) // 4
            if t + fragment.length < known.next_t:
                known.echo.append(fragment._replace(t=t))
                return
            yield Note(_DUPLICATES, repeated + sum(earlier.length for earlier in known.echo))
            known.echo.clear()
            if repeated == fragment.length:
                return
            fragment, t = fragment.after(repeated), known.next_t
        suspect = self._is_suspect(known)
        follows = t == known.next_t and not known.ended
        # With neither step numbers nor next observations, nothing shows what damage has taken.
        blind = fragment.t is None and not known.successor and suspect
        if follows and not blind and not _jumps(known, fragment):
            yield from self._extend(key, known, fragment)
            return
        if follows and not suspect:
            yield Note("Episodes ended where 'new_obs' is not the next 'obs'", 1, warning=True)
        # Another episode under the same id, or the same one after steps that are missing.
        echo = known.echo if known.echo and known.echo[-1].t == t - known.echo[-1].length else []
        if not echo:
            yield Note(_DUPLICATES, sum(earlier.length for earlier in known.echo))
        yield from self._abandon(key, known, lost=suspect)
        gap = t > known.next_t or (follows and suspect)
        yield from self._begin(key, [*echo, fragment], known.copy + 1, gap)

    def _time_of(self, key: Key, fragment: Fragment, known: Trajectory) -> int:
        """Tables have no step numbers, but with unique ids a repeat shows by its first row."""
        if fragment.t is not None:
            return fragment.t
        if known.echo:
            return (known.echo[-1].t or 0) + known.echo[-1].length
        restarts = isinstance(key.episode, str) and fragment.hashes[:4] == known.hashes[:4]
        if restarts and (known.ended or _jumps(known, fragment)):
            return known.first_t
        return known.next_t

    def _begin(self, key: Key, pieces: list[Fragment], copy: int, gap: bool) -> Iterator[Event]:
        """`copy` counts the earlier episodes with this key. `gap` says that steps are missing."""
        if key.episode is None:
            name = f"episode_{copy}"
        else:
            name = f"{key.episode}~{copy + 1}" if copy else str(key.episode)
        if key.agent or key.policy != DEFAULT_POLICY:
            name += f"/{key.policy}/agent_{key.agent}"
        first_t = pieces[0].t or 0
        trajectory = self._trajectories[key] = Trajectory(f"{self._prefix}/{name}", first_t, copy)
        if gap and self._damage:
            trajectory.void = True
            yield Bad(f"{trajectory.name}: lost its start to the bad record in {self._damage}")
        elif gap:
            yield Note(
                "Episodes that start midway, after steps RLlib did not write", 1, warning=True
            )
        for fragment in pieces:
            yield from self._extend(key, trajectory, fragment)

    def _extend(self, key: Key, trajectory: Trajectory, fragment: Fragment) -> Iterator[Event]:
        trajectory.hashes += fragment.hashes
        trajectory.damages = self._damages
        trajectory.successor = {n: values[-1:].copy() for n, values in fragment.successors.items()}
        if not trajectory.void:
            yield Steps(trajectory.name, fragment.fields)
        if fragment.terminated or fragment.truncated:
            self._any_ending = True
            yield from self._end(key, trajectory, fragment.terminated, fragment.truncated)

    def _abandon(self, key: Key, trajectory: Trajectory, lost: bool) -> Iterator[Event]:
        if trajectory.ended:
            return
        if lost and not trajectory.void:
            trajectory.void = True
            reason = f"{trajectory.name}: lost steps to the bad record in {self._damage}"
            yield Bad(reason, [trajectory.name])
        yield from self._end(key, trajectory, False, False)

    def _end(
        self, key: Key, trajectory: Trajectory, terminated: bool, truncated: bool
    ) -> Iterator[Event]:
        final, trajectory.successor, trajectory.ended = trajectory.successor, None, True
        metadata = {"eps_id": key.episode, "agent": key.agent or 0, "policy": key.policy}
        if not trajectory.void:
            yield End(trajectory.name, terminated, truncated, final or None, metadata)


def _jumps(known: Trajectory, fragment: Fragment) -> bool:
    return bool(known.successor and differs(known.successor, cut(fragment.fields, slice(1)))[0])


def _nbytes(fragment: Fragment) -> int:
    return 2000 + 2 * sum(values.nbytes for values in fragment.fields.values())

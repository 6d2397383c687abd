"""Unity ML-Agents `.demo` recordings, in all three generations of their records."""

import math
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import Array
from replaytool.sources.base import (
    Description,
    End,
    Event,
    Format,
    Found,
    Note,
    Options,
    Steps,
    Task,
    or_broken,
)
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import GZIP_MAGIC, File
from replaytool.sources.formats.mlagents import sensors
from replaytool.sources.formats.mlagents.framing import Demo, open_demo
from replaytool.sources.formats.mlagents.messages import parser

_MAX_BLOCK_RECORDS = 2048


class Record(NamedTuple):
    """An observation, with the action and reward that led to it."""

    info: Any
    readings: list[sensors.SensorReading]
    continuous: Sequence[float]
    discrete: Sequence[float]


def find(files: Sequence[File], options: Options) -> Found:
    for file in files:
        if _is_demo(file):
            prefix = re.sub(r"(?i)\.demo$", "", file.stem)
            yield from or_broken(_task(file, prefix), [file])


def _task(file: File, prefix: str) -> Found:
    with open_demo(file) as demo:
        # A record takes some bytes, even gzipped, so a larger count is damage.
        steps = min(demo.meta.number_steps, file.size) or None
        recording, name = Recording(demo), demo.brain.name.decode(errors="replace")
    sizes = {"continuous_actions": recording.num_continuous, "action_branches": recording.branches}
    description = Description({"brain": name, **sizes})
    yield Task(file.name, [file], partial(read, file, prefix), steps=steps, description=description)


def _is_demo(file: File) -> bool:
    head = file.head
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(31).decompress(head, 8)
    named = file.location.name.lower().endswith((".demo", ".demo.gz"))
    return named or (head[1:4] == b"\x08\x01\x12" and 4 <= head[0] <= 32)


class Recording:
    """A demo's records, and how their values are to be read."""

    def __init__(self, demo: Demo) -> None:
        self._demo, brain = demo, demo.brain
        spec, sizes = brain.action_spec, list(brain.action_sizes)
        if spec.continuous or spec.discrete:
            self.num_continuous, self.num_discrete = spec.continuous, spec.discrete
            self.branches = list(spec.branches)
        elif brain.is_continuous:
            self.num_continuous, self.num_discrete, self.branches = sum(sizes[:1]), 0, []
        else:
            self.num_continuous, self.num_discrete, self.branches = 0, len(sizes), sizes
        self.num_choices = sum(self.branches)
        if not 0 <= self.num_choices <= 1 << 20:
            raise MalformedError(f"it states {self.num_choices} discrete choices")
        self.is_paired: bool | None = None

    def __iter__(self) -> Iterator[Record]:
        pair, bare = parser("Pair"), parser("Info")
        cameras = list(self._demo.brain.cameras)
        for data in self._demo.records():
            if self.is_paired is None:
                self.is_paired = not parser("Probe")(data).ListFields()
            if self.is_paired:
                both = pair(data)
                info, action = both.info, both.action
                continuous, discrete, vector = action.continuous, action.discrete, action.vector
            else:
                info = bare(data)
                continuous, discrete, vector = (), (), info.stored_actions
            if not continuous and not discrete:
                continuous, discrete = (vector, ()) if self.num_continuous else ((), vector)
            yield Record(info, sensors.readings(info, cameras), continuous, discrete)


def _survey(file: File) -> tuple[bool, set[int]]:
    """Whether Unity converted this file from an older one, and which sensors need fractions.

    Both must be known before the first step, and only rare files need reading ahead for them.
    """
    converted, fractional = False, set[int]()
    with suppress(BadReplayError), open_demo(file) as demo:
        records = iter(recording := Recording(demo))
        if (record := next(records, None)) is None:
            return converted, fractional
        pngs = [number for number, reading in enumerate(record.readings) if reading.is_png]
        averaged = {
            number for number in pngs if sensors.decode(record.readings[number]).is_averaged
        }
        while averaged - fractional:
            fractional |= {n for n in averaged if not sensors.decode(record.readings[n]).is_whole}
            if (following := next(records, None)) is None:
                break
            record = following
        if recording.is_paired and demo.brain.stacked_vectors and not demo.crashed:
            last = deque([record], maxlen=1)
            last.extend(records)
            converted = not demo.has_trailer and not last[0].continuous and not last[0].discrete
    return converted, fractional


def read(file: File, prefix: str) -> Iterator[Event]:
    converted, fractional = _survey(file)
    with open_demo(file) as demo:
        recording = Recording(demo)
        records = iter(recording)
        previous = next(records, None)
        if previous is None:
            yield Note(f"{file} holds no steps", warning=True)
            return
        block = _Block(recording, previous, fractional)
        # Older recorders reset before they wrote a done record, so it opens the next episode.
        resets_early = converted or not recording.is_paired
        metadata = {"brain": demo.brain.name, "demonstration": demo.meta.name}
        number, started, in_step = 0, False, demo.brain.actions_in_step
        for record in records:
            info, episode = record.info, f"{prefix}/episode_{number}"
            if resets_early or not previous.info.done:
                block.add(previous, previous if converted or in_step else record, info)
                started = True
                if info.done or block.is_full:
                    yield Steps(episode, block.take())
                if info.done:
                    final = None if resets_early else block.observation(record)
                    yield End(episode, not info.max_step_reached, True, final, metadata)
                    number, started = number + 1, False
            elif info.reward:
                yield Note("Rewards dropped that came before an episode's first action", 1)
            previous = record
        if started:
            if block.rewards:
                yield Steps(episode, block.take())
            yield End(episode, final=block.observation(previous), metadata=metadata)
        yield Note(
            "Action masks of the wrong size, stored as all false", block.odd_masks, warning=True
        )
        if demo.crashed:
            lost = ", and its last record is cut off" * demo.cut_short
            text = f"{file}: the recording crashed{lost}. Its whole records were read"
            yield Note(text, warning=True)
    if converted:
        yield Note("Files that Unity converted, whose actions were in the right rows already", 1)
    elif in_step:
        yield Note("Files that replaytool exported, whose actions were in the right rows", 1)
    else:
        yield Note("Actions and rewards moved one record earlier, to where the action was taken")
    if fractional:
        yield Note("Images averaged from unequal PNG channels are float32, from 0 to 1")


class _Block:
    """Steps on their way into arrays."""

    def __init__(self, recording: Recording, first: Record, fractional: set[int]) -> None:
        self._recording, self._fractional = recording, fractional
        self._names = sensors.field_names(first.readings)
        self._layout = [(reading.shape, reading.is_png) for reading in first.readings]
        step_bytes = sum(4 * math.prod(shape) for shape, _ in self._layout) + recording.num_choices
        self._capacity = min(rows_per_block(step_bytes), _MAX_BLOCK_RECORDS)
        self.odd_masks = 0
        self._clear()

    def _clear(self) -> None:
        self.rewards: list[float] = []
        self._group_rewards: list[float] = []
        self._seen: list[list[bytes]] = []
        self._continuous: list[float] = []
        self._discrete: list[float] = []
        self._masks = bytearray()

    @property
    def is_full(self) -> bool:
        return len(self.rewards) >= self._capacity

    def add(self, seen: Record, acted: Record, outcome: Any) -> None:
        recording = self._recording
        sizes = len(acted.continuous), len(acted.discrete)
        if sizes != (recording.num_continuous, recording.num_discrete):
            raise MalformedError(f"an action has {sum(sizes)} values, which does not fit the brain")
        self._seen.append(self._values(seen))
        self._continuous += acted.continuous
        self._discrete += acted.discrete
        self.rewards.append(outcome.reward)
        self._group_rewards.append(outcome.group_reward)
        if choices := recording.num_choices:
            mask = seen.info.action_mask
            self.odd_masks += len(mask) not in (0, choices)
            self._masks += bytes(mask) if len(mask) == choices else bytes(choices)

    def take(self) -> dict[str, Array]:
        count, recording = len(self.rewards), self._recording
        fields = self._observations(self._seen)
        hybrid = recording.num_continuous and recording.num_discrete
        if recording.num_continuous:
            values = np.array(self._continuous, np.float32).reshape(count, -1)
            fields["action/continuous" if hybrid else "action"] = values
        if recording.num_discrete:
            indices = np.array(self._discrete, np.float64).reshape(count, -1)
            if not (np.abs(indices) < 2**31).all():
                raise MalformedError("a discrete action is not a number")
            fields["action/discrete" if hybrid else "action"] = indices.astype(np.int32)
        if recording.num_choices:
            fields["info/action_mask"] = np.frombuffer(self._masks, bool).reshape(count, -1)
        fields["reward"] = np.array(self.rewards, np.float32)
        fields["info/group_reward"] = np.array(self._group_rewards, np.float32)
        self._clear()
        return fields

    def observation(self, record: Record) -> dict[str, Array] | None:
        return self._observations([self._values(record)]) or None

    def _values(self, record: Record) -> list[bytes]:
        if [(reading.shape, reading.is_png) for reading in record.readings] != self._layout:
            raise MalformedError("a record has other sensors than the first")
        return [
            sensors.decode(reading).pixels(number not in self._fractional).tobytes()
            if reading.is_png
            else reading.data
            for number, reading in enumerate(record.readings)
        ]

    def _observations(self, steps: list[list[bytes]]) -> dict[str, Array]:
        fields = {}
        for number, (shape, is_png) in enumerate(self._layout):
            dtype = "u1" if is_png and number not in self._fractional else "<f4"
            data = b"".join([step[number] for step in steps])
            fields[self._names[number]] = np.frombuffer(data, dtype).reshape(len(steps), *shape)
        return fields


FORMAT = Format("mlagents", find)

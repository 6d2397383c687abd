"""The source format for Unity ML-Agents demonstrations, which are `.demo` files.

A file is a sequence of protobuf records from one agent. A record holds an observation, and the
action and reward that led to it. So a step is made from the observation of one record, and the
action and reward of the next. A record that is marked as done ends the episode, and episodes are
named `<file>/episode_<n>`.

Files from ML-Agents 0.6 on are read, although the layout of a record changed in 0.11 and in 0.12.
The `framing` module splits a file into records, `messages` parses them, and `sensors` decodes
their observations. The format registry uses `FORMAT`.
"""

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
from replaytool.wording import counted

_MAX_BLOCK_RECORDS = 2048
_MAX_CHOICES = 1 << 20


class Record(NamedTuple):
    """One record of a file: an observation, with the action and reward that led to it.

    `info` is the parsed message, which has the reward and the flags. `continuous` and `discrete`
    are the two parts of the action.
    """

    info: Any
    readings: list[sensors.SensorReading]
    continuous: Sequence[float]
    discrete: Sequence[float]


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each demonstration among the files."""
    for file in files:
        if _is_demo(file):
            prefix = re.sub(r"(?i)\.demo$", "", file.stem)
            yield from or_broken(_task(file, prefix), [file])


def _task(file: File, prefix: str) -> Found:
    """Yield the task that reads one file, whose episode ids start with `prefix`."""
    with open_demo(file) as demo:
        # Every record takes some bytes, even when gzipped, so a larger count must be damage.
        steps = min(demo.meta.number_steps, file.size) or None
        recording = Recording(demo)
        name = demo.brain.name.decode(errors="replace")
    sizes = {"continuous_actions": recording.num_continuous, "action_branches": recording.branches}
    description = Description({"brain": name, **sizes})
    yield Task(file.name, [file], partial(read, file, prefix), steps=steps, description=description)


def _is_demo(file: File) -> bool:
    """Return whether a file is named like a demonstration, or starts like one."""
    head = file.head
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(31).decompress(head, 8)
    has_demo_name = file.location.name.lower().endswith((".demo", ".demo.gz"))
    # The header's length comes first, then API version 1, and then the tag of the name.
    return has_demo_name or (head[1:4] == b"\x08\x01\x12" and 4 <= head[0] <= 32)


class Recording:
    """An iterable over a file's records, which gives them in one form for every version.

    Attributes:
        num_continuous: The number of continuous values in an action.
        num_discrete: The number of discrete values in an action, which ML-Agents calls branches.
        branches: The number of choices in each branch.
        num_choices: The total of `branches`, which is the length of an action mask.
        is_paired: Whether a record is a pair of an info and an action message, as it is from
            ML-Agents 0.12 on. It is None until the first record has been read.
    """

    def __init__(self, demo: Demo) -> None:
        self._demo = demo
        spec = demo.brain.action_spec
        sizes = list(demo.brain.action_sizes)  # older files have these instead of the spec
        if spec.continuous or spec.discrete:
            self.num_continuous = spec.continuous
            self.num_discrete = spec.discrete
            self.branches = list(spec.branches)
        elif demo.brain.is_continuous:
            self.num_continuous = sizes[0] if sizes else 0
            self.num_discrete = 0
            self.branches = []
        else:
            self.num_continuous = 0
            self.num_discrete = len(sizes)
            self.branches = sizes
        self.num_choices = sum(self.branches)
        if not 0 <= self.num_choices <= _MAX_CHOICES:
            raise MalformedError(
                f"the file states that its discrete actions have {self.num_choices:,} choices, "
                f"but the number must be from 0 to {_MAX_CHOICES:,}"
            )
        self.is_paired: bool | None = None

    def __iter__(self) -> Iterator[Record]:
        parse_pair = parser("Pair")
        parse_info = parser("Info")
        cameras = list(self._demo.brain.cameras)
        for data in self._demo.records():
            if self.is_paired is None:
                self.is_paired = not parser("Probe")(data).ListFields()
            if self.is_paired:
                pair = parse_pair(data)
                info, action = pair.info, pair.action
                continuous, discrete, vector = action.continuous, action.discrete, action.vector
            else:
                info = parse_info(data)
                continuous = discrete = ()
                vector = info.stored_actions
            # Older files keep either kind of action in one vector of floats.
            if not continuous and not discrete:
                if self.num_continuous:
                    continuous = vector
                else:
                    discrete = vector
            yield Record(info, sensors.readings(info, cameras), continuous, discrete)


def _look_ahead(file: File) -> tuple[bool, set[int]]:
    """Return whether Unity converted a file from an older version, and its fractional sensors.

    A sensor is fractional if its images are means of PNG channels, and some mean is not an integer.
    Both results must be known before the first step, but few files need more than their first
    record read for them. Damage is ignored here, because `read` reports it.
    """
    is_converted = False
    fractional: set[int] = set()
    with suppress(BadReplayError), open_demo(file) as demo:
        recording = Recording(demo)
        records = iter(recording)
        record = next(records, None)
        if record is None:
            return is_converted, fractional
        pngs = [number for number, reading in enumerate(record.readings) if reading.is_png]
        averaged = {
            number for number in pngs if sensors.decode(record.readings[number]).is_averaged
        }
        while averaged - fractional:
            fractional |= {
                number
                for number in averaged
                if not sensors.decode(record.readings[number]).fits_uint8
            }
            next_record = next(records, None)
            if next_record is None:
                break
            record = next_record
        # A converted file has new records under old brain parameters, has no trailer, and has no
        # action in its last record.
        if recording.is_paired and demo.brain.stacked_vectors and not demo.crashed:
            last = deque([record], maxlen=1)
            last.extend(records)
            is_converted = not demo.has_trailer and not last[0].continuous and not last[0].discrete
    return is_converted, fractional


def read(file: File, prefix: str) -> Iterator[Event]:
    """Yield the events of one file, whose episode ids start with `prefix`."""
    is_converted, fractional = _look_ahead(file)
    with open_demo(file) as demo:
        recording = Recording(demo)
        records = iter(recording)
        previous = next(records, None)
        if previous is None:
            yield Note(
                f"{file} has no steps, so it was skipped. If you expected some, record it again",
                warning=True,
                code="mlagents-empty-file",
            )
            return
        block = _Block(recording, previous, fractional)
        # Older recorders reset before they wrote a done record, so its observation is the first
        # of the next episode.
        resets_early = is_converted or not recording.is_paired
        metadata = {"brain": demo.brain.name, "demonstration": demo.meta.name}
        is_exported = demo.brain.actions_in_step
        # Converted and exported files have each action in the same record as its observation.
        actions_are_aligned = is_converted or is_exported
        number = 0
        has_open_episode = False
        for record in records:
            info = record.info
            episode = f"{prefix}/episode_{number}"
            if resets_early or not previous.info.done:
                block.add(previous, previous if actions_are_aligned else record, info)
                has_open_episode = True
                if info.done or block.is_full:
                    yield Steps(episode, block.take())
                if info.done:
                    final = None if resets_early else block.observation(record)
                    # An episode with both flags counts as terminated.
                    yield End(episode, not info.max_step_reached, True, final, metadata)
                    number += 1
                    has_open_episode = False
            elif info.reward:
                yield Note.counted(
                    "mlagents-dropped-rewards",
                    1,
                    "reward was dropped, because it came before its episode's first action",
                    "rewards were dropped, because each came before its episode's first action",
                )
            previous = record
        if has_open_episode:
            if block.rewards:
                yield Steps(episode, block.take())
            yield End(episode, final=block.observation(previous), metadata=metadata)
        advice = "Check the agent's masks before you train with 'info/action_mask'"
        yield Note.counted(
            "mlagents-invalid-masks",
            block.invalid_masks,
            f"action mask has the wrong size, so it was stored as allowing every action. {advice}",
            f"action masks have the wrong size, so they were stored as allowing every action. "
            f"{advice}",
            warning=True,
        )
        if demo.crashed:
            yield _crash_note(file, demo.is_cut_off)
    yield _alignment_note(is_converted, is_exported)
    if fractional:
        yield Note(
            "Some images are stored as float32 from 0 to 1, because they are means of PNG "
            "channels, which uint8 cannot hold exactly",
            code="mlagents-float-images",
        )


def _crash_note(file: File, is_cut_off: bool) -> Note:
    """Return the warning for a file that the recorder never closed."""
    if is_cut_off:
        outcome = "Its last record is cut off and was dropped, and the others were read"
    else:
        outcome = "All of its records were read"
    return Note(
        f"{file}: the recording crashed before the file was closed. {outcome}. Check that it has "
        "all the episodes that you expect",
        warning=True,
        code="mlagents-crashed-recording",
    )


def _alignment_note(is_converted: bool, is_exported: bool) -> Note:
    """Return the note that says whether a file's actions were shifted."""
    if is_converted:
        return Note.counted(
            "mlagents-converted-files",
            1,
            "file looks as if Unity converted it from an older version, so its actions were taken "
            "to be aligned with its observations already",
            "files look as if Unity converted them from an older version, so their actions were "
            "taken to be aligned with their observations already",
        )
    if is_exported:
        return Note.counted(
            "mlagents-exported-files",
            1,
            "file was exported by replaytool, so its actions were already aligned with its "
            "observations",
            "files were exported by replaytool, so their actions were already aligned with their "
            "observations",
            detail=True,
        )
    return Note(
        "Actions and rewards were shifted one step earlier, because ML-Agents records them with "
        "the observation that follows. Each step now has the action taken at its observation",
        code="mlagents-shifted-actions",
    )


class _Block:
    """Collects steps one at a time, until `take` turns them into arrays.

    The `first` record fixes the sensors that every record must have. `fractional` has the numbers
    of the sensors whose images are stored as float32 instead of uint8.
    """

    def __init__(self, recording: Recording, first: Record, fractional: set[int]) -> None:
        self._recording = recording
        self._fractional = fractional
        self._names = sensors.field_names(first.readings)
        self._layout = [(reading.shape, reading.is_png) for reading in first.readings]
        step_bytes = sum(4 * math.prod(shape) for shape, _ in self._layout) + recording.num_choices
        self._capacity = min(rows_per_block(step_bytes), _MAX_BLOCK_RECORDS)
        self.invalid_masks = 0
        self._clear()

    def _clear(self) -> None:
        self.rewards: list[float] = []
        self._group_rewards: list[float] = []
        self._sensor_bytes: list[list[bytes]] = []
        self._continuous: list[float] = []
        self._discrete: list[float] = []
        self._masks = bytearray()

    @property
    def is_full(self) -> bool:
        return len(self.rewards) >= self._capacity

    def add(self, observed: Record, acted: Record, outcome: Any) -> None:
        """Add a step: the observation of `observed`, action of `acted` and reward of `outcome`."""
        recording = self._recording
        sizes = len(acted.continuous), len(acted.discrete)
        if sizes != (recording.num_continuous, recording.num_discrete):
            raise MalformedError(
                f"an action has {sizes[0]} continuous and {counted(sizes[1], 'discrete value')}, "
                f"but the file states {recording.num_continuous} and {recording.num_discrete}"
            )
        self._sensor_bytes.append(self._decode(observed))
        self._continuous += acted.continuous
        self._discrete += acted.discrete
        self.rewards.append(outcome.reward)
        self._group_rewards.append(outcome.group_reward)
        if choices := recording.num_choices:
            mask = observed.info.action_mask
            if len(mask) == choices:
                self._masks += bytes(mask)
            else:
                # A record with no mask forbids nothing. One of the wrong size is read likewise.
                self._masks += bytes(choices)
                if mask:
                    self.invalid_masks += 1

    def take(self) -> dict[str, Array]:
        """Return the collected steps as an array for each field, and start a new block."""
        count = len(self.rewards)
        recording = self._recording
        fields = self._observations(self._sensor_bytes)
        is_hybrid = recording.num_continuous != 0 and recording.num_discrete != 0
        if recording.num_continuous:
            values = np.array(self._continuous, np.float32).reshape(count, -1)
            fields["action/continuous" if is_hybrid else "action"] = values
        if recording.num_discrete:
            indices = np.array(self._discrete, np.float64).reshape(count, -1)
            if not (np.abs(indices) < 2**31).all():
                raise MalformedError(
                    "a discrete action is NaN, or is too large for a 32-bit integer"
                )
            fields["action/discrete" if is_hybrid else "action"] = indices.astype(np.int32)
        if recording.num_choices:
            fields["info/action_mask"] = np.frombuffer(self._masks, bool).reshape(count, -1)
        fields["reward"] = np.array(self.rewards, np.float32)
        fields["info/group_reward"] = np.array(self._group_rewards, np.float32)
        self._clear()
        return fields

    def observation(self, record: Record) -> dict[str, Array] | None:
        """Return a record's observation as arrays of one row, or None if it has no sensors."""
        return self._observations([self._decode(record)]) or None

    def _decode(self, record: Record) -> list[bytes]:
        """Return the raw array bytes of each of a record's sensors."""
        if [(reading.shape, reading.is_png) for reading in record.readings] != self._layout:
            raise MalformedError(
                "a record's sensors differ in number, shape or compression from the first record's"
            )
        return [
            sensors.decode(reading).pixels(number not in self._fractional).tobytes()
            if reading.is_png
            else reading.data
            for number, reading in enumerate(record.readings)
        ]

    def _observations(self, steps: list[list[bytes]]) -> dict[str, Array]:
        """Return an array for each sensor, given what `_decode` returned for each step."""
        fields = {}
        for number, (shape, is_png) in enumerate(self._layout):
            dtype = "u1" if is_png and number not in self._fractional else "<f4"
            data = b"".join([step[number] for step in steps])
            fields[self._names[number]] = np.frombuffer(data, dtype).reshape(len(steps), *shape)
        return fields


FORMAT = Format("mlagents", find)

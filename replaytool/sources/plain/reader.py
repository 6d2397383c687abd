"""The one reader of named arrays. Each step of it has a module:

`parts` finds the groups that hold steps, `labels` what each array means, `axes` which axis is time,
and `rings` which rows are in use. That makes a `reading`, whose borders come from its flags and
`indexes`. `checks` and `resets` hold it against the data, and `episodes`
cuts it up.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from replaytool.fields import is_under
from replaytool.sources.base import Event, Note, Options
from replaytool.sources.containers.base import ReadHints
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.transitions import Boundaries
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import checks, episodes, indexes, names, resets, rings
from replaytool.sources.plain.axes import Axes
from replaytool.sources.plain.labels import Labels, mapped_names
from replaytool.sources.plain.names import Meaning
from replaytool.sources.plain.parts import Part, Parts
from replaytool.sources.plain.reading import Reading, sort_out

OPTIONS: dict[str, tuple[str, ...]] = {"filler": ("drop", "keep")}
FLAGS = ("split_on", "max_episode_steps", "time_axis")
_PARTS_SAMPLED = 16


def read_hints(options: Options, is_glance: bool = False) -> ReadHints:
    steps, asked = mapped_names(options.map, names.STEP_ROLES), mapped_names(options.map)
    aside = mapped_names(options.map, ["info"])

    def is_step_data(key: str) -> bool:
        is_mapped = any(is_under(key, name) and not name.isdigit() for name in steps)
        return is_mapped or (names.is_step_data(key) and key not in aside)

    def is_needed(key: str) -> bool:
        return names.is_needed(key) or any(is_under(name, key) for name in asked)

    return ReadHints(is_step_data, is_needed, is_glance)


def understand(arrays: Mapping[str, Rows]) -> Reading:
    """The arrays by their names alone, for a format that knows its own layout."""
    return sort_out(arrays, names.meanings(arrays))


class Stream(NamedTuple):
    """The steps of one environment, in time order. `label` is the name of their group, if any."""

    label: str
    reading: Reading
    boundaries: Boundaries


class Reader:
    """`is_lenient` reads a file with a doubtful time axis, or no observation, with a warning."""

    def __init__(
        self, arrays: Mapping[str, Rows], options: Options, is_lenient: bool = False
    ) -> None:
        self._options, self._is_lenient = options, is_lenient
        self._parts = Parts(arrays, read_hints(options).is_step_data)
        self._labels = Labels(options.map, is_lenient)
        self._drops_filler = options.switch("filler") != "keep"
        first = list(itertools.islice(self._parts, _PARTS_SAMPLED))
        self._is_whole = len(first) == 1
        # The longest shows most of what its arrays are.
        self.sample = max(
            first, key=lambda part: max(map(length_of, part.arrays.values()), default=0)
        )

    def labelled(self, part: Part | None = None) -> tuple[dict[str, Rows], dict[str, Meaning]]:
        return self._labels((part or self.sample).arrays)

    def streams(self) -> Iterator[Stream]:
        options = self._options
        axis, notes = Axes(*self.labelled()).time_axis(options.time_axis, self._is_lenient)
        is_told = options.split_on != "auto" or bool(mapped_names(options.map, names.FLAGS))
        for part in self._parts:
            for readings in self._readings(part, axis):
                resets.settle(readings, is_told, self._drops_filler)
                for reading in readings:
                    reading.notes += [*notes, *self._labels.notes]
                    notes, self._labels.notes = [], {}
                    yield Stream(part.label, reading, self._borders(reading, axis))

    def _readings(self, part: Part, axis: int | None) -> Iterator[list[Reading]]:
        """Environments that ran side by side come together, and episodes one at a time."""
        if re.search(r"(^|/)(step|t|timestep|frame)[-_ ]?\d+$", part.label, re.IGNORECASE):
            cause = f"has a group for each step, like {part.label!r}"
            raise MalformedError(cause, "Stack each episode's steps into arrays")
        arrays, meanings = self.labelled(part)
        if axis is None:
            yield self._reading(arrays, meanings)
            return
        Axes(arrays, meanings).time_axis(1, self._is_lenient)  # every part must have both axes
        if axis == 1 and self._drops_filler:
            arrays, meanings = rings.with_lengths_for_a_mask(arrays, meanings)
        lanes = Axes(arrays, meanings).lanes(axis)
        readings = (self._reading(lane, meanings, is_padded=axis == 1) for lane in lanes)
        yield from readings if axis == 1 else [list(itertools.chain(*readings))]

    def _reading(
        self, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_padded: bool = False
    ) -> list[Reading]:
        """None for a row of a stack that is all padding."""
        arrays, notes = rings.in_time_order(arrays, meanings, is_padded, self._drops_filler)
        acts = [arrays[key] for key, each in meanings.items() if each.role == "action"]
        if is_padded and acts and not any(map(length_of, acts)):
            return []
        reading = sort_out(arrays, meanings)
        reading.notes += notes
        indexes.mark_borders(reading, arrays, meanings)
        checks.settle_gaps(reading)
        return [reading]

    def _borders(self, reading: Reading, axis: int | None) -> Boundaries:
        boundaries = episodes.borders_of(reading, self._options)
        checks.settle_spare_rows(reading, boundaries.last)
        if self._is_whole and axis != 1 and not boundaries.last.any():
            checks.note_lack_of_borders(reading)
        for role in ("observation", "action"):
            if not any(is_under(name, role) for name in reading.columns):
                text = f"Files with no {role}. If an array is it, pass --map {role}=NAME"
                reading.notes.append(Note(text, 1, warning=True))
        return boundaries

    def events(self, stem: str, is_numbered: bool = False) -> Iterator[Event]:
        """An id is the stem, then the group's label, and a number if there are several."""
        numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        streams = itertools.chain(self.streams(), [None])
        account = None
        for stream, following in itertools.pairwise(streams):
            assert stream is not None
            label, reading, boundaries = stream
            prefix = f"{stem}/{label}" if label else stem
            is_only = label not in numbers and (following is None or following.label != label)
            ids = (f"{prefix}/episode_{number}" for number in numbers[label])
            if is_only and not is_numbered and episodes.is_one_episode(reading, boundaries):
                ids = (each for each in [prefix])
            if account is None or account.keys() != reading.account.keys():
                account = reading.account
                yield reading.note()
            yield from reading.notes
            yield from episodes.episodes(reading, boundaries, ids)

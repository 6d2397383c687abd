"""The reader that turns a file's named arrays into episodes, whatever type the file is.

`Reader` runs these stages, each of which has its own module:

1. `parts` splits a file that keeps its episodes apart, such as in HDF5 groups.
2. `labels` decides what each array means.
3. `axes` decides which axis is time, and separates stacked episodes or environments.
4. `rings` drops unused rows, and puts a ring buffer in time order.
5. `reading` sorts the arrays into fields, flags and metadata, which makes a `Reading`.
6. `indexes` adds the episode boundaries that ids, lengths or offsets give.
7. `checks` and `resets` deal with missing values, final observations and automatic resets.
8. `alignment` pairs the actions with the observations that they were chosen from.
9. `episodes` cuts the steps into episodes, and yields them.

Each choice along the way comes from the user's recipe if there is one, and is otherwise inferred
from the file. Some library formats use this reader too, once they have opened a file in their own
way.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from replaytool.fields import is_under
from replaytool.sources.base import Event, Note, Options
from replaytool.sources.containers.base import ReadHints
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.transitions import Boundaries
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import alignment, checks, episodes, names, resets, rings
from replaytool.sources.plain.axes import TIME_FIRST, Axes
from replaytool.sources.plain.indexes import Indexes
from replaytool.sources.plain.labels import Labels, mapped_names
from replaytool.sources.plain.names import Meaning
from replaytool.sources.plain.parts import Part, Parts
from replaytool.sources.plain.reading import Reading, make_reading
from replaytool.sources.recipe import Recipe, RowRules, mapping_of, recipe_of

# The values of `--option`, and the other command-line options, that this reader understands.
OPTIONS: dict[str, tuple[str, ...]] = {"filler": ("drop", "keep"), "breaks": ("split", "ignore")}
FLAGS = ("split_on", "max_episode_steps", "time_axis", "observation_after_action", "recipe")
_PARTS_SAMPLED = 16
_SINGLE_STEP_LABEL = re.compile(r"(^|/)(step|t|timestep|frame)[-_ ]?\d+$", re.IGNORECASE)
# These notes describe a file, but are made for each part or environment, so repeats are dropped.
_ONCE_PER_FILE = frozenset(
    {
        "episodes-without-reset",
        "no-actions",
        "no-boundaries",
        "no-observations",
        "one-step-episodes",
        "possible-autoreset",
        "possible-late-flags",
        "possible-single-step-files",
        "reordered-rows",
        "reversed-rows",
        "ring-buffer-reordered",
    }
)

# A reading, and the rules by which its rows were chosen.
_RuledReading = tuple[Reading, RowRules]


def read_hints(options: Options, is_preview: bool = False) -> ReadHints:
    """Return the hints that tell a container which arrays matter, by name or through `--map`."""
    pairs = mapping_of(options)
    mapped = mapped_names(pairs)
    mapped_to_steps = mapped_names(pairs, names.STEP_ROLES)
    mapped_to_actions = mapped_names(pairs, ["action"])
    mapped_to_info = mapped_names(pairs, ["info"])

    def is_step_data(key: str) -> bool:
        is_mapped = any(is_under(key, name) and not name.isdigit() for name in mapped_to_steps)
        return is_mapped or (names.is_step_data(key) and key not in mapped_to_info)

    def is_needed(key: str) -> bool:
        return names.is_needed(key) or any(is_under(name, key) for name in mapped)

    def is_action(key: str) -> bool:
        if any(name.startswith(f"{key}/") for name in mapped):
            return False  # the user has chosen among its members
        return key in mapped_to_actions or (names.role_of(key) == "action" and key not in mapped)

    return ReadHints(is_step_data, is_needed, is_action, is_preview)


def understand(arrays: Mapping[str, Rows]) -> Reading:
    """Return a `Reading` made from the arrays' names alone, for a format that knows its layout."""
    return make_reading(arrays, names.meanings(arrays))


class Stream(NamedTuple):
    """The steps of one environment in time order, and where its episodes end.

    `label` is the name of the group that they came from, if any. `recipe` has the choices with
    which they were read, apart from the fields and boundaries, which the reading records.
    """

    label: str
    reading: Reading
    boundaries: Boundaries
    recipe: Recipe


class Reader:
    """A reader of one file's arrays.

    `is_lenient` is set for npz files. It turns the error for an ambiguous time axis into a warning,
    and prefers `obs` to `prev_obs` as the observation. `sample` is the part from which the meanings
    and the time axis are guessed.
    """

    def __init__(
        self, arrays: Mapping[str, Rows], options: Options, is_lenient: bool = False
    ) -> None:
        self._given = recipe_of(options)
        if self._given:
            limit = self._given.max_episode_steps or None
            options = replace(options, split_on=self._given.split_on, max_episode_steps=limit)
        self._options = options
        self._is_lenient = is_lenient
        self._parts = Parts(arrays, read_hints(options).is_step_data)
        self._labels = Labels(mapping_of(options), is_lenient, has_recipe=self._given is not None)
        self._drops_filler = options.switch("filler") != "keep"
        first_parts = list(itertools.islice(self._parts, _PARTS_SAMPLED))
        self._has_one_part = len(first_parts) == 1
        # The longest part gives the most evidence about what its arrays are.
        self.sample = max(
            first_parts, key=lambda part: max(map(length_of, part.arrays.values()), default=0)
        )

    def labelled(self, part: Part | None = None) -> tuple[dict[str, Rows], dict[str, Meaning]]:
        """Return the arrays of a part, by default the sample, and their meanings."""
        return self._labels((part or self.sample).arrays)

    def time_axis(self) -> tuple[int | None, list[Note]]:
        """Return the time axis, or None for flat arrays, with notes that explain the choice."""
        explicit = self._options.time_axis
        if explicit is None and self._given:
            return (None if isinstance(self._given.time_axis, str) else self._given.time_axis), []
        return Axes(*self.labelled()).time_axis(explicit, self._is_lenient)

    def streams(self) -> Iterator[Stream]:
        """Yield a stream for each part, or for each environment or stacked episode within it."""
        options = self._options
        axis, axis_notes = self.time_axis()
        given_notes: set[Note] = set()
        for part in self._parts:
            for group in self._reading_groups(part, axis):
                autoreset = self._autoreset([reading for reading, _ in group])
                for reading, rules in group:
                    resets.undo_autoreset(reading, autoreset)
                    file_notes = [*axis_notes, *self._labels.notes]
                    reading.notes += [note for note in file_notes if note not in given_notes]
                    given_notes.update(file_notes)
                    boundaries = self._find_boundaries(reading, axis)
                    recipe = self._given or Recipe(
                        time_axis="flat" if axis is None else axis,
                        rows=rules,
                        autoreset=autoreset,
                        observation_after_action=options.observation_after_action
                        or alignment.infer_observation_after_action(reading, boundaries),
                        breaks=options.switch("breaks") or "split",
                        split_on=options.split_on,
                        max_episode_steps=options.max_episode_steps or 0,
                    )
                    yield Stream(part.label, reading, _align(reading, boundaries, recipe), recipe)

    def _autoreset(self, readings: list[Reading]) -> str:
        """Return the autoreset mode of environments that ran side by side."""
        options = self._options
        if self._given:
            if self._given.autoreset == "next_step":
                for reading in readings:
                    resets.check_reset_rows(reading)
            return self._given.autoreset
        if options.observation_after_action:
            return "none"  # the evidence assumes that each action follows its observation
        trusts_flags = options.split_on != "auto" or bool(mapped_names(options.map, names.FLAGS))
        return resets.infer_autoreset(readings, trusts_flags, self._drops_filler)

    def _reading_groups(self, part: Part, axis: int | None) -> Iterator[list[_RuledReading]]:
        """Yield a part's readings, in the groups whose resets are to be judged together.

        Environments that ran side by side are one group. Stacked episodes come one at a time.
        """
        if _SINGLE_STEP_LABEL.search(part.label):
            raise MalformedError(
                f"the file has a group for each step, such as {quoted(part.label)}, which is not "
                "supported",
                "Stack the steps of each episode into arrays whose first axis is time",
            )
        arrays, meanings = self.labelled(part)
        if axis is not None and not Axes(arrays, meanings).are_shared:
            raise _inconsistent_axes_error(part, axis, has_recipe=self._given is not None)
        if self._given:
            mask = self._given.rows.mask
        else:
            mask = rings.infer_mask(arrays, meanings) if axis == 1 and self._drops_filler else ""
        if mask:
            arrays = rings.mask_to_lengths(arrays, mask)
            meanings = meanings | {mask: Meaning("lengths", is_sure=False)}
        if axis is None:
            yield self._read_flat(arrays, meanings)
            return
        lanes = Axes(arrays, meanings).lanes(axis)
        if axis == 1:
            for lane in lanes:
                yield self._read_flat(lane, meanings, is_padded=True, mask=mask)
        else:
            yield [reading for lane in lanes for reading in self._read_flat(lane, meanings)]

    def _read_flat(
        self,
        arrays: Mapping[str, Rows],
        meanings: Mapping[str, Meaning],
        is_padded: bool = False,
        mask: str = "",
    ) -> list[_RuledReading]:
        """Return a list of the one reading of these arrays, or an empty list if all is padding.

        `is_padded` says that the arrays are one episode from a stack of them, and `mask` names the
        array that gives its length, if one does.
        """
        doubts: list[Note] = []
        if self._given:
            rules = self._given.rows
        else:
            rules, doubts = rings.infer_rules(arrays, meanings, is_padded, self._drops_filler)
            rules = rules._replace(mask=mask, used="") if mask else rules
        arrays, notes = rings.in_time_order(arrays, meanings, rules, is_padded)
        actions = [arrays[key] for key in names.keys_with_role(meanings, "action")]
        if is_padded and actions and not any(map(length_of, actions)):
            return []
        reading = make_reading(arrays, meanings)
        reading.notes += [*doubts, *notes]
        reading.is_reordered = any(note.code == "ring-buffer-reordered" for note in notes)
        indexes = Indexes(reading, arrays, meanings)
        if not self._given:
            rules = indexes.infer_order(rules)
        indexes.reorder(rules)
        indexes.mark_boundaries()
        checks.resolve_gaps(reading)
        return [(reading, rules)]

    def _find_boundaries(self, reading: Reading, axis: int | None) -> Boundaries:
        """Return where the reading's episodes end, and add notes about anything that it lacks."""
        boundaries = episodes.find_boundaries(reading, self._options)
        checks.locate_final_rows(reading, boundaries.last)
        if self._has_one_part and axis != 1 and not boundaries.last.any():
            checks.note_missing_boundaries(reading, is_one_of_several_environments=axis == 0)
        checks.note_missing_fields(reading)
        return boundaries

    def events(self, stem: str, is_numbered: bool = False) -> Iterator[Event]:
        """Yield the notes and the episodes of the whole file.

        An episode's id is `<stem>/<group>/episode_<number>`. The group is left out if there is
        none. So is the number if it is the only episode there, unless `is_numbered` is set.
        """
        numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        reported_keys = None
        reported_codes: set[str | None] = set()
        for stream, following in itertools.pairwise(itertools.chain(self.streams(), [None])):
            assert stream is not None
            label, reading, boundaries, _ = stream
            prefix = f"{stem}/{label}" if label else stem
            is_alone = label not in numbers and (following is None or following.label != label)
            ids: Iterator[str] = (f"{prefix}/episode_{number}" for number in numbers[label])
            if is_alone and not is_numbered and episodes.is_one_episode(reading, boundaries):
                ids = iter([prefix])
            if reported_keys != reading.uses.keys():
                reported_keys = reading.uses.keys()
                yield reading.note()
            for note in reading.notes:
                if note.code not in _ONCE_PER_FILE or note.code not in reported_codes:
                    reported_codes.add(note.code)
                    yield note
            yield from episodes.episodes(reading, boundaries, ids)


def _align(reading: Reading, boundaries: Boundaries, recipe: Recipe) -> Boundaries:
    """Pair the observations with actions and episodes as a recipe says. Return the boundaries."""
    if recipe.observation_after_action:
        return alignment.shift_actions(reading, boundaries)
    if reading.final_observations:
        alignment.fit_final_observations(reading, boundaries, is_vectorised=recipe.time_axis == 0)
    elif recipe.breaks == "ignore":
        alignment.ignore_breaks(reading, boundaries)
    return boundaries


def _inconsistent_axes_error(part: Part, axis: int, has_recipe: bool) -> MalformedError:
    """Return the error for a part that lacks the two leading axes of the sample or the recipe."""
    if has_recipe:
        return MalformedError(
            f"the recipe has the time axis {axis}, but the observations and actions do not share "
            "their first two axes",
            'If each row is one step, make the time axis "flat"',
        )
    where = f"the group {quoted(part.label)}" if part.label else "one episode"
    cause = (
        f"the observations and actions of {where} do not share their first two axes, although "
        "those elsewhere in the file do"
    )
    if axis == 1:
        remedy = "If the first axis of every array is time, pass --time-axis 0"
        return MalformedError(cause, remedy, TIME_FIRST)
    return MalformedError(cause, "Give the arrays the same axes throughout the file")

"""Applying a recipe: the stages that turn a file's named arrays into episodes.

`Reader` runs these stages, each of which has its own module:

1. `fields` finds the arrays that the recipe names.
2. `lanes` separates stacked episodes or environments.
3. `rows` drops unused rows, and puts a ring buffer in time order.
4. `sorting` sorts the arrays into fields, flags and metadata, which makes a `Reading`.
5. `indexes` reorders rows, and adds the boundaries that ids, lengths or offsets give.
6. `gaps` and `autoreset` deal with missing values, final observations and automatic resets.
7. `boundaries` decides where the episodes end.
8. `alignment` pairs the actions with the observations that they were chosen from.
9. `split` cuts the steps into episodes, and yields them.

No stage decides anything by itself. The reader asks its `Choices` for each slot of the recipe.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from replaytool.sources.base import Event
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe import alignment, autoreset, gaps, indexes, rows
from replaytool.sources.recipe.boundaries import Boundaries, find_boundaries
from replaytool.sources.recipe.choices import Choices, Labelled, Part
from replaytool.sources.recipe.lanes import LeadingAxes
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import Role, keys_with_role
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.sorting import make_reading
from replaytool.sources.recipe.split import Table, split

_SINGLE_STEP_LABEL = re.compile(r"(^|/)(step|t|timestep|frame)[-_ ]?\d+$", re.IGNORECASE)


class Stream(NamedTuple):
    """The steps of one environment in time order, and where its episodes end.

    `label` is the name of the group that they came from, if any.
    """

    label: str
    reading: Reading
    boundaries: Boundaries

    def table(self) -> Table:
        """Return the steps in the form that `split` takes."""
        reading = self.reading
        return Table(
            reading.columns,
            self.boundaries,
            reading.next_observations,
            reading.has_final_row,
            reading.final_observations,
            reading.next_is_unknown,
        )

    def events(
        self, ids: Iterator[str], metadata: Mapping[str, Any] | None = None
    ) -> Iterator[Event]:
        """Yield the episodes, with ids from `ids`, and with `metadata` added to the file's own."""
        return split([self.table()], ids, {**self.reading.metadata, **(metadata or {})})


def streams(arrays: Mapping[str, Rows], recipe: Recipe) -> Iterator[Stream]:
    """Return an iterator over the streams that a recipe gives, for a format that has its own.

    There is exactly one stream if the arrays are flat.
    """
    part = Part("", arrays)
    return Reader([part], part, Choices(recipe)).streams()


class Reader:
    """A reader of one file's arrays.

    Args:
        parts: The parts of the file, which may be iterated more than once.
        sample: The part whose time axis holds for all of them.
        choices: The source of the recipe's slots.

    Attributes:
        axis: The time axis, or None for flat arrays. It is set once the first stream is asked for.
    """

    def __init__(self, parts: Iterable[Part], sample: Part, choices: Choices) -> None:
        self.sample = sample
        self.choices = choices
        self.axis: int | None = None
        self._parts = parts

    def streams(self) -> Iterator[Stream]:
        """Yield a stream for each part, or for each environment or stacked episode within it."""
        choices = self.choices
        sample = choices.label(self.sample)
        self.axis = choices.time_axis(self.sample, sample)
        for part in self._parts:
            _check_is_not_one_step(part)
            labelled = sample if part is self.sample else choices.label(part)
            for group in self._reading_groups(part, labelled):
                mode = choices.autoreset(group)
                for reading in group:
                    reading = autoreset.undo_autoreset(reading, mode)
                    reading, boundaries = find_boundaries(reading, choices.recipe)
                    reading = gaps.locate_final_rows(reading, boundaries.last)
                    recipe = choices.alignment(reading, boundaries)
                    reading, boundaries = alignment.align(
                        reading, boundaries, recipe, is_vectorised=self.axis == 0
                    )
                    reading = reading.with_notes(*choices.notes)
                    choices.notes.clear()
                    yield Stream(part.label, reading, boundaries)

    def _reading_groups(self, part: Part, labelled: Labelled) -> Iterator[list[Reading]]:
        """Yield a part's readings, in the groups that share an autoreset mode.

        Environments that ran side by side are one group. Stacked episodes come one at a time.
        """
        axis = self.axis
        if axis is not None and not LeadingAxes(*labelled).are_shared:
            raise _inconsistent_axes_error(part, axis, is_sample=part is self.sample)
        arrays, meanings = labelled
        if mask := self.choices.mask(labelled, axis):
            arrays = rows.mask_to_lengths(arrays, mask)
            meanings = {key: meaning for key, meaning in meanings.items() if key != mask}
        if axis is None:
            yield self._read_flat(Labelled(arrays, meanings))
            return
        lanes = (Labelled(lane, meanings) for lane in LeadingAxes(arrays, meanings).lanes(axis))
        if axis == 1:
            for lane in lanes:
                yield self._read_flat(lane, is_padded=True, mask=mask)
        else:
            yield [reading for lane in lanes for reading in self._read_flat(lane)]

    def _read_flat(
        self, labelled: Labelled, is_padded: bool = False, mask: str = ""
    ) -> list[Reading]:
        """Return a list of the one reading of these arrays, or an empty list if all is padding.

        `is_padded` says that the arrays are one episode from a stack of them, and `mask` names the
        array that gives its length, if one does.
        """
        choices = self.choices
        rules = choices.rows_in_use(labelled, is_padded, mask)
        arrays, notes = rows.in_time_order(*labelled, rules, is_padded)
        actions = [arrays[key] for key in keys_with_role(labelled.meanings, Role.ACTION)]
        if is_padded and actions and not any(map(length_of, actions)):
            return []
        meanings = choices.confirm(Labelled(arrays, labelled.meanings))
        reading = make_reading(arrays, meanings).with_notes(*notes)
        if any(note.code == "ring-buffer-reordered" for note in notes):
            reading = replace(reading, is_reordered=True)
        found = indexes.load_indexes(arrays, meanings)
        rules = choices.row_order(reading, found)
        reading, ordered = indexes.reorder(reading, found, arrays, rules)
        ordered = choices.boundary_indexes(reading, ordered, rules.group_by)
        return [gaps.resolve_gaps(indexes.mark_starts(reading, ordered))]


def _check_is_not_one_step(part: Part) -> None:
    if _SINGLE_STEP_LABEL.search(part.label):
        raise MalformedError(
            f"the file has a group for each step, such as {quoted(part.label)}, which is not "
            "supported",
            "Stack the steps of each episode into arrays whose first axis is time",
        )


def _inconsistent_axes_error(part: Part, axis: int, is_sample: bool) -> MalformedError:
    """Return the error for a part that lacks the two leading axes of the sample or the recipe."""
    if is_sample:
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
        return MalformedError(cause, remedy, ("--time-axis", "0"))
    return MalformedError(cause, "Give the arrays the same axes throughout the file")

"""The questions that `apply` asks as it reads a file, and a recipe's answers to them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replaytool.fields import is_under
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.recipe import autoreset, fields
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.indexes import Index
from replaytool.sources.recipe.lanes import LeadingAxes
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import Meaning
from replaytool.sources.recipe.schema import BOUNDARY_ROLES, Recipe, RowRules


class Part(NamedTuple):
    """Arrays that are read on their own, such as one HDF5 group. They hold one or more episodes.

    Attributes:
        label: The name of their group, if they have one.
        arrays: The arrays, by their names within the group.
        is_list_item: Whether they are one item of a list in the file.
    """

    label: str
    arrays: Mapping[str, Rows]
    is_list_item: bool = False


class Labelled(NamedTuple):
    """Arrays, and the meanings of those that have one."""

    arrays: Mapping[str, Rows]
    meanings: Mapping[str, Meaning]


class Choices:
    """A recipe's answers, in the order in which `apply` asks for them.

    `sources.infer` has a subclass, for files that come without a recipe.

    Args:
        recipe: The recipe, which has no open slots.
        pairs: The sources of its fields and boundaries, if `--map` has changed them.

    Attributes:
        notes: Notes about the answers, which `apply` takes out as it goes.
    """

    def __init__(self, recipe: Recipe, pairs: fields.Pairs | None = None) -> None:
        self.recipe = recipe
        self.notes: list[Note] = []
        self._pairs = fields.pairs_of(recipe) if pairs is None else pairs
        self._mapped = fields.mapped_names(self._pairs)

    def label(self, part: Part) -> Labelled:
        """Return a part's arrays, sliced and joined as their sources say, and their meanings."""
        arrays = fields.join_columns(part.arrays, self._mapped)
        resolved = fields.resolve_pairs(arrays, self._pairs)
        for target, source in resolved.missing:
            if not is_under(target, "info"):  # some episodes may lack such a field
                purpose = f"the recipe's {quoted(target.removeprefix(fields.RECIPE_ONLY))}"
                raise fields.missing_source_error(source, purpose, arrays)
        meanings = resolved.meanings
        return Labelled(
            fields.without_batch_axes(resolved.others | resolved.mapped, meanings), meanings
        )

    def time_axis(self, part: Part, labelled: Labelled) -> int | None:
        """Return the axis that is time, or None if each row is a step."""
        return axis_for(self.recipe.time_axis, part, labelled)

    def mask(self, labelled: Labelled, axis: int | None) -> str:
        """Return the key of the mask that marks the real steps of stacked episodes, or ""."""
        return self.recipe.rows.mask or ""

    def rows_in_use(self, labelled: Labelled, is_padded: bool, mask: str) -> RowRules:
        """Return the rules for which rows hold steps. `is_padded` is set for a stacked episode."""
        return self.recipe.rows

    def confirm(self, labelled: Labelled) -> Mapping[str, Meaning]:
        """Return the meanings to use, now that the arrays are flat and have no unused rows."""
        return labelled.meanings

    def row_order(self, reading: Reading, indexes: Mapping[str, Index]) -> RowRules:
        """Return the rules for reversing and grouping the rows."""
        return self.recipe.rows

    def boundary_indexes(
        self, reading: Reading, indexes: Mapping[str, Index], group_by: str | None
    ) -> Mapping[str, Index]:
        """Return those indexes that mark episodes. `group_by` is the rule that was just applied."""
        listed = {
            kind: Index(BOUNDARY_ROLES[kind], np.array(values, np.int64), is_sure=True)
            for kind, values in self.recipe.boundaries.items()
            if values and isinstance(values[0], int)
        }
        return {**indexes, **{f"boundaries.{kind}": index for kind, index in listed.items()}}

    def autoreset(self, readings: Sequence[Reading]) -> str | None:
        """Return the autoreset mode of environments that ran side by side."""
        if self.recipe.autoreset != "none" and readings:
            autoreset.check_has_end_flags(readings[0])
        if self.recipe.autoreset == "next_step":
            for reading in readings:
                autoreset.check_reset_rows(reading)
        return self.recipe.autoreset

    def alignment(self, reading: Reading, boundaries: Boundaries) -> Recipe:
        """Return a recipe whose slots say how the observations line up with the actions."""
        return self.recipe


def axis_for(time_axis: str | int | None, part: Part, labelled: Labelled) -> int | None:
    """Return the axis that a recipe's `time_axis` stands for in a part, or None if it is flat."""
    if time_axis == "list" and not part.is_list_item:
        # The containers stack a list whose episodes happen to be equally long.
        axes = LeadingAxes(*labelled)
        return 1 if axes.first_is_a_list and axes.are_shared else None
    return time_axis if isinstance(time_axis, int) else None

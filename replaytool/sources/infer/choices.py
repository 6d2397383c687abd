"""The choices for a file that comes without a user's recipe.

`Inference` answers each question that `recipe.apply` asks by making a `Hypothesis` from the file.
While a source is sampled, those hypotheses are collected, and give the source's recipe. After that,
the slots which that recipe settles hold for every file, and a file's own hypothesis only checks
them. A file decides for itself only where the sample showed nothing, or disagreed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from replaytool.sources.base import Options
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer import boundaries, labels, names, padding, review
from replaytool.sources.infer.alignment import doubt_from_dynamics, guess_observation_after_action
from replaytool.sources.infer.autoreset import guess_autoreset, unshared_mode_warning
from replaytool.sources.infer.hypothesis import Basis, Hypothesis, contradiction
from replaytool.sources.infer.labeller import Labeller
from replaytool.sources.infer.resolve import Findings, settled_slots
from replaytool.sources.infer.time_axis import Axes
from replaytool.sources.recipe import fields
from replaytool.sources.recipe.autoreset import why_not_next_step
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.choices import Choices, Labelled, Part, axis_for
from replaytool.sources.recipe.indexes import Index, has_only_step_rows
from replaytool.sources.recipe.options import recipe_of
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import (
    FLAGS,
    UPRIGHT,
    Meaning,
    Role,
    keys_with_role,
)
from replaytool.sources.recipe.schema import Recipe, RowRules
from replaytool.sources.recipe.sorting import count_steps, make_reading


class Inference(Choices):
    """The answers for one file, from its source's inferred recipe and from its own data.

    Args:
        options: The conversion's options.
        is_lenient: Set for npz files, to keep the results of the first release. It turns the error
            for an unclear time axis into a warning, and prefers `obs` to `prev_obs`.
        shared: The recipe that was inferred for files with these arrays, if any.

    Attributes:
        recipe: Only the slots that the options set. The others are answered one at a time.
    """

    def __init__(self, options: Options, is_lenient: bool, shared: Recipe | None = None) -> None:
        super().__init__(recipe_of(options), options.map)
        self._options = options
        self._is_lenient = is_lenient
        self._drops_filler = options.switch("filler") != "keep"
        self._settled = settled_slots(shared) if shared else {}
        self._hypotheses: dict[Hypothesis, None] = {}  # an ordered set
        self._labeller = Labeller(
            options.map, is_lenient, shared.fields if shared else {}, self._settled, self.notes
        )
        self._steps_modelled = 0
        self._unsplit: Reading | None = None  # a reading in which nothing marks episodes

    def findings(self) -> Findings:
        """Return what the file has shown so far."""
        sources, basis, hypotheses = self._labeller.findings()
        hypotheses = [*hypotheses, *self._hypotheses]
        if self._unsplit and (jumps := review.describe_jumps(self._unsplit)):
            hypotheses.append(Hypothesis("boundaries", Role.INFO, Basis.HINT, jumps))
        return Findings(sources, basis, hypotheses)

    def _settle(self, own: Hypothesis) -> Any:
        """Return a slot's value: the shared recipe's if it has one, or else the file's own."""
        self._hypotheses[own] = None
        settled = self._settled.get((own.slot, own.key), own.value)
        if settled != own.value and own.basis is Basis.DATA:
            raise contradiction(own, settled)
        is_confirmed_doubt = own.basis is Basis.DOUBT and (own.slot, own.key) in self._settled
        if own.note and settled == own.value and not is_confirmed_doubt:
            self.notes.append(own.note)
        return settled

    def label(self, part: Part) -> Labelled:
        return self._labeller.label(part)

    def time_axis(self, part: Part, labelled: Labelled) -> int | None:
        axes = Axes(*labelled)
        explicit = self._options.time_axis
        try:
            own = axes.guess(self._is_lenient) if explicit is None else axes.explicit(explicit)
        except MalformedError:
            own = Hypothesis("time_axis", None, Basis.DOUBT)
            if explicit is not None or ("time_axis", "") not in self._settled:
                self._hypotheses[own] = None
                raise
        if part.is_list_item and own.value == "flat":
            own = own._replace(value="list", evidence="each item of a list is an episode")
        elif not part.is_list_item and own.value == 1 and axes.first_is_a_list:
            own = own._replace(value="list")
        if explicit is not None:
            self._hypotheses[own] = None
            return axis_for(own.value, part, labelled)
        return axis_for(self._settle(own), part, labelled)

    def mask(self, labelled: Labelled, axis: int | None) -> str:
        if axis != 1 or not self._drops_filler:
            return ""
        return str(self._settle(padding.guess_mask(*labelled)))

    def rows_in_use(self, labelled: Labelled, is_padded: bool, mask: str) -> RowRules:
        if mask:
            return self.recipe.rows._replace(mask=mask)
        rules, doubt = padding.guess_rules(*labelled, is_padded, self._drops_filler)
        if doubt and (position := self._settle(doubt)):
            return rules._replace(position=position)
        # These rules describe the state of each buffer, so files need not agree about them.
        for rule in ("used", "position", "full"):
            if key := getattr(rules, rule):
                evidence = f"{quoted(key)} agrees with the rows that were written"
                self._hypotheses[Hypothesis(f"rows.{rule}", key, Basis.DATA, evidence)] = None
        return rules

    def confirm(self, labelled: Labelled) -> Mapping[str, Meaning]:
        arrays = labelled.arrays
        meanings = labels.without_mismatched_next(*labelled)
        if keys_with_role(meanings, Role.FIRST, Role.STARTS):
            meanings = labels.with_offsets(arrays, meanings, count_steps(arrays, meanings))
            self._labeller.record_offsets(keys_with_role(meanings, Role.STARTS))
        hints = [key for key in keys_with_role(meanings, *FLAGS) if not meanings[key].is_sure]
        hints.sort(key=list(arrays).index)
        confirmed = {key: meaning for key, meaning in meanings.items() if key not in hints}
        for key in hints:
            reading = make_reading(arrays, confirmed)
            role = self._settle(
                boundaries.guess_flags(reading, key, meanings[key].role, arrays[key])
            )
            if role is not Role.INFO and UPRIGHT.get(role, role) not in reading.flags:
                confirmed[key] = Meaning(role)
        return confirmed

    def row_order(self, reading: Reading, indexes: Mapping[str, Index]) -> RowRules:
        per_step = {
            key: each for key, each in indexes.items() if len(each.values) == reading.length
        }
        if not per_step or not has_only_step_rows(reading):
            return RowRules()
        counter = next((key for key, each in per_step.items() if each.role is Role.COUNTER), "")
        steps = per_step[counter].values if counter else None
        if steps is not None and self._settle(boundaries.guess_reversal(reading, counter, steps)):
            return RowRules(reverse=True)
        trusted = [key for key, index in per_step.items() if _is_trusted(key, index)]
        grouping = boundaries.guess_grouping(reading, per_step, steps, trusted)
        if grouping and (key := self._settle(grouping)):
            self._hypotheses[Hypothesis("rows.sort_by", counter, Basis.DATA)] = None
            return RowRules(group_by=key, sort_by=counter)
        return RowRules()

    def boundary_indexes(
        self, reading: Reading, indexes: Mapping[str, Index], group_by: str | None
    ) -> Mapping[str, Index]:
        chosen = {}
        for key, index in indexes.items():
            if index.is_sure:
                own = Hypothesis("boundaries", index.role, Basis.NAME, key=key.rstrip(" "))
            else:
                is_trusted = key == group_by or _is_trusted(key, index)
                own = boundaries.guess_index(reading, key, index, is_trusted)
            if self._settle(own) is not Role.INFO:
                chosen[key] = index
        return chosen

    def autoreset(self, readings: Sequence[Reading]) -> str | None:
        options = self._options
        if options.observation_after_action:
            return "none"  # the evidence assumes that each action follows its observation
        trusts_flags = options.split_on != "auto" or bool(fields.mapped_names(options.map, FLAGS))
        own = guess_autoreset(readings, trusts_flags, self._drops_filler)
        if own.basis is not Basis.DATA and readings:
            # Too few flags to prove a mode may still be enough to rule one out.
            reason = next(filter(None, map(why_not_next_step, readings)), None)
            if reason and self._settled.get(("autoreset", "")) == "next_step":
                own = Hypothesis("autoreset", "none", Basis.DATA, reason)
        mode = self._settled.get(("autoreset", ""))
        if mode and own.basis is Basis.HINT:
            self.notes.append(unshared_mode_warning(str(mode)))
            return "none"
        return str(self._settle(own))

    def alignment(self, reading: Reading, boundaries: Boundaries) -> Recipe:
        if not reading.flags and not boundaries.last.any():
            self._unsplit = self._unsplit or reading
        if self.recipe.observation_after_action:
            return self.recipe
        own = guess_observation_after_action(reading, boundaries)
        if own.basis is Basis.DATA and not own.value and reading.length > 2 * self._steps_modelled:
            self._steps_modelled = reading.length  # modelling every group would be slow
            if doubt := doubt_from_dynamics(reading, boundaries):
                self.notes.append(doubt)
        if self._settle(own):
            return replace(self.recipe, observation_after_action=True)
        return self.recipe


def _is_trusted(key: str, index: Index) -> bool:
    return index.is_sure or names.is_exact(key)

"""The choices for a file that comes without a user's recipe.

`Inference` answers each question that `recipe.apply` asks by making a `Hypothesis` from the file.
While a source is sampled, those hypotheses are collected, and give the source's recipe. After that,
the slots which that recipe settles hold for every file, and a file's own hypothesis only checks
them. A file decides for itself only where the sample showed nothing, or disagreed.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from replaytool.fields import is_under
from replaytool.sources.base import Note, Options
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer import boundaries, labels, names, padding
from replaytool.sources.infer.alignment import guess_observation_after_action
from replaytool.sources.infer.autoreset import guess_autoreset
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.infer.resolve import Findings, settled_slots
from replaytool.sources.infer.time_axis import Axes
from replaytool.sources.infer.tuples import is_position
from replaytool.sources.recipe import fields
from replaytool.sources.recipe.autoreset import why_not_next_step
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.choices import Choices, Labelled, Part, axis_for
from replaytool.sources.recipe.indexes import Index, has_only_step_rows
from replaytool.sources.recipe.options import recipe_of
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import (
    FLAGS,
    STEP_ROLES,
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
    """

    def __init__(self, options: Options, is_lenient: bool, shared: Recipe | None = None) -> None:
        super().__init__(recipe_of(options), options.map)
        self._options = options
        self._is_lenient = is_lenient
        self._drops_filler = options.switch("filler") != "keep"
        self._shared = shared or Recipe()
        self._settled = settled_slots(shared) if shared else {}
        self._hypotheses: dict[Hypothesis, None] = {}  # an ordered set
        # A file that keeps its episodes apart is labelled once for each, and all in the same way.
        self._guesses_by_keys: dict[tuple[str, ...], dict[str, Meaning]] = {}
        self._tuple_meanings: dict[str, Meaning] | None = None
        self._is_tuple_proven = False
        self._joined: set[str] = set()
        self._meanings: Mapping[str, Meaning] = {}  # those of the sample, which is labelled first

    def findings(self) -> Findings:
        """Return what the file has shown so far."""
        meanings = self._meanings
        sources = _field_sources(meanings, self._pairs, self._joined)
        basis = Basis.DATA if self._is_tuple_proven else Basis.NAME
        if set(sources.values()) <= {source for _, source in self._pairs}:
            reason = "they were given with --map"
        elif self._tuple_meanings:
            reason = "the arrays have no names, and match a usual order of tuples"
        else:
            reason = "they were recognised by their names"
        hypotheses = [Hypothesis("fields", None, basis, reason if sources else "")]
        for key in keys_with_role(meanings, *FLAGS):
            if meanings[key].is_sure:
                role = meanings[key].role
                hypotheses.append(Hypothesis("boundaries", role, basis, key=key.rstrip(" ")))
        return Findings(sources, basis, [*hypotheses, *self._hypotheses])

    def _settle(self, own: Hypothesis) -> Any:
        """Return a slot's value: the shared recipe's if it has one, or else the file's own."""
        self._hypotheses[own] = None
        settled = self._settled.get((own.slot, own.key), own.value)
        if settled != own.value and own.basis is Basis.DATA:
            raise _contradiction(own, settled)
        is_confirmed_doubt = own.basis is Basis.DOUBT and (own.slot, own.key) in self._settled
        if own.note and settled == own.value and not is_confirmed_doubt:
            self.notes.append(own.note)
        return settled

    def label(self, part: Part) -> Labelled:
        arrays = labels.join_numbered_columns(part.arrays, self._mapped)
        resolved = fields.resolve_pairs(arrays, self._pairs)
        keys = tuple(arrays)
        if keys not in self._guesses_by_keys:
            guessed = self._guess_meanings(arrays, resolved)
            for target, source in resolved.missing:
                self.notes.append(_missing_source_note(target, source, arrays, guessed))
            self._guesses_by_keys[keys] = guessed
        meanings = self._guesses_by_keys[keys] | resolved.meanings
        labelled = Labelled(resolved.others | resolved.mapped, meanings)
        if not self._meanings:
            self._meanings = labels.without_mismatched_next(*labelled)
            self._joined = resolved.others.keys() - part.arrays.keys()
        return labelled

    def _guess_meanings(
        self, arrays: Mapping[str, Rows], resolved: fields.Resolved
    ) -> dict[str, Meaning]:
        """Return the meanings of the arrays that `--map` left."""
        found, notes, _ = labels.by_name(resolved, self._is_lenient)
        self.notes += notes
        if keys_with_role(found, *STEP_ROLES) or not any(map(is_position, arrays)):
            shared = self._shared_meanings(resolved)
            if shared is None:
                return found
            # The recipe's boundaries are settled later, when the data can contradict them.
            hints = {key: each for key, each in found.items() if each.role not in STEP_ROLES}
            return shared | hints | {key: each for key, each in shared.items() if each.field}
        if self._tuple_meanings is None:
            self._tuple_meanings = self._guess_tuple(arrays, resolved)
        items = {key: each for key, each in self._tuple_meanings.items() if key in resolved.others}
        return found | items

    def _guess_tuple(
        self, arrays: Mapping[str, Rows], resolved: fields.Resolved
    ) -> dict[str, Meaning]:
        """Return the meanings of a tuple's items."""
        shared = self._shared_meanings(resolved)
        try:
            own = labels.by_position(arrays, resolved)
        except MalformedError:
            if shared is None:
                raise
            return shared
        self._is_tuple_proven = own.is_proven
        differing = [
            key
            for key, meaning in own.meanings.items()
            if shared is not None and _kind_of_item(meaning) != _kind_of_item(shared.get(key))
        ]
        if shared is None or not differing:
            self.notes += own.notes
            return own.meanings | (shared or {})
        if own.is_proven:
            key = differing[0]
            evidence = f"item {key} is {quoted(own.meanings[key].role.value)}"
            raise _contradiction(Hypothesis("fields", None, evidence=evidence), self._shared.fields)
        return shared

    def _shared_meanings(self, resolved: fields.Resolved) -> dict[str, Meaning] | None:
        """Return the shared recipe's fields and flags, or None unless these arrays have them."""
        sources = {source: target for target, source in self._shared.fields.items() if source}
        if not sources or not sources.keys() <= resolved.others.keys() | resolved.mapped.keys():
            return None
        meanings = {key: fields.meaning_of_target(target) for key, target in sources.items()}
        for (_, key), role in self._settled.items():
            if isinstance(role, Role) and role in FLAGS:
                meanings[key] = Meaning(role)
        return {key: meaning for key, meaning in meanings.items() if key in resolved.others}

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
        if explicit is not None or (own.value == "flat" and self._is_flat_list(part, labelled)):
            self._hypotheses[own] = None
            value: Any = own.value
            return axis_for(value, part, labelled)
        return axis_for(self._settle(own), part, labelled)

    def _is_flat_list(self, part: Part, labelled: Labelled) -> bool:
        """Return whether the shared recipe says "list", which leaves these arrays flat."""
        return self._shared.time_axis == "list" and axis_for("list", part, labelled) is None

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
            self._meanings = {
                key: meanings[key] if each.role is Role.FIRST and key in meanings else each
                for key, each in self._meanings.items()
            }
        hints = [key for key in arrays if key in keys_with_role(meanings, *FLAGS)]
        hints = [key for key in hints if not meanings[key].is_sure]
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
            if reason and self._shared.autoreset == "next_step":
                own = Hypothesis("autoreset", "none", Basis.DATA, reason)
        return str(self._settle(own))

    def alignment(self, reading: Reading, boundaries: Boundaries) -> Recipe:
        if self.recipe.observation_after_action:
            return self.recipe
        if self._settle(guess_observation_after_action(reading, boundaries)):
            return replace(self.recipe, observation_after_action=True)
        return self.recipe


def _is_trusted(key: str, index: Index) -> bool:
    return index.is_sure or names.is_exact(key)


def _kind_of_item(meaning: Meaning | None) -> Role:
    """Return the role of a tuple's item, ignoring differences that a short file may not show."""
    if meaning is None or meaning.role is Role.TRUNCATED:
        return Role.INFO
    return Role.DONE if meaning.role is Role.TERMINATED else meaning.role


def _field_sources(
    meanings: Mapping[str, Meaning], pairs: fields.Pairs, joined: set[str]
) -> dict[str, str | None]:
    """Return a recipe's fields. `joined` are the arrays that were made from numbered columns."""
    # `--map info/x=x` changes no name, but it keeps a column of image paths as text.
    sources: dict[str, str | None] = {t: s for t, s in pairs if t == f"info/{s}"}
    for key, (role, field, _) in meanings.items():
        if field and field != fields.default_field(key):
            # A source with several targets has spaces added to its key.
            is_mapped = any(is_under(key.rstrip(" "), source) for _, source in pairs)
            target = f"next_{field}" if role is Role.NEXT else field
            sources[target] = key.rstrip(" ") if is_mapped else key
    return sources | {f"info/{key}": key for key in sorted(joined - meanings.keys())}


def _missing_source_note(
    target: str, source: str, arrays: Mapping[str, Rows], guessed: Mapping[str, Meaning]
) -> Note:
    """Return a warning for an absent `--map` source whose target was guessed, or raise an error."""
    wanted = fields.meaning_of_target(target)
    was_guessed = any(each[:2] == wanted[:2] for each in guessed.values())
    option = map_option(target, source)
    if not was_guessed or "[" in source or "," in source:
        raise fields.missing_source_error(source, option, arrays)
    rest = (
        f"no {quoted(source)} for {option}, so {quoted(target)} was found by its usual name. "
        "If you did not expect that, check the spelling"
    )
    return Note.counted(
        "map-source-missing", 1, f"file has {rest}", f"files have {rest}", warning=True
    )


def _contradiction(own: Hypothesis, settled: Any) -> MalformedError:
    """Return the error for a file whose data disproves a slot of its source's recipe."""
    if isinstance(settled, Role):
        stated = f"{quoted(own.key)} among its boundaries, as {quoted(settled.value)}"
    else:
        stated = f"{own.slot}: {json.dumps(settled)}"
    return MalformedError(
        f"the recipe that was inferred from other files has {stated}, but here {own.evidence}",
        "If this file was recorded in another way, move it out of the source, and then add it by "
        "itself with --append. Otherwise save the recipe with `replaytool inspect --save-recipe`, "
        "check it, and pass it with --recipe",
    )

"""Turning the hypotheses about some files into one recipe, and a recipe back into settled slots.

For each slot, the hypotheses with the strongest `Basis` win. If they disagree, or are only doubts,
the slot is left open.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from replaytool.fields import is_under
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.recipe.fields import INVERSE
from replaytool.sources.recipe.roles import INDEXES, INVERTED, UPRIGHT, Role
from replaytool.sources.recipe.schema import BOUNDARY_ROLES, Recipe

# The path of a slot and, for "boundaries", the key of an array. See `Hypothesis`.
Slot = tuple[str, str]

_KIND_OF_ROLE = {role: kind for kind, role in BOUNDARY_ROLES.items()}
_DEFAULT = Recipe()
_INFERRED_SLOTS = ("time_axis", "autoreset", "observation_after_action")


class Findings(NamedTuple):
    """What one file showed.

    Attributes:
        fields: The source of each field, as in a recipe.
        basis: What those sources rest on.
        hypotheses: The hypotheses about the other slots, and the evidence for the fields.
    """

    fields: Mapping[str, str | None]
    basis: Basis
    hypotheses: Sequence[Hypothesis]


class Resolution(NamedTuple):
    """A recipe, and a pair of hypotheses for each slot on which the files' data disagrees."""

    recipe: Recipe
    conflicts: list[tuple[Hypothesis, Hypothesis]]


def resolve(findings: Sequence[Findings], base: Recipe) -> Resolution:
    """Return the recipe that some files support. `base` has the slots that options have set.

    Only the files that agree with the best supported fields are considered.
    """
    fields = max(findings, key=lambda each: each.basis).fields
    by_slot: dict[Slot, list[Hypothesis]] = defaultdict(list)
    for each in findings:
        if each.fields == fields:
            for hypothesis in each.hypotheses:
                by_slot[hypothesis.slot, hypothesis.key].append(hypothesis)
    slots: dict[str, Any] = {}
    boundaries: dict[str, list[str] | None] = {}
    evidence: dict[str, list[str]] = defaultdict(list)
    conflicts = []
    for (slot, key), hypotheses in by_slot.items():
        best = max(hypotheses, key=lambda each: each.basis)
        if best.basis is Basis.DEFAULT:
            continue
        rivals = [
            each for each in hypotheses if each.basis is best.basis and each.value != best.value
        ]
        if rivals and best.basis is Basis.DATA:
            conflicts.append((best, rivals[0]))
        if slot == "boundaries" and best.value is Role.INFO:
            # Some files did use it, so a recipe without it would read them differently.
            rivals = [each for each in hypotheses if each.value is not Role.INFO]
        is_open = bool(rivals) or best.basis is Basis.DOUBT
        if slot == "boundaries":
            for role in _boundary_roles([best, *rivals]):
                _add_boundary(boundaries, key, role, is_open)
        elif slot != "fields":
            slots[slot] = None if is_open else best.value
        evidence[slot] += [each.evidence for each in (best, *rivals[:1]) if each.evidence]
    rules = {
        slot.removeprefix("rows."): slots.pop(slot)
        for slot in list(slots)
        if slot.startswith("rows.")
    }
    rows = base.rows._replace(**rules)
    rows = rows._replace(
        full=rows.full if rows.position else "", sort_by=rows.sort_by if rows.group_by else ""
    )
    reasons = {slot: "; ".join(clauses) for slot, clauses in evidence.items() if clauses}
    recipe = replace(
        base, fields=fields, boundaries=boundaries, rows=rows, evidence=reasons, **slots
    )
    return Resolution(recipe, conflicts)


def _boundary_roles(hypotheses: Iterable[Hypothesis]) -> list[Role]:
    values = dict.fromkeys(each.value for each in hypotheses)
    return [role for role in values if isinstance(role, Role) and role is not Role.INFO]


def _add_boundary(
    boundaries: dict[str, list[str] | None], key: str, role: Role, is_open: bool
) -> None:
    """Add an array to a recipe's boundaries. Each kind of flags can come from only one array."""
    kind = _KIND_OF_ROLE[UPRIGHT.get(role, role)]
    others = boundaries.get(kind, [])
    if is_open or others is None or (others and role not in INDEXES):
        boundaries[kind] = None
    else:
        boundaries[kind] = [*others, INVERSE + key if role in UPRIGHT else key]


def settled_slots(recipe: Recipe) -> dict[Slot, Hashable]:
    """Return the values of an inferred recipe's slots, apart from open ones and defaults.

    A default only says that the sample showed no reason to do anything else.
    """
    values = {slot: (getattr(recipe, slot), getattr(_DEFAULT, slot)) for slot in _INFERRED_SLOTS}
    for rule, value, unset in zip(recipe.rows._fields, recipe.rows, _DEFAULT.rows, strict=True):
        values[f"rows.{rule}"] = value, unset
    settled: dict[Slot, Hashable] = {
        (slot, ""): value for slot, (value, unset) in values.items() if value not in (None, unset)
    }
    for kind, sources in recipe.boundaries.items():
        role = BOUNDARY_ROLES[kind]
        for source in map(str, sources or ()):
            if role in INVERTED and source.startswith(INVERSE):
                settled["boundaries", source[1:]] = INVERTED[role]
            else:
                settled["boundaries", source] = role
    return settled


def with_open_essentials(recipe: Recipe) -> Recipe:
    """Return a recipe with open slots for the observation and the action, if it lacks them."""
    fields = dict(recipe.fields)
    for group in ("observation", "action"):
        if not any(is_under(target, group) for target in fields):
            fields[group] = None
    return replace(recipe, fields=fields)

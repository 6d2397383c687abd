"""Recipes, which state how the arrays of a user's own files become episodes.

`inspect` infers a recipe, and the user can save it, edit it and pass it to `convert`, which then
guesses nothing. This module defines a recipe's choices, which are called slots, and converts them
to and from JSON. `sources.plain` infers and applies them, and docs/recipes.md describes each one.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from replaytool.errors import ArgumentError, did_you_mean
from replaytool.fields import is_under
from replaytool.sources.base import SPLIT_RULES, Options
from replaytool.wording import list_some, short_repr

VERSION = 1
# Each kind of boundary, with the role that its array has in `sources.plain.names`.
BOUNDARY_ROLES = {
    "terminated": "terminated",
    "truncated": "truncated",
    "done": "done",
    "is_first": "first",
    "is_last": "last",
    "episode": "ids",
    "step": "counter",
    "marks": "marks",
    "starts": "starts",
    "ends": "stops",
    "lengths": "lengths",
}
# `--map` takes these kinds of boundary as targets. To it, the others are the names of fields.
MAP_BOUNDARIES = ("terminated", "truncated", "done", "is_first", "episode")
# This starts each target that only a recipe can give. No target of `--map` may start with it.
RECIPE_ONLY = "/"


class RowRules(NamedTuple):
    """Which rows hold steps, and in what order. An unused rule is "", and an open one None.

    Attributes:
        used: The name of the number of rows that are in use.
        position: The name of the row that a ring buffer would write next.
        full: The name of the flag that says whether the ring buffer is full.
        mask: The name of the array that marks the real steps of stacked episodes.
        padding: "drop" or "keep", for blank rows at the end that no other rule covers.
        reverse: Whether the newest row comes first.
        group_by: The name of the ids by which interleaved rows are grouped.
        sort_by: The name of the step counter by which each group is sorted.
    """

    used: str = ""
    position: str | None = ""
    full: str = ""
    mask: str = ""
    padding: str = "drop"
    reverse: bool | None = False
    group_by: str = ""
    sort_by: str = ""


@dataclass(frozen=True)
class Recipe:
    """A statement of how arrays become episodes. A slot that is still open holds None.

    Attributes:
        fields: The source of each field, written as for `--map`.
        boundaries: The sources of each kind of boundary in `BOUNDARY_ROLES`.
        time_axis: "flat" if each row is a step, and otherwise as for `--time-axis`.
        rows: Which rows hold steps, and in what order.
        autoreset: "none", or Gymnasium's autoreset mode: "next_step" or "same_step".
        observation_after_action: Whether each row's observation is the result of its action.
        breaks: Whether to "split" where a next observation is not the following observation, or to
            "ignore" that.
        split_on: As for `--split-on`.
        max_episode_steps: As for `--max-episode-steps`, or 0 for no limit.
        evidence: Why each slot was inferred as it was. It has no effect on the result.
    """

    fields: Mapping[str, str | None] = field(default_factory=dict)
    boundaries: Mapping[str, list[str]] = field(default_factory=dict)
    time_axis: Literal["flat"] | int | None = "flat"
    rows: RowRules = field(default_factory=RowRules)
    autoreset: str = "none"
    observation_after_action: bool | None = False
    breaks: str = "split"
    split_on: str = "auto"
    max_episode_steps: int = 0
    evidence: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the recipe as users see it, without the row rules that it does not use."""
        return {
            "version": VERSION,
            **asdict(self),
            "boundaries": {
                kind: sources[0] if len(sources) == 1 else sources
                for kind, sources in self.boundaries.items()
            },
            "rows": {
                name: rule for name, rule in self.rows._asdict().items() if rule or rule is None
            },
        }

    @classmethod
    def from_json(cls, saved: Any) -> "Recipe":
        """Return the recipe that these JSON values state, or raise an error that names a slot."""
        if not isinstance(saved, Mapping) or saved.get("version") != VERSION:
            raise ArgumentError(
                f'the recipe is not a JSON object with "version": {VERSION}',
                remedy="Start from one that `replaytool inspect --save-recipe` writes. If a newer "
                "release wrote it, upgrade replaytool",
            )
        slots = {name: value for name, value in saved.items() if name != "version"}
        _check_slots("", slots, _SLOTS)
        rules = slots.get("rows", {})
        _check_slots("rows.", rules, _ROW_RULES)
        for rule, needed in (("sort_by", "group_by"), ("full", "position")):
            if rule in rules and needed not in rules:
                raise ArgumentError(
                    f"the recipe has rows.{rule} without rows.{needed}",
                    remedy="Add the second, or remove the first",
                )
        boundaries = slots.get("boundaries", {})
        _check_slots("boundaries.", boundaries, dict.fromkeys(BOUNDARY_ROLES, _NAMES))
        for target, source in slots.get("fields", {}).items():
            if not _is_name(target) or not all(target.split("/")) or target in MAP_BOUNDARIES:
                raise ArgumentError(
                    f"the recipe's fields have {short_repr(target)}, which cannot name a field",
                    remedy="Rename it, or move it to boundaries if it marks episodes",
                )
            _check_slots("fields.", {target: source}, {target: _NAME_OR_OPEN})
        slots["rows"] = RowRules(**rules)
        slots["boundaries"] = {
            kind: [sources] if isinstance(sources, str) else sources
            for kind, sources in boundaries.items()
        }
        return cls(**slots)

    def as_text(self) -> str:
        """Return the recipe as `Options.recipe` holds it, which leaves out the evidence."""
        return json.dumps(replace(self, evidence={}).to_json(), sort_keys=True)

    def completed_by(self, other: "Recipe") -> "Recipe":
        """Return this recipe, with the choices that only the `other` sample gave evidence for."""
        default = Recipe()
        slots = {
            slot.name: getattr(other, slot.name)
            for slot in fields(self)
            if slot.name != "time_axis" and getattr(self, slot.name) == getattr(default, slot.name)
        }
        rules = zip(self.rows, other.rows, default.rows, strict=True)
        slots["rows"] = RowRules._make(own if own != unset else new for own, new, unset in rules)
        # Every file shows whether these two apply to it, so a difference is a disagreement.
        if self.rows.reverse != other.rows.reverse:
            slots["rows"] = slots["rows"]._replace(reverse=None)
        if self.observation_after_action != other.observation_after_action:
            slots["observation_after_action"] = None
        slots["boundaries"] = {**other.boundaries, **self.boundaries}
        slots["evidence"] = {**other.evidence, **self.evidence}
        return replace(self, **slots)


class _Allowed(NamedTuple):
    """The values that a slot may have, as a test and in words."""

    test: Callable[[Any], bool]
    description: str


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _one_of(*choices: Any) -> _Allowed:
    # Comparing the types too keeps true from passing for 1.
    typed = [(type(choice), choice) for choice in choices]
    return _Allowed(
        lambda value: (type(value), value) in typed, " or ".join(map(json.dumps, choices))
    )


_NAME = _Allowed(_is_name, "the name of an array")
_NAME_OR_OPEN = _Allowed(lambda value: value is None or _is_name(value), _NAME.description)
_NAMES = _Allowed(
    lambda value: all(map(_is_name, value if isinstance(value, list) else [value])),
    "the name of an array, or a list of names",
)
_OBJECT = _Allowed(lambda value: isinstance(value, Mapping), "a JSON object")
_SLOTS = {
    "fields": _OBJECT,
    "boundaries": _OBJECT,
    "time_axis": _one_of("flat", 0, 1, None),
    "rows": _OBJECT,
    "autoreset": _one_of("none", "next_step", "same_step"),
    "observation_after_action": _one_of(False, True, None),
    "breaks": _one_of("split", "ignore"),
    "split_on": _one_of(*SPLIT_RULES),
    "max_episode_steps": _Allowed(
        lambda value: type(value) is int and 0 <= value < 1 << 62,
        "a number of steps, or 0 for no limit",
    ),
    "evidence": _OBJECT,
}
_ROW_RULES = dict.fromkeys(RowRules._fields, _NAME) | {
    "padding": _one_of("drop", "keep"),
    "position": _NAME_OR_OPEN,
    "reverse": _one_of(False, True, None),
}


def _check_slots(prefix: str, given: Mapping[str, Any], allowed: Mapping[str, _Allowed]) -> None:
    """Raise an error for the first slot that is unknown, or that has a value it may not have."""
    for name, value in given.items():
        if name not in allowed:
            raise ArgumentError(
                f"the recipe has the unknown slot {short_repr(f'{prefix}{name}')}",
                remedy=f"{did_you_mean(str(name), allowed)} Choose from: {', '.join(allowed)}",
            )
        if not allowed[name].test(value):
            raise ArgumentError(
                f"the recipe's {short_repr(prefix + name)} cannot be {short_repr(value)}",
                remedy=f"Make it {allowed[name].description}",
            )


@lru_cache(maxsize=8)
def recipe_of(options: Options) -> Recipe | None:
    """Return the user's recipe, if any, with the slots that other options set replaced."""
    if options.recipe is None:
        return None
    recipe = Recipe.from_json(json.loads(options.recipe))
    if options.switch("filler") == "keep":
        recipe = replace(recipe, autoreset="none", rows=recipe.rows._replace(padding="keep"))
    return replace(
        recipe,
        time_axis=recipe.time_axis if options.time_axis is None else options.time_axis,
        observation_after_action=options.observation_after_action
        or recipe.observation_after_action,
        breaks=options.switch("breaks") or recipe.breaks,
        split_on=recipe.split_on if options.split_on == "auto" else options.split_on,
        max_episode_steps=options.max_episode_steps or recipe.max_episode_steps,
    )


def mapping_of(options: Options) -> tuple[tuple[str, str], ...]:
    """Return the (target, source) pairs of `--map`, and those of the recipe that it leaves."""
    recipe = recipe_of(options)
    if recipe is None:
        return options.map
    pairs = [
        (RECIPE_ONLY + target if is_under(target, "final_observation") else target, source)
        for target, source in recipe.fields.items()
        if source is not None
    ]
    for kind, sources in recipe.boundaries.items():
        target = kind if kind in MAP_BOUNDARIES else RECIPE_ONLY + kind
        pairs += [(target, source) for source in sources]
    kept = [
        (target, source)
        for target, source in pairs
        if not any(
            is_under(target, new_target) or is_under(source.lstrip("~"), new_source.lstrip("~"))
            for new_target, new_source in options.map
        )
    ]
    return (*kept, *options.map)


def check_is_complete(options: Options) -> None:
    """Raise an error that names the recipe's open slots, unless other options fill them."""
    recipe = recipe_of(options)
    if recipe is None:
        return
    open_slots = [
        f"fields.{target}"
        for target, source in recipe.fields.items()
        if source is None and not any(is_under(given, target) for given, _ in options.map)
    ]
    open_slots += [name for name, value in vars(recipe).items() if value is None]
    open_slots += [f"rows.{name}" for name, rule in recipe.rows._asdict().items() if rule is None]
    if open_slots:
        raise ArgumentError(
            f"The recipe has null for {list_some(open_slots)}, which the files do not settle",
            remedy="Replace each null with a value, or remove it if it does not apply. "
            "`replaytool inspect` lists their arrays",
        )

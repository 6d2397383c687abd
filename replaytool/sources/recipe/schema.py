"""The definition of a recipe, whose choices are called slots, and its form in JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from replaytool.errors import ArgumentError, did_you_mean
from replaytool.sources.base import SPLIT_RULES
from replaytool.sources.recipe.roles import Role
from replaytool.wording import short_repr

VERSION = 1
# The role of the array for each kind of boundary.
BOUNDARY_ROLES = {
    "terminated": Role.TERMINATED,
    "truncated": Role.TRUNCATED,
    "done": Role.DONE,
    "is_first": Role.FIRST,
    "is_last": Role.LAST,
    "episode": Role.IDS,
    "step": Role.COUNTER,
    "progress": Role.PROGRESS,
    "marks": Role.MARKS,
    "starts": Role.STARTS,
    "ends": Role.STOPS,
    "lengths": Role.LENGTHS,
}
# These kinds may be given as numbers, in place of the name of an array.
_LISTED_BOUNDARIES = ("starts", "ends", "lengths")
# `--map` takes these kinds of boundary as targets. To it, the others are the names of fields.
MAP_BOUNDARIES = ("terminated", "truncated", "done", "is_first", "episode")


class RowRules(NamedTuple):
    """Which rows hold steps, and in what order. A rule is "" if unused, and None if undecided.

    Attributes:
        used: The name of the number of rows that are in use.
        steps: The number of steps to keep from the start, or 0 for all.
        position: The name of the row that a ring buffer would write next.
        full: The name of the flag that says whether the ring buffer is full.
        mask: The name of the array that marks the real steps of stacked episodes.
        padding: "drop" or "keep", for blank rows at the end that no other rule covers.
        reverse: Whether the newest row comes first.
        environments: The number of environments whose rows take turns, or 0.
        group_by: The name of the ids by which interleaved rows are grouped.
        sort_by: The name of the step counter by which each group is sorted.
    """

    used: str = ""
    steps: int = 0
    position: str | None = ""
    full: str = ""
    mask: str | None = ""
    padding: str = "drop"
    reverse: bool | None = False
    environments: int = 0
    group_by: str | None = ""
    sort_by: str = ""


@dataclass(frozen=True)
class Recipe:
    """A statement of how arrays become episodes. A slot that is undecided, or open, holds None.

    Attributes:
        fields: The source of each field, written as for `--map`.
        as_json: The names whose value at each step is stored whole, as JSON text.
        boundaries: The sources of each kind of boundary in `BOUNDARY_ROLES`, or its values.
        time_axis: "flat" if each row is a step, "list" if each item of a list is an episode, and
            otherwise as for `--time-axis`.
        rows: Which rows hold steps, and in what order.
        autoreset: "none", or Gymnasium's autoreset mode: "next_step" or "same_step".
        observation_after_action: Whether each row's observation is the result of its action.
        last_row: "step", or "final_observation" if each episode's last row is not a step.
        shift: The fields that a step takes from the following row. It needs that `last_row`.
        breaks: Whether to "split" where a next observation is not the following observation, or to
            "ignore" that.
        split_on: As for `--split-on`.
        max_episode_steps: As for `--max-episode-steps`, or 0 for no limit.
        evidence: Why each slot was inferred as it was. It has no effect on the result.
    """

    fields: Mapping[str, str | None] = field(default_factory=dict)
    boundaries: Mapping[str, Sequence[str] | Sequence[int] | None] = field(default_factory=dict)
    time_axis: Literal["flat", "list"] | int | None = "flat"
    rows: RowRules = field(default_factory=RowRules)
    autoreset: str | None = "none"
    observation_after_action: bool | None = False
    last_row: str = "step"
    shift: Sequence[str] = ()
    breaks: str = "split"
    split_on: str = "auto"
    max_episode_steps: int = 0
    as_json: Sequence[str] = ()
    evidence: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the recipe as users see it, without the row rules that it does not use."""
        return {
            "version": VERSION,
            **asdict(self),
            "boundaries": {
                kind: sources[0]
                if _is_list_of_names(sources) and sources and len(sources) == 1
                else sources
                for kind, sources in self.boundaries.items()
            },
            "shift": list(self.shift),
            "as_json": list(self.as_json),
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
        if slots.get("shift") and slots.get("last_row") != "final_observation":
            raise ArgumentError(
                "the recipe shifts fields, which leaves each episode's last row without values",
                remedy='Add "last_row": "final_observation"',
            )
        slots |= {name: tuple(slots.get(name, ())) for name in ("shift", "as_json")}
        boundaries = slots.get("boundaries", {})
        _check_slots("boundaries.", boundaries, _BOUNDARIES)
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


class _Allowed(NamedTuple):
    """The values that a slot may have, as a test and in words."""

    test: Callable[[Any], bool]
    description: str


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_name, value))


def _one_of(*choices: Any) -> _Allowed:
    # Comparing the types too keeps true from passing for 1.
    typed = [(type(choice), choice) for choice in choices]
    return _Allowed(
        lambda value: (type(value), value) in typed, " or ".join(map(json.dumps, choices))
    )


_NAME = _Allowed(_is_name, "the name of an array")
_NAME_OR_OPEN = _Allowed(lambda value: value is None or _is_name(value), _NAME.description)
_NAMES = _Allowed(
    lambda value: value is None or _is_name(value) or _is_list_of_names(value),
    "the name of an array, or a list of names",
)
_NAMES_OR_NUMBERS = _Allowed(
    lambda value: _NAMES.test(value) or (isinstance(value, list) and all(map(_is_count, value))),
    "the name of an array, a list of names, or a list of numbers of rows",
)
_BOUNDARIES = dict.fromkeys(BOUNDARY_ROLES, _NAMES) | dict.fromkeys(
    _LISTED_BOUNDARIES, _NAMES_OR_NUMBERS
)
_OBJECT = _Allowed(lambda value: isinstance(value, Mapping), "a JSON object")
_SLOTS = {
    "fields": _OBJECT,
    "boundaries": _OBJECT,
    "time_axis": _one_of("flat", "list", 0, 1, None),
    "rows": _OBJECT,
    "autoreset": _one_of("none", "next_step", "same_step", None),
    "observation_after_action": _one_of(False, True, None),
    "last_row": _one_of("step", "final_observation"),
    "shift": _Allowed(_is_list_of_names, "a list of fields"),
    "as_json": _Allowed(_is_list_of_names, "a list of names"),
    "breaks": _one_of("split", "ignore"),
    "split_on": _one_of(*SPLIT_RULES),
    "max_episode_steps": _Allowed(
        _is_count,
        "a number of steps, or 0 for no limit",
    ),
    "evidence": _OBJECT,
}
_ROW_RULES = dict.fromkeys(RowRules._fields, _NAME) | {
    "steps": _Allowed(_is_count, "a number of steps"),
    "environments": _Allowed(_is_count, "a number of environments"),
    "padding": _one_of("drop", "keep"),
    "position": _NAME_OR_OPEN,
    "mask": _NAME_OR_OPEN,
    "group_by": _NAME_OR_OPEN,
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

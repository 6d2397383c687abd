"""The edits that a conversion makes to its episodes, in the form that a store's history records.

`conversion.edits` checks the user's arguments, and carries the edits out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

# The start and stop of an image's rows, and then of its columns, as in Python's slices.
Window: TypeAlias = tuple[int | None, int | None, int | None, int | None]
# The start and stop of the steps that `steps` kept. A stop of None is the end of the episode.
Span: TypeAlias = tuple[int, int | None]

ALL_IMAGES = ""  # stands for the field of a crop that names none
NO_STEPS: Span = (0, 0)


@dataclass(frozen=True)
class Edits:
    """How episodes are changed after they are read. It is false if nothing is changed.

    A size for all images is not here but in `Options.resize`, where earlier releases record it.

    Attributes:
        every: One step in this many is kept.
        trim_idle: Whether the still steps at each episode's start and end are dropped.
        crop: Pairs of a field, a group or `ALL_IMAGES`, and the window to keep of it.
        resize: Pairs of a field or a group, and its new height and width.
        relabel: Pairs of a text field, and its pairs of an old text and a new one.
        steps: Whether a function chooses the steps to keep.
        function: That function. It is code, so it is never recorded.
    """

    every: int = 1
    trim_idle: bool = False
    crop: tuple[tuple[str, Window], ...] = ()
    resize: tuple[tuple[str, tuple[int, int]], ...] = ()
    relabel: tuple[tuple[str, tuple[tuple[str, str], ...]], ...] = ()
    steps: bool = False
    function: Callable[[Any], object] | None = field(default=None, compare=False, repr=False)

    def __bool__(self) -> bool:
        return self != Edits()

    def to_json(self) -> dict[str, Any]:
        """Return the edits that are in use, as a dict for JSON."""
        saved = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        used = {key: value for key, value in saved.items() if value != getattr(Edits, key)}
        used |= {key: dict(used[key]) for key in ("crop", "resize") if key in used}
        if self.relabel:
            used["relabel"] = {name: dict(pairs) for name, pairs in self.relabel}
        return used

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Edits":
        """Return the edits that `to_json` saved."""
        known = {key: saved[key] for key in ("every", "trim_idle", "steps") if key in saved}
        known |= {key: _as_pairs(saved.get(key, {})) for key in ("crop", "resize", "relabel")}
        return cls(**known)


def _as_pairs(value: Any) -> Any:
    """Return nested dicts as sorted pairs, and lists as tuples, so that they can be hashed."""
    if isinstance(value, Mapping):
        return tuple(sorted((key, _as_pairs(item)) for key, item in value.items()))
    return tuple(value) if isinstance(value, list) else value

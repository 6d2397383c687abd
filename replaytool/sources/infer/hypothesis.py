"""What a guess returns: a value for one slot of a recipe, and how well the file supports it."""

import json
from enum import IntEnum, auto
from typing import Any, NamedTuple

from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe.roles import Role


class Basis(IntEnum):
    """What a hypothesis rests on. A later member wins over an earlier one.

    Only `NAME` and `DATA` settle a slot for the other files of a source, and only `DATA` can
    contradict a slot that is settled.
    """

    DEFAULT = auto()  # the file shows nothing either way
    HINT = auto()  # a likely name or a weak clue, which is only enough for the file itself
    DOUBT = auto()  # the file suggests another value, but does not prove it
    NAME = auto()  # an array's exact name, or its position in a tuple
    DATA = auto()  # the file proves it


class Hypothesis(NamedTuple):
    """A proposed value for a slot.

    Attributes:
        slot: The slot's path in a recipe's JSON, such as "autoreset" or "rows.mask".
        value: The value. For "boundaries" it is a `Role`, and `Role.INFO` means no boundary.
        basis: What the value rests on.
        evidence: A clause that says what the file shows, such as "'t' counts backwards".
        note: The note or warning to give if the value is used.
        key: For "boundaries" or "fields", the array that the hypothesis is about.
    """

    slot: str
    value: Any
    basis: Basis = Basis.DEFAULT
    evidence: str = ""
    note: Note | None = None
    key: str = ""


def contradiction(own: Hypothesis, settled: Any) -> MalformedError:
    """Return the error for a file whose data disproves a slot of its source's recipe."""
    if isinstance(settled, Role):
        stated = f"{quoted(own.key)} as {quoted(settled.value)}"
    else:
        stated = f"{own.slot}: {json.dumps(settled)}"
    return MalformedError(
        f"the recipe inferred from a sample of the files has {stated}, but here {own.evidence}",
        "If this file was recorded in another way, move it out of the source, and then add it by "
        "itself with --append. Otherwise save the recipe with `replaytool inspect --save-recipe`, "
        "check it, and pass it with --recipe",
    )

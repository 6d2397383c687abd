"""What a guess returns: a value for one slot of a recipe, and how well the file supports it."""

from collections.abc import Hashable
from enum import IntEnum, auto
from typing import NamedTuple

from replaytool.sources.base import Note


class Basis(IntEnum):
    """What a hypothesis rests on. A later member wins over an earlier one."""

    DEFAULT = auto()  # the file shows nothing either way
    DOUBT = auto()  # the file suggests another value, but does not prove it
    NAME = auto()  # an array's name, or its position in a tuple
    EARLIER = auto()  # the recipe of other files that the store already has
    DATA = auto()


class Hypothesis(NamedTuple):
    """A proposed value for a slot.

    Attributes:
        slot: The slot's path in a recipe's JSON, such as "autoreset" or "rows.mask".
        value: The value. For "boundaries" it is a `Role`, and `Role.INFO` means no boundary.
        basis: What the value rests on.
        evidence: A clause that says what the file shows, such as "'t' counts backwards".
        note: The note or warning to give if the value is used.
        key: For "boundaries", the array that the hypothesis is about.
    """

    slot: str
    value: Hashable
    basis: Basis = Basis.DEFAULT
    evidence: str = ""
    note: Note | None = None
    key: str = ""

"""Turns the arrays of a MineRL episode into fields that are the same in every data version.

MineRL's data versions 1, 3 and 4 spell their keys differently. For example, the compass is
`observation_compassAngle`, `observation$compassAngle` or `observation$compass$angle`, and all three
become `observation/compass/angle`. An enum is a value from a fixed list of words, such as the item
to craft. Version 1 stores enums as integers and later versions store the words, and both become
categorical fields. The MineRL format uses this module for that, and to decide whether an episode
succeeded.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.sources.errors import MalformedError
from replaytool.wording import short_repr

Fields: TypeAlias = dict[str, Array | Coded]

_TOOLS = ("wooden_axe", "wooden_pickaxe", "stone_axe", "stone_pickaxe", "iron_axe", "iron_pickaxe")
MAINHAND = "observation/equipped_items/mainhand"
# The words of each enum, in the order of version 1's integer codes, which the store keeps.
OBTAIN_ENUMS = {
    "action/place": ("none", "dirt", "stone", "cobblestone", "crafting_table", "furnace", "torch"),
    "action/equip": ("none", "air", *_TOOLS),
    "action/craft": ("none", "torch", "stick", "planks", "crafting_table"),
    "action/nearbyCraft": ("none", *_TOOLS, "furnace"),
    "action/nearbySmelt": ("none", "iron_ingot", "coal"),
    f"{MAINHAND}/type": ("none", "air", *_TOOLS, "other"),
}
# Version 1 has one array for the whole inventory. These are its columns, by its width.
_INVENTORIES = {
    1: ["dirt"],
    18: sorted(
        [
            *("coal", "cobblestone", "crafting_table", "dirt", "furnace", "iron_ingot"),
            *("iron_ore", "log", "planks", "stick", "stone", "torch", *_TOOLS),
        ]
    ),
}
_RENAMED = {
    "observation/compassAngle": "observation/compass/angle",
    **{f"observation/{leaf}": f"{MAINHAND}/{leaf}" for leaf in ("damage", "maxDamage", "type")},
}
_INVENTORY = "observation/inventory"
_COMPASS = "observation/compass/angle"
_PICKAXE_MILESTONES = (1, 2, 4, 4, 8, 16, 32, 32, 64, 128, 256)
# The rewards that a successful episode earns, by a part of its environment's name.
_MILESTONES = {
    "Treechop": (64,),
    "Navigate": (100,),
    "ObtainIronPickaxe": _PICKAXE_MILESTONES,
    "ObtainDiamond": (*_PICKAXE_MILESTONES, 1024),
}


def _field_name(key: str) -> str:
    """Return the field name for a key of any data version."""
    path = key.replace("$", "/") if "$" in key else key.replace("_", "/", 1)
    if path.startswith("observation/equipped_items."):
        path = path.replace(".", "/")
    if path.startswith("monitor/"):
        path = f"info/{path}"
    return _RENAMED.get(path, path)


def field_names(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return the field names for arrays with these keys and shapes.

    Version 1's inventory array gives one field for each item.
    """
    names = []
    for key, shape in shapes.items():
        name = _field_name(key)
        if name != _INVENTORY:
            names.append(name)
        elif len(shape) == 2 and shape[1] in _INVENTORIES:
            names += [f"{_INVENTORY}/{item}" for item in _INVENTORIES[shape[1]]]
        else:
            raise MalformedError(
                f"{key!r} has the shape {shape}, but a MineRL inventory has 1 or 18 columns"
            )
    return names


def fields(arrays: Mapping[str, Array]) -> Fields:
    """Return an episode's arrays by field name, with each enum as codes and their words."""
    named: dict[str, Array] = {}
    for key, values in arrays.items():
        names = field_names({key: values.shape})
        if repeated := named.keys() & names:
            raise MalformedError(
                f"{short_repr(key)} and another array would both become the field "
                f"{short_repr(repeated.pop())}",
                "Remove one of the two arrays",
            )
        if _field_name(key) == _INVENTORY:
            named |= zip(names, values.T, strict=True)
        elif names == [_COMPASS] and values.ndim == 2:  # version 1 stores it as a column
            named[_COMPASS] = values[:, 0]
        else:
            named[names[0]] = values
    enums = _enums(named)
    return {
        name: _coded(name, values, enums[name]) if name in enums else values
        for name, values in named.items()
    }


def _enums(named: Mapping[str, Array]) -> Mapping[str, tuple[str, ...]]:
    """Return all the words of each enum, in the environment that has these fields.

    Words that an episode never uses are included, so that all stores of one environment agree on
    the codes.
    """
    if "action/use" in named:  # a BASALT environment, where the words are the inventory's items
        prefix = f"{_INVENTORY}/"
        items = sorted(name.removeprefix(prefix) for name in named if name.startswith(prefix))
        # BuildVillageHouse, which alone has acacia doors, is the only one without "air".
        air = () if "acacia_door" in items else ("air",)
        return dict.fromkeys(("action/equip", f"{MAINHAND}/type"), ("none", *air, *items, "other"))
    if _COMPASS in named:  # a Navigate environment
        return {"action/place": ("none", "dirt")}
    return OBTAIN_ENUMS


def _coded(name: str, values: Array, words: tuple[str, ...]) -> Coded:
    """Return an enum's values as codes. Any that are missing from `words` are added at its end."""
    if values.dtype.kind in "iu":
        if values.size and not 0 <= values.min() <= values.max() < len(words):
            raise MalformedError(
                f"{name!r} must hold integers from 0 to {len(words) - 1}, but its values run from "
                f"{values.min()} to {values.max()}"
            )
        return Coded(values, words)
    used_words, inverse = np.unique(values.astype(str), return_inverse=True)
    words = tuple(dict.fromkeys([*words, *used_words.tolist()]))
    used_codes = np.array([words.index(word) for word in used_words.tolist()], np.int64)
    return Coded(used_codes[inverse], words)


def success(metadata: Mapping[str, Any], environment: str, version: int, reward: Array) -> bool:
    """Return whether the player reached the environment's goal.

    The metadata has a flag for this, which version 3 writes as a string. Version 1's flag is
    unreliable, so there the rewards decide.
    """
    if version == 1:
        for task, milestones in _MILESTONES.items():
            if task not in environment:
                continue
            if "Dense" in environment:
                # Dense rewards add up without progress, so look for the last milestone itself.
                return bool(reward.max() >= milestones[-1])
            return bool(reward.sum() >= sum(milestones))
    return str(metadata.get("success")).lower() == "true"

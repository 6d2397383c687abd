"""MineRL's keys and enums, which each data version spells differently, in one spelling."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.sources.errors import MalformedError

Fields: TypeAlias = dict[str, Array | Coded]

_TOOLS = tuple(f"{m}_{t}" for m in ("wooden", "stone", "iron") for t in ("axe", "pickaxe"))
MAINHAND = "observation/equipped_items/mainhand"
# In the order of version 1's integer codes, which the store keeps.
OBTAIN_ENUMS = {
    "action/place": ("none", "dirt", "stone", "cobblestone", "crafting_table", "furnace", "torch"),
    "action/equip": ("none", "air", *_TOOLS),
    "action/craft": ("none", "torch", "stick", "planks", "crafting_table"),
    "action/nearbyCraft": ("none", *_TOOLS, "furnace"),
    "action/nearbySmelt": ("none", "iron_ingot", "coal"),
    f"{MAINHAND}/type": ("none", "air", *_TOOLS, "other"),
}
# The columns of version 1's inventory array, by its width.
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
_PICKAXE_MILESTONES = (1, 2, 4, 4, 8, 16, 32, 32, 64, 128, 256)


def _name(key: str) -> str:
    path = key.replace("$", "/") if "$" in key else key.replace("_", "/", 1)
    if path.startswith("observation/equipped_items."):
        path = path.replace(".", "/")
    if path.startswith("monitor/"):
        path = f"info/{path}"
    return _RENAMED.get(path, path)


def field_names(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    names = []
    for key, shape in shapes.items():
        if _name(key) != _INVENTORY:
            names.append(_name(key))
        elif len(shape) == 2 and shape[1] in _INVENTORIES:
            names += [f"{_INVENTORY}/{item}" for item in _INVENTORIES[shape[1]]]
        else:
            raise MalformedError(f"no MineRL environment has an inventory of shape {shape}")
    return names


def fields(arrays: Mapping[str, Array]) -> Fields:
    named: dict[str, Array] = {}
    for key, values in arrays.items():
        names = field_names({key: values.shape})
        if repeated := named.keys() & names:
            raise MalformedError(
                f"{key!r} is another spelling of {repeated.pop()!r}, which it has too"
            )
        if _name(key) == _INVENTORY:
            named |= zip(names, values.T, strict=True)
        else:
            is_column = names == ["observation/compass/angle"] and values.ndim == 2
            named[names[0]] = values[:, 0] if is_column else values
    enums = _enums(named)
    return {
        name: _coded(name, values, enums[name]) if name in enums else values
        for name, values in named.items()
    }


def _enums(named: Mapping[str, Array]) -> Mapping[str, tuple[str, ...]]:
    """The whole vocabulary of each enum, so that stores of one environment agree on the codes."""
    if "action/use" in named:  # BASALT, where the words are the inventory's items
        prefix = f"{_INVENTORY}/"
        items = sorted(name.removeprefix(prefix) for name in named if name.startswith(prefix))
        air = () if "acacia_door" in items else ("air",)
        return dict.fromkeys(("action/equip", f"{MAINHAND}/type"), ("none", *air, *items, "other"))
    if "observation/compass/angle" in named:
        return {"action/place": ("none", "dirt")}
    return OBTAIN_ENUMS


def _coded(name: str, values: Array, words: tuple[str, ...]) -> Coded:
    if values.dtype.kind in "iu":
        if values.size and not 0 <= values.min() <= values.max() < len(words):
            raise MalformedError(f"{name!r} has a code outside 0 to {len(words) - 1}")
        return Coded(values, words)
    found, places = np.unique(values.astype(str), return_inverse=True)
    words = tuple(dict.fromkeys([*words, *found.tolist()]))
    return Coded(np.array([words.index(word) for word in found.tolist()], np.int64)[places], words)


def success(metadata: Mapping[str, Any], environment: str, version: int, reward: Array) -> bool:
    """Version 3 writes the flag as a string. Version 1's is unreliable, so the rewards decide."""
    if version == 1:
        milestones = {
            "Treechop": (64,),
            "Navigate": (100,),
            "ObtainIronPickaxe": _PICKAXE_MILESTONES,
            "ObtainDiamond": (*_PICKAXE_MILESTONES, 1024),
        }
        for task, goals in milestones.items():
            if task in environment:
                # Dense rewards pile up without progress, so there the last milestone must show.
                reached = reward.max() >= goals[-1] if "Dense" in environment else None
                return bool(reward.sum() >= sum(goals) if reached is None else reached)
    return str(metadata.get("success")).lower() == "true"

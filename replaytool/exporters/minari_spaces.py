"""Describing a store's observations or actions as a Gymnasium space, in Minari's JSON form.

A store that was recorded from Gymnasium, or converted from Minari, has its spaces in its metadata.
Each part of them that still fits its field is kept. The rest is worked out from the fields.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaytool.errors import ReplayError
from replaytool.fields import Field, is_under, nest
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.versions import to_array
from replaytool.wording import short_repr

_MIN_IMAGE_SIDE = 32  # Minari takes a smaller Box for a plain array


@dataclass
class DescribedSpace:
    """The space of the observations or of the actions.

    Attributes:
        space: Its JSON form.
        paths: The path of each of its fields within an episode's HDF5 group.
        images: The fields that Minari takes for images.
        notes: What was assumed because no space was recorded.
    """

    space: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


def describe_space(store: Store, group: str) -> DescribedSpace:
    """Return the space of the fields under `group`, which is "observation" or "action"."""
    described = DescribedSpace()

    def describe(node: Any, recorded: Any, path: str) -> dict[str, Any]:
        recorded = recorded if isinstance(recorded, dict) else {}
        if isinstance(node, Field):
            space = _recorded_leaf(node, recorded) or _assumed_leaf(store, node, described.notes)
            described.paths[node.name] = path
            if _is_image(space):
                described.images.append(node.name)
            return space
        members = recorded.get("subspaces")
        if isinstance(members, list) and node.keys() == set(map(str, range(len(members)))):
            parts = [describe(node[str(n)], m, f"{path}/_index_{n}") for n, m in enumerate(members)]
            return {"type": "Tuple", "subspaces": parts}
        members = members if isinstance(members, dict) else {}
        subspaces = {key: describe(node[key], members.get(key), f"{path}/{key}") for key in node}
        return {"type": "Dict", "subspaces": subspaces}

    fields = [each for each in store.fields.values() if is_under(each.name, group)]
    tree = nest((each.name.split("/")[1:], each) for each in fields)
    described.space = describe(tree, store.metadata.get(f"{group}_space"), f"{group}s")
    return described


def _recorded_leaf(leaf: Field, recorded: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a field's recorded space, or None if it has none, or an edit has changed the field."""
    kind = recorded.get("type")
    if leaf.categories is not None:
        return None
    try:
        if kind == "Box" and tuple(recorded["shape"]) == leaf.shape:
            is_same_kind = np.dtype(recorded["dtype"]).kind == leaf.dtype.kind
            return _box(leaf, recorded["low"], recorded["high"]) if is_same_kind else None
        if leaf.dtype.kind not in "iub":
            return None
        if kind == "Discrete" and not leaf.shape:
            return _discrete(int(recorded.get("start", 0)), int(recorded["n"]))
        if kind == "MultiBinary" and tuple(np.ravel(recorded["n"])) == leaf.shape:
            return {"type": kind, "n": recorded["n"]}
        if kind == "MultiDiscrete" and to_array(recorded["nvec"]).shape == leaf.shape:
            start = np.broadcast_to(to_array(recorded.get("start", 0)), leaf.shape).tolist()
            return {"type": kind, "dtype": "int64", "nvec": recorded["nvec"], "start": start}
    except (KeyError, TypeError, ValueError):
        pass  # users can put anything in a store's metadata
    return None


def _assumed_leaf(store: Store, leaf: Field, notes: list[Note]) -> dict[str, Any]:
    """Return the space of a field that has no recorded one. It holds all the field's values."""
    if leaf.dtype.kind == "c" or (leaf.categories is not None and leaf.shape):
        raise ReplayError(
            f"{store.path}: {short_repr(leaf.name)} holds complex numbers or arrays of text, which "
            "no Gymnasium space can describe",
            remedy="Convert the store with --fields to leave it out, and export the result",
        )
    if leaf.categories is not None:
        lengths = list(map(len, leaf.categories))
        charset = "".join(sorted(set().union(*leaf.categories)))
        limits = {"min_length": min(lengths), "max_length": max(lengths)}
        return {"type": "Text", "charset": charset, **limits}
    if leaf.dtype.kind == "f":
        return _box(leaf, -math.inf, math.inf)
    if leaf.dtype.kind == "b":
        return _box(leaf, False, True)
    stored = index_of(store).snapshot.manifest.fields[leaf.name]
    if is_under(leaf.name, "action") and not leaf.shape and stored.min is not None and stored.max:
        start = min(0, int(stored.min))
        size = int(stored.max) - start + 1
        text = (
            f"The store does not record the space of {short_repr(leaf.name)}, so it was written as "
            f"Discrete({size}), which is just large enough for its values"
        )
        notes.append(Note(text, warning=True, code="minari-export-guessed-space"))
        return _discrete(start, size)
    return _box(leaf, np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)


def _box(leaf: Field, low: Any, high: Any) -> dict[str, Any]:
    """Return a Box with a bound for every element, which is how Minari reads them."""
    bounds = {
        key: np.broadcast_to(np.array(bound, leaf.dtype), leaf.shape).tolist()
        for key, bound in (("low", low), ("high", high))
    }
    return {"type": "Box", "dtype": leaf.dtype.name, "shape": list(leaf.shape), **bounds}


def _discrete(start: int, size: int) -> dict[str, Any]:
    return {"type": "Discrete", "dtype": "int64", "start": start, "n": size}


def _is_image(space: Mapping[str, Any]) -> bool:
    """Return whether Minari would decode a space's values, in a dataset that uses JPEG."""
    if space["type"] != "Box" or space["dtype"] != "uint8":
        return False
    shape = space["shape"]
    is_picture = len(shape) >= 2 and shape[2:] in ([], [3]) and min(shape[:2]) >= _MIN_IMAGE_SIDE
    return bool(is_picture and not np.any(space["low"]) and np.min(space["high"]) == 255)

"""Checking the arguments of `convert` that edit episodes, and filling them in for an append."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle

from replaytool.arguments import flag, integer
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.layout.edits import ALL_IMAGES, Window
from replaytool.sources.base import Note, Options
from replaytool.wording import short_repr

_Size: TypeAlias = str | Sequence[int]
_Crop: TypeAlias = str | Sequence[slice] | Sequence[Sequence[int]]
SizeArgument: TypeAlias = _Size | Sequence[str] | Mapping[Any, _Size] | None
CropArgument: TypeAlias = _Crop | Sequence[str] | Mapping[Any, _Crop] | None
RelabelArgument: TypeAlias = Mapping[str, Mapping[str, str]] | None

_WINDOW = re.compile(r"(-?\d+)?:(-?\d+)?,(-?\d+)?:(-?\d+)?")


def edits_of(
    every: int | None,
    trim_idle: bool | None,
    crop: CropArgument,
    resize: SizeArgument,
    relabel: RelabelArgument,
    steps: Callable[[Any], slice | None] | None,
) -> tuple[tuple[int, int] | None, dict[str, Any]]:
    """Return the size for all images, and the members of `Edits` that the user gave.

    An argument that is None is left out, so that an append can tell it from one that is turned off.
    """
    given: dict[str, Any] = {}
    if every is not None:
        given["every"] = integer("every", every, 1)
    if trim_idle is not None:
        given["trim_idle"] = flag("trim_idle", trim_idle, "Pass True to trim, or leave it out")
    if crop is not None:
        given["crop"] = tuple(sorted(parse_crops(crop).items()))
    sizes = {} if resize is None else parse_sizes(resize)
    size = sizes.pop(ALL_IMAGES, None)
    if resize is not None:
        given["resize"] = tuple(sorted(sizes.items()))
    if relabel is not None:
        given["relabel"] = _relabel_pairs(relabel)
    if steps is not None:
        if not callable(steps):
            raise ArgumentTypeError(
                f"steps must be a function of an episode, not {short_repr(steps)}",
                remedy="Pass one that returns a slice, such as lambda episode: slice(0, 100)",
            )
        given |= {"steps": True, "function": _Sendable(steps)}
    return size, given


def parse_sizes(given: SizeArgument) -> dict[str, tuple[int, int]]:
    """Return the height and width that `resize` gives to each field, or to `ALL_IMAGES`."""
    return {name: _size(size) for name, size in _by_field("resize", given).items()}


def parse_crops(given: CropArgument) -> dict[str, Window]:
    """Return the window that `crop` keeps of each field, or of `ALL_IMAGES`."""
    return {name: _window(window) for name, window in _by_field("crop", given).items()}


def _by_field(argument: str, given: Any) -> dict[str, Any]:
    """Return one value, a dict, or texts of the form "[FIELD=]VALUE", as a value for each field."""
    if isinstance(given, Mapping):
        if not all(isinstance(name, str | None) for name in given):
            raise ArgumentTypeError(
                f"The keys of {argument} must be names of fields, not {short_repr(list(given))}."
            )
        return {str(name or ALL_IMAGES): value for name, value in given.items()}
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return {name: value for name, _, value in (text.rpartition("=") for text in texts)}
    return {ALL_IMAGES: given}


def _size(size: Any) -> tuple[int, int]:
    """Return a height and a width, given as a pair or as text such as "64x96"."""
    match = re.fullmatch(r"\s*(\d+)\s*[xX]\s*(\d+)\s*", size) if isinstance(size, str) else None
    if match:
        size = int(match[1]), int(match[2])
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ArgumentError(
            f"{short_repr(size)} is not a size to resize to. Give a height and a width, "
            "such as 128x128."
        )
    return integer("height", size[0], 1, 16384), integer("width", size[1], 1, 16384)


def _window(window: Any) -> Window:
    """Return the bounds of a crop, given as text, as two slices, or as two pairs."""
    bounds: list[Any] = []
    if isinstance(window, str) and (match := _WINDOW.fullmatch(window.replace(" ", ""))):
        bounds = [None if text is None else int(text) for text in match.groups()]
    elif isinstance(window, tuple | list) and len(window) == 2:
        for side in window:
            if isinstance(side, slice) and side.step is None:
                bounds += side.start, side.stop
            elif isinstance(side, tuple | list) and len(side) == 2:
                bounds += side
    if len(bounds) != 4:
        raise ArgumentError(
            f"{short_repr(window)} is not a part of an image to crop to",
            remedy="Give the rows and then the columns to keep, such as 0:480,80:560",
        )
    top, bottom, left, right = (
        None if bound is None else integer("A bound of crop", bound, None) for bound in bounds
    )
    return top, bottom, left, right


def _relabel_pairs(given: Any) -> tuple[Any, ...]:
    def is_texts(texts: Any) -> bool:
        return isinstance(texts, Mapping) and all(
            isinstance(text, str) for pair in texts.items() for text in pair
        )

    if not isinstance(given, Mapping) or not all(map(is_texts, given.values())):
        raise ArgumentTypeError(
            'relabel must be a dict such as {"info/task": {"old text": "new text"}}, not '
            f"{short_repr(given)}."
        )
    return tuple(
        (str(name), tuple(sorted((str(old), str(new)) for old, new in given[name].items())))
        for name in sorted(given, key=str)
    )


class _Sendable:
    """The user's function, in a form that any executor can send to its workers, lambdas too."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def __call__(self, episode: Any) -> object:
        return self._function(episode)

    def __getstate__(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps(self._function))
        except Exception as error:
            raise ArgumentError(
                f"The steps function cannot be sent to worker processes ({error})",
                remedy="Make it use only objects that can be pickled, or convert with jobs=1",
            ) from error

    def __setstate__(self, state: bytes) -> None:
        self._function = cloudpickle.loads(state)


def with_recorded_edits(
    options: Options, given: Mapping[str, Any], earlier: Options, is_same_source: bool, store: Path
) -> tuple[Options, list[Note]]:
    """Return an append's options with the `earlier` edits that are not `given`, and any note."""
    if earlier.edits.steps and not options.edits.steps:
        raise ArgumentError(
            f"{store}: the store's episodes were cut by a steps function, and a store never keeps "
            "code, so the new episodes cannot be cut in the same way",
            remedy="Append from Python with steps=function. To add them whole, pass "
            "steps=lambda episode: slice(None)",
        )
    size = options.resize
    # Earlier releases let a new source that is already small enough be appended without --resize.
    if "resize" not in given and (earlier.edits or is_same_source):
        size = earlier.resize
    filled = replace(options, edits=replace(earlier.edits, **given), resize=size)
    reused = {key: value for key, value in filled.edits.to_json().items() if key not in given}
    if size != options.resize:
        reused["resize"] = {"all images": size} | reused.get("resize", {})
    listed = ", ".join(
        key if key == "relabel" else f"{key}={json.dumps(value)}" for key, value in reused.items()
    )
    text = f"The edits of an earlier conversion into this store were reused: {listed}"
    return filled, [Note(text, code="reused-edits")] if reused else []

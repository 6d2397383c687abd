"""Cropping and resizing images, for `--crop` and `--resize`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from replaytool.conversion.edits.stream import Block, Stream, is_text
from replaytool.conversion.rename import no_such_field
from replaytool.errors import ArgumentError
from replaytool.fields import Array, Coded, is_under
from replaytool.images import image_axes, plane_axes, resize
from replaytool.layout.edits import ALL_IMAGES, Window
from replaytool.schema import Values
from replaytool.sources.base import End, Note, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.wording import short_repr

T = TypeVar("T")


class _Change(NamedTuple):
    """What happens to one field. Its `axes` are those of a step's height and width."""

    axes: tuple[int, int]
    old_size: tuple[int, int]
    rows: range
    columns: range
    size: tuple[int, int]

    @property
    def cropped_size(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def apply(self, frames: Array) -> Array:
        index = [slice(None)] * frames.ndim
        for axis, kept in zip(self.axes, (self.rows, self.columns), strict=True):
            index[axis + 1] = slice(kept.start, kept.stop)
        return resize(frames[tuple(index)], self.axes, self.size)


def framed(stream: Stream, task: Task, options: Options) -> Stream:
    """Return the events with their images cropped, and then resized."""
    if not (options.resize or options.edits.resize or options.edits.crop):
        return stream
    return _Framer(str(task.files[0]), options).events(stream)


class _Framer:
    """Crops and resizes the images of one task."""

    def __init__(self, where: str, options: Options) -> None:
        self._where = where
        self._windows = dict(options.edits.crop)
        self._sizes = dict(options.edits.resize)
        if options.resize:
            self._sizes[ALL_IMAGES] = options.resize
        # A size for all images, with no other edit, must give the store that it always has: one
        # with no notes about it, and with every frame decoded, even if it has that size already.
        self._is_plain_resize = not options.edits

    def events(self, stream: Stream) -> Stream:
        noted: set[Note] = set()
        for event in stream:
            if isinstance(event, Steps):
                self._check_names(event.fields)
                changes = self._changes(event.fields)
                if not self._is_plain_resize:
                    notes = set(self._notes(event.fields, changes)) - noted
                    noted |= notes
                    yield from sorted(notes)
                for piece in _pieces(event.fields, changes):
                    yield Steps(event.episode, _changed(piece, changes))
            elif isinstance(event, End) and event.final:
                yield event._replace(final=_changed(event.final, self._changes(event.final)))
            else:
                yield event

    def _check_names(self, block: Block) -> None:
        """Raise if a crop or a size is meant for no image of this block."""
        for verb, rules in (("crop", self._windows), ("resize", self._sizes)):
            for target in rules:
                if any(_axes_under(target, name, values) for name, values in block.items()):
                    continue
                if target == ALL_IMAGES:
                    raise ArgumentError(
                        f"{self._where}: there is no image field to {verb} among the fields being "
                        f"converted. Remove --{verb}."
                    )
                if not any(is_under(name, target) for name in block):
                    raise no_such_field(self._where, f"--{verb}", target, list(block))
                raise ArgumentError(
                    f"{self._where}: {short_repr(target)} holds no images to {verb}",
                    remedy=f"Give --{verb} the name of a field that has a height and a width",
                )

    def _changes(self, block: Block) -> dict[str, _Change]:
        changes = {}
        for name, values in block.items():
            window, crop_axes = _rule_for(self._windows, name, values)
            size, resize_axes = _rule_for(self._sizes, name, values)
            axes = crop_axes or resize_axes
            if axes is None or isinstance(values, Coded):
                continue
            old_size = values.shape[axes[0] + 1], values.shape[axes[1] + 1]
            rows, columns = self._kept_pixels(name, window or (None,) * 4, old_size)
            change = _Change(axes, old_size, rows, columns, size or (len(rows), len(columns)))
            if self._is_plain_resize or not old_size == change.cropped_size == change.size:
                changes[name] = change
        return changes

    def _kept_pixels(self, name: str, window: Window, size: tuple[int, int]) -> tuple[range, range]:
        """Return the rows and columns in a window, which must be inside the image."""
        sides = []
        for bounds, length in zip((window[:2], window[2:]), size, strict=True):
            sides.append(range(length)[slice(*bounds)])
            if not sides[-1] or any(abs(bound or 0) > length for bound in bounds):
                texts = ["" if bound is None else bound for bound in window]
                raise ArgumentError(
                    f"{self._where}: --crop {'{}:{},{}:{}'.format(*texts)} is not a part of "
                    f"{short_repr(name)}, which has {size[0]} rows and {size[1]} columns",
                    remedy="Give the rows first, and then the columns. To crop only one field, "
                    "write FIELD=ROWS,COLUMNS",
                )
        return sides[0], sides[1]

    def _notes(self, block: Block, changes: Mapping[str, _Change]) -> Iterator[Note]:
        cropped_sizes = set()
        for name, change in changes.items():
            rows, columns = change.rows, change.columns
            if change.cropped_size != change.old_size:
                cropped_sizes.add(change.old_size)
                yield Note(
                    f"{short_repr(name)} was cropped to rows {rows.start}:{rows.stop} and columns "
                    f"{columns.start}:{columns.stop}",
                    code="cropped-field",
                )
            if change.size != change.cropped_size:
                text = f"{short_repr(name)} was resized to {change.size[0]}x{change.size[1]}"
                yield Note(text, code="resized-field", detail=True)
        for name, values in block.items():
            axes = _axes_under(name, name, values)
            if not axes or isinstance(values, Coded) or _rule_for(self._windows, name, values)[0]:
                continue
            is_in_a_group = any(not group or is_under(name, group) for group in self._windows)
            if is_in_a_group and tuple(values.shape[axis + 1] for axis in axes) in cropped_sizes:
                yield Note(
                    f"{short_repr(name)} has the size of a cropped image, but was not cropped, "
                    f"because it may not be one. If it is depth or a mask, add --crop {name}=...",
                    warning=True,
                    code="uncropped-field",
                )


def _axes_under(target: str, name: str, values: Values) -> tuple[int, int] | None:
    """Return a field's height and width axes, or None if a rule for `target` does not apply to it.

    A field that is named exactly need not look like an image, so that depth and masks can be named.
    """
    if is_text(values) or isinstance(values, Coded):
        return None
    if name == target:
        return None if 0 in values.shape else plane_axes(values.shape[1:])
    is_selected = target == ALL_IMAGES or is_under(name, target)
    return image_axes(values.shape[1:], values.dtype) if is_selected else None


def _rule_for(
    rules: Mapping[str, T], name: str, values: Values
) -> tuple[T | None, tuple[int, int] | None]:
    """Return the value of the most specific rule that applies to a field, and the field's axes."""
    for target in sorted(rules, key=len, reverse=True):
        if axes := _axes_under(target, name, values):
            return rules[target], axes
    return None, None


def _pieces(block: Block, changes: Mapping[str, _Change]) -> Iterator[Block]:
    """Yield a block in pieces, because enlarging its images could take a lot of memory."""
    block = {**block, **{name: np.asarray(block[name]) for name in changes}}
    step_bytes = sum(
        np.asarray(block[name])[:1].nbytes // math.prod(change.old_size) * math.prod(change.size)
        for name, change in changes.items()
    )
    step = rows_per_block(step_bytes)
    for start in range(0, max(1, *map(len, block.values())), step):
        yield {name: values[start : start + step] for name, values in block.items()}


def _changed(block: Block, changes: Mapping[str, _Change]) -> Block:
    images = {name: change.apply(np.asarray(block[name])) for name, change in changes.items()}
    return {**block, **images}

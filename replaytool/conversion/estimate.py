"""How large a store will be, and whether the disk has room for it."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import ArgumentError, DiskError
from replaytool.fields import Array
from replaytool.jpeg import Jpegs
from replaytool.layout.shards import as_bytes
from replaytool.lazy import cached
from replaytool.schema import TEXT, Kind, Schema, Values, kind_of, schema_of
from replaytool.sources.base import Options, Steps, Task
from replaytool.store.codec_selection import Codecs, Encoding
from replaytool.store.frames import encode_frames
from replaytool.store.new_manifest import step_array
from replaytool.wording import size_text

_SAMPLED_TASKS = 4
_SAMPLE_BYTES = 4 << 20
_FAR_LARGER = 5
_WORTH_ADVICE_BYTES = 20_000_000


class Size(NamedTuple):
    """The bytes of some steps in a store, and in the spools on their way there."""

    stored: int
    spooled: int


class SizeProbe:
    """The first steps of a few tasks. They are read only when a codec has to be tried."""

    def __init__(
        self, planned: Sequence[PlannedTask], options: Options, merger: SchemaMerger
    ) -> None:
        tasks = [each.task for each in planned if not each.task.problem]
        self._tasks = tasks[:: -(-len(tasks) // _SAMPLED_TASKS)] if tasks else []
        self._options, self._merger = options, merger

    def first_schema(self) -> Schema:
        return next((schema for task in self._tasks for schema, _ in self._read(task)), {})

    def size(self, schema: Schema, steps: int, codecs: Codecs) -> Size:
        stored = spooled = 0.0
        for name, encoding in codecs.encodings(schema).items():
            step_bytes = self._step_bytes(name, schema[name], encoding)
            stored += step_bytes
            spooled += step_bytes if encoding.by_frame else schema[name].nbytes
        return Size(round(steps * stored), round(steps * spooled))

    def by_codec(self, schema: Schema, steps: int) -> dict[str, int]:
        """The store's size under each codec that takes any field."""
        named = {name: Codecs.parse(name) for name in ("raw", "zstd", "jpeg")}
        useful = {name: codecs for name, codecs in named.items() if not codecs.idle(schema)}
        return {name: self.size(schema, steps, codecs).stored for name, codecs in useful.items()}

    def _step_bytes(self, name: str, kind: Kind, encoding: Encoding) -> float:
        if encoding.codec.is_plain or kind.dtype == TEXT:
            return kind.nbytes
        found = (block.get(name) for block in self._blocks)
        blocks = [
            v for v in found if isinstance(v, np.ndarray | Jpegs) and kind_of(name, v) == kind
        ]
        if not blocks:
            return kind.nbytes
        return sum(_chunk_sizes(name, kind, blocks, encoding)) / sum(map(len, blocks))

    @cached
    def _blocks(self) -> list[Mapping[str, Values]]:
        blocks = []
        for task in self._tasks:
            size = 0
            for schema, block in self._read(task):
                blocks.append(block)
                size += sum(kind.nbytes * len(block[name]) for name, kind in schema.items())
                if size >= _SAMPLE_BYTES:
                    break
        return blocks

    def _read(self, task: Task) -> Iterator[tuple[Schema, Mapping[str, Values]]]:
        for event in events(task, self._options, self._merger):
            if isinstance(event, Steps):
                try:
                    schema = schema_of(event.fields)
                except ArgumentError:
                    return
                yield schema, event.fields


def _chunk_sizes(
    name: str, kind: Kind, blocks: Sequence[Array | Jpegs], encoding: Encoding
) -> Iterator[int]:
    if encoding.by_frame:
        for values in blocks:
            yield from map(len, encode_frames(values, encoding, 0).chunks)
        return
    data = as_bytes(np.ascontiguousarray(np.concatenate(blocks)))
    size = step_array(name, kind, encoding.codec).chunk_bytes
    for start in range(0, len(data), size):
        yield len(encoding.codec.encode(data[start : start + size]))


def advice(sample: SizeProbe, schema: Schema, steps: int, planned: Sequence[PlannedTask]) -> str:
    """What to tell someone whose raw store will be far larger than its source, if it will."""
    raw = steps * sum(kind.nbytes for kind in schema.values())
    tasks = [each.task for each in planned]
    files = {file for task in tasks if not task.nbytes for file in task.files}
    source = sum(file.size for file in files) + sum(task.nbytes or 0 for task in tasks)
    if raw < max(_WORTH_ADVICE_BYTES, _FAR_LARGER * source):
        return ""
    others = [
        f"{size_text(size)} with --codec {name}"
        for name, size in reversed(sample.by_codec(schema, steps).items())
        if size < 0.9 * raw
    ]
    text = f"A raw store takes about {size_text(raw)}, {raw / max(1, source):.0f} times its source."
    return f"{text} It would take about {', or '.join(others)}." if others else text


def stated_counts(planned: Sequence[PlannedTask]) -> tuple[int, int | None] | None:
    """The steps and episodes that the tasks say they hold, if each states its steps."""
    tasks = [each.task for each in planned]
    if any(task.steps is None for task in tasks) or not any(task.steps for task in tasks):
        return None
    listed = [task.episodes for task in tasks if task.episodes and not task.problem]
    episodes = sum(map(len, listed)) if len(listed) == len(tasks) else None
    return sum(task.steps or 0 for task in tasks), episodes


def room_needed(size: Size, steps: int, planned: Sequence[PlannedTask], round_bytes: int) -> int:
    """Beside the store lie the spools of one round, and a task is spooled whole."""
    longest = max((each.task.steps or 0 for each in planned), default=0)
    return size.stored + min(size.spooled, round_bytes + size.spooled * longest // max(1, steps))


def room_problem(output: Path, needed: float) -> str | None:
    folder = next(parent for parent in output.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        remedy = "Check the folder and its permissions"
        raise DiskError(f"{output}: cannot be written in {folder}", remedy=remedy)
    free = shutil.disk_usage(folder).free
    if needed <= free:
        return None
    return (
        f"{output}: needs about {size_text(needed)} with its work files, and its disk has "
        f"{size_text(free)} free. Free some space, choose another disk, or shrink it with "
        "--codec, --resize or --fields"
    )

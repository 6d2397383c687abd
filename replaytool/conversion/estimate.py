"""Estimating how large a store will be, and checking that the disk has space for it.

The pipeline uses this to refuse a disk that is too small, to suggest a codec when a raw store will
be very large, and to report sizes in a dry run. Raw sizes follow from shapes and dtypes. Compressed
sizes are measured by encoding the first steps of a few files. Beside the store, a conversion needs
space for its spools, the temporary files that hold episodes after they are read.
"""

import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import ArgumentError, DiskError
from replaytool.fields import Array
from replaytool.frames import EncodedFrames
from replaytool.layout.codecs import LOSSY
from replaytool.layout.shards import as_bytes
from replaytool.lazy import cached
from replaytool.schema import TEXT, Kind, Schema, Values, kind_of, schema_of
from replaytool.sources.base import Note, Options, Steps, Task
from replaytool.store.codec_selection import Codecs, Encoding
from replaytool.store.frames import FrameEncoder
from replaytool.store.new_manifest import step_array
from replaytool.wording import size_text

_SAMPLED_TASKS = 4
_SAMPLE_BYTES = 4 << 20
# A codec is suggested if a raw store is this many times its source's size, and at least this large.
_FAR_LARGER = 5
_WORTH_ADVICE_BYTES = 20_000_000


class Size(NamedTuple):
    """The number of bytes that some steps take in a store, and in spools before that."""

    stored: int
    spooled: int


class SizeProbe:
    """Estimates a store's size from the first steps of a few evenly spaced tasks.

    The sample is read only when a codec has to be tried on it.
    """

    def __init__(
        self, planned: Sequence[PlannedTask], options: Options, merger: SchemaMerger
    ) -> None:
        tasks = [entry.task for entry in planned if not entry.task.problem]
        stride = max(1, math.ceil(len(tasks) / _SAMPLED_TASKS))
        self._tasks = tasks[::stride]
        # These edits change no step's size, and would read a whole episode to give its first step.
        edits = replace(options.edits, trim_idle=False, function=None)
        self._options = replace(options, edits=edits)
        self._merger = merger

    def first_schema(self) -> Schema:
        """Return the schema of the first readable steps, or an empty one if there are none."""
        return next((schema for task in self._tasks for schema, _ in self._read(task)), {})

    def size(self, schema: Schema, steps: int, codecs: Codecs) -> Size:
        """Return the expected size of this many steps under the given codecs."""
        stored = spooled = 0.0
        for name, encoding in codecs.encodings(schema).items():
            step_bytes = self._step_bytes(name, schema[name], encoding)
            stored += step_bytes
            spooled += step_bytes if encoding.by_frame else schema[name].nbytes
        return Size(round(steps * stored), round(steps * spooled))

    def by_codec(self, schema: Schema, steps: int) -> dict[str, int]:
        """Return the expected store size under each codec that applies to at least one field."""
        named = {name: Codecs.parse(name) for name in ("raw", "zstd", *LOSSY)}
        useful = {name: codecs for name, codecs in named.items() if not codecs.idle(schema)}
        return {name: self.size(schema, steps, codecs).stored for name, codecs in useful.items()}

    def _step_bytes(self, name: str, kind: Kind, encoding: Encoding) -> float:
        """Return the average stored size of one step of a field."""
        if encoding.codec.is_plain or kind.dtype == TEXT:
            return kind.nbytes
        sampled = (block.get(name) for block in self._blocks)
        blocks = [
            values
            for values in sampled
            if isinstance(values, np.ndarray | EncodedFrames) and kind_of(name, values) == kind
        ]
        if not blocks:
            return kind.nbytes
        return sum(_chunk_sizes(name, kind, blocks, encoding)) / sum(map(len, blocks))

    @cached
    def _blocks(self) -> list[Mapping[str, Values]]:
        """The sample: about `_SAMPLE_BYTES` of steps from each sampled task."""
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
        """Yield a task's blocks with their schemas, until one cannot be stored."""
        for event in events(task, self._options, self._merger):
            if isinstance(event, Steps):
                try:
                    schema = schema_of(event.fields)
                except ArgumentError:
                    return
                yield schema, event.fields


def _chunk_sizes(
    name: str, kind: Kind, blocks: Sequence[Array | EncodedFrames], encoding: Encoding
) -> Iterator[int]:
    """Encode the blocks as the store would, and yield the size of each chunk."""
    if encoding.by_frame:
        encoder = FrameEncoder(encoding)
        for values in blocks:
            yield from map(len, encoder.add(values).chunks)
        yield from map(len, encoder.flush().chunks)
        return
    data = as_bytes(np.ascontiguousarray(np.concatenate(blocks)))
    size = step_array(name, kind, encoding.codec).chunk_bytes
    for start in range(0, len(data), size):
        yield len(encoding.codec.encode(data[start : start + size]))


def raw_bytes(schema: Schema, steps: int) -> int:
    """Return the uncompressed size of this many steps."""
    return steps * sum(kind.nbytes for kind in schema.values())


def size_advice(
    probe: SizeProbe, schema: Schema, steps: int, planned: Sequence[PlannedTask]
) -> Note | None:
    """Return a warning if an uncompressed store will be far larger than its source."""
    raw = raw_bytes(schema, steps)
    tasks = [entry.task for entry in planned]
    files = {file for task in tasks if not task.nbytes for file in task.files}
    source = sum(file.size for file in files) + sum(task.nbytes or 0 for task in tasks)
    if raw < max(_WORTH_ADVICE_BYTES, _FAR_LARGER * source):
        return None
    alternatives = [
        f"{size_text(size)} with --codec {name}"
        for name, size in reversed(probe.by_codec(schema, steps).items())
        if size < 0.9 * raw
    ]
    if alternatives:
        remedy = f"It would take about {', or '.join(alternatives)}"
    else:
        remedy = "No codec would shrink it much. If it is too large, keep fewer --fields"
    return Note(
        f"The store is uncompressed and takes about {size_text(raw)}, "
        f"{raw / max(1, source):.0f} times the size of its source. {remedy}",
        warning=True,
        code="large-raw-store",
    )


def declared_counts(planned: Sequence[PlannedTask]) -> tuple[int, int | None] | None:
    """Return the numbers of steps and episodes that the tasks declare before they are read.

    The result is None unless every task declares its steps. The number of episodes is None unless
    every task also lists its episodes.
    """
    tasks = [entry.task for entry in planned]
    if any(task.steps is None for task in tasks) or not any(task.steps for task in tasks):
        return None
    listed = [task.episodes for task in tasks if task.episodes and not task.problem]
    episodes = sum(map(len, listed)) if len(listed) == len(tasks) else None
    return sum(task.steps or 0 for task in tasks), episodes


def space_needed(size: Size, steps: int, planned: Sequence[PlannedTask], round_bytes: int) -> int:
    """Return the bytes of disk that a conversion needs at its peak.

    That is the store plus the spools of one round. A round can exceed `round_bytes` by one task,
    because a task is always spooled whole.
    """
    longest = max((entry.task.steps or 0 for entry in planned), default=0)
    return size.stored + min(size.spooled, round_bytes + size.spooled * longest // max(1, steps))


def space_problem(output: Path, needed: float) -> str | None:
    """Return a message if the output's disk has less than `needed` bytes free, and otherwise None.

    Raises `DiskError` if the output cannot be created at all.
    """
    folder = next(parent for parent in output.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DiskError(
            f"{output}: the store cannot be written, because {folder} is not a writable folder",
            remedy="Choose another output path, or check that folder's permissions",
        )
    free = shutil.disk_usage(folder).free
    if needed <= free:
        return None
    return (
        f"{output}: the conversion needs about {size_text(needed)} including temporary files, but "
        f"the disk has {size_text(free)} free. Free some space, choose another disk, or make the "
        "store smaller with --codec, --resize or --fields"
    )

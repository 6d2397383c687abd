"""How large a store will be, and whether the disk has room for it."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from replaytool.conversion.agreement import Agreement
from replaytool.conversion.events import events
from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.report import Estimate
from replaytool.errors import ArgumentError, DiskError
from replaytool.fields import Coded
from replaytool.schema import TEXT, Schema, schema_of
from replaytool.sources.base import Options, Steps, Task
from replaytool.store.blueprint import Compress, compressed_fields, step_array
from replaytool.units import size_text

_SAMPLED_TASKS = 4
_SAMPLE_BYTES = 4 << 20


class Sample:
    """The first steps of a few tasks. Only if `compress` is set is more than a block read."""

    def __init__(
        self,
        planned: Sequence[PlannedTask],
        options: Options,
        agreement: Agreement,
        compress: Compress,
    ) -> None:
        self._compress = compress
        self._sizes: dict[str, list[int]] = defaultdict(lambda: [0, 0])  # encoded, and raw
        tasks = [each.task for each in planned if not each.task.problem]
        schemas: list[Schema] = []
        for task in tasks[:: -(-len(tasks) // _SAMPLED_TASKS)] if tasks else []:
            if schema := self._read(task, options, agreement):
                schemas.append(schema)
                if not compress:
                    break
        votes = Counter(tuple(schema.items()) for schema in schemas)
        self.schema: Schema = dict(votes.most_common(1)[0][0]) if votes else {}

    def estimate(self, schema: Schema, steps: int, episodes: int | None) -> Estimate:
        ratios = {name: packed / raw for name, (packed, raw) in self._sizes.items() if raw}
        raw_bytes = steps * sum(kind.nbytes for kind in schema.values())
        packed = steps * sum(kind.nbytes * ratios.get(name, 1) for name, kind in schema.items())
        return Estimate(
            episodes, steps, schema, raw_bytes, round(packed) if self._compress else None
        )

    def _read(self, task: Task, options: Options, agreement: Agreement) -> Schema:
        schema: Schema = {}
        sample: dict[str, bytearray] = defaultdict(bytearray)
        for event in events(task, options, agreement):
            if isinstance(event, Steps):
                try:
                    schema = schema or schema_of(event.fields)
                except ArgumentError:
                    break
                for name, values in event.fields.items():
                    if (
                        name in schema
                        and schema[name].dtype != TEXT
                        and not isinstance(values, Coded)
                    ):
                        sample[name] += np.ascontiguousarray(values).tobytes()
                if not self._compress or sum(map(len, sample.values())) >= _SAMPLE_BYTES:
                    break
        for name in compressed_fields(schema, self._compress) if schema else ():
            array, data = (
                step_array(name, schema[name], True),
                np.frombuffer(sample[name], np.uint8),
            )
            chunks = (
                data[i : i + array.chunk_bytes] for i in range(0, len(data), array.chunk_bytes)
            )
            self._sizes[name][0] += sum(len(array.codec.encode(chunk)) for chunk in chunks)
            self._sizes[name][1] += len(data)
        return schema


def stated_counts(planned: Sequence[PlannedTask]) -> tuple[int, int | None] | None:
    """The steps and episodes that the tasks say they hold, if each states its steps."""
    tasks = [each.task for each in planned]
    if any(task.steps is None for task in tasks) or not any(task.steps for task in tasks):
        return None
    listed = [task.episodes for task in tasks if task.episodes and not task.problem]
    episodes = sum(map(len, listed)) if len(listed) == len(tasks) else None
    return sum(task.steps or 0 for task in tasks), episodes


def room_needed(size: Estimate, planned: Sequence[PlannedTask], round_bytes: int) -> int:
    """Beside the store lie the spools of one round, and a task is spooled whole."""
    longest = max((each.task.steps or 0 for each in planned), default=0)
    spools = round_bytes + size.raw_bytes * longest // max(1, size.num_steps)
    return (size.compressed_bytes or size.raw_bytes) + min(size.raw_bytes, spools)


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
        "--compress, --resize or --fields"
    )

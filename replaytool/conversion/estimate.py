"""How large a store will be, and whether the disk has room for it."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from replaytool.conversion.events import events, unstorable
from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.report import Estimate, Tally
from replaytool.errors import ArgumentError, BadReplayError, ReplayError
from replaytool.fields import Coded
from replaytool.layout.codecs import Zstd
from replaytool.schema import TEXT, Schema, schema_of
from replaytool.sources.base import Bad, End, Note, Options, Steps, Task
from replaytool.store.blueprint import Compress, compressed_fields, step_array
from replaytool.units import size_text

_SAMPLED_TASKS = 4
_SAMPLE_BYTES = 4 << 20


def estimate(
    work: Sequence[PlannedTask],
    options: Options,
    compress: Compress,
    steps: int,
    episodes: int | None,
) -> Estimate | None:
    """From the first steps of a few tasks. Only if `compress` is set are more than a block read."""
    tasks = [item.task for item in work if not item.task.problem]
    spread = tasks[:: -(-len(tasks) // _SAMPLED_TASKS)] if tasks else []
    schemas: Counter[tuple[object, ...]] = Counter()
    found: dict[tuple[object, ...], Schema] = {}
    sizes: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for task in spread:
        schema, sample = _sample(task, options, _SAMPLE_BYTES if compress else 0)
        if not schema:
            continue
        schemas[key := tuple(schema.items())] += 1
        found[key] = schema
        if not compress:
            break
        for name in compressed_fields(schema, compress):
            size = step_array(name, schema[name], compressed=True).chunk_bytes
            data = np.frombuffer(sample[name], np.uint8)
            sizes[name][0] += sum(
                len(Zstd().encode(data[i : i + size])) for i in range(0, len(data), size)
            )
            sizes[name][1] += len(data)
    if not schemas:
        return None
    schema = found[schemas.most_common(1)[0][0]]
    ratios = {name: packed / raw for name, (packed, raw) in sizes.items() if raw}
    raw_bytes = steps * sum(kind.nbytes for kind in schema.values())
    packed_bytes = steps * sum(kind.nbytes * ratios.get(name, 1) for name, kind in schema.items())
    return Estimate(episodes, steps, schema, raw_bytes, round(packed_bytes) if compress else None)


def _sample(task: Task, options: Options, limit: int) -> tuple[Schema, dict[str, bytearray]]:
    schema: Schema = {}
    sample: dict[str, bytearray] = defaultdict(bytearray)
    for event in events(task, options):
        if isinstance(event, Steps):
            try:
                schema = schema or schema_of(event.fields)
            except ArgumentError:
                break
            for name, values in event.fields.items():
                if name in schema and schema[name].dtype != TEXT and not isinstance(values, Coded):
                    sample[name] += np.ascontiguousarray(values).tobytes()
            if sum(map(len, sample.values())) >= limit:
                break
    return schema, sample


def count(work: Sequence[PlannedTask], options: Options, skip_bad: bool, tally: Tally) -> None:
    """Tally episodes and steps without writing, by reading the tasks that do not state them."""
    for task, source, _ in work:
        if task.episodes and task.steps and all(map(options.wants, task.episodes)):
            tally.per_source[source] += len(task.episodes)
            tally.num_steps += task.steps
            continue
        lengths: Counter[str] = Counter()
        for event in events(task, options):
            if isinstance(event, Steps):
                try:
                    if event.episode not in lengths:
                        schema_of(event.fields)
                    lengths[event.episode] += len(next(iter(event.fields.values())))
                except ArgumentError as error:
                    event = unstorable(task, event.episode, error)
            if isinstance(event, End) and event.episode in lengths:
                tally.per_source[source] += 1
                tally.num_steps += lengths.pop(event.episode)
            elif isinstance(event, Note):
                tally.notes.add(event)
            elif isinstance(event, Bad):
                if not skip_bad:
                    raise BadReplayError(event.reason)
                tally.skipped.append(event.reason)


def room_problem(output: Path, needed: float, reusable: int = 0) -> str | None:
    folder = next(parent for parent in output.parents if parent.exists())
    free = shutil.disk_usage(folder).free + reusable
    if needed <= free:
        return None
    return (
        f"{output}: needs about {size_text(needed)} with its work files, and its disk has "
        f"{size_text(free)} free. Free some space, choose another disk, or shrink it with "
        "--compress, --resize or --fields"
    )


def check_room(output: Path, needed: float, reusable: int = 0) -> None:
    if problem := room_problem(output, needed, reusable):
        raise ReplayError(f"{problem}.")

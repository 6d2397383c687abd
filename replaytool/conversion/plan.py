"""Listing a conversion's work before any of it is done."""

import hashlib
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from replaytool.arguments import as_path
from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayError
from replaytool.sources import detect
from replaytool.sources.base import Note, Options, Task
from replaytool.version import VERSION

Sources: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_GROUP_BYTES = 256 << 10
_GROUP_TASKS = 128


class Source(NamedTuple):
    path: Path
    format: str


class PlannedTask(NamedTuple):
    """A task, the number of its source, and a hash that changes if its result could."""

    task: Task
    source: int
    fingerprint: str

    @property
    def input_bytes(self) -> int:
        return sum(file.size for file in self.task.files)


@dataclass
class Plan:
    sources: list[Source]
    work: list[PlannedTask]
    notes: list[Note]

    @property
    def fps(self) -> float | None:
        rates = {work.task.fps for work in self.work if not work.task.problem}
        return rates.pop() if len(rates) == 1 else None


def source_paths(sources: Sources) -> list[Path]:
    if not isinstance(sources, str | os.PathLike | Iterable):
        raise ArgumentTypeError(f"Expected a path or a list of paths, not {sources!r}.")
    several = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not several:
        raise ArgumentError("There is no source. Give at least one folder, archive or file.")
    return list(dict.fromkeys(Path(os.path.abspath(as_path(path))) for path in several))


def make_plan(paths: Sequence[Path], options: Options, output: Path | None) -> Plan:
    plan = Plan([], [], [])
    for number, path in enumerate(paths):
        detected = detect(path, options, output)
        plan.sources.append(Source(path, detected.format))
        plan.notes += detected.notes
        for task in detected.tasks:
            if task.episodes is None or any(map(options.wants, task.episodes)):
                plan.work.append(PlannedTask(task, number, _fingerprint(task, options)))
    return plan


def _fingerprint(task: Task, options: Options) -> str:
    episodes = task.episodes and list(filter(options.wants, task.episodes))
    if episodes:
        options = replace(options, include=(), exclude=())
    files = [(str(file), file.stamp) for file in task.files]
    return joint_hash([repr((VERSION, task.name, episodes, files, options))])


def joint_hash(texts: Iterable[str]) -> str:
    return hashlib.blake2b(ascii(list(texts)).encode(), digest_size=12).hexdigest()


def check_environments(plan: Plan) -> None:
    """Refuse environments that cannot share a store, and say how to convert each."""
    votes: dict[tuple[int, str], Counter[frozenset[str]]] = defaultdict(Counter)
    for task, source, _ in plan.work:
        if task.environment is not None:
            votes[source, task.environment][task.field_names] += 1
    if len({counts.most_common(1)[0][0] for counts in votes.values()}) < 2:
        return
    commands = [
        "replaytool convert "
        + shlex.join([str(plan.sources[source].path), f"{name}.zarr", "--include", f"{name}/*"])
        for source, name in votes
    ]
    raise ReplayError(
        f"{plan.sources[0].path}: its environments have different fields, so they cannot share "
        "a store. Convert each by itself:\n  " + "\n  ".join(commands)
    )


def grouped(work: Sequence[PlannedTask]) -> Iterator[list[PlannedTask]]:
    """Runs of tasks that are worth sending to a worker. They do not depend on the workers."""
    group: list[PlannedTask] = []
    size = 0
    for item in work:
        group.append(item)
        size += item.input_bytes
        if size >= _GROUP_BYTES or len(group) >= _GROUP_TASKS:
            yield group
            group, size = [], 0
    if group:
        yield group

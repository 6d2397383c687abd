"""`verify`: is a store what was written, and is that what the replays hold?"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaytool.arguments import as_path, integer
from replaytool.conversion.admission import episodes_from
from replaytool.conversion.plan import Sources, grouped, make_plan, source_paths
from replaytool.conversion.workers import start_workers
from replaytool.errors import DamagedStoreError, explaining_paths
from replaytool.layout.manifest import METADATA, read_manifest
from replaytool.reader.store import Store, open_store
from replaytool.sources.base import Options
from replaytool.sources.files import closing_archives
from replaytool.units import counted
from replaytool.verification.files import Finding, Inspection
from replaytool.verification.replays import CompareJob

_TASKS_PER_JOB = 8


@dataclass
class Verdict:
    """`damage` is what makes the store wrong. `remarks`, such as NaN values, do not."""

    damage: list[Finding] = field(default_factory=list)
    remarks: list[Finding] = field(default_factory=list)
    compared_episodes: int = 0

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


@explaining_paths()
@closing_archives()
def verify(
    store: str | os.PathLike[str],
    against: Sources | None = None,
    *,
    jobs: int = 1,
    on_progress: Callable[[str, float], None] = lambda stage, fraction: None,
) -> Verdict:
    """Check every byte of a store against its checksums, and its values against replays.

    The replays are read with the options that the store records for them.
    """
    root, jobs = as_path(store).resolve(), integer("jobs", jobs, 1)
    paths = [] if against is None else source_paths(against)
    try:
        inspection = Inspection(root, read_manifest(root))
    except DamagedStoreError as error:
        return Verdict([Finding(str(error), str(root / METADATA))])
    done, total = 0, inspection.total_bytes

    def advance(size: int) -> None:
        nonlocal done
        done += size
        on_progress("Checksums", done / total)

    verdict = Verdict(list(inspection.damage(advance)))
    if verdict.ok:
        verdict.remarks += inspection.remarks()
        if paths:
            _compare(open_store(root, mmap=False), paths, jobs, verdict, on_progress)
    return verdict


def _compare(
    store: Store,
    paths: list[Path],
    jobs: int,
    verdict: Verdict,
    on_progress: Callable[[str, float], None],
) -> None:
    history = list(episodes_from(store.conversions))
    work: list[tuple[CompareJob, str]] = []
    expected: set[int] = set()
    for path in paths:
        # A source that has moved is taken for any of those that no other path stands for.
        own = [entry for entry in history if entry[1]["path"] == str(path)]
        own = own or [entry for entry in history if Path(entry[1]["path"]).stem == path.stem]
        own = own or [entry for entry in history if Path(entry[1]["path"]) not in paths]
        expected.update(*([numbers for _, _, numbers in own] or [range(store.num_episodes)]))
        skipped = "\n".join(reason for account, _, _ in own for reason in account["skipped"])
        for options in dict.fromkeys([_options(account) for account, _, _ in own] or [Options()]):
            work += [(job, skipped) for job in _jobs(store, path, options)]
    matched: set[int] = set()
    with start_workers(jobs, len(work), None, None) as workers:
        results = workers.read([job for job, _ in work], lambda: None)
        for number, ((job, skipped), result) in enumerate(zip(work, results, strict=True), 1):
            matched.update(result.matched)
            verdict.damage += result.differences
            # What the conversion said it had skipped is not damage.
            if absent := [name for name in result.absent if repr(name) not in skipped]:
                lacks = f"lacks {counted(len(absent), 'episode')} of {job.source.path}"
                verdict.damage.append(Finding(f"{store.path}: {lacks}.", episodes=absent))
            findings = verdict.remarks if skipped else verdict.damage
            findings += map(Finding, result.unreadable)
            on_progress("Replays", number / len(work))
    verdict.compared_episodes = len(matched)
    others = set(range(store.num_episodes)) - expected
    for numbers, findings, what in (
        (expected - matched, verdict.damage, "that the replays do not hold"),
        (others - matched, verdict.remarks, "from other sources, which were not compared"),
    ):
        if ids := [store.episodes[number].id for number in sorted(numbers)]:
            findings.append(
                Finding(f"{store.path}: has {counted(len(ids), 'episode')} {what}.", episodes=ids)
            )


def _options(account: dict[str, Any]) -> Options:
    saved: dict[str, Any] = account["options"]
    return Options(**{k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()})  # type: ignore[arg-type]


def _jobs(store: Store, path: Path, options: Options) -> Iterator[CompareJob]:
    plan = make_plan([path], options, store.path)
    groups = list(grouped(plan.work))
    # Each job opens the store, so a large conversion is compared in a few hundred at most.
    size = max(1, min(_TASKS_PER_JOB, len(groups) // 16), len(groups) // 256)
    for start in range(0, len(groups), size):
        tasks = [work.task for group in groups[start : start + size] for work in group]
        yield CompareJob(store, plan.sources[0], tasks, options)

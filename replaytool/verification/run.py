"""`verify`: is a store what was written, and is that what the replays hold?"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from replaytool import interrupts
from replaytool.arguments import as_path, integer
from replaytool.conversion.plan import SourceInput, grouped, make_plan, path_of
from replaytool.conversion.request import Sources, sources_of
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.workers import start_workers
from replaytool.errors import DamagedStoreError, ReplayError, reporting_path_errors
from replaytool.jpeg import psnr
from replaytool.layout.history import Contribution, contributions
from replaytool.layout.manifest import METADATA, read_manifest
from replaytool.reader.index import index_of
from replaytool.reader.store import Store, open_store
from replaytool.sources.base import Format, Options
from replaytool.sources.files import closing_archives
from replaytool.sources.registry import all_formats
from replaytool.store.transaction import postponement
from replaytool.verification.files import FileCheck, Finding
from replaytool.verification.lossy import Loss
from replaytool.verification.replays import CompareJob, Replays
from replaytool.versions import has_zarr_3
from replaytool.wording import counted

_MAX_JOBS = 64  # each reads the store's whole index


@dataclass
class Verdict:
    """`damage` is what makes the store wrong. `remarks`, such as NaN values, do not.

    `psnr` has the decibels, against the replays, of each field that was encoded with a loss.
    `reader` says what read the store for the comparison with replays: "zarr-python", or
    "replaytool" where zarr 3 is not installed. It is None if there was no comparison.
    """

    damage: list[Finding] = field(default_factory=list)
    remarks: list[Finding] = field(default_factory=list)
    compared_episodes: int = 0
    psnr: dict[str, float] = field(default_factory=dict)
    reader: str | None = None

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


@interrupts.catch_interrupts()
@reporting_path_errors()
@closing_archives()
def verify(
    store: str | os.PathLike[str],
    against: Sources | None = None,
    *,
    jobs: int = 1,
    format: str | Format | None = None,
    on_progress: Callable[[str, float], None] = lambda stage, fraction: None,
) -> Verdict:
    """Check every byte of a store against its checksums, and its values against replays.

    The replays are read with the options that the store records for them. `format` is
    needed if they were converted with one of your own that is not installed.
    """
    root, jobs = as_path(store).resolve(), integer("jobs", jobs, 1)
    paths = [] if against is None else sources_of(against)
    try:
        inspection = FileCheck(root, manifest := read_manifest(root))
    except DamagedStoreError as error:
        return Verdict([Finding(str(error), str(root / METADATA))])
    done, total = 0, inspection.total_bytes

    def advance(size: int) -> None:
        nonlocal done
        interrupts.check()
        done += size
        on_progress("Checksums", done / total)

    try:
        verdict = Verdict(list(inspection.damage(advance)))
        if verdict.ok:
            verdict.remarks += inspection.remarks()
            if (record := postponement(root)).exists():
                text = f"{record.parent}: recorded episodes wait here for the store's next writer."
                verdict.remarks.append(Finding(text, str(record.parent)))
            if paths:
                _compare(open_store(root, mmap=False), paths, format, jobs, verdict, on_progress)
    finally:
        with suppress(DamagedStoreError):
            now = read_manifest(root)
            if (now.store_id, len(now.fields)) != (manifest.store_id, len(manifest.fields)):
                what = "overwritten" if now.store_id != manifest.store_id else "given a field"
                raise ReplayError(f"{root}: was {what} while it was checked. Verify it again.")
    return verdict


def _compare(
    store: Store,
    sources: list[SourceInput],
    format: str | Format | None,
    jobs: int,
    verdict: Verdict,
    on_progress: Callable[[str, float], None],
) -> None:
    history = list(contributions(index_of(store).snapshot.tables))
    given = format if isinstance(format, Format) else None
    known = all_formats(given)[0]
    parts: list[Replays] = []
    with_skips: set[Path] = set()
    sampled: set[Path] = set()
    expected: set[int] = set()
    for source, (path, own) in zip(
        sources, _histories(list(map(path_of, sources)), history), strict=True
    ):
        expected.update(*([each.episodes for each in own] or [range(store.num_episodes)]))
        if unknown := [each.format for each in own if each.episodes and each.format not in known]:
            cause = f"{path}: was converted as {unknown[0]!r}, and there is no such format"
            raise ReplayError(cause, remedy="Install it, or pass its Format to verify")
        with_skips.update(path for each in own if each.skipped_any)
        # Of a store that gave only subsets, the other episodes are not missed.
        sampled.update(
            [path] * bool(source is path and own and all(each.is_subset for each in own))
        )
        unrecorded = Options(format=format.name if isinstance(format, Format) else format)
        for options in dict.fromkeys([Options.from_json(e.options) for e in own] or [unrecorded]):
            parts += _parts(store, source, options, given)
    matched, equal, relabelled = set[int](), set[str](), list[Finding]()
    losses: dict[str, Loss] = defaultdict(Loss)
    size = -(-len(parts) // _MAX_JOBS) or 1
    work = [CompareJob(store, parts[start : start + size]) for start in range(0, len(parts), size)]
    with start_workers(jobs, len(work)) as workers:
        results = itertools.chain.from_iterable(workers.read(work, lambda steps: None))
        for number, (part, result) in enumerate(zip(parts, results, strict=True), 1):
            skipped = part.source in with_skips
            matched.update(result.matched)
            equal.update(result.equal)
            relabelled += result.relabelled
            losses |= {name: losses[name].join(loss) for name, loss in result.losses.items()}
            verdict.damage += result.differences
            # What the conversion said it had skipped is not damage.
            absent = result.absent + ([] if skipped else result.misfits)
            if absent and part.source not in sampled:
                lacks = f"lacks {counted(len(absent), 'episode')} of {part.source}"
                verdict.damage.append(Finding(f"{store.path}: {lacks}.", episodes=absent))
            findings = verdict.remarks if skipped else verdict.damage
            findings += map(Finding, result.unreadable)
            on_progress("Replays", number / len(parts))
    # Of an episode that several replays hold, the store has the first one's metadata.
    verdict.damage += [each for each in relabelled if each.episodes[0] not in equal]
    verdict.compared_episodes = len(matched)
    verdict.reader = "zarr-python" if has_zarr_3() else "replaytool"
    verdict.psnr = {
        name: psnr(error / frames) for name, (frames, error) in losses.items() if frames
    }
    others = set(range(store.num_episodes)) - expected
    for numbers, findings, what in (
        (expected - matched, verdict.damage, "that the replays do not hold"),
        (others - matched, verdict.remarks, "from other sources, which were not compared"),
    ):
        if ids := [store.episodes[number].id for number in sorted(numbers)]:
            findings.append(
                Finding(f"{store.path}: has {counted(len(ids), 'episode')} {what}.", episodes=ids)
            )


def _histories(
    paths: list[Path], history: list[Contribution]
) -> Iterator[tuple[Path, list[Contribution]]]:
    """A source that has moved is known by its name, or else stands for all that no other does."""
    by_path, by_stem, given = defaultdict(list), defaultdict(list), set(paths)
    for each in history:
        by_path[each.path].append(each)
        by_stem[each.path.stem].append(each)
    others = [each for each in history if each.path not in given]
    return ((path, by_path[path] or by_stem[path.stem] or others) for path in paths)


def _parts(
    store: Store, source: SourceInput, options: Options, format: Format | None
) -> Iterator[Replays]:
    plan = make_plan([source], options, store.path, format)
    tables = index_of(store).snapshot.tables
    schema = tables.manifest.schema
    original = {name: kind for name, kind in schema.items() if name not in tables.added_fields}
    merger = SchemaMerger(plan.optional, options.fields, (original, schema), is_fixed=True)
    for group in grouped(plan.tasks):
        yield Replays(path_of(source), [planned.task for planned in group], options, merger)

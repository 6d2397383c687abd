"""`verify`, which checks a store for damage, and `Verdict`, which holds its results.

The store's files are checked against their checksums first. If they are intact and the caller gave
replays (the source files of a conversion), those are read again and compared with the store.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaytool import interrupts
from replaytool.arguments import as_location, integer, resolved, with_storage_options
from replaytool.conversion.plan import SourceInput, group_tasks, make_plan, path_of
from replaytool.conversion.request import Sources, sources_of
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.workers import start_workers
from replaytool.errors import DamagedStoreError, ReplayError, reporting_path_errors
from replaytool.images import psnr
from replaytool.layout.folders import open_folder
from replaytool.layout.history import Contribution, contributions
from replaytool.layout.manifest import METADATA
from replaytool.reader.index import index_of
from replaytool.reader.store import Store, open_store
from replaytool.remote.cache import temporary_folder
from replaytool.sources.base import Format, Options
from replaytool.sources.files import closing_archives
from replaytool.sources.infer.sampling import recipes_from_json
from replaytool.sources.registry import all_formats
from replaytool.store.transaction import has_waiting_episodes, work_folder
from replaytool.urls import Location, StorageOptions, Url
from replaytool.verification.files import FileCheck, Finding
from replaytool.verification.lossy import Loss
from replaytool.verification.readings import Reading, readings_of, without_recorded_steps
from replaytool.verification.replays import CompareJob, ReplayGroup, reads_with_zarr
from replaytool.wording import counted, short_repr

_MAX_JOBS = 64  # limited, because each job reads the store's whole index


@dataclass
class _ComparisonPlan:
    """The replays to read, and what the store's history says to expect of them.

    Attributes:
        groups: The tasks to read, with their options.
        expected: The numbers of the store's episodes that came from these sources.
        with_skips: The sources in which the conversion skipped something.
        subsets: The sources that are stores of which only some episodes were converted.
    """

    groups: list[ReplayGroup] = field(default_factory=list)
    expected: set[int] = field(default_factory=set)
    with_skips: set[Location] = field(default_factory=set)
    subsets: set[Location] = field(default_factory=set)


@dataclass
class Verdict:
    """The result of `verify`. It is true if no damage was found.

    Attributes:
        damage: The findings that make the store wrong: damaged files, and differences from the
            replays.
        remarks: The findings that are worth knowing but are not damage, such as NaN values.
        compared_episodes: How many of the store's episodes were compared with replays.
        psnr: For each field that has a lossy codec, its peak signal-to-noise ratio against the
            replays, in decibels.
        reader: The library that read the store for the comparison: "zarr-python", or "replaytool"
            if zarr 3 is not installed or the store is remote. It is None if there was no
            comparison.
    """

    damage: list[Finding] = field(default_factory=list)
    remarks: list[Finding] = field(default_factory=list)
    compared_episodes: int = 0
    psnr: dict[str, float] = field(default_factory=dict)
    reader: str | None = None

    @property
    def ok(self) -> bool:
        """Whether no damage was found."""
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
    storage_options: StorageOptions = None,
) -> Verdict:
    """Check every byte of a store against its checksums, and optionally against its replays.

    Damage is returned, not raised. Nothing is changed, and the store may be appended to meanwhile.

    Args:
        store: The store's path or URL. A remote store is fetched anew, and not from the cache.
        against: The source that the store was converted from, or a list of sources, as given to
            `convert`. They are read again with the options and edits that the store recorded, and
            every value is compared. This is skipped if the store's files are damaged.
        jobs: How many processes compare replays.
        format: Your own `Format`, if the replays were converted with one that is not installed.
            A format's name is used only for a source of which the store has no record.
        on_progress: A function that is called with the stage, "Checksums" or "Replays", and the
            fraction of that stage that is done.
        storage_options: For URLs, the options of fsspec's file system, such as `{"anon": True}`.
            If they have several protocols, put the options under each, as `{"s3": {...}}`.

    Returns:
        A `Verdict`, which is true if the store passed, and lists what was found.

    Raises:
        FileNotFoundError: The store or a source does not exist.
        ReplayError: The store was overwritten or given a new field during the check, it is from a
            newer release, or the format of its replays is not available.
    """
    jobs = integer("jobs", jobs, 1)
    sources = [] if against is None else sources_of(against)
    first, *sources = with_storage_options(
        [resolved(as_location(store)), *sources], storage_options
    )
    root = path_of(first)
    with temporary_folder() if isinstance(root, Url) else nullcontext() as cache_dir:
        return _verify(root, cache_dir, sources, jobs, format, on_progress)


def _verify(
    root: Location,
    cache_dir: Path | None,
    sources: list[SourceInput],
    jobs: int,
    format: str | Format | None,
    on_progress: Callable[[str, float], None],
) -> Verdict:
    try:
        folder = open_folder(root, cache_dir)
        manifest = folder.manifest
        file_check = FileCheck(folder)
    except DamagedStoreError as error:
        return Verdict([Finding(str(error), str(root / METADATA), code="damaged-metadata")])
    done = 0
    total = file_check.total_bytes

    def advance(size: int) -> None:
        nonlocal done
        interrupts.check()
        done += size
        on_progress("Checksums", done / total)

    try:
        verdict = Verdict(list(file_check.damage(advance)))
        if verdict.ok:
            verdict.remarks += file_check.remarks()
            if isinstance(root, Path) and has_waiting_episodes(root):
                work = work_folder(root)
                message = (
                    f"{work}: recorded episodes wait here, because the store was in use when "
                    "they were written. They are added the next time that you append to the "
                    "store, so do not delete this folder."
                )
                verdict.remarks.append(Finding(message, str(work), code="waiting-episodes"))
            if sources:
                store = open_store(root, mmap=False, cache_dir=cache_dir)
                _compare(store, sources, format, jobs, verdict, on_progress)
    finally:
        # If the store was replaced meanwhile, any damage or error above may be false.
        with suppress(DamagedStoreError):
            now = folder.latest_manifest()
            if (now.store_id, len(now.fields)) != (manifest.store_id, len(manifest.fields)):
                what = "overwritten" if now.store_id != manifest.store_id else "given a field"
                raise ReplayError(
                    f"{root}: the store was {what} while it was being checked. Verify it again."
                )
    return verdict


def _compare(
    store: Store,
    sources: list[SourceInput],
    format: str | Format | None,
    jobs: int,
    verdict: Verdict,
    on_progress: Callable[[str, float], None],
) -> None:
    """Compare the sources with the store, and add the results to `verdict`."""
    plan = _plan_comparison(store, sources, format)
    groups = plan.groups
    matched: set[int] = set()
    equal: set[str] = set()
    unjudged: set[str] = set()
    metadata_differences: list[Finding] = []
    losses: dict[str, Loss] = defaultdict(Loss)
    size = -(-len(groups) // _MAX_JOBS) or 1
    work = [
        CompareJob(store, groups[start : start + size]) for start in range(0, len(groups), size)
    ]
    with start_workers(jobs, len(work)) as workers:
        results = itertools.chain.from_iterable(workers.read(work, lambda steps: None))
        for number, (group, result) in enumerate(zip(groups, results, strict=True), 1):
            matched.update(result.matched)
            equal.update(result.equal)
            metadata_differences += result.metadata_differences
            losses |= {name: losses[name].join(loss) for name, loss in result.losses.items()}
            verdict.damage += result.differences
            # What the conversion reported as skipped is not damage.
            has_skips = group.source in plan.with_skips
            absent = result.absent if has_skips else result.absent + result.incompatible
            if absent and group.source not in plan.subsets:
                unjudged |= without_recorded_steps(absent, group.options)
                absent = [episode for episode in absent if episode not in unjudged]
            if absent and group.source not in plan.subsets:
                if absent == result.absent:
                    remedy = "If the source has grown, convert it with --append"
                else:
                    remedy = (
                        "The store's fields cannot hold all of the missing data, "
                        "so convert the source into a new store"
                    )
                message = (
                    f"{store.path}: the store lacks {counted(len(absent), 'episode')} of "
                    f"{group.source}. {remedy}."
                )
                verdict.damage.append(Finding(message, episodes=absent, code="missing-episodes"))
            findings = verdict.remarks if has_skips else verdict.damage
            findings += [Finding(reason, code="unreadable-replay") for reason in result.unreadable]
            on_progress("Replays", number / len(groups))
    if unjudged:
        message = (
            f"{store.path}: the store lacks {counted(len(unjudged), 'episode')} for which it has "
            "no record of what the steps function chose. If a source has grown, append it with "
            "that function."
        )
        ids = sorted(unjudged)
        verdict.remarks.append(Finding(message, episodes=ids, code="unrecorded-steps"))
    # If several replays hold the same episode, the store has the metadata of only the first.
    verdict.damage += [
        finding for finding in metadata_differences if finding.episodes[0] not in equal
    ]
    verdict.compared_episodes = len(matched)
    verdict.reader = "zarr-python" if reads_with_zarr(store) else "replaytool"
    verdict.psnr = {
        name: psnr(error / frames) for name, (frames, error) in losses.items() if frames
    }
    _report_unmatched(store, plan.expected, matched, verdict)


def _report_unmatched(
    store: Store, expected: set[int], matched: set[int], verdict: Verdict
) -> None:
    """Add findings for the store's episodes that were not found in the replays."""
    if ids := [store.episodes[number].id for number in sorted(expected - matched)]:
        message = (
            f"{store.path}: the store has {counted(len(ids), 'episode')} that the replays do not "
            "hold. Check that these are the right replays, and that none has been removed."
        )
        verdict.damage.append(Finding(message, episodes=ids, code="extra-episodes"))
    others = set(range(store.num_episodes)) - expected - matched
    if ids := [store.episodes[number].id for number in sorted(others)]:
        message = (
            f"{store.path}: {counted(len(ids), 'episode')} came from other sources, and had only "
            "the checksums checked. To compare the values too, also verify against those sources."
        )
        verdict.remarks.append(Finding(message, episodes=ids, code="uncompared-episodes"))


def _plan_comparison(
    store: Store, sources: list[SourceInput], format: str | Format | None
) -> _ComparisonPlan:
    """Look up how each source was converted, and list the tasks that read it the same way."""
    history = list(contributions(index_of(store).snapshot.tables))
    custom_format = format if isinstance(format, Format) else None
    format_name = format.name if isinstance(format, Format) else format
    known_formats = all_formats(custom_format)[0]
    plan = _ComparisonPlan()
    histories = _match_history([path_of(source) for source in sources], history)
    for source, (path, entries) in zip(sources, histories, strict=True):
        for entry in entries:
            if entry.episodes and entry.format not in known_formats:
                raise ReplayError(
                    f"{path}: this source was converted with the format "
                    f"{short_repr(entry.format)}, which is not installed",
                    remedy="Install the package that provides it, or pass its Format object as "
                    "replaytool.verify(..., format=...)",
                )
            plan.expected.update(entry.episodes)
            if entry.skipped_any:
                plan.with_skips.add(path)
        if entries:
            readings = readings_of(entries)
            # If only selections of a store were converted, its other episodes are not missing.
            if source is path and all(entry.is_subset for entry in entries):
                plan.subsets.add(path)
        else:
            readings = [Reading(Options(format=format_name), {})]
            plan.expected.update(range(store.num_episodes))
        for options, recipes in readings:
            plan.groups += _replay_groups(store, source, options, recipes, custom_format)
    return plan


def _match_history(
    paths: list[Location], history: list[Contribution]
) -> Iterator[tuple[Location, list[Contribution]]]:
    """Yield each path with the entries of the store's history that describe its conversion.

    A source that has moved is recognised by its name. If it was renamed too, it gets all the
    entries whose paths were not given.
    """
    by_path = defaultdict(list)
    by_stem = defaultdict(list)
    given = set(paths)
    for entry in history:
        by_path[entry.path].append(entry)
        by_stem[entry.path.stem].append(entry)
    others = [entry for entry in history if entry.path not in given]
    return ((path, by_path[path] or by_stem[path.stem] or others) for path in paths)


def _replay_groups(
    store: Store,
    source: SourceInput,
    options: Options,
    recipes: Mapping[str, Any],
    format: Format | None,
) -> Iterator[ReplayGroup]:
    """Yield the tasks of one source in groups, set up to produce the store's dtypes."""
    plan = make_plan([source], options, store.path, format)
    plan.choose_recipes(options, {path_of(source): recipes_from_json(recipes)})
    tables = index_of(store).snapshot.tables
    schema = tables.manifest.schema
    original = {name: kind for name, kind in schema.items() if name not in tables.added_fields}
    merger = SchemaMerger(plan.optional, options.fields, (original, schema), is_fixed=True)
    for group in group_tasks(plan.tasks):
        yield ReplayGroup(path_of(source), [planned.task for planned in group], options, merger)

"""The source format for the offline data that Ray RLlib writes.

RLlib's old API stack, from 0.6 on, writes files of JSON lines, and its new one writes Parquet. A
line or row is a batch of steps, a single transition, or a chunk of an episode. An episode can carry
on from one file into the next, so all the files of one RLlib worker are read as one task, which is
a unit of work for one process. Each agent's part of an RLlib episode becomes one episode.

The data passes through these modules in turn:

- `records` reads the lines and rows of the files.
- `batches` brings them all to one form, with `columns` and `packing` to make the arrays.
- `fragments` cuts each batch into runs of consecutive steps.
- `assembly` joins those runs into episodes, and drops rows that were written twice.

This module recognises the files and groups them by worker. The format registry uses `FORMAT`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from replaytool.errors import BadReplayError
from replaytool.sources.base import Bad, Event, Format, Found, Note, Options, Task
from replaytool.sources.decoders.arrow import is_parquet, open_parquet
from replaytool.sources.decoders.text import numbered_lines, text_head
from replaytool.sources.files import File, natural_key
from replaytool.sources.formats.rllib.assembly import Assembler
from replaytool.sources.formats.rllib.batches import SCALARS
from replaytool.sources.formats.rllib.records import Records
from replaytool.sources.infer.names import role_of
from replaytool.sources.recipe.roles import FLAGS, Role
from replaytool.wording import list_some, short_repr

# The old API stack names a file by its start time, its worker, and its number for that worker.
_OUTPUT_NAME = re.compile(r"output-(.*)_worker-(\d+)_(\d+)\.json", re.IGNORECASE)
# The new one makes a folder for each write, named by its worker and the number of the write.
_WRITE_FOLDER = re.compile(r"run-(\d+)-\d+")
# Ray Data splits one dataset over many numbered files.
_RAY_DATA_STEM = re.compile(r".*_\d{6}_\d{6}(-\d+)?")
_COLUMNS = re.compile(rb'"(obs|new_obs)"\s*:\s*["\[{\d-]|"type"\s*:\s*"(Sample|MultiAgent)Batch"')
_EPISODE_KEYS = re.compile(rb'"(\w+Batch|eps_id|new_obs|dones|terminateds)"')
_START_TIME = re.compile(r"[^/]*_(?=worker-)")
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", "")
_RLLIB_ONLY_KEYS = frozenset({"eps_id", "unroll_id", "agent_index", "policy_batches", "module_id"})
_RUN_LOGS = ("params.json", "result.json")


def find(files: Sequence[File], options: Options) -> Found:
    """Yield one task for each worker's files, because an episode can span several of them."""
    unreadable: dict[File, BadReplayError] = {}
    groups = _group_by_worker(files, unreadable)
    for group in sorted(groups, key=lambda name: natural_key(_START_TIME.sub("", name))):
        prefix = group.lstrip("/")
        group_files = groups[group]
        if len(group_files) == 1 and group_files[0] in unreadable:
            # It may not be RLlib's at all. Marking it as broken now keeps its folder from being
            # reported as a mixture of formats.
            yield Task.broken(group_files, unreadable[group_files[0]])
        else:
            yield Task(prefix, group_files, partial(read, prefix, group_files, options))
    if groups:
        # This is the run's configuration, which other formats would try to read as a pickle.
        yield from (file for file in files if file.location.name == "params.pkl")


def _group_by_worker(
    files: Sequence[File], unreadable: dict[File, BadReplayError]
) -> dict[str, list[File]]:
    """Return RLlib's files by the name of their worker, in the order in which it wrote them.

    Parquet files that cannot be opened are included, and their errors are added to `unreadable`.
    """
    groups: dict[str, list[File]] = defaultdict(list)
    outputs = []
    for file in files:
        folder, _, name = file.name.rpartition("/")
        if file.member and folder.endswith(file.path.stem):
            folder = folder.rpartition("/")[0]  # one of a run's files was zipped on its own
        if match := _OUTPUT_NAME.fullmatch(name):
            outputs.append((folder, int(match[2]), match[1], int(match[3]), file))
            continue
        is_rllib = _is_rllib_parquet(file, unreadable) if is_parquet(file) else _is_rllib_json(file)
        if not is_rllib:
            continue
        if write := _WRITE_FOLDER.fullmatch(file.folder.name):
            groups[f"{folder.rpartition('/')[0]}/worker-{int(write[1])}"].append(file)
        elif _RAY_DATA_STEM.fullmatch(file.location.stem):
            groups[folder or file.folder.name].append(file)
        else:
            groups[f"{folder}/{file.location.stem}"].append(file)
    # Several runs may share a folder, and each numbers its files from 0. So a file continues the
    # run whose latest file number is the highest one below its own.
    runs: dict[tuple[str, int], list[tuple[int, str]]] = defaultdict(list)
    for folder, worker, time, number, file in sorted(outputs, key=lambda output: output[:4]):
        latest = runs[folder, worker]  # each run's latest file number, and its group
        earlier = [run for run in latest if run[0] < number]
        group = max(earlier)[1] if earlier else f"{folder}/{time}_worker-{worker}"
        other_runs = [run for run in latest if run[1] != group]
        runs[folder, worker] = [*other_runs, (number, group)]
        groups[group].append(file)
    return groups


def _is_rllib_json(file: File) -> bool:
    """Return whether a file that lacks RLlib's usual name holds its JSON lines."""
    if file.location.name.lower() in _RUN_LOGS or file.suffix not in _TEXT_SUFFIXES:
        return False
    if file.impostor():
        # It is empty or is a failed download, so only its name can show that Ray Data wrote it.
        return bool(re.search(r"_\d{6}_\d{6}", file.name))
    # Look at several lines, so that a file with a damaged first line is reported, not ignored.
    lines = text_head(file).replace(b'\\"', b'"').split(b"\n", 5)[:5]
    return any(map(_is_record, lines)) and not _is_custom_layout(_first_keys(file, lines[0]))


def _first_keys(file: File, start: bytes) -> Collection[str]:
    """Return the keys of a file's first line, which begins with `start`.

    The result is empty if `start` already shows that the line is RLlib's, or if it is invalid.
    """
    with suppress(BadReplayError, RecursionError, StopIteration, ValueError):
        if not re.search(rb'"(\w+Batch|eps_id)"', start):
            first = json.loads(next(numbered_lines(file))[1])
            return first if isinstance(first, dict) else ()
    return ()


def _is_custom_layout(keys: Collection[str]) -> bool:
    """Return whether these columns are a user's own layout that shares some of RLlib's names.

    Such a file is left to the general formats, because this one would miss what its other columns
    mean.
    """
    if not keys or not _RLLIB_ONLY_KEYS.isdisjoint(keys):
        return False
    roles = {role_of(key) for key in keys if key not in (*SCALARS, "obs", "new_obs", "actions")}
    has_required_keys = {"obs", "actions"} <= set(keys) and not set(SCALARS).isdisjoint(keys)
    return not has_required_keys or not roles.isdisjoint((Role.NEXT, Role.REWARD, Role.IDS, *FLAGS))


def _is_record(line: bytes) -> bool:
    """Return whether a line, or the start of a long one, looks like RLlib's.

    A complete line must also have a key about episodes, because files of normalisation statistics
    have an "obs" too.
    """
    if not line.startswith(b"{") or not _COLUMNS.search(line):
        return False
    return not line.rstrip().endswith(b"}") or bool(_EPISODE_KEYS.search(line))


def _is_rllib_parquet(file: File, unreadable: dict[File, BadReplayError]) -> bool:
    """Return whether a Parquet file has RLlib's columns, or cannot be opened."""
    try:
        # Both extras are named, because the file may turn out to be a plain table.
        with open_parquet(file, "rllib,tables") as table:
            names = set(table.schema_arrow.names)
    except BadReplayError as error:
        unreadable[file] = error
        return True  # so that the damage is reported
    is_wrapped = names in ({"item"}, {"value"})
    return (
        is_wrapped
        or "policy_batches" in names
        or (names >= {"obs", "actions"} and not _is_custom_layout(names))
    )


def read(prefix: str, files: Sequence[File], options: Options) -> Iterator[Event]:
    """Yield the events of one worker's files, for episodes whose ids start with `prefix`."""
    assembler = Assembler(prefix)
    policies: set[str] = set()
    skipped_columns: set[str] = set()
    records = Records(files, options.switch("square_columns"))
    for file, item in records:
        if isinstance(item, Bad):
            yield item
            assembler.note_damage(str(file))
            continue
        policies.add(item.policy)
        if options.policy in (None, item.policy):
            skipped_columns.update(item.skipped_columns)
            yield from item.notes
            yield from assembler.add(item)
    yield from assembler.finish()
    if skipped_columns:
        yield Note(
            "Columns that RLlib derives from others, that are not arrays, or that have nulls were "
            f"not stored: {_quoted(skipped_columns)}",
            code="rllib-skipped-columns",
        )
    guesses = {pair for reader in records.columns.values() for pair in reader.guesses.items()}
    for name, is_by_member in sorted(guesses):
        yield _square_column_note(name, is_by_member)
    yield from _policy_notes(policies, options.policy)


def _square_column_note(name: str, is_by_member: bool) -> Note:
    """Return the warning for a column whose time axis had to be guessed."""
    guess = "each member of a Tuple space" if is_by_member else "each step"
    alternative = "each step" if is_by_member else "each member of a Tuple space"
    option = "rows" if is_by_member else "members"
    return Note(
        f"{short_repr(name)} is a square list of lists in every line, so its time axis is "
        f"unclear. It was read as one list for {guess}. If it has one for {alternative}, pass "
        f"--option square_columns={option}",
        warning=True,
        code="rllib-square-column",
    )


def _policy_notes(policies: set[str], selected: str | None) -> Iterator[Note]:
    """Yield a note if the files have several policies, or do not have the selected one."""
    if selected is None:
        if len(policies) > 1:
            yield Note(
                f"The episodes come from several policies: {_quoted(policies)}. To convert only "
                "one, pass its name with --policy",
                code="rllib-several-policies",
            )
    elif selected in policies:
        if len(policies) > 1:
            yield Note(
                "The episodes of these policies were skipped, because --policy selects "
                f"{short_repr(selected)}: {_quoted(policies - {selected})}",
                code="rllib-skipped-policies",
            )
    elif policies:
        yield Note(
            f"Files that have no policy {short_repr(selected)} were skipped. To convert them, pass "
            f"--policy with one that they have: {_quoted(policies)}",
            warning=True,
            code="rllib-missing-policy",
        )


def _quoted(names: Iterable[str]) -> str:
    return list_some([short_repr(name) for name in sorted(names)], 12)


FORMAT = Format(
    "rllib",
    find,
    options={"square_columns": ("rows", "members")},
    flags=("policy",),
    optional=("info",),
)

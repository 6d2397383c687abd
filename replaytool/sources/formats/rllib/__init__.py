"""RLlib's offline output: JSON lines from 0.6 on, and the Parquet of the new API stack."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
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
from replaytool.sources.plain.names import FLAGS, role_of

_OUTPUT = re.compile(r"output-(.*)_worker-(\d+)_(\d+)\.json", re.IGNORECASE)
_RUN = re.compile(r"run-(\d+)-\d+")
_COLUMNS = re.compile(rb'"(obs|new_obs)"\s*:\s*["\[{\d-]|"type"\s*:\s*"(Sample|MultiAgent)Batch"')
_EPISODIC = re.compile(rb'"(\w+Batch|eps_id|new_obs|dones|terminateds)"')
_START_TIME = re.compile(r"[^/]*_(?=worker-)")
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", "")
_MARKS = frozenset({"eps_id", "unroll_id", "agent_index", "policy_batches", "module_id"})
_RUN_LOGS = ("params.json", "result.json")


def find(files: Sequence[File], options: Options) -> Found:
    """A task for each worker's files, since an episode can go on from one into the next."""
    groups: dict[str, list[File]] = defaultdict(list)
    outputs, unopened = [], dict[File, BadReplayError]()
    for file in files:
        folder, _, name = file.name.rpartition("/")
        if file.member and folder.endswith(file.path.stem):
            folder = folder.rpartition("/")[0]  # one of a run's files, zipped
        if match := _OUTPUT.fullmatch(name):
            outputs.append((folder, int(match[2]), match[1], int(match[3]), file))
        elif _is_parquet(file, unopened) if is_parquet(file) else _is_json(file):
            if run := _RUN.fullmatch(file.folder.name):
                groups[f"{folder.rpartition('/')[0]}/worker-{int(run[1])}"].append(file)
            elif re.fullmatch(r".*_\d{6}_\d{6}(-\d+)?", file.location.stem):  # Ray Data's pieces
                groups[folder or file.folder.name].append(file)
            else:
                groups[f"{folder}/{file.location.stem}"].append(file)
    runs: dict[tuple[str, int], list[tuple[int, str]]] = defaultdict(list)
    for folder, worker, time, number, file in sorted(outputs, key=lambda output: output[:4]):
        # Several runs may share a folder. Each counts its files from 0.
        known = runs[folder, worker]
        earlier = [run for run in known if run[0] < number]
        group = max(earlier)[1] if earlier else f"{folder}/{time}_worker-{worker}"
        known[:] = [*(run for run in known if run[1] != group), (number, group)]
        groups[group].append(file)
    for group in sorted(groups, key=lambda name: natural_key(_START_TIME.sub("", name))):
        prefix, own = group.lstrip("/"), groups[group]
        if len(own) == 1 and own[0] in unopened:  # known early, so its folder is no mixture
            yield Task.broken(own, unopened[own[0]])
        else:
            yield Task(prefix, own, partial(read, prefix, own, options))
    if groups:
        yield from (file for file in files if file.location.name == "params.pkl")


def _is_json(file: File) -> bool:
    if file.location.name.lower() in _RUN_LOGS or file.suffix not in _TEXT_SUFFIXES:
        return False
    if file.impostor():
        return bool(re.search(r"_\d{6}_\d{6}", file.name))
    # More than one line, so that a damaged first one is reported and not taken for a stray file.
    lines = text_head(file).replace(b'\\"', b'"').split(b"\n", 5)[:5]
    return any(map(_is_record, lines)) and not _is_home_made(_first_keys(file, lines[0]))


def _first_keys(file: File, start: bytes) -> Collection[str]:
    """Those of the first line. None if it says that it is RLlib's, or cannot be parsed."""
    with suppress(BadReplayError, RecursionError, StopIteration, ValueError):
        if not re.search(rb'"(\w+Batch|eps_id)"', start):
            first = json.loads(next(numbered_lines(file))[1])
            return first if isinstance(first, dict) else ()
    return ()


def _is_home_made(keys: Collection[str]) -> bool:
    """People use some of RLlib's names too, beside others that it would not understand."""
    if not keys or not _MARKS.isdisjoint(keys):
        return False
    roles = {role_of(key) for key in keys if key not in (*SCALARS, "obs", "new_obs", "actions")}
    is_whole = {"obs", "actions"} <= set(keys) and not set(SCALARS).isdisjoint(keys)
    return not is_whole or not roles.isdisjoint(("next", "reward", "ids", *FLAGS))


def _is_record(line: bytes) -> bool:
    """A whole line must speak of episodes too: normalisation statistics also have an "obs"."""
    if not line.startswith(b"{") or not _COLUMNS.search(line):
        return False
    return not line.rstrip().endswith(b"}") or bool(_EPISODIC.search(line))


def _is_parquet(file: File, unopened: dict[File, BadReplayError]) -> bool:
    try:
        with open_parquet(file, "rllib,tables") as table:  # it may turn out to be either
            names = set(table.schema_arrow.names)
    except BadReplayError as error:
        unopened[file] = error
        return True  # so that the damage is reported
    is_wrapped = names in ({"item"}, {"value"})
    return (
        is_wrapped
        or "policy_batches" in names
        or (names >= {"obs", "actions"} and not _is_home_made(names))
    )


def read(prefix: str, files: Sequence[File], options: Options) -> Iterator[Event]:
    assembler, policies, unread = Assembler(prefix), set[str](), set[str]()
    records = Records(files, options.switch("square_columns"))
    for file, item in records:
        if isinstance(item, Bad):
            yield item
            assembler.note_damage(f"{file}.")
            continue
        policies.add(item.policy)
        if options.policy in (None, item.policy):
            unread.update(item.left_out)
            yield from item.notes
            yield from assembler.add(item)
    yield from assembler.finish()
    if unread:
        names = ", ".join(sorted(unread))
        yield Note(f"Columns left out, as they are derived, not arrays, or have nulls: {names}")
    guesses = {pair for reader in records.columns.values() for pair in reader.guesses.items()}
    for name, by_member in sorted(guesses):
        taken, other = ("member of a Tuple", "rows") if by_member else ("row", "members")
        yield Note(
            f"{name!r} is square in every line, and was taken to have a list for each {taken}. "
            f"If it does not, pass --option square_columns={other}",
            warning=True,
        )
    if len(policies) > 1 or (options.policy and policies - {options.policy}):
        text = f"Policies found: {', '.join(sorted(policies))}. Convert just one with --policy"
        yield Note(text, warning=options.policy is not None and options.policy not in policies)


FORMAT = Format(
    "rllib",
    find,
    options={"square_columns": ("rows", "members")},
    flags=("policy",),
    optional=("info",),
)

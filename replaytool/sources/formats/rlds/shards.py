"""`dataset_info.json`: which shards a split has, which are there, and whether they are whole."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from replaytool.errors import BadReplayError
from replaytool.sources.base import Note, Options, Task
from replaytool.sources.errors import REFETCH, bad, blaming
from replaytool.sources.files import File
from replaytool.sources.formats.rlds import records
from replaytool.wording import counted, list_some

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_IDS_TRIED = 100_000


class Present(NamedTuple):
    """A shard, and the ids of the whole records that it starts with."""

    file: File
    split: str
    ids: list[str]


def survey(
    info: File, stated: Any, split: Any, own: Mapping[str, File], options: Options
) -> Iterator[Present | Task | Note | File]:
    """A split's shards. An id counts the episodes of missing shards too, so it never changes."""
    name = split["name"]
    prefix = "/".join(filter(None, (stated["name"], stated.get("configName"), name)))
    counts = [int(count) for count in split.get("shardLengths", [])]
    template = split.get("filepathTemplate") or _USUAL_TEMPLATE
    found = _numbered(info, template, stated["name"], name, own)
    yield from found.values()
    payload = sum(file.size for file in found.values()) - records.FRAME_BYTES * sum(counts)
    is_whole = payload == int(split.get("numBytes", -1)) and len(found) == len(counts)
    first, missing = 0, []
    for number, count in enumerate(counts):
        tried = (f"{prefix}/episode_{first + n}" for n in range(min(count, _MAX_IDS_TRIED)))
        if any(map(options.wants, tried)) or count > _MAX_IDS_TRIED:
            if file := found.get(number):
                is_right = is_whole and count * records.FRAME_BYTES <= file.size
                held, problem = (count, None) if is_right else _count(file, count)
                yield from [Task.broken([file], problem)] if problem else []
                yield Present(file, name, [f"{prefix}/episode_{first + n}" for n in range(held)])
            else:
                missing.append(number)
        first += count
    for number in sorted(found.keys() - range(len(counts))):
        held, problem = _count(file := found[number], None)
        yield from [Task.broken([file], problem)] if problem else []
        yield Note("Shards read that dataset_info.json does not list, as after a crash", 1, True)
        stem, base = (prefix, first) if number == len(counts) else (f"{prefix}/shard_{number}", 0)
        yield Present(file, name, [f"{stem}/episode_{base + n}" for n in range(held)])
    if missing:
        yield _partial(info, name, counts, missing)


def _numbered(
    info: File, template: str, name: str, split: str, own: Mapping[str, File]
) -> dict[int, File]:
    """The template is only ever matched against files that are there, so it cannot lead outside."""
    patterns = {
        "{DATASET}": re.escape(name),
        "{SPLIT}": re.escape(split),
        "{FILEFORMAT}": "tfrecord",
        "{SHARD_X_OF_Y}": r"([0-9]{1,9})-of-[0-9]+",
        "{SHARD_INDEX}": r"([0-9]{1,9})",
        "{NUM_SHARDS}": r"[0-9]+",
    }
    parts = re.split(r"(\{[^}]*\})", template)
    pattern = re.compile("".join(patterns.get(part, re.escape(part)) for part in parts), re.I)
    if not patterns.keys() >= set(parts[1::2]) or pattern.groups != 1:
        raise bad(info, f"the file name template {template!r} is not understood", "Correct it")
    found: dict[int, File] = {}
    for path, file in own.items():
        match = pattern.fullmatch(path)
        if match and (other := found.setdefault(int(match[1]), file)) is not file:
            cause = f"is from another build of the data set than {other.location.name}"
            raise bad(file, cause, "Keep the shards of one")
    return found


def _count(file: File, listed: int | None) -> tuple[int, Exception | None]:
    """How many of a shard's records can be used, and what is wrong if that is not all."""
    held = 0
    try:
        with blaming(file), file.open_seekable() as stream:
            for _ in records.records(stream, file.size):
                held += 1
    except BadReplayError as error:
        return min(held, held if listed is None else listed), error
    if listed is None or held == listed:
        return held, None
    if impostor := file.impostor():
        return 0, bad(file, *impostor)
    cause = f"holds {counted(held, 'episode')}, and dataset_info.json lists {listed:,}"
    remedy = REFETCH if held < listed else "Use the dataset_info.json that was written with it"
    return min(held, listed), bad(file, cause, remedy)


def _partial(info: File, split: str, counts: Sequence[int], missing: Sequence[int]) -> Task:
    cause = (
        f"a partial download: the split {split!r} lacks {len(missing):,} of its "
        f"{counted(len(counts), 'shard')}, with {sum(counts[n] for n in missing):,} of its "
        f"{counted(sum(counts), 'episode')}. Missing: {list_some([f'{n:05}' for n in missing], 8)}"
    )
    return Task.broken([info], bad(info, cause, "Finish the download if you want them"))

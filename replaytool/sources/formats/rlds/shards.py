"""Compare an RLDS dataset's shards (its TFRecord files) with what `dataset_info.json` lists.

For each split, such as "train", that file gives a template for the shards' names, and the number
of episodes in each shard. `find` uses this module to learn which shards are present and complete,
and to give every episode its id before any is read.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from replaytool.errors import BadReplayError
from replaytool.sources.base import Note, Options, Task
from replaytool.sources.errors import REFETCH, bad, blaming
from replaytool.sources.files import File
from replaytool.sources.formats.rlds import records
from replaytool.wording import counted, list_some, short_repr

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_IDS_TRIED = 100_000  # a shard that claims more is assumed to have an episode that is wanted


class PresentShard(NamedTuple):
    """A shard that was found, with an episode id for each complete record at its start."""

    file: File
    split: str
    ids: list[str]


def check_split(
    info_file: File, info: Any, split: Any, by_path: Mapping[str, File], options: Options
) -> Iterator[PresentShard | Task | Note | File]:
    """Yield a split's files, its wanted shards, and a broken task or a note for each problem.

    `info` is the content of dataset_info.json, and `split` is one entry of its "splits". Episode
    numbers count the episodes of missing shards too, so ids do not change when more shards arrive.
    """
    name = split["name"]
    prefix = "/".join(filter(None, (info["name"], info.get("configName"), name)))
    counts = [int(count) for count in split.get("shardLengths", [])]
    template = split.get("filepathTemplate") or _DEFAULT_TEMPLATE
    shards = _shards_by_number(info_file, template, info["name"], name, by_path)
    yield from shards.values()
    payload_bytes = sum(file.size for file in shards.values()) - records.FRAME_BYTES * sum(counts)
    # If the sizes add up, the listed counts are trusted, and no shard has to be opened.
    is_complete = payload_bytes == int(split.get("numBytes", -1)) and len(shards) == len(counts)
    first_episode = 0
    missing = []
    for number, listed in enumerate(counts):
        ids = _episode_ids(prefix, first_episode, min(listed, _MAX_IDS_TRIED))
        if any(map(options.wants, ids)) or listed > _MAX_IDS_TRIED:
            if file := shards.get(number):
                count = listed
                if not is_complete or listed * records.FRAME_BYTES > file.size:
                    count, problem = _count_records(file, listed)
                    if problem:
                        yield Task.broken([file], problem)
                yield PresentShard(file, name, list(_episode_ids(prefix, first_episode, count)))
            else:
                missing.append(number)
        first_episode += listed
    for number in sorted(shards.keys() - range(len(counts))):
        file = shards[number]
        count, problem = _count_records(file, None)
        if problem:
            yield Task.broken([file], problem)
        advice = "This happens when the writer is interrupted, so check that you want the episodes"
        yield Note.counted(
            "rlds-unlisted-shards",
            1,
            f"shard was read although dataset_info.json does not list it. {advice}",
            f"shards were read although dataset_info.json does not list them. {advice}",
            warning=True,
        )
        # Episode numbers can only continue into the shard that directly follows the listed ones.
        if number == len(counts):
            ids = _episode_ids(prefix, first_episode, count)
        else:
            ids = _episode_ids(f"{prefix}/shard_{number}", 0, count)
        yield PresentShard(file, name, list(ids))
    if missing:
        yield _partial_download(info_file, name, counts, missing)


def _episode_ids(prefix: str, first: int, count: int) -> Iterator[str]:
    return (f"{prefix}/episode_{number}" for number in range(first, first + count))


def _shards_by_number(
    info_file: File, template: str, name: str, split: str, by_path: Mapping[str, File]
) -> dict[int, File]:
    """Return the files whose paths match a split's template, by their shard numbers.

    The template is only matched against the dataset's files, so it cannot lead outside the folder.
    """
    patterns = {
        "{DATASET}": re.escape(name),
        "{SPLIT}": re.escape(split),
        "{FILEFORMAT}": "tfrecord",
        "{SHARD_X_OF_Y}": r"([0-9]{1,9})-of-[0-9]+",
        "{SHARD_INDEX}": r"([0-9]{1,9})",
        "{NUM_SHARDS}": r"[0-9]+",
    }
    parts = re.split(r"(\{[^}]*\})", template)  # the odd ones are placeholders
    pattern = re.compile("".join(patterns.get(part, re.escape(part)) for part in parts), re.I)
    if not patterns.keys() >= set(parts[1::2]) or pattern.groups != 1:
        raise bad(
            info_file,
            f"the 'filepathTemplate' {short_repr(template)} has an unknown placeholder, or does "
            "not give the shard's number exactly once",
            f"Correct it to match the shards' names. The usual one is {_DEFAULT_TEMPLATE}",
        )
    shards: dict[int, File] = {}
    for path, file in by_path.items():
        if match := pattern.fullmatch(path):
            other = shards.setdefault(int(match[1]), file)
            if other is not file:
                cause = (
                    f"this shard has the same number as {other.location.name}, so they come from "
                    "different builds of the dataset"
                )
                raise bad(file, cause, "Keep only one build's shards in this folder")
    return shards


def _count_records(file: File, listed: int | None) -> tuple[int, Exception | None]:
    """Return how many of a shard's records can be used, and what is wrong with it, if anything.

    `listed` is the number that dataset_info.json gives for the shard, if it lists the shard.
    """
    count = 0
    try:
        with blaming(file), file.open_seekable() as stream:
            for _ in records.record_spans(stream, file.size):
                count += 1
    except BadReplayError as error:
        return (count if listed is None else min(count, listed)), error
    if listed is None or count == listed:
        return count, None
    if impostor := file.impostor():
        return 0, bad(file, *impostor)
    cause = f"the shard has {counted(count, 'episode')}, but dataset_info.json lists {listed:,}"
    remedy = REFETCH if count < listed else "Use the dataset_info.json that was written with it"
    return min(count, listed), bad(file, cause, remedy)


def _partial_download(
    info_file: File, split: str, counts: Sequence[int], missing: Sequence[int]
) -> Task:
    """Return the broken task that reports the `missing` shard numbers of a split."""
    missing_episodes = sum(counts[number] for number in missing)
    numbers = list_some([f"{number:05}" for number in missing], 8)
    cause = (
        f"the split {short_repr(split)} is missing {len(missing):,} of its "
        f"{counted(len(counts), 'shard')} ({numbers}), and so {missing_episodes:,} of its "
        f"{counted(sum(counts), 'episode')}"
    )
    remedy = "Finish the download if you need those episodes"
    return Task.broken([info_file], bad(info_file, cause, remedy))

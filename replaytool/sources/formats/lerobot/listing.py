"""Find each episode that a LeRobot dataset's `meta/episodes` lists: its table and its videos."""

import itertools
import json
import math
import re
import string
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from replaytool.errors import BadReplayError
from replaytool.layout.names import is_inside
from replaytool.sources.decoders.arrow import open_parquet
from replaytool.sources.errors import MalformedError, bad
from replaytool.sources.files import File
from replaytool.sources.formats.lerobot.frames import Span
from replaytool.sources.formats.lerobot.tables import matching, meta_rows, read_number_column
from replaytool.wording import short_repr

PATTERN = r"meta/episodes\.jsonl|meta/episodes/.*\.parquet"
DATA_PATTERN = r"data/.*\.(?i:parquet)"
ENDING_COLUMN = "replaytool_ending"  # only a dataset that `replaytool export` wrote has it
# LeRobot's own templates, by the major version. They apply if meta/info.json gives none.
_TEMPLATES = {
    "v2": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": (
            "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        ),
    },
    "v3": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
# The columns of meta/episodes that only say where an episode is, or that summarise its steps.
_BOOKKEEPING = re.compile(
    r"episode_index|length|dataset_(from|to)_index|stats|(data|videos|meta/episodes)/.*"
)


@dataclass(frozen=True)
class EpisodeEntry:
    """One episode as meta/episodes lists it, with the files that hold its data."""

    id: str
    number: int
    length: int
    table: File
    videos: Mapping[str, Span]
    metadata: Mapping[str, Any]


class Clip(NamedTuple):
    """Where meta/episodes puts one episode's frames for one camera."""

    path: str
    start: float
    stop: float
    shared_with: int | None = None  # another episode that claims some of the same frames


class Listing:
    """A dataset's `meta/episodes`.

    Attributes:
        rows: Its rows, in the order of their `episode_index`. Each has that and `length`.
        tables: In version 3, the paths of the tables that really hold each episode's rows.
    """

    def __init__(
        self, info_file: File, info: Mapping[str, Any], by_path: Mapping[str, File]
    ) -> None:
        self._info_file = info_file
        self._info = info
        self._version = info["codebase_version"][:2]
        rows = itertools.chain.from_iterable(map(meta_rows, matching(by_path, PATTERN).values()))
        self.rows = sorted(itertools.starmap(_completed, enumerate(rows)), key=_number)
        self.tables = _locate_episodes(by_path) if self._version == "v3" else {}
        self._splits = _splits(info.get("splits"))

    def path(self, row: Mapping[str, Any], camera: str | None = None) -> str | None:
        """Return the listed path of an episode's video, or of its table if `camera` is None.

        The result is None if the row lacks a number that the path needs.
        """
        setting = "video_path" if camera else "data_path"
        template = self._info.get(setting) or _TEMPLATES[self._version][setting]
        section = f"videos/{camera}" if camera else "data"
        chunk = _number(row) // self._info.get("chunks_size", 1000)
        values = {
            "episode_index": _number(row),
            "episode_chunk": chunk,
            # Some writers of version 2 use this name for `episode_chunk`.
            "chunk_index": _whole(row.get(f"{section}/chunk_index", chunk)),
            "file_index": _whole(row.get(f"{section}/file_index")),
            **({"video_key": camera} if camera else {}),
        }
        remedy = f"Correct {setting!r} in this file"
        # The template is not trusted: `str.format` can read attributes, and pad without limit.
        for _, name, spec, conversion in string.Formatter().parse(template):
            if name is None:
                continue
            if name not in values or conversion or not re.fullmatch(r"(0?\d?d)?", spec or ""):
                cause = f"the path template {short_repr(template)} has an unknown placeholder"
                raise bad(self._info_file, cause, remedy)
            if values[name] is None:
                return None
        path: str = template.format(**values)
        if not is_inside(path):
            cause = f"the path {short_repr(path)} leads outside the dataset's folder"
            raise bad(self._info_file, cause, remedy)
        return path

    def clips(self, camera: str, fps: float) -> dict[int, Clip]:
        """Return a camera's clips by episode, for the episodes whose rows say where theirs is."""
        by_video: dict[str, list[tuple[float, int, dict[str, Any]]]] = defaultdict(list)
        for row in self.rows:
            path = self.path(row, camera)
            start = row.get(f"videos/{camera}/from_timestamp", 0)
            if path and start is not None and math.isfinite(float(start)):
                by_video[path].append((float(start), _number(row), row))
        clips: dict[int, Clip] = {}
        for path, listed in by_video.items():
            listed.sort(key=lambda item: item[:2])
            starts = sorted({start for start, _, _ in listed})
            following = dict(itertools.pairwise([*starts, math.inf]))
            furthest, owner = -math.inf, 0  # the latest end so far, and whose it is
            for start, number, row in listed:
                stop = row.get(f"videos/{camera}/to_timestamp")
                stop = following[start] if stop is None or math.isnan(float(stop)) else float(stop)
                clips[number] = Clip(path, start, stop)
                if start < furthest - 0.5 / fps and owner != number:
                    clips[number] = clips[number]._replace(shared_with=owner)
                    clips[owner] = clips[owner]._replace(shared_with=number)
                # A span that is merely too long does no harm, since its last frames are not used.
                if (end := min(stop, start + row["length"] / fps)) > furthest:
                    furthest, owner = end, number
        return clips

    def metadata(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return an episode's tasks, its split, and any columns that its writer added."""
        metadata = {"tasks": None, "robot_type": self._info.get("robot_type")}
        for name, numbers in self._splits.items():
            if _number(row) in numbers:
                metadata["split"] = name
        own = {key: value for key, value in row.items() if not _BOOKKEEPING.fullmatch(key)}
        # Parquet also has types that JSON lacks, such as dates.
        return metadata | dict(json.loads(json.dumps(own, default=str)))


def _number(row: Mapping[str, Any]) -> int:
    return int(row["episode_index"])


def _completed(position: int, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row with its number and length, which LeRobot's loader can do without."""
    length = _whole(row.get("length"))
    if length is None:
        start, stop = (_whole(row.get(f"dataset_{edge}_index")) for edge in ("from", "to"))
        if start is None or stop is None:
            raise MalformedError(f"row {position} of meta/episodes has no 'length'", "Fill it in")
        length = stop - start
    return {"episode_index": position, **row, "length": int(length)}


def _whole(value: Any) -> Any:
    """Undo what pandas does to a column of integers with a gap: floats, and NaN in the gap."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value


def _splits(stated: Any) -> dict[str, range]:
    """Return the episodes of each split, unless "train" is the only one, which says nothing."""
    if not isinstance(stated, dict) or stated.keys() == {"train"}:
        return {}
    matches = {name: re.fullmatch(r"(\d+):(\d+)", str(text)) for name, text in stated.items()}
    return {name: range(*map(int, match.groups())) for name, match in matches.items() if match}


def _locate_episodes(by_path: Mapping[str, File]) -> dict[int, list[str]]:
    """Return the paths of the tables that really hold each episode's rows.

    LeRobot 0.4's converter lists some episodes under the wrong table.
    """
    episode_tables = defaultdict(list)
    for path, file in matching(by_path, DATA_PATTERN).items():
        # A damaged table is reported later, when its episodes are read.
        with suppress(BadReplayError), open_parquet(file, "lerobot") as table:
            for number in set(read_number_column(table, "episode_index").tolist()):
                episode_tables[number].append(path)
    return episode_tables

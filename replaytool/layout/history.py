"""The accounts that conversions leave in a store."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from replaytool.layout.manifest import CONVERSION_LOG
from replaytool.layout.tables import Tables
from replaytool.version import VERSION


class Contribution(NamedTuple):
    """What one source gave in one conversion. `episodes` are numbers in the store."""

    path: Path
    format: str
    episodes: range
    options: Mapping[str, Any]
    skipped_any: bool
    is_subset: bool


def contributions(tables: Tables) -> Iterator[Contribution]:
    for account in tables.lines(CONVERSION_LOG):
        first = account["first_episode"]
        for source in account["sources"]:
            episodes = range(first, first := first + source["episodes"])
            path, skipped = Path(source["path"]), bool(account["skipped"])
            read = source["format"], episodes, account["options"]
            yield Contribution(path, *read, skipped, source.get("subset", False))


def log_entry(
    first_episode: int,
    sources: Sequence[tuple[Path, str, int, bool]],
    options: Mapping[str, Any],
    num_steps: int,
    notes: list[str],
    warnings: list[str],
    skipped: list[str],
    messages: list[dict[str, Any]],
) -> dict[str, Any]:
    """`sources` are each one's path, format, count of episodes, and whether it was a subset."""
    return {
        "replaytool": VERSION,
        "first_episode": first_episode,
        "sources": [
            {"path": str(path), "format": format, "episodes": count}
            | ({"subset": True} if is_subset else {})
            for path, format, count, is_subset in sources
        ],
        "options": options,
        "num_steps": num_steps,
        "notes": notes,
        "warnings": warnings,
        "skipped": skipped,
        "messages": messages,
    }

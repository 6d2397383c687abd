"""A store's conversion log, which has one entry for each conversion that added to the store.

An entry records the sources, the options and the messages of that run. Users see the entries as
`Store.conversions`. Appends and `verify --against` use them to find which episodes came from which
source, and how that source was read.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from replaytool.layout.edits import Span
from replaytool.layout.manifest import CONVERSION_LOG
from replaytool.layout.tables import Tables
from replaytool.urls import Location, location_of
from replaytool.version import VERSION


class Contribution(NamedTuple):
    """The episodes that one source added to a store in one conversion.

    Attributes:
        path: The source's path or URL.
        format: The name of the format that it was read as.
        episodes: The indices of its episodes in the store.
        options: The conversion's options.
        skipped_any: Whether the conversion skipped bad input, in this source or another.
        is_subset: Whether the source was a selection of another store's episodes.
        recipes: The recipes that were inferred for its files, as JSON values.
        spans: The steps that a `steps` function kept of each episode, by the id in the source. The
            value is None if episodes that share an id were cut differently.
    """

    path: Location
    format: str
    episodes: range
    options: Mapping[str, Any]
    skipped_any: bool
    is_subset: bool
    recipes: Mapping[str, Any]
    spans: Mapping[str, Sequence[Any] | None]


def contributions(tables: Tables) -> Iterator[Contribution]:
    """Yield the contribution of each source in the conversion log, oldest first."""
    for entry in tables.lines(CONVERSION_LOG):
        start = entry["first_episode"]
        for source in entry["sources"]:
            stop = start + source["episodes"]
            yield Contribution(
                path=location_of(source["path"]),
                format=source["format"],
                episodes=range(start, stop),
                options=entry["options"],
                skipped_any=bool(entry["skipped"]),
                is_subset=source.get("subset", False),
                recipes=entry["recipes"][source["recipes"]] if "recipes" in source else {},
                spans=source.get("steps", {}),
            )
            start = stop


def log_entry(
    first_episode: int,
    sources: Sequence[tuple[Location, str, int, bool, Mapping[str, Any]]],
    options: Mapping[str, Any],
    num_steps: int,
    notes: list[str],
    warnings: list[str],
    skipped: list[str],
    messages: list[dict[str, Any]],
    spans: Sequence[Mapping[str, Span | None]],
) -> dict[str, Any]:
    """Return the log entry for one conversion, as JSON values.

    Each item of `sources` is a path, a format name, a number of episodes, whether the source was a
    subset of a store, and its inferred recipes. Many sources may have the same recipes, so the
    entry lists those once, and each source has a position in that list. `spans` has an item for
    each source, as in `Contribution`.
    """
    source_entries = []
    distinct_recipes: list[Mapping[str, Any]] = []
    for (path, format, count, is_subset, recipes), kept in zip(sources, spans, strict=True):
        source = {"path": str(path), "format": format, "episodes": count}
        if is_subset:
            source["subset"] = True
        if kept:
            source["steps"] = kept
        if recipes:
            if recipes not in distinct_recipes:
                distinct_recipes.append(recipes)
            source["recipes"] = distinct_recipes.index(recipes)
        source_entries.append(source)
    entry = {
        "replaytool": VERSION,
        "first_episode": first_episode,
        "sources": source_entries,
        "options": options,
        "num_steps": num_steps,
        "notes": notes,
        "warnings": warnings,
        "skipped": skipped,
        "messages": messages,
    }
    if distinct_recipes:
        entry["recipes"] = distinct_recipes
    return entry

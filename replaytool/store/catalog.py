"""Deciding whether a store already has an episode, and which id a new episode gets.

Writers, conversions, dry runs and `verify` all use `Catalog`, so they always agree. It compares
episodes by id and by digest, which is a hash of an episode's content.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from replaytool.layout.history import contributions
from replaytool.layout.tables import Tables
from replaytool.lazy import cached
from replaytool.schema import Schema
from replaytool.urls import Location


def digest(length: int, ending: int, checksums: Sequence[int]) -> int:
    """Return a hash that is equal for episodes with equal steps, endings and final observations."""
    return hash((length, ending, *checksums))


class IdLookup(NamedTuple):
    """The result of looking an episode up in a `Catalog`.

    Attributes:
        id: The id that the episode has in the store, or would get if it were added.
        is_new: Whether the store does not have this episode yet.
        conflicting_ids: The ids that it would have preferred, but which other episodes have.
    """

    id: str
    is_new: bool
    conflicting_ids: Sequence[str] = ()


class Catalog:
    """The id and digest of every episode in a store, including those that are not committed yet.

    `tables` are the store's tables, or None for a new store. `published` is how many of their
    episodes were there before this run, and defaults to all. Fields in `ignored` do not count when
    episodes are compared. In the methods, `content` is an episode's `digest`.
    """

    def __init__(
        self, tables: Tables | None, published: int | None = None, ignored: Container[str] = ()
    ) -> None:
        self.schema: Schema = {}
        self._tables = tables
        self._digests: dict[str, int] = {}
        self._num_published = published
        self._long_chains: dict[tuple[str, str], tuple[list[str], dict[int, str]]] = {}
        if tables is None:
            return
        self.schema = {
            name: kind for name, kind in tables.manifest.schema.items() if name not in ignored
        }
        checksums = tables.checksums[:, [name in self.schema for name in tables.manifest.fields]]
        lengths = tables.lengths.tolist()
        endings = tables.endings.tolist()
        for episode_id, length, ending, row in zip(
            tables.ids, lengths, endings, checksums, strict=True
        ):
            self._digests[episode_id] = digest(length, ending, row.tolist())

    def __len__(self) -> int:
        return len(self._digests)

    def __contains__(self, episode_id: str) -> bool:
        return episode_id in self._digests

    def enter(self, episode_id: str, content: int) -> None:
        """Record that an episode has been added to the store."""
        self._digests[episode_id] = content

    def place_named(self, episode_id: str | None, content: int) -> IdLookup:
        """Look up a writer's episode, which must keep its id. If that is None, it is numbered."""
        if episode_id is None:
            names = (f"episode_{number}" for number in itertools.count(len(self)))
            return IdLookup(next(name for name in names if name not in self), True)
        is_new = self._digests.get(episode_id) != content
        return IdLookup(episode_id, is_new, [episode_id] if is_new and episode_id in self else ())

    def look_up(self, source: Location, file_id: str, episode_id: str, content: int) -> IdLookup:
        """Look up a converted episode. If its id is taken, the source's name is put in front."""
        lookup = self._search(source, episode_id, content)
        # A file's only episode has the file's id. If the file later gains episodes, that same
        # episode is called "FILE/episode_0", so it must be recognised under either id.
        first = f"{file_id}/episode_0"
        alias = {file_id: first, first: file_id}.get(episode_id)
        if lookup.is_new and alias is not None and alias in self._published_ids:
            other = self._search(source, alias, content)
            if not other.is_new:
                return other
            return lookup._replace(
                conflicting_ids=[*lookup.conflicting_ids, *other.conflicting_ids]
            )
        return lookup

    def has_changed(self, source: Location, lookup: IdLookup) -> bool:
        """Return whether an earlier conversion of this source stored other data under the id."""
        earlier = self._ids_by_source.get(source) if lookup.conflicting_ids else None
        return earlier is not None and not earlier.isdisjoint(lookup.conflicting_ids)

    def is_contested(self, source: Location, episode_id: str) -> bool:
        """Return whether an episode's content is needed to tell which id it has in the store."""
        return episode_id not in self or _prefixed(source, episode_id, 1) in self

    def _search(self, source: Location, episode_id: str, content: int) -> IdLookup:
        """Try each candidate id in turn, and return the one that has this content or is free."""
        if episode_id not in self:
            return IdLookup(episode_id, True)
        # Long chains of taken ids are cached. Otherwise, merging many stores that use the same ids
        # would take quadratic time.
        key = source.stem, episode_id
        taken, by_content = self._long_chains.get(key) or ([], {})
        name = _prefixed(source, episode_id, len(taken))
        while name in self:
            taken.append(name)
            by_content.setdefault(self._digests[name], name)
            name = _prefixed(source, episode_id, len(taken))
        if len(taken) > 4:
            self._long_chains[key] = taken, by_content
        known = by_content.get(content)
        return IdLookup(name, True, taken) if known is None else IdLookup(known, False)

    @cached
    def _published_ids(self) -> frozenset[str]:
        return frozenset(self._tables.ids[: self._num_published] if self._tables else ())

    @cached
    def _ids_by_source(self) -> dict[Location, set[str]]:
        """The ids of the episodes that each source contributed, from the conversion log."""
        by_source: dict[Location, set[str]] = {}
        if self._tables is not None:
            ids = self._tables.ids
            for contribution in contributions(self._tables):
                source_ids = by_source.setdefault(contribution.path, set())
                source_ids.update(ids[index] for index in contribution.episodes)
        return by_source


def joint_fps(rates: Sequence[float | None]) -> float | None:
    """Return the frame rate that all the episodes share, or None if their rates differ."""
    return rates[0] if len(set(rates)) == 1 else None


def _prefixed(source: Location, episode_id: str, attempt: int) -> str:
    """Return a candidate id: first "ID", then "SOURCE/ID", then "SOURCE~2/ID", and so on."""
    if attempt == 0:
        return episode_id
    if attempt == 1:
        return f"{source.stem}/{episode_id}"
    return f"{source.stem}~{attempt}/{episode_id}"

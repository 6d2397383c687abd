"""What a store holds so far, and the rules for adding to it.

Writers, conversions, dry runs and `verify` all ask here whether an episode is new.
"""

import itertools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from replaytool.layout.history import contributions
from replaytool.layout.tables import Tables
from replaytool.lazy import cached
from replaytool.schema import Schema


def digest(length: int, ending: int, checksums: Sequence[int]) -> int:
    """Equal for episodes with equal steps, endings and final observations."""
    return hash((length, ending, *checksums))


class IdLookup(NamedTuple):
    """The id that an episode has or would get, and those that different episodes have taken."""

    id: str
    is_new: bool
    rivals: Sequence[str] = ()


class Catalog:
    """`tables` are those of the store as staged, and `published` counts its older episodes.

    The `ignored` fields have no say in which episodes are equal.
    """

    def __init__(
        self, tables: Tables | None, published: int | None = None, ignored: Container[str] = ()
    ) -> None:
        self.schema: Schema = {}
        self._tables = tables
        self._contents: dict[str, int] = {}
        self._num_published = published
        self._long_chains: dict[tuple[str, str], tuple[list[str], dict[int, str]]] = {}
        if tables is None:
            return
        self.schema = {k: kind for k, kind in tables.manifest.schema.items() if k not in ignored}
        sums = tables.checksums[:, [name in self.schema for name in tables.manifest.fields]]
        columns = tables.lengths.tolist(), tables.endings.tolist(), sums
        for episode_id, length, ending, row in zip(tables.ids, *columns, strict=True):
            self._contents[episode_id] = digest(length, ending, row.tolist())

    def __len__(self) -> int:
        return len(self._contents)

    def __contains__(self, episode_id: str) -> bool:
        return episode_id in self._contents

    def enter(self, episode_id: str, content: int) -> None:
        self._contents[episode_id] = content

    def place_named(self, episode_id: str | None, content: int) -> IdLookup:
        """For an episode that must have the id that its writer gives, or else gets a number."""
        if episode_id is None:
            names = (f"episode_{number}" for number in itertools.count(len(self)))
            return IdLookup(next(name for name in names if name not in self), True)
        is_new = self._contents.get(episode_id) != content
        return IdLookup(episode_id, is_new, [episode_id] if is_new and episode_id in self else ())

    def place_from(self, source: Path, file_id: str, episode_id: str, content: int) -> IdLookup:
        """For a source's episode, which gets the source's name in front if its id is taken."""
        place = self._walk(source, episode_id, content)
        # A file's only episode has the file's id, and is its episode 0 once the file has grown.
        first = f"{file_id}/episode_0"
        twin = {file_id: first, first: file_id}.get(episode_id)
        if place.is_new and twin is not None and twin in self._published:
            other = self._walk(source, twin, content)
            if not other.is_new:
                return other
            return place._replace(rivals=[*place.rivals, *other.rivals])
        return place

    def has_changed(self, source: Path, place: IdLookup) -> bool:
        """Whether this source gave a different episode under that id in an earlier conversion."""
        earlier = self._given_by.get(source) if place.rivals else None
        return earlier is not None and not earlier.isdisjoint(place.rivals)

    def is_contested(self, source: Path, episode_id: str) -> bool:
        """Whether it takes an episode's content to tell which id it has."""
        return episode_id not in self or _prefixed(source, episode_id, 1) in self

    def _walk(self, source: Path, episode_id: str, content: int) -> IdLookup:
        if episode_id not in self:
            return IdLookup(episode_id, True)
        # Long chains are remembered, or merging many stores with equal ids would be quadratic.
        key = source.stem, episode_id
        taken, by_content = self._long_chains.get(key) or ([], {})
        while (name := _prefixed(source, episode_id, len(taken))) in self:
            taken.append(name)
            by_content.setdefault(self._contents[name], name)
        if len(taken) > 4:
            self._long_chains[key] = taken, by_content
        known = by_content.get(content)
        return IdLookup(name, True, taken) if known is None else IdLookup(known, False)

    @cached
    def _published(self) -> frozenset[str]:
        return frozenset(self._tables.ids[: self._num_published] if self._tables else ())

    @cached
    def _given_by(self) -> dict[Path, set[str]]:
        given: dict[Path, set[str]] = {}
        if self._tables is not None:
            ids = self._tables.ids
            for each in contributions(self._tables):
                given.setdefault(each.path, set()).update(ids[n] for n in each.episodes)
        return given


def joint_fps(rates: Sequence[float | None]) -> float | None:
    """A store has a frame rate only if all its episodes have the same."""
    return rates[0] if len(set(rates)) == 1 else None


def _prefixed(source: Path, episode_id: str, copy: int) -> str:
    return f"{source.stem}{f'~{copy}' * (copy > 1)}/{episode_id}" if copy else episode_id

"""What the formats that can be written share."""

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from replaytool.fields import Array, Sample, is_observation
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import rows_per_block


class Exporter(NamedTuple):
    """`write` yields the steps of each episode that it has written, and notes."""

    suffix: str
    write: Callable[[Store, IO[bytes]], Iterator[int | Note]]


class ExportEpisode:
    """An episode as trainers want it: with an ending, and an observation after its last action."""

    def __init__(self, store: Store, episode: Episode) -> None:
        self._index, self.episode = index_of(store), episode
        self._fields = store.fields
        self._final = episode.final_observation
        self.length = len(episode) - (self._final is None and not episode.terminated)

    def notes(self) -> Iterator[Note]:
        episode, lacks_final = self.episode, self._final is None
        if not self.length:
            yield Note("Episodes left out, as their one step has no known outcome", 1, warning=True)
            return
        is_open = not episode.terminated and not episode.truncated
        yield Note("Unfinished episodes, written as truncated", is_open)
        yield Note("Last steps left out, as their outcome is unknown", len(episode) - self.length)
        text = "Terminated episodes with no final observation, whose last one is repeated"
        yield Note(text, lacks_final and episode.terminated)

    def rows(self, name: str, start: int, stop: int) -> Array:
        return self._index.rows(self.episode.index, name, start, stop)

    def blocks(self, names: list[str]) -> Iterator[Sample]:
        columns = self._index.snapshot.steps
        size = rows_per_block(sum(columns[name].array.row_bytes for name in names))
        for start in range(0, self.length, size):
            yield {name: self.rows(name, start, min(start + size, self.length)) for name in names}

    @property
    def final(self) -> Sample:
        last = len(self.episode) - 1
        observed = filter(is_observation, self._fields)
        return self._final or {name: self.rows(name, last, last + 1)[0, ...] for name in observed}

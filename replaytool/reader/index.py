"""The episodes that a store or a subset consists of."""

import zlib
from functools import cached_property

import numpy as np

from replaytool.fields import Array
from replaytool.layout.manifest import TERMINATED
from replaytool.reader.snapshot import Snapshot


class EpisodeIndex:
    """Arrays with one entry for each selected episode. `numbers` are their places on disk."""

    def __init__(self, snapshot: Snapshot, numbers: Array | None = None) -> None:
        self.snapshot = snapshot
        self._selection = slice(None) if numbers is None else numbers
        self.lengths: Array = snapshot.lengths[self._selection]
        self.starts: Array = snapshot.ends[self._selection] - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def numbers(self) -> Array:
        return np.arange(len(self.snapshot.ends))[self._selection]

    @cached_property
    def endings(self) -> Array:
        return self.snapshot.endings[self._selection]

    @cached_property
    def has_final(self) -> Array:
        return self.snapshot.has_final[self._selection]

    @cached_property
    def ids(self) -> list[str]:
        ids = self.snapshot.ids
        return [ids[number] for number in self.numbers.tolist()]

    @cached_property
    def positions(self) -> dict[str, int]:
        return {episode_id: position for position, episode_id in enumerate(self.ids)}

    @cached_property
    def lengths_with_successor(self) -> Array:
        """Lengths without a last step whose next observation is unknown and would matter."""
        lengths: Array = self.lengths - (~self.has_final & (self.endings != TERMINATED))
        return lengths

    def fingerprint(self) -> str:
        """Tells apart stores, subsets of a store, and a store before and after an append."""
        rows = zlib.crc32(self.lengths.tobytes(), zlib.crc32(self.starts.tobytes()))
        return f"{self.snapshot.manifest.store_id}-{rows:08x}"

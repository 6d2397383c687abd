"""The small arrays of a store, which are read whole: episode tables, and JSON lines."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import damaged_store
from replaytool.fields import Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.descriptions import Description
from replaytool.layout.manifest import Manifest
from replaytool.layout.shards import Shard, as_bytes
from replaytool.lazy import cached


def format_line(value: Any) -> bytes:
    """One line of a `.jsonl` array."""
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def parse_lines(path: Path, text: Array) -> list[Any]:
    try:
        values: list[Any] = json.loads(b"[" + text[:-1].tobytes().replace(b"\n", b",") + b"]")
    except ValueError as error:
        raise damaged_store(path, "not valid JSON lines") from error
    return values


class Tables:
    """Each table loads on first use, and has an entry for each episode.

    `open_shard` is for a caller that keeps shards elsewhere, or checks them first.
    """

    def __init__(
        self,
        root: Path,
        manifest: Manifest,
        open_shard: Callable[[ArraySpec, int], Shard] | None = None,
    ) -> None:
        self.root, self.manifest = root, manifest
        self._open_shard = open_shard or (lambda array, n: Shard(root, array, manifest.store_id, n))

    def read(self, path: str) -> Array:
        array = self.manifest.arrays[path]
        rows = np.empty((array.rows, *array.row_shape), array.dtype)
        for number in range(array.num_shards):
            piece = rows[number * array.shard_rows :][: array.shard_rows]
            self._open_shard(array, number).read_into(as_bytes(piece), 0)
        return rows

    def lines(self, path: str) -> list[Any]:
        return parse_lines(self.root / path, self.read(path))

    @cached
    def ends(self) -> Array:
        return self.read(layout.ENDS)

    @cached
    def lengths(self) -> Array:
        lengths = np.diff(self.ends, prepend=0)
        if self.ends[-1] != self.manifest.num_steps or lengths.min() < 1:
            cause = "the episode index does not rise to the step count"
            raise damaged_store(self.root / layout.ENDS, cause)
        return lengths

    @cached
    def returns(self) -> Array:
        return self.read(layout.RETURNS)

    @cached
    def endings(self) -> Array:
        return self.read(layout.ENDINGS)

    @cached
    def has_final(self) -> Array:
        return self.read(layout.HAS_FINAL)

    @cached
    def checksums(self) -> Array:
        """A column for each field, in the manifest's order."""
        return self.read(layout.CHECKSUMS)

    @cached
    def metadata_ends(self) -> Array:
        return self.read(layout.METADATA_ENDS)

    @cached
    def description(self) -> Description:
        *_, newest = {}, *self._lines_if_any(layout.DESCRIPTIONS)
        return Description(newest.get("metadata", {}), newest.get("names", {}))

    @cached
    def added_fields(self) -> list[str]:
        """Those that `add_field` made, oldest first."""
        return self._lines_if_any(layout.ADDED_FIELDS)

    def _lines_if_any(self, path: str) -> list[Any]:
        return self.lines(path) if path in self.manifest.arrays else []

    @cached
    def ids(self) -> list[str]:
        ids = self.lines(layout.IDS)
        if len(ids) != self.manifest.num_episodes:
            raise damaged_store(self.root / layout.IDS, "it does not have an id for each episode")
        return ids


def checked_tables(
    root: Path, manifest: Manifest, root_of: Callable[[ArraySpec, int], Path] | None = None
) -> Tables:
    """Tables whose bytes are held to their checksums, for a caller who builds on them."""

    def checked(array: ArraySpec, number: int) -> Shard:
        shard = Shard(root_of(array, number) if root_of else root, array, manifest.store_id, number)
        shard.check()
        return shard

    return Tables(root, manifest, checked)

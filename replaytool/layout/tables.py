"""Reading a store's small arrays, called tables, which are loaded into memory whole.

Most tables have one row for each episode, such as its end position or its return. Those whose names
end in `.jsonl` are uint8 arrays that hold text, with one JSON value on each line. The reader, the
writer and `verify` all read them through `Tables`.
"""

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
from replaytool.urls import Location


def format_line(value: Any) -> bytes:
    """Return a value as one line of a `.jsonl` array."""
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def parse_lines(path: Location, text: Array) -> list[Any]:
    """Return the values in the bytes of a `.jsonl` array. `path` names the array in errors."""
    try:
        values: list[Any] = json.loads(b"[" + text[:-1].tobytes().replace(b"\n", b",") + b"]")
    except ValueError as error:
        raise damaged_store(path, "the array does not hold valid JSON lines") from error
    return values


class Tables:
    """The tables of one store. Each property reads its table on first use, and then keeps it.

    A caller can pass `open_shard` to read shard files from another folder, or to check them first.
    """

    def __init__(
        self,
        root: Location,
        manifest: Manifest,
        open_shard: Callable[[ArraySpec, int], Shard] | None = None,
    ) -> None:
        self.root = root
        self.manifest = manifest
        self._open_shard = open_shard or (lambda array, n: Shard(root, array, manifest.store_id, n))

    def read(self, path: str) -> Array:
        """Return all the rows of the array at `path`, which must be uncompressed."""
        array = self.manifest.arrays[path]
        rows = np.empty((array.rows, *array.row_shape), array.dtype)
        for number in range(array.num_shards):
            piece = rows[number * array.shard_rows :][: array.shard_rows]
            self._open_shard(array, number).read_into(as_bytes(piece), 0)
        return rows

    def lines(self, path: str) -> list[Any]:
        """Return the values in the `.jsonl` array at `path`."""
        return parse_lines(self.root / path, self.read(path))

    @cached
    def ends(self) -> Array:
        """The index one past each episode's last step."""
        return self.read(layout.ENDS)

    @cached
    def lengths(self) -> Array:
        """The number of steps in each episode."""
        lengths = np.diff(self.ends, prepend=0)
        if self.ends[-1] != self.manifest.num_steps or lengths.min() < 1:
            cause = "the episodes' end positions do not increase to the store's number of steps"
            raise damaged_store(self.root / layout.ENDS, cause)
        return lengths

    @cached
    def returns(self) -> Array:
        """The sum of each episode's rewards."""
        return self.read(layout.RETURNS)

    @cached
    def endings(self) -> Array:
        """How each episode ended: `UNFINISHED`, `TERMINATED` or `TRUNCATED`."""
        return self.read(layout.ENDINGS)

    @cached
    def has_final(self) -> Array:
        """Whether each episode has a final observation, the one after its last action."""
        return self.read(layout.HAS_FINAL)

    @cached
    def checksums(self) -> Array:
        """A row for each episode, with a checksum for each field in the manifest's order."""
        return self.read(layout.CHECKSUMS)

    @cached
    def metadata_ends(self) -> Array:
        """The byte offset at which each episode's line of metadata ends."""
        return self.read(layout.METADATA_ENDS)

    @cached
    def description(self) -> Description:
        """The store's current description, which is the last one written."""
        descriptions = self._lines_if_any(layout.DESCRIPTIONS)
        newest = descriptions[-1] if descriptions else {}
        return Description(newest.get("metadata", {}), newest.get("names", {}))

    @cached
    def added_fields(self) -> list[str]:
        """The names of the fields that `add_field` added, oldest first."""
        return self._lines_if_any(layout.ADDED_FIELDS)

    def _lines_if_any(self, path: str) -> list[Any]:
        return self.lines(path) if path in self.manifest.arrays else []

    @cached
    def ids(self) -> list[str]:
        """The id of each episode."""
        ids = self.lines(layout.IDS)
        if len(ids) != self.manifest.num_episodes:
            cause = "the array does not have exactly one id for each episode"
            raise damaged_store(self.root / layout.IDS, cause)
        return ids


def checked_tables(
    root: Path, manifest: Manifest, root_of: Callable[[ArraySpec, int], Path] | None = None
) -> Tables:
    """Return tables that verify each shard's checksum before they read it.

    Writers use these, so that they never build on damaged data. `root_of` returns the folder that
    holds a given shard, if that may not be `root`.
    """

    def open_checked(array: ArraySpec, number: int) -> Shard:
        folder = root_of(array, number) if root_of else root
        shard = Shard(folder, array, manifest.store_id, number)
        shard.check()
        return shard

    return Tables(root, manifest, open_checked)

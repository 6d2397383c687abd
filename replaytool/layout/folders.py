"""`Folder`, the files of a store as they were at one commit, wherever they are kept.

The reader and `verify` reach a store's files only through this class. It reads a local store, and
`remote_folder` has the subclass for one that has a URL.
"""

import os
from pathlib import Path

from replaytool.layout.arrays import ArraySpec
from replaytool.layout.manifest import Manifest, read_manifest
from replaytool.layout.shards import Shard, check_files
from replaytool.lazy import cached, late_import
from replaytool.urls import Location, Url


def open_folder(
    root: Location, cache_dir: Path | None = None, cache_bytes: int | None = None
) -> "Folder":
    """Read a store's manifest, and return its folder. Only a remote one has a cache."""
    if isinstance(root, Url):
        # A local store needs none of the modules for the network, which are slow to import.
        remote = late_import("replaytool.layout.remote_folder").RemoteFolder
        folder: Folder = remote(root, cache_dir, cache_bytes)
        return folder
    return Folder(root, read_manifest(root))


class Folder:
    """The files of the store at `root`, which `manifest` lists."""

    def __init__(self, root: Location, manifest: Manifest) -> None:
        self.root = root
        self.manifest = manifest

    def open(self, array: ArraySpec, number: int) -> Shard:
        """Return one shard of an array."""
        return Shard(self.root, array, self.manifest.store_id, number)

    def check_sizes(self) -> None:
        """Raise an error if a file is missing or has the wrong size, if that is quick to see."""
        _ = self.array_bytes

    @cached
    def array_bytes(self) -> dict[str, int]:
        """The total size of each array's shards, by the array's path."""
        arrays = self.manifest.arrays.items()
        store_id = self.manifest.store_id
        return {path: check_files(Path(self.root), array, store_id) for path, array in arrays}

    def latest_manifest(self) -> Manifest:
        """Return the manifest that is there now, which a writer may have replaced."""
        return read_manifest(Path(self.root))

    def read(self, name: str, limit: int) -> bytes:
        """Return up to `limit` bytes of a small file, or raise an `OSError`."""
        with open(self.root / name, "rb") as file:
            return file.read(limit)

    def file_names(self) -> list[str]:
        """Return the relative path of every file that is there, even of those that are stray."""
        return [
            Path(folder, name).relative_to(self.root).as_posix()
            for folder, _, names in os.walk(Path(self.root))
            for name in names
        ]

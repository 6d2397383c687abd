"""`RemoteFolder`, which reads the files of a store that has a URL through a cache on local disk.

Whole shards are fetched, because a request costs far more than decoding a frame does. A shard
enters the cache only if it matches its checksum and its stamp, and the store's manifest is still
the same. Its name there depends on that manifest, so two states of a store are never mixed.
"""

import hashlib
import json
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeAlias

from replaytool import system
from replaytool.errors import (
    DamagedStoreError,
    NotFoundError,
    RemoteError,
    ReplayWarning,
    UnreachableError,
    damaged_store,
)
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.folders import Folder
from replaytool.layout.manifest import METADATA, Manifest, manifest_in
from replaytool.layout.shards import Shard, footer_bytes
from replaytool.lazy import cached
from replaytool.remote import transfers
from replaytool.remote.cache import Cache
from replaytool.urls import Url

ShardId: TypeAlias = tuple[str, int]  # an array's path, and a shard's number in it

_INDEX = (layout.ENDS, layout.ENDINGS, layout.HAS_FINAL, layout.DESCRIPTIONS)
_MAX_OPEN_ATTEMPTS = 8


class Holder(Protocol):
    """Something that keeps cached files open or mapped, so that evicting them frees no space."""

    def release(self) -> None: ...


class RemoteFolder(Folder):
    """The files of a remote store. Creating one fetches the manifest and the episode index.

    Attributes:
        holders: What is told to let go of its files before others are fetched.
        has_warned: Whether the user has been told that the cache is too small for a shuffle.
    """

    root: Url

    def __init__(self, root: Url, cache_dir: Path | None, cache_bytes: int | None) -> None:
        self.root = root
        self.cache = Cache(cache_dir, cache_bytes)
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.has_warned = False
        self._manifest_entry = _entry_name(root.access.identity, str(root))
        self.manifest = manifest = self._first_manifest()
        state = root.access.identity, str(root), manifest.store_id, manifest.checksum
        self._prefixes = {path: _entry_name(*state, path) for path in manifest.arrays}
        categories = [field.categories for field in manifest.fields.values()]
        index = [array for path, array in manifest.arrays.items() if path in (*_INDEX, *categories)]
        self.fetch((array.path, number) for array in index for number in range(array.num_shards))

    def open(self, array: ArraySpec, number: int) -> Shard:
        shard = array.path, number
        # Another process may evict the shard before it is opened, or the disk may have damaged it.
        for _ in range(_MAX_OPEN_ATTEMPTS):
            self.fetch([shard])
            with suppress(DamagedStoreError):
                return self._open_copy(shard, self.cache.path(self._entry(shard)))
            self.cache.discard(self._entry(shard))
        raise RemoteError(
            f"{self._url(shard)}: the file leaves the cache before it can be read",
            remedy="Pass a larger cache_bytes, or give each process a cache_dir of its own",
        )

    def is_cached(self, shard: ShardId) -> bool:
        """Return whether a shard is in the cache, and count it as used."""
        return self.cache.use(self._entry(shard))

    def fetch(self, shards: Iterable[ShardId]) -> None:
        """Bring these shards into the cache at the same time, or as many of the first as fit."""
        missing = {self._entry(shard): shard for shard in shards if not self.is_cached(shard)}
        if not missing:
            return
        for holder in list(self.holders):
            holder.release()
        self.cache.use(self._manifest_entry)

        def download(parts: Mapping[str, Path]) -> None:
            by_url = {self._url(missing[name]): missing[name] for name in parts}
            paths = dict(zip(by_url, parts.values(), strict=True))

            def finish(url: Url, path: Path) -> None:
                self._open_copy(by_url[url], str(path)).check()
                system.sync_file(path)  # so that a power cut cannot leave an entry with holes

            try:
                transfers.download(paths, finish)
            except DamagedStoreError:  # the damage may have been done on the way
                transfers.download(paths, finish)
            self._check_unchanged()

        try:
            sizes = self.sizes(missing.values())
            self.cache.fill(dict(zip(missing, sizes, strict=True)), download)
        except (DamagedStoreError, NotFoundError) as error:
            self._check_unchanged()
            if isinstance(error, DamagedStoreError):
                raise
            raise _missing_shard(error) from None

    def sizes(self, shards: Iterable[ShardId]) -> list[int]:
        """Return the size of each shard's file. Only a compressed one needs a request."""
        sizes = {shard: self._known_size(shard) for shard in shards}
        unknown = [shard for shard, size in sizes.items() if size is None]
        stamps = dict(zip(unknown, transfers.stamps(list(map(self._url, unknown))), strict=True))
        return [size or stamps[shard].size for shard, size in sizes.items()]

    def check_sizes(self) -> None:
        """Do nothing, because that would take requests. Each shard is checked when it arrives."""

    @cached
    def array_bytes(self) -> dict[str, int]:
        arrays = self.manifest.arrays
        listed = {}
        if not self.root.is_http and not all(array.codec.is_plain for array in arrays.values()):
            listed = transfers.listing(self.root)  # one request for a thousand files
        totals = {}
        for path, array in arrays.items():
            names = [f"{path}/{array.shard_name(number)}" for number in range(array.num_shards)]
            try:
                rest = self.sizes((path, n) for n, name in enumerate(names) if name not in listed)
            except NotFoundError as error:
                raise _missing_shard(error) from None
            totals[path] = sum(listed[name].size for name in names if name in listed) + sum(rest)
        return totals

    def latest_manifest(self) -> Manifest:
        return self._parse(self._read_manifest())

    def read(self, name: str, limit: int) -> bytes:
        return transfers.read(self.root / name)[:limit]

    def file_names(self) -> list[str]:
        return [] if self.root.is_http else list(transfers.listing(self.root))

    def _first_manifest(self) -> Manifest:
        """Return the server's manifest and keep a copy, or use that copy if there is no server."""
        name = self._manifest_entry
        saved = None
        with suppress(OSError):
            saved = Path(self.cache.path(name)).read_bytes()
        try:
            data = self._read_manifest(retries=1 if saved else None)
        except UnreachableError as error:
            if not saved:
                raise
            text = (
                f"{error.cause}. The store was opened as it was when it was last read, and only "
                "what is in the cache is available."
            )
            warnings.warn(ReplayWarning(text, code="store-offline"), stacklevel=6)
            return self._parse(saved)
        manifest = self._parse(data)
        if data != saved:

            def write(parts: Mapping[str, Path]) -> None:
                parts[name].write_bytes(data)

            self.cache.discard(name)
            self.cache.fill({name: len(data)}, write)
        return manifest

    def _read_manifest(self, retries: int | None = None) -> bytes:
        try:
            return transfers.read(self.root / METADATA, retries)
        except NotFoundError:
            raise NotFoundError(
                f"{self.root}: there is no such store, or its upload is not finished",
                remedy="Check the URL, or create the store with `replaytool convert`",
            ) from None

    def _parse(self, data: bytes) -> Manifest:
        try:
            node = json.loads(data)
        except (ValueError, RecursionError):
            raise DamagedStoreError(
                f"{self.root / METADATA}: the file is not valid JSON",
                remedy="Check that the URL leads to a store, and not to a page for logging in",
            ) from None
        return manifest_in(node, self.root / METADATA)

    def _check_unchanged(self) -> None:
        with suppress(NotFoundError):
            if self.latest_manifest() == self.manifest:
                return
        raise RemoteError(
            f"{self.root}: the store was changed, replaced or deleted after it was opened",
            remedy="Open it again",
        )

    def _known_size(self, shard: ShardId) -> int | None:
        array = self.manifest.arrays[shard[0]]
        if array.codec.is_plain:
            return array.padded_bytes(array.rows_in_shard(shard[1])) + footer_bytes(array)
        with suppress(OSError):
            return os.path.getsize(self.cache.path(self._entry(shard)))
        return None

    def _open_copy(self, shard: ShardId, file: str) -> Shard:
        array = self.manifest.arrays[shard[0]]
        return Shard(self.root, array, self.manifest.store_id, shard[1], file)

    def _entry(self, shard: ShardId) -> str:
        return f"{self._prefixes[shard[0]]}-{shard[1]}"

    def _url(self, shard: ShardId) -> Url:
        path, number = shard
        return self.root / f"{path}/{self.manifest.arrays[path].shard_name(number)}"


def _entry_name(*parts: object) -> str:
    """Return a hash, so that no name from a server ever becomes part of a local path."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def _missing_shard(error: NotFoundError) -> DamagedStoreError:
    return damaged_store(error.cause.rpartition(": ")[0], "the file is missing")

"""Publishing a store at a URL, so that readers find a whole store there or none.

A bucket cannot rename a folder. So the store is made in a local folder, and its root `zarr.json`,
without which nothing opens it, is uploaded last. Until then a marker file lies at the URL. It lists
the files that replaytool has put there or may delete, and says which store they belong to. That
lets an interrupted upload resume, and keeps it from touching anything else.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from replaytool.errors import (
    ArgumentError,
    DamagedStoreError,
    ExistsError,
    NotFoundError,
    RemoteError,
)
from replaytool.layout.manifest import METADATA, is_store, manifest_in, read_manifest
from replaytool.layout.names import is_inside
from replaytool.remote import transfers
from replaytool.remote.cache import default_folder
from replaytool.remote.transfers import Stamp
from replaytool.store import disk
from replaytool.urls import Url

_MARKER = ".replaytool-upload"


class _Present(NamedTuple):
    """What is at the URL: all its files, those that are replaytool's, and their store's id."""

    files: Mapping[str, Stamp]
    owned: Collection[str] = ()
    store_id: str | None = None


class Upload:
    """The upload of one store. Creating it checks that the URL may be written to.

    Attributes:
        staged: The local path at which to make the store. It is the same in every run.
    """

    def __init__(self, url: Url, overwrite: bool, append: bool) -> None:
        self._url = url
        self._overwrite = overwrite
        if append:
            raise ArgumentError(
                f"{url}: a remote store cannot be appended to, because a bucket can neither lock "
                "it nor change several files at once",
                remedy="Convert the store and the new replays together into another URL, or "
                "append to a local copy and upload that with --overwrite",
            )
        if url.is_http or url.protocol == "hf":
            raise ArgumentError(
                f"{url}: a store cannot be written over {url.protocol}",
                remedy="Convert to a local folder, and upload that with the server's own tools",
            )
        if url.access.query:
            raise ArgumentError(
                f"{url}: a store cannot be written to a URL that has a '?'",
                remedy="Choose another name, and pass any credentials as storage options",
            )
        name = hashlib.blake2b(url.access.identity.encode(), digest_size=8).hexdigest()
        self.staged = default_folder() / "uploads" / name / "store.zarr"
        self._survey()

    def send(self, on_progress: Callable[[float], None]) -> None:
        """Upload whatever the URL lacks of the staged store, in place of any older one."""
        url = self._url
        manifest = read_manifest(self.staged)
        sizes = {name: (self.staged / name).stat().st_size for name in manifest.file_names()}
        present = self._survey()
        if present.store_id != manifest.store_id:
            if present.owned:
                # An old file could be mistaken for a new one of the same size, so all go first.
                self._write_marker(None, present.owned)
                transfers.delete([url / METADATA])
                transfers.delete([url / name for name in present.owned])
            self._write_marker(manifest.store_id, sizes)
            present = _Present({})
        missing = _missing(sizes, present.files)
        total = sum(sizes.values())
        done = total - sum(sizes[name] for name in missing)

        def advance(path: Path) -> None:
            nonlocal done
            done += path.stat().st_size
            on_progress(done / total)

        paths = {url / name: self.staged / name for name in missing if name != METADATA}
        transfers.upload(paths, advance)
        present = self._survey()
        if present.store_id != manifest.store_id or _missing(sizes, present.files) - {METADATA}:
            raise RemoteError(
                f"{url}: something else changed the files there during the upload, so the store "
                "was not published",
                remedy="Make sure that only one program writes to this URL, and try again",
            )
        transfers.upload({url / METADATA: self.staged / METADATA}, advance)
        transfers.delete([url / _MARKER])

    def clean_up(self) -> None:
        """Delete the staged store, once it has been sent."""
        disk.remove(self.staged)
        with suppress(OSError):
            self.staged.parent.rmdir()

    def _survey(self) -> _Present:
        """Return what is at the URL, or raise an error if it may not be replaced."""
        url = self._url
        try:
            files = transfers.listing(url)
        except NotFoundError:
            files = {}
        if not files:
            return _Present({})
        store_id = None
        owned: list[str] = []
        try:
            if _MARKER in files:
                marker = json.loads(transfers.read(url / _MARKER))
                store_id, owned = marker["store_id"], list(marker["files"])
            if METADATA in files:
                manifest = manifest_in(json.loads(transfers.read(url / METADATA)), url / METADATA)
                store_id, owned = manifest.store_id, [*owned, *manifest.file_names()]
        except (DamagedStoreError, KeyError, TypeError, ValueError):
            owned = []
        if not owned:
            raise ExistsError(
                f"{url}: there are files here that are not an intact replaytool store, so they "
                "were left unchanged",
                remedy="Choose another URL, or remove them yourself",
            )
        is_staged = is_store(self.staged) and read_manifest(self.staged).store_id == store_id
        if METADATA in files and not self._overwrite and not is_staged:
            raise ExistsError(
                f"{url}: a store already exists here",
                remedy="Pass --overwrite to replace it (overwrite=True in Python), or choose "
                "another URL",
            )
        return _Present(files, set(filter(is_inside, files.keys() & owned)), store_id)

    def _write_marker(self, store_id: str | None, names: Collection[str]) -> None:
        # The root is always listed, so that the list is never empty.
        marker = {"store_id": store_id, "files": sorted({*names, METADATA})}
        local = self.staged.with_name(_MARKER)
        disk.put(local, json.dumps(marker).encode(), local.parent, sync=False)
        try:
            transfers.upload({self._url / _MARKER: local})
        finally:
            disk.remove(local)


def _missing(sizes: Mapping[str, int], present: Mapping[str, Stamp]) -> set[str]:
    return {
        name for name, size in sizes.items() if name not in present or present[name].size != size
    }

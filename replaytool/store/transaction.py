"""Changing a store without readers seeing it, and then publishing the change in one step.

Conversions, writers and `add_field` each hold one `Transaction`. Its work happens in a hidden work
folder beside the store, `.NAME.partial`. Files there are "staged", and those at the store's own
path are "published". The work folder holds:

    lock       The file that keeps a second writer out.
    scratch/   Spool files, and files that are still being written.
    store/     The staged files: everything for a new store, and the last shards for an append.
    old/, new/ The two stores of an overwrite, on a system that cannot swap folders in one step.
    journal    A conversion's last checkpoint. It may be discarded, because the sources remain.
    postponed  The record of "waiting episodes": recorded episodes that could not be published,
               because Windows cannot replace a file that a reader has open. They exist nowhere
               else, so the next writer must publish them or refuse to start.

The last two files share a format, but must stay separate and keep their names. A flag inside
`journal` would not protect waiting episodes: release 0.2.0 deletes a journal that it cannot resume,
along with the staged files, and a flag cannot be read from a damaged file.
"""

import json
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from replaytool.errors import ArgumentError, ExistsError, InUseError, ReplayError
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.manifest import METADATA, Manifest, is_store, read_manifest
from replaytool.layout.shards import Shard, check_files
from replaytool.layout.tables import Tables, checked_tables
from replaytool.store import disk
from replaytool.store.lock import Lock

_CHECKPOINT_FILE = "journal"
_WAITING_FILE = "postponed"


class Journal(NamedTuple):
    """A record of what an earlier run had staged, and on top of which published store.

    In a checkpoint, `progress` is whatever the conversion saved. In the record of waiting episodes,
    it is the checksum of the store that was at the path, which an overwrite is allowed to replace.
    """

    manifest: Manifest
    progress: Any
    base_checksum: int | None


def work_folder(path: Path) -> Path:
    """Return the hidden folder beside a store in which changes to it are prepared."""
    return path.with_name(f".{path.name}.partial")


def has_waiting_episodes(path: Path) -> bool:
    """Return whether the store's work folder holds recorded episodes that await publishing."""
    return (work_folder(path) / _WAITING_FILE).exists()


def check_output(path: Path, overwrite: bool, append: bool) -> bool:
    """Return whether a store exists at `path`, or raise an error if it may not be written."""
    if overwrite and append:
        raise ArgumentError(
            "A store cannot be both overwritten and appended to. Pass only one of --overwrite and "
            "--append (overwrite=True and append=True in Python)."
        )
    if os.path.ismount(path) or path == Path.cwd():
        what = "a mount point" if os.path.ismount(path) else "the current directory"
        raise ExistsError(
            f"{path}: this folder is {what}, so a store cannot replace it. "
            "Give the path of a new folder inside it."
        )
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return False
    if not is_store(path):
        raise ExistsError(
            f"{path}: this path exists and is not a replaytool store, so it was left unchanged. "
            "Choose another output path, or remove this one yourself."
        )
    if not (overwrite or append):
        raise ExistsError(
            f"{path}: a store already exists here. Pass --append to add to it or --overwrite to "
            "replace it (append=True or overwrite=True in Python), or choose another output path."
        )
    return True


class Transaction:
    """One writer's exclusive access to a store, and the changes that it has staged.

    Creating a transaction takes the store's lock, and completes whatever an earlier writer left
    half published. The caller then calls `begin`, stages shards through `Staging`, calls `commit`
    any number of times, and must finally call `close`.

    Attributes:
        path: The store's path.
        scratch: The folder for temporary files.
        base: The manifest of the published store that is being extended. It is None for a new store
            or an overwrite, until the first commit.
        manifest: The manifest of the store including the staged changes, or None if it is empty.
    """

    def __init__(self, path: Path, overwrite: bool, append: bool) -> None:
        self.path = path
        self._overwrite = overwrite
        self._append = append
        if not path.name:  # a root folder has no work folder beside it, so refuse it now
            check_output(path, overwrite, append)
        work = work_folder(path)
        self.scratch = work / "scratch"
        self._staged = work / "store"
        self._old_store = work / "old"
        self._new_store = work / "new"
        self._checkpoint_file = work / _CHECKPOINT_FILE
        self._waiting_file = work / _WAITING_FILE
        self._lock = Lock(work, path)
        self.base: Manifest | None = None
        self.manifest: Manifest | None = None
        try:
            self._recover()
        except BaseException:
            self._lock.release()
            raise

    def _recover(self) -> None:
        """Repair an overwrite that died between two renames, and publish waiting episodes."""
        if self._old_store.exists() and not os.path.lexists(self.path):
            disk.rename(self._old_store, self.path)
        if self._new_store.exists():
            self._replace_in_place()
        if has_waiting_episodes(self.path):
            self._publish_waiting_episodes()

    def commit_or_postpone(self) -> None:
        """Commit, or record the staged episodes as waiting if a reader prevents it.

        In that case `InUseError` is raised, and this writer or the next one publishes them later.
        """
        if has_waiting_episodes(self.path):
            # The record must describe whatever the commit below publishes, in case we then die.
            self._record_waiting_episodes()
        try:
            self.commit()
        except InUseError:
            self._record_waiting_episodes()
            raise
        if has_waiting_episodes(self.path):
            disk.remove(self._waiting_file)

    def _record_waiting_episodes(self) -> None:
        self._write_journal(self._waiting_file, _checksum_of(self.path))

    def _publish_waiting_episodes(self) -> None:
        """Commit the episodes that an earlier writer left waiting.

        Any doubt is an error that leaves them in place, because they exist nowhere else.
        """
        journal = _read_journal(self._waiting_file)
        if journal is None:
            raise self._cannot_publish(
                f"the file {_WAITING_FILE!r} that describes them cannot be read",
                "Check that file's permissions, or restore it from a copy",
            )
        overwrite = self._overwrite
        if not self.is_published(journal.manifest):
            # An overwrite's `base_checksum` is None, so the old store is allowed to be gone.
            if _checksum_of(self.path) not in (journal.progress, journal.base_checksum):
                raise self._cannot_publish(
                    "the store that they were recorded for has changed",
                    f"Put the original store back at {self.path}",
                )
            self.base = None if journal.base_checksum is None else read_manifest(self.path)
            try:
                self._check_staged(journal.manifest)
            except ReplayError as error:
                raise self._cannot_publish(
                    f"one of their files cannot be used ({error.cause.rstrip('.')})",
                    "Restore that file",
                ) from error
            self.manifest = journal.manifest
            self._overwrite = True
            self.commit()
        self.base = None
        self.manifest = None
        self._overwrite = overwrite
        disk.remove(self._waiting_file)

    def _cannot_publish(self, reason: str, fix: str) -> ReplayError:
        return ReplayError(
            f"{self._waiting_file.parent}: recorded episodes are waiting in this folder to be "
            f"committed, but {reason}",
            remedy=f"{fix}, then try again. To discard the episodes instead, delete this folder",
        )

    @property
    def has_work(self) -> bool:
        """Whether the work folder holds anything that a later run could reuse."""
        return self._checkpoint_file.exists() or (
            self.scratch.is_dir() and any(self.scratch.iterdir())
        )

    def begin(self) -> None:
        """Check that the output may be written and, for an append, load the published store."""
        if check_output(self.path, self._overwrite, self._append) and self._append:
            self.base = self.manifest = read_manifest(self.path)
            for array in self.base.arrays.values():
                check_files(self.path, array, self.base.store_id)
        with disk.writing(self.scratch):
            self.scratch.mkdir(exist_ok=True)

    def checkpoint(self, progress: Any) -> None:
        """Save the staged manifest and the caller's progress, so that a later run can resume."""
        self._write_journal(self._checkpoint_file, progress)

    def _write_journal(self, path: Path, progress: Any) -> None:
        record = {
            "base": self.base.checksum if self.base else None,
            "manifest": self.manifest.to_json() if self.manifest else None,
            "progress": progress,
        }
        disk.put(path, json.dumps(record).encode(), self.scratch)
        disk.sync_folders(path.parent)

    def journal(self) -> Journal | None:
        """Return an earlier run's last checkpoint, or None if there is no readable one."""
        return _read_journal(self._checkpoint_file)

    def resume(self, journal: Journal) -> bool:
        """Continue from a checkpoint, and return whether that was possible.

        It is possible if the published store is unchanged and all the staged shards still exist.
        """
        base_checksum = self.base.checksum if self.base else None
        if journal.base_checksum != base_checksum:
            return False
        try:
            self._check_staged(journal.manifest)
        except ReplayError:
            return False
        self.manifest = journal.manifest
        return True

    def _check_staged(self, manifest: Manifest) -> None:
        """Raise an error unless every shard that `manifest` adds or extends can be opened."""
        for array in manifest.arrays.values():
            old_rows = _rows_of(self.base, array.path)
            for number in range(old_rows // array.shard_rows, array.num_shards):
                Shard(self.root_of(array, number), array, manifest.store_id, number)

    def forget(self, spools_too: bool = False) -> None:
        """Delete the checkpoint and the staged files and, with `spools_too`, the scratch files."""
        spools = list(self.scratch.iterdir()) if spools_too else []
        for path in (self._checkpoint_file, self._staged, self._old_store, *spools):
            disk.remove(path)
        self.manifest = self.base

    def tables(self) -> Tables:
        """Return the tables of the store, including the staged changes."""
        manifest = self.manifest
        assert manifest is not None
        # Until something is staged or resumed, the work folder may hold another run's files.
        is_published = manifest is self.base
        return checked_tables(self.path, manifest, None if is_published else self.root_of)

    def adopt(self, shards: Mapping[str, Path]) -> None:
        """Move finished shard files into the staged store. The keys are their paths within it.

        Workers write shards under random names, and only the lock's holder gives them their real
        ones. A worker that outlives its run therefore cannot damage a store.
        """
        for name, written in shards.items():
            disk.rename(written, self._staged / name)
        disk.sync_folders(self._staged, shards)

    def link_published_files(self, new: Collection[str], dropped: Collection[str]) -> None:
        """Hard-link the published files into the staged store, so that it can replace them.

        Of the arrays that are already staged, only the `new` ones are kept. Published arrays that
        are in `new` or `dropped` are not linked.
        """
        assert self.manifest is not None
        for path in self.manifest.arrays.keys() - new:
            disk.remove(self._staged / path)
        for folder, subfolders, names in os.walk(self.path):
            if links := [name for name in subfolders if Path(folder, name).is_symlink()]:
                raise ReplayError(
                    f"{Path(folder, links[0])}: this folder is a symbolic link, so the store "
                    "cannot be replaced in one step",
                    remedy="Replace the link with the folder that it points to, then try again",
                )
            relative = Path(folder).relative_to(self.path)
            if relative.as_posix() not in {*new, *dropped}:
                for name in names:
                    disk.link(self.path / relative / name, self._staged / relative / name)
            if (self._staged / relative).exists():
                shutil.copymode(folder, self._staged / relative)

    def root_of(self, array: ArraySpec, number: int) -> Path:
        """Return the root, staged or published, that has the newest copy of a shard."""
        staged = (self._staged / array.path / array.shard_name(number)).exists()
        return self._staged if staged or self.base is None else self.path

    def commit(self) -> None:
        """Publish the staged store. It is safe to call again after a failure."""
        manifest = self.manifest
        if manifest is None or manifest == self.base:
            return
        if self.base is not None:
            self._publish_additions(manifest, self.base)
        elif not self.is_published(manifest):
            self._publish_whole(manifest)
        disk.sync_folders(self.path.parent)
        if self.base is None:
            disk.remove(self._staged)  # after a swap, this is the old store
            with suppress(InUseError):  # `close` tries again
                disk.remove(self._old_store)
        self.base = manifest

    def is_published(self, manifest: Manifest) -> bool:
        """Return whether the store at the path has exactly this manifest."""
        try:
            return read_manifest(self.path) == manifest
        except ReplayError:
            return False

    def _publish_whole(self, manifest: Manifest) -> None:
        """Complete the staged store's metadata, and move it into place over any old store."""
        files = manifest.metadata_files()
        for name, content in files.items():
            disk.put(self._staged / name, content, self.scratch)
        for array in manifest.arrays.values():
            _remove_surplus_shards(self._staged, array)
        disk.sync_folders(self._staged, files)
        if not check_output(self.path, self._overwrite, append=False):
            disk.rename(self._staged, self.path)
        elif not disk.exchange(self._staged, self.path):
            self._replace_by_renames()

    def _replace_by_renames(self) -> None:
        """Replace the old store on a system that cannot swap two folders in one step."""
        disk.remove(self._old_store)
        if not disk.move_folder(self.path, self._old_store):
            # From this rename on, the overwrite is completed by whichever run comes next.
            disk.rename(self._staged, self._new_store)
            disk.sync_folders(self._new_store.parent)
            self._replace_in_place()
            return
        try:
            disk.rename(self._staged, self.path)
        except BaseException:
            disk.rename(self._old_store, self.path)
            raise

    def _replace_in_place(self) -> None:
        """Delete an old store that cannot be moved, and put the new one at its path.

        The old root `zarr.json` is deleted last, so that after a crash the remains are still
        recognised as a store, and not mistaken for a user's own folder.
        """
        if check_output(self.path, overwrite=True, append=False):
            for path in sorted(self.path.iterdir(), key=lambda path: path.name == METADATA):
                disk.remove(path)
        disk.remove(self.path)
        disk.rename(self._new_store, self.path)

    def _publish_additions(self, manifest: Manifest, base: Manifest) -> None:
        """Move an append's shards into the published store, and then replace its manifest.

        Until that last step, the new rows are beyond the manifest's counts, so readers ignore them.
        """
        files = manifest.metadata_files()
        committed = base.metadata_files()
        changed = []
        for path, array in manifest.arrays.items():
            metadata = f"{path}/{METADATA}"
            old_rows = _rows_of(base, path)
            # An append that died may have left a length that the shards below will not have.
            if metadata in committed and (self.path / metadata).read_bytes() != committed[metadata]:
                disk.put(self.path / metadata, committed[metadata], self.scratch)
            for number in range(old_rows // array.shard_rows, array.num_shards):
                name = f"{path}/{array.shard_name(number)}"
                if (self._staged / name).exists():
                    disk.rename(self._staged / name, self.path / name)
            _remove_surplus_shards(self.path, array)
            if array.rows != old_rows:
                disk.put(self.path / metadata, files[metadata], self.scratch)
                changed.append(metadata)
        disk.sync_folders(self.path, changed)
        disk.put(self.path / METADATA, files[METADATA], self.scratch)
        disk.sync_folders(self.path)

    def close(self, keep_work: bool) -> None:
        """Release the lock, and delete the work files unless they are wanted or still needed.

        The checkpoint is deleted last, so that it outlives all the files that it describes.
        """
        try:
            is_between_renames = self._old_store.exists() and not os.path.lexists(self.path)
            if not (keep_work or is_between_renames or has_waiting_episodes(self.path)):
                for path in (self.scratch, self._staged, self._old_store, self._checkpoint_file):
                    disk.remove(path)
        finally:
            self._lock.release()


def _read_journal(path: Path) -> Journal | None:
    """Return the record in a checkpoint or waiting file, or None if it cannot be read."""
    try:
        record = json.loads(path.read_bytes())
        return Journal(Manifest.from_json(record["manifest"]), record["progress"], record["base"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _checksum_of(path: Path) -> int | None:
    """Return the manifest checksum of the store at `path`, or None if there is no store."""
    return read_manifest(path).checksum if is_store(path) else None


def _rows_of(manifest: Manifest | None, path: str) -> int:
    """Return the length of an array, or 0 if there is no manifest or it lacks the array."""
    return manifest.arrays[path].rows if manifest and path in manifest.arrays else 0


def _remove_surplus_shards(root: Path, array: ArraySpec) -> None:
    """Delete the shards that a crashed run left beyond the end of an array.

    The last goes first, so that an interruption leaves no gap that would hide the rest.
    """
    stop = array.num_shards
    while (root / array.path / array.shard_name(stop)).exists():
        stop += 1
    for number in reversed(range(array.num_shards, stop)):
        disk.remove(root / array.path / array.shard_name(number))

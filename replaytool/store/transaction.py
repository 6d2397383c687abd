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
    return path.with_name(f".{path.name}.partial")


def postponement(path: Path) -> Path:
    """The file that exists while recorded episodes wait for a store's readers to let go."""
    return work_folder(path) / _WAITING_FILE


def has_waiting_episodes(path: Path) -> bool:
    """Return whether the store's work folder holds recorded episodes that await publishing."""
    return (work_folder(path) / _WAITING_FILE).exists()


def check_output(path: Path, overwrite: bool, append: bool) -> bool:
    """Refuse an output that may not be written. Returns whether a store is there."""
    if overwrite and append:
        raise ArgumentError("Overwriting and appending exclude each other. Choose one.")
    if os.path.ismount(path) or path == Path.cwd():
        raise ExistsError(f"{path}: this folder cannot be replaced. Name a new folder inside it.")
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return False
    if not is_store(path):
        raise ExistsError(
            f"{path}: exists and is not a replaytool store, so it is left alone. "
            "Choose another output, or remove it yourself."
        )
    if not (overwrite or append):
        raise ExistsError(
            f"{path}: a store is already there. Pass --overwrite or --append "
            "(overwrite=True or append=True), or choose another output."
        )
    return True


class Transaction:
    """Holds a store's lock. `manifest` is the store as staged, and `base` as published."""

    def __init__(self, path: Path, overwrite: bool, append: bool) -> None:
        self.path = path
        self._overwrite, self._append = overwrite, append
        if not path.name:
            check_output(path, overwrite, append)
        work = work_folder(path)
        self.scratch = work / "scratch"
        self._staged = work / "store"
        self._aside = work / "old"
        self._successor = work / "new"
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
        """Settle an overwrite that died between two renames, and a commit that was postponed."""
        if self._aside.exists() and not os.path.lexists(self.path):
            disk.rename(self._aside, self.path)
        if self._successor.exists():
            self._replace_in_place()
        if has_waiting_episodes(self.path):
            self._publish_waiting_episodes()

    def commit_or_postpone(self) -> None:
        """If a reader is in the way, the staged store is kept for this writer or the next."""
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
        self._record(self._waiting_file, _checksum_of(self.path))

    def _publish_waiting_episodes(self) -> None:
        """Any doubt is an error, since these episodes exist nowhere else."""
        journal, overwrite = _read_journal(self._waiting_file), self._overwrite
        if not (journal and self.is_published(journal.manifest)):
            if not journal:
                raise self._stranded("their record cannot be read")
            # An overwrite may also find that the store it would have replaced is gone.
            if _checksum_of(self.path) not in (journal.progress, journal.base_checksum):
                raise self._stranded("the store that they were meant for has changed")
            self.base = None if journal.base_checksum is None else read_manifest(self.path)
            try:
                self._check_staged(journal.manifest)
            except ReplayError as error:
                raise self._stranded(error.cause.rstrip(".")) from error
            self.manifest, self._overwrite = journal.manifest, True
            self.commit()
        self.base, self.manifest, self._overwrite = None, None, overwrite
        disk.remove(self._waiting_file)

    def _stranded(self, reason: str) -> ReplayError:
        return ReplayError(
            f"{self._waiting_file.parent}: recorded episodes wait here, but {reason}",
            remedy="Mend that and run again, or delete this folder to give them up",
        )

    @property
    def has_work(self) -> bool:
        """Whether anything is here that a later run could use."""
        return self._checkpoint_file.exists() or (
            self.scratch.is_dir() and any(self.scratch.iterdir())
        )

    def begin(self) -> None:
        """Check the output, and take the published store as the starting point of an append."""
        if check_output(self.path, self._overwrite, self._append) and self._append:
            self.base = self.manifest = read_manifest(self.path)
            for array in self.base.arrays.values():
                check_files(self.path, array, self.base.store_id)
        with disk.writing(self.scratch):
            self.scratch.mkdir(exist_ok=True)

    def checkpoint(self, progress: Any) -> None:
        """Record the staged store with the caller's progress, for `journal` to find."""
        self._record(self._checkpoint_file, progress)

    def _record(self, path: Path, progress: Any) -> None:
        record = {
            "base": self.base and self.base.checksum,
            "manifest": self.manifest and self.manifest.to_json(),
            "progress": progress,
        }
        disk.put(path, json.dumps(record).encode(), self.scratch)
        disk.sync_folders(path.parent)

    def journal(self) -> Journal | None:
        return _read_journal(self._checkpoint_file)

    def resume(self, journal: Journal) -> bool:
        """Carry on from a journal, if its base and all its files are still there."""
        if journal.base_checksum != (self.base and self.base.checksum):
            return False
        try:
            self._check_staged(journal.manifest)
        except ReplayError:
            return False
        self.manifest = journal.manifest
        return True

    def _check_staged(self, manifest: Manifest) -> None:
        for array in manifest.arrays.values():
            old = _rows_of(self.base, array.path)
            for number in range(old // array.shard_rows, array.num_shards):
                Shard(self.root_of(array, number), array, manifest.store_id, number)

    def forget(self, spools_too: bool = False) -> None:
        """Drop whatever is staged."""
        spools = list(self.scratch.iterdir()) if spools_too else []
        for path in (self._checkpoint_file, self._staged, self._aside, *spools):
            disk.remove(path)
        self.manifest = self.base

    def tables(self) -> Tables:
        """The tables of the staged store."""
        manifest = self.manifest
        assert manifest is not None
        # Until something is staged or resumed, the work folder may hold another run's files.
        is_published = manifest is self.base

        return checked_tables(self.path, manifest, None if is_published else self.root_of)

    def adopt(self, shards: Mapping[str, Path]) -> None:
        """Stage finished files under these names.

        Only the lock's holder names shards, so a worker that outlives its run is harmless.
        """
        for name, written in shards.items():
            disk.rename(written, self._staged / name)
        disk.sync_folders(self._staged, shards)

    def take_over(self, own: Collection[str], dropped: Collection[str]) -> None:
        """Stage the published files too, beside the `own` arrays and without the `dropped` ones."""
        assert self.manifest is not None
        for path in self.manifest.arrays.keys() - own:
            disk.remove(self._staged / path)
        for folder, inside, names in os.walk(self.path):
            if linked := [name for name in inside if Path(folder, name).is_symlink()]:
                cause = (
                    f"{Path(folder, linked[0])}: is a link, so the store cannot be swapped whole"
                )
                raise ReplayError(cause, remedy="Put the folder itself there")
            if (inner := Path(folder).relative_to(self.path)).as_posix() not in {*own, *dropped}:
                for name in names:
                    disk.link(self.path / inner / name, self._staged / inner / name)
            if (self._staged / inner).exists():
                shutil.copymode(folder, self._staged / inner)

    def root_of(self, array: ArraySpec, number: int) -> Path:
        """The folder that has the newest copy of a shard."""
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
                disk.remove(self._aside)
        self.base = manifest

    def is_published(self, manifest: Manifest) -> bool:
        try:
            return read_manifest(self.path) == manifest
        except ReplayError:
            return False

    def _publish_whole(self, manifest: Manifest) -> None:
        files = manifest.metadata_files()
        for name, content in files.items():
            disk.put(self._staged / name, content, self.scratch)
        for array in manifest.arrays.values():
            _remove_surplus(self._staged, array)
        disk.sync_folders(self._staged, files)
        if not check_output(self.path, self._overwrite, append=False):
            disk.rename(self._staged, self.path)
        elif not disk.exchange(self._staged, self.path):
            self._replace_by_renames()

    def _replace_by_renames(self) -> None:
        disk.remove(self._aside)
        if not disk.move_folder(self.path, self._aside):
            # From this rename on, the overwrite is completed by whichever run comes next.
            disk.rename(self._staged, self._successor)
            disk.sync_folders(self._successor.parent)
            self._replace_in_place()
            return
        try:
            disk.rename(self._staged, self.path)
        except BaseException:
            disk.rename(self._aside, self.path)
            raise

    def _replace_in_place(self) -> None:
        """The old root goes last, so that what is left can always be told from a user's folder."""
        if check_output(self.path, overwrite=True, append=False):
            for path in sorted(self.path.iterdir(), key=lambda path: path.name == METADATA):
                disk.remove(path)
        disk.remove(self.path)
        disk.rename(self._successor, self.path)

    def _publish_additions(self, manifest: Manifest, base: Manifest) -> None:
        """Until the root is replaced, the new rows lie past the counts, where no reader looks."""
        files, committed = manifest.metadata_files(), base.metadata_files()
        changed = []
        for path, array in manifest.arrays.items():
            metadata, old = f"{path}/{METADATA}", _rows_of(base, path)
            # An append that died may have left a length that the shards below will not have.
            if metadata in committed and (self.path / metadata).read_bytes() != committed[metadata]:
                disk.put(self.path / metadata, committed[metadata], self.scratch)
            for number in range(old // array.shard_rows, array.num_shards):
                name = f"{path}/{array.shard_name(number)}"
                if (self._staged / name).exists():
                    disk.rename(self._staged / name, self.path / name)
            _remove_surplus(self.path, array)
            if array.rows != old:
                disk.put(self.path / metadata, files[metadata], self.scratch)
                changed.append(metadata)
        disk.sync_folders(self.path, changed)
        disk.put(self.path / METADATA, files[METADATA], self.scratch)
        disk.sync_folders(self.path)

    def close(self, keep_work: bool) -> None:
        """Release the lock. The journal goes last, so that it outlives all it describes."""
        try:
            is_between_renames = self._aside.exists() and not os.path.lexists(self.path)
            if not (keep_work or is_between_renames or has_waiting_episodes(self.path)):
                for path in (self.scratch, self._staged, self._aside, self._checkpoint_file):
                    disk.remove(path)
        finally:
            self._lock.release()


def _read_journal(path: Path) -> Journal | None:
    try:
        record = json.loads(path.read_bytes())
        return Journal(Manifest.from_json(record["manifest"]), record["progress"], record["base"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _checksum_of(path: Path) -> int | None:
    return read_manifest(path).checksum if is_store(path) else None


def _rows_of(manifest: Manifest | None, path: str) -> int:
    return manifest.arrays[path].rows if manifest and path in manifest.arrays else 0


def _remove_surplus(root: Path, array: ArraySpec) -> None:
    """Delete the shards that a run which died left past an array's end, last first."""
    stop = array.num_shards
    while (root / array.path / array.shard_name(stop)).exists():
        stop += 1
    for number in reversed(range(array.num_shards, stop)):
        disk.remove(root / array.path / array.shard_name(number))

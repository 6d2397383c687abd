"""The files in a replay buffer's folder: a manifest, and numbered segments.

A segment holds a run of consecutive steps in four append-only files, such as `3.steps`, `3.states`,
`3.frames` and `3.priorities`. The manifest, `buffer.json`, lists the segments with the size and
checksum of each file. Replacing it commits a checkpoint, and bytes that it does not list are
ignored, so a crash leaves the last checkpoint intact.
"""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.errors import DamagedStoreError, ReplayError, path_too_long, unreadable_file
from replaytool.layout.checksums import crc32c
from replaytool.layout.manifest import read_metadata
from replaytool.store import disk

FORMAT_VERSION = 2
MANIFEST = "buffer.json"
KINDS = ("steps", "states", "frames", "priorities")
# A file of a segment, or a temporary file that `disk.put` has not yet renamed.
_BUFFER_FILE = re.compile(rf"\d+\.({'|'.join(KINDS)})|[0-9a-f]{{16}}")


def damaged_buffer(path: Path, cause: str) -> DamagedStoreError:
    """Return the error for a damaged file of a replay buffer, with advice on how to recover."""
    remedy = (
        "Restore the replay buffer from a backup or a pickle of it. "
        "If you have neither, delete its folder to start with an empty buffer"
    )
    return DamagedStoreError(f"{path}: {cause}", remedy=remedy)


def is_own_file(name: str) -> bool:
    """Return whether a buffer may have made a file of this name, even before any checkpoint."""
    return name == "lock" or _BUFFER_FILE.fullmatch(name) is not None


class Log:
    """An append-only file, of which the first `size` bytes are valid and have the `checksum`.

    A failed append changes neither of those, so the next append overwrites whatever it left. Many
    small pieces can be added to `pending`. They can be read at once, and `flush` writes them.
    """

    fd = -1

    def __init__(self, path: Path, size: int = 0, checksum: int = 0) -> None:
        self.path = path
        self.size = size
        self.checksum = checksum
        self.pending = bytearray()
        self._is_writable = False
        self._is_unsynced = False
        if size:
            try:
                self.fd = system.open_file(path)
            except FileNotFoundError as error:
                raise path_too_long(path) or damaged_buffer(path, "the file is missing") from error
            except OSError as error:
                raise unreadable_file(path, error) from error
            if os.fstat(self.fd).st_size < size:
                raise damaged_buffer(path, "the file has been cut short")

    def __del__(self, close: Any = os.close) -> None:
        # `close` is bound early, because `os` may already be gone when the interpreter exits.
        if self.fd >= 0:
            close(self.fd)

    def flush(self) -> None:
        """Write the pending bytes."""
        if self.pending:
            self.append(bytes(self.pending))

    def append(self, data: Any) -> None:
        """Write bytes at the end. They replace any pending ones."""
        if not self._is_writable:
            read_only_fd = self.fd
            with disk.writing(self.path):
                self.fd = system.open_file(self.path, os.O_RDWR | os.O_CREAT)
            self._is_writable = True
            if read_only_fd >= 0:
                os.close(read_only_fd)
        self._is_unsynced = True
        disk.write_at(self.path, self.fd, data, self.size)
        # One assignment, so that Ctrl-C during the checksum cannot leave these out of step.
        state = self.size + len(data), crc32c(data, self.checksum), bytearray()
        self.size, self.checksum, self.pending = state

    def sync(self) -> None:
        """Flush the appended bytes to the disk."""
        if self._is_unsynced:
            with disk.writing(self.path):
                system.sync(self.fd)
            self._is_unsynced = False

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes from `offset`, without checking them."""
        if offset >= self.size:
            return bytes(self.pending[offset - self.size : offset - self.size + size])
        try:
            data = system.pread(self.fd, min(size, 1 << 30), offset) if size else b""
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if len(data) < size:
            if not data:
                raise damaged_buffer(self.path, "the file was cut short while it was being read")
            return data + self.read(offset + len(data), size - len(data))
        return data

    def read_all(self) -> bytes:
        """Return all the valid bytes, checked against the checksum."""
        data = self.read(0, self.size)
        if crc32c(data) != self.checksum:
            raise damaged_buffer(self.path, "the file does not match its checksum")
        return data


@dataclass
class Segment:
    """The files that hold one run of consecutive steps.

    Attributes:
        number: The number in the names of its files.
        row: The number of its first step.
        state: The number of its first state record.
        offset: The offset of its first frame, counted over the frames of all segments so far.
        logs: Its file of each of the `KINDS`.
    """

    number: int
    row: int
    state: int
    offset: int
    logs: dict[str, Log] = field(default_factory=dict)

    @classmethod
    def new(cls, folder: Path, number: int, row: int, state: int, offset: int) -> "Segment":
        """Return an empty segment. Its files are created when they are first appended to."""
        return cls(number, row, state, offset, {k: Log(folder / f"{number}.{k}") for k in KINDS})

    @classmethod
    def from_json(cls, folder: Path, saved: dict[str, Any]) -> "Segment":
        """Open the segment that an entry of the manifest describes."""
        number, row, state, offset = (
            int(saved[key]) for key in ("number", "row", "state", "offset")
        )
        logs = {kind: Log(folder / f"{number}.{kind}", *saved[kind]) for kind in KINDS}
        return cls(number, row, state, offset, logs)

    def following(self, row: int, state: int) -> "Segment":
        """Return an empty segment to come after this one, from this step and this state on."""
        frames = self.logs["frames"]
        return Segment.new(
            frames.path.parent, self.number + 1, row, state, self.offset + frames.size
        )

    def without_priorities(self) -> "Segment":
        """Return this segment with an empty file of priorities."""
        return replace(self, logs={**self.logs, "priorities": Log(self.logs["priorities"].path)})

    def to_json(self) -> dict[str, Any]:
        entry = {
            "number": self.number,
            "row": self.row,
            "state": self.state,
            "offset": self.offset,
        }
        return entry | {kind: [log.size, log.checksum] for kind, log in self.logs.items()}


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return a buffer's checked manifest, or None if the folder has no checkpoint."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return None
    try:
        saved = read_metadata(path)
    except DamagedStoreError as error:  # its advice is for a store
        if isinstance(error.__cause__, FileNotFoundError) or not os.path.lexists(path):
            return None  # a new run has just emptied the folder
        raise damaged_buffer(path, "the file cannot be parsed as a buffer's manifest") from error
    version = saved.get("replaytool_buffer") if isinstance(saved, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ReplayError(
            f"{path}: the buffer has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade replaytool."
        )
    if version is None or saved.pop("checksum", None) != _checksum(saved):
        raise damaged_buffer(path, "the file was not written by replaytool, or has changed since")
    return dict(saved)


def write_manifest(folder: Path, body: dict[str, Any]) -> None:
    """Commit a checkpoint by replacing the manifest. The files it lists must already be synced."""
    disk.sync_folders(folder)
    text = json.dumps(body | {"checksum": _checksum(body)})
    disk.put(folder / MANIFEST, text.encode(), folder)
    disk.sync_folders(folder)


def unused_number(folder: Path) -> int:
    """Return a segment number that is higher than that of any file in the folder."""
    numbers = (name.partition(".")[0] for name in os.listdir(folder) if "." in name)
    return max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)


def remove_all_but(folder: Path, kept: Collection[Path]) -> None:
    """Delete the buffer's segment files and temporary files, except those in `kept`.

    On Windows, a file that a reader has open is left for a later call.
    """
    for path in list(folder.iterdir()):
        if _BUFFER_FILE.fullmatch(path.name) and path not in kept and not system.file_in_use(path):
            disk.remove(path)


def _checksum(body: dict[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())

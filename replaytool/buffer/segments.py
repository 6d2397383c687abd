"""A buffer's folder: a manifest, and numbered segments of files that only grow."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.errors import ReplayError, damaged_store, missing_file, unreadable_file
from replaytool.layout.checksums import crc32c
from replaytool.layout.manifest import read_metadata
from replaytool.store import disk

FORMAT_VERSION = 1
MANIFEST = "buffer.json"
KINDS = ("steps", "states", "frames", "priorities")
_OWN_FILE = re.compile(rf"\d+\.({'|'.join(KINDS)})|[0-9a-f]{{16}}")


def is_own_file(name: str) -> bool:
    """Whether a writer may have left it, even before its first checkpoint."""
    return name == "lock" or _OWN_FILE.fullmatch(name) is not None


class Log:
    """A file of which `size` bytes count. A write that fails leaves that as it was."""

    fd = -1

    def __init__(self, path: Path, size: int = 0, checksum: int = 0) -> None:
        self.path, self.size, self.checksum = path, size, checksum
        self._is_writable = self._is_unsynced = False
        if size:
            try:
                self.fd = system.open_file(path)
            except FileNotFoundError as error:
                raise missing_file(path) from error
            except OSError as error:
                raise unreadable_file(path, error) from error
            if os.fstat(self.fd).st_size < size:
                raise damaged_store(path, "cut short")

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)

    def append(self, data: bytes) -> None:
        if not self._is_writable:
            with disk.writing(self.path):
                fd, self.fd = self.fd, system.open_file(self.path, os.O_RDWR | os.O_CREAT)
            self._is_writable = True
            if fd >= 0:
                os.close(fd)
        self._is_unsynced = True
        disk.write_at(self.path, self.fd, data, self.size)
        self.size, self.checksum = self.size + len(data), crc32c(data, self.checksum)

    def sync(self) -> None:
        if self._is_unsynced:
            with disk.writing(self.path):
                system.sync(self.fd)
            self._is_unsynced = False

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = system.pread(self.fd, min(size, 1 << 30), offset) if size else b""
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if len(data) < size:
            if not data:
                raise damaged_store(self.path, "cut short while it was being read")
            return data + self.read(offset + len(data), size - len(data))
        return data

    def whole(self) -> bytes:
        if crc32c(data := self.read(0, self.size)) != self.checksum:
            raise damaged_store(self.path, "its bytes do not match their checksum")
        return data


@dataclass
class Segment:
    """`row`, `state` and `offset` number its first step, its first state and its first byte."""

    number: int
    row: int
    state: int
    offset: int
    logs: dict[str, Log] = field(default_factory=dict)

    @classmethod
    def new(cls, folder: Path, number: int, row: int, state: int, offset: int) -> "Segment":
        return cls(number, row, state, offset, {k: Log(folder / f"{number}.{k}") for k in KINDS})

    @classmethod
    def from_json(cls, folder: Path, saved: dict[str, Any]) -> "Segment":
        number, *firsts = (int(saved[key]) for key in ("number", "row", "state", "offset"))
        logs = {kind: Log(folder / f"{number}.{kind}", *saved[kind]) for kind in KINDS}
        return cls(number, firsts[0], firsts[1], firsts[2], logs)

    def to_json(self) -> dict[str, Any]:
        firsts = {
            "number": self.number,
            "row": self.row,
            "state": self.state,
            "offset": self.offset,
        }
        return firsts | {kind: [log.size, log.checksum] for kind, log in self.logs.items()}


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not os.path.lexists(path := folder / MANIFEST):
        return None
    saved = read_metadata(path)
    version = saved.get("replaytool_buffer") if isinstance(saved, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ReplayError(
            f"{path}: the buffer has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade replaytool."
        )
    if version is None or saved.pop("checksum", None) != _checksum(saved):
        raise damaged_store(path, "not written by replaytool, or changed since")
    return dict(saved)


def write_manifest(folder: Path, body: dict[str, Any]) -> None:
    """The commit. The files that it names must be synced."""
    disk.sync_folders(folder)
    text = json.dumps(body | {"checksum": _checksum(body)})
    disk.put(folder / MANIFEST, text.encode(), folder)
    disk.sync_folders(folder)


def remove_all_but(folder: Path, kept: Collection[Path]) -> None:
    """A file that a reader holds on Windows is left for a later call."""
    for path in list(folder.iterdir()):
        if _OWN_FILE.fullmatch(path.name) and path not in kept and not system.held_file(path):
            disk.remove(path)


def _checksum(body: dict[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())

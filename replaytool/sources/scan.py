"""Listing the files of a source, without the litter that copies and downloads leave."""

import itertools
import os
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from replaytool.errors import NotFoundError, unreadable
from replaytool.sources.base import Task, bad
from replaytool.sources.files import File, natural_key, normalised

_ZARR_2_FILES = (".zarray", ".zgroup")
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".tmp", "~")
_PACKED_TARS = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")


def scan(source: Path, output: Path | None) -> tuple[list[File], list[Task]]:
    """The files in natural order with archives opened up, and a task for each broken archive."""
    if not source.exists():
        raise NotFoundError(f"{source}: no such file or folder. Check the path.")
    source = Path(os.path.abspath(source))
    root = source if source.is_dir() else source.parent
    paths = _walk(source, {output} if output else set()) if source.is_dir() else [source]
    loose = [_file(path, root) for path in paths]
    sizes = {file.location: file.size for file in loose}
    files, broken = [], []
    for file in loose:
        # A zip beside a video of the same name is a VPT world save.
        if file.suffix == ".zip" and file.location.with_suffix(".mp4") in sizes:
            continue
        try:
            members = _members(file, alone=file.path == source)
        except Exception as error:
            broken.append(Task.broken([file], error))
            continue
        files += [file] if members is None else [m for m in members if not _unpacked(m, sizes)]
    return sorted(files, key=lambda file: natural_key(file.name)), broken


def _is_litter(name: str) -> bool:
    hidden = name.startswith(".") and name not in _ZARR_2_FILES
    return hidden or name == "__MACOSX" or name.lower().endswith(_UNFINISHED)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, and each folder is entered once."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable(folder, error) from error
    for entry in entries:
        if _is_litter(entry.name) or entry.name == "lost+found":
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, seen)
        elif entry.is_file() or not os.path.exists(entry):
            yield folder / entry.name


def _file(path: Path, root: Path) -> File:
    try:
        status = path.stat()
    except OSError:
        status = path.lstat()
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    name = _undoubled(root.name, path.parts[len(root.parts) :])
    location = PurePosixPath(normalised(str(path)))
    return File(path, name, location, size, (size, status.st_mtime_ns, status.st_ctime_ns))


def _undoubled(parent: str, parts: tuple[str, ...]) -> str:
    """A relative name without the doubled folders, `x/x/`, that unzipping leaves."""
    folders = [name for name, _ in itertools.groupby([parent, *parts[:-1]])][1:]
    return normalised("/".join([*folders, parts[-1]]))


def _members(archive: File, alone: bool) -> list[File] | None:
    """The files in an archive, or None if this is no archive."""
    entries: dict[str, tuple[int, int | None]] = {}  # a name that occurs twice counts once
    if archive.location.name.lower().endswith(_PACKED_TARS) and alone:
        raise bad(archive, "a compressed tar cannot be read in place", "Unpack it first")
    if archive.suffix == ".tar":
        with tarfile.open(archive.path, "r:") as tar:
            for info in tar:
                if info.isreg() and not info.issparse():
                    entries[info.name] = info.size, info.offset_data
                elif info.islnk() and info.linkname in entries:
                    entries[info.name] = entries[info.linkname]
            if tar.offset + tarfile.BLOCKSIZE > archive.size:
                raise bad(archive, "cut off before the end of the archive")
    elif archive.suffix == ".zip":
        with zipfile.ZipFile(archive.path) as packed:
            entries = {i.filename: (i.file_size, None) for i in packed.infolist() if not i.is_dir()}
        if "config" in entries:
            return None  # a MushroomRL save, which is read as a whole
    else:
        return None
    folder = archive.location.with_suffix("")
    members = []
    for member, (size, offset) in entries.items():
        # Member names only ever become ids, but even there they should not climb.
        parts = tuple(p for p in member.replace("\\", "/").split("/") if p not in ("", ".", ".."))
        if parts and not any(map(_is_litter, parts)):
            name = _undoubled(folder.name, parts)
            name = name if alone else f"{archive.stem}/{name}"
            location = folder / normalised("/".join(parts))
            placed = replace(archive, name=name, location=location, size=size)
            members.append(replace(placed, member=member, tar_offset=offset))
    return members


def _unpacked(member: File, sizes: dict[PurePosixPath, int]) -> bool:
    """Whether the archive was unpacked beside itself, so that this member is there already."""
    folder = PurePosixPath(normalised(str(member.path))).with_suffix("")
    beside = folder.parent / member.location.relative_to(folder)
    return member.size in (sizes.get(member.location), sizes.get(beside))

"""Listing the files of a source, without the litter that copies and downloads leave."""

import itertools
import os
import stat
import tarfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from replaytool.errors import BadReplayError, NotFoundError, path_too_long, unreadable_file
from replaytool.sources.base import Format, Note, Task
from replaytool.sources.errors import DamagedError, bad
from replaytool.sources.files import File, natural_key, normalised
from replaytool.sources.naming import left_out
from replaytool.wording import list_some

_ZARR_2_FILES = (".zarray", ".zattrs", ".zgroup")
_LITTER = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_LITTER |= {"Thumbs.db", "desktop.ini"}
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".tmp")
_PACKED_TARS = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")


@dataclass
class Listing:
    """Files in natural order with archives opened up, and a task for each broken archive."""

    files: list[File] = field(default_factory=list)
    broken: list[Task] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


def scan(source: Path, output: Path | None, formats: Collection[Format]) -> Listing:
    if not source.exists():
        raise path_too_long(source) or NotFoundError(
            f"{source}: no such file or folder. Check the path."
        )
    source = Path(os.path.abspath(source))
    root = source if source.is_dir() else source.parent
    paths = _walk(source, {output} if output else set()) if source.is_dir() else [source]
    loose = [_file(path, root) for path in paths]
    sizes = {file.location: file.size for file in loose}
    ignored = {id(file) for format in formats for file in format.ignores(loose)}
    listing = Listing()
    for file in loose:
        if id(file) in ignored:
            continue
        if file.suffix in (".tar", ".zip") and not any(f.keeps_whole(file) for f in formats):
            try:
                _open_up(file, file.path == source, sizes, listing)
            except Exception as error:
                listing.broken.append(Task.broken([file], error))
        elif file.path == source and file.location.name.lower().endswith(_PACKED_TARS):
            listing.broken.append(Task.broken([file], _compressed(file)))
        else:
            listing.files.append(file)
    listing.files.sort(key=lambda file: natural_key(file.name))
    unfinished = {id(f): f.name for f in listing.files if _is_unfinished(f, source)}
    if unfinished:
        listing.files = [file for file in listing.files if id(file) not in unfinished]
        text = f"Ignored unfinished downloads: {list_some(list(unfinished.values()))}"
        listing.notes.append(Note(text, warning=True))
    return listing


def _is_litter(name: str) -> bool:
    hidden = name.startswith(".") and name not in _ZARR_2_FILES
    return hidden or name in _LITTER or name.endswith(("~", ":Zone.Identifier"))


def _is_unfinished(file: File, source: Path) -> bool:
    is_named = file.path == source and not file.member
    return not is_named and any(part.endswith(_UNFINISHED) for part in file.name.lower().split("/"))


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, and each folder is entered once."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable_file(folder, error) from error
    for entry in entries:
        if _is_litter(entry.name):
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
    location = PurePosixPath(normalised(path.as_posix()))
    return File(path, name, location, size, (size, status.st_mtime_ns, status.st_ctime_ns))


def _undoubled(parent: str, parts: tuple[str, ...]) -> str:
    """A relative name without the doubled folders, `x/x/`, that unzipping leaves."""
    folders = [name for name, _ in itertools.groupby([parent, *parts[:-1]])][1:]
    return normalised("/".join([*folders, parts[-1]]))


def _compressed(archive: File) -> BadReplayError:
    return bad(archive, "a compressed tar cannot be read in place", "Unpack it first")


def _entries(archive: File) -> Iterator[tuple[str, tuple[int, int | None] | None]]:
    """Each member's name, with its size and its place in a tar, or None if it cannot be read."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive.path) as packed:
            yield from (
                (i.filename, (i.file_size, None)) for i in packed.infolist() if not i.is_dir()
            )
        return
    if archive.head.startswith(b"\x1f\x8b"):
        raise _compressed(archive)
    with tarfile.open(archive.path, "r:") as tar:
        places: dict[str, tuple[int, int]] = {}
        for info in tar:
            if info.isreg() and not info.issparse():
                places[info.name] = info.size, info.offset_data
                yield info.name, places[info.name]
            elif not info.isdir():
                yield info.name, places.get(info.linkname) if info.islnk() else None
        if tar.offset + tarfile.BLOCKSIZE > archive.size:
            raise DamagedError("it ends before the end of the archive")


def _open_up(archive: File, alone: bool, sizes: dict[PurePosixPath, int], listing: Listing) -> None:
    entries = list(_entries(archive))
    newest, folder = dict(entries), archive.location.with_suffix("")
    unreadable_members, unpacked = [], 0
    for member, place in newest.items():
        # Member names only ever become ids, but even there they should not climb.
        parts = tuple(p for p in member.replace("\\", "/").split("/") if p not in ("", ".", ".."))
        if not parts or any(map(_is_litter, parts)):
            continue
        if place is None:
            unreadable_members.append(member)
            continue
        name = _undoubled(folder.name, parts)
        name = name if alone else f"{archive.stem}/{name}"
        location = folder / normalised("/".join(parts))
        file = replace(
            archive, name=name, location=location, size=place[0], member=member, tar_offset=place[1]
        )
        if _unpacked(file, sizes):
            unpacked += 1
        else:
            listing.files.append(file)
    listing.notes += [
        Note("Members of archives passed over for their unpacked copies", unpacked),
        Note(
            "Members of archives passed over for later ones of their name",
            len(entries) - len(newest),
        ),
        *left_out(unreadable_members, f"links or sparse files in {archive.name}", warning=True),
    ]


def _unpacked(member: File, sizes: dict[PurePosixPath, int]) -> bool:
    """Whether the archive was unpacked beside itself, so that this member is there already."""
    folder = PurePosixPath(normalised(member.path.as_posix())).with_suffix("")
    beside = folder.parent / member.location.relative_to(folder)
    return member.size in (sizes.get(member.location), sizes.get(beside))

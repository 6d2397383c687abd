"""Listing the files of a source, which is the first step of detecting its format.

Folders are searched recursively, and tar and zip archives are replaced by their members. Hidden
files, the clutter that operating systems leave (such as `__MACOSX`) and unfinished downloads are
left out.
"""

import itertools
import os
import stat
import tarfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from replaytool.errors import BadReplayError, NotFoundError, path_too_long, unreadable_file
from replaytool.remote import transfers
from replaytool.sources.base import Format, Note, Task
from replaytool.sources.errors import DamagedError, bad, shortened
from replaytool.sources.files import File, natural_key, normalised
from replaytool.urls import Location, Url, is_within
from replaytool.wording import list_some

_ZARR_2_FILES = (".zarray", ".zattrs", ".zgroup")
_CLUTTER = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_CLUTTER |= {"Thumbs.db", "desktop.ini"}
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".tmp")
_COMPRESSED_TARS = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")


@dataclass
class Listing:
    """The result of scanning a source.

    `files` are in natural order, with archives replaced by their members. `broken` has a failing
    task for each archive that cannot be opened.
    """

    files: list[File] = field(default_factory=list)
    broken: list[Task] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


def scan(source: Location, output: Location | None, formats: Collection[Format]) -> Listing:
    """List the files of a source, without entering `output`, the store that is being written.

    The `formats` say which files to ignore, and which archives are replays in themselves.
    """
    if isinstance(source, Url):
        present = _remote_files(source, output)
    else:
        source = Path(os.path.abspath(source))
        present = _local_files(source, output)
    sizes = {file.location: file.size for file in present}
    ignored = {id(file) for format in formats for file in format.ignores(present)}
    listing = Listing()
    for file in present:
        if id(file) in ignored:
            continue
        if file.suffix in (".tar", ".zip") and not any(f.keeps_whole(file) for f in formats):
            try:
                _add_members(file, file.path == source, sizes, listing)
            except Exception as error:
                listing.broken.append(Task.broken([file], error))
        elif file.path == source and file.location.name.lower().endswith(_COMPRESSED_TARS):
            listing.broken.append(Task.broken([file], _compressed_tar_error(file)))
        else:
            listing.files.append(file)
    listing.files.sort(key=lambda file: natural_key(file.name))
    unfinished = {id(f): f.name for f in listing.files if _is_unfinished(f, source)}
    if unfinished:
        listing.files = [file for file in listing.files if id(file) not in unfinished]
        names = list_some([shortened(name) for name in unfinished.values()])
        listing.notes.append(
            Note.counted(
                "unfinished-downloads",
                len(unfinished),
                f"file was ignored, because it looks like an unfinished download: {names}. "
                "To include it, finish the download",
                f"files were ignored, because they look like unfinished downloads: {names}. "
                "To include them, finish the downloads",
                warning=True,
            )
        )
    return listing


def _local_files(source: Path, output: Location | None) -> list[File]:
    if not source.exists():
        raise path_too_long(source) or NotFoundError(
            f"{source}: there is no such file or folder", remedy="Check the path"
        )
    if not source.is_dir():
        return [_file(source, source.parent)]
    paths = _walk(source, {output} if isinstance(output, Path) else set())
    return [_file(path, source) for path in paths]


def _remote_files(source: Url, output: Location | None) -> list[File]:
    files = []
    for key, stamp in sorted(transfers.listing(source).items()):
        url = source / key if key else source
        parts = tuple(filter(None, key.split("/")))
        if not any(map(_is_clutter, parts)) and not (output and is_within(url, output)):
            name = _relative_name(source.name, parts or (source.name,))
            location = PurePosixPath(normalised(url.as_posix()))
            files.append(File(url, name, location, stamp.size, tuple(stamp)))
    return files


def _is_clutter(name: str) -> bool:
    hidden = name.startswith(".") and name not in _ZARR_2_FILES
    return hidden or name in _CLUTTER or name.endswith(("~", ":Zone.Identifier"))


def _is_unfinished(file: File, source: Location) -> bool:
    """Return whether a file looks like a partial download, unless the user named that very file."""
    is_named = file.path == source and not file.member
    return not is_named and any(part.endswith(_UNFINISHED) for part in file.name.lower().split("/"))


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the files under a folder, including broken links, so that those can be reported.

    Links are followed. `visited` has the folders not to enter, which prevents endless loops.
    """
    real = folder.resolve()
    if real in visited:
        return
    visited.add(real)
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable_file(folder, error) from error
    for entry in entries:
        if _is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, visited)
        elif entry.is_file() or not os.path.exists(entry):
            yield folder / entry.name


def _file(path: Path, root: Path) -> File:
    """Return the `File` for a path on disk, named relative to `root`."""
    try:
        status = path.stat()
    except OSError:
        status = path.lstat()  # a broken link
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    name = _relative_name(root.name, path.parts[len(root.parts) :])
    location = PurePosixPath(normalised(path.as_posix()))
    return File(path, name, location, size, (size, status.st_mtime_ns, status.st_ctime_ns))


def _relative_name(parent: str, parts: tuple[str, ...]) -> str:
    """Join the parts of a path below `parent`, merging the doubled folders that unzipping leaves.

    For example, "x/x/a.npz" becomes "x/a.npz".
    """
    folders = [name for name, _ in itertools.groupby([parent, *parts[:-1]])][1:]
    return normalised("/".join([*folders, parts[-1]]))


def _compressed_tar_error(archive: File) -> BadReplayError:
    remedy = "Unpack it first, and convert the unpacked folder"
    return bad(archive, "a compressed tar archive cannot be read in place", remedy)


def _members(archive: File) -> Iterator[tuple[str, tuple[int, int | None] | None]]:
    """Yield each member of an archive as (name, (size, offset)). Only a tar has offsets.

    A member that cannot be read in place, such as a symbolic link, is yielded as (name, None).
    """
    if archive.suffix == ".zip":
        with archive.open() as stream, zipfile.ZipFile(stream) as packed:
            for entry in packed.infolist():
                if not entry.is_dir():
                    yield entry.filename, (entry.file_size, None)
        return
    if archive.head.startswith(b"\x1f\x8b"):
        raise _compressed_tar_error(archive)
    with archive.open() as stream, tarfile.open(mode="r:", fileobj=stream) as tar:
        extents: dict[str, tuple[int, int]] = {}
        for info in tar:
            if info.isreg() and not info.issparse():
                extents[info.name] = info.size, info.offset_data
                yield info.name, extents[info.name]
            elif not info.isdir():
                yield info.name, extents.get(info.linkname) if info.islnk() else None
        if tar.offset + tarfile.BLOCKSIZE > archive.size:
            raise DamagedError("the archive has no end marker")


def _add_members(
    archive: File, is_source: bool, sizes: dict[PurePosixPath, int], listing: Listing
) -> None:
    """Add an archive's members to the listing, with notes on those that are skipped.

    `is_source` says that the archive is the whole source, so that its name is no part of its
    members' names. `sizes` has the size of each file outside an archive, by location.
    """
    members = list(_members(archive))
    newest = dict(members)  # of members with one name, the last wins, as it does in unpacking
    folder = archive.location.with_suffix("")
    unreadable = []
    num_unpacked = 0
    for member, extent in newest.items():
        # Member names only become episode ids, never paths, but even an id should not hold "..".
        parts = tuple(p for p in member.replace("\\", "/").split("/") if p not in ("", ".", ".."))
        if not parts or any(map(_is_clutter, parts)):
            continue
        if extent is None:
            unreadable.append(member)
            continue
        name = _relative_name(folder.name, parts)
        if not is_source:
            name = f"{archive.stem}/{name}"
        location = folder / normalised("/".join(parts))
        size, offset = extent
        file = replace(
            archive, name=name, location=location, size=size, member=member, tar_offset=offset
        )
        if _has_unpacked_copy(file, sizes):
            num_unpacked += 1
        else:
            listing.files.append(file)
    listing.notes += [
        Note.counted(
            "archive-members-unpacked",
            num_unpacked,
            "archive member was skipped, because its unpacked copy is used instead",
            "archive members were skipped, because their unpacked copies are used instead",
        ),
        Note.counted(
            "archive-members-replaced",
            len(members) - len(newest),
            "archive member was skipped, because a later member has the same name",
            "archive members were skipped, because later members have the same names",
        ),
    ]
    if unreadable:
        names = list_some([shortened(name) for name in sorted(unreadable)])
        listing.notes.append(
            Note.counted(
                "archive-members-unreadable",
                len(unreadable),
                f"member of {archive.name} was skipped, because it is a link or a sparse file: "
                f"{names}. To include it, unpack the archive first",
                f"members of {archive.name} were skipped, because they are links or sparse files: "
                f"{names}. To include them, unpack the archive first",
                warning=True,
            )
        )


def _has_unpacked_copy(member: File, sizes: dict[PurePosixPath, int]) -> bool:
    """Return whether a member's archive was unpacked beside itself, judging by name and size."""
    folder = PurePosixPath(normalised(member.path.as_posix())).with_suffix("")
    beside = folder.parent / member.location.relative_to(folder)
    return member.size in (sizes.get(member.location), sizes.get(beside))

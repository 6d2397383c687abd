"""Turning field names into folder paths that are safe on every file system.

Field names come from users' files, so they can contain anything. The writer calls `field_paths` to
name a new store's arrays, and `is_inside` guards against paths that would lead out of a folder.
"""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import PureWindowsPath

_UNSAFE = re.compile(r'[\x00-\x1f\x7f\\:*?"<>|%~\ud800-\udfff]|^[.]|^_(?=_)|[. ]$')
# Windows treats these names as devices, whatever their case or extension.
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|(com|lpt)[0-9¹²³]|conin\$|conout\$) *(\.|$)")
_MAX_PART_BYTES = 120


def field_paths(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct relative path for each name, which is the name itself if that is safe.

    The paths stay distinct on file systems that ignore case or Unicode normalisation.
    """
    assigned: dict[tuple[str, ...], str] = {(): ""}
    taken: set[str] = set()
    paths = {}
    for name in names:
        parts = tuple(name.split("/"))
        for depth in range(1, len(parts) + 1):
            if parts[:depth] in assigned:
                continue
            preferred = f"{assigned[parts[: depth - 1]]}/{_escape(parts[depth - 1])}"
            path = preferred
            copies = 1
            while _folded(path) in taken:
                copies += 1
                path = f"{preferred}~{copies}"
            taken.add(_folded(path))
            assigned[parts[:depth]] = path
        paths[name] = assigned[parts][1:]
    return paths


def is_inside(path: str) -> bool:
    """Return whether a relative path stays inside the folder it is joined to, on any system."""
    if "\\" in path or "\0" in path or PureWindowsPath(path).drive:
        return False
    return not {"", ".", ".."} & set(path.split("/"))


def _escape(part: str) -> str:
    """Return one component of a name, shortened and with unsafe characters written as %XX."""
    part = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", part)
    part = re.sub(r"(?i)\.(?=jsonl?$)", "%2E", part)
    if _DEVICE.match(part):
        part = f"%{ord(part[0]):02X}{part[1:]}"
    return part.encode()[:_MAX_PART_BYTES].decode(errors="ignore").rstrip(". ") or "%"


def _folded(path: str) -> str:
    """Return the form in which a case-insensitive file system would compare a path."""
    return unicodedata.normalize("NFKC", path).casefold()

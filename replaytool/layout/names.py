"""Turning field names, which come from replays, into paths that are safe in any store."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import PureWindowsPath

_UNSAFE = re.compile(r'[\x00-\x1f\x7f\\:*?"<>|%~\ud800-\udfff]|^[.]|^_(?=_)|[. ]$')
# Windows takes these for devices, whatever their case or extension.
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|(com|lpt)[0-9¹²³]|conin\$|conout\$) *(\.|$)")
_MAX_PART_BYTES = 120


def field_paths(names: Iterable[str]) -> dict[str, str]:
    """A distinct relative path for each name, equal to the name wherever that is harmless.

    Paths stay distinct on file systems that fold case or Unicode forms.
    """
    assigned: dict[tuple[str, ...], str] = {(): ""}
    taken: set[str] = set()
    paths = {}
    for name in names:
        parts = tuple(name.split("/"))
        for depth in range(1, len(parts) + 1):
            if parts[:depth] in assigned:
                continue
            plain = f"{assigned[parts[: depth - 1]]}/{_escape(parts[depth - 1])}"
            path, copies = plain, 1
            while _folded(path) in taken:
                copies += 1
                path = f"{plain}~{copies}"
            taken.add(_folded(path))
            assigned[parts[:depth]] = path
        paths[name] = assigned[parts][1:]
    return paths


def is_inside(path: str) -> bool:
    """Whether a relative path stays inside the folder that it is joined to."""
    if "\\" in path or "\0" in path or PureWindowsPath(path).drive:
        return False
    return not {"", ".", ".."} & set(path.split("/"))


def _escape(part: str) -> str:
    part = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", part)
    part = re.sub(r"(?i)\.(?=jsonl?$)", "%2E", part)
    if _DEVICE.match(part):
        part = f"%{ord(part[0]):02X}{part[1:]}"
    return part.encode()[:_MAX_PART_BYTES].decode(errors="ignore").rstrip(". ") or "%"


def _folded(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold()

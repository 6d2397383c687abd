"""Making the folder for a replay buffer that was given no path."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from replaytool.errors import ReplayError

_MOUNTS = Path("/proc/self/mounts")
_IN_MEMORY = ("tmpfs", "ramfs")


def temporary_folder() -> Path:
    """Create a private folder on a disk. In a RAM file system, the buffer would fill the memory."""
    parents = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.curdir]
    for parent in (Path(each).resolve() for each in parents):
        if not _is_in_memory(parent):
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="replaytool-buffer-", dir=parent))
    raise ReplayError(
        f"The replay buffer needs a folder on a disk, but none of {', '.join(parents)} will do",
        remedy="Give it a path",
    )


def _is_in_memory(folder: Path) -> bool:
    """Return whether a folder is in a RAM file system. Only Linux usually has them."""
    if not _MOUNTS.exists():
        return False
    mounts = (line.split() for line in _MOUNTS.read_text(errors="replace").splitlines())
    types = {Path(point): kind for _, point, kind, *_ in mounts}
    return (
        next((types[each] for each in (folder, *folder.parents) if each in types), "") in _IN_MEMORY
    )

"""Making the folder for a replay buffer that was given no path."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from replaytool import system
from replaytool.errors import ReplayError


def temporary_folder() -> Path:
    """Create a private folder on a disk. In a RAM file system, the buffer would fill the memory."""
    parents = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.curdir]
    for parent in (Path(each).resolve() for each in parents):
        if not system.is_in_memory(parent):
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="replaytool-buffer-", dir=parent))
    raise ReplayError(
        f"The replay buffer needs a folder on a disk, but none of {', '.join(parents)} will do",
        remedy="Give it a path",
    )

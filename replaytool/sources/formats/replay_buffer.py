"""The source format for the folder of replaytool's own `ReplayBuffer`.

It lets `convert` turn what a training run collected into a store. The folder is read as it was at
the buffer's last checkpoint. A buffer holds transitions in the order in which they were added, so
the episodes of several environments interleave, and each row links to the previous and following
rows of its episode. Each such chain becomes one episode, with the id `<folder>/row_<first row>`.
The format registry uses `FORMAT`.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from replaytool.buffer.ring import Ring
from replaytool.buffer.segments import MANIFEST
from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.fields import Array
from replaytool.layout.names import is_inside
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.errors import bad
from replaytool.sources.files import File, files_under
from replaytool.sources.formats.stable_baselines import buffer_notes

_SCAN_ROWS = 1 << 16
_OWN_PICKLE = re.compile(
    rb"\x80.(\x95.{8})?(\x8c.|c)replaytool\.(buffer\.memory|compat\.(sb3|mushroom|rllib))", re.S
)


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each buffer among the files, and the buffer's files, to claim them."""
    candidates = (file for file in files if file.location.name == MANIFEST)
    roots = [file for file in candidates if b'"replaytool_buffer"' in file.head]
    contents = files_under((root.folder for root in roots), files)
    for root in roots:
        buffer_files = contents[root.folder].values()
        yield from buffer_files
        if root.member:
            cause = "a replay buffer cannot be read from inside an archive"
            yield Task.broken([root], bad(root, cause, "Unpack it, and convert the folder"))
        else:
            nbytes = sum(file.size for file in buffer_files)
            own = [file for file in buffer_files if file.folder == root.folder]
            read_buffer = partial(_read_remote, root, own) if root.remote else partial(read, root)
            yield Task(root.name, [root], read_buffer, nbytes=nbytes)


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a failing task for each pickle of a buffer, to say how it can be converted."""
    for file in files:
        if _OWN_PICKLE.match(file.head):
            remedy = (
                "Convert the buffer's folder instead. If that is gone, loading the pickle "
                "restores it, at `buffer.path`, or at `buffer.buffer.path` for a trainer's buffer"
            )
            yield Task.broken(
                [file], bad(file, "this is a pickle of replaytool's own replay buffer", remedy)
            )


def _read_remote(root: File, files: Sequence[File]) -> Iterator[Event]:
    """Read a temporary copy of a remote buffer, because a buffer's steps are in no useful order."""
    with tempfile.TemporaryDirectory(prefix="replaytool-", ignore_cleanup_errors=True) as folder:
        for file in files:
            if is_inside(file.location.name):
                with file.open() as stream, open(Path(folder, file.location.name), "wb") as copy:
                    shutil.copyfileobj(stream, copy)
        yield from read(root, Path(folder))


def read(root: File, folder: Path | None = None) -> Iterator[Event]:
    """Yield the events of every episode in the buffer whose manifest file is `root`."""
    try:
        ring = Ring(folder or Path(root.path).parent.resolve(), None)
        yield from buffer_notes(ring.metadata)
        for start in range(ring.first, ring.stop, _SCAN_ROWS):
            previous = ring.steps.since(start, min(start + _SCAN_ROWS, ring.stop))["previous"]
            # An episode begins at a row that has no previous row, or whose previous row is gone.
            is_first = previous < ring.first
            yield Note.counted(
                "buffer-partial-episodes",
                int((is_first & (previous >= 0)).sum()),
                "episode lacks its first steps, which the buffer had already dropped. With "
                "--append, it counts as new even if the store has the whole episode",
                "episodes lack their first steps, which the buffer had already dropped. With "
                "--append, they count as new even if the store has the whole episodes",
            )
            for row in (start + np.flatnonzero(is_first)).tolist():
                yield from _episode(ring, row, f"{root.folder.name}/row_{row}")
    except DamagedStoreError as error:
        raise BadReplayError(str(error)) from error


def _episode(ring: Ring, first_row: int, episode: str) -> Iterator[Event]:
    """Yield the events of the episode that begins at `first_row`."""
    assert ring.layout is not None
    step_bytes = sum(kind.nbytes for kind in ring.layout.schema.values())
    for steps in _linked_rows(ring, first_row, rows_per_block(step_bytes)):
        yield Steps(episode, ring.observations(steps["state"]) | ring.other_fields(steps))
    last = steps[-1]
    final = ring.observations(steps["next_state"][-1:])
    metadata = {"env": int(last["env"]), **ring.metadata}
    yield End(episode, last["terminated"], last["truncated"], final, metadata)


def _linked_rows(ring: Ring, row: int, block_rows: int) -> Iterator[Array]:
    """Yield the records of an episode from `row` on, in blocks, by following their links."""
    while row >= 0:
        rows: list[int] = []
        while row >= 0 and len(rows) < block_rows:
            rows.append(row)
            row = ring.steps.get("following", row)
        yield ring.steps.take(np.array(rows, np.int64))


FORMAT = Format("buffer", find, glean=glean)

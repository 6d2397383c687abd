"""The folder of a `ReplayBuffer`, as of its last checkpoint."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from replaytool.buffer.ring import Ring
from replaytool.buffer.segments import MANIFEST
from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.fields import Array
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.errors import bad
from replaytool.sources.files import File, files_under

_BLOCK_ROWS = 1 << 16


def find(files: Sequence[File], options: Options) -> Found:
    named = (file for file in files if file.location.name == MANIFEST)
    roots = [file for file in named if b'"replaytool_buffer"' in file.head]
    contents = files_under((root.folder for root in roots), files)
    for root in roots:
        yield from (own := contents[root.folder].values())
        if root.member:
            yield Task.broken([root], bad(root, "is a buffer inside an archive", "Unpack it"))
        else:
            yield Task(root.name, [root], partial(read, root), nbytes=sum(f.size for f in own))


def read(root: File) -> Iterator[Event]:
    try:
        ring = Ring(root.path.parent.resolve(), None)
        for start in range(ring.first, ring.stop, _BLOCK_ROWS):
            previous = ring.steps.since(start, min(start + _BLOCK_ROWS, ring.stop))["previous"]
            yield Note(
                "Episodes whose start the buffer had dropped (--append takes these for new ones)",
                int(((previous >= 0) & (previous < ring.first)).sum()),
            )
            for row in (start + np.flatnonzero(previous < ring.first)).tolist():
                yield from _episode(ring, row, f"{root.folder.name}/row_{row}")
    except DamagedStoreError as error:
        raise BadReplayError(str(error)) from error


def _episode(ring: Ring, row: int, episode: str) -> Iterator[Event]:
    assert ring.layout is not None
    for steps in _blocks(
        ring, row, rows_per_block(sum(k.nbytes for k in ring.layout.schema.values()))
    ):
        taken = {name: steps[name] for name in ring.layout.taken}
        yield Steps(episode, ring.observations(steps["state"]) | taken)
    last, final = steps[-1], ring.observations(steps["next_state"][-1:])
    yield End(episode, last["terminated"], last["truncated"], final, {"env": int(last["env"])})


def _blocks(ring: Ring, row: int, size: int) -> Iterator[Array]:
    while row >= 0:
        rows: list[int] = []
        while row >= 0 and len(rows) < size:
            rows.append(row)
            row = ring.steps.get("following", row)
        yield ring.steps.take(np.array(rows, np.int64))


FORMAT = Format("buffer", find)

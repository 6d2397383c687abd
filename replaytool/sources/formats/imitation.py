"""The imitation library: its older `.npz` files, and its folders of Arrow files."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Task
from replaytool.sources.containers import ARROW, NPZ
from replaytool.sources.decoders.arrow import open_batches, row_arrays
from replaytool.sources.decoders.rows import lengths_text, observation_at, steps
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, bad, expecting
from replaytool.sources.files import File
from replaytool.sources.naming import left_out
from replaytool.sources.plain import npz_dialect
from replaytool.sources.plain.reader import read_hints, understand
from replaytool.versions import to_array

_KEYS = {"obs", "acts", "terminal"}
_TERMINAL = Note("imitation sets 'terminal' at time limits too, so it is kept as metadata only")


def read_npz(file: File, options: Options) -> Iterator[Event]:
    with NPZ.open(file, read_hints(Options())) as arrays:
        cuts, ends = arrays.take("indices"), arrays.take("terminal")
        found = understand(arrays)
        with expecting("a file of trajectories"):
            stops = [*whole(cuts).astype(np.int64).reshape(-1).tolist(), found.length]
            terminal = whole(ends).reshape(len(stops)).tolist()
        rising = (np.diff([0, *stops]) > 0).all()
        if not rising or arrays["obs"].shape[0] != found.length + len(stops):
            raise bad(file, "'indices' does not fit the lengths of 'obs' and 'acts'")
        for number, (start, stop) in enumerate(itertools.pairwise([0, *stops])):
            episode = f"{file.stem}/episode_{number}"
            yield from steps(episode, found.columns, start, stop, {"observation": number})
            final = observation_at(found.columns, stop + number)
            metadata = found.metadata | {"terminal": terminal[number]}
            yield End(episode, final=final, metadata=metadata)
    yield from (found.note(), _TERMINAL)


def _is_arrow(file: File) -> bool:
    try:
        with open_batches(file, "tables") as batches:
            first = next(batches, None)
            return first is not None and _KEYS | {"infos"} <= set(first.schema.names)
    except BadReplayError:
        return False


def glean(files: Sequence[File], options: Options) -> Found:
    shards = list(filter(ARROW.holds, files))
    folders = {file.folder for file in shards if _is_arrow(file)}
    for file in shards:
        if file.folder in folders:
            yield Task(file.name, [file], partial(read_arrow, file))


def read_arrow(file: File) -> Iterator[Event]:
    """Each row is an episode."""
    with open_batches(file, "tables") as batches:
        rows = (
            row_arrays(
                batch.select([name for name in batch.schema.names if name != "infos"]), number
            )
            for batch in batches
            for number in range(len(batch))
        )
        for number, row in enumerate(rows):
            with expecting("a trajectory"):
                metadata = {"terminal": row.pop("terminal")}
                found = understand({key: to_array(values) for key, values in row.items()})
            if {rows.shape[0] for rows in found.observed.values()} != {found.length + 1}:
                cause = (
                    f"needs one more observation than actions, but {lengths_text(found.columns)}"
                )
                raise MalformedError(f"row {number + 1} {cause}")
            episode = f"{file.stem}/episode_{number}"
            yield from steps(episode, found.columns, 0, found.length)
            final = observation_at(found.columns, found.length)
            yield End(episode, final=final, metadata=found.metadata | metadata)
    yield from (_TERMINAL, *left_out(["infos"], "Python objects, saved as text"))


FORMAT = Format(
    "imitation", npz_dialect(lambda _, keys: keys >= _KEYS | {"indices"}, read_npz), glean=glean
)

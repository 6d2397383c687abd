"""The `imitation` format: trajectories saved by the `imitation` library.

Older releases write an `.npz` file with all trajectories end to end, and `indices` to say where
each new one starts. Newer releases write a folder of Arrow files, with one trajectory in each row.
In both, a trajectory has T actions (`acts`) and T + 1 observations (`obs`), of which the last is
the final observation. Its `terminal` flag is set at time limits too, so it only becomes metadata.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Task
from replaytool.sources.containers import ARROW, NPZ
from replaytool.sources.decoders.arrow import open_batches, row_arrays
from replaytool.sources.decoders.rows import lengths_text
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, bad, expecting
from replaytool.sources.files import File
from replaytool.sources.formats import layouts
from replaytool.sources.formats.general import npz_dialect
from replaytool.sources.infer.reader import read_hints
from replaytool.sources.naming import left_out
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.split import Table, numbered, split
from replaytool.versions import to_array

RECIPE = Recipe(
    fields={"observation": "obs", "action": "acts", "reward": "rews", "info/infos": "infos"}
)
_KEYS = {"obs", "acts", "terminal"}
_TERMINAL_NOTE = Note(
    "imitation sets 'terminal' at time limits too, so no episode is marked as terminated. The "
    "flag is in each episode's metadata",
    code="imitation-terminal-flag",
    detail=True,
)


def _is_imitation_npz(file: File, keys: set[str]) -> bool:
    return keys >= _KEYS | {"indices"}


def read_npz(file: File, options: Options) -> Iterator[Event]:
    """Yield the events of all the trajectories in an `.npz` file."""
    with NPZ.open(file, read_hints(Options())) as arrays:
        indices = arrays.take("indices")
        terminal_rows = arrays.take("terminal")
        reading = layouts.reading_of(arrays, RECIPE)
        with expecting("a file of trajectories"):
            stops = [*whole(indices).astype(np.int64).reshape(-1).tolist(), reading.length]
            terminals = iter(whole(terminal_rows).reshape(len(stops)).tolist())
        if not (np.diff([0, *stops]) > 0).all():
            cause = (
                "the values of 'indices' must increase, and must be greater than 0 and less than "
                f"the number of actions, {reading.length:,}"
            )
            raise bad(file, cause)
        num_observations = arrays["obs"].shape[0]
        if num_observations != reading.length + len(stops):
            cause = (
                f"'obs' needs a row for each action, and one more for each trajectory in 'indices' "
                f"({reading.length + len(stops):,} in all), but it has {num_observations:,}"
            )
            raise bad(file, cause)
        last = np.zeros(reading.length, bool)
        last[np.subtract(stops, 1)] = True
        table = Table(reading.columns, layouts.unfinished(last), has_final_row=last)
        for event in split([table], numbered(file.stem)):
            if isinstance(event, End):
                event = event._replace(metadata={**reading.metadata, "terminal": next(terminals)})
            yield event
    yield from (reading.note(), _TERMINAL_NOTE)


def _is_imitation_arrow(file: File) -> bool:
    try:
        with open_batches(file, "tables") as batches:
            first = next(batches, None)
            return first is not None and _KEYS | {"infos"} <= set(first.schema.names)
    except BadReplayError:
        return False


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a task for every Arrow file in a folder where at least one has imitation's columns."""
    arrow_files = list(filter(ARROW.holds, files))
    folders = {file.folder for file in arrow_files if _is_imitation_arrow(file)}
    for file in arrow_files:
        if file.folder in folders:
            yield Task(file.name, [file], partial(read_arrow, file))


def read_arrow(file: File) -> Iterator[Event]:
    """Yield the events of an Arrow file, in which each row is one episode."""
    with open_batches(file, "tables") as batches:
        for number, row in enumerate(_rows_without_infos(batches)):
            with expecting("a trajectory"):
                terminal = row.pop("terminal")
                arrays = {key: to_array(values) for key, values in row.items()}
                reading = layouts.reading_of(arrays, RECIPE)
            if {rows.shape[0] for rows in reading.observed.values()} != {reading.length + 1}:
                raise MalformedError(
                    f"the trajectory in row {number + 1:,} needs one more observation than it has "
                    f"actions, but {lengths_text(reading.columns)}"
                )
            episode = f"{file.stem}/episode_{number}"
            metadata = {**reading.metadata, "terminal": terminal}
            yield from layouts.one_episode(
                episode, reading.columns, reading.length, RECIPE, metadata
            )
    yield _TERMINAL_NOTE
    yield from left_out(
        ["infos"], "imitation saves infos as serialised Python objects, which are not read"
    )


def _rows_without_infos(batches: Iterator[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        names = [name for name in batch.schema.names if name != "infos"]
        for number in range(len(batch)):
            yield row_arrays(batch.select(names), number)


FORMAT = Format("imitation", npz_dialect(_is_imitation_npz, read_npz), glean=glean)

"""The `ogbench` format: the `.npz` datasets of OGBench, a benchmark for goal-conditioned RL.

A file has `observations`, `actions` and `terminals`, with all episodes end to end, and no rewards.
Here `terminals` does not mean termination: it marks the row that holds an episode's final
observation, and the action in that row is dropped. Episodes are neither terminated nor truncated.
"""

import re
from collections.abc import Iterator

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import Event, Format, Note, Options
from replaytool.sources.containers import NPZ
from replaytool.sources.decoders.npy import open_npz
from replaytool.sources.decoders.rows import flags
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import bad
from replaytool.sources.files import File
from replaytool.sources.formats import layouts
from replaytool.sources.formats.general import npz_dialect
from replaytool.sources.infer.reader import read_hints
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.split import Table, numbered
from replaytool.wording import counted

_REQUIRED_KEYS = {"observations", "actions", "terminals"}
_OPTIONAL_KEYS = {"qpos", "qvel", "button_states"}
RECIPE = Recipe(
    fields={"observation": "observations", "action": "actions"}
    | {f"info/{key}": key for key in sorted(_OPTIONAL_KEYS)},
    boundaries={"is_last": ["terminals"]},
    last_row="final_observation",
)
_DATASET_NAME = re.compile(r"-(v\d+(-\d+)?|val)$")


def _is_ogbench(file: File, keys: set[str]) -> bool:
    """Return whether a file has only OGBench's keys in flat arrays, and some mark of OGBench.

    People use the three required names too, with `terminals` on an episode's last step. So a file
    must also have a simulator's state, a dataset's name, or episodes of lengths such as 1,001.
    """
    if not _REQUIRED_KEYS <= keys <= _REQUIRED_KEYS | _OPTIONAL_KEYS:
        return False
    try:
        with open_npz(file) as arrays:
            is_flat = arrays["terminals"].shape[1:] in ((), (1,))
            if not is_flat or len({rows.shape[:1] for rows in arrays.values()}) > 1:
                return False
            if keys & _OPTIONAL_KEYS or _DATASET_NAME.search(file.stem):
                return True
            ends = np.flatnonzero(whole(arrays["terminals"]))
            lengths = set(np.diff(ends, prepend=-1).tolist())
            return len(lengths) == 1 and all(length > 1 and length % 100 == 1 for length in lengths)
    except BadReplayError:
        return False  # the npz format looks at the file later, and reports the problem


def read(file: File, options: Options) -> Iterator[Event]:
    """Yield the events of all the episodes in a file."""
    with NPZ.open(file, read_hints(Options())) as arrays:
        reading = layouts.reading_of(arrays, RECIPE)
        last = flags(arrays["terminals"])
        if len(last) != reading.length:
            cause = (
                f"'terminals' has {counted(len(last), 'row')}, but the file has "
                f"{counted(reading.length, 'action')}"
            )
            raise bad(file, cause)
        subset = "validation" if file.stem.endswith("-val") else "train"
        table = Table(reading.columns, layouts.unfinished(last))
        metadata = {**reading.metadata, "split": subset}
        yield from layouts.episodes(table, RECIPE, numbered(file.stem), metadata)
    yield reading.note()
    yield Note(
        "The data was read as OGBench, in which 'terminals' marks the row of each final "
        "observation. If it marks each episode's last action instead, pass --format npz",
        code="ogbench-alignment",
    )
    yield Note.counted(
        "ogbench-actions-dropped",
        int(last[:-1].sum()) + 1,  # the file's last row is a final observation, flagged or not
        "action was dropped, because it is in the row of a final observation",
        "actions were dropped, because they are in the rows of final observations",
    )


FORMAT = Format("ogbench", npz_dialect(_is_ogbench, read))

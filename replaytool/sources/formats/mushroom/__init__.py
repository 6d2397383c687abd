"""The source format for the datasets and replay memories of MushroomRL 1.x and 2.x.

MushroomRL calls a transition a sample: `(state, action, reward, next state, absorbing, last)`.
`absorbing` means terminated, and `last` without `absorbing` means truncated. Users pickle lists of
samples, or save an object that holds them as an `.msh` zip archive.

This module recognises such files, and the `saves` module finds the samples in them. An episode
ends at either flag, or where a next state is not the following state, because a run that is limited
by steps stops without a flag. The format registry uses `FORMAT`.
"""

import io
import itertools
import pickletools
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaytool.fields import Array, flatten
from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.decoders import pickles
from replaytool.sources.decoders.npy import read_header
from replaytool.sources.decoders.rows import flags, row_bytes, rows_per_block
from replaytool.sources.errors import MalformedError, bad, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.mushroom.saves import Samples, load_samples
from replaytool.sources.naming import left_out
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.split import Table, numbered, split
from replaytool.version_errors import tolerating
from replaytool.versions import to_array

PICKLE_SUFFIXES = (".pkl", ".pickle")
_ARRAY_OF_OBJECTS = re.compile(rb"\x93NUMPY.*'\|O'.*'shape': \(\d", re.DOTALL)
_WHAT = "a MushroomRL dataset"
# The pickle opcodes that open a list or a tuple, and those that build nothing.
_OPENING_OPCODES = ("EMPTY_LIST", "LIST", "MARK")
_BOOKKEEPING_OPCODES = ("PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT")


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each file that looks like MushroomRL's.

    If the user named this format, every pickle is tried.
    """
    for file in files:
        is_pickle = file.suffix in PICKLE_SUFFIXES
        impostor = file.impostor() if is_pickle else None
        if file.suffix == ".msh" and not file.zip_names and not file.head.startswith(b"\x80"):
            yield Task.broken([file], zipfile.BadZipFile("it is not a complete zip archive"))
        elif impostor:
            yield Task.broken([file], bad(file, *impostor))
        elif (is_pickle and options.format) or _looks_like_mushroom(file):
            yield Task(file.name, [file], partial(read, file))


def _looks_like_mushroom(file: File) -> bool:
    is_array = _ARRAY_OF_OBJECTS.match(file.head) is not None and _is_array_of_samples(file)
    return file.suffix == ".msh" or is_array or _is_save(file) or _starts_like_a_dataset(file)


def _is_save(file: File) -> bool:
    """Return whether a file is a zip archive that MushroomRL saved, whatever its name.

    Such an archive is read as one file, instead of being searched for other files.
    """
    if "config" not in file.zip_names:
        return False
    with (
        tolerating(Exception),
        file.open_seekable() as stream,
        zipfile.ZipFile(stream) as archive,
        archive.open("config") as config,
    ):
        return b"save_attributes" in config.read(1 << 20)
    return False


def _starts_like_a_dataset(file: File) -> bool:
    """Return whether a file is a pickle of a MushroomRL object, or of a list of samples."""
    if not file.head.startswith(b"\x80") and file.suffix not in PICKLE_SUFFIXES:
        return False
    names = []
    with tolerating(Exception):
        for opcode, _, _ in pickletools.genops(io.BytesIO(file.head)):
            names.append(opcode.name)
    # It takes three opcodes to open a list and the first of its rows.
    opening = [name in _OPENING_OPCODES for name in names if name not in _BOOKKEEPING_OPCODES][:3]
    is_list = opening == [True, True, True] and b"numpy" in file.head
    return b"mushroom" in file.head or (is_list and _starts_with_a_sample(file))


def _is_sample(row: Any) -> bool:
    """Return whether a row looks like (state, action, reward, next state, absorbing, last)."""
    if not isinstance(row, tuple | list | np.ndarray) or len(row) != 6:
        return False
    with tolerating(TypeError, ValueError):
        # These conversions raise unless the reward and both flags are single numbers.
        _, absorbing, last = (np.asarray(row[number], float).item() for number in (2, 4, 5))
        has_numeric_reward = np.asarray(row[2]).dtype != bool
        states_match = to_array(_expanded(row[0])).shape == to_array(_expanded(row[3])).shape
        return has_numeric_reward and states_match and {absorbing, last} <= {0, 1}
    return False


def _starts_with_a_sample(file: File) -> bool:
    """Return whether a pickled list begins with samples, reading as little of it as possible."""
    for size in (1 << 14, 1 << 20, 1 << 26):
        first, *later = pickles.beginning(file.read(size)) or [None]
        if isinstance(first, tuple) and first:
            first = first[0]  # the list was pickled in a pair, with its infos
        rows = first if isinstance(first, list) and first else later
        if size >= file.size or (rows and isinstance(rows[0], tuple | list) and len(rows) > 1):
            break
    return bool(rows) and _is_sample(rows[0]) and not _continues_after_absorbing(rows)


def _continues_after_absorbing(rows: Sequence[Any]) -> bool:
    """Return whether the states continue after the rows whose fifth item is set.

    If they do, that item is not `absorbing` but something else, such as the next action.
    """
    pairs = itertools.pairwise(filter(_is_sample, rows[:200]))
    continues = [
        np.array_equal(row[3], next_row[0]) for row, next_row in pairs if row[4] and not row[5]
    ]
    return len(continues) > 2 and all(continues) and np.asarray(rows[0][4]).dtype != bool


def _is_array_of_samples(file: File) -> bool:
    """Return whether the first row of an `.npy` array of objects is a sample."""
    with tolerating(Exception), file.open() as stream:
        read_header(stream)
        rows = pickles.load(stream, classes=pickles.ANY_CLASS)
        return _is_sample(rows[0])
    return False


def read(file: File) -> Iterator[Event]:
    """Yield the events of one file, one environment after another."""
    with expecting(_WHAT):
        by_env = load_samples(file)
    if not by_env:
        raise bad(
            file,
            "the file holds no transitions. MushroomRL leaves them out of a save by default",
            "Save the agent or replay memory again with full_save=True",
        )
    if not any(len(samples.order) for samples in by_env):
        raise bad(
            file,
            "the file holds no transitions, because its dataset or replay memory is empty",
            "Save it after it has collected some steps, and pass full_save=True if you use "
            "MushroomRL's save method",
        )
    for number, samples in enumerate(by_env):
        if len(samples.order) and samples.order[0]:
            yield Note.counted(
                "mushroom-wrapped-memory",
                1,
                "replay memory had overwritten its oldest steps. The rest were put in time order, "
                "but its first episode may lack its start",
                "replay memories had overwritten their oldest steps. The rest were put in time "
                "order, but the first episode of each may lack its start",
            )
        yield from left_out(
            samples.unread,
            "only infos that are an array of numbers with a row for each step are stored",
        )
        prefix = file.stem if len(by_env) == 1 else f"{file.stem}/env_{number}"
        yield from split(_blocks(samples), numbered(prefix))


def _blocks(samples: Samples) -> Iterator[Table]:
    """Yield the transitions in time order, in blocks of a limited size."""
    if not len(samples.order):
        return
    first = _block(samples, samples.order[:1]).columns
    block_rows = rows_per_block(sum(map(row_bytes, first.values())))
    for start in range(0, len(samples.order), block_rows):
        yield _block(samples, samples.order[start : start + block_rows])


@expecting(_WHAT)
def _block(samples: Samples, rows: Array) -> Table:
    """Return the transitions at the given rows, as arrays."""
    fields = _stack(samples.states, rows, "observation") | _stack(samples.actions, rows, "action")
    # A list holds whichever of int, float and NumPy scalar the environment gave at each step.
    reward = _stack(samples.rewards, rows, "reward")["reward"].reshape(len(rows))
    fields["reward"] = reward if isinstance(samples.rewards, np.ndarray) else reward.astype(float)
    fields |= {f"info/{key}": values[rows] for key, values in samples.infos.items()}
    absorbing = flags(_stack(samples.absorbing, rows, "absorbing")["absorbing"])
    last = flags(_stack(samples.last, rows, "last")["last"])
    next_observations = _stack(samples.next_states, rows, "observation")
    return Table(fields, Boundaries(last | absorbing, absorbing, last), next_observations)


def _stack(column: Any, rows: Array, name: str) -> dict[str, Array]:
    """Return rows of a column as an array called `name`, or several if its values are nested."""
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        return {name: column[rows]}
    steps = [flatten(_expanded(column[row]), name) for row in rows.tolist()]
    if any(step.keys() != steps[0].keys() for step in steps):
        raise MalformedError(f"{name!r} does not have the same keys at every step")
    stacked = {key: to_array([step[key] for step in steps]) for key in steps[0]}
    if any(values.dtype.kind not in "biuf" for values in stacked.values()):
        raise MalformedError(f"{name!r} holds something other than numbers")
    return stacked


def _expanded(value: Any) -> Any:
    """Return MushroomRL's LazyFrames as one stacked array, and any other value unchanged.

    LazyFrames share their frames between steps, so they are stacked only as each block is read.
    """
    frames = pickles.attributes(value).get("_frames")
    return value if frames is None else np.stack(frames)


FORMAT = Format("mushroom", find, keeps_whole=_is_save)

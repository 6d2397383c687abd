"""MushroomRL 1.x and 2.x: data sets and replay memories, pickled or saved as `.msh`."""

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
from replaytool.sources.decoders import pickles, transitions
from replaytool.sources.decoders.npy import read_header
from replaytool.sources.decoders.rows import flags, rows_per_block
from replaytool.sources.decoders.transitions import Boundaries, Transitions
from replaytool.sources.errors import MalformedError, bad, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.mushroom.saves import Samples, load_samples
from replaytool.sources.naming import left_out
from replaytool.version_errors import tolerating
from replaytool.versions import to_array

PICKLE_SUFFIXES = (".pkl", ".pickle")
_ARRAY_OF_OBJECTS = re.compile(rb"\x93NUMPY.*'\|O'.*'shape': \(\d", re.DOTALL)
_WHAT = "a MushroomRL data set"
_OPENERS = ("EMPTY_LIST", "LIST", "MARK")
_BOOKKEEPING = ("PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT")


def find(files: Sequence[File], options: Options) -> Found:
    for file in files:
        # Any pickle is tried if the user named the format. Otherwise it must look the part.
        is_pickle = file.suffix in PICKLE_SUFFIXES
        if file.suffix == ".msh" and not file.zip_names and not file.head.startswith(b"\x80"):
            yield Task.broken([file], zipfile.BadZipFile("it is not a whole zip archive"))
        elif is_pickle and (impostor := file.impostor()):
            yield Task.broken([file], bad(file, *impostor))
        elif (is_pickle and options.format) or _looks_the_part(file):
            yield Task(file.name, [file], partial(read, file))


def _looks_the_part(file: File) -> bool:
    is_array = _ARRAY_OF_OBJECTS.match(file.head) is not None and _is_array_of_samples(file)
    return file.suffix == ".msh" or is_array or _is_save(file) or _starts_like_a_data_set(file)


def _is_save(file: File) -> bool:
    """Whether this is a zip that MushroomRL saved, whatever its name. It is read as a whole."""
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


def _starts_like_a_data_set(file: File) -> bool:
    """Whether this is a pickle of a MushroomRL object, or of a list of rows that hold arrays."""
    if not file.head.startswith(b"\x80") and file.suffix not in PICKLE_SUFFIXES:
        return False
    names = []
    with tolerating(Exception):
        for opcode, _, _ in pickletools.genops(io.BytesIO(file.head)):
            names.append(opcode.name)
    # It takes three opcodes to open a list and the first of its rows.
    opening = [name in _OPENERS for name in names if name not in _BOOKKEEPING][:3]
    is_list = opening == [True] * 3 and b"numpy" in file.head
    return b"mushroom" in file.head or (is_list and _starts_with_a_sample(file))


def _is_sample(row: Any) -> bool:
    """Whether this is (state, action, reward, next state, absorbing, last)."""
    if not isinstance(row, tuple | list | np.ndarray) or len(row) != 6:
        return False
    with tolerating(TypeError, ValueError):
        _, *ends = (np.asarray(row[number], float).item() for number in (2, 4, 5))
        is_number = np.asarray(row[2]).dtype != bool
        has_twin = to_array(_expanded(row[0])).shape == to_array(_expanded(row[3])).shape
        return is_number and has_twin and set(ends) <= {0, 1}
    return False


def _starts_with_a_sample(file: File) -> bool:
    for size in (1 << 14, 1 << 20, 1 << 26):
        first, *later = pickles.beginning(file.read(size)) or [None]
        first = first[0] if isinstance(first, tuple) and first else first  # with its infos
        rows = first if isinstance(first, list) and first else later
        if size >= file.size or (rows and isinstance(rows[0], tuple | list) and len(rows) > 1):
            break
    return bool(rows) and _is_sample(rows[0]) and not _goes_on_past_its_ends(rows)


def _goes_on_past_its_ends(rows: Sequence[Any]) -> bool:
    """Then the fifth item is something else, such as the next action."""
    pairs = itertools.pairwise(filter(_is_sample, rows[:200]))
    ends = [np.array_equal(row[3], then[0]) for row, then in pairs if row[4] and not row[5]]
    return len(ends) > 2 and all(ends) and np.asarray(rows[0][4]).dtype != bool


def _is_array_of_samples(file: File) -> bool:
    with tolerating(Exception), file.open() as stream:
        read_header(stream)
        rows = pickles.load(stream, classes=pickles.ANY_CLASS)
        return _is_sample(rows[0])
    return False


def read(file: File) -> Iterator[Event]:
    with expecting(_WHAT):
        streams = load_samples(file)
    if not any(len(samples.order) for samples in streams):
        remedy = "Save the agent or memory again with full_save=True"
        raise bad(file, "holds no transitions, as MushroomRL leaves them out by default", remedy)
    for number, samples in enumerate(streams):
        if len(samples.order) and samples.order[0]:
            yield Note("Ring buffers put in time order; their first episode may lack its start", 1)
        yield from left_out(samples.unread, "not an array of numbers with a row for each step")
        prefix = file.stem if len(streams) == 1 else f"{file.stem}/env_{number}"
        yield from transitions.episodes(prefix, _blocks(samples))


def _blocks(samples: Samples) -> Iterator[Transitions]:
    if not len(samples.order):
        return
    first = _block(samples, samples.order[:1]).fields
    step = rows_per_block(sum(values.nbytes for values in first.values()))
    for start in range(0, len(samples.order), step):
        yield _block(samples, samples.order[start : start + step])


@expecting(_WHAT)
def _block(samples: Samples, rows: Array) -> Transitions:
    fields = _stack(samples.states, rows, "observation") | _stack(samples.actions, rows, "action")
    # A list holds whichever of int, float and NumPy scalar the environment gave at each step.
    reward = _stack(samples.rewards, rows, "reward")["reward"].reshape(len(rows))
    fields["reward"] = reward if isinstance(samples.rewards, np.ndarray) else reward.astype(float)
    fields |= {f"info/{key}": values[rows] for key, values in samples.infos.items()}
    absorbing, last = (
        flags(_stack(column, rows, name)[name])
        for name, column in (("absorbing", samples.absorbing), ("last", samples.last))
    )
    successors = _stack(samples.next_states, rows, "observation")
    return Transitions(fields, successors, Boundaries(last | absorbing, absorbing, last))


def _stack(column: Any, rows: Array, name: str) -> dict[str, Array]:
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        return {name: column[rows]}
    steps = [flatten(_expanded(column[row]), name) for row in rows.tolist()]
    if any(step.keys() != steps[0].keys() for step in steps):
        raise MalformedError(f"the steps differ in the keys of their {name}")
    stacked = {key: to_array([step[key] for step in steps]) for key in steps[0]}
    if any(values.dtype.kind not in "biuf" for values in stacked.values()):
        raise MalformedError(f"a step's {name} is not made of numbers")
    return stacked


def _expanded(value: Any) -> Any:
    """LazyFrames share their frames between steps, and are stacked only as each block is read."""
    frames = pickles.attributes(value).get("_frames")
    return value if frames is None else np.stack(frames)


FORMAT = Format(
    "mushroom",
    find,
    keeps_whole=_is_save,
)

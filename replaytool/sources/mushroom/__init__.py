"""MushroomRL 1.x and 2.x: data sets and replay memories, pickled or saved as `.msh`."""

import io
import pickletools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from replaytool.fields import Array, flatten
from replaytool.sources.base import Event, Found, Note, Options, Task, bad
from replaytool.sources.decoders import pickles, transitions
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.decoders.transitions import Borders, Transitions
from replaytool.sources.files import File
from replaytool.sources.mushroom.saves import Samples, load_samples

PICKLE_SUFFIXES = (".pkl", ".pickle")
_ARRAY_OF_OBJECTS = re.compile(rb"\x93NUMPY.*'\|O'.*'shape': \(\d", re.DOTALL)
_OPENERS = ("EMPTY_LIST", "LIST", "MARK")
_BOOKKEEPING = ("PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT")


def find(files: Sequence[File], options: Options) -> Found:
    for file in files:
        # Any pickle is tried if the user named the format. Otherwise it must look the part.
        named = file.suffix in PICKLE_SUFFIXES and (options.format or file.impostor())
        saved = file.suffix == ".msh" or "config" in file.zip_names
        objects = _ARRAY_OF_OBJECTS.match(file.head)
        if named or saved or objects or _starts_like_a_data_set(file):
            yield Task(file.name, [file], partial(read, file))


def _starts_like_a_data_set(file: File) -> bool:
    """Whether this is a pickle of a MushroomRL object, or of a list of rows that hold arrays."""
    if not file.head.startswith(b"\x80") and file.suffix not in PICKLE_SUFFIXES:
        return False
    names = []
    with suppress(Exception):
        for opcode, _, _ in pickletools.genops(io.BytesIO(file.head)):
            names.append(opcode.name)
    # It takes three opcodes to open a list and the first of its rows.
    opening = [name in _OPENERS for name in names if name not in _BOOKKEEPING][:3]
    return b"mushroom" in file.head or (opening == [True] * 3 and b"numpy" in file.head)


def read(file: File) -> Iterator[Event]:
    streams = load_samples(file)
    if not any(len(samples.order) for samples in streams):
        remedy = "Save the agent or memory again with full_save=True"
        raise bad(file, "holds no transitions, as MushroomRL leaves them out by default", remedy)
    for number, samples in enumerate(streams):
        if len(samples.order) and samples.order[0]:
            yield Note("Ring buffers put in time order; their first episode may lack its start", 1)
        prefix = file.stem if len(streams) == 1 else f"{file.stem}/env_{number}"
        yield from transitions.episodes(prefix, _blocks(samples))


def _blocks(samples: Samples) -> Iterator[Transitions]:
    if not len(samples.order):
        return
    first = _stack(samples.states, samples.order[:1], "observation")
    step = rows_per_block(sum(values.nbytes for values in first.values()))
    for start in range(0, len(samples.order), step):
        rows = samples.order[start : start + step]
        fields = _stack(samples.states, rows, "observation")
        fields |= _stack(samples.actions, rows, "action")
        # A list holds whichever of int, float and NumPy scalar the environment gave at each step.
        reward = _stack(samples.rewards, rows, "reward")["reward"].reshape(len(rows))
        is_typed = isinstance(samples.rewards, np.ndarray)
        fields["reward"] = reward if is_typed else reward.astype(float)
        fields |= {f"info/{key}": values[rows] for key, values in samples.infos.items()}
        absorbing, last = (
            _stack(column, rows, "flag")["flag"].reshape(len(rows)) != 0
            for column in (samples.absorbing, samples.last)
        )
        successors = _stack(samples.next_states, rows, "observation")
        yield Transitions(fields, successors, Borders(last | absorbing, absorbing, last))


def _stack(column: Any, rows: Array, name: str) -> dict[str, Array]:
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        return {name: column[rows]}
    steps = [flatten(_expanded(column[row]), name) for row in rows.tolist()]
    stacked = {key: np.array([step[key] for step in steps]) for key in steps[0]}
    if any(values.dtype.kind not in "biuf" for values in stacked.values()):
        raise ValueError(f"a step's {name} is not made of numbers")
    return stacked


def _expanded(value: Any) -> Any:
    """LazyFrames share their frames between steps, and are stacked only as each block is read."""
    frames = pickles.attributes(value).get("_frames")
    return value if frames is None else np.stack(frames)

"""Dreamer's `.npz` files. Both versions use the same keys, with the actions one row apart."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array, is_observation, is_under
from replaytool.sources.base import Bad, End, Event, Format, Found, Note, Options, Steps, Task
from replaytool.sources.decoders.npy import NpyRows, is_npz, npz_keys, open_npz
from replaytool.sources.decoders.rows import (
    Rows,
    blocks,
    cut,
    flags,
    length_of,
    observation_at,
    steps,
    unequal_rows,
)
from replaytool.sources.errors import MalformedError, bad, explained
from replaytool.sources.files import File
from replaytool.sources.naming import distinct, left_out

_CHUNK_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-([0-9A-Za-z]{22})-([0-9A-Za-z]{22})-(\d+)")
_BOOKKEEPING = re.compile(r"is_first|is_last|is_terminal|done|stepid|id")
_MODEL_STATE = re.compile(r"(enc|dyn|dec)/.*|deter|stoch")
_INFO = re.compile(r"log[_/].*|discount|logprob|reset|physics|achievement_.*|ainventory_.*")
_SKILLS = ("skill", "task", "z")  # what ExORL's agents save beside a plain `observation`
_MARKS = ("is_first", "is_last", "is_terminal")
_CHOOSE = "Pass --format dreamer-v2, dreamer-v3 or npz to say how its rows align"


def _name(key: str, keys: Collection[str]) -> str:
    if key == "reward" or is_under(key, "action"):
        return key
    if key.startswith("action_") and "action" not in keys:
        return f"action/{key}"
    # Crafter logs much besides the image, and only the image is observed.
    is_crafter = "done" in keys and "is_first" not in keys
    is_logged = _INFO.fullmatch(key) or (is_crafter and key not in ("image", "observation"))
    is_skill = key in _SKILLS and "observation" in keys
    return f"info/{key}" if is_logged or is_skill else f"observation/{key}"


def _columns(
    file: File, arrays: Mapping[str, NpyRows], rows: int | None = None
) -> tuple[dict[str, Rows], list[Note]]:
    state = [key for key in arrays if _MODEL_STATE.fullmatch(key)]
    keys = [key for key in arrays if key not in state and not _BOOKKEEPING.fullmatch(key)]
    pickled = [key for key in keys if arrays[key].dtype.hasobject]
    wanted = {key: _name(key, arrays) for key in keys if key not in pickled}
    if [name for name in wanted.values() if is_observation(name)] == ["observation/observation"]:
        wanted["observation"] = "observation"
    names, renamed = distinct(wanted)
    notes = [
        *renamed,
        *left_out(state, "the model's cached state"),
        *left_out(pickled, "pickled Python objects, which are never loaded", warning=True),
    ]
    columns: dict[str, Rows] = {name: arrays[key] for key, name in names.items()}
    if not any(is_under(name, "action") for name in columns):
        raise bad(
            file, "has no 'action' key", "Rename the action's key to 'action' or 'action/...'"
        )
    measured = columns | {key: arrays[key] for key in (*_MARKS, "done") if key in arrays}
    lengths = {column.shape[:1] for column in measured.values()}
    if len(lengths) > 1 or lengths.pop() < (rows or 1,):
        raise unequal_rows(measured)
    return columns, notes


def _is_episode(file: File, keys: set[str]) -> bool:
    crafter = re.search(r"-ach\d+-len\d+$", file.stem) or any("achievement_" in key for key in keys)
    marked = crafter or "discount" in keys or keys >= {"is_first", "is_terminal"}
    return any(is_under(key, "action") for key in keys) and bool(
        marked or keys >= {"is_first", "is_last"}
    )


def find_episodes(files: Sequence[File], options: Options) -> Found:
    for file in sorted(files, key=lambda file: file.name):
        if is_npz(file) and (options.format or _is_episode(file, npz_keys(file))):
            read = partial(read_episode, file, options.format is not None)
            yield Task(file.name, [file], read, episodes=[file.stem])


def read_episode(file: File, told: bool) -> Iterator[Event]:
    """DreamerV2 and its relatives: row t holds the action and reward that led to it."""
    with open_npz(file) as arrays:
        columns, notes = _columns(file, arrays)
        yield from notes
        taken = [rows for name, rows in columns.items() if name.startswith(("action", "reward"))]
        length, filler = length_of(taken[0]) - 1, not any(_is_set(rows[:1]) for rows in taken)
        named = re.search(rf"(-|_|len)({length}|{length + 1})$", file.stem)
        plain = filler and (named or "discount" not in arrays or "is_first" in arrays)
        if not told and not plain:
            raise bad(file, "has Dreamer's keys, but not plainly Dreamer's alignment", _CHOOSE)
        if length < 1:
            raise bad(file, "holds an observation and no step", "Remove it")
        marks = {key: flags(arrays[key]) for key in (*_MARKS, "done") if key in arrays}
        if marks.get("is_first", np.zeros(1))[1:].any():
            raise bad(file, "holds several episodes, as a DreamerV3 chunk does", _CHOOSE)
        shifts = {name: 1 for name in columns if not is_observation(name)}
        yield from steps(file.stem, columns, 0, length, shifts)
        spent = "discount" in arrays and not _is_set(arrays["discount"][length:])
        terminated = marks["is_terminal"][-1] if "is_terminal" in marks else spent
        ended = any(marks[key][-1] for key in ("is_last", "done") if key in marks)
        yield End(file.stem, terminated, ended, observation_at(columns, length))
    yield Note(
        "DreamerV2 alignment: all but the observations moved one row earlier, filler row dropped"
    )


def _is_set(values: Array) -> bool:
    if values.dtype.kind not in "biuf":
        raise MalformedError(f"has {values.dtype} values where Dreamer saves numbers")
    return bool(values.any())


class Chunk(NamedTuple):
    file: File
    id: str
    successor: str
    length: int


def find_chunks(files: Sequence[File], options: Options) -> Found:
    """DreamerV3: each environment's stream is a chain of chunks, linked by their names."""
    chunks: dict[tuple[PurePosixPath, str], Chunk] = {}
    for file in sorted(files, key=lambda file: file.name):
        if not is_npz(file):
            continue
        if match := _CHUNK_NAME.fullmatch(file.location.stem):
            yield file
            chunk, key = Chunk(file, match[1], match[2], int(match[3])), (file.folder, match[1])
            yield Note("Chunks passed over for a fuller save of themselves", int(key in chunks))
            if key not in chunks or chunk.length > chunks[key].length:
                chunks[key] = chunk
        elif options.format or "stepid" in (keys := npz_keys(file)) or keys >= {"id", "is_first"}:
            cause = "a DreamerV3 chunk whose name no longer links it to its neighbours"
            yield Task.broken([file], bad(file, cause, "Restore the name that Dreamer gave it"))
    followers = {(chunk.file.folder, chunk.successor) for chunk in chunks.values()}
    for key in [*(key for key in chunks if key not in followers), *chunks]:
        chain = []
        while key in chunks:
            chain.append(chunks.pop(key))
            key = key[0], chain[-1].successor
        if chain:
            own = [chunk.file for chunk in chain]
            yield Task(own[0].name, own, partial(read_chain, chain))


def read_chain(chain: Sequence[Chunk]) -> Iterator[Event]:
    """Row t holds the action taken there, and the reward that led to it."""
    folder = chain[0].file.name.rpartition("/")[0]
    prefix, number, started = f"{folder}/{chain[0].id}".lstrip("/"), 0, False
    carried: dict[str, Array] = {}  # the last row so far, whose outcome is in the next block
    for chunk in chain:
        try:
            for rows in _chunk_blocks(chunk):
                if isinstance(rows, Note):
                    yield rows
                    continue
                if carried and _outline(carried) != _outline(rows):
                    raise MalformedError("its arrays differ from those of the chunk before it")
                if not carried and not rows["is_first"][0]:
                    yield Note("Episodes that lack their start, as earlier chunks are gone", 1)
                if carried:
                    rows = {key: np.concatenate([carried[key], rows[key]]) for key in rows}
                carried = cut(rows, slice(-1, None))
                marks = {key: rows.pop(key) for key in _MARKS}
                count = len(marks["is_first"])
                finals = np.flatnonzero(marks["is_last"][:-1] | marks["is_first"][1:]).tolist()
                for before, final in zip([-1, *finals], [*finals, count - 1], strict=True):
                    episode = f"{prefix}/episode_{number}"
                    if final > before + 1:
                        taken = cut(rows, slice(before + 1, final))
                        taken["reward"] = rows["reward"][before + 2 : final + 1]
                        yield Steps(episode, taken)
                        started = True
                    if started and (final < count - 1 or marks["is_last"][final]):
                        ending = marks["is_terminal"][final], marks["is_last"][final]
                        yield End(episode, *ending, observation_at(rows, final))
                        number, started = number + 1, False
                    elif final < count - 1 and marks["is_first"][final]:
                        yield Note("Episodes dropped, as they have no step", 1, warning=True)
        except Exception as error:
            yield Bad(str(explained(chunk.file, error)), [f"{prefix}/episode_{number}"])
            number, started, carried = number + 1, False, {}
    if started:
        yield End(f"{prefix}/episode_{number}", final=observation_at(carried, 0))
    yield Note(
        "DreamerV3 alignment: rewards moved one row earlier, actions with no outcome dropped"
    )


def _outline(block: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: values.shape[1:] for name, values in block.items()}


def _chunk_blocks(chunk: Chunk) -> Iterator[dict[str, Array] | Note]:
    with open_npz(chunk.file) as arrays:
        columns, notes = _columns(chunk.file, arrays, chunk.length)
        if "reward" not in columns:
            raise MalformedError("lacks the array 'reward'")
        yield from notes
        columns |= {key: flags(arrays[key]) for key in _MARKS}
        # Early releases saved the whole buffer, with uninitialised memory past the length.
        for rows in blocks(columns, 0, chunk.length):
            yield cut(columns, rows)


EPISODES = Format("dreamer-v2", find_episodes)
CHUNKS = Format("dreamer-v3", find_chunks)

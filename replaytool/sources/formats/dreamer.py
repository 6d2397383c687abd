"""The `dreamer-v2` and `dreamer-v3` formats: the `.npz` replay files of the Dreamer agents.

DreamerV2 and its relatives (dreamerv3-torch, Crafter, DrQ-v2 and ExORL) save one episode in each
file. Row t holds an observation, and the action and reward that led to it, so the first row's
action and reward are padding. Everything but the observations is moved one row earlier.

DreamerV3 saves each environment's stream of steps in chunks, whose file names link them into a
chain. Episodes run across chunks. Row t holds an observation, the action taken there, and the
reward that led to it. So only rewards are moved, and the action at a final observation is dropped.

Both versions use the same keys, although their actions are one row apart. For that reason a file is
refused if its version is unclear, until `--format` says which it is.
"""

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
from replaytool.wording import counted

# <time>-<this chunk's id>-<the next chunk's id>-<length>
_CHUNK_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-([0-9A-Za-z]{22})-([0-9A-Za-z]{22})-(\d+)")
_BOOKKEEPING = re.compile(r"is_first|is_last|is_terminal|done|stepid|id")
_MODEL_STATE = re.compile(r"(enc|dyn|dec)/.*|deter|stoch")
_INFO = re.compile(r"log[_/].*|discount|logprob|reset|physics|achievement_.*|ainventory_.*")
_SKILLS = ("skill", "task", "z")  # what ExORL's agents save beside a plain `observation`
_FLAGS = ("is_first", "is_last", "is_terminal")
_MISSING_START = Note.counted(
    "dreamer-v3-missing-start",
    1,
    "episode lacks its first steps, because the chunk that held them is missing or unreadable",
    "episodes lack their first steps, because the chunks that held them are missing or unreadable",
)
_EMPTY_EPISODE = Note.counted(
    "empty-episodes",
    1,
    "episode was dropped, because it has no steps",
    "episodes were dropped, because they have no steps",
    warning=True,
)


def _field_name(key: str, keys: Collection[str]) -> str:
    """Return the field name for one of a file's `keys`. An unknown key is an observation."""
    if key == "reward" or is_under(key, "action"):
        return key
    if key.startswith("action_") and "action" not in keys:
        return f"action/{key}"
    # Crafter logs many values, but its agents observe only the image.
    is_crafter = "done" in keys and "is_first" not in keys
    is_logged = _INFO.fullmatch(key) or (is_crafter and key not in ("image", "observation"))
    is_skill = key in _SKILLS and "observation" in keys
    return f"info/{key}" if is_logged or is_skill else f"observation/{key}"


def _columns(
    file: File, arrays: Mapping[str, NpyRows], min_rows: int = 1
) -> tuple[dict[str, Rows], list[Note]]:
    """Return a file's arrays by field name, and notes on those that were renamed or left out."""
    state = [key for key in arrays if _MODEL_STATE.fullmatch(key)]
    keys = [key for key in arrays if key not in state and not _BOOKKEEPING.fullmatch(key)]
    pickled = [key for key in keys if arrays[key].dtype.hasobject]
    preferred = {key: _field_name(key, arrays) for key in keys if key not in pickled}
    if list(filter(is_observation, preferred.values())) == ["observation/observation"]:
        preferred["observation"] = "observation"
    names, rename_notes = distinct(preferred)
    notes = [
        *rename_notes,
        *left_out(state, "the world model's cached state is not part of the episode"),
        *left_out(
            pickled,
            "pickled Python objects are never loaded. To keep the data, save it as numeric arrays",
            warning=True,
        ),
    ]
    columns: dict[str, Rows] = {name: arrays[key] for key, name in names.items()}
    if not any(is_under(name, "action") for name in columns):
        remedy = "Rename the array of actions to 'action', or its parts to 'action/<part>'"
        raise bad(file, "the file has no 'action' array", remedy)
    per_step = columns | {key: arrays[key] for key in (*_FLAGS, "done") if key in arrays}
    if len({rows.shape[:1] for rows in per_step.values()}) > 1:
        raise unequal_rows(per_step)
    num_rows = length_of(next(iter(per_step.values())))
    if not num_rows:
        raise MalformedError("the file's arrays have no rows", "Remove the file")
    if num_rows < min_rows:
        raise MalformedError(
            f"the file's name says that it has {counted(min_rows, 'row')}, but its arrays have "
            f"{num_rows:,}"
        )
    return columns, notes


def _is_episode(file: File, keys: set[str]) -> bool:
    """Return whether a file's name and keys are those of a DreamerV2 episode."""
    if not any(is_under(key, "action") for key in keys):
        return False
    has_crafter_name = re.search(r"-ach\d+-len\d+$", file.stem) is not None
    is_crafter = has_crafter_name or any("achievement_" in key for key in keys)
    has_flags = "is_first" in keys and ("is_terminal" in keys or "is_last" in keys)
    return is_crafter or has_flags or "discount" in keys


def find_episodes(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each DreamerV2 episode file."""
    for file in sorted(files, key=lambda file: file.name):
        if is_npz(file) and (options.format or _is_episode(file, npz_keys(file))):
            read = partial(read_episode, file, options.format is not None)
            yield Task(file.name, [file], read, episodes=[file.stem])


def read_episode(file: File, is_explicit: bool) -> Iterator[Event]:
    """Yield the events of a DreamerV2 episode.

    Unless the user named the format (`is_explicit`), the file must clearly have its alignment.
    """
    with open_npz(file) as arrays:
        columns, notes = _columns(file, arrays)
        yield from notes
        action_and_reward = [
            rows for name, rows in columns.items() if name.startswith(("action", "reward"))
        ]
        length = length_of(action_and_reward[0]) - 1
        starts_with_zeros = not any(_any_nonzero(rows[:1]) for rows in action_and_reward)
        name_has_length = re.search(rf"(-|_|len)({length}|{length + 1})$", file.stem) is not None
        # Other programs save a 'discount' too, so that key is not enough evidence by itself.
        only_discount = "discount" in arrays and "is_first" not in arrays and not name_has_length
        if not is_explicit and (not starts_with_zeros or only_discount):
            raise bad(
                file,
                "the file has Dreamer's keys, but it is unclear which observation each action "
                "belongs to",
                "Pass --format dreamer-v2 if each row has the action that led to its observation, "
                "or --format npz if it has the action taken there",
            )
        if length < 1:
            raise bad(file, "the episode has one observation, but no steps", "Remove the file")
        flag_columns = {key: flags(arrays[key]) for key in (*_FLAGS, "done") if key in arrays}
        if "is_first" in flag_columns and flag_columns["is_first"][1:].any():
            raise bad(
                file,
                "the file holds several episodes, but a DreamerV2 file holds only one",
                "If it is a DreamerV3 chunk, restore the name that Dreamer gave it. Otherwise, "
                "pass --format npz",
            )
        shifts = {name: 1 for name in columns if not is_observation(name)}
        yield from steps(file.stem, columns, 0, length, shifts)
        zero_discount = "discount" in arrays and not _any_nonzero(arrays["discount"][length:])
        if "is_terminal" in flag_columns:
            terminated = flag_columns["is_terminal"][-1]
        else:
            terminated = zero_discount
        ended = any(flag_columns[key][-1] for key in ("is_last", "done") if key in flag_columns)
        yield End(file.stem, terminated, ended, observation_at(columns, length))
    yield Note(
        "Actions, rewards and infos were moved one row earlier, because DreamerV2 saves them with "
        "the observation that follows. Their first row, which is padding, was dropped",
        code="dreamer-v2-alignment",
    )


def _any_nonzero(values: Array) -> bool:
    if values.dtype.kind not in "biuf":
        raise MalformedError(
            f"the actions, rewards or discounts are {values.dtype!s:.100} values, not numbers"
        )
    return bool(values.any())


class Chunk(NamedTuple):
    """A DreamerV3 chunk file, with the ids and the number of rows that its name gives."""

    file: File
    id: str
    next_id: str
    length: int


def find_chunks(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each chain of DreamerV3 chunks, which is one environment's stream."""
    chunks: dict[tuple[PurePosixPath, str], Chunk] = {}
    for file in sorted(files, key=lambda file: file.name):
        if not is_npz(file):
            continue
        if match := _CHUNK_NAME.fullmatch(file.location.stem):
            yield file
            chunk = Chunk(file, match[1], match[2], int(match[3]))
            key = file.folder, chunk.id
            if key in chunks:
                reason = "because another file is a more complete save of the same chunk"
                yield Note.counted(
                    "dreamer-v3-superseded-chunks",
                    1,
                    f"chunk file was skipped, {reason}",
                    f"chunk files were skipped, each {reason}",
                )
            if key not in chunks or chunk.length > chunks[key].length:
                chunks[key] = chunk
        elif options.format or _has_chunk_keys(npz_keys(file)):
            cause = (
                "the file is not named as a DreamerV3 chunk, <time>-<id>-<next id>-<length>.npz, "
                "so it cannot be linked to the chunks before and after it"
            )
            yield Task.broken([file], bad(file, cause, "Restore the name that Dreamer gave it"))
    followers = {(chunk.file.folder, chunk.next_id) for chunk in chunks.values()}
    starts = [key for key in chunks if key not in followers]
    # Chunks whose links form a cycle have no start, so all the other keys are tried afterwards.
    for key in [*starts, *chunks]:
        chain = []
        while key in chunks:
            chain.append(chunks.pop(key))
            key = key[0], chain[-1].next_id
        if chain:
            chain_files = [chunk.file for chunk in chain]
            yield Task(chain_files[0].name, chain_files, partial(read_chain, chain))


def _has_chunk_keys(keys: set[str]) -> bool:
    return "stepid" in keys or keys >= {"id", "is_first"}


def read_chain(chain: Sequence[Chunk]) -> Iterator[Event]:
    """Yield the events of a chain of DreamerV3 chunks. Reading continues after a bad chunk."""
    folder = chain[0].file.name.rpartition("/")[0]
    prefix = f"{folder}/{chain[0].id}".lstrip("/")
    number = 0
    has_steps = False  # whether the current episode has any yet
    # The last row so far is held back, because its reward is in the next block.
    last_row: dict[str, Array] = {}
    for chunk in chain:
        try:
            for rows in _chunk_blocks(chunk):
                if isinstance(rows, Note):
                    yield rows
                    continue
                if last_row:
                    if _row_shapes(last_row) != _row_shapes(rows):
                        raise MalformedError(
                            "the chunk's arrays have other names or shapes than those of the chunk "
                            "before it"
                        )
                    rows = {key: np.concatenate([last_row[key], rows[key]]) for key in rows}
                elif not rows["is_first"][0]:
                    yield _MISSING_START
                last_row = cut(rows, slice(-1, None))
                is_first = rows.pop("is_first")
                is_last = rows.pop("is_last")
                is_terminal = rows.pop("is_terminal")
                block_end = len(is_first) - 1
                final_rows = np.flatnonzero(is_last[:-1] | is_first[1:]).tolist()
                start = 0
                for stop in [*final_rows, block_end]:
                    episode = f"{prefix}/episode_{number}"
                    if stop > start:
                        block = cut(rows, slice(start, stop))
                        block["reward"] = rows["reward"][start + 1 : stop + 1]
                        yield Steps(episode, block)
                        has_steps = True
                    if has_steps and (stop < block_end or is_last[stop]):
                        final = observation_at(rows, stop)
                        yield End(episode, is_terminal[stop], is_last[stop], final)
                        number += 1
                        has_steps = False
                    elif stop < block_end and is_first[stop]:
                        yield _EMPTY_EPISODE
                    start = stop + 1
        except Exception as error:
            yield Bad(str(explained(chunk.file, error)), [f"{prefix}/episode_{number}"])
            number += 1
            has_steps = False
            last_row = {}
    if has_steps:
        yield End(f"{prefix}/episode_{number}", final=observation_at(last_row, 0))
    yield Note(
        "Rewards were moved one row earlier, because DreamerV3 saves them with the observation "
        "that follows. The action at each final observation has no outcome, and was dropped",
        code="dreamer-v3-alignment",
    )


def _row_shapes(block: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: values.shape[1:] for name, values in block.items()}


def _chunk_blocks(chunk: Chunk) -> Iterator[dict[str, Array] | Note]:
    """Yield a chunk's notes, and then its fields and flags, a block of rows at a time."""
    with open_npz(chunk.file) as arrays:
        columns, notes = _columns(chunk.file, arrays, chunk.length)
        if "reward" not in columns:
            raise MalformedError("the chunk has no 'reward' array")
        yield from notes
        columns |= {key: flags(arrays[key]) for key in _FLAGS}
        # Early releases saved the whole buffer, with uninitialised memory past the length.
        for rows in blocks(columns, 0, chunk.length):
            yield cut(columns, rows)


EPISODES = Format("dreamer-v2", find_episodes)
CHUNKS = Format("dreamer-v3", find_chunks)

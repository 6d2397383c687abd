"""D4RL: one HDF5 file with all episodes end to end, and flags that may or may not part them.

The files of d3rlpy 0 and 1 look the same, and differ in their flags and rewards.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.fields import Array, is_under
from replaytool.sources.base import Event, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.containers import HDF5
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.hdf5 import is_hdf5, leaves, open_hdf5, root_keys
from replaytool.sources.decoders.rows import Rows, flags, length_of, unequal_rows
from replaytool.sources.decoders.transitions import TERMINAL, Boundaries, episodes_with_final_rows
from replaytool.sources.errors import bad
from replaytool.sources.files import File
from replaytool.sources.naming import as_columns, field_for, left_out
from replaytool.sources.plain import finding, indexes, names, reader
from replaytool.sources.plain.bundles import Bundle

_NEXT = "next_observations"
_MARKS = ("terminals", "timeouts", "episode_terminals")
_REQUIRED = {"observations", "actions", "terminals"}
_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}
_NOT_STEPS = ("metadata", "virtual")  # though a first dimension in them may match by chance
_D3RLPY_SETTINGS = ("create_mask", "mask_size", "discrete_action", "version")


def find(files: Sequence[File], options: Options) -> Found:
    for file in filter(is_hdf5, files):
        yield from or_broken(_task(file, options), [file])


def _task(file: File, options: Options) -> Found:
    if options.format or root_keys(file) >= _REQUIRED:
        with open_hdf5(file) as root:
            arrays = leaves(root, skip=_NOT_STEPS)
            length, is_own = length_of(arrays["terminals"]), _has_its_layout(arrays, options)
        if is_own:
            yield Task(file.name, [file], partial(read, file, options), steps=length)
        else:
            own = Bundle(file.stem, {"": file}, HDF5)
            yield Task(file.name, [file], partial(finding.read, own, options), is_mapped=True)


def _has_its_layout(arrays: Mapping[str, Rows], options: Options) -> bool:
    """People use the same three names for layouts of their own."""
    length, others = length_of(arrays["terminals"]), arrays.keys() - {*_MARKS, *_D3RLPY_SETTINGS}
    roles = set(map(names.role_of, others))
    is_flat = arrays["terminals"].shape[1:] in ((), (1,)) and options.time_axis != 1
    has_spare = any(length_of(r) > length for k, r in arrays.items() if is_under(k, "observations"))
    is_split = not arrays.keys().isdisjoint(_MARKS[1:]) or any(map(_is_successor, arrays))
    has_borders = not roles.isdisjoint((*names.INDEXES, *names.FLAGS))
    is_ring = any(names.role_of(key) in names.RING and not arrays[key].shape for key in others)
    ids = (arrays[key] for key in others if names.role_of(key) == "ids")
    is_tangled = any(rows.shape == (length,) and indexes.take_turns(rows[:]) for rows in ids)
    is_odd = has_spare or is_ring or is_tangled
    return is_flat and not is_odd and (is_split or not has_borders)


def read(file: File, options: Options) -> Iterator[Event]:
    with open_hdf5(file) as root:
        arrays = leaves(root, skip=_NOT_STEPS)
        settings = {key for key in _D3RLPY_SETTINGS if key in arrays and not arrays[key].shape}
        marks = {key: flags(arrays.take(key)) for key in _MARKS if key in arrays}
        length = len(marks["terminals"])
        essential = marks | {key: rows for key, rows in arrays.items() if _is_essential(key)}
        if any(length_of(rows) != length for rows in essential.values()):
            raise unequal_rows(essential)
        others = [key for key, rows in arrays.items() if length_of(rows) != length]
        yield from left_out([*others, *(key for key in _NOT_STEPS if key in root)], "not per step")
        following = {key: arrays.take(key) for key in list(arrays) if _is_successor(key)}
        successors = {
            "observation" + key.removeprefix(_NEXT): rows for key, rows in following.items()
        }
        boundaries, notes, keep_terminals = _borders(file, marks, bool(successors), options)
        wanted = {key: field_for(key, _NAMES) for key in arrays if key not in others}
        if keep_terminals:
            arrays["terminals"], wanted = marks["terminals"], {"terminals": TERMINAL} | wanted
        columns, renamed = as_columns(arrays, wanted)
        yield from (*arrays.notes, *notes, *renamed)
        may_be_late = "timeouts" not in marks and not successors and "reward" in columns
        if may_be_late and _has_late_rewards(settings, columns["reward"], boundaries, options):
            if options.max_episode_steps or options.split_on != "auto":
                cause = "is from d3rlpy 0, whose own flags mark the rows of final observations"
                raise bad(file, cause, "Drop --split-on and --max-episode-steps")
            yield from episodes_with_final_rows(file.stem, columns, boundaries, {"reward": 1})
            yield Note(
                "Read as d3rlpy 0: rewards moved one row earlier, and last rows are final "
                "observations. If the file is not, pass --option rewards=in_step",
                warning="create_mask" not in settings and not options.switch("rewards"),
            )
        else:
            stream = transitions.from_columns(columns, successors, boundaries)
            yield from transitions.episodes(file.stem, stream)


def _is_successor(key: str) -> bool:
    return is_under(key, _NEXT)


def _is_essential(key: str) -> bool:
    return _is_successor(key) or not field_for(key, _NAMES).startswith("info")


def _borders(
    file: File, marks: Mapping[str, Array], has_successors: bool, options: Options
) -> tuple[Boundaries, list[Note], bool]:
    terminals, timeouts = marks["terminals"], marks.get("timeouts")
    if (ends := marks.get("episode_terminals")) is not None:
        if options.split_on != "auto":
            return transitions.choose_boundaries(terminals, ends & ~terminals, options, False)
        # d3rlpy sets `terminals` on the row before an episode's last too.
        boundaries, _, _ = transitions.choose_boundaries(
            terminals & ends, ends & ~terminals, options, False
        )
        early = Note("Terminal flags dropped that end no episode", int((terminals & ~ends).sum()))
        return boundaries, [Note("Episodes were split on 'episode_terminals' alone"), early], False
    told = options.max_episode_steps or options.split_on != "auto"
    if timeouts is None and not has_successors and not told:
        raise bad(
            file,
            "has no 'timeouts', so nothing shows where episodes hit their time limit",
            "Pass --max-episode-steps (1000 for locomotion), or --split-on terminals",
        )
    return transitions.choose_boundaries(terminals, timeouts, options, goal_flags=True)


def _has_late_rewards(
    settings: set[str], rewards: Rows, boundaries: Boundaries, options: Options
) -> bool:
    """d3rlpy 0's earliest files lack `create_mask`, but have a filler for each first reward."""
    if told := options.switch("rewards"):
        return told == "late"
    if "version" in settings or not settings & {"create_mask", "discrete_action"}:
        return False
    firsts = np.flatnonzero(np.r_[True, boundaries.last][:-1]).tolist()
    return "create_mask" in settings or not any(rewards[n : n + 1].any() for n in firsts)


FORMAT = Format(
    "d4rl", find, options={"rewards": ("in_step", "late")} | reader.OPTIONS, flags=reader.FLAGS
)

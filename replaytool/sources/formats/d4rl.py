"""The `d4rl` format: HDF5 files from the D4RL benchmark, and from d3rlpy 0.x and 1.x.

A file has all its episodes end to end in `observations`, `actions` and `rewards`. The flags
`terminals` and `timeouts` usually mark each episode's last row, but not in every environment, so
`--split-on` can choose which flags count. If there is a `next_observations`, it supplies the final
observations.

Those versions of d3rlpy use the same names, but mark last rows with `episode_terminals`. In 0.x,
each reward is also one row late, and each episode's last row only holds its final observation.
A file that has these names in some other layout goes to the general reader in `sources/infer`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import Array, is_under
from replaytool.sources.base import Event, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.containers import HDF5
from replaytool.sources.decoders.hdf5 import is_hdf5, leaves, open_hdf5, root_keys
from replaytool.sources.decoders.rows import Rows, flags, length_of, unequal_rows
from replaytool.sources.errors import bad
from replaytool.sources.files import File
from replaytool.sources.formats import layouts
from replaytool.sources.infer import names, review
from replaytool.sources.infer.boundaries import take_turns
from replaytool.sources.infer.bundles import Bundle
from replaytool.sources.infer.sampling import BundleReader
from replaytool.sources.naming import as_columns, left_out
from replaytool.sources.recipe import roles
from replaytool.sources.recipe.boundaries import TERMINAL, Boundaries, choose_boundaries
from replaytool.sources.recipe.options import FLAGS, OPTIONS, recipe_of
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.split import Table, numbered

# `_find_boundaries` reads the flags, whose meaning differs between environments.
RECIPE = Recipe(
    fields={
        "observation": "observations",
        "next_observation": "next_observations",
        "action": "actions",
        "reward": "rewards",
        "info": "infos",
    },
)
_D3RLPY_0 = replace(RECIPE, last_row="final_observation", shift=("reward",))
_FLAGS = ("terminals", "timeouts", "episode_terminals")
_REQUIRED = {"observations", "actions", "terminals"}
# These groups are left out by name, because an array in them may have a row per step by chance.
_NOT_STEPS = ("metadata", "virtual")
# With a recipe, a file is read by the general `hdf5` format.
_OWN_FLAGS = tuple(flag for flag in FLAGS if flag != "recipe")
_D3RLPY_SETTINGS = ("create_mask", "mask_size", "discrete_action", "version")


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each HDF5 file that has `observations`, `actions` and `terminals`."""
    for file in filter(is_hdf5, files):
        yield from or_broken(_task(file, options), [file])


def _task(file: File, options: Options) -> Found:
    if options.format or root_keys(file) >= _REQUIRED:
        with open_hdf5(file) as root:
            arrays = leaves(root, skip=_NOT_STEPS)
            length = length_of(arrays["terminals"])
            is_d4rl = _has_d4rl_layout(arrays, options)
        if is_d4rl:
            yield Task(file.name, [file], partial(read, file, options), steps=length)
        else:
            bundle = Bundle(file.stem, {"": file}, HDF5)
            yield Task(file.name, [file], BundleReader(bundle, options), is_mapped=True)


def _has_d4rl_layout(arrays: Mapping[str, Rows], options: Options) -> bool:
    """Return whether the arrays are laid out as in D4RL. People reuse its names in other ways."""
    length = length_of(arrays["terminals"])
    role_by_key = {key: names.role_of(key) for key in arrays.keys() - {*_FLAGS, *_D3RLPY_SETTINGS}}
    is_flat = arrays["terminals"].shape[1:] in ((), (1,)) and options.time_axis != 1
    has_final_rows = any(
        length_of(rows) > length for key, rows in arrays.items() if is_under(key, "observations")
    )
    is_ring_buffer = any(
        role in roles.RING and not arrays[key].shape for key, role in role_by_key.items()
    )
    episode_ids = (arrays[key] for key, role in role_by_key.items() if role is roles.Role.IDS)
    is_interleaved = any(rows.shape == (length,) and take_turns(rows[:]) for rows in episode_ids)
    if options.observation_after_action or options.switch("breaks") == "ignore":
        return False
    if not is_flat or has_final_rows or is_ring_buffer or is_interleaved:
        return False
    has_d4rl_boundaries = (
        "timeouts" in arrays
        or "episode_terminals" in arrays
        or any(is_under(key, "next_observations") for key in arrays)
    )
    has_other_boundaries = any(
        role in (*roles.INDEXES, *roles.FLAGS) for role in role_by_key.values()
    )
    # D4RL's files all have rewards, so one without them need not be asked for its time limit.
    is_settled = options.max_episode_steps or options.split_on != "auto"
    may_be_d4rl = "rewards" in arrays or bool(is_settled)
    return has_d4rl_boundaries or (may_be_d4rl and not has_other_boundaries)


def read(file: File, options: Options) -> Iterator[Event]:
    """Yield the events of all the episodes in a file."""
    with open_hdf5(file) as root:
        arrays = leaves(root, skip=_NOT_STEPS)
        settings = {key for key in _D3RLPY_SETTINGS if key in arrays and not arrays[key].shape}
        flag_columns = {key: flags(arrays.take(key)) for key in _FLAGS if key in arrays}
        length = len(flag_columns["terminals"])
        fields = layouts.fields_of(arrays, RECIPE)
        per_step = {key for key, rows in arrays.items() if length_of(rows) == length}
        # An info that lacks a row for each step is left out, but any other such array is an error.
        essential = flag_columns | {
            key: rows for key, rows in arrays.items() if not is_under(fields[key], "info")
        }
        if any(length_of(rows) != length for rows in essential.values()):
            raise unequal_rows(essential)
        skipped_groups = [key for key in _NOT_STEPS if key in root]
        yield from left_out(
            [*arrays.keys() - per_step, *skipped_groups],
            "only arrays with a row for each step are kept",
        )
        next_observations = {
            name.removeprefix("next_"): arrays.take(key)
            for key, name in fields.items()
            if is_under(name, "next_observation")
        }
        boundaries, notes, keep_terminals = _find_boundaries(
            file, flag_columns, bool(next_observations), options
        )
        preferred = {key: fields[key] for key in arrays if key in per_step}
        if keep_terminals:
            arrays["terminals"] = flag_columns["terminals"]
            preferred = {"terminals": TERMINAL} | preferred
        columns, rename_notes = as_columns(arrays, preferred)
        yield from (*arrays.notes, *notes, *rename_notes)
        may_be_d3rlpy_0 = (
            "timeouts" not in flag_columns and not next_observations and "reward" in columns
        )
        recipe = RECIPE
        if may_be_d3rlpy_0 and _has_late_rewards(settings, columns["reward"], boundaries, options):
            recipe = _D3RLPY_0
            yield _accept_d3rlpy_0(file, settings, options)
        table = Table(columns, boundaries, next_observations)
        yield from review.small_breaks(table)
        yield from layouts.episodes(table, recipe, numbered(file.stem))


def _accept_d3rlpy_0(file: File, settings: set[str], options: Options) -> Note:
    """Return the note for a file from d3rlpy 0.x, or raise an error if the options do not fit."""
    if options.max_episode_steps or options.split_on != "auto":
        raise bad(
            file,
            "the file is read as d3rlpy 0.x, whose flags mark the rows of final observations, so "
            "it cannot be split anywhere else",
            "Leave out --split-on and --max-episode-steps. If the file is not from that version, "
            "pass --option rewards=in_step",
        )
    return Note(
        "The data was read as d3rlpy 0.x saves it, with a padding reward of 0 at the start of "
        "every episode. So rewards were moved one row earlier, and each episode's last row became "
        "its final observation. If each row's reward belongs to that row's action, pass "
        "--option rewards=in_step, which undoes both changes",
        warning="create_mask" not in settings and not options.switch("rewards"),
        code="d3rlpy-late-rewards",
    )


def _find_boundaries(
    file: File, flag_columns: Mapping[str, Array], has_next_observations: bool, options: Options
) -> tuple[Boundaries, list[Note], bool]:
    """Return the episodes' boundaries, notes, and whether to keep `terminals` as a field."""
    terminals = flag_columns["terminals"]
    if "episode_terminals" in flag_columns:
        return _d3rlpy_boundaries(terminals, flag_columns["episode_terminals"], options)
    timeouts = flag_columns.get("timeouts")
    is_explicit = bool(options.max_episode_steps) or options.split_on != "auto"
    if timeouts is None and not has_next_observations and not is_explicit:
        raise _unknown_time_limit(file, bool(terminals.any()))
    return choose_boundaries(terminals, timeouts, recipe_of(options), goal_flags=True)


def _unknown_time_limit(file: File, has_terminals: bool) -> BadReplayError:
    cause = "the file has no 'timeouts', so nothing shows where episodes reached their time limit"
    remedy = "Give the limit with --max-episode-steps (1000 for D4RL's locomotion tasks). "
    if has_terminals:
        remedy += "If there was no limit, pass --split-on terminals"
    else:
        remedy += "If the file is one long episode, pass --split-on none"
    return bad(file, cause, remedy)


def _d3rlpy_boundaries(
    terminals: Array, episode_terminals: Array, options: Options
) -> tuple[Boundaries, list[Note], bool]:
    """Return what `_find_boundaries` does, for a file that has `episode_terminals`."""
    timeouts = episode_terminals & ~terminals
    if options.split_on != "auto":
        boundaries, notes, keep_terminals = choose_boundaries(
            terminals, timeouts, recipe_of(options), goal_flags=False
        )
        # The usual advice is another --split-on rule, but this file's own flag is better than any.
        text = (
            "Episodes end on consecutive rows, which gave one-step episodes. If those are not real "
            "episodes, leave out --split-on, so that the file is split on 'episode_terminals'"
        )
        notes = [
            note._replace(text=text) if note.code == "one-step-episodes" else note for note in notes
        ]
        return boundaries, notes, keep_terminals
    # d3rlpy sets `terminals` on the row before an episode's last too.
    boundaries, _, _ = choose_boundaries(
        terminals & episode_terminals, timeouts, recipe_of(options), goal_flags=False
    )
    notes = [
        Note(
            "Episodes were split on 'episode_terminals', which d3rlpy sets on their last rows",
            code="d3rlpy-episode-terminals",
            detail=True,
        ),
        Note.counted(
            "d3rlpy-early-terminals",
            int((terminals & ~episode_terminals).sum()),
            "terminal flag was dropped, because it is not on an episode's last row",
            "terminal flags were dropped, because they are not on an episode's last row",
        ),
    ]
    return boundaries, notes, False


def _has_late_rewards(
    settings: set[str], rewards: Rows, boundaries: Boundaries, options: Options
) -> bool:
    """Return whether the file is from d3rlpy 0.x. `settings` names its keys that d3rlpy adds."""
    if given := options.switch("rewards"):
        return given == "late"
    if "version" in settings:
        return False
    if "create_mask" in settings:
        return True
    if "discrete_action" not in settings:
        return False
    # The earliest files have no `create_mask`, but each episode starts with a padding reward of 0.
    first_rows = np.flatnonzero(np.r_[True, boundaries.last][:-1]).tolist()
    return not any(rewards[row : row + 1].any() for row in first_rows)


FORMAT = Format("d4rl", find, options={"rewards": ("in_step", "late")} | OPTIONS, flags=_OWN_FLAGS)

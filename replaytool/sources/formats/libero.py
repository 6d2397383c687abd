"""The `libero` format: the LIBERO benchmark's demonstrations, in one HDF5 file per robot task.

The files have robomimic's layout, and `robomimic.py` reads them. This module recognises them, finds
the language instruction, and decides how the rows are aligned. LIBERO's own recorder saves each
observation after the action in its row, so the observation must be paired with the next row's
action. The files that OpenVLA regenerated need no such shift. `--option rows` overrides the choice.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import Format, Found, Note, Options, or_broken
from replaytool.sources.decoders.hdf5 import child, leaves, open_hdf5, with_root_keys
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.errors import MalformedError, RefusedError
from replaytool.sources.files import File
from replaytool.sources.formats.robomimic import DemoOptions, demo_names, demo_tasks
from replaytool.version_errors import tolerating

# Regenerated files have no attributes, so only their arrays tell them from robomimic's.
_ORIGINAL_ATTRIBUTES = ("problem_info", "bddl_file_name")
_TYPICAL_ARRAYS = {"robot_states", "obs/agentview_rgb", "obs/eye_in_hand_rgb"}
_RECORDED_AFTER_ACTION = ("observation", "info/robot_states")
_SHIFTED = (
    "Each observation was paired with the next row's action, because LIBERO records observations "
    "after their actions. Each demo's first action was dropped, with its reward and state, and so "
    "was the last row of 'robot_states'. The last observation became the final observation. To "
    "keep the rows as they are stored, pass --option rows=as_stored"
)
_AS_STORED = (
    "LIBERO's rows were kept as they are stored, which is right if each observation was recorded "
    "before its action, as in regenerated files. If it was recorded after its action, pass "
    "--option rows=shifted"
)


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the tasks of each HDF5 file that has LIBERO's attributes or arrays."""
    for file in with_root_keys(files, lambda keys: "data" in keys, bool(options.format)):
        yield from or_broken(_tasks(file, options), [file])


def _tasks(file: File, options: Options) -> Found:
    try:
        with open_hdf5(file) as root:
            data = child(root, "data")
            demo = _first_readable_demo(data)
            is_original = any(name in data.attrs for name in _ORIGINAL_ATTRIBUTES)
            if not (options.format or is_original or demo.keys() >= _TYPICAL_ARRAYS):
                return
            instruction = _instruction(file, data.attrs)
            observations_follow = _observations_follow_actions(demo)
    except BadReplayError:
        if options.format:
            raise
        return  # the robomimic format looks at the file next, and reports the problem
    is_guess = False
    if given := options.switch("rows"):
        is_shifted = given == "shifted"
    elif observations_follow is not None:
        is_shifted = observations_follow
    else:
        # The raw files of LIBERO's collect_demonstration.py have only states, which are aligned.
        is_raw = demo.keys() == {"actions", "states"}
        is_shifted = is_guess = is_original and not is_raw
    if is_shifted:
        yield Note(_SHIFTED, warning=is_guess, code="libero-rows-shifted")
    else:
        yield Note(_AS_STORED, code="libero-rows-as-stored")
    yield Note(
        "LIBERO's images were kept as the simulator rendered them, which is usually upside down",
        code="libero-upside-down",
        detail=True,
    )
    after_action = _RECORDED_AFTER_ACTION if is_shifted else ()
    yield from demo_tasks(file, options, DemoOptions(after_action, instruction))


def _first_readable_demo(data: Any) -> Mapping[str, Rows]:
    """Return the arrays of the first demo that can be read, or none if the first few cannot."""
    for name in demo_names(data)[:8]:
        with suppress(MalformedError, RefusedError):  # reported later, when that demo is read
            return leaves(child(data, name))
    return {}


def _instruction(file: File, attributes: Any) -> str:
    """Return the language instruction, from the file's attributes or otherwise from its name."""
    with tolerating(KeyError, TypeError, ValueError):
        return "".join(json.loads(attributes["problem_info"])["language_instruction"]).strip('"')
    return re.sub(r"^[A-Z_]+_SCENE\d+_|_demo$", "", file.location.stem).replace("_", " ")


def _observations_follow_actions(demo: Mapping[str, Rows]) -> bool | None:
    """Return whether observations were recorded after their actions, or None if that is unclear.

    `states` is always recorded before the action. So an observation from after the action has the
    joint positions of the next row's state, rather than those of its own row's.
    """
    joints = demo.get("obs/joint_states")
    states = demo.get("states")
    if joints is None or states is None or {joints.dtype.kind, states.dtype.kind} != {"f"}:
        return None
    if len(states.shape) != 2 or joints.shape != (states.shape[0], 7) or states.shape[1] < 8:
        return None
    observed = joints[:256]
    simulated = states[:256][:, 1:8]
    with np.errstate(all="ignore"):
        same_row_error = np.abs(observed[:-1] - simulated[:-1]).sum()
        next_row_error = np.abs(observed[:-1] - simulated[1:]).sum()
        if next_row_error < same_row_error / 2:
            return True
        if same_row_error < next_row_error / 2:
            return False
    return None


FORMAT = Format(
    "libero", find, revision=2, options={"rows": ("shifted", "as_stored")}, optional=("info",)
)

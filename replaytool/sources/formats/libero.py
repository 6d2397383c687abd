"""LIBERO: a file of demos for each task. Its own recorder saves each observation a row early."""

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
from replaytool.sources.formats import robomimic_demos
from replaytool.version_errors import tolerating

_ORIGINAL_ATTRIBUTES = ("problem_info", "bddl_file_name")
_OWN_ARRAYS = {"robot_states", "obs/agentview_rgb", "obs/eye_in_hand_rgb"}
_OUTCOMES = ("observation", "info/robot_states")
_SHIFTED = (
    "LIBERO's observations follow their actions, so each is paired with the next row's action. "
    "A demo's first action is dropped, and its last observation is the final one. For the rows as "
    "stored, pass --option rows=as_stored"
)
_AS_STORED = (
    "LIBERO's rows are kept as stored, which is right if observations come before their actions, "
    "as in regenerated files. If they follow them, pass --option rows=shifted"
)


def find(files: Sequence[File], options: Options) -> Found:
    for file in with_root_keys(files, lambda keys: "data" in keys, bool(options.format)):
        yield from or_broken(_tasks(file, options), [file])


def _tasks(file: File, options: Options) -> Found:
    try:
        with open_hdf5(file) as root:
            data = child(root, "data")
            first = _first_demo(data)
            is_original = any(name in data.attrs for name in _ORIGINAL_ATTRIBUTES)
            if not (options.format or is_original or first.keys() >= _OWN_ARRAYS):
                return
            task, shown = _task(file, data.attrs), _observations_follow(first)
    except BadReplayError:
        if options.format:
            raise
        return
    told = options.switch("rows")
    is_shifted = told == "shifted" if told else is_original if shown is None else shown
    is_guess = is_original and shown is None and not told
    yield Note(_SHIFTED if is_shifted else _AS_STORED, warning=is_guess)
    yield Note("LIBERO's images are kept as rendered, which is usually upside down")
    yield from robomimic_demos.tasks(
        file, options, robomimic_demos.DemoOptions(_OUTCOMES if is_shifted else (), task)
    )


def _first_demo(data: Any) -> Mapping[str, Rows]:
    for name in robomimic_demos.demo_names(data)[:8]:
        with suppress(MalformedError, RefusedError):  # reported when that demo is read
            return leaves(child(data, name))
    return {}


def _task(file: File, attributes: Any) -> str:
    with tolerating(KeyError, TypeError, ValueError):
        return "".join(json.loads(attributes["problem_info"])["language_instruction"]).strip('"')
    return re.sub(r"^[A-Z_]+_SCENE\d+_|_demo$", "", file.location.stem).replace("_", " ")


def _observations_follow(demo: Mapping[str, Rows]) -> bool | None:
    """Whether the observed joints are those of the next row's simulator state, if that shows."""
    joints, states = demo.get("obs/joint_states"), demo.get("states")
    if joints is None or states is None or {joints.dtype.kind, states.dtype.kind} != {"f"}:
        return None
    if len(states.shape) != 2 or joints.shape != (states.shape[0], 7) or states.shape[1] < 8:
        return None
    seen, simulated = joints[:256], states[:256][:, 1:8]
    with np.errstate(all="ignore"):
        now, after = (np.abs(seen[:-1] - each).sum() for each in (simulated[:-1], simulated[1:]))
        return True if after < now / 2 else False if now < after / 2 else None


FORMAT = Format("libero", find, options={"rows": ("shifted", "as_stored")}, optional=("info",))

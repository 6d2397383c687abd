"""Read LeRobot's depth maps as distances, in the unit in which they were recorded.

An embedded depth image holds the distances themselves. A depth video holds 12-bit levels, and
`meta/info.json` gives the curve that turns a level back into a distance.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.errors import MalformedError
from replaytool.sources.naming import left_out
from replaytool.wording import short_repr

BITS = 12
UNITS = ("m", "mm")
_MAX_METRES = 1e30  # so that millimetres fit in float32
# The settings of a depth video's curve, with LeRobot's defaults. Distances are in metres.
_CURVE = {"video.depth_min": 0.01, "video.depth_max": 10, "video.shift": 3.5, "video.use_log": True}


@dataclass(frozen=True)
class Depth:
    """How one depth feature was recorded, and the unit in which it is to be stored."""

    recorded_unit: str | None  # None if the dataset does not say
    unit: str | None
    by_level: Array | None = None  # for a video, the distance that each level stands for
    has_default_curve: bool = False  # whether a setting of the curve had to be assumed

    def distances(self, values: Array) -> Array:
        """Return the distances for a block of a video's levels, or of embedded images."""
        if self.by_level is not None:
            return self.by_level.take(values, mode="clip")
        if self.unit == self.recorded_unit:
            return values
        floats: Array = values.astype(np.result_type(values.dtype, np.float32))
        return floats * 1000 if self.unit == "mm" else floats / 1000


def _details(feature: Mapping[str, Any]) -> dict[str, Any]:
    """Return a camera's settings. Older datasets have some or all of them under "video_info"."""
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def is_depth(feature: Mapping[str, Any]) -> bool:
    """Return whether a feature has any of the marks that LeRobot has used for depth."""
    places = (feature.get("info") or {}, feature.get("video_info") or {})
    return any(place.get("is_depth_map") or place.get("video.is_depth_map") for place in places)


def read_depth(key: str, feature: Mapping[str, Any], wanted_unit: str | None) -> Depth | None:
    """Return how to read a depth feature, or None for a video whose curve is unknown."""
    details = _details(feature)
    recorded = details.get("depth_unit")
    if recorded not in (None, *UNITS):
        raise MalformedError(
            f"the 'depth_unit' of {short_repr(key)} is {short_repr(recorded)}",
            "Set it to 'm' or 'mm', or remove it to keep the values as they are",
        )
    if feature["dtype"] != "video":
        return Depth(recorded, recorded and (wanted_unit or recorded))
    stated = {name: details[name] for name in _CURVE if details.get(name) is not None}
    has_default_curve = len(stated) < len(_CURVE)
    # Other recorders use the same mark for videos that have nothing to do with LeRobot's curve.
    if has_default_curve and details.get("video.pix_fmt") != "gray12le":
        return None
    near, far, shift, is_log = map(float, (_CURVE | stated).values())
    is_plausible = all(abs(value) < _MAX_METRES for value in (near, far, shift))
    if not is_plausible or near >= far or (is_log and near + shift <= 0):
        raise MalformedError(
            f"{short_repr(key)} has an impossible range of depths ({near} to {far} m, with a "
            f"shift of {shift})",
            "Correct it, or leave out this camera with --fields",
        )
    if is_log:
        metres = np.geomspace(near + shift, far + shift, 1 << BITS) - shift
    else:
        metres = np.linspace(near, far, 1 << BITS)
    unit = wanted_unit or recorded or "mm"
    distances = metres if unit == "m" else np.rint(metres * 1000)
    fits_16_bits = unit == "mm" and distances[0] >= 0 and distances[-1] < 1 << 16
    by_level = distances.astype(np.uint16 if fits_16_bits else np.float32)
    return Depth(recorded, unit, by_level, has_default_curve)


def depth_notes(depths: Mapping[str, Depth | None], wanted_unit: str | None) -> Iterator[Note]:
    """Yield notes on the units of depth features, which are keyed by their field names."""
    settings = ", ".join(map(repr, _CURVE))
    yield from left_out(
        (name for name, depth in depths.items() if depth is None),
        "meta/info.json does not say what distances this depth video's levels stand for. "
        f"To read it, add {settings} to the feature's 'info'",
        warning=True,
    )
    for name, depth in depths.items():
        if depth is None:
            continue
        start = f"The depths in {short_repr(name)}"
        if depth.has_default_curve:
            text = (
                f"{start} assume LeRobot's default range, because meta/info.json does not give all "
                f"of {settings}. If the video was encoded with other values, add them"
            )
            yield Note(text, warning=True, code="lerobot-depth-range-assumed")
        if depth.unit is None:
            text = f"{start} are stored as they are, because meta/info.json gives no 'depth_unit'"
            yield Note(text, warning=bool(wanted_unit), code="lerobot-depth-unit-unknown")
        elif depth.unit == "m" and not wanted_unit:
            text = (
                f"{start} are in metres, as they were recorded, but LeRobot's loader gives "
                "millimetres. To match it, or to merge them with depths in millimetres, pass "
                "--option depth_unit=mm. To confirm metres, pass --option depth_unit=m"
            )
            yield Note(text, warning=True, code="lerobot-depth-in-metres")
        else:
            unit = "metres" if depth.unit == "m" else "millimetres"
            yield Note(f"{start} are stored in {unit}", code="lerobot-depth-unit")

"""Decide which LeRobot feature each field of a store becomes.

LeRobot calls each column or camera a "feature", and names them with dots, such as
"observation.images.top". Its policies look for a few fixed names. A field that came from LeRobot
gets its original name back.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Field, is_observation, is_under, select_fields
from replaytool.images import image_axes, picture_shape
from replaytool.sources.base import Note
from replaytool.wording import list_some, short_repr

# The options that join fields into one vector, and the feature that each makes.
JOINED_KEYS = {
    "state": "observation.state",
    "environment_state": "observation.environment_state",
    "action": "action",
}
# LeRobot makes these columns itself.
INDEX_DTYPES = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
_USUAL_KEYS = {"reward": "next.reward", "info/done": "next.done", "info/success": "next.success"}
# Keys that LeRobot, its policies or replaytool's reader would take to mean something else.
_MEANINGFUL_KEY = re.compile(
    r"(observation|action|next\.|info\.).*|state|reward|task|language_(persistent|events)|.*_is_pad"
)
_MAX_AXES = 5
_MIN_CAMERA_SIDE = 16  # smaller images are usually grids of symbols, which a video would blur


class Feature(NamedTuple):
    """One LeRobot feature, and the fields of the store that hold its values.

    Attributes:
        key: LeRobot's name for it.
        fields: The fields that it is made of. Several are flattened and joined into one vector.
        dtype: A NumPy dtype's name, "string" for text, or "video" for a camera.
        shape: The shape of one step. LeRobot gives a single number the shape (1,).
        names: A label for each element, or for each axis of a camera.
    """

    key: str
    fields: Sequence[str]
    dtype: str
    shape: Sequence[int]
    names: Sequence[str] | None = None

    @property
    def is_camera(self) -> bool:
        return self.dtype == "video"


def plan_features(
    fields: Mapping[str, Field], options: Mapping[str, str], skipped: Sequence[str]
) -> tuple[list[Feature], list[Note]]:
    """Return the features of the export, and notes on how they differ from the fields.

    The `skipped` fields get no feature, as the caller has dealt with them.
    """
    features = list(_joined_features(fields, options))
    joined_keys = {feature.key for feature in features}
    joined_fields = {name for feature in features for name in feature.fields}
    # Policies still need these under their own names, even if another vector includes them.
    joined_fields -= {
        key.replace(".", "/") for key in JOINED_KEYS.values() if key not in joined_keys
    }
    notes = [_joined_note(feature) for feature in features]
    unsupported = []
    for name, field in fields.items():
        if name in joined_fields or name in skipped:
            continue
        is_text_array = field.categories is not None and field.shape
        if field.dtype.kind == "c" or is_text_array or len(field.shape) > _MAX_AXES:
            unsupported.append(short_repr(name))
            continue
        feature = _feature_of(field)
        if any(f"{feature.key}.".startswith(f"{key}.") for key in joined_keys):
            feature = feature._replace(key=f"info.{feature.key}")
        features.append(feature)
        notes += _change_notes(field, feature)
    if unsupported:
        text = (
            f"Left out {list_some(unsupported)}, because LeRobot has no type for complex numbers, "
            f"arrays of text, or more than {_MAX_AXES} axes"
        )
        notes.append(Note(text, warning=True, code="lerobot-export-unsupported-fields"))
    _check_distinct(features)
    return features, [*notes, *_training_warnings(features)]


def is_annotation(field: Field) -> bool:
    """Return whether a field is text that Isaac-GR00T expects as the numbers of tasks."""
    return field.name.startswith("info/annotation/") and bool(field.categories) and not field.shape


def _joined_features(fields: Mapping[str, Field], options: Mapping[str, str]) -> Iterator[Feature]:
    """Yield the vectors that the options ask for, and one for an action that has several parts."""
    for option, key in JOINED_KEYS.items():
        if option in options:
            names = select_fields([name.strip() for name in options[option].split(",")], fields)
        elif option == "action" and "action" not in fields:
            names = [n for n in fields if is_under(n, "action") and _is_joinable(fields[n])]
        else:
            continue
        members = [fields[name] for name in names]
        for member in members:
            if not _is_joinable(member):
                raise ArgumentError(
                    f"--option {option} names {short_repr(member.name)}, which is text, an image "
                    "or complex, and so cannot be part of a vector",
                    remedy="List only fields of real numbers, separated by commas",
                )
        if members:
            dtype = np.result_type(np.float32, *(member.dtype for member in members))
            labels = [label for member in members for label in _labels(member)]
            yield Feature(key, names, dtype.name, [len(labels)], labels)


def _is_joinable(field: Field) -> bool:
    is_image = image_axes(field.shape, field.dtype) is not None
    return field.categories is None and field.dtype.kind != "c" and not is_image


def _labels(field: Field) -> list[str]:
    """Return a label for each element of a field that is joined with others."""
    stem = field.name.split("/", 1)[-1].replace("/", ".")
    size = math.prod(field.shape)
    return field.names or ([stem] if size == 1 else [f"{stem}.{n}" for n in range(size)])


def _feature_of(field: Field) -> Feature:
    """Return the feature that holds one field by itself."""
    picture = picture_shape(field.shape) if field.dtype == np.uint8 else None
    if picture and field.categories is None and min(picture[:2]) >= _MIN_CAMERA_SIDE:
        dotted = "observation.image" if field.name == "observation" else field.name
        # A camera's key becomes the name of a folder.
        key = re.sub(r"[^\w.-]|^\.|\.$", "_", dotted.replace("/", "."))
        return Feature(
            key, [field.name], "video", [*picture[:2], 3], ["height", "width", "channels"]
        )
    key = field.name.replace("/", ".")
    if is_annotation(field):
        return Feature(_plain_key(key), [field.name], "int64", [1])
    if field.categories is not None:
        # Policies read a window of every observation and action, which LeRobot cannot do for text.
        return Feature(_plain_key(key.removeprefix("observation.")), [field.name], "string", [1])
    if field.name == "observation":
        key = "observation.state"
    elif not is_observation(field.name) and not is_under(field.name, "action"):
        key = _USUAL_KEYS.get(field.name) or _plain_key(key)
    # Older releases of pyarrow cannot write float16, and float32 holds every value exactly.
    dtype = "float32" if field.dtype == np.float16 else field.dtype.name
    return Feature(key, [field.name], dtype, field.shape or [1], field.names)


def _plain_key(dotted: str) -> str:
    """Return a key for a field that is only extra information, which policies must not read."""
    key = dotted.removeprefix("info.")
    return f"info.{key}" if key in INDEX_DTYPES or _MEANINGFUL_KEY.fullmatch(key) else key


def _joined_note(feature: Feature) -> Note:
    members = ", ".join(map(short_repr, feature.fields))
    text = f"{feature.key!r} is a {feature.dtype} vector of {members}, in that order"
    return Note(text, code="lerobot-export-joined-fields")


def _change_notes(field: Field, feature: Feature) -> Iterator[Note]:
    """Yield notes on whatever a user would not expect of a field's feature."""
    name = short_repr(field.name)
    if feature.key not in (
        field.name.replace("/", "."),
        field.name.removeprefix("info/").replace("/", "."),
        _USUAL_KEYS.get(field.name),
    ):
        text = f"{name} is called {short_repr(feature.key)} in the dataset"
        yield Note(text, code="lerobot-export-renamed-field")
    if field.shape == (1,):
        text = f"{name} has the shape (1,), which LeRobot reads as a single number"
        yield Note(text, code="lerobot-export-single-number")
    if feature.is_camera and tuple(feature.shape) != field.shape:
        text = f"{name} became an RGB camera with its channels last, as all of LeRobot's are"
        yield Note(text, code="lerobot-export-rgb")
    if not feature.is_camera and image_axes(field.shape, field.dtype):
        text = (
            f"{name} is an array and not a camera, because it is not an 8-bit grey or RGB image of "
            f"at least {_MIN_CAMERA_SIDE}x{_MIN_CAMERA_SIDE} pixels"
        )
        yield Note(text, code="lerobot-export-image-as-array")


def _check_distinct(features: Sequence[Feature]) -> None:
    """Refuse two features with one key. Case is ignored, as some file systems ignore it."""
    seen: dict[str, Feature] = {}
    for feature in features:
        first = seen.setdefault(feature.key.lower() if feature.is_camera else feature.key, feature)
        if first is not feature:
            raise ArgumentError(
                f"The fields {short_repr(first.fields[0])} and {short_repr(feature.fields[0])} "
                f"would both be called {short_repr(feature.key)} in LeRobot",
                remedy="Rename one with `replaytool convert STORE NEW --map NEW_NAME=OLD_NAME`, "
                "and export NEW",
            )


def _training_warnings(features: Sequence[Feature]) -> Iterator[Note]:
    """Yield a warning for each feature that LeRobot's policies need, and the dataset lacks."""
    by_key = {feature.key: feature for feature in features}
    vectors = [
        feature.fields[0]
        for feature in features
        if feature.key.startswith("observation.") and not feature.is_camera
    ]
    choices = f"from {list_some(list(map(short_repr, vectors)), 12)}" if vectors else "to use"
    if "observation.state" not in by_key:
        text = (
            "The dataset has no 'observation.state', which most of LeRobot's policies read. To "
            f"make it, pass --option state=FIELD,FIELD with the fields {choices}"
        )
        yield Note(text, warning=True, code="lerobot-export-no-state")
    if "observation.environment_state" not in by_key and not any(f.is_camera for f in features):
        text = (
            "The dataset has no camera, so ACT and Diffusion need 'observation.environment_state'. "
            f"To make it, pass --option environment_state=FIELD,FIELD with the fields {choices}"
        )
        yield Note(text, warning=True, code="lerobot-export-no-camera")
    action = by_key.get("action")
    if not (action and "float" in action.dtype and len(action.shape) == 1 and action.shape[0] > 1):
        text = (
            "LeRobot can load the dataset, but its policies need an action that is a vector of at "
            "least two floating-point numbers. To make one, pass --option action=FIELD,FIELD"
        )
        yield Note(text, warning=True, code="lerobot-export-action-not-vector")

"""Exporting a store as a `.demo` file, the demonstration format of Unity's ML-Agents.

The file is a series of protobuf messages: a header, a *brain* that describes the action space, and
then a *record* for each step and for each final observation. Every observation field becomes one
*sensor* of a record.

Unity's recorder puts the previous action in each record, but Unity's loader pairs an observation
with the action in the same record. This module writes what the loader expects. It marks the brain
with `actions_in_step`, which Unity ignores, so that replaytool can read the file back correctly.
"""

import io
import unicodedata
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from replaytool.errors import ReplayError, require
from replaytool.exporters.base import ExportEpisode, Exporter, check_single_reward
from replaytool.fields import Array, Field, Sample, is_observation, is_under
from replaytool.images import image_axes
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.sources.errors import shortened
from replaytool.sources.files import natural_key
from replaytool.sources.formats.mlagents.framing import HEADER_BYTES
from replaytool.sources.formats.mlagents.messages import message_class
from replaytool.sources.naming import left_out
from replaytool.wording import list_some, short_repr

_GROUP_REWARD = "info/group_reward"
_ACTION_MASK = "info/action_mask"
_MAX_CHOICES = 1 << 20
_MAX_LISTED_FIELDS = 12
# These come before the digits in the invariant culture of Mono, which is Unity's runtime.
_PUNCTUATION = ' !"#$%&()*,./:;?@[\\]^_`{|}~+<=>'
_IGNORED_PUNCTUATION = "'-"


def _sensor_order(names: list[str]) -> list[str]:
    """Return observation fields in the order of an agent's sensors, which Unity sorts by name."""
    if all(name.removeprefix("observation/").isdigit() for name in names):
        # Sensors that had no names were numbered by their positions when they were converted.
        return sorted(names, key=natural_key)
    return sorted(names, key=_invariant_key)


def _invariant_key(name: str) -> tuple[Any, ...]:
    """Return a key that sorts as C#'s `StringComparison.InvariantCulture` does.

    Characters are compared one by one without regard to case, so "Ray10" precedes "ray2", and ties
    go to lower case. Hyphens, apostrophes and accents are ignored, so Unity may give another order
    to two names that have the same letters and differ in those.
    """
    kept = [
        character
        for character in unicodedata.normalize("NFD", name)
        if character not in _IGNORED_PUNCTUATION and not unicodedata.combining(character)
    ]
    ranks = [
        _PUNCTUATION.index(each) if each in _PUNCTUATION else ord(each.lower()[0]) for each in kept
    ]
    return ranks, [each.isupper() for each in kept], len(name), name


class _RecordEncoder:
    """Sorts a store's fields into the parts of a record, and encodes steps as records."""

    def __init__(self, store: Store) -> None:
        fields = store.fields
        self.fields = fields
        self.sensors = _sensor_order(list(filter(is_observation, fields)))
        actions = [name for name in fields if is_under(name, "action")]
        self.continuous = [name for name in actions if fields[name].dtype.kind == "f"]
        self.discrete = [name for name in actions if name not in self.continuous]
        others = [name for name in ("reward", _GROUP_REWARD, _ACTION_MASK) if name in fields]
        self.names = [*self.sensors, *actions, *others]

    def record(self, row: Sample, previous: Sample, terminated: bool | None = None) -> bytes:
        """Return the record of one step, which carries the rewards of the `previous` step.

        For an episode's last record, `row` is the final observation, and `terminated` is a bool.
        """
        pair = message_class("Pair")()
        info, action = pair.info, pair.action
        for name in self.sensors:
            _fill_sensor(info.observations.add(), self.fields[name], row[name])
        info.reward = previous["reward"].item() if "reward" in previous else 0
        info.group_reward = previous[_GROUP_REWARD].item() if _GROUP_REWARD in previous else 0
        info.done = terminated is not None
        info.max_step_reached = terminated is False
        info.action_mask.extend(np.ravel(row.get(_ACTION_MASK, ())).astype(bool).tolist())
        # The loader needs an action in every record, so the last record repeats the previous one.
        step = previous if info.done else row
        for name in self.continuous:
            action.continuous.extend(step[name].ravel().tolist())
        for name in self.discrete:
            action.discrete.extend(int(value) for value in step[name].ravel())
        return _delimited(pair)


def _fill_sensor(sensor: Any, field: Field, values: Array) -> None:
    """Put one observation field in a sensor message.

    Images have their channels first. A uint8 image is saved as PNG, which Unity scales to the range
    0 to 1, and anything else as floats.
    """
    sensor.name = field.name.removeprefix("observation/").encode(errors="replace")
    axes = image_axes(field.shape, field.dtype)
    if axes:
        if values.ndim == 2:
            values = values[None]
        elif axes[0] == 0:  # the height comes first, so the channels are last
            values = values.transpose(2, 0, 1)
    sensor.shape.extend(values.shape or (1,))
    if not axes or values.dtype != np.uint8:
        sensor.floats = message_class("Floats")(data=values.ravel().tolist()).SerializeToString()
        return
    # Each PNG holds three channels. Unused ones are zeros, and are mapped to channel -1.
    padding = -len(values) % 3
    planes = np.concatenate([values, np.zeros((padding, *values.shape[1:]), np.uint8)])
    files = io.BytesIO()
    for rgb in planes.reshape(-1, 3, *values.shape[1:]):
        require("PIL.Image", "mlagents").fromarray(rgb.transpose(1, 2, 0)).save(files, "PNG")
    sensor.compression, sensor.png = 1, files.getvalue()
    sensor.channel_mapping.extend([*range(len(values)), *[-1] * padding])


def _delimited(message: Any) -> bytes:
    """Return a serialised message, preceded by its length as a protobuf varint."""
    data = message.SerializeToString()
    length = bytearray()
    size = len(data)
    while size >= 0x80:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*length, size]) + bytes(data)


def _branch_sizes(store: Store, names: list[str]) -> tuple[list[int], bool]:
    """Return the number of choices of each discrete action, and whether those are a guess.

    The sizes come from the store's metadata if they agree with the data. Otherwise each is the
    number of a text field's categories, or a guess: the largest action plus one.
    """
    observed = []
    is_guess = False
    for name in names:
        statistics = store.statistics(name)[name]
        categories = store.fields[name].categories
        if statistics["min"].min() < 0 or statistics["max"].max() >= _MAX_CHOICES:
            raise ReplayError(
                f"{store.path}: {name!r} cannot be a discrete action, because it has values "
                f"outside the range 0 to {_MAX_CHOICES - 1:,}",
                remedy=f"To make it a continuous action, convert the store with "
                f"--dtype {name}=float32, and export the result",
            )
        for largest in statistics["max"].ravel():
            observed.append(len(categories) if categories else int(largest) + 1)
        if not categories:
            is_guess = True
    space = store.metadata.get("action_space")
    sizes = space.get("nvec", space.get("n")) if isinstance(space, dict) else None
    stated = np.ravel(store.metadata.get("action_branches") or sizes or []).tolist()
    agrees = len(stated) == len(observed) and all(
        isinstance(size, int) and size >= needed
        for size, needed in zip(stated, observed, strict=True)
    )
    return (stated, False) if agrees else (observed, is_guess)


def _list_fields(names: list[str]) -> str:
    return list_some([short_repr(name) for name in names], _MAX_LISTED_FIELDS)


def _layout_notes(encoder: _RecordEncoder) -> Iterator[Note]:
    """Yield notes on how the store's fields are arranged in the file, and on what is lost."""
    fields = encoder.fields
    why = "a .demo file holds only observations, actions, rewards and action masks"
    yield from left_out(fields.keys() - encoder.names, why)
    rounded = [
        name
        for name in encoder.names
        if not np.can_cast(fields[name].dtype, "f4") and name not in encoder.discrete
    ]
    if rounded:
        text = f"These fields were rounded to float32: {_list_fields(rounded)}"
        yield Note(text, code="mlagents-export-float32")
    text = (
        f"The sensors are in the order of their names: {_list_fields(encoder.sensors)}. Unity's "
        "loader matches them to the agent's by position. "
        "Episode ids and metadata were not written"
    )
    yield Note(text, code="mlagents-export-sensor-order")
    actions = encoder.continuous + encoder.discrete
    if len(actions) > 1:
        text = f"The actions were joined in this order: {_list_fields(actions)}"
        yield Note(text, code="mlagents-export-action-order")
    images = [
        name for name in encoder.sensors if image_axes(fields[name].shape, fields[name].dtype)
    ]
    if images:
        text = f"These images were written with their channels first: {_list_fields(images)}"
        yield Note(text, code="mlagents-export-channels-first")


def write(store: Store, stream: IO[bytes]) -> Iterator[int | Note]:
    """Write the store's episodes, and yield the number of steps in each, and notes."""
    check_single_reward(store, "ML-Agents")
    encoder = _RecordEncoder(store)
    branches, is_guess = _branch_sizes(store, encoder.discrete)
    if is_guess:
        text = (
            f"The sizes of the discrete action branches were guessed as {shortened(str(branches))}"
            ", from the largest actions in the store. Check that they match the agent's. To give "
            "exact sizes, create the store with a list of them in metadata['action_branches']"
        )
        yield Note(text, warning=True, code="mlagents-export-guessed-branches")
    yield from _layout_notes(encoder)
    brain = message_class("Brain")(
        name=str(store.metadata.get("brain", "Exported")).encode(errors="replace"),
        actions_in_step=True,
    )
    brain.action_spec.continuous = sum(
        int(np.prod(store.fields[name].shape)) for name in encoder.continuous
    )
    brain.action_spec.discrete = len(branches)
    brain.action_spec.branches.extend(branches)
    # The header counts the records, so it is left blank until they have been written.
    stream.write(bytes(HEADER_BYTES) + _delimited(brain))
    num_records = 0
    num_episodes = 0
    for stored in store.episodes:
        episode = ExportEpisode(store, stored)
        yield from episode.notes()
        previous: Sample = {}
        for block in episode.blocks(encoder.names):
            for values in zip(*block.values(), strict=True):
                row = dict(zip(block, values, strict=True))
                stream.write(encoder.record(row, previous))
                previous = row
        if episode.length:
            stream.write(encoder.record(episode.final, previous, stored.terminated))
            num_records += episode.length + 1
            num_episodes += 1
            yield episode.length
    header = message_class("Meta")(api_version=1, name=b"Exported", number_steps=num_records)
    stream.seek(0)
    stream.write(_delimited(header))
    cause = "by Unity's loader, which adds one between every two episodes of any .demo file"
    yield Note.counted(
        "mlagents-export-loader-extra-steps",
        num_episodes - 1,
        f"spurious step will be created {cause}",
        f"spurious steps will be created {cause}",
    )


EXPORTER = Exporter(".demo", write)

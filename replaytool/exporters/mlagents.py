"""Writing a `.demo` file whose records Unity's loader pairs rightly.

That loader takes an action from its observation's own record, where Unity's recorder puts the one
before. So that is where it goes, and the brain carries a mark, which Unity ignores, that says so.
"""

import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from replaytool.errors import ReplayError, require
from replaytool.exporters.base import ExportEpisode, Exporter
from replaytool.fields import Array, Field, Sample, is_observation, is_under
from replaytool.images import image_axes
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.sources.files import natural_key
from replaytool.sources.formats.mlagents.framing import HEADER_BYTES
from replaytool.sources.formats.mlagents.messages import message_class
from replaytool.sources.naming import left_out

_EXTRAS = ("reward", "info/group_reward", "info/action_mask")


class _Recorder:
    def __init__(self, store: Store) -> None:
        self.fields = fields = store.fields
        self.seen = sorted(filter(is_observation, fields), key=natural_key)
        acts = [name for name in fields if is_under(name, "action")]
        self.continuous = [name for name in acts if fields[name].dtype.kind == "f"]
        self.discrete = [name for name in acts if name not in self.continuous]
        self.names = [*self.seen, *acts, *(name for name in _EXTRAS if name in fields)]
        if "reward" in fields and fields["reward"].shape not in ((), (1,)):
            raise ReplayError(
                f"{store.path}: has several rewards a step. Choose one with `convert --map`."
            )

    def record(self, row: Sample, before: Sample, ending: bool | None = None) -> bytes:
        """A record has the rewards of the step `before`. The last says whether it terminated."""
        pair = message_class("Pair")()
        info, action = pair.info, pair.action
        for name in self.seen:
            _fill(info.observations.add(), self.fields[name], row[name])
        info.reward, info.group_reward = (
            before[k].item() if k in before else 0 for k in _EXTRAS[:2]
        )
        info.done, info.max_step_reached = ending is not None, ending is False
        info.action_mask.extend(np.ravel(row.get(_EXTRAS[2], ())).astype(bool).tolist())
        acted = before if info.done else row  # the loader wants one in every record
        action.continuous.extend(
            v for name in self.continuous for v in acted[name].ravel().tolist()
        )
        action.discrete.extend(int(v) for name in self.discrete for v in acted[name].ravel())
        return _delimited(pair)


def _fill(sensor: Any, field: Field, values: Array) -> None:
    """Images have their channels first, and bytes go as PNG, which Unity scales to 0 to 1."""
    sensor.name = field.name.removeprefix("observation/").encode(errors="replace")
    if axes := image_axes(field.shape, field.dtype):
        values = (
            values[None] if values.ndim == 2 else values if axes[0] else values.transpose(2, 0, 1)
        )
    sensor.shape.extend(values.shape or (1,))
    if not axes or values.dtype != np.uint8:
        sensor.floats = message_class("Floats")(data=values.ravel().tolist()).SerializeToString()
        return
    spare = -len(values) % 3
    planes = np.concatenate([values, np.zeros((spare, *values.shape[1:]), np.uint8)])
    files = io.BytesIO()
    for three in planes.reshape(-1, 3, *values.shape[1:]):
        require("PIL.Image", "mlagents").fromarray(three.transpose(1, 2, 0)).save(files, "PNG")
    sensor.compression, sensor.png = 1, files.getvalue()
    sensor.channel_mapping.extend([*range(len(values)), *[-1] * spare])


def _delimited(message: Any) -> bytes:
    data, length = message.SerializeToString(), bytearray()
    size = len(data)
    while size >= 0x80:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*length, size]) + bytes(data)


def _branches(store: Store, names: list[str]) -> tuple[list[int], bool]:
    """The number of choices of each discrete action, and whether it had to be counted."""
    counted, is_known = [], True
    for name in names:
        figures, words = store.statistics(name)[name], store.fields[name].categories
        if figures["min"].min() < 0 or figures["max"].max() >= 1 << 20:
            raise ReplayError(
                f"{store.path}: {name!r} is not a choice from 0 up",
                remedy=f"Convert it with --dtype {name}=float32",
            )
        counted += [len(words) if words else int(most) + 1 for most in figures["max"].ravel()]
        is_known &= bool(words)
    space = store.metadata.get("action_space")
    sizes = space.get("nvec", space.get("n")) if isinstance(space, dict) else None
    stated = np.ravel(store.metadata.get("action_branches") or sizes or []).tolist()
    fits = len(stated) == len(counted) and all(
        isinstance(a, int) and a >= b for a, b in zip(stated, counted, strict=True)
    )
    return (stated, False) if fits else (counted, not is_known)


def write(store: Store, stream: IO[bytes]) -> Iterator[int | Note]:
    recorder, fields = _Recorder(store), store.fields
    branches, is_counted = _branches(store, recorder.discrete)
    if is_counted:
        yield Note(
            f"The branch sizes {branches} are the largest actions plus one. Check them",
            warning=True,
        )
    yield from left_out(fields.keys() - recorder.names, "a demo has no place for them")
    if rounded := [
        n
        for n in recorder.names
        if not np.can_cast(fields[n].dtype, "f4") and n not in recorder.discrete
    ]:
        yield Note(f"Written as float32: {', '.join(rounded)}")
    yield Note(
        f"The sensors are in this order: {', '.join(recorder.seen)}. Ids and metadata are not kept"
    )
    if len(acts := recorder.continuous + recorder.discrete) > 1:
        yield Note(f"The actions are joined in this order: {', '.join(acts)}")
    if images := [n for n in recorder.seen if image_axes(fields[n].shape, fields[n].dtype)]:
        yield Note(f"Written with their channels first: {', '.join(images)}")
    brain = message_class("Brain")(
        name=str(store.metadata.get("brain", "Exported")).encode(errors="replace"),
        actions_in_step=True,
    )
    brain.action_spec.continuous = sum(int(np.prod(fields[n].shape)) for n in recorder.continuous)
    brain.action_spec.discrete = len(branches)
    brain.action_spec.branches.extend(branches)
    stream.write(bytes(HEADER_BYTES) + _delimited(brain))
    records = episodes = 0
    for episode in (ExportEpisode(store, each) for each in store.episodes):
        yield from episode.notes()
        before: Sample = {}
        for block in episode.blocks(recorder.names):
            for values in zip(*block.values(), strict=True):
                stream.write(recorder.record(row := dict(zip(block, values, strict=True)), before))
                before = row
        if episode.length:
            stream.write(recorder.record(episode.final, before, episode.episode.terminated))
            records, episodes = records + episode.length + 1, episodes + 1
            yield episode.length
    stream.seek(0)
    stream.write(
        _delimited(message_class("Meta")(api_version=1, name=b"Exported", number_steps=records))
    )
    yield Note("False rows that Unity's loader makes, one between each two episodes", episodes - 1)


EXPORTER = Exporter(".demo", write)

"""Flat `.npz` conventions that look like plain episodes and are not."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import Array
from replaytool.sources.base import End, Event, Note, Options
from replaytool.sources.blame import bad, expecting
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.npy import NpyRows, open_npz
from replaytool.sources.decoders.rows import Rows, blocks, flags, observation_at, steps
from replaytool.sources.decoders.transitions import Borders, Transitions
from replaytool.sources.files import File
from replaytool.sources.naming import left_out
from replaytool.sources.npz import npz_format, split
from replaytool.sources.npz.keys import understand

_OGBENCH_KEYS = {"observations", "actions", "terminals"}
_BUFFER_KEYS = {"observations", "next_observations", "actions", "rewards", "dones"}


def _shapes(file: File) -> dict[str, tuple[int, ...]]:
    try:
        with open_npz(file) as arrays:
            return {key: rows.shape for key, rows in arrays.items()}
    except BadReplayError:
        return {}  # the plain reader will report it


def _is_ogbench(file: File, keys: set[str]) -> bool:
    if not _OGBENCH_KEYS <= keys <= _OGBENCH_KEYS | {"qpos", "qvel", "button_states"}:
        return False
    return len({shape[:1] for shape in _shapes(file).values()}) == 1


def read_ogbench(file: File, options: Options) -> Iterator[Event]:
    with open_npz(file) as arrays:
        found = understand(file, arrays)
        last = flags(arrays["terminals"])
        if len(last) != found.length:
            raise bad(file, f"'terminals' has {len(last)} rows for {found.length} actions")
        metadata = found.metadata | {
            "split": "validation" if file.stem.endswith("-val") else "train"
        }
        borders = Borders(last, np.zeros_like(last), np.zeros_like(last))
        yield from transitions.episodes_with_final_rows(
            file.stem, found.columns, borders, None, metadata
        )
    yield found.note()
    yield Note(
        "Read as OGBench, where 'terminals' marks the row of a final observation. If it marks "
        "your last action instead, pass --format npz"
    )
    yield Note(
        "Filler actions dropped, one in the row of each final observation", int(last[:-1].sum()) + 1
    )


def _is_buffer(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the arrays have an axis of environments after the axis of time."""
    if not shapes.keys() >= _BUFFER_KEYS or len(shapes["dones"]) != 2:
        return False
    same = all(shapes[key][:2] == shapes["dones"] for key in _BUFFER_KEYS)
    return same and len(shapes["observations"]) > 2


def _is_stable_baselines(file: File, keys: set[str]) -> bool:
    if keys >= {"obs", "actions", "episode_starts", "episode_returns"}:
        return True
    return keys >= _BUFFER_KEYS and _is_buffer(_shapes(file))


def read_stable_baselines(file: File, options: Options) -> Iterator[Event]:
    with open_npz(file) as arrays:
        if _is_buffer({key: rows.shape for key, rows in arrays.items()}):
            yield from _read_buffer(file, arrays)
            return
        if arrays["obs"].dtype.kind in "USO":
            cause = "its observations are paths of image files, which are not followed"
            raise bad(file, cause, "Load the images into 'obs', and save it again")
        found = understand(file, {k: rows for k, rows in arrays.items() if k != "episode_returns"})
        if "first" not in found.flags:
            cause = "its 'episode_starts' is missing, or holds pickled Python objects"
            raise bad(file, cause, "Save it again with episode_starts as an array of bools")
        if "episode_returns" in arrays and "reward" in found.columns:
            starts = np.flatnonzero(found.flags["first"])
            with expecting("an expert file"):
                sums = np.add.reduceat(found.columns["reward"][:].astype(float), starts).ravel()
                stated = arrays["episode_returns"].load().astype(float).ravel()
            if len(sums) != len(stated) or not np.allclose(sums, stated, rtol=1e-3, atol=1e-3):
                yield Note(f"{file}: the rewards do not add up to 'episode_returns'", warning=True)
        yield Note("Read as a Stable-Baselines expert file, which does not say how episodes end")
        yield found.note()
        for event in split(file, found, options):
            if not isinstance(event, Note) or event.warning or event.amount:
                yield event


def _read_buffer(file: File, arrays: Mapping[str, NpyRows]) -> Iterator[Event]:
    """A dump of a Stable-Baselines3 replay buffer: a ring, with a column for each environment."""
    if not {"pos", "full"} <= arrays.keys():
        cause = "a Stable-Baselines3 buffer, without the 'pos' and 'full' that give its time order"
        raise bad(file, cause, "Save it again with pos=buffer.pos and full=buffer.full")
    capacity, count = arrays["dones"].shape
    with expecting("a replay buffer"):
        position, is_full = int(arrays["pos"].load().item()), arrays["full"].load().item()
    if not 0 <= position <= capacity:
        raise bad(file, f"'pos' is {position}, outside a buffer of {capacity}")
    spans = [(position, capacity), (0, position)][0 if is_full else 1 :]
    columns: dict[str, Rows] = {
        name: arrays[f"{name}s"] for name in ("observation", "action", "reward")
    }
    with expecting("a replay buffer"):
        done = arrays["dones"].load() != 0
        timeouts = arrays["timeouts"].load().reshape(done.shape) if "timeouts" in arrays else 0
        timeout = done & (timeouts != 0)

    def stream(env: int) -> Iterator[Transitions]:
        for rows in (rows for span in spans for rows in blocks(columns, *span)):
            ends, timeouts = done[rows, env], timeout[rows, env]
            yield Transitions(
                {name: column[rows][:, env] for name, column in columns.items()},
                {"observation": arrays["next_observations"][rows][:, env]},
                Borders(ends, ends & ~timeouts, timeouts),
            )

    yield Note("Read as a Stable-Baselines3 replay buffer, in time order for each environment")
    yield from left_out(
        arrays.keys() - _BUFFER_KEYS - {"timeouts", "pos", "full"}, "not a buffer's"
    )
    for env in range(count):
        yield from transitions.episodes(f"{file.stem}/env_{env}", stream(env))


def read_imitation(file: File, options: Options) -> Iterator[Event]:
    with open_npz(file) as arrays:
        per_episode = ("indices", "terminal")
        found = understand(file, {k: rows for k, rows in arrays.items() if k not in per_episode})
        with expecting("a file of trajectories"):
            cuts: Array = arrays["indices"].load().astype(np.int64).reshape(-1)
            stops = [*cuts.tolist(), found.length]
            terminal = arrays["terminal"].load().reshape(len(stops)).tolist()
        rising = (np.diff([0, *stops]) > 0).all()
        if not rising or arrays["obs"].shape[0] != found.length + len(stops):
            raise bad(file, "'indices' does not fit the lengths of 'obs' and 'acts'")
        for number, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            episode = f"{file.stem}/episode_{number}"
            yield from steps(episode, found.columns, start, stop, {"observation": number})
            final = observation_at(found.columns, stop + number)
            yield End(
                episode, final=final, metadata=found.metadata | {"terminal": terminal[number]}
            )
    yield found.note()
    yield Note("imitation sets 'terminal' at time limits too, so it is kept as metadata only")


OGBENCH = npz_format("ogbench", _is_ogbench, read_ogbench)
STABLE_BASELINES = replace(
    npz_format("stable-baselines", _is_stable_baselines, read_stable_baselines),
    flags=("split_on", "max_episode_steps"),
)
IMITATION = npz_format(
    "imitation", lambda _, keys: keys >= {"obs", "acts", "indices", "terminal"}, read_imitation
)

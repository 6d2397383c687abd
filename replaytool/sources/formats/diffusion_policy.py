"""diffusion_policy: a Zarr group of flat arrays, with the episodes' ends beside them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.sources.base import (
    End,
    Event,
    Format,
    Found,
    Note,
    Options,
    Task,
    or_bad,
    or_broken,
)
from replaytool.sources.decoders.rows import Rows, lengths_text, pieces, squeezed, steps
from replaytool.sources.decoders.zarr_rows import MISSING_CHUNKS, ZarrRows, array_paths
from replaytool.sources.errors import MalformedError, bad
from replaytool.sources.files import File, files_under
from replaytool.sources.naming import distinct, left_out

_INDEX = "meta/episode_ends"
_NAMES = {"action": "action", "actions": "action", "reward": "reward", "rewards": "reward"}


def find(files: Sequence[File], options: Options) -> Found:
    endings = f"/{_INDEX}/.zarray", f"/{_INDEX}/zarr.json"
    indexes = {f.location.parents[2]: f for f in files if str(f.location).endswith(endings)}
    for root, own in files_under(indexes, files).items():
        every = [indexes[root], *own.values()]
        yield from or_broken(_task(root.name.removesuffix(".zarr"), every, own, options), every)


def _task(prefix: str, every: list[File], own: Mapping[str, File], options: Options) -> Found:
    index = ZarrRows(own, _INDEX, missing_chunks="refuse")
    if len(index.shape) != 1 or index.dtype.kind not in "iu" or not index.shape[0]:
        raise MalformedError(
            f"is {index.dtype} of shape {index.shape}, not a list of episodes' ends"
        )
    ends = [end for piece in pieces(index) for end in piece.tolist()]
    if (np.diff([0, *ends]) < 0).any():
        raise MalformedError("the episodes' ends do not rise")
    episodes = [f"{prefix}/episode_{number}" for number in range(len(ends))]
    yield Task(
        prefix, every, partial(read, every[0], own, episodes, ends, options), episodes, ends[-1]
    )


def read(
    index: File,
    files: Mapping[str, File],
    episodes: Sequence[str],
    ends: list[int],
    options: Options,
) -> Iterator[Event]:
    names, renamed = distinct(_names(index, files))
    chosen = options.choose(names.values())
    columns: dict[str, Rows] = {}
    for key, name in names.items():
        if name in chosen:
            rows = ZarrRows(files, f"data/{key}", options.switch("missing_chunks"))
            columns[name] = squeezed(rows) if name == "reward" else rows
            text = (
                f"Chunks of {key!r} with no file, read as its fill value (if the download may be "
                "unfinished, pass --option missing_chunks=refuse)"
            )
            yield Note(text, rows.num_filled, warning=True)
    if not columns or any(rows.shape[0] < ends[-1] for rows in columns.values()):
        found = lengths_text(columns) or "no array is there"
        raise bad(index, f"counts {ends[-1]} steps, but {found}")
    surplus = max(rows.shape[0] for rows in columns.values()) - ends[-1]
    yield Note("Rows dropped past the last episode, as a crash leaves them", surplus, warning=True)
    others = set(array_paths(files, "meta/")) - {_INDEX}
    yield from (*renamed, *left_out(others, "not per step"))
    for episode, start, stop in zip(episodes, [0, *ends], ends, strict=False):
        if options.wants(episode):
            yield from or_bad(_episode(episode, columns, start, stop), index, "", episode)


def _episode(episode: str, columns: Mapping[str, Rows], start: int, stop: int) -> Iterator[Event]:
    yield from steps(episode, columns, start, stop)
    yield End(episode)


def _names(index: File, files: Mapping[str, File]) -> dict[str, str]:
    keys = [path.removeprefix("data/") for path in array_paths(files, "data/")]
    folders = {
        path.split("/")[1] for path in files if path.startswith("data/") and path.count("/") > 1
    }
    if undescribed := sorted(folders - {key.split("/")[0] for key in keys}):
        root = str(index).removesuffix(f"{_INDEX}/{index.location.name}")
        raise bad(
            f"{root}data/{undescribed[0]}/{index.location.name}", "missing", "Finish the download"
        )
    names = _NAMES | ({"obs": "observation"} if set(keys) - set(_NAMES) == {"obs"} else {})
    return {key: names.get(key, f"observation/{key}") for key in keys}


FORMAT = Format("diffusion-policy", find, options=MISSING_CHUNKS)

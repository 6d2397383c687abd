"""diffusion_policy: a Zarr format 2 group of flat arrays, with the episodes' ends beside them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import (
    MAX_EXPANDED_BYTES,
    Bad,
    End,
    Event,
    Found,
    Note,
    Options,
    Task,
    bad,
    explained,
)
from replaytool.sources.decoders.rows import Rows, lengths_text, squeezed, steps
from replaytool.sources.files import File, files_under

# Codecs come from the file, and some of those that numcodecs knows would run a pickle.
_CODECS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "delta")
_INDEX = "meta/episode_ends"
_NAMES = {"action": "action", "actions": "action", "reward": "reward", "rewards": "reward"}


class _ZarrRows:
    """One Zarr 2 array, decoded with numcodecs.

    zarr-python would read a missing chunk as zeros, and let Blosc run past a short one.
    """

    def __init__(self, files: Mapping[str, File], path: str) -> None:
        self._files, self._path, self._meta = files, path, files[f"{path}/.zarray"]
        try:
            meta = self._meta.read_json()
            self.shape, self.dtype = tuple(meta["shape"]), np.dtype(meta["dtype"])
            self._chunks, self._order = tuple(meta["chunks"]), meta["order"]
            self._separator = meta.get("dimension_separator") or "."
            self._codecs = [c for c in (meta["compressor"], *(meta["filters"] or [])[::-1]) if c]
            unknown = [codec["id"] for codec in self._codecs if codec["id"] not in _CODECS]
            chunk_bytes = math.prod(self._chunks) * self.dtype.itemsize
            if self.dtype.hasobject or not 0 < chunk_bytes <= MAX_EXPANDED_BYTES:
                raise ValueError(f"chunks of {self._chunks} {self.dtype} cannot be read")
        except Exception as error:
            raise explained(self._meta, error) from error
        if unknown:
            remedy = "Write the array again with Blosc, or leave it out with --fields"
            raise bad(self._meta, f"needs the codec {unknown[0]!r}, which is not supported", remedy)
        self._held: tuple[int, Array] | None = None

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        size = self._chunks[0]
        numbers = range(start // size, (stop - 1) // size + 1)
        return np.concatenate(
            [self._slab(n)[max(start - n * size, 0) : stop - n * size] for n in numbers]
        )

    def _slab(self, number: int) -> Array:
        """All the chunks at one place along the time axis, joined."""
        if self._held is None or self._held[0] != number:
            slab = np.empty((self._chunks[0], *self.shape[1:]), self.dtype)
            axes = list(zip(self.shape[1:], self._chunks[1:], strict=True))
            for place in itertools.product(*(range(-(-size // step)) for size, step in axes)):
                region = [
                    slice(i * step, (i + 1) * step)
                    for i, (_, step) in zip(place, axes, strict=True)
                ]
                target = slab[(slice(None), *region)]
                target[...] = self._chunk((number, *place))[tuple(map(slice, target.shape))]
            self._held = number, slab
        return self._held[1]

    def _chunk(self, place: tuple[int, ...]) -> Array:
        import numcodecs

        key = self._separator.join(map(str, place))
        file = self._files.get(f"{self._path}/{key}")
        if file is None:
            missing = str(self._meta).removesuffix(".zarray") + key
            raise bad(
                missing, "missing, so the data set is only partly there", "Finish the download"
            )
        try:
            data = file.read()
            for config in self._codecs:
                if config["id"] == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
                    raise ValueError("its size is not the one in its header")
                data = numcodecs.get_codec(dict(config)).decode(data)
            return np.frombuffer(data, self.dtype).reshape(self._chunks, order=self._order)
        except Exception as error:
            raise explained(file, error) from error


def find(files: Sequence[File], options: Options) -> Found:
    for index in files:
        if not str(index.location).endswith(f"/{_INDEX}/.zarray"):
            continue
        root = index.location.parents[2]
        own = files_under(root, files)
        prefix = root.name.removesuffix(".zarr")
        try:
            ends = _ZarrRows(own, _INDEX)[:].tolist()
            if (np.diff([0, *ends]) < 0).any():
                raise bad(index, "the episodes' ends do not rise")
        except Exception as error:
            yield Task.broken([index, *own.values()], error)
            continue
        episodes = [f"{prefix}/episode_{number}" for number in range(len(ends))]
        read_all = partial(read, own, episodes, ends, options)
        yield Task(prefix, [index, *own.values()], read_all, episodes, ends[-1])


def read(
    files: Mapping[str, File], episodes: Sequence[str], ends: list[int], options: Options
) -> Iterator[Event]:
    index = files[f"{_INDEX}/.zarray"]
    columns: dict[str, Rows] = {}
    keys = _keys_by_field(index, files)
    for name in options.choose(keys):
        rows = _ZarrRows(files, f"data/{keys[name]}")
        columns[name] = squeezed(rows) if name == "reward" else rows
    if not columns or any(rows.shape[:1] < (ends[-1],) for rows in columns.values()):
        raise bad(
            index, f"counts {ends[-1]} steps, but {lengths_text(columns) or 'no array is there'}"
        )
    if surplus := max(rows.shape[0] for rows in columns.values()) - ends[-1]:
        yield Note(
            "Rows dropped past the last episode, as a crash leaves them", surplus, warning=True
        )
    for episode, start, stop in zip(episodes, [0, *ends], ends, strict=False):
        if stop > start and options.wants(episode):
            try:
                yield from steps(episode, columns, start, stop)
                yield End(episode)
            except Exception as error:
                yield Bad(str(explained(index, error)), [episode])


def _keys_by_field(index: File, files: Mapping[str, File]) -> dict[str, str]:
    paths = [path.removeprefix("data/") for path in files if path.startswith("data/")]
    keys = [path.removesuffix("/.zarray") for path in paths if path.endswith("/.zarray")]
    folders = {path.split("/")[0] for path in paths if "/" in path}
    if undescribed := sorted(folders - {key.split("/")[0] for key in keys}):
        root = str(index).removesuffix(f"{_INDEX}/.zarray")
        raise bad(f"{root}data/{undescribed[0]}/.zarray", "missing", "Finish the download")
    names = _NAMES | ({"obs": "observation"} if set(keys) - set(_NAMES) == {"obs"} else {})
    return {names.get(key, f"observation/{key}"): key for key in keys}

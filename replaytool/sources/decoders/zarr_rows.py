"""Reading one Zarr array of format 2 or 3 with numcodecs.

zarr-python would read any missing chunk as zeros, and let Blosc run past a short one.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaytool.errors import ReaderError
from replaytool.fields import Array
from replaytool.layout.checksums import crc32c
from replaytool.lazy import late_import
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders.rows import check_present
from replaytool.sources.errors import DamagedError, MalformedError, bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.versions import decodes_zstd_of_unknown_size

MISSING_CHUNKS: dict[str, tuple[str, ...]] = {"missing_chunks": ("fill", "refuse")}
# Codecs come from the file, and some of those that numcodecs knows would run a pickle.
_CODECS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "delta", "crc32c")
_ZSTD_MAGIC, _ZSTD_SIZE_FLAGS = b"\x28\xb5\x2f\xfd", 0b1110_0000


def array_paths(files: Mapping[str, File], group: str = "") -> list[str]:
    """Of the arrays among a Zarr group's files, those whose paths start with `group`."""
    folders = dict.fromkeys(path.rpartition("/")[0] for path in files if path.startswith(group))
    return [folder for folder in folders if _is_array(files, folder)]


def _is_array(files: Mapping[str, File], path: str) -> bool:
    if newer := files.get(f"{path}/zarr.json"):
        return b'"group"' not in newer.read() or b'"shape"' in newer.read()
    return f"{path}/.zarray" in files


class ZarrRows:
    """`missing_chunks` is the user's choice, if any. `num_filled` counts those that are absent."""

    def __init__(self, files: Mapping[str, File], path: str, missing_chunks: str | None) -> None:
        self._files, self._path = files, path
        self._meta = files.get(f"{path}/zarr.json") or files[f"{path}/.zarray"]
        with blaming(self._meta), expecting("Zarr's metadata"):
            meta = self._meta.read_json()
            is_newer = meta["zarr_format"] == 3
            self._describe(_as_format_2(meta) if is_newer else meta)
            # zarr-python 3 writes no chunk that equals the fill value. Older releases write all.
            may_omit = is_newer or ("dimension_separator" in meta and f"{path}/.zattrs" in files)
            self._fills = missing_chunks == "fill" or (may_omit and not missing_chunks)
            grid = [-(-size // step) for size, step in zip(self.shape, self._chunks, strict=True)]
            names = (name.rpartition("/")[2] for name in files if name.startswith(f"{path}/"))
            present = sum(name[-1].isdigit() or name == "c" for name in names)
            self.num_filled = max(0, math.prod(grid) - present) * self._fills
            if self._fills and not missing_chunks:
                remedy = "If it is meant to be so sparse, pass --option missing_chunks=fill"
                check_present(
                    path, self.shape, self.dtype.itemsize, present * self._chunk_bytes, remedy
                )
        self._held: tuple[int, Array] | None = None

    def _describe(self, meta: Mapping[str, Any]) -> None:
        self.shape, self.dtype = tuple(map(int, meta["shape"])), np.dtype(meta["dtype"])
        self._chunks, self._order = tuple(map(int, meta["chunks"])), meta["order"]
        self.is_single = not self.shape  # one value, which is read as one row
        self.shape, self._chunks = self.shape or (1,), self._chunks or (1,)
        self._separator, self._prefix = (
            meta.get("dimension_separator") or ".",
            meta.get("prefix", ()),
        )
        self._fill_value = meta.get("fill_value")
        self._codecs = [c for c in (meta["compressor"], *(meta["filters"] or [])[::-1]) if c]
        if unknown := [codec["id"] for codec in self._codecs if codec["id"] not in _CODECS]:
            remedy = "Write the array again with Blosc, or leave it out with --fields"
            raise MalformedError(f"needs the codec {unknown[0]!r}, which is not supported", remedy)
        self._chunk_bytes = math.prod(self._chunks) * self.dtype.itemsize
        slab_bytes = self._chunks[0] * math.prod(self.shape[1:]) * self.dtype.itemsize
        sizes = self._chunk_bytes, slab_bytes, *self._chunks
        if self.dtype.hasobject or not 0 < min(sizes) <= max(sizes) <= MAX_EXPANDED_BYTES:
            raise MalformedError(f"chunks of {self._chunks} {self.dtype} cannot be read")

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        size = self._chunks[0]
        numbers = range(start // size, (stop - 1) // size + 1)
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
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
        key = self._separator.join(map(str, (*self._prefix, *place)))
        key = "c" if self.is_single and self._prefix else key
        file = self._files.get(f"{self._path}/{key}")
        if file is None:
            if self._fills:
                if not self._fill_value:
                    return np.zeros(self._chunks, self.dtype)
                with blaming(self._meta), expecting("Zarr's fill value"):
                    return np.full(self._chunks, self._fill_value, self.dtype)
            raise bad(
                str(self._meta).removesuffix(self._meta.location.name) + key,
                "missing",
                "Finish the download or, if such chunks were never written, pass "
                "--option missing_chunks=fill",
            )
        with blaming(file), expecting("a chunk of its array"):
            data = file.read()
            for config in self._codecs:
                data = _decoded(file, data, config)
            return np.frombuffer(data, self.dtype).reshape(self._chunks, order=self._order)


def _decoded(file: File, data: Any, config: Mapping[str, Any]) -> Any:
    """Undo one of a chunk's codecs."""
    if config["id"] == "crc32c":  # which numcodecs has only in some installations
        return _without_checksum(bytes(data), config.get("location") == "start")
    if config["id"] == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
        raise DamagedError("its size is not the one in its header")
    if config["id"] == "zstd" and _lacks_size(data) and not decodes_zstd_of_unknown_size():
        raise ReaderError(
            f"{file}: is a Zstd stream of unknown size, which the installed numcodecs cannot read",
            remedy="Convert it where numcodecs is 0.16.2 or later, which needs Python 3.11",
        )
    return late_import("numcodecs").get_codec(dict(config)).decode(data)


def _without_checksum(data: bytes, is_at_start: bool) -> bytes:
    checksum, content = (data[:4], data[4:]) if is_at_start else (data[-4:], data[:-4])
    if crc32c(content) != int.from_bytes(checksum, "little"):
        raise DamagedError("it does not match its checksum")
    return content


def _lacks_size(frame: Any) -> bool:
    """Return whether a Zstd frame leaves its size out, as a streaming encoder does."""
    header = bytes(frame[:5])
    return header[:-1] == _ZSTD_MAGIC and not header[-1] & _ZSTD_SIZE_FLAGS


def _as_format_2(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Decoding needs no codec's settings, which its streams carry themselves."""
    first, *rest = meta["codecs"]
    if first["name"] != "bytes" or not isinstance(meta["data_type"], str):
        cause = f"holds {meta['data_type']} coded as {first['name']}, which is not supported"
        raise MalformedError(
            cause, "Write it again as plain numbers, or leave it out with --fields"
        )
    is_big = first.get("configuration", {}).get("endian") == "big"
    keys = meta["chunk_key_encoding"]
    is_default = keys["name"] == "default"
    return {
        "shape": meta["shape"],
        "dtype": np.dtype(meta["data_type"]).newbyteorder(">" if is_big else "<"),
        "chunks": meta["chunk_grid"]["configuration"]["chunk_shape"],
        "order": "C",
        "fill_value": meta["fill_value"],
        "compressor": None,
        "filters": [{"id": codec["name"]} for codec in rest],
        "dimension_separator": keys.get("configuration", {}).get(
            "separator", "/" if is_default else "."
        ),
        "prefix": ["c"] if is_default else [],
    }

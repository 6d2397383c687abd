"""Reading the arrays of a source that is in Zarr format 2 or 3, such as a diffusion_policy dataset.

A Zarr array is a folder with a metadata file, and one compressed file for each rectangular *chunk*
of the array. This module decodes the chunks with numcodecs. It avoids zarr-python, which would
silently read a missing chunk as zeros, and let Blosc read past the end of a short one.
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
from replaytool.sources.errors import (
    DamagedError,
    MalformedError,
    bad,
    blaming,
    expecting,
    shortened,
)
from replaytool.sources.files import File
from replaytool.versions import decodes_zstd_of_unknown_size
from replaytool.wording import short_repr

# The `Format.options` of every format that reads Zarr arrays.
MISSING_CHUNKS: dict[str, tuple[str, ...]] = {"missing_chunks": ("fill", "refuse")}
# Only these codecs are allowed, because the file names them and some of numcodecs' run a pickle.
_CODECS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "delta", "crc32c")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SIZE_FLAGS = 0b1110_0000


def array_paths(files: Mapping[str, File], group: str = "") -> list[str]:
    """Return the paths of the arrays under `group`, given a Zarr group's files by path."""
    folders = dict.fromkeys(path.rpartition("/")[0] for path in files if path.startswith(group))
    return [folder for folder in folders if _is_array(files, folder)]


def _is_array(files: Mapping[str, File], path: str) -> bool:
    if metadata := files.get(f"{path}/zarr.json"):
        return b'"group"' not in metadata.read() or b'"shape"' in metadata.read()
    return f"{path}/.zarray" in files


class ZarrRows:
    """One Zarr array, whose chunks are decoded when it is sliced.

    `files` are the files of a Zarr group by relative path, and `path` is the array's.
    `missing_chunks` is the value of that `--option`: "fill", "refuse", or None to decide from the
    metadata.

    Attributes:
        is_single: Whether the array is a scalar, which is presented as one row.
        num_filled: The number of chunks that are missing, and that read as the fill value.
    """

    def __init__(self, files: Mapping[str, File], path: str, missing_chunks: str | None) -> None:
        self._files = files
        self._path = path
        self._meta = files.get(f"{path}/zarr.json") or files[f"{path}/.zarray"]
        with blaming(self._meta), expecting("the metadata of a Zarr array"):
            meta = self._meta.read_json()
            is_format_3 = meta["zarr_format"] == 3
            self._parse_metadata(_as_format_2(meta) if is_format_3 else meta)
            # zarr-python 3 writes no chunk that equals the fill value. Older releases write all.
            may_omit = is_format_3 or ("dimension_separator" in meta and f"{path}/.zattrs" in files)
            self._fills_missing = missing_chunks == "fill" or (may_omit and not missing_chunks)
            grid = [-(-size // step) for size, step in zip(self.shape, self._chunks, strict=True)]
            names = (name.rpartition("/")[2] for name in files if name.startswith(f"{path}/"))
            present = sum(name[-1].isdigit() or name == "c" for name in names)
            self.num_filled = max(0, math.prod(grid) - present) if self._fills_missing else 0
            if self._fills_missing and not missing_chunks:
                remedy = (
                    "If the array is meant to be this sparse, pass --option missing_chunks=fill"
                )
                check_present(
                    path, self.shape, self.dtype.itemsize, present * self._chunk_bytes, remedy
                )
        self._cached_slab: tuple[int, Array] | None = None

    def _parse_metadata(self, meta: Mapping[str, Any]) -> None:
        """Set the array's layout from metadata of format 2, and check that it can be read."""
        shape = tuple(map(int, meta["shape"]))
        self.is_single = not shape
        self.shape = shape or (1,)
        self.dtype = np.dtype(meta["dtype"])
        self._chunks = tuple(map(int, meta["chunks"])) or (1,)
        self._order = meta["order"]
        self._separator = meta.get("dimension_separator") or "."
        self._prefix = meta.get("prefix", ())
        self._fill_value = meta.get("fill_value")
        # Decoding undoes the compressor first, and then the filters in reverse order.
        filters = meta["filters"] or []
        self._codecs = [codec for codec in (meta["compressor"], *filters[::-1]) if codec]
        if unknown := [codec["id"] for codec in self._codecs if codec["id"] not in _CODECS]:
            remedy = "Write the array again with Blosc, or leave it out with --fields"
            cause = f"the array needs the codec {short_repr(unknown[0])}, which is not supported"
            raise MalformedError(cause, remedy)
        self._chunk_bytes = math.prod(self._chunks) * self.dtype.itemsize
        slab_bytes = self._chunks[0] * math.prod(self.shape[1:]) * self.dtype.itemsize
        sizes = self._chunk_bytes, slab_bytes, *self._chunks
        if self.dtype.hasobject or not 0 < min(sizes) <= max(sizes) <= MAX_EXPANDED_BYTES:
            raise MalformedError(
                f"the array has chunks of shape {short_repr(self._chunks)} and dtype "
                f"{shortened(str(self.dtype))}, which cannot be read",
                "Write it as numbers, in chunks that are not empty and are smaller than 2 GiB",
            )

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
        """Return the joined chunks at one position along the first axis. The latest is cached."""
        if self._cached_slab is None or self._cached_slab[0] != number:
            slab = np.empty((self._chunks[0], *self.shape[1:]), self.dtype)
            axes = list(zip(self.shape[1:], self._chunks[1:], strict=True))
            for position in itertools.product(*(range(-(-size // step)) for size, step in axes)):
                region = [
                    slice(i * step, (i + 1) * step)
                    for i, (_, step) in zip(position, axes, strict=True)
                ]
                target = slab[(slice(None), *region)]
                target[...] = self._chunk((number, *position))[tuple(map(slice, target.shape))]
            self._cached_slab = number, slab
        return self._cached_slab[1]

    def _chunk(self, position: tuple[int, ...]) -> Array:
        """Return the decoded chunk at a position in the grid of chunks."""
        key = self._separator.join(map(str, (*self._prefix, *position)))
        key = "c" if self.is_single and self._prefix else key
        file = self._files.get(f"{self._path}/{key}")
        if file is None:
            if self._fills_missing:
                if not self._fill_value:
                    return np.zeros(self._chunks, self.dtype)
                with blaming(self._meta), expecting("the fill value of a Zarr array"):
                    return np.full(self._chunks, self._fill_value, self.dtype)
            raise bad(
                str(self._meta).removesuffix(self._meta.location.name) + key,
                "this chunk of a Zarr array is missing",
                "Finish the download. If such chunks were never written, pass "
                "--option missing_chunks=fill",
            )
        with blaming(file), expecting("a chunk of a Zarr array"):
            data = file.read()
            for config in self._codecs:
                data = _decoded(file, data, config)
            return np.frombuffer(data, self.dtype).reshape(self._chunks, order=self._order)


def _decoded(file: File, data: Any, config: Mapping[str, Any]) -> Any:
    """Return a chunk's data with one of its codecs undone."""
    if config["id"] == "crc32c":  # only some installations of numcodecs have this codec
        return _without_checksum(bytes(data), config.get("location") == "start")
    if config["id"] == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
        raise DamagedError("its size is not the one in its header")
    if config["id"] == "zstd" and _lacks_size(data) and not decodes_zstd_of_unknown_size():
        raise ReaderError(
            f"{file}: the chunk is a Zstd stream of unknown size, "
            "which the installed numcodecs cannot read",
            remedy="Convert it with numcodecs 0.16.2 or later, which needs Python 3.11",
        )
    return late_import("numcodecs").get_codec(dict(config)).decode(data)


def _without_checksum(data: bytes, is_at_start: bool) -> bytes:
    """Verify a chunk's CRC-32C, and return the data without it."""
    checksum, content = (data[:4], data[4:]) if is_at_start else (data[-4:], data[:-4])
    if crc32c(content) != int.from_bytes(checksum, "little"):
        raise DamagedError("it does not match its checksum")
    return content


def _lacks_size(frame: Any) -> bool:
    """Return whether a Zstd frame leaves its size out, as a streaming encoder does."""
    header = bytes(frame[:5])
    return header[:-1] == _ZSTD_MAGIC and not header[-1] & _ZSTD_SIZE_FLAGS


def _as_format_2(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Translate an array's metadata from Zarr format 3 to the keys of format 2.

    The codecs' settings are dropped, because a compressed stream carries what decoding needs.
    """
    first, *rest = meta["codecs"]
    if first["name"] != "bytes" or not isinstance(meta["data_type"], str):
        raise MalformedError(
            f"the array holds {shortened(str(meta['data_type']))} encoded as "
            f"{shortened(str(first['name']))}, which is not supported",
            "Write it again as plain numbers without sharding, or leave it out with --fields",
        )
    is_big_endian = first.get("configuration", {}).get("endian") == "big"
    keys = meta["chunk_key_encoding"]
    is_default = keys["name"] == "default"
    return {
        "shape": meta["shape"],
        "dtype": np.dtype(meta["data_type"]).newbyteorder(">" if is_big_endian else "<"),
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

"""The root `zarr.json`. It names everything a store holds, so replacing it is the commit."""

import dataclasses
import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.errors import (
    DamagedStoreError,
    NotFoundError,
    ReplayError,
    damaged_store,
    missing_file,
    path_too_long,
    unreadable_file,
)
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import Jpeg, Raw, Zstd, codec_named
from replaytool.layout.names import is_inside
from replaytool.schema import DTYPES, TEXT, Kind, Schema

FORMAT_VERSION = 2  # the newest that can be read
METADATA = "zarr.json"
MAX_METADATA_BYTES = 16 << 20

ENDS = "episodes/ends"
RETURNS = "episodes/returns"
ENDINGS = "episodes/endings"
HAS_FINAL = "episodes/has_final_observation"
CHECKSUMS = "episodes/checksums"
IDS = "episodes/ids.jsonl"
EPISODE_METADATA = "episodes/metadata.jsonl"
METADATA_ENDS = "episodes/metadata_ends"
CONVERSION_LOG = "history/accounts.jsonl"
FINGERPRINTS = "history/fingerprints.jsonl"
DESCRIPTIONS = "history/descriptions.jsonl"  # optional, as is the next
ADDED_FIELDS = "history/added_fields.jsonl"

UNFINISHED, TERMINATED, TRUNCATED = 0, 1, 2
ENDING_NAMES = {TERMINATED: "terminated", TRUNCATED: "truncated", UNFINISHED: "unfinished"}

_PLAIN_KEYS = ("store_id", "num_episodes", "num_steps", "fps")
_VERSION_1_CODECS = (Raw(), Zstd())  # by the value of "compressed"


def ending_of(terminated: bool, truncated: bool) -> int:
    """Termination wins where both are set: nothing follows a terminal state."""
    return TERMINATED if terminated else TRUNCATED if truncated else UNFINISHED


@dataclass(frozen=True)
class StoredField:
    """The arrays that hold a field, the range of its finite values, and how many are not finite."""

    steps: str
    final: str | None
    categories: str | None
    min: float | None = None
    max: float | None = None
    non_finite: int = 0


@dataclass(frozen=True)
class Manifest:
    """`extras` are what a later release added, and are kept."""

    store_id: str
    num_episodes: int
    num_steps: int
    fps: float | None
    fields: dict[str, StoredField]
    arrays: dict[str, ArraySpec]
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def version(self) -> int:
        """The oldest format that can describe the store, so that most releases can open it."""
        return 1 if all(array.codec in _VERSION_1_CODECS for array in self.arrays.values()) else 2

    @property
    def schema(self) -> Schema:
        arrays = {name: self.arrays[field.steps] for name, field in self.fields.items()}
        return {
            name: Kind(TEXT if self.fields[name].categories else array.dtype, array.row_shape)
            for name, array in arrays.items()
        }

    @property
    def checksum(self) -> int:
        return int(self.to_json()["checksum"])

    def to_json(self) -> dict[str, Any]:
        body = {
            "format_version": self.version,
            **{key: getattr(self, key) for key in _PLAIN_KEYS},
            "fields": [{"name": name, **_members(field)} for name, field in self.fields.items()],
            "arrays": [_array_to_json(array) for array in self.arrays.values()],
            **self.extras,
        }
        return {**body, "checksum": _checksum(body)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Manifest":
        """Raises KeyError, TypeError or ValueError on anything that `to_json` did not give."""
        body = dict(stored)
        if body.pop("checksum") != _checksum(body):
            raise ValueError("its checksum does not match")
        members = [member.name for member in dataclasses.fields(StoredField)]
        del body["format_version"]
        manifest = cls(
            **{key: body.pop(key) for key in _PLAIN_KEYS},
            fields={f["name"]: StoredField(*(f[m] for m in members)) for f in body.pop("fields")},
            arrays={array["path"]: _array_from_json(array) for array in body.pop("arrays")},
            extras=body,
        )
        manifest._check()
        return manifest

    def _check(self) -> None:
        for path, array in self.arrays.items():
            if not is_inside(path) or array.dtype not in DTYPES:
                raise ValueError(f"it lists the impossible array {path!r}")
            sizes = (array.chunk_rows, array.shard_rows, *array.row_shape)
            if min(sizes) < 1 or array.shard_rows % array.chunk_rows:
                raise ValueError(f"{path!r} has an impossible shape")
            if array.codec.is_lossy and array.chunk_rows != 1:
                raise ValueError(f"{path!r} has impossible chunks")
        per_episode = [ENDS, RETURNS, ENDINGS, HAS_FINAL, CHECKSUMS, METADATA_ENDS]
        per_episode += [field.final for field in self.fields.values() if field.final]
        counts = dict.fromkeys(per_episode, self.num_episodes)
        counts |= {field.steps: self.num_steps for field in self.fields.values()}
        if any(self.arrays[path].rows != count or count < 1 for path, count in counts.items()):
            raise ValueError("its counts disagree")

    def metadata_files(self) -> dict[str, bytes]:
        """The exact content of every `zarr.json`, by relative path. The root is last."""
        group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
        nodes: dict[str, dict[str, Any]] = {}
        for path, array in self.arrays.items():
            parts = path.split("/")
            for depth in range(1, len(parts)):
                nodes["/".join([*parts[:depth], METADATA])] = group
            nodes[f"{path}/{METADATA}"] = array.zarr_metadata()
        nodes[METADATA] = {**group, "attributes": {"replaytool": self.to_json()}}
        return {path: node_bytes(node) for path, node in nodes.items()}


def node_bytes(node: dict[str, Any]) -> bytes:
    return json.dumps(node, indent=1, allow_nan=False).encode()


def read_manifest(root: Path) -> Manifest:
    path = root / METADATA
    if not os.path.exists(root):
        raise path_too_long(root) or NotFoundError(
            f"{root}: no such store. Check the path, or make it with `replaytool convert`."
        )
    if not os.path.lexists(path):
        raise DamagedStoreError(
            f"{path}: missing, so this is not a whole replaytool store. "
            "To make a store from replays, run `replaytool convert`."
        )
    stored = _attribute(read_metadata(path))
    if stored is None:
        raise DamagedStoreError(
            f"{path}: not written by replaytool, or damaged. "
            "To make a store from replays, run `replaytool convert`."
        )
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ReplayError(
            f"{path}: the store has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade replaytool."
        )
    try:
        return Manifest.from_json(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged_store(path, f"changed since it was written ({error})") from error


def is_store(root: Path) -> bool:
    """Whether replaytool wrote this folder. It may be damaged, or of a newer format."""
    try:
        return _attribute(read_metadata(root / METADATA)) is not None
    except ReplayError:
        return False


def read_metadata(path: str | Path) -> Any:
    try:
        with system.retry_if_locked(lambda: open(path, "rb", buffering=0)) as file:
            if os.fstat(file.fileno()).st_size > MAX_METADATA_BYTES:
                raise damaged_store(path, "far too large to be a store's metadata")
            return json.loads(file.readall())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise missing_file(path) from error
    except OSError as error:
        raise unreadable_file(path, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged_store(path, "not valid JSON") from error


def _array_to_json(array: ArraySpec) -> dict[str, Any]:
    if array.codec not in _VERSION_1_CODECS:
        asked = array.codec.asked if isinstance(array.codec, Jpeg) else None
        stored = _members(array) | {"codec": str(array.codec)}
        return stored | {"asked_quality": asked} if asked else stored
    stored = {"compressed" if key == "codec" else key: v for key, v in _members(array).items()}
    return stored | {"compressed": not array.codec.is_plain}


def _array_from_json(stored: dict[str, Any]) -> ArraySpec:
    members = {**stored, "row_shape": tuple(stored["row_shape"])}
    if "codec" in members:
        name, asked = str(members.pop("codec")), members.pop("asked_quality", None)
        codec = codec_named(name, members["dtype"], members["row_shape"], asked)
    else:
        codec = _VERSION_1_CODECS[bool(members.pop("compressed"))]
    return ArraySpec(codec=codec, **members)


def _attribute(node: Any) -> dict[str, Any] | None:
    for key in ("attributes", "replaytool"):
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def _members(instance: Any) -> dict[str, Any]:
    return {member.name: getattr(instance, member.name) for member in dataclasses.fields(instance)}


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())

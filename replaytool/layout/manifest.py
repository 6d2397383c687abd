"""The manifest, which lists a store's fields and arrays, and says how many rows each has.

It is saved in the attributes of the store's root `zarr.json`. Readers ignore any rows that it does
not count, so an append takes effect at the moment that this one file is replaced. Everything that
opens a store starts with `read_manifest`.
"""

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
from replaytool.layout.codecs import LossyCodec, Raw, Zstd, parse_codec
from replaytool.layout.names import is_inside
from replaytool.schema import DTYPES, TEXT, Kind, Schema
from replaytool.wording import short_repr

FORMAT_VERSION = 3  # the newest version that this release can read
METADATA = "zarr.json"
MAX_METADATA_BYTES = 16 << 20

# The paths of the arrays that describe episodes, and of those that record the store's history.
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
# A store has these two arrays only once there is something to put in them.
DESCRIPTIONS = "history/descriptions.jsonl"
ADDED_FIELDS = "history/added_fields.jsonl"

UNFINISHED, TERMINATED, TRUNCATED = 0, 1, 2
ENDING_NAMES = {TERMINATED: "terminated", TRUNCATED: "truncated", UNFINISHED: "unfinished"}

_PLAIN_KEYS = ("store_id", "num_episodes", "num_steps", "fps")
_VERSION_1_CODECS = (Raw(), Zstd())  # indexed by the manifest's "compressed" flag
_NOT_A_STORE_ADVICE = (
    "If this path holds replays, make a store from them with `replaytool convert`. "
    "If it was a store, restore it from a copy."
)


def ending_of(terminated: bool, truncated: bool) -> int:
    """Return the code that records how an episode ended.

    If both flags are set, the episode counts as terminated, because nothing follows a terminal
    state.
    """
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else UNFINISHED


@dataclass(frozen=True)
class StoredField:
    """The arrays that hold one field, and the range of its values.

    Attributes:
        steps: The path of the array that has a row for each step.
        final: For an observation, the path of the array of final observations (those that follow
            each episode's last action).
        categories: For text, the path of the list of strings that the field's integer codes index.
        min: The smallest finite value, if it is known.
        max: The largest finite value, if it is known.
        non_finite: The number of values that are NaN or infinite.
    """

    steps: str
    final: str | None
    categories: str | None
    min: float | None = None
    max: float | None = None
    non_finite: int = 0


@dataclass(frozen=True)
class Manifest:
    """Everything that a store holds at one moment, apart from the data itself.

    `store_id` is random, and is also stamped on every shard file. `fields` is keyed by name, and
    `arrays` by path. `extras` holds any keys that a later release added, so that an append
    preserves them.
    """

    store_id: str
    num_episodes: int
    num_steps: int
    fps: float | None
    fields: dict[str, StoredField]
    arrays: dict[str, ArraySpec]
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def version(self) -> int:
        """The oldest format version that can describe the store, so most releases can open it."""
        return max(array.codec.format_version for array in self.arrays.values())

    @property
    def schema(self) -> Schema:
        """The dtype and the shape of one step, for each field."""
        arrays = {name: self.arrays[field.steps] for name, field in self.fields.items()}
        return {
            name: Kind(TEXT if self.fields[name].categories else array.dtype, array.row_shape)
            for name, array in arrays.items()
        }

    @property
    def checksum(self) -> int:
        """A checksum of the whole manifest, which identifies this state of the store."""
        return int(self.to_json()["checksum"])

    def to_json(self) -> dict[str, Any]:
        """Return the manifest as it is saved, including its checksum."""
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
        """Parse the result of `to_json`. Raise KeyError, TypeError or ValueError otherwise."""
        body = dict(stored)
        if body.pop("checksum") != _checksum(body):
            raise ValueError("its checksum does not match")
        members = [member.name for member in dataclasses.fields(StoredField)]
        del body["format_version"]
        fields = {
            field["name"]: StoredField(*(field[member] for member in members))
            for field in body.pop("fields")
        }
        manifest = cls(
            **{key: body.pop(key) for key in _PLAIN_KEYS},
            fields=fields,
            arrays={array["path"]: _array_from_json(array) for array in body.pop("arrays")},
            extras=body,
        )
        manifest._check()
        return manifest

    def _check(self) -> None:
        """Raise ValueError if the manifest contradicts itself, or has a path outside the store."""
        for path, array in self.arrays.items():
            if not is_inside(path) or array.dtype not in DTYPES:
                raise ValueError(f"the array {short_repr(path)} has an invalid path or dtype")
            sizes = (array.chunk_rows, array.shard_rows, *array.row_shape)
            if min(sizes) < 1 or array.shard_rows % array.chunk_rows:
                raise ValueError(f"the array {short_repr(path)} has an invalid shape")
            if isinstance(array.codec, LossyCodec) and array.chunk_rows != 1:
                raise ValueError(f"the array {short_repr(path)} has several frames in a chunk")
        per_episode = [ENDS, RETURNS, ENDINGS, HAS_FINAL, CHECKSUMS, METADATA_ENDS]
        per_episode += [field.final for field in self.fields.values() if field.final]
        counts = dict.fromkeys(per_episode, self.num_episodes)
        counts |= {field.steps: self.num_steps for field in self.fields.values()}
        if any(self.arrays[path].rows != count or count < 1 for path, count in counts.items()):
            raise ValueError("its counts of episodes and steps do not match its arrays")

    def metadata_files(self) -> dict[str, bytes]:
        """Return the exact bytes of every `zarr.json`, by relative path, with the root last."""
        group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
        nodes: dict[str, dict[str, Any]] = {}
        for path, array in self.arrays.items():
            parts = path.split("/")
            for depth in range(1, len(parts)):
                nodes["/".join([*parts[:depth], METADATA])] = group
            nodes[f"{path}/{METADATA}"] = array.zarr_metadata()
        nodes[METADATA] = {**group, "attributes": {"replaytool": self.to_json()}}
        return {path: node_bytes(node) for path, node in nodes.items()}

    def file_names(self) -> list[str]:
        """Return the relative path of every file of the store."""
        shards = (
            f"{path}/{array.shard_name(number)}"
            for path, array in self.arrays.items()
            for number in range(array.num_shards)
        )
        return [*shards, *self.metadata_files()]


def node_bytes(node: dict[str, Any]) -> bytes:
    """Return the bytes of the `zarr.json` file for a Zarr group or array."""
    return json.dumps(node, indent=1, allow_nan=False).encode()


def read_manifest(root: Path) -> Manifest:
    """Return the manifest of the store at `root`.

    Raise a `ReplayError` if there is no store, or if its manifest is damaged or too new to read.
    """
    path = root / METADATA
    if not os.path.exists(root):
        raise path_too_long(root) or NotFoundError(
            f"{root}: there is no such store. Check the path, or create the store with "
            "`replaytool convert`."
        )
    if not os.path.lexists(path):
        raise DamagedStoreError(
            f"{path}: the file is missing, so {root} is not a complete replaytool store. "
            f"{_NOT_A_STORE_ADVICE}"
        )
    return manifest_in(read_metadata(path), path)


def manifest_in(node: Any, path: object) -> Manifest:
    """Return the manifest in a parsed root `zarr.json`, or raise an error that names `path`."""
    stored = _stored_manifest(node)
    if stored is None:
        raise DamagedStoreError(
            f"{path}: the file was not written by replaytool, or is damaged. {_NOT_A_STORE_ADVICE}"
        )
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ReplayError(
            f"{path}: the store has format version {version}, but this release only reads "
            f"versions up to {FORMAT_VERSION}. Upgrade replaytool."
        )
    try:
        return Manifest.from_json(stored)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"the file has changed since it was written ({error})"
        raise damaged_store(path, cause) from error


def is_store(root: Path) -> bool:
    """Return whether replaytool wrote this folder, even if it is damaged or of a newer format."""
    try:
        return _stored_manifest(read_metadata(root / METADATA)) is not None
    except ReplayError:
        return False


def read_metadata(path: str | Path) -> Any:
    """Return the parsed content of a JSON metadata file, or raise an error that names it."""
    try:
        with system.retry_if_locked(lambda: open(path, "rb", buffering=0)) as file:
            if os.fstat(file.fileno()).st_size > MAX_METADATA_BYTES:
                raise damaged_store(path, "the file is far too large to be a store's metadata")
            return json.loads(file.readall())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise missing_file(path) from error
    except OSError as error:
        raise unreadable_file(path, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged_store(path, "the file is not valid JSON") from error


def _array_to_json(array: ArraySpec) -> dict[str, Any]:
    if array.codec not in _VERSION_1_CODECS:
        asked = array.codec.asked if isinstance(array.codec, LossyCodec) else None
        stored = _members(array) | {"codec": str(array.codec)}
        if asked:
            stored["asked_quality"] = asked
        return stored
    # Format version 1 has a "compressed" flag in the position of the "codec" key.
    stored = {
        "compressed" if key == "codec" else key: value for key, value in _members(array).items()
    }
    return stored | {"compressed": not array.codec.is_plain}


def _array_from_json(stored: dict[str, Any]) -> ArraySpec:
    members = {**stored, "row_shape": tuple(stored["row_shape"])}
    if "codec" in members:
        name = str(members.pop("codec"))
        asked = members.pop("asked_quality", None)
        codec = parse_codec(name, members["dtype"], members["row_shape"], asked)
    else:
        codec = _VERSION_1_CODECS[bool(members.pop("compressed"))]
    return ArraySpec(codec=codec, **members)


def _stored_manifest(node: Any) -> dict[str, Any] | None:
    """Return the manifest's JSON from a parsed root `zarr.json`, or None if it has none."""
    for key in ("attributes", "replaytool"):
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def _members(instance: Any) -> dict[str, Any]:
    """Return a dataclass's members by name. Unlike `dataclasses.asdict`, this does not recurse."""
    return {member.name: getattr(instance, member.name) for member in dataclasses.fields(instance)}


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())

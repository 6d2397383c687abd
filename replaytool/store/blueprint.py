"""The arrays of a new store."""

import os
from typing import TypeAlias

from replaytool.arguments import Names
from replaytool.fields import expand, is_observation
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import Raw, Zstd
from replaytool.layout.manifest import Manifest, StoredField
from replaytool.layout.names import field_paths
from replaytool.schema import TEXT, Kind, Schema

Compress: TypeAlias = bool | Names | None

LARGE_STEP_BYTES = 1024
_STEP_CHUNK_ROWS = 4096
_EPISODE_CHUNK_ROWS = 256


def compressed_fields(schema: Schema, compress: Compress) -> list[str]:
    if compress is True:
        return [name for name, kind in schema.items() if kind.nbytes >= LARGE_STEP_BYTES]
    return expand(compress, schema) if compress else []


def step_array(path: str, kind: Kind, compressed: bool) -> ArraySpec:
    codec = Zstd() if compressed else Raw()
    return ArraySpec.plan(path, kind.stored_dtype, kind.shape, codec, _STEP_CHUNK_ROWS)


def empty_store(schema: Schema, compress: Compress, fps: float | None) -> Manifest:
    def per_episode(path: str, kind: Kind, compressed: bool = False) -> ArraySpec:
        codec = Zstd() if compressed else Raw()
        return ArraySpec.plan(path, kind.stored_dtype, kind.shape, codec, _EPISODE_CHUNK_ROWS)

    arrays = [
        per_episode(layout.ENDS, Kind("int64", ())),
        per_episode(layout.RETURNS, Kind("float64", ())),
        per_episode(layout.ENDINGS, Kind("uint8", ())),
        per_episode(layout.HAS_FINAL, Kind("bool", ())),
        per_episode(layout.CHECKSUMS, Kind("uint32", (len(schema),))),
        per_episode(layout.METADATA_ENDS, Kind("int64", ())),
    ]
    texts = [layout.IDS, layout.EPISODE_METADATA, layout.ACCOUNTS, layout.FINGERPRINTS]
    packed = compressed_fields(schema, compress)
    fields = {}
    for name, path in field_paths(schema).items():
        kind = schema[name]
        field = fields[name] = StoredField(
            steps=f"steps/{path}",
            final=f"episodes/final/{path}" if is_observation(name) else None,
            categories=f"categories/{path}.jsonl" if kind.dtype == TEXT else None,
        )
        arrays.append(step_array(field.steps, kind, name in packed))
        if field.final:
            arrays.append(per_episode(field.final, kind, name in packed))
        if field.categories:
            texts.append(field.categories)
    arrays += [step_array(path, Kind("uint8", ()), False) for path in texts]
    return Manifest(os.urandom(16).hex(), 0, 0, fps, fields, {a.path: a for a in arrays})

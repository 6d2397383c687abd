"""The arrays of a new store."""

import os
from collections.abc import Sequence

from replaytool.fields import is_observation
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import Codec, Raw
from replaytool.layout.manifest import Manifest, StoredField
from replaytool.layout.names import field_paths
from replaytool.schema import TEXT, Kind, Schema
from replaytool.store.codec_selection import Codecs

_STEP_CHUNK_ROWS = 4096
_EPISODE_CHUNK_ROWS = 256
_RAW = Raw()


def step_array(path: str, kind: Kind, codec: Codec = _RAW) -> ArraySpec:
    return ArraySpec.plan(path, kind.stored_dtype, kind.shape, codec, _STEP_CHUNK_ROWS)


def lines_array(path: str) -> ArraySpec:
    return step_array(path, Kind("uint8", ()))


def checksums_array(num_fields: int) -> ArraySpec:
    return _episode_array(layout.CHECKSUMS, Kind("uint32", (num_fields,)))


def _episode_array(path: str, kind: Kind, codec: Codec = _RAW) -> ArraySpec:
    return ArraySpec.plan(path, kind.stored_dtype, kind.shape, codec, _EPISODE_CHUNK_ROWS)


def empty_store(
    schema: Schema, codecs: Codecs, fps: float | None, beside: Sequence[str] = ()
) -> Manifest:
    """`beside` are other fields, whose paths are taken."""
    arrays = [
        _episode_array(layout.ENDS, Kind("int64", ())),
        _episode_array(layout.RETURNS, Kind("float64", ())),
        _episode_array(layout.ENDINGS, Kind("uint8", ())),
        _episode_array(layout.HAS_FINAL, Kind("bool", ())),
        checksums_array(len(schema)),
        _episode_array(layout.METADATA_ENDS, Kind("int64", ())),
    ]
    texts = [layout.IDS, layout.EPISODE_METADATA, layout.CONVERSION_LOG, layout.FINGERPRINTS]
    encodings, fields = codecs.encodings(schema), {}
    paths = field_paths([*beside, *schema])
    for name, kind in schema.items():
        path, codec = paths[name], encodings[name].codec
        field = fields[name] = StoredField(
            steps=f"steps/{path}",
            final=f"episodes/final/{path}" if is_observation(name) else None,
            categories=f"categories/{path}.jsonl" if kind.dtype == TEXT else None,
        )
        arrays.append(step_array(field.steps, kind, codec))
        if field.final:
            arrays.append(_episode_array(field.final, kind, codec))
        if field.categories:
            texts.append(field.categories)
    arrays += map(lines_array, texts)
    return Manifest(os.urandom(16).hex(), 0, 0, fps, fields, {a.path: a for a in arrays})

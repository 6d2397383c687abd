"""Building the manifest of a new, empty store: which arrays it has, and how each is chunked.

The manifest is a store's list of its fields and arrays. Writers and conversions call `empty_store`
once their first episode has shown which fields there are.
"""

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
    """Return an empty array that will have a row for each step."""
    return ArraySpec.plan(path, kind.stored_dtype, kind.shape, codec, _STEP_CHUNK_ROWS)


def lines_array(path: str) -> ArraySpec:
    """Return an empty array that will hold the bytes of JSON lines."""
    return step_array(path, Kind("uint8", ()))


def checksums_array(num_fields: int) -> ArraySpec:
    """Return an empty array that will have a checksum for each field of each episode."""
    return _episode_array(layout.CHECKSUMS, Kind("uint32", (num_fields,)))


def _episode_array(path: str, kind: Kind, codec: Codec = _RAW) -> ArraySpec:
    """Return an empty array that will have a row for each episode."""
    return ArraySpec.plan(path, kind.stored_dtype, kind.shape, codec, _EPISODE_CHUNK_ROWS)


def empty_store(
    schema: Schema, codecs: Codecs, fps: float | None, beside: Sequence[str] = ()
) -> Manifest:
    """Return the manifest of a store that has these fields, a new random id and no episodes.

    `beside` names existing fields whose paths the new fields must not take. `add_field` needs that.
    """
    arrays = [
        _episode_array(layout.ENDS, Kind("int64", ())),
        _episode_array(layout.RETURNS, Kind("float64", ())),
        _episode_array(layout.ENDINGS, Kind("uint8", ())),
        _episode_array(layout.HAS_FINAL, Kind("bool", ())),
        checksums_array(len(schema)),
        _episode_array(layout.METADATA_ENDS, Kind("int64", ())),
    ]
    line_paths = [layout.IDS, layout.EPISODE_METADATA, layout.CONVERSION_LOG, layout.FINGERPRINTS]
    encodings = codecs.encodings(schema)
    fields = {}
    paths = field_paths([*beside, *schema])
    for name, kind in schema.items():
        path = paths[name]
        codec = encodings[name].codec
        field = StoredField(
            steps=f"steps/{path}",
            final=f"episodes/final/{path}" if is_observation(name) else None,
            categories=f"categories/{path}.jsonl" if kind.dtype == TEXT else None,
        )
        fields[name] = field
        arrays.append(step_array(field.steps, kind, codec))
        if field.final:
            arrays.append(_episode_array(field.final, kind, codec))
        if field.categories:
            line_paths.append(field.categories)
    arrays += map(lines_array, line_paths)
    return Manifest(
        store_id=os.urandom(16).hex(),
        num_episodes=0,
        num_steps=0,
        fps=fps,
        fields=fields,
        arrays={array.path: array for array in arrays},
    )

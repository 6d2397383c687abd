"""The codecs, which turn a chunk of rows into bytes on disk, and back.

A chunk is a run of consecutive rows that is encoded as a unit. Every array in a store has one
codec, and `store.codec_selection` decides which one a field gets. `base` has the interfaces. To add
a codec for images, write one module like `jpeg` or `video`, and list its class in `LOSSY`.
"""

from replaytool.layout.codecs.base import LITTLE_ENDIAN, Codec, LossyCodec
from replaytool.layout.codecs.exact import Raw, Zstd
from replaytool.layout.codecs.jpeg import Jpeg
from replaytool.layout.codecs.video import Video
from replaytool.wording import short_repr

__all__ = ["LITTLE_ENDIAN", "LOSSY", "Codec", "Jpeg", "LossyCodec", "Raw", "Zstd", "parse_codec"]

LOSSY: dict[str, type[LossyCodec]] = {Jpeg.name: Jpeg, Video.name: Video}


def parse_codec(text: str, dtype: str, row_shape: tuple[int, ...], asked: int | None) -> Codec:
    """Return the codec whose `str` is `text`. Raise ValueError if there is none for such rows."""
    name, _, quality = text.partition(":")
    if name in LOSSY and LOSSY[name].holds(dtype, row_shape):
        return LOSSY[name](row_shape, int(quality) if quality else None, asked)
    for codec in (Raw(), Zstd()):
        if text == codec.name:
            return codec
    raise ValueError(f"there is no codec {short_repr(text)} for {dtype} rows of shape {row_shape}")

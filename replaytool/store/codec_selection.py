"""Which codec each field gets: what the user asked for, or what the store already has."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from replaytool.arguments import Names, as_names
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import is_under, select_fields
from replaytool.jpeg import DEFAULT_QUALITY, picture_shape
from replaytool.layout.codecs import Codec, Jpeg, Raw, Zstd
from replaytool.layout.manifest import Manifest
from replaytool.schema import TEXT, Kind, Schema

Compress: TypeAlias = bool | Names | None
CodecArgument: TypeAlias = str | Mapping[str, str] | Iterable[str] | None

LARGE_STEP_BYTES = 1024
_LEAST_SIDE = 8  # smaller frames are grids of symbols, and JPEG would only enlarge them
_NOT_A_PHOTO = re.compile(r"depth|mask|(?<![a-z])seg|seg(?![a-z])|segment", re.IGNORECASE)
_CHOICE = re.compile(r"(raw|zstd)|jpe?g(?::0*([1-9][0-9]?|100))?")


class CodecRule(NamedTuple):
    """A codec as the user spelled it. `field` is a field or a group of them, or None for any."""

    field: str | None
    codec: str
    quality: int | None = None

    def __str__(self) -> str:
        return f"{self.codec}:{self.quality}" if self.quality else self.codec

    def takes(self, name: str, kind: Kind) -> bool:
        if self.field is not None and not is_under(name, self.field):
            return False
        if self.codec != Jpeg.name:
            is_small = self.field is None and kind.nbytes < LARGE_STEP_BYTES
            return self.codec == Raw.name or not is_small
        picture = picture_shape(kind.shape) if kind.dtype == "uint8" else None
        if picture is None or name == self.field:
            return picture is not None
        is_photo = min(picture[:2]) >= _LEAST_SIDE and not _NOT_A_PHOTO.search(name)
        return is_photo and (picture[2] == 3 or self.field is not None)


class Encoding(NamedTuple):
    """How a field is written.

    One that goes `by_frame` has a chunk for each row, and so is encoded before it is spooled.
    `keeps` says which frames that are JPEG files already stay as they are: any, those from a store,
    or those from a store that have the codec's quality.
    """

    codec: Codec
    by_frame: bool = False
    keeps: Literal["any", "stored", "equal"] = "any"


@dataclass(frozen=True)
class Codecs:
    """`choices` are in order of precedence. `fixed` are the encodings of a store's fields."""

    choices: tuple[CodecRule, ...] = ()
    fixed: tuple[tuple[str, Kind, Encoding], ...] = ()

    @classmethod
    def parse(cls, codec: CodecArgument = None, compress: Compress = False) -> "Codecs":
        packed = [None] if compress is True else as_names("compress", compress or ())
        choices = {*_choices(codec), *(CodecRule(name, Zstd.name) for name in packed)}
        ranked = sorted(choices, key=lambda c: (-len(c.field or ""), c.field or "", str(c)))
        for first, second in itertools.pairwise(ranked):
            go_together = first.field is None and first.codec == Jpeg.name != second.codec
            if first.field == second.field and not go_together:
                whose = "All fields are" if first.field is None else f"{first.field!r} is"
                raise ArgumentError(f"{whose} given both {first} and {second}. Choose one.")
        return cls(tuple(ranked))

    @property
    def keeps_jpeg(self) -> bool:
        return any(choice.codec == Jpeg.name and not choice.quality for choice in self.choices)

    def inheriting(self, jpeg_fields: Iterable[str]) -> "Codecs":
        """With these fields as JPEG, unless another codec was asked for."""
        inherited = (CodecRule(name, Jpeg.name) for name in sorted(jpeg_fields))
        if any(choice.field is None and choice.codec != Jpeg.name for choice in self.choices):
            return self
        return replace(self, choices=(*self.choices, *inherited))

    def following(self, manifest: Manifest) -> "Codecs":
        """For an append, which cannot change a field's codec."""
        self.check(schema := manifest.schema)
        fixed = []
        for name, kind in schema.items():
            array, choice = manifest.arrays[manifest.fields[name].steps], self._choice(name, kind)
            codec = array.codec
            if choice is not None and not _agrees(choice, codec):
                made = (
                    replace(codec, quality=codec.asked or codec.quality)
                    if isinstance(codec, Jpeg)
                    else codec
                )
                held = "uncompressed" if codec.is_plain else f"as {made}"
                raise ArgumentError(
                    f"The store holds {name!r} {held}, and an append cannot change that to "
                    f"{choice}. Append with no codec, or convert the store into a new one."
                )
            encoding = Encoding(codec, _goes_by_frame(codec, kind, array.chunk_rows))
            if isinstance(codec, Jpeg):
                encoding = _encoding(CodecRule(name, Jpeg.name, codec.asked), kind)
                if codec.asked and not (choice and choice.quality):
                    encoding = encoding._replace(keeps="stored")
            fixed.append((name, kind, encoding))
        return replace(self, fixed=tuple(fixed))

    def encodings(self, schema: Schema) -> dict[str, Encoding]:
        fixed = {(name, kind): encoding for name, kind, encoding in self.fixed}
        return {
            name: fixed.get((name, kind)) or _encoding(self._choice(name, kind), kind)
            for name, kind in schema.items()
        }

    def check(self, schema: Schema) -> None:
        """Refuse a name that is no field's, or whose codec cannot take it."""
        for choice in self.choices:
            if choice.field is None:
                continue
            names = select_fields([choice.field], schema)
            if not any(choice.takes(name, schema[name]) for name in names):
                what = f"is {schema[choice.field]}" if choice.field in schema else "has no camera"
                raise ArgumentError(
                    f"{choice.field!r} {what}, and JPEG takes uint8 frames of 1 or 3 channels",
                    remedy="Name a field of such frames, or use zstd",
                )

    def idle(self, schema: Schema) -> dict[str, str]:
        """For each codec that was asked for with no name and takes no field, why."""
        reasons = {
            Zstd.name: "No field has 1 KiB a step, so none is compressed",
            Jpeg.name: "No field is a colour camera, so jpeg takes none. To make a grey image "
            "lossy, give its name: FIELD=jpeg",
        }
        return {
            choice.codec: reasons[choice.codec]
            for choice in self.choices
            if choice.field is None and not any(choice.takes(*pair) for pair in schema.items())
        }

    def passed_over(self, schema: Schema) -> list[str]:
        """The colour images that `jpeg` leaves alone, only because of their names."""
        return [
            name
            for name, kind in schema.items()
            if self._choice(name, kind) is None
            and any(
                each.codec == Jpeg.name and each.takes(_NOT_A_PHOTO.sub("", name), kind)
                for each in self.choices
            )
        ]

    def _choice(self, name: str, kind: Kind) -> CodecRule | None:
        return next((choice for choice in self.choices if choice.takes(name, kind)), None)


def _choices(codec: CodecArgument) -> Iterator[CodecRule]:
    if isinstance(codec, Mapping):
        pairs = list(codec.items())
    else:
        texts = as_names("codec", () if codec is None else codec)
        pairs = [text.rsplit("=", 1) if "=" in text else (None, text) for text in texts]  # type: ignore[misc]
    for name, text in pairs:
        if not isinstance(name, str | None) or not isinstance(text, str):
            raise ArgumentTypeError(f'codec takes a dict like {{"image": "jpeg"}}, not {codec!r}.')
        if not (match := _CHOICE.fullmatch(text.strip().lower())):
            raise ArgumentError(
                f"There is no codec {text!r}",
                remedy="Choose raw, zstd, jpeg, or jpeg:Q with a quality from 1 to 100",
            )
        yield CodecRule(name, match[1] or Jpeg.name, int(match[2]) if match[2] else None)


def _encoding(choice: CodecRule | None, kind: Kind) -> Encoding:
    if choice is None or choice.codec == Raw.name:
        return Encoding(Raw())
    if choice.codec == Zstd.name:
        return Encoding(Zstd(), _goes_by_frame(Zstd(), kind, Zstd().chunk_rows(kind.nbytes, 1)))
    codec = Jpeg(kind.shape, choice.quality or DEFAULT_QUALITY, choice.quality)
    return Encoding(codec, True, "equal" if choice.quality else "any")


def _goes_by_frame(codec: Codec, kind: Kind, chunk_rows: int) -> bool:
    """Text cannot, as its codes change on their way from the spool to the store."""
    return not codec.is_plain and chunk_rows == 1 and kind.dtype != TEXT


def _agrees(choice: CodecRule, codec: Codec) -> bool:
    if isinstance(codec, Jpeg) and choice.codec == Jpeg.name:
        return choice.quality in (None, codec.asked or codec.quality)
    return choice.codec == codec.name

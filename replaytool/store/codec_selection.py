"""Choosing the codec for each field of a store.

`Codecs.parse` turns the user's `codec` and `compress` arguments into rules. Writers and conversions
then ask it how to encode each field. A field that no rule applies to is stored raw, and an append
always keeps the codecs that the store already has.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from replaytool.arguments import Names, as_names
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import is_under, select_fields
from replaytool.images import picture_shape
from replaytool.layout.codecs import LOSSY, Codec, Jpeg, LossyCodec, Raw, Zstd
from replaytool.layout.manifest import Manifest
from replaytool.schema import TEXT, Kind, Schema
from replaytool.wording import short_repr

Compress: TypeAlias = bool | Names | None
CodecArgument: TypeAlias = str | Mapping[str, str] | Iterable[str] | None

LARGE_STEP_BYTES = 1024  # Zstd compresses a smaller field only if the user names it
_MIN_PHOTO_SIDE = 8  # smaller frames are grids of symbols, and a codec would only enlarge them
_NOT_A_PHOTO = re.compile(r"depth|mask|(?<![a-z])seg|seg(?![a-z])|segment", re.IGNORECASE)
_CODEC_PATTERN = re.compile(rf"(raw|zstd)|({'|'.join(LOSSY)})(?::0*([1-9][0-9]?|100))?")


class CodecRule(NamedTuple):
    """One request from the user, such as "jpeg:80" or "observation/depth=zstd".

    `field` names a field or a group of fields. If it is None, the rule is for every suitable field.
    """

    field: str | None
    codec: str
    quality: int | None = None

    def __str__(self) -> str:
        return f"{self.codec}:{self.quality}" if self.quality else self.codec

    def applies_to(self, name: str, kind: Kind) -> bool:
        """Return whether this rule selects a field that has this name, dtype and shape.

        Zstd skips small fields unless they are named. A lossy codec accepts any uint8 image that is
        named exactly. Otherwise it skips tiny images, and those whose names suggest depth or a
        mask, and a rule with no name skips grey images too.
        """
        if self.field is not None and not is_under(name, self.field):
            return False
        if self.codec not in LOSSY:
            is_small = self.field is None and kind.nbytes < LARGE_STEP_BYTES
            return self.codec == Raw.name or not is_small
        picture = picture_shape(kind.shape) if LOSSY[self.codec].holds(*kind) else None
        if picture is None or name == self.field:
            return picture is not None
        is_photo = min(picture[:2]) >= _MIN_PHOTO_SIDE and not _NOT_A_PHOTO.search(name)
        return is_photo and (picture[2] == 3 or self.field is not None)


class Encoding(NamedTuple):
    """How one field is written.

    Attributes:
        codec: The field's codec.
        by_frame: Whether each row is its own chunk, so that it is encoded as soon as it arrives.
        keeps: Which of a source's frames are copied, if they are already in the codec: "any", only
            those from a store ("stored"), or only those from a store that have the codec's quality
            ("equal").
    """

    codec: Codec
    by_frame: bool = False
    keeps: Literal["any", "stored", "equal"] = "any"


@dataclass(frozen=True)
class Codecs:
    """The rules that decide the codec of every field.

    `choices` are the rules, in order of precedence. For an append, `fixed` has the name, kind and
    encoding of each field that the store already has, and overrides the rules.
    """

    choices: tuple[CodecRule, ...] = ()
    fixed: tuple[tuple[str, Kind, Encoding], ...] = ()

    @classmethod
    def parse(cls, codec: CodecArgument = None, compress: Compress = False) -> "Codecs":
        """Return the rules for the user's arguments, or raise `ArgumentError` if they conflict."""
        compressed = [None] if compress is True else as_names("compress", compress or ())
        rules = {*_parse_rules(codec), *(CodecRule(name, Zstd.name) for name in compressed)}
        # The most specific name comes first. Among rules with no name, a lossy one sorts first.
        ranked = sorted(
            rules,
            key=lambda rule: (
                -len(rule.field or ""),
                rule.field or "",
                rule.codec not in LOSSY,
                str(rule),
            ),
        )
        for first, second in itertools.pairwise(ranked):
            # A lossy codec for the cameras can be combined with an exact one for the other fields.
            are_compatible = (
                first.field is None and first.codec in LOSSY and second.codec not in LOSSY
            )
            if first.field == second.field and not are_compatible:
                target = "all fields" if first.field is None else short_repr(first.field)
                advice = "Choose one of them."
                if compress and Zstd.name in (first.codec, second.codec):
                    advice += " The compress option counts as a request for zstd."
                raise ArgumentError(
                    f"The codecs {first} and {second} were both requested for {target}. {advice}"
                )
        return cls(tuple(ranked))

    @property
    def keeps_jpeg(self) -> bool:
        """Whether JPEG was requested with no quality, so a source's own files can be copied."""
        return any(rule.codec == Jpeg.name and not rule.quality for rule in self.choices)

    def inheriting(self, lossy: Mapping[str, str]) -> "Codecs":
        """Return rules that keep these fields' lossy codecs, unless the user chose otherwise."""
        if any(rule.field is None and rule.codec not in LOSSY for rule in self.choices):
            return self
        inherited = (CodecRule(name, lossy[name]) for name in sorted(lossy))
        return replace(self, choices=(*self.choices, *inherited))

    def following(self, manifest: Manifest) -> "Codecs":
        """Return the rules for an append, or raise an error if they would change a codec."""
        schema = manifest.schema
        self.check(schema)
        fixed = []
        for name, kind in schema.items():
            array = manifest.arrays[manifest.fields[name].steps]
            rule = self._rule_for(name, kind)
            codec = array.codec
            if rule is not None and not _matches(rule, codec):
                raise _cannot_change_codec(name, codec, rule)
            encoding = Encoding(codec, _is_encoded_by_frame(codec, kind, array.chunk_rows))
            if isinstance(codec, LossyCodec):
                encoding = _encoding(CodecRule(name, codec.name, codec.asked), kind)
                if codec.asked and not (rule and rule.quality):
                    encoding = encoding._replace(keeps="stored")
            fixed.append((name, kind, encoding))
        return replace(self, fixed=tuple(fixed))

    def encodings(self, schema: Schema) -> dict[str, Encoding]:
        """Return the encoding of each field in `schema`."""
        fixed = {(name, kind): encoding for name, kind, encoding in self.fixed}
        return {
            name: fixed.get((name, kind)) or _encoding(self._rule_for(name, kind), kind)
            for name, kind in schema.items()
        }

    def check(self, schema: Schema) -> None:
        """Raise an error if a rule names an unknown field, or one that its codec cannot store."""
        for rule in self.choices:
            if rule.field is None:
                continue
            names = select_fields([rule.field], schema)
            if not any(rule.applies_to(name, schema[name]) for name in names):
                if rule.field in schema:
                    problem = f"is {schema[rule.field]}"
                else:
                    problem = "contains no field that looks like a camera image"
                raise ArgumentError(
                    f"{short_repr(rule.field)} {problem}, so it cannot be stored as "
                    f"{LOSSY[rule.codec].label}, which needs uint8 images with 1 or 3 channels",
                    remedy="Give the full name of a field that has such images, or use zstd",
                )

    def idle(self, schema: Schema) -> dict[str, str]:
        """Return a warning for each codec that was requested for all fields, but applies to none.

        The keys are codec names. The texts have no final full stop.
        """
        reasons = {
            Zstd.name: (
                "No field has at least 1 KiB per step, so zstd was not applied to any. To compress "
                "a smaller field, name it in the codec option, as FIELD=zstd"
            ),
            **{
                name: f"No field looks like a colour camera image, so {name} was not applied to "
                "any. To use it for another image, such as a grey one, name that field in the "
                f"codec option, as FIELD={name}"
                for name in LOSSY
            },
        }
        return {
            rule.codec: reasons[rule.codec]
            for rule in self.choices
            if rule.field is None
            and not any(rule.applies_to(name, kind) for name, kind in schema.items())
        }

    def images_left_exact(self, schema: Schema) -> dict[str, str]:
        """Return the lossy codec of each colour image that it skips only because of its name."""
        return {
            name: rule.codec
            for name, kind in schema.items()
            for rule in self.choices
            if rule.codec in LOSSY
            and self._rule_for(name, kind) is None
            and rule.applies_to(_NOT_A_PHOTO.sub("", name), kind)
        }

    def _rule_for(self, name: str, kind: Kind) -> CodecRule | None:
        """Return the first rule that applies to a field, if any does."""
        return next((rule for rule in self.choices if rule.applies_to(name, kind)), None)


def _parse_rules(codec: CodecArgument) -> Iterator[CodecRule]:
    """Yield a rule for each item of the `codec` argument: a string, strings, or a dict."""
    pairs: list[tuple[str | None, str]] = []
    if isinstance(codec, Mapping):
        pairs.extend(codec.items())
    elif codec is not None:
        for item in as_names("codec", codec):
            field, equals, text = item.rpartition("=")
            pairs.append((field if equals else None, text))
    for name, text in pairs:
        if not isinstance(name, str | None) or not isinstance(text, str):
            raise ArgumentTypeError(
                'codec must map field names to codec names, such as {"image": "jpeg:90"}, but it '
                f"maps {short_repr(name)} to {short_repr(text)}."
            )
        match = _CODEC_PATTERN.fullmatch(text.strip().lower().replace("jpg", "jpeg"))
        if not match:
            raise ArgumentError(
                f"There is no codec {short_repr(text)}",
                remedy=f"Choose one of: raw, zstd, {', '.join(LOSSY)}. A lossy codec can have a "
                "quality from 1 to 100, as in jpeg:85",
            )
        quality = int(match[3]) if match[3] else None
        yield CodecRule(name, match[1] or match[2], quality)


def _encoding(rule: CodecRule | None, kind: Kind) -> Encoding:
    """Return the encoding that a rule gives a field. With no rule, the field is stored raw."""
    if rule is None or rule.codec == Raw.name:
        return Encoding(Raw())
    if rule.codec == Zstd.name:
        return Encoding(
            Zstd(), _is_encoded_by_frame(Zstd(), kind, Zstd().chunk_rows(kind.nbytes, 1))
        )
    lossy = LOSSY[rule.codec]
    codec = lossy(kind.shape, rule.quality or lossy.default_quality, rule.quality)
    return Encoding(codec, True, "equal" if rule.quality else "any")


def _is_encoded_by_frame(codec: Codec, kind: Kind, chunk_rows: int) -> bool:
    """Return whether a field's rows can be compressed one by one, as soon as they arrive.

    Text cannot be, because its integer codes change between the spool and the store.
    """
    return not codec.is_plain and chunk_rows == 1 and kind.dtype != TEXT


def _matches(rule: CodecRule, codec: Codec) -> bool:
    """Return whether a rule asks for the codec that a store already uses."""
    if isinstance(codec, LossyCodec) and rule.codec == codec.name:
        return rule.quality in (None, codec.asked or codec.quality)
    return rule.codec == codec.name


def _cannot_change_codec(name: str, codec: Codec, rule: CodecRule) -> ArgumentError:
    """Return the error for an append that asks for a different codec than the store has."""
    if isinstance(codec, LossyCodec):
        codec = replace(codec, quality=codec.asked or codec.quality)
    stored_as = "uncompressed" if codec.is_plain else f"as {codec}"
    return ArgumentError(
        f"The store holds {short_repr(name)} {stored_as}, and an append cannot change that to "
        f"{rule}. Append without the codec and compress options, or convert the store into a new "
        "one with the codec that you want."
    )

"""Giving meanings to the arrays of every part of a file, which is the first step of `Inference`."""

from collections.abc import Collection, Mapping
from typing import Any

from replaytool.fields import is_under
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer import labels
from replaytool.sources.infer.hypothesis import Basis, Hypothesis, contradiction
from replaytool.sources.infer.resolve import Findings, Slot
from replaytool.sources.infer.tuples import is_position
from replaytool.sources.recipe import fields
from replaytool.sources.recipe.choices import Labelled, Part
from replaytool.sources.recipe.roles import (
    FLAGS,
    STEP_ROLES,
    Meaning,
    Role,
    keys_with_role,
)


class Labeller:
    """Labels a file's parts, and remembers its guesses so that all parts are read in the same way.

    `--map` comes first, then the source's recipe, and then the guesses of `labels`.

    Args:
        pairs: The pairs of `--map`.
        is_lenient: As for `Inference`.
        shared: The fields of the recipe that was inferred for files with these arrays, if any.
        settled: The other slots that this recipe settles.
        notes: The list to which warnings are added.
    """

    def __init__(
        self,
        pairs: fields.Pairs,
        is_lenient: bool,
        shared: Mapping[str, str | None],
        settled: Mapping[Slot, Any],
        notes: list[Note],
    ) -> None:
        self._pairs = pairs
        self._mapped = fields.mapped_names(pairs)
        self._is_lenient = is_lenient
        self._shared = shared
        self._settled = settled
        self._notes = notes
        self._guesses_by_keys: dict[tuple[str, ...], dict[str, Meaning]] = {}
        self._tuple_meanings: dict[str, Meaning] | None = None
        self._is_tuple_proven = False
        self._joined: set[str] = set()
        self._meanings: Mapping[str, Meaning] = {}  # those of the sample, which is labelled first

    def label(self, part: Part) -> Labelled:
        arrays = labels.join_numbered_columns(part.arrays, self._mapped)
        resolved = fields.resolve_pairs(arrays, self._pairs)
        keys = tuple(arrays)
        if keys not in self._guesses_by_keys:
            guessed = self._guess_meanings(arrays, resolved)
            for target, source in resolved.missing:
                self._notes.append(_missing_source_note(target, source, arrays, guessed))
            self._guesses_by_keys[keys] = guessed
        meanings = self._guesses_by_keys[keys] | resolved.meanings
        labelled = Labelled(
            fields.without_batch_axes(resolved.others | resolved.mapped, meanings), meanings
        )
        if not self._meanings:
            self._meanings = labels.without_mismatched_next(*labelled)
            self._joined = resolved.others.keys() - part.arrays.keys()
        return labelled

    def _guess_meanings(
        self, arrays: Mapping[str, Rows], resolved: fields.Resolved
    ) -> dict[str, Meaning]:
        """Return the meanings of the arrays that `--map` left."""
        found, notes, _ = labels.by_name(resolved, self._is_lenient)
        self._notes += notes
        if keys_with_role(found, *STEP_ROLES) or not any(map(is_position, arrays)):
            shared = self._shared_meanings(resolved)
            if shared is None:
                return found
            # Flags whose names are only hints stay so, because the data may yet contradict them.
            others = {key: each for key, each in found.items() if each.role not in STEP_ROLES}
            shared_fields = {key: each for key, each in shared.items() if each.field}
            shared_flags = {key: each for key, each in shared.items() if key not in others}
            return others | shared_fields | shared_flags
        if self._tuple_meanings is None:
            self._tuple_meanings = self._guess_tuple(arrays, resolved)
        items = {key: each for key, each in self._tuple_meanings.items() if key in resolved.others}
        return found | items

    def _guess_tuple(
        self, arrays: Mapping[str, Rows], resolved: fields.Resolved
    ) -> dict[str, Meaning]:
        """Return the meanings of a tuple's items."""
        shared = self._shared_meanings(resolved)
        try:
            own = labels.by_position(arrays, resolved)
        except MalformedError:
            if shared is None:
                raise
            return shared
        self._is_tuple_proven = own.is_proven
        differing = [
            key
            for key, meaning in own.meanings.items()
            if shared is not None and _kind_of_item(meaning) != _kind_of_item(shared.get(key))
        ]
        if shared is None or not differing:
            self._notes += own.notes
            return own.meanings | (shared or {})
        if own.is_proven:
            key = differing[0]
            evidence = f"it is {quoted(own.meanings[key].role.value)}"
            stated = shared[key].role if key in shared else Role.INFO
            raise contradiction(Hypothesis("fields", None, evidence=evidence, key=key), stated)
        return shared

    def _shared_meanings(self, resolved: fields.Resolved) -> dict[str, Meaning] | None:
        """Return the shared recipe's fields and flags, or None unless these arrays have them."""
        sources = {source: target for target, source in self._shared.items() if source}
        if not sources or not sources.keys() <= resolved.others.keys() | resolved.mapped.keys():
            return None
        meanings = {key: fields.meaning_of_target(target) for key, target in sources.items()}
        for (_, key), role in self._settled.items():
            if isinstance(role, Role) and role in FLAGS:
                meanings[key] = Meaning(role)
        return {key: meaning for key, meaning in meanings.items() if key in resolved.others}

    def record_offsets(self, keys: Collection[str]) -> None:
        """Record that these arrays hold the numbers of first rows, although named like flags."""
        self._meanings = {
            key: meaning._replace(role=Role.STARTS) if key in keys else meaning
            for key, meaning in self._meanings.items()
        }

    def findings(self) -> Findings:
        """Return the fields and the certain flags of the part that was labelled first."""
        meanings = self._meanings
        sources = _field_sources(meanings, self._pairs, self._joined)
        basis = Basis.DATA if self._is_tuple_proven else Basis.NAME
        if set(sources.values()) <= {source for _, source in self._pairs}:
            reason = "they were given with --map"
        elif self._tuple_meanings:
            reason = "the arrays have no names, and match a usual order of tuples"
        else:
            reason = "they were recognised by their names"
        hypotheses = [Hypothesis("fields", None, basis, reason if sources else "")]
        for key in keys_with_role(meanings, *FLAGS):
            if meanings[key].is_sure:
                role = meanings[key].role
                hypotheses.append(Hypothesis("boundaries", role, basis, key=key.rstrip(" ")))
        return Findings(sources, basis, hypotheses)


def _kind_of_item(meaning: Meaning | None) -> Role:
    """Return the role of a tuple's item, ignoring differences that a short file may not show."""
    if meaning is None or meaning.role is Role.TRUNCATED:
        return Role.INFO
    return Role.DONE if meaning.role is Role.TERMINATED else meaning.role


def _field_sources(
    meanings: Mapping[str, Meaning], pairs: fields.Pairs, joined: set[str]
) -> dict[str, str | None]:
    """Return a recipe's fields. `joined` are the arrays that were made from numbered columns."""
    # `--map info/x=x` changes no name, but it keeps a column of image paths as text.
    sources: dict[str, str | None] = {
        target: source for target, source in pairs if target == f"info/{source}"
    }
    for key, (role, field, _) in meanings.items():
        if field and field != fields.default_field(key):
            # A source with several targets has spaces added to its key.
            is_mapped = any(is_under(key.rstrip(" "), source) for _, source in pairs)
            target = f"next_{field}" if role is Role.NEXT else field
            sources[target] = key.rstrip(" ") if is_mapped else key
    return sources | {f"info/{key}": key for key in sorted(joined - meanings.keys())}


def _missing_source_note(
    target: str, source: str, arrays: Mapping[str, Rows], guessed: Mapping[str, Meaning]
) -> Note:
    """Return a warning for an absent `--map` source whose target was guessed, or raise an error."""
    wanted = fields.meaning_of_target(target)
    was_guessed = any(each[:2] == wanted[:2] for each in guessed.values())
    option = map_option(target, source)
    if not was_guessed or "[" in source or "," in source:
        raise fields.missing_source_error(source, option, arrays)
    rest = (
        f"no {quoted(source)} for {option}, so {quoted(target)} was found by its usual name. "
        "If you did not expect that, check the spelling"
    )
    return Note.file_has(rest, code="map-source-missing")

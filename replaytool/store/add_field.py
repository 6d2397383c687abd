"""`add_field`: a field that is computed from a store's own episodes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from replaytool.arguments import as_path
from replaytool.errors import ArgumentError, ArgumentTypeError, reporting_path_errors
from replaytool.fields import Array, Sample, in_order, is_observation, is_under
from replaytool.layout import manifest as layout
from replaytool.layout.descriptions import Description
from replaytool.layout.tables import checked_tables
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store, open_store
from replaytool.schema import MAX_FIELDS, schema_of
from replaytool.store import disk
from replaytool.store.codec_selection import Codecs
from replaytool.store.new_manifest import checksums_array, empty_store
from replaytool.store.spool import Spool
from replaytool.store.spooled import Admitted
from replaytool.store.staging import Staging
from replaytool.store.transaction import Transaction
from replaytool.store.user_metadata import check_names, checked_description

Derivation: TypeAlias = Callable[[Episode], npt.ArrayLike]
_ONE_MORE = "For an episode with a final observation, return a last row for that too"


@reporting_path_errors()
def add_field(
    path: str | os.PathLike[str],
    name: str,
    function: Derivation,
    *,
    codec: str | None = None,
    names: Iterable[str] | None = None,
) -> None:
    """Store `function(episode)`, which has a row for each step, without rewriting another field.

    A field under `observation` needs a row for the final observation too. If `function` gives
    none, it is called again with that observation as one more step. The store changes in one step,
    and readers that have it open keep their view.
    """
    if not isinstance(name, str) or not callable(function):
        raise ArgumentTypeError("add_field takes a path, a name, and a function of an episode.")
    codecs = Codecs.parse({name: codec} if isinstance(codec, str) else codec)
    labels = checked_description(None, None if names is None else {name: names})
    _check_name(name, open_store(path))  # before any unfinished work is dropped
    transaction = Transaction(as_path(path).resolve(), overwrite=True, append=False)
    try:
        transaction.begin()
        disk.check_free(transaction.path)
        transaction.forget(spools_too=True)
        _derive(name, function, codecs, labels, transaction)
        transaction.commit()
    finally:
        transaction.close(keep_work=False)


def _derive(
    name: str, function: Derivation, codecs: Codecs, labels: Description, transaction: Transaction
) -> None:
    """The store is open only in here, since on Windows it could not be swapped while it is."""
    store = open_store(transaction.path)  # as it is now that no other writer can change it
    _check_name(name, store)
    with closing(Spool(transaction.scratch, codecs)) as spool:
        for number, (steps, final) in enumerate(_rows(store, name, function)):
            if not number:
                codecs.check(schema := schema_of(steps))
                check_names(labels, schema)
            spool.finish(spool.finalize(spool.add(None, steps), final), "", 0, "{}")
        sealed = spool.seal()
    [table] = sealed.tables
    admitted = Admitted(sealed, table, list(range(len(table.ids))), table.ids)
    _stage(admitted, store, codecs, labels, transaction)


def _check_name(name: str, store: Store) -> None:
    schema_of({name: np.zeros(1)})
    if not all(name.split("/")) or len(store.fields) >= MAX_FIELDS:
        raise ArgumentError(f"{store.path}: cannot take a field {name!r}. Choose another name.")
    for other in store.fields:
        if is_under(name, other) or is_under(other, name):
            raise ArgumentError(
                f"{store.path}: already has {other!r}, which leaves no room for {name!r}",
                remedy="Choose another name, or rename the old one with `convert --map`",
            )


def _rows(store: Store, name: str, function: Derivation) -> Iterator[tuple[Sample, Sample | None]]:
    """Each episode's steps, and its final observation."""
    usual = None
    for episode in store.episodes:
        where, length = f"For episode {episode.id!r}, the function", len(episode)
        rows = _array(function(episode), where)
        has_final = is_observation(name) and index_of(store).has_final[episode.index]
        if rows.shape[:1] not in ((length,), (length + has_final,)):
            cause = f"{where} gave the shape {rows.shape} for {length} steps"
            raise ArgumentError(cause, remedy="Return a row for each step")
        final = rows[length:]
        if has_final and not len(final):
            final = _array(function(_WithFinal(store, episode.index)), where)
            if final.shape[:1] != (length + 1,):
                raise ArgumentError(
                    f"{where} has no row for the final observation", remedy=_ONE_MORE
                )
        kind = schema_of(steps := {name: rows[:length]})[name]
        if kind != (usual := usual or kind):
            cause = f"{where} gave rows of {kind}, and for the first {usual}"
            raise ArgumentError(cause, remedy="Return one dtype and shape")
        yield steps, {name: final[-1:]} if has_final else None


def _array(values: npt.ArrayLike, where: str) -> Array:
    """A copy, since the function may use its memory again."""
    try:
        return np.asarray(values).copy()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{where} gave what cannot be made into an array: {error}") from error


class _WithFinal(Episode):
    """An episode's observations, with the final one as a step of its own."""

    def __init__(self, store: Store, index: int) -> None:
        super().__init__(store, index)
        self._episode = Episode(store, index)

    @property
    def final_observation(self) -> None:
        return None

    def __len__(self) -> int:
        return super().__len__() + 1

    def __getitem__(self, name: str) -> Array:
        episode = self._episode
        if name == "step_index":
            return np.arange(len(self), dtype=np.int64)
        if name not in (final := episode.final_observation or {}):
            cause = f"An observation is made from {name!r}, which a final observation lacks"
            raise ArgumentError(cause, remedy=f"{_ONE_MORE}, or name the field 'info/...'")
        return np.concatenate([episode[name], final[name][None]])


def _stage(
    admitted: Admitted, store: Store, codecs: Codecs, labels: Description, transaction: Transaction
) -> None:
    """As a store of its own at first, which then takes over the other fields' files."""
    old = index_of(store).snapshot.manifest
    tables, [name] = checked_tables(store.path, old), admitted.table.schema
    made = [*(each for each in old.fields if each not in tables.added_fields), *tables.added_fields]
    alone = empty_store(admitted.table.schema, codecs, None, beside=made)
    transaction.manifest = replace(alone, store_id=old.store_id)
    Staging(transaction).add([admitted], {})
    new, field = transaction.manifest, transaction.manifest.fields[name]
    own = [field.steps, field.final, field.categories, layout.RETURNS * (name == "reward")]
    arrays = {path: new.arrays[path] for path in own if path}
    transaction.take_over(arrays, dropped=[layout.CHECKSUMS])
    fields = {each: old.fields.get(each, field) for each in in_order([*old.fields, name])}
    arrays[layout.CHECKSUMS] = checksums_array(len(fields))
    transaction.manifest = replace(old, fields=fields, arrays=old.arrays | arrays)
    sums = np.insert(tables.checksums, [*fields].index(name), admitted.table.checksums[:, 0], 1)
    description = replace(tables.description, names={**tables.description.names, **labels.names})
    lines: dict[str, list[Any]] = {
        layout.ADDED_FIELDS: [name],
        layout.DESCRIPTIONS: [description.to_json()] * bool(labels),
    }
    Staging(transaction).add([], lines, {layout.CHECKSUMS: sums.tobytes()})

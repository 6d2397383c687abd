"""`add_field`, which computes a new field from a store's episodes and adds it to the store.

The new field is written to a work folder, the store's existing files are hard-linked beside it, and
that folder then replaces the store. No existing field is rewritten.
"""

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
from replaytool.wording import counted, short_repr

FieldFunction: TypeAlias = Callable[[Episode], npt.ArrayLike]
_RETURN_FINAL_ROW = "If an episode has a final observation, return one extra row for it"


@reporting_path_errors()
def add_field(
    path: str | os.PathLike[str],
    name: str,
    function: FieldFunction,
    *,
    codec: str | None = None,
    names: Iterable[str] | None = None,
) -> None:
    """Compute a new field from each episode of a store, and add it to the store.

    No other field is rewritten. The store changes in one step, and readers that already have it
    open do not see the change. On Windows, no reader may have it open.

    A field under "observation" also needs a value for the final observation, which is the one after
    an episode's last action. `function` can return an extra row for it. Otherwise it is called
    again, with an episode that has the final observation as one more step.

    Args:
        path: The store's folder.
        name: The new field's name, such as "reward" or "info/score".
        function: Takes an `Episode`, and returns an array with one row for each step. The dtype and
            the shape of a row must be the same for every episode.
        codec: "raw" (the default), "zstd", "jpeg" or "video". The last two take a quality from 1
            to 100, as in "jpeg:85".
        names: A label for each element of a row.

    Raises:
        FileNotFoundError: There is no store at `path`.
        ValueError: `name` is taken or invalid, `function` returns unsuitable rows, or `codec` or
            `names` does not match them. The store is unchanged.
        TypeError: An argument has the wrong type.
        ReplayError: Another writer has the store open, or it is damaged or cannot be written. The
            errors above are also instances of this class.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f"name must be a string, not {type(name).__name__}. "
            "Call add_field(path, name, function)."
        )
    if not callable(function):
        raise ArgumentTypeError(
            f"function must be callable, not {type(function).__name__}. Give a function that "
            "takes an episode and returns one row for each of its steps."
        )
    codecs = Codecs.parse({name: codec} if isinstance(codec, str) else codec)
    labels = checked_description(None, None if names is None else {name: names})
    path = as_path(path).resolve()
    _check_name(name, open_store(path))  # fail before an unfinished conversion's work is deleted
    transaction = Transaction(path, overwrite=True, append=False)
    try:
        transaction.begin()
        disk.check_replaceable(transaction.path)
        transaction.forget(spools_too=True)
        _compute_and_stage(name, function, codecs, labels, transaction)
        transaction.commit()
    finally:
        transaction.close(keep_work=False)


def _compute_and_stage(
    name: str,
    function: FieldFunction,
    codecs: Codecs,
    labels: Description,
    transaction: Transaction,
) -> None:
    """Compute the field for every episode, and stage a store that includes it.

    The store is open only during this call, because Windows cannot replace it while it is open.
    """
    store = open_store(transaction.path)  # opened again, now that no other writer can change it
    _check_name(name, store)
    with closing(Spool(transaction.scratch, codecs)) as spool:
        for number, (steps, final) in enumerate(_computed_rows(store, name, function)):
            if number == 0:
                schema = schema_of(steps)
                codecs.check(schema)
                check_names(labels, schema)
            episode = spool.finalize(spool.add(None, steps), final)
            # The store already has each episode's id, ending and metadata.
            spool.finish(episode, episode_id="", ending=layout.UNFINISHED, metadata="{}")
        sealed = spool.seal()
    [table] = sealed.tables
    admitted = Admitted(sealed, table, list(range(len(table.ids))), table.ids)
    _stage(admitted, store, codecs, labels, transaction)


def _check_name(name: str, store: Store) -> None:
    """Raise `ArgumentError` unless the store can have a new field with this name."""
    schema_of({name: np.zeros(1)})  # rejects the names of fields that the reader computes
    if not all(name.split("/")):
        raise ArgumentError(
            f"{store.path}: the field name {short_repr(name)} is empty or has an empty part",
            remedy="Choose a name such as 'info/score', with text on both sides of each slash",
        )
    if len(store.fields) >= MAX_FIELDS:
        raise ArgumentError(
            f"{store.path}: the store already has {MAX_FIELDS:,} fields, which is the maximum",
            remedy="Copy only some fields to a new store with `replaytool convert --fields`",
        )
    for other in store.fields:
        if is_under(name, other) or is_under(other, name):
            cause = f"{store.path}: the store already has the field {short_repr(other)}"
            if name != other:
                cause += f", which conflicts with {short_repr(name)} because fields cannot nest"
            raise ArgumentError(
                cause,
                remedy="Choose another name, or rename the existing field in a copy of the store "
                "with `replaytool convert --map`",
            )


def _computed_rows(
    store: Store, name: str, function: FieldFunction
) -> Iterator[tuple[Sample, Sample | None]]:
    """Yield the new field's rows for each episode, with its final-observation row or None."""
    first_kind = None
    for episode in store.episodes:
        where = f"For episode {short_repr(episode.id)}, the function"
        length = len(episode)
        rows = _copied_array(function(episode), where)
        has_final = is_observation(name) and index_of(store).has_final[episode.index]
        max_rows = length + 1 if has_final else length
        if rows.shape[:1] not in ((length,), (max_rows,)):
            cause = f"{where} returned the shape {rows.shape} for {counted(length, 'step')}"
            raise ArgumentError(cause, remedy="Return an array with one row for each step")
        final = rows[length:]
        if has_final and not len(final):
            final = _copied_array(function(_EpisodeWithFinalStep(store, episode.index)), where)
            if final.shape[:1] != (length + 1,):
                raise ArgumentError(
                    f"{where} returned no row for the final observation", remedy=_RETURN_FINAL_ROW
                )
        steps = {name: rows[:length]}
        kind = schema_of(steps)[name]
        if first_kind is None:
            first_kind = kind
        if kind != first_kind:
            raise ArgumentError(
                f"{where} returned rows of {kind}, but for the first episode it returned "
                f"rows of {first_kind}",
                remedy="Return the same dtype and row shape for every episode",
            )
        final_block = {name: final[-1:]} if has_final else None
        yield steps, final_block


def _copied_array(values: npt.ArrayLike, where: str) -> Array:
    """Return a copy of the function's result, because the function may reuse its memory."""
    try:
        return np.asarray(values).copy()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{where} returned a value that cannot be made into an array ({error!s:.300})",
            remedy="Return a NumPy array with one row for each step",
        ) from error


class _EpisodeWithFinalStep(Episode):
    """A view of an episode's observations in which the final observation is one more step."""

    def __init__(self, store: Store, index: int) -> None:
        super().__init__(store, index)
        self._episode = Episode(store, index)

    @property
    def final_observation(self) -> None:
        return None

    def __len__(self) -> int:
        return super().__len__() + 1

    def __getitem__(self, name: Any) -> Array:
        if isinstance(name, tuple):
            field, steps = name
            return np.asarray(self[field][steps])
        episode = self._episode
        if name == "step_index":
            return np.arange(len(self), dtype=np.int64)
        final = episode.final_observation or {}
        if name not in final:
            cause = (
                "The new field is an observation, so it needs a value after the last step, but "
                f"the function reads {short_repr(name)}, which has no value there"
            )
            raise ArgumentError(
                cause, remedy=f"{_RETURN_FINAL_ROW}, or put the new field under 'info/'"
            )
        return np.concatenate([episode[name], final[name][None]])


def _stage(
    admitted: Admitted, store: Store, codecs: Codecs, labels: Description, transaction: Transaction
) -> None:
    """Stage the new field as a store of its own, and then link the other fields' files into it."""
    old = index_of(store).snapshot.manifest
    tables = checked_tables(as_path(store.path), old)
    [name] = admitted.table.schema

    # Paths depend on the order in which fields were created, so list them in that order.
    original_fields = [other for other in old.fields if other not in tables.added_fields]
    existing_fields = [*original_fields, *tables.added_fields]
    single_field = empty_store(admitted.table.schema, codecs, None, beside=existing_fields)
    transaction.manifest = replace(single_field, store_id=old.store_id)
    Staging(transaction).add([admitted], {})

    staged = transaction.manifest
    field = staged.fields[name]
    new_paths = [field.steps, field.final, field.categories]
    if name == "reward":
        new_paths.append(layout.RETURNS)
    arrays = {path: staged.arrays[path] for path in new_paths if path}
    transaction.link_published_files(arrays, dropped=[layout.CHECKSUMS])

    # The table of checksums has a column for each field, so it is written again.
    fields = {other: old.fields.get(other, field) for other in in_order([*old.fields, name])}
    arrays[layout.CHECKSUMS] = checksums_array(len(fields))
    transaction.manifest = replace(old, fields=fields, arrays=old.arrays | arrays)
    column = list(fields).index(name)
    checksums = np.insert(tables.checksums, column, admitted.table.checksums[:, 0], axis=1)
    description = replace(tables.description, names={**tables.description.names, **labels.names})
    lines: dict[str, list[Any]] = {layout.ADDED_FIELDS: [name]}
    if labels:
        lines[layout.DESCRIPTIONS] = [description.to_json()]
    Staging(transaction).add([], lines, {layout.CHECKSUMS: checksums.tobytes()})

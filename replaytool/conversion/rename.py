"""Renaming fields for `--map`, and casting them for `--dtype`, while a task is read.

`--map` has two meanings. For files of plain arrays it says what each array is, and the format
applies it itself. For a library's format or a store it only renames fields, which is done here.
`--dtype` is applied here for every format, after the renaming. `transforms` calls `mapped`.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from replaytool.casts import cast_and_compare
from replaytool.errors import ArgumentError, did_you_mean
from replaytool.fields import Coded, is_observation, is_under
from replaytool.schema import Values
from replaytool.sources.base import End, Event, Note, Options, Steps, Task
from replaytool.wording import list_some, short_repr

# These --map targets say how to find episodes in plain arrays. They are not names of fields.
_ROLES = ("next_observation", "terminated", "truncated", "done", "episode", "is_first")


def renamed(name: str, pairs: Sequence[tuple[str, str]]) -> str:
    """Return a field's name after applying the (new, old) pairs of `--map`.

    An old name may be a group of fields. If several match, the longest wins.
    """
    matches = [(len(source), target) for target, source in pairs if is_under(name, source)]
    length, target = max(matches, default=(0, ""))
    return target + name[length:]


def mapped(stream: Iterator[Event], task: Task, options: Options) -> Iterator[Event]:
    """Yield a task's events with their fields renamed and cast, and notes that say so."""
    pairs = () if task.is_mapped else options.map
    where = task.files[0]
    if not pairs and not options.dtypes:
        yield from stream
        return
    checked: set[tuple[str, ...]] = set()
    # A field that becomes an observation has no final value, and a partial final observation
    # cannot be stored.
    has_new_observation = any(is_observation(new) and not is_observation(old) for new, old in pairs)
    for event in stream:
        if isinstance(event, Steps):
            if tuple(event.fields) not in checked:
                checked.add(tuple(event.fields))
                yield from _check_names(list(event.fields), pairs, options, where)
            event = Steps(event.episode, _rename_and_cast(event.fields, pairs, options, where))
        elif isinstance(event, End) and event.final:
            final = _rename_and_cast(event.final, pairs, options, where)
            final = {name: row for name, row in final.items() if is_observation(name)}
            event = event._replace(final=final if final and not has_new_observation else None)
        yield event


def _check_names(
    names: list[str], pairs: Sequence[tuple[str, str]], options: Options, where: object
) -> Iterator[Note]:
    """Raise if `--map` or `--dtype` does not suit these fields, and yield notes on what they do."""
    new_names = [renamed(name, pairs) for name in names]
    for target, source in pairs:
        if target.partition("/")[0] in _ROLES:
            raise ArgumentError(
                f"{where}: the file is in a known format, for which --map can only rename fields "
                f"and cannot set {short_repr(target)}",
                remedy="Remove that --map. Or, to read the file as plain arrays, pass --format "
                "with its file type, such as npz or hdf5",
            )
        if any(is_under(name, source) for name in names):
            text = f"{short_repr(source)} was renamed to {short_repr(target)}"
            yield Note(text, code="renamed-field", detail=True)
        elif any(is_under(name, target) for name in names):
            yield Note(
                f"Some replays have no {short_repr(source)} to rename, and already have "
                f"{short_repr(target)}, which was kept. Check that both names mean the same data",
                warning=True,
                code="already-renamed",
            )
        else:
            raise no_such_field(where, "--map", source, names)
    for old, new in zip(names, new_names, strict=True):
        if new_names.count(new) > 1:
            raise ArgumentError(
                f"{where}: --map gives two fields the name {short_repr(new)}",
                remedy="Choose another name, or rename the other field too",
            )
        if is_observation(new) and not is_observation(old):
            yield Note(
                f"Final observations were dropped, because --map made {short_repr(old)} an "
                "observation and it has no value after the last step. To keep them, remove that "
                "--map",
                warning=True,
                code="map-dropped-final-observations",
            )
    for name, dtype in options.dtypes:
        if not any(is_under(field, name) for field in new_names):
            raise no_such_field(where, "--dtype", name, new_names)
        text = f"{short_repr(name)} is stored as {dtype}, as --dtype asked"
        yield Note(text, code="cast-field", detail=True)


def no_such_field(where: object, flag: str, name: str, fields: list[str]) -> ArgumentError:
    """Return the error for an option that names a field which the replay does not have."""
    listed = list_some([short_repr(field) for field in fields], 20)
    remedy = f"{did_you_mean(name, fields)} The fields are: {listed}"
    return ArgumentError(
        f"{where}: there is no field {short_repr(name)} for {flag}", remedy=remedy.strip()
    )


def _rename_and_cast(
    block: Mapping[str, Values], pairs: Sequence[tuple[str, str]], options: Options, where: object
) -> dict[str, Values]:
    """Return a block under its new names and dtypes. The most specific `--dtype` wins."""
    result = {renamed(name, pairs): values for name, values in block.items()}
    for name, values in result.items():
        matches = [(len(group), dtype) for group, dtype in options.dtypes if is_under(name, group)]
        if matches:
            result[name] = _cast(values, np.dtype(max(matches)[1]), f"{where}: {short_repr(name)}")
    return result


def _cast(values: Values, dtype: np.dtype[np.generic], what: str) -> Values:
    """Return the values as `dtype`, or raise an error that starts with `what`.

    A cast to a float dtype may round values, but not overflow. Any other cast must be exact.
    """
    if isinstance(values, Coded) or values.dtype.kind not in "biuf":
        raise ArgumentError(
            f"{what} does not hold real numbers, so it cannot be cast to {dtype}",
            remedy="Leave this field out of --dtype",
        )
    if values.dtype == dtype:
        return values
    original = np.asarray(values)
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            cast = original.astype(dtype)
        changed = np.isinf(cast) & np.isfinite(original)
    else:
        cast, changed = cast_and_compare(original, dtype)
    if changed.any():
        cause = f"{what} holds {original[changed][0]}, which {dtype} cannot represent"
        raise ArgumentError(cause, remedy="Give --dtype FIELD=DTYPE a type that holds this value")
    return cast

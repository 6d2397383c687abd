"""`--map` as a renaming of fields, and `--dtype`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from replaytool.casts import cast_and_compare
from replaytool.errors import ArgumentError, did_you_mean
from replaytool.fields import Coded, is_observation, is_under
from replaytool.schema import Values
from replaytool.sources.base import End, Event, Note, Options, Steps, Task

_ROLES = ("next_observation", "terminated", "truncated", "done", "episode", "is_first")


def renamed(name: str, pairs: Sequence[tuple[str, str]]) -> str:
    """The longest source that fits counts."""
    fitting = [(len(source), target) for target, source in pairs if is_under(name, source)]
    length, target = max(fitting, default=(0, ""))
    return target + name[length:]


def mapped(stream: Iterator[Event], task: Task, options: Options) -> Iterator[Event]:
    pairs, where = () if task.is_mapped else options.map, task.files[0]
    if not pairs and not options.dtypes:
        yield from stream
        return
    checked: set[tuple[str, ...]] = set()
    has_new_observation = any(is_observation(new) > is_observation(old) for new, old in pairs)
    for event in stream:
        if isinstance(event, Steps):
            if tuple(event.fields) not in checked:
                checked.add(tuple(event.fields))
                yield from _checked(list(event.fields), pairs, options, where)
            event = Steps(event.episode, _changed(event.fields, pairs, options, where))
        elif isinstance(event, End) and event.final:
            final = _changed(event.final, pairs, options, where)
            final = {name: row for name, row in final.items() if is_observation(name)}
            event = event._replace(final=final if final and not has_new_observation else None)
        yield event


def _checked(
    names: list[str], pairs: Sequence[tuple[str, str]], options: Options, where: object
) -> Iterator[Note]:
    results = [renamed(name, pairs) for name in names]

    def lacking(option: str, name: str, known: list[str]) -> ArgumentError:
        remedy = f"{did_you_mean(name, known)} The fields are: {', '.join(known)}"
        return ArgumentError(f"{where}: has no field {name!r} for {option}", remedy=remedy.strip())

    for target, source in pairs:
        if target.partition("/")[0] in _ROLES:
            cause = f"{where}: is in a known format, where --map renames and cannot set {target}"
            raise ArgumentError(
                cause, remedy="Pass --format with its container, such as npz or hdf5"
            )
        if any(is_under(name, source) for name in names):
            yield Note(f"{source!r} was renamed to {target!r}")
        elif any(is_under(name, target) for name in names):
            yield Note(
                f"Some replays have no {source!r}, and have {target!r} already", warning=True
            )
        else:
            raise lacking("--map", source, names)
    for old, new in zip(names, results, strict=True):
        if results.count(new) > 1:
            raise ArgumentError(
                f"{where}: --map gives two fields the name {new!r}", remedy="Rename the other too"
            )
        if is_observation(new) and not is_observation(old):
            yield Note(f"Final observations were dropped, as {old!r} has none", warning=True)
    for name, dtype in options.dtypes:
        if not any(is_under(each, name) for each in results):
            raise lacking("--dtype", name, results)
        yield Note(f"{name!r} is stored as {dtype}, as asked")


def _changed(
    block: Mapping[str, Values], pairs: Sequence[tuple[str, str]], options: Options, where: object
) -> dict[str, Values]:
    result = {renamed(name, pairs): values for name, values in block.items()}
    for name, values in result.items():
        asked = [(len(group), dtype) for group, dtype in options.dtypes if is_under(name, group)]
        if asked:
            result[name] = _cast(values, np.dtype(max(asked)[1]), f"{where}: {name!r}")
    return result


def _cast(values: Values, dtype: np.dtype[np.generic], what: str) -> Values:
    """Floats may be rounded. No other value may change."""
    if isinstance(values, Coded) or values.dtype.kind not in "biuf":
        raise ArgumentError(f"{what} does not hold real numbers", remedy="Leave it out of --dtype")
    if values.dtype == dtype:
        return values
    given = np.asarray(values)
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        changed = np.isinf(cast) & np.isfinite(given)
    else:
        cast, changed = cast_and_compare(given, dtype)
    if changed.any():
        cause = f"{what} holds {given[changed][0]}, which {dtype} cannot"
        raise ArgumentError(cause, remedy="Choose another --dtype")
    return cast

"""Checking the arguments of `convert`, and holding them as a `Request`.

The functions here turn the flexible forms that users may pass, such as one name or a list of names,
into the fixed forms that the rest of a conversion uses. `inspect`, `verify`, `export` and the
command line share some of them.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from replaytool.arguments import Names, as_location, as_names, as_path, resolved
from replaytool.conversion.edits.arguments import with_recorded_edits
from replaytool.conversion.plan import INHERITED_OPTIONS, SourceInput, path_of
from replaytool.conversion.report import Estimate, Progress
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.layout.history import contributions
from replaytool.layout.manifest import read_manifest
from replaytool.layout.tables import Tables
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.schema import DTYPES
from replaytool.sources.base import SPLIT_RULES, Format, Note, Options
from replaytool.sources.infer.sampling import Recipes, recipes_from_json
from replaytool.sources.recipe.options import recipe_of
from replaytool.sources.recipe.schema import Recipe
from replaytool.store.codec_selection import Codecs
from replaytool.urls import Location, is_within
from replaytool.wording import short_repr

Sources: TypeAlias = str | os.PathLike[str] | Store | Iterable[str | os.PathLike[str] | Store]
RecipeArgument: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None

# NumPy 1 on Windows would give these 32 bits, and a store must not depend on the system.
_DEFAULT_INTEGERS = {int: "int64", "int": "int64", "int_": "int64", "uint": "uint64"}


@dataclass(frozen=True)
class Request:
    """The checked arguments of one call to `convert`.

    `given` holds the sources. `format` is set only if the user passed a `Format` object; a format's
    name is in `options`.
    """

    given: list[SourceInput]
    output: Path
    options: Options
    format: Format | None = None
    codecs: Codecs = field(default_factory=Codecs)
    skip_bad: bool = False
    overwrite: bool = False
    append: bool = False
    jobs: int = 1
    executor: Executor | None = None
    scheduler: str | None = None
    on_estimate: Callable[[Estimate], None] = lambda estimate: None
    on_progress: Callable[[Progress], None] = lambda progress: None
    on_advice: Callable[[str], None] = lambda warning: None

    @property
    def sources(self) -> list[Location]:
        """The path or URL of each source."""
        return list(map(path_of, self.given))

    def __post_init__(self) -> None:
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise ArgumentTypeError(
                f"executor must be a concurrent.futures.Executor, not {short_repr(self.executor)}. "
                "To set the number of workers, pass jobs instead."
            )
        if self.executor is not None and self.scheduler is not None:
            raise ArgumentError("executor and scheduler cannot be used together. Pass only one.")
        check_is_apart(self.sources, self.output)


def check_is_apart(sources: Iterable[Location], output: Location) -> None:
    """Raise an error if writing the output could destroy a source."""
    for path in sources:
        if is_within(resolved(path), output):
            raise ArgumentError(
                f"{output}: the output is the same as the source {path}, or contains it. "
                "Choose another output path."
            )


def source_location(source: str | os.PathLike[str]) -> Location:
    """Return a source's URL, or its absolute path. Links are kept, since ids come from names."""
    location = as_location(source)
    return Path(os.path.abspath(location)) if isinstance(location, Path) else location


def sources_of(sources: Sources) -> list[SourceInput]:
    """Return one source or several as a list of locations and open stores, without repeats."""
    if not isinstance(sources, str | os.PathLike | Store | Iterable):
        raise ArgumentTypeError(
            f"A source must be a path, a store or a list of them, not {short_repr(sources)}."
        )
    items = [sources] if isinstance(sources, str | os.PathLike | Store) else list(sources)
    if not items:
        raise ArgumentError(
            "The list of sources is empty. Give at least one folder, archive or file."
        )
    inputs = (
        index_of(item) if isinstance(item, Store) else source_location(item) for item in items
    )
    return list(dict.fromkeys(inputs))


def split_rule(rule: str) -> str:
    """Return the value of `split_on`, after checking it."""
    if rule not in SPLIT_RULES:
        raise ArgumentError(
            f"split_on cannot be {short_repr(rule)}. Choose one of: {', '.join(SPLIT_RULES)}."
        )
    return rule


def selection(argument: str, names: Names | None) -> tuple[str, ...]:
    """Return the names that an argument selects, or an empty tuple if it is None, which means all.

    An empty list is refused, because it would select nothing and yet be treated as all.
    """
    chosen = () if names is None else tuple(as_names(argument, names))
    if names is not None and not chosen:
        raise ArgumentError(f"{argument} is empty. Name at least one, or pass None for all.")
    return chosen


def pairs(argument: str, given: Mapping[str, object] | None) -> tuple[tuple[str, str], ...]:
    """Return a dict argument as sorted pairs of strings, which can be hashed and saved."""
    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(
            f'{argument} must be a dict such as {{"name": "value"}}, not {short_repr(given)}.'
        )
    return tuple(sorted((str(name), str(value)) for name, value in (given or {}).items()))


def map_pairs(given: Mapping[str, str | int | Sequence[str]] | None) -> tuple[tuple[str, str], ...]:
    """Return `map` as sorted (target, source) pairs. A list of sources is joined with commas."""
    if isinstance(given, Mapping):
        given = {
            target: ",".join(map(str, source)) if isinstance(source, list | tuple) else source
            for target, source in given.items()
        }
    result = pairs("map", given)
    for target, source in result:
        if not source or not all(target.split("/")):
            raise ArgumentError(
                f"--map {short_repr(f'{target}={source}')} has an empty name. "
                "Write it as TARGET=SOURCE, such as observation=obs."
            )
    return result


def recipe_text(given: RecipeArgument) -> str | None:
    """Return a recipe, which is a dict or the path of a JSON file, as `Options.recipe` holds it."""
    if given is None:
        return None
    where = "The recipe argument" if isinstance(given, Mapping) else as_path(given)
    try:
        saved = json.loads(where.read_bytes()) if isinstance(where, Path) else given
        return Recipe.from_json(saved).as_text()
    except ArgumentError as error:
        raise ArgumentError(f"{where}: {error.cause}", remedy=error.remedy) from None
    except (ValueError, RecursionError) as error:
        cause = f"{where}: the recipe is not valid JSON ({error})"
        raise ArgumentError(cause, remedy="Correct it, or save it again with inspect") from error


def dtype_pairs(given: Mapping[str, DTypeLike] | None) -> tuple[tuple[str, str], ...]:
    """Return `dtype` as sorted pairs of a field and NumPy's name for its dtype."""
    if isinstance(given, Mapping):
        given = {name: _dtype_name(name, dtype) for name, dtype in given.items()}
    return pairs("dtype", given)


def _dtype_name(field_name: str, dtype: Any) -> str:
    with suppress(TypeError, ValueError, SyntaxError):
        name = np.dtype(_DEFAULT_INTEGERS.get(dtype, dtype)).name
        if name in DTYPES and "complex" not in name:
            return str(name)
    raise ArgumentError(
        f"--dtype gives {short_repr(field_name)} the type {short_repr(dtype)}, which is not a "
        "dtype of real numbers. Give one such as float32, int16 or bool."
    )


def with_recorded_options(
    options: Options, edits: Mapping[str, Any], store: Path, sources: Sequence[Location]
) -> tuple[Options, list[Note]]:
    """Return an append's options, with the `INHERITED_OPTIONS` and edits filled in from the store.

    They come from the store's last conversion of any of these sources or, if there was none, from
    its last conversion. Values that the user gave take precedence, and `edits` has those of the
    edits. The notes say what was reused.
    """
    history = list(contributions(Tables(store, read_manifest(store))))
    if not history:
        return options, []
    same_sources = [entry for entry in history if entry.path in sources]
    earlier = Options.from_json((same_sources or history)[-1].options)
    options, notes = with_recorded_edits(options, edits, earlier, bool(same_sources), store)
    given = options
    if options.recipe:
        # A new recipe replaces all that was said before about how to read the arrays.
        earlier = Options(dtypes=earlier.dtypes)
    if same_sources:
        # The earlier pairs still apply to these sources, so new pairs are added to them.
        options = replace(
            options,
            map=_merged(earlier.map, options.map),
            dtypes=_merged(earlier.dtypes, options.dtypes),
        )
    unset = [key for key in INHERITED_OPTIONS if getattr(options, key) == getattr(Options, key)]
    options = replace(options, **{key: getattr(earlier, key) for key in unset})
    if options != given:
        text = "The recipe or reading options of an earlier conversion into this store were reused"
        notes.append(Note(text, code="reused-options"))
    return options, notes


def recorded_recipes(options: Options, store: Path) -> dict[Location, Recipes]:
    """Return the recipes that were inferred for each source of a store, under the same options.

    A source that an earlier release converted has none, so its files are still judged one by one.
    """
    wanted = _reading_options(options)
    return {
        entry.path: recipes_from_json(entry.recipes)
        for entry in contributions(Tables(store, read_manifest(store)))
        if _reading_options(Options.from_json(entry.options)) == wanted
    }


def _reading_options(options: Options) -> tuple[Any, ...]:
    return options.map, recipe_of(options)


def _merged(
    earlier: Iterable[tuple[str, str]], later: Iterable[tuple[str, str]]
) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((dict(earlier) | dict(later)).items()))

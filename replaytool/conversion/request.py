"""Everything that the user asked of a conversion, checked."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from replaytool.arguments import Names, as_names, as_path, integer
from replaytool.conversion.plan import RECALLED, SourceInput, path_of
from replaytool.conversion.report import Estimate, Progress
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.layout.history import contributions
from replaytool.layout.manifest import read_manifest
from replaytool.layout.tables import Tables
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.schema import DTYPES
from replaytool.sources.base import SPLIT_RULES, Format, Options
from replaytool.store.codec_selection import Codecs

Sources: TypeAlias = str | os.PathLike[str] | Store | Iterable[str | os.PathLike[str] | Store]

# NumPy 1 on Windows takes these for 32 bits.
_DEFAULT_INTEGERS = {int: "int64", "int": "int64", "int_": "int64", "uint": "uint64"}


@dataclass(frozen=True)
class Request:
    """`format` is the user's own, if one was given. `options` has its name."""

    given: list[SourceInput]
    output: Path
    options: Options
    format: Format | None
    codecs: Codecs
    skip_bad: bool
    overwrite: bool
    append: bool
    jobs: int
    executor: Executor | None
    scheduler: str | None
    on_estimate: Callable[[Estimate], None]
    on_progress: Callable[[Progress], None]
    on_advice: Callable[[str], None]

    @property
    def sources(self) -> list[Path]:
        return list(map(path_of, self.given))

    def __post_init__(self) -> None:
        if (rule := self.options.split_on) not in SPLIT_RULES:
            raise ArgumentError(f"split_on is {rule!r}. Choose one of: {', '.join(SPLIT_RULES)}.")
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise ArgumentTypeError(
                f"{self.executor!r} is not an executor. For a count, pass jobs."
            )
        if self.executor is not None and self.scheduler is not None:
            raise ArgumentError("An executor and a scheduler exclude each other. Pass one.")
        for path in self.sources:
            if path.resolve().is_relative_to(self.output):
                raise ArgumentError(
                    f"{self.output}: the output is, or holds, the input {path}. Choose another."
                )


def sources_of(sources: Sources) -> list[SourceInput]:
    if not isinstance(sources, str | os.PathLike | Store | Iterable):
        raise ArgumentTypeError(f"Expected a path, a store or a list of them, not {sources!r}.")
    several = [sources] if isinstance(sources, str | os.PathLike | Store) else list(sources)
    if not several:
        raise ArgumentError("There is no source. Give at least one folder, archive or file.")
    given = (
        index_of(each) if isinstance(each, Store) else Path(os.path.abspath(as_path(each)))
        for each in several
    )
    return list(dict.fromkeys(given))


def parse_size(size: Sequence[int] | str) -> tuple[int, int]:
    """A height and width, given as a pair or as "HxW"."""
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d+)\s*[xX]\s*(\d+)\s*", size)):
        size = int(match[1]), int(match[2])
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ArgumentError(f"{size!r} is not a size. Give the height and width, like 128x128.")
    return integer("height", size[0], 1, 16384), integer("width", size[1], 1, 16384)


def selection(argument: str, names: Names | None) -> tuple[str, ...]:
    """An empty list chooses nothing, so it must not pass for no choice at all."""
    chosen = () if names is None else tuple(as_names(argument, names))
    if names is not None and not chosen:
        raise ArgumentError(f"{argument} is empty. Name at least one, or pass None for all.")
    return chosen


def pairs(argument: str, given: Mapping[str, object] | None) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(f'{argument} takes a dict like {{"name": "value"}}, not {given!r}.')
    return tuple(sorted((str(name), str(value)) for name, value in (given or {}).items()))


def map_pairs(given: Mapping[str, str | int | Sequence[str]] | None) -> tuple[tuple[str, str], ...]:
    """Several sources may be a list, or be separated by commas."""
    if isinstance(given, Mapping):
        given = {
            k: ",".join(map(str, v)) if isinstance(v, list | tuple) else v for k, v in given.items()
        }
    for target, source in (found := pairs("map", given)):
        if not source or not all(target.split("/")):
            raise ArgumentError(f"--map {target}={source} lacks a name. Give TARGET=SOURCE.")
    return found


def dtype_pairs(given: Mapping[str, DTypeLike] | None) -> tuple[tuple[str, str], ...]:
    def name_of(dtype: Any) -> str:
        with suppress(TypeError, ValueError, SyntaxError):
            name = np.dtype(_DEFAULT_INTEGERS.get(dtype, dtype)).name
            if name in DTYPES and "complex" not in name:
                return str(name)
        raise ArgumentError(f"{dtype!r} is not a dtype of real numbers. Give one like float32.")

    is_dict = isinstance(given, Mapping)
    return pairs("dtype", {k: name_of(v) for k, v in given.items()} if is_dict and given else given)


def recalling(options: Options, store: Path, sources: Sequence[Path]) -> Options:
    """An append reads as the store's last conversion of these sources did, or else its last."""
    history = list(contributions(Tables(store, read_manifest(store))))
    if not history:
        return options
    own = [each for each in history if each.path in sources]
    earlier = Options.from_json((own or history)[-1].options)
    for key in ("map", "dtypes") if own else ():  # new pairs add to those of these very sources
        merged = dict(getattr(earlier, key)) | dict(getattr(options, key))
        options = replace(options, **{key: tuple(sorted(merged.items()))})  # type: ignore[arg-type]
    unset = [key for key in RECALLED if getattr(options, key) == getattr(Options, key)]
    return replace(options, **{key: getattr(earlier, key) for key in unset})

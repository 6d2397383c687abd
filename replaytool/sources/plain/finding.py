"""Telling replays from the weights, logs and settings that are saved in the same containers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import Event, Found, Note, Options, Task, or_broken
from replaytool.sources.containers import CSV, JSON, NPZ, pictures
from replaytool.sources.decoders.npy import npz_keys
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import is_numeric, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.plain import names
from replaytool.sources.plain.bundles import Bundle, Pictures
from replaytool.sources.plain.labels import mapped_names
from replaytool.sources.plain.names import Meaning
from replaytool.sources.plain.positions import is_position
from replaytool.sources.plain.reader import Reader, read_hints
from replaytool.wording import list_some

_OTHER = re.compile(
    r"policy|model|weights|actor|critic|net|params|config|cfg|settings|args|spec|stats|metrics|"
    r"progress|monitor|q?table|qvalues"
)
_STATISTIC = re.compile(r".*/(mean|std|var|min|max|low|high|shape|q\d\d)")


def read(bundle: Bundle, options: Options) -> Iterator[Event]:
    with bundle.open(options) as contents:
        yield from contents.notes
        yield from Reader(contents, options, bundle.container is NPZ).events(bundle.stem)


def holds_steps(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_told: bool) -> bool:
    found = {k: m.role for k, m in meanings.items() if arrays[k].shape and not _STATISTIC.match(k)}
    roles = set(found.values())
    if is_told:
        return not roles.isdisjoint(("observation", "action"))
    seen = [key for key, role in found.items() if role == "observation"]
    # Any table of numbers has a first and a second column.
    if "next" not in roles and all(is_position(key) and not arrays[key].shape[1:] for key in seen):
        return False
    if any(m.role == "reward" and not arrays[key].shape for key, m in meanings.items()):
        return all(length_of(arrays[key]) > 2 for key in seen) and bool(seen) and "action" in roles
    ends = not roles.isdisjoint(("next", *names.FLAGS))
    return bool(seen) and ("action" in roles or ("reward" in roles and ends))


def _is_replay(bundle: Bundle, options: Options) -> bool:
    with bundle.open(options, is_glance=True) as contents:
        try:
            arrays, meanings = Reader(contents, options).labelled()
        except MalformedError:
            return False
        is_told = bool(options.map)
        return holds_steps(arrays, meanings, is_told) and (
            is_told or not _is_other(bundle, arrays, meanings)
        )


def _is_other(bundle: Bundle, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> bool:
    """Weights, settings and logs may have arrays whose names or places are those of steps."""
    roles = {meaning.role for meaning in meanings.values()}
    if "next" in roles or not roles.isdisjoint(names.FLAGS):
        return False
    seen = [arrays[key] for key, meaning in meanings.items() if meaning.role == "observation"]
    ids = (arrays[key] for key, meaning in meanings.items() if meaning.role == "ids")
    counts = (whole(rows) for rows in ids if is_numeric(rows) and rows.shape == seen[0].shape[:1])
    has_a_row_an_episode = any(2 < len(each) == len(np.unique(each)) for each in counts)
    words = [word for word in names.words_of(bundle.stem.rpartition("/")[2]) if not word.isdigit()]
    return has_a_row_an_episode or any(map(_OTHER.fullmatch, words[-1:]))


def recognised(bundles: Iterable[Bundle], files: Sequence[File], options: Options) -> Found:
    """Once one file of a family is a replay, the rest are taken unread, so that none is lost."""
    images = Pictures(files)
    every = _with_series(list(bundles), images)
    families, failures = set(), dict[int, BadReplayError]()
    for number, bundle in enumerate(every):
        try:
            if bundle.family not in families and _is_replay(bundle, options):
                families.add(bundle.family)
        except BadReplayError as error:
            failures[number] = error
    if not families:
        return
    others = []
    for number, bundle in enumerate(every):
        is_text = bundle.container in (CSV, JSON)
        if bundle.family in families:
            yield from task(bundle, images, options)
        elif number in failures and is_text:
            yield Note(f"Passed over {failures[number].cause}", warning=True)
        elif number in failures:
            yield Task.broken(bundle.files, failures[number])
        elif is_text:
            others.append(bundle.file.name)
    if others:
        yield Note(f"Passed over, as they hold no steps: {list_some(others)}")


def taken(bundles: Iterable[Bundle], files: Sequence[File], options: Options) -> Found:
    """Files that are known to be replays."""
    images = Pictures(files)
    for bundle in _with_series(list(bundles), images):
        is_seen = bundle.container is NPZ and any(
            names.role_of(key) in ("observation", "view") for key in npz_keys(bundle.file)
        )
        if is_seen and bundle.series and not options.map:
            text = (
                f"Images beside npz files were left out. To add them, pass --map "
                f"observation/image={next(iter(bundle.series))}"
            )
            yield Note(text, warning=True)
            bundle = replace(bundle, series={})
        yield from task(bundle, images, options)


def _with_series(bundles: list[Bundle], images: Pictures) -> list[Bundle]:
    counts = Counter(bundle.file.folder for bundle in bundles)
    return [images.beside(bundle, counts[bundle.file.folder] == 1) for bundle in bundles]


def task(bundle: Bundle, images: Pictures, options: Options) -> Found:
    def found() -> Found:
        own = with_named_images(bundle, images, options)
        yield Task(bundle.file.name, own.files, partial(read, own, options), is_mapped=True)

    return or_broken(found(), bundle.files)


def with_named_images(bundle: Bundle, images: Pictures, options: Options) -> Bundle:
    if not images.files:
        return bundle
    is_needed, aside = read_hints(options).is_needed, mapped_names(options.map, ["info"])
    with bundle.open(options, is_glance=True) as contents:
        keys = [
            key for key, rows in contents.items() if key not in aside and pictures.holds_paths(rows)
        ]
    if not (keys := [key for key in keys if bundle.container is not NPZ or is_needed(key)]):
        return bundle
    with replace(bundle, series={}).open(options, follows_paths=False) as contents:
        folder = bundle.file.folder
        named = {k: pictures.named_files(k, contents[k], folder, images.known) for k in keys}
    return replace(bundle, named=named, series={})

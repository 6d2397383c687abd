"""The formats for users' own files, which follow no library's convention.

There is one format for each file type in `sources.containers` (npz, HDF5, pickle, CSV and so on),
and one for Zarr. They all work in the same way, which `sources.infer` describes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from replaytool.errors import BadReplayError
from replaytool.sources.base import Event, Format, Found, Options, Task
from replaytool.sources.containers import CONTAINERS, NPZ
from replaytool.sources.containers.base import Container
from replaytool.sources.decoders.npy import is_npz, npz_keys, open_npz
from replaytool.sources.decoders.zarr_rows import MISSING_CHUNKS
from replaytool.sources.files import File
from replaytool.sources.infer import detect, names
from replaytool.sources.infer.bundles import Bundle, bundles, unlisted_bundles, zarr_bundles
from replaytool.sources.recipe.options import FLAGS, OPTIONS

Lister = Callable[[Sequence[File], Options], Iterator[Bundle]]


def _make_format(
    name: str,
    list_bundles: Lister,
    switches: dict[str, tuple[str, ...]],
    container: Container | None = None,
) -> Format:
    """Return a format that reads every bundle if `--format` names it, and otherwise guesses.

    The guessing is done in `glean`, which runs only if no library's format claims the source.
    """

    def find(files: Sequence[File], options: Options) -> Found:
        if not options.format:
            return iter(())
        chosen = list(list_bundles(files, options))
        unlisted = list(unlisted_bundles(container, files, options)) if container else []
        if len(files) == 1:
            return detect.tasks_for_all(chosen or unlisted, files, options)
        # Among other files, one with an unknown suffix is read only if it is seen to hold steps.
        found = detect.tasks_for_replays(unlisted, files, options)
        tasks = [task for task in found if isinstance(task, Task)]
        valid = [task for task in tasks if not task.problem]
        return iter(valid or tasks) if tasks else detect.tasks_for_all(chosen, files, options)

    def glean(files: Sequence[File], options: Options) -> Found:
        return detect.tasks_for_replays(list_bundles(files, options), files, options)

    return Format(
        name,
        find,
        revision=2,
        options=switches,
        flags=FLAGS,
        optional=("info",),
        glean=glean,
    )


def _container_format(container: Container) -> Format:
    return _make_format(container.name, partial(bundles, container), OPTIONS, container)


def _broken_npz_task(file: File) -> Task | None:
    """Return a failing task if an npz file's keys cannot be read, and otherwise None."""
    try:
        if not npz_keys(file):
            with open_npz(file):
                pass
    except BadReplayError as error:
        return Task.broken([file], error)
    return None


def _find_npz(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each npz file that has a usual key for observations or actions.

    A file whose keys cannot be read gets a task too, so that its damage is reported.
    """
    chosen = []
    for file in filter(is_npz, files):
        keys = npz_keys(file)
        if broken := _broken_npz_task(file):
            yield broken
        elif options.format or not keys or any(map(names.is_exact_observation_or_action, keys)):
            chosen.append(Bundle(file.stem, {"": file}, NPZ))
    yield from detect.tasks_for_all(chosen, files, options)


def npz_dialect(
    fits: Callable[[File, set[str]], bool], read: Callable[[File, Options], Iterator[Event]]
) -> Callable[[Sequence[File], Options], Found]:
    """Return a `Format.find` function for a library that saves npz files in its own way.

    It yields a task that calls `read` for each npz file where `fits(file, keys)` is true, or for
    every npz file if `--format` names the format.
    """

    def find(files: Sequence[File], options: Options) -> Found:
        for file in files:
            if is_npz(file) and (options.format or fits(file, npz_keys(file))):
                broken = _broken_npz_task(file)
                yield broken or Task(file.name, [file], partial(read, file, options))

    return find


NPZ_FORMAT = Format(
    "npz",
    _find_npz,
    revision=3,
    options=OPTIONS,
    flags=FLAGS,
    optional=("info",),
    glean=_container_format(NPZ).glean,
)
FORMATS = (
    *(_container_format(container) for container in CONTAINERS if container is not NPZ),
    _make_format("zarr", lambda files, options: zarr_bundles(files), OPTIONS | MISSING_CHUNKS),
)

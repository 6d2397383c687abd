"""People's own files: a format for each container, all read by the one `reader`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from replaytool.errors import BadReplayError
from replaytool.sources.base import Event, Format, Found, Options, Task
from replaytool.sources.containers import CONTAINERS, NPZ
from replaytool.sources.containers.base import Container
from replaytool.sources.decoders.npy import is_npz, npz_keys, open_npz
from replaytool.sources.decoders.zarr_rows import MISSING_CHUNKS
from replaytool.sources.files import File
from replaytool.sources.plain import finding, names, reader
from replaytool.sources.plain.bundles import Bundle, bundles, zarr_bundles

Lister = Callable[[Sequence[File], Options], Iterator[Bundle]]


def _format(name: str, listed: Lister, options: dict[str, tuple[str, ...]]) -> Format:
    def find(files: Sequence[File], options: Options) -> Found:
        return finding.taken(listed(files, options) if options.format else (), files, options)

    def glean(files: Sequence[File], options: Options) -> Found:
        return finding.recognised(listed(files, options), files, options)

    return Format(name, find, options=options, flags=reader.FLAGS, optional=("info",), glean=glean)


def _of(container: Container) -> Format:
    return _format(container.name, partial(bundles, container), reader.OPTIONS)


def _broken(file: File) -> Task | None:
    """A task that says why the file's keys cannot be read, if they cannot."""
    try:
        if not npz_keys(file):
            with open_npz(file):
                pass
    except BadReplayError as error:
        return Task.broken([file], error)
    return None


def _find_npz(files: Sequence[File], options: Options) -> Found:
    """A file whose keys cannot be read is taken too, so that its damage is reported."""
    sound = []
    for file in filter(is_npz, files):
        keys = npz_keys(file)
        if broken := _broken(file):
            yield broken
        elif options.format or not keys or any(map(names.is_plainly_a_replays, keys)):
            sound.append(Bundle(file.stem, {"": file}, NPZ))
    yield from finding.taken(sound, files, options)


def npz_dialect(
    fits: Callable[[File, set[str]], bool], read: Callable[[File, Options], Iterator[Event]]
) -> Callable[[Sequence[File], Options], Found]:
    """A `find` for the npz files whose keys fit, or for all if the user names the format."""

    def find(files: Sequence[File], options: Options) -> Found:
        for file in files:
            if is_npz(file) and (options.format or fits(file, npz_keys(file))):
                yield _broken(file) or Task(file.name, [file], partial(read, file, options))

    return find


NPZ_FORMAT = Format(
    "npz", _find_npz, revision=2, options=reader.OPTIONS, flags=reader.FLAGS, glean=_of(NPZ).glean
)
FORMATS = (
    *(_of(container) for container in CONTAINERS if container is not NPZ),
    _format("zarr", lambda files, options: zarr_bundles(files), reader.OPTIONS | MISSING_CHUNKS),
)

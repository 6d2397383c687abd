"""d3rlpy 2: an HDF5 file with each episode's number in the names of its arrays."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.containers import HDF5
from replaytool.sources.decoders.hdf5 import with_root_keys
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, expecting
from replaytool.sources.files import File
from replaytool.sources.plain.reader import Reader, read_hints

_SETTINGS = frozenset({"columns", "num_episodes", "version"})
_KEY = re.compile(r"(\D+)_(\d+)(?:_(\d+))?")
_AS_STORED = Options(switches=(("filler", "keep"),), time_axis=0)


def glean(files: Sequence[File], options: Options) -> Found:
    for file in with_root_keys(files, _SETTINGS.issubset, options.format is not None):
        yield Task(file.name, [file], partial(read, file))


def read(file: File) -> Iterator[Event]:
    with HDF5.open(file, read_hints(_AS_STORED)) as arrays:
        with expecting("a d3rlpy buffer"):
            version, count = (whole(arrays[key]).item() for key in ("version", "num_episodes"))
            version = version.decode() if isinstance(version, bytes) else version
        if version != "2.1":
            cause = f"is in version {version!r} of d3rlpy's layout, and only 2.1 is known"
            raise MalformedError(cause, "Load it with d3rlpy, and dump it again")
        matches = [match for key in arrays if (match := _KEY.fullmatch(key))]
        if (found := len({match[2] for match in matches})) != count:
            raise MalformedError(f"counts {count} episodes, and holds {found}")
        named = {"/".join(filter(None, (f"#{m[2]}", m[1], m[3]))): arrays[m[0]] for m in matches}
        yield from Reader(named, _AS_STORED).events(file.stem, is_numbered=True)
    yield Note("d3rlpy saves no final observations, and does not mark time limits")


FORMAT = Format(
    "d3rlpy", lambda files, options: glean(files, options) if options.format else (), glean=glean
)

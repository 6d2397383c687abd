"""robomimic: one HDF5 file with a group for each demonstration."""

from collections.abc import Sequence

from replaytool.sources.base import Format, Found, Options, or_broken
from replaytool.sources.decoders.hdf5 import is_hdf5, root_keys
from replaytool.sources.files import File
from replaytool.sources.formats import robomimic_demos


def find(files: Sequence[File], options: Options) -> Found:
    for file in filter(is_hdf5, files):
        yield from or_broken(_tasks(file, options), [file])


def _tasks(file: File, options: Options) -> Found:
    if options.format or "data" in root_keys(file):
        yield from robomimic_demos.tasks(file, options, robomimic_demos.DemoOptions())


FORMAT = Format("robomimic", find, optional=("info",))

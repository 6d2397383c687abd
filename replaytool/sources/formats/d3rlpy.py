"""The `d3rlpy` format: the HDF5 files that `ReplayBuffer.dump` writes in d3rlpy 2.

The file has no groups. Each array's name ends in its episode's number, as in `observations_3`,
`actions_3`, `rewards_3` and `terminated_3`; member 1 of a Tuple observation is `observations_3_1`.
This module regroups the arrays by episode, and applies its recipe to each. Files from versions 0.x
and 1.x have another layout, which `d4rl.py` reads.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.containers import HDF5
from replaytool.sources.decoders.hdf5 import with_root_keys
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, expecting
from replaytool.sources.files import File
from replaytool.sources.infer.reader import FileReader, read_hints
from replaytool.sources.recipe.schema import Recipe, RowRules
from replaytool.wording import counted, short_repr

RECIPE = Recipe(
    fields={"observation": "observations", "action": "actions", "reward": "rewards"},
    boundaries={"terminated": ["terminated"]},
    rows=RowRules(padding="keep"),
)
_COLUMNS = {"observations", "actions", "rewards", "terminated"}
_SETTINGS = frozenset({"columns", "num_episodes", "version"})
_KEY = re.compile(r"(?P<column>\D+)_(?P<episode>\d+)(?:_(?P<member>\d+))?")
# A file with other columns goes to the general reader, which must not guess at padding or axes.
_AS_STORED = Options(switches=(("filler", "keep"),), time_axis=0)


def find(files: Sequence[File], options: Options) -> Found:
    """Yield tasks only if --format names this format. Otherwise, `glean` finds the files."""
    if options.format:
        yield from glean(files, options)


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each HDF5 file that has `columns`, `num_episodes` and `version`."""
    for file in with_root_keys(files, _SETTINGS.issubset, options.format is not None):
        yield Task(file.name, [file], partial(read, file))


def read(file: File) -> Iterator[Event]:
    """Yield the events of all the episodes in a file."""
    with HDF5.open(file, read_hints(_AS_STORED)) as arrays:
        with expecting("a d3rlpy buffer"):
            version = whole(arrays["version"]).item()
            num_episodes = whole(arrays["num_episodes"]).item()
            if isinstance(version, bytes):
                version = version.decode()
        if version != "2.1":
            raise MalformedError(
                f"the file has version {short_repr(version)} of d3rlpy's layout, but only "
                "'2.1' can be read",
                "Load it with d3rlpy, and dump it again with a release that writes '2.1'",
            )
        matches = [match for match in map(_KEY.fullmatch, arrays) if match]
        num_found = len({match["episode"] for match in matches})
        if num_found != num_episodes:
            raise MalformedError(
                f"'num_episodes' is {short_repr(num_episodes)}, but the file has arrays for "
                f"{counted(num_found, 'episode')}"
            )
        by_episode = {}
        columns = defaultdict(set)
        for match in matches:
            path = f"#{match['episode']}/{match['column']}"
            if match["member"]:
                path += f"/{match['member']}"
            by_episode[path] = arrays[match[0]]
            if match["column"] != "rewards" or arrays[match[0]].shape[1:] in ((), (1,)):
                columns[match["episode"]].add(match["column"])
        is_usual = list(columns.values()) == [_COLUMNS] * num_found
        options = Options(recipe=RECIPE.as_text()) if is_usual else _AS_STORED
        yield from FileReader(by_episode, options).events(file.stem, is_numbered=True)
    yield Note(
        "d3rlpy saves no final observations and does not mark time limits, so each episode is "
        "either terminated or unfinished",
        code="d3rlpy-endings",
        detail=True,
    )


FORMAT = Format("d3rlpy", find, glean=glean)

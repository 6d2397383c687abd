"""D4RL: one HDF5 file with all episodes end to end, and flags that may or may not part them."""

from collections.abc import Iterator, Sequence
from functools import partial

from replaytool.sources.base import Event, Found, Note, Options, Task, bad
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.hdf5 import child, is_hdf5, leaves, open_hdf5, root_keys
from replaytool.sources.decoders.rows import Rows, flags, lengths_text, squeezed
from replaytool.sources.files import File

_REQUIRED = {"observations", "actions", "terminals"}
_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}


def find(files: Sequence[File], options: Options) -> Found:
    for file in filter(is_hdf5, files):
        try:
            if options.format or root_keys(file) >= _REQUIRED:
                with open_hdf5(file) as root:
                    length = child(root, "terminals").shape[0]
                yield Task(file.name, [file], partial(read, file, options), steps=length)
        except Exception as error:
            yield Task.broken([file], error)


def read(file: File, options: Options) -> Iterator[Event]:
    with open_hdf5(file) as root:
        # These two are not per step, though a first dimension in them may match by chance.
        arrays = leaves(root, skip=("metadata", "virtual"))
        terminals = flags(arrays.pop("terminals"))
        timeouts = flags(arrays.pop("timeouts")) if "timeouts" in arrays else None
        if "episode_terminals" in arrays:  # d3rlpy's name for every kind of ending
            timeouts = flags(arrays.pop("episode_terminals")) & ~terminals
        columns: dict[str, Rows] = {}
        successors: dict[str, Rows] = {}
        for key, rows in arrays.items():
            head, slash, rest = key.removeprefix("next_").partition("/")
            essential = head in _NAMES and head != "infos"
            if rows.shape[:1] != terminals.shape:
                if essential:
                    found = lengths_text({key: rows, "terminals": terminals})
                    raise bad(file, f"its arrays need equally many rows, but {found}")
                yield Note(f"Left out {key!r}, which has no row for each step")
            elif key.startswith("next_observations"):
                successors[f"observation{slash}{rest}"] = rows
            elif head in _NAMES and not key.startswith("next_"):
                columns[_NAMES[head] + slash + rest] = squeezed(rows) if key == "rewards" else rows
            else:
                columns[f"info/{key}"] = rows
        told = options.max_episode_steps or options.split_on != "auto"
        if timeouts is None and not successors and not told:
            raise bad(
                file,
                "has no 'timeouts', so nothing shows where episodes hit their time limit",
                "Pass --max-episode-steps (1000 for locomotion), or --split-on terminals",
            )
        borders, rule, keep_terminals = transitions.choose_borders(
            terminals, timeouts, options, goal_flags=True
        )
        if keep_terminals:
            columns["info/terminal"] = terminals
        yield rule
        stream = transitions.from_columns(columns, successors, borders)
        yield from transitions.episodes(file.stem, stream)

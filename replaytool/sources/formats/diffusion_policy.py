"""The `diffusion-policy` format: the Zarr replay buffers of the diffusion_policy codebase.

Each array under `data/` holds the steps of all episodes, end to end. `meta/episode_ends` gives the
index one past the last step of each episode. Actions and rewards keep their meaning, and every
other array becomes an observation. There are no final observations, and no flags for the endings.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.fields import is_under
from replaytool.sources.base import Event, Format, Found, Note, Options, Task, or_bad, or_broken
from replaytool.sources.decoders.rows import Rows, lengths_text, pieces, squeezed
from replaytool.sources.decoders.views import View
from replaytool.sources.decoders.zarr_rows import MISSING_CHUNKS, ZarrRows, array_paths
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File, files_under
from replaytool.sources.formats import layouts
from replaytool.sources.naming import attributes_left_out, distinct, left_out
from replaytool.sources.recipe.schema import Recipe
from replaytool.wording import counted, short_repr

_ENDS = "meta/episode_ends"
# The sources are under `data/`. `_preferred_names` adds the observations, whose names vary.
RECIPE = Recipe(fields={"action": "action", "reward": "reward"})


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each Zarr group, of version 2 or 3, that has `meta/episode_ends`."""
    suffixes = f"/{_ENDS}/.zarray", f"/{_ENDS}/zarr.json"
    ends_files = {
        file.location.parents[2]: file for file in files if str(file.location).endswith(suffixes)
    }
    for root, by_path in files_under(ends_files, files).items():
        # Errors name a task's first file, so that is the Zarr metadata of `episode_ends`.
        task_files = [ends_files[root], *by_path.values()]
        prefix = root.name.removesuffix(".zarr")
        yield from or_broken(_task(prefix, task_files, by_path, options), task_files)


def _task(
    prefix: str, task_files: list[File], by_path: Mapping[str, File], options: Options
) -> Found:
    array = ZarrRows(by_path, _ENDS, missing_chunks="refuse")
    if len(array.shape) != 1 or array.dtype.kind not in "iu" or not array.shape[0]:
        raise MalformedError(
            f"{_ENDS} must be a list of at least one integer, but it is {array.dtype} of shape "
            f"{array.shape}"
        )
    ends = [end for piece in pieces(array) for end in piece.tolist()]
    if (np.diff([0, *ends]) < 0).any():
        raise MalformedError(
            f"{_ENDS} has a value that is negative, or smaller than the one before it",
            "Save the running total of the episodes' lengths there",
        )
    episodes = [f"{prefix}/episode_{number}" for number in range(len(ends))]
    read_all = partial(read, task_files[0], by_path, episodes, ends, options)
    yield Task(prefix, task_files, read_all, episodes, ends[-1])


def read(
    ends_file: File,
    by_path: Mapping[str, File],
    episodes: Sequence[str],
    ends: list[int],
    options: Options,
) -> Iterator[Event]:
    """Yield the events of the wanted episodes. `by_path` has the group's files, by their paths."""
    names, rename_notes = distinct(_preferred_names(ends_file, by_path))
    chosen = options.choose(names.values())
    columns: dict[str, Rows] = {}
    for key, name in names.items():
        if name in chosen:
            rows = ZarrRows(by_path, f"data/{key}", options.switch("missing_chunks"))
            columns[name] = squeezed(rows) if name == "reward" else rows
            yield _missing_chunks_note(key, rows.num_filled)
    if not columns:
        raise bad(ends_file, "the Zarr group has no arrays under data/", "Finish the download")
    num_steps = ends[-1]
    if too_short := {name: rows for name, rows in columns.items() if rows.shape[0] < num_steps}:
        cause = f"{_ENDS} counts {counted(num_steps, 'step')}, but {lengths_text(too_short)}"
        raise bad(ends_file, cause)
    advice = f"A crash while recording leaves such rows. If there was none, check {_ENDS}"
    yield Note.counted(
        "diffusion-policy-extra-rows",
        max(rows.shape[0] for rows in columns.values()) - num_steps,
        f"row after the end of the last episode was dropped. {advice}",
        f"rows after the end of the last episode were dropped. {advice}",
        warning=True,
    )
    yield from rename_notes
    yield from left_out(
        (path for path in array_paths(by_path) if path != _ENDS and not is_under(path, "data")),
        "only the arrays under data/, which have a row for each step, are kept",
    )
    yield from attributes_left_out(_attribute_names(by_path))
    for episode, start, stop in zip(episodes, [0, *ends], ends, strict=False):
        if options.wants(episode):
            part = {name: _between(rows, start, stop) for name, rows in columns.items()}
            events = layouts.one_episode(episode, part, stop - start, RECIPE)
            yield from or_bad(events, ends_file, "", episode)


def _attribute_names(by_path: Mapping[str, File]) -> Iterator[str]:
    """Yield the path of every attribute of the group and of its members."""
    for path, file in by_path.items():
        name = file.location.name
        if name in (".zattrs", "zarr.json") and file.size:
            with blaming(file), expecting("the attributes of a Zarr group or array"):
                content = file.read_json()
                keys = list(content if name == ".zattrs" else content.get("attributes") or {})
            yield from (f"{path.removesuffix(name)}{key}" for key in keys)


def _between(rows: Rows, start: int, stop: int) -> View:
    """Return a view of one episode's rows, so that a damaged chunk spoils no other episode."""
    shape = stop - start, *rows.shape[1:]
    return View(shape, rows.dtype, lambda part: rows[start + part.start : start + part.stop])


def _missing_chunks_note(key: str, count: int) -> Note:
    advice = (
        "Zarr may leave out chunks that hold only that value, but if the download could be "
        "incomplete, pass --option missing_chunks=refuse"
    )
    return Note.counted(
        "missing-chunks",
        count,
        f"chunk of {short_repr(key)} has no file, and was read as the fill value. {advice}",
        f"chunks of {short_repr(key)} have no file, and were read as the fill value. {advice}",
        warning=True,
    )


def _preferred_names(ends_file: File, by_path: Mapping[str, File]) -> dict[str, str]:
    """Return the field name for each array under `data/`, and check that none is incomplete."""
    keys = [path.removeprefix("data/") for path in array_paths(by_path, "data/")]
    folders = {
        path.split("/")[1] for path in by_path if path.startswith("data/") and path.count("/") > 1
    }
    if without_metadata := sorted(folders - {key.split("/")[0] for key in keys}):
        metadata_name = ends_file.location.name
        root = str(ends_file).removesuffix(f"{_ENDS}/{metadata_name}")
        path = f"{root}data/{without_metadata[0]}/{metadata_name}"
        raise bad(path, "the file is missing, so its array cannot be read", "Finish the download")
    # Some recorders write `actions` and `rewards` in the plural.
    names = {
        key: field for field, source in RECIPE.fields.items() for key in (f"{source}", f"{source}s")
    }
    if set(keys) - set(names) == {"obs"}:
        names["obs"] = "observation"
    return {key: names.get(key, f"observation/{key}") for key in keys}


FORMAT = Format("diffusion-policy", find, options=MISSING_CHUNKS)

"""The `rlds` format: RLDS datasets, such as Open X-Embodiment, as TensorFlow Datasets saves them.

A TensorFlow Datasets (TFDS) folder holds `dataset_info.json`, `features.json` and shards. A shard
is a TFRecord file, in which each record is one whole episode. This module finds such folders, and
makes one task (a unit of work for one worker) for each shard. TensorFlow is not needed.

- `features.py` parses features.json, and `shards.py` checks the shards against dataset_info.json.
- `records.py` finds values in a shard, and `columns.py` turns them into arrays.
- `episodes.py` reads the episodes, and `last_row.py` decides whether their last rows are steps.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast, get_args

from replaytool.errors import ReplayError
from replaytool.sources.base import Description, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.errors import bad, blaming, expecting
from replaytool.sources.files import File, files_under
from replaytool.sources.formats.rlds import features, last_row, shards
from replaytool.sources.formats.rlds.episodes import Dataset, LastRow, Shard, read
from replaytool.sources.naming import left_out
from replaytool.wording import list_some, short_repr

_INFO = "dataset_info.json"
_FEATURES = "features.json"
_SHARD = re.compile(r".*\.(tfrecord|array_record|riegeli)\b.*|.*-\d{5}-of-\d{5}", re.IGNORECASE)
# TFDS saves the words of a `ClassLabel` and the dataset's own metadata beside the shards.
_SIDE_FILE = re.compile(r"[^/]*\.labels\.txt|metadata\.json")
_GZIP_MAGIC = b"\x1f\x8b\x08"


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the tasks of each folder that has both JSON files and some shards."""
    with_features = {file.folder for file in files if file.location.name.lower() == _FEATURES}
    info_files = (file for file in files if file.location.name.lower() == _INFO)
    roots = [file.folder for file in info_files if file.folder in with_features]
    for root, by_path in files_under(roots, files).items():
        by_lower_case = {path.lower(): file for path, file in by_path.items()}
        info_file = by_lower_case[_INFO]
        features_file = by_lower_case[_FEATURES]
        if root.name.startswith("incomplete.") and len(roots) > 1:
            yield Note(
                f"The folder {root.name} was skipped, because TFDS did not finish building it. To "
                "convert it anyway, give that folder as the source",
                warning=True,
                code="rlds-unfinished-build",
            )
        elif options.format or any(map(_SHARD.fullmatch, by_path)):
            yield from or_broken(_tasks(info_file, features_file, by_path, options), [info_file])
    if options.format and not roots:
        _refuse_loose_shards(files)


def _tasks(
    info_file: File, features_file: File, by_path: Mapping[str, File], options: Options
) -> Found:
    """Yield one dataset's notes and tasks. `by_path` has its files by their paths within it."""
    yield from (info_file, features_file)
    dataset, notes = _read_features(features_file, options)
    present: list[shards.PresentShard] = []
    shard_files: set[File] = set()
    notes_and_problems: list[Task | Note] = [*notes]
    with expecting("a TFDS dataset's description"):
        info = info_file.read_json()
        name = str(info["name"])
        for split in sorted(info.get("splits", []), key=lambda split: split["name"]):
            for item in shards.check_split(info_file, info, split, by_path, options):
                if isinstance(item, shards.PresentShard):
                    present.append(item)
                elif isinstance(item, File):
                    shard_files.add(item)
                else:
                    notes_and_problems.append(item)
    strays = [
        file for path, file in by_path.items() if _SHARD.fullmatch(path) and file not in shard_files
    ]
    if strays and not shard_files:
        _refuse_other_containers(strays)
        cause = f"the file's name matches no shard that {_INFO} lists for {short_repr(name)}"
        remedy = f"Restore the shards' original names, or use the {_INFO} that belongs to them"
        raise bad(strays[0], cause, remedy)
    if strays:
        text = (
            f"Ignored {list_some([file.name for file in strays])}, because {_INFO} lists no such "
            f"shard for {short_repr(name)}. If a shard was renamed, restore its original name"
        )
        notes_and_problems.append(Note(text, warning=True, code="rlds-stray-files"))
    yield from shard_files
    yield from notes_and_problems
    yield from left_out(
        filter(_SIDE_FILE.fullmatch, by_path),
        "a dataset's own metadata is not read, and class labels are stored as their numbers",
    )
    present = [shard for shard in present if shard.ids]
    if not present:
        return
    # Shards that --include leaves out are sampled too, so that every subset is read the same way.
    sampled = last_row.sample(dataset, name, [f for f in by_path.values() if f in shard_files])
    given = options.switch("last_row")
    is_explicit = bool(given)
    reading = cast(LastRow, given or sampled.last_row)
    yield last_row.decision_note(name, reading, is_explicit)
    for file, split, ids in present:
        num_wanted = sum(map(options.wants, ids))
        steps = round(file.size * sampled.rows_per_byte * num_wanted / len(ids))
        if reading == "filler":
            steps = max(0, steps - num_wanted)
        shard = Shard(file, ids, split, reading, is_explicit, last_row.is_from_d4rl(name))
        yield Task(
            f"{file.name}, {reading}",
            [file, features_file],
            partial(read, dataset, shard, options),
            ids,
            steps,
            description=Description({"dataset": name}),
        )


def _read_features(features_file: File, options: Options) -> tuple[Dataset, list[Note]]:
    with blaming(features_file), expecting("a TFDS dataset's features"):
        leaves = list(features.leaves(features_file.read_json()))
    if not any(leaf.path[:1] == (features.STEPS,) and leaf.is_readable for leaf in leaves):
        cause = "the file lists no readable features under 'steps', so this dataset is not RLDS"
        raise bad(features_file, cause, "Give a TFDS dataset whose examples are episodes")
    return Dataset.from_leaves(leaves, options)


def _refuse_other_containers(files: Sequence[File]) -> None:
    """Raise an error if any of the files is a shard of a type other than plain TFRecord."""
    for file in files:
        name = file.location.name.lower()
        if ".array_record" in name or ".riegeli" in name:
            container = "ArrayRecord" if ".array_record" in name else "Riegeli"
            cause = f"the shard is in {container} format, but only TFRecord can be read"
            raise bad(file, cause, "Build the dataset with TFDS, using file_format='tfrecord'")
        if file.head.startswith(_GZIP_MAGIC):
            cause = "the file is a gzipped TFRecord, like RL Unplugged's original files, not RLDS"
            raise bad(file, cause, "Build the dataset with TFDS, and convert the resulting folder")


def _refuse_loose_shards(files: Sequence[File]) -> None:
    """Raise an error if there are shards, given that the two JSON files were not found."""
    if loose := _shard_like(files):
        _refuse_other_containers(loose)
        raise ReplayError(
            f"{loose[0]}: a shard cannot be read without {_INFO} and {_FEATURES}",
            remedy="Give the folder that holds the shard and both of those files. If some other "
            "shards are missing from it, add --skip-bad",
        )


def _shard_like(files: Sequence[File]) -> list[File]:
    return [file for file in files if _SHARD.fullmatch(file.location.name)]


def _resembles_rlds(files: Sequence[File]) -> bool:
    """Return whether files that no format recognised look like part of an RLDS dataset."""
    return bool(_shard_like(files)) or {_INFO, _FEATURES} <= {f.location.name for f in files}


FORMAT = Format(
    "rlds",
    find,
    options={"last_row": get_args(LastRow)},
    optional=("info",),
    fallback=_resembles_rlds,
)

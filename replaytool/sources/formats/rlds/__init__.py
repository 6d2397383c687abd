"""RLDS in TFDS folders: `dataset_info.json`, `features.json` and TFRecord shards."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from replaytool.errors import ReplayError
from replaytool.sources.base import Description, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.errors import bad, blaming, expecting
from replaytool.sources.files import File, files_under
from replaytool.sources.formats.rlds import features, last_row, shards
from replaytool.sources.formats.rlds.episodes import DataSet, Shard, read
from replaytool.wording import list_some

_INFO, _FEATURES = "dataset_info.json", "features.json"
_SHARD = re.compile(r".*\.(tfrecord|array_record|riegeli)\b.*|.*-\d{5}-of-\d{5}", re.IGNORECASE)
_AS_TFRECORD = "Download or build it with TFDS's file_format='tfrecord'"


def find(files: Sequence[File], options: Options) -> Found:
    described_in = {file.folder for file in files if file.location.name.lower() == _FEATURES}
    infos = (file for file in files if file.location.name.lower() == _INFO)
    roots = [file.folder for file in infos if file.folder in described_in]
    for root, own in files_under(roots, files).items():
        named = {path.lower(): file for path, file in own.items()}
        info, described = named[_INFO], named[_FEATURES]
        if root.name.startswith("incomplete.") and len(roots) > 1:
            yield Note(f"Passed over an unfinished build: {root.name}", warning=True)
        elif options.format or any(map(_SHARD.fullmatch, own)):
            yield from or_broken(_tasks(info, described, own, options), [info])
    if options.format and not roots:
        _refuse_loose_shards(files)


def _tasks(info: File, described: File, own: Mapping[str, File], options: Options) -> Found:
    yield from (info, described)
    dataset, notes = _data_set(described, options)
    present: list[shards.Present] = []
    known: set[File] = set()
    remarks: list[Task | Note] = [*notes]
    with expecting("a TFDS data set's description"):
        stated = info.read_json()
        name = str(stated["name"])
        for split in sorted(stated.get("splits", []), key=lambda split: split["name"]):
            for item in shards.survey(info, stated, split, own, options):
                if isinstance(item, shards.Present):
                    present.append(item)
                elif isinstance(item, File):
                    known.add(item)
                else:
                    remarks.append(item)
    strays = [f for path, f in own.items() if _SHARD.fullmatch(path) and f not in known]
    if not known and strays:
        _refuse_other_containers(strays)
        cause = f"is not named as any shard that {_INFO} lists for {name!r}"
        raise bad(strays[0], cause, "Give the shards their own names back")
    if strays:
        text = f"Ignored files that are not shards of {name}: {list_some([f.name for f in strays])}"
        remarks.append(Note(text, warning=True))
    yield from (*known, *remarks)
    if present := [each for each in present if each.ids]:
        # Shards that --include leaves out have a say too, so that every subset is read alike.
        sampled = last_row.sample(dataset, [file for file in own.values() if file in known])
        told = options.switch("last_row")
        has_filler = told == "filler" if told else sampled.has_filler
        yield last_row.note(name, has_filler, bool(told))
    for file, split, ids in present:
        wanted = sum(map(options.wants, ids))
        rows = round(file.size * sampled.rows_per_byte * wanted / len(ids))
        read_shard = partial(
            read, dataset, Shard(file, ids, split, has_filler, bool(told)), options
        )
        task = f"{file.name}, {'filler' if has_filler else 'real'}"
        steps, about = max(0, rows - wanted * has_filler), Description({"dataset": name})
        yield Task(task, [file, described], read_shard, ids, steps, description=about)


def _data_set(described: File, options: Options) -> tuple[DataSet, list[Note]]:
    with blaming(described), expecting("a TFDS data set's features"):
        leaves = list(features.leaves(described.read_json()))
    if not any(leaf.path[:1] == (features.STEPS,) and leaf.is_readable for leaf in leaves):
        raise bad(described, "lists no steps, so this TFDS data set is not RLDS", "Give another")
    return DataSet.of(leaves, options)


def _refuse_other_containers(files: Sequence[File]) -> None:
    for file in files:
        name = file.location.name.lower()
        if ".array_record" in name:
            raise bad(file, "is ArrayRecord, and only TFRecord is read", _AS_TFRECORD)
        if ".riegeli" in name:
            raise bad(file, "is Riegeli, and only TFRecord is read", "Write it with TFDS")
        if file.head.startswith(b"\x1f\x8b\x08"):
            cause = "is gzipped TFRecord, as RL Unplugged's own files are, and not RLDS"
            raise bad(file, cause, "Use the version that TFDS builds")


def _refuse_loose_shards(files: Sequence[File]) -> None:
    if loose := _loose_shards(files):
        _refuse_other_containers(loose)
        raise ReplayError(
            f"{loose[0]}: a shard cannot be read without {_INFO} and {_FEATURES}",
            remedy="Give the folder that holds all three. If it lacks other shards, add --skip-bad",
        )


def _loose_shards(files: Sequence[File]) -> list[File]:
    return [file for file in files if _SHARD.fullmatch(file.location.name)]


def _is_meant(files: Sequence[File]) -> bool:
    return bool(_loose_shards(files)) or {_INFO, _FEATURES} <= {f.location.name for f in files}


FORMAT = Format(
    "rlds", find, options={"last_row": ("real", "filler")}, optional=("info",), fallback=_is_meant
)

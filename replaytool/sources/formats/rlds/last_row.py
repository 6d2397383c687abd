"""Telling whether a data set's last rows are steps, or only hold the final observations.

RLDS says that they are filler. Most robot data sets have a real action there, and their reward.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from replaytool.errors import BadReplayError
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.errors import blaming
from replaytool.sources.files import File
from replaytool.sources.formats.rlds import records
from replaytool.sources.formats.rlds.episodes import DataSet, Record

_SAMPLED_SHARDS = 16
_SAMPLED_EPISODES = 512
_LEAST_EPISODES = 8  # for the estimate of the steps


class Sampled(NamedTuple):
    has_filler: bool
    rows_per_byte: float


def sample(dataset: DataSet, files: Sequence[File]) -> Sampled:
    some = files[:: -(-len(files) // _SAMPLED_SHARDS)]
    episodes = (
        episode
        for file in some
        for episode in itertools.islice(_episodes(dataset, file), _SAMPLED_EPISODES // len(some))
    )
    has_filler, rows, size = bool(dataset.taken) and not dataset.hides_action, 0, 0
    for number, (is_filler, own_rows, own_size) in enumerate(episodes, 1):
        has_filler, rows, size = has_filler and is_filler, rows + own_rows, size + own_size
        if not has_filler and number >= _LEAST_EPISODES:
            break
    return Sampled(has_filler, rows / max(1, size))


def _episodes(dataset: DataSet, file: File) -> Iterator[tuple[bool, int, int]]:
    """Whether each ends in zeros, its rows and its bytes. Faults wait until it is read."""
    counted, *_ = *dataset.flags.values(), *dataset.taken, *dataset.fields.values()
    with suppress(BadReplayError), blaming(file), file.open_seekable() as stream:
        is_settled = False
        for span in records.records(stream, file.size):
            with suppress(BadReplayError), blaming(file):
                record = Record(stream, span)
                is_filler = record.ends_in_zeros(dataset.taken)
                if not is_filler and not is_settled:
                    records.check(stream, span)  # damage must not decide for all
                    is_settled = True
                yield is_filler, length_of(record[counted]), span.stop - span.start


def note(name: str, has_filler: bool, is_sure: bool) -> Note:
    if has_filler:
        why = "" if is_sure else ", as its action and reward are zero"
        return Note(
            f"In {name}, an episode's last row only gives the final observation{why}. To keep it "
            "as a step, pass --option last_row=real"
        )
    why = "" if is_sure else ", as nothing shows that it is filler"
    return Note(
        f"In {name}, an episode's last row is kept as a step{why}. If it only holds the final "
        "observation, pass --option last_row=filler"
    )

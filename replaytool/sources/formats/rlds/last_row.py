"""Decide whether the last row of each RLDS episode is a real step, or only filler.

The RLDS specification says that the last row holds the final observation, and that its action and
reward are meaningless filler. However, most robot datasets have a real action there, and often the
episode's only reward. So `find` samples some episodes, and treats last rows as filler only if the
action and the reward are zero in all of them. The same sample estimates the number of steps.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from replaytool.errors import BadReplayError
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.errors import blaming
from replaytool.sources.files import File
from replaytool.sources.formats.rlds import records
from replaytool.sources.formats.rlds.episodes import Dataset, Record
from replaytool.wording import short_repr

_SAMPLED_SHARDS = 16
_SAMPLED_EPISODES = 512
_MIN_EPISODES = 8  # read even if the first one decides, so that the steps can be estimated


class SampleResult(NamedTuple):
    """Whether the last rows are filler, and the average number of rows in a byte of a shard."""

    has_filler: bool
    rows_per_byte: float


def sample(dataset: Dataset, files: Sequence[File]) -> SampleResult:
    """Look at the first episodes of shards that are spread evenly among `files`."""
    shards = files[:: math.ceil(len(files) / _SAMPLED_SHARDS)]
    episodes_per_shard = _SAMPLED_EPISODES // len(shards)
    episodes = (
        episode
        for file in shards
        for episode in itertools.islice(_measure_episodes(dataset, file), episodes_per_shard)
    )
    has_filler = bool(dataset.action_and_reward) and not dataset.has_unreadable_action
    total_rows = total_bytes = 0
    for count, (ends_in_zeros, num_rows, num_bytes) in enumerate(episodes, 1):
        if not ends_in_zeros:
            has_filler = False
        total_rows += num_rows
        total_bytes += num_bytes
        if not has_filler and count >= _MIN_EPISODES:
            break
    return SampleResult(has_filler, total_rows / max(1, total_bytes))


def _measure_episodes(dataset: Dataset, file: File) -> Iterator[tuple[bool, int, int]]:
    """Yield, for each episode, whether it ends in zeros, and its numbers of rows and bytes.

    Bad records are skipped here, and reported when the shard is read.
    """
    any_leaf, *_ = *dataset.flags.values(), *dataset.action_and_reward, *dataset.fields.values()
    with suppress(BadReplayError), blaming(file), file.open_seekable() as stream:
        found_real_last_row = False
        for span in records.record_spans(stream, file.size):
            with suppress(BadReplayError), blaming(file):
                record = Record(stream, span)
                ends_in_zeros = record.ends_in_zeros(dataset.action_and_reward)
                if not ends_in_zeros and not found_real_last_row:
                    # This record decides for the whole dataset, so it must not be damaged.
                    records.verify_checksum(stream, span)
                    found_real_last_row = True
                yield ends_in_zeros, length_of(record[any_leaf]), span.stop - span.start


def decision_note(name: str, has_filler: bool, is_explicit: bool) -> Note:
    """Return the note that says how the dataset called `name` is read, and how to change that."""
    if has_filler:
        reason = "" if is_explicit else ", because its action and reward are zero"
        return Note(
            f"In {short_repr(name)}, each episode's last row was used only as the final "
            f"observation{reason}. To keep it as a step, pass --option last_row=real",
            code="rlds-last-row-filler",
        )
    reason = "" if is_explicit else ", because its action and reward may be real"
    return Note(
        f"In {short_repr(name)}, each episode's last row was kept as a step{reason}. If it only "
        "holds the final observation, pass --option last_row=filler",
        code="rlds-last-row-real",
    )

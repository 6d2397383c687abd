"""Decide whether the last row of each RLDS episode is a real step, or only filler.

The RLDS specification says that the last row holds the final observation, and that its action and
reward are meaningless filler. However, most robot datasets have a real action there, and often the
episode's only reward. So `find` samples some episodes, and treats last rows as filler only if the
action and the reward are zero in all of them. The same sample estimates the number of steps.

TFDS's D4RL builder may add filler to terminated episodes only. Such a dataset is "mixed", and each
episode's own last row decides. That is safe only for continuous actions, since 0 is as likely as
any other discrete action.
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
from replaytool.sources.formats.rlds.episodes import Dataset, LastRow, Record
from replaytool.sources.formats.rlds.features import STEPS, Leaf
from replaytool.wording import short_repr

_SAMPLED_SHARDS = 16
_SAMPLED_EPISODES = 512
_MIN_EPISODES = 8  # read even if the first one decides, so that the steps can be estimated


class SampleResult(NamedTuple):
    """What the last rows are, and the average number of rows in a byte of a shard."""

    last_row: LastRow
    rows_per_byte: float


class _Ending(NamedTuple):
    """What an episode's last row shows.

    Attributes:
        is_zero: Whether its action and reward are zero.
        fits_mixed: Whether it is zero exactly if the episode is terminated. The action before such
            a row must not be zero too, because a robot that has come to rest proves nothing.
    """

    is_zero: bool
    fits_mixed: bool


def is_from_d4rl(name: str) -> bool:
    """Return whether a dataset has the name of one that TFDS's D4RL builder writes."""
    return name.startswith(("d4rl_mujoco_", "d4rl_adroit_", "d4rl_antmaze"))


def sample(dataset: Dataset, name: str, files: Sequence[File]) -> SampleResult:
    """Look at the first episodes of shards that are spread evenly among `files`."""
    shards = files[:: math.ceil(len(files) / _SAMPLED_SHARDS)]
    episodes_per_shard = _SAMPLED_EPISODES // len(shards)
    episodes = (
        episode
        for file in shards
        for episode in itertools.islice(_measure_episodes(dataset, file), episodes_per_shard)
    )
    may_be_filler = bool(dataset.action_and_reward) and not dataset.has_unreadable_action
    is_continuous = may_be_filler and _has_continuous_actions(dataset)
    may_be_mixed = is_continuous and "is_terminal" in dataset.flags
    has_zeros = False
    total_rows = total_bytes = 0
    for count, (ending, num_rows, num_bytes) in enumerate(episodes, 1):
        may_be_filler &= ending.is_zero
        may_be_mixed &= ending.fits_mixed
        has_zeros |= ending.is_zero
        total_rows += num_rows
        total_bytes += num_bytes
        if not may_be_filler and not may_be_mixed and count >= _MIN_EPISODES:
            break
    last_row: LastRow
    if is_continuous and is_from_d4rl(name):
        last_row = "mixed"  # even if the sample has episodes of only one kind
    elif may_be_filler:
        last_row = "filler"
    else:
        last_row = "mixed" if may_be_mixed and has_zeros else "real"
    return SampleResult(last_row, total_rows / max(1, total_bytes))


def _actions(dataset: Dataset) -> list[Leaf]:
    return [leaf for leaf in dataset.action_and_reward if leaf.path[:2] == (STEPS, "action")]


def _has_continuous_actions(dataset: Dataset) -> bool:
    return any(leaf.dtype.startswith("float") for leaf in _actions(dataset))


def _measure_episodes(dataset: Dataset, file: File) -> Iterator[tuple[_Ending, int, int]]:
    """Yield, for each episode, what its last row shows, and its numbers of rows and bytes.

    Bad records are skipped here, and reported when the shard is read.
    """
    leaves = *dataset.flags.values(), *dataset.action_and_reward, *dataset.fields.values()
    any_leaf = min(leaves, key=lambda leaf: leaf.is_optional)
    with suppress(BadReplayError), blaming(file), file.open_seekable() as stream:
        seen = set()
        for span in records.record_spans(stream, file.size):
            with suppress(BadReplayError), blaming(file):
                record = Record(stream, span)
                ending = _ending(dataset, record)
                if ending not in seen:
                    # This record may decide for the whole dataset, so it must not be damaged.
                    records.verify_checksum(stream, span)
                    seen.add(ending)
                yield ending, length_of(record[any_leaf]), span.stop - span.start


def _ending(dataset: Dataset, record: Record) -> _Ending:
    is_zero = record.ends_in_zeros(dataset.action_and_reward)
    terminated = any(record.flag_columns(dataset).get("is_terminal", [False])[-1:])
    is_at_rest = is_zero and record.ends_in_zeros(_actions(dataset), before=1)
    return _Ending(is_zero, is_zero == terminated and not is_at_rest)


def decision_note(name: str, last_row: LastRow, is_explicit: bool) -> Note:
    """Return the note that says how the dataset called `name` is read, and how to change that."""
    if last_row == "mixed":
        return Note(
            f"In {short_repr(name)}, an episode's last row was kept as a step only if its action "
            "or reward is not zero. To keep every last row as a step, pass --option last_row=real",
            warning=not is_explicit and not is_from_d4rl(name),
            code="rlds-last-row-mixed",
        )
    if last_row == "filler":
        reason = "" if is_explicit else ", because its action and reward are zero"
        return Note(
            f"In {short_repr(name)}, each episode's last row was used only as the final "
            f"observation{reason}. To keep it as a step, pass --option last_row=real",
            code="rlds-last-row-filler",
        )
    reason = "" if is_explicit else ", because its action and reward may be real"
    return Note(
        f"In {short_repr(name)}, each episode's last row was kept as a step{reason}. If it only "
        "holds the final observation, pass --option last_row=filler. If only those "
        "whose action and reward are zero do, pass --option last_row=mixed",
        code="rlds-last-row-real",
    )

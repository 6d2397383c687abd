"""Read LeRobot's scores, which are values that were computed for the steps after recording.

Each `scores/<name>.parquet` has rows for some or all of the steps, which it identifies by
`episode_index` and `frame_index`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders import arrow
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.formats.lerobot.tables import (
    INDEX_COLUMNS,
    TableCursor,
    matching,
    read_number_column,
)
from replaytool.sources.naming import left_out

PATTERN = r"scores/[^/]+\.parquet"
GROUP = "info/scores"


@dataclass(frozen=True)
class Score:
    """One column of a file of scores."""

    file: File
    column: str
    field: str  # the name that it gets unless that is taken
    empty: Array  # no rows, but the column's dtype and shape
    rows: Mapping[int, tuple[int, int]]  # the range of the file's rows for each episode

    def read(self, lengths: Mapping[int, int]) -> dict[int, Array]:
        """Return the value at each step of these episodes, with NaN where there is none."""
        by_episode = {}
        with arrow.open_parquet(self.file, "lerobot") as table:
            field = table.schema_arrow.field(self.column)
            cursor = TableCursor(table)
            for episode, length in lengths.items():
                values = np.empty((length, *self.empty.shape[1:]), self.empty.dtype)
                if values.dtype.kind == "f":
                    values.fill(np.nan)
                for batch in cursor.batches(*self.rows.get(episode, (0, 0))):
                    [scored] = arrow.arrays(batch.column(self.column), field, self.column).values()
                    values[batch.column("frame_index").to_numpy()] = scored
                by_episode[episode] = values
        return by_episode

    def notes(self, name: str, lengths: Mapping[int, int]) -> Iterator[Note]:
        """Yield a note on how many steps of these episodes have no value in the field `name`."""
        ranges = (self.rows.get(episode, (0, 0)) for episode in lengths)
        unscored = sum(lengths.values()) - sum(stop - start for start, stop in ranges)
        rest = f"not scored, and so got NaN in {name!r:.120}"
        yield Note.counted(
            "lerobot-unscored-steps", unscored, f"step was {rest}", f"steps were {rest}"
        )


def find_scores(
    by_path: Mapping[str, File], lengths: Mapping[int, int]
) -> tuple[dict[str, Score], list[Note]]:
    """Return the scores that can be read, and warnings about the others.

    `lengths` has the length of every episode, by its number.
    """
    scores: dict[str, Score] = {}
    notes: list[Note] = []
    for path, file in matching(by_path, PATTERN).items():
        try:
            found, unusable = _scores_in(path, file, lengths)
        except BadReplayError as error:
            notes += left_out([path], str(error).removesuffix("."), warning=True)
            continue
        scores |= found
        why = "a score is kept only if it holds floats, or other numbers for every step"
        notes += left_out(unusable, why, warning=True)
    return scores, notes


def _scores_in(
    path: str, file: File, lengths: Mapping[int, int]
) -> tuple[dict[str, Score], list[str]]:
    """Return one file's scores by their keys, and the keys of its other columns."""
    scores, unusable = {}, []
    with arrow.open_parquet(file, "lerobot") as table:
        episodes = read_number_column(table, "episode_index")
        frames = read_number_column(table, "frame_index")
        rows = _episode_rows(episodes, frames, lengths)
        kinds = "biuf" if len(frames) == sum(lengths.values()) else "f"
        for field in table.schema_arrow:
            if field.name in INDEX_COLUMNS:
                continue
            key = f"{path}: {field.name}"
            column = table.read([field.name], use_threads=False).column(0).combine_chunks()
            try:
                values = arrow.arrays(column, field, key).get(key)
            except MalformedError:
                values = None
            if values is None or values.dtype.kind not in kinds:
                unusable.append(key)
                continue
            name = f"{GROUP}/{PurePosixPath(path).stem}/{field.name}"
            scores[key] = Score(file, field.name, name, values[:0].copy(), rows)
    return scores, unusable


def _episode_rows(
    episodes: Array, frames: Array, lengths: Mapping[int, int]
) -> dict[int, tuple[int, int]]:
    """Return each episode's range of rows, after checking that the rows are steps, in order."""
    numbers, starts, counts = np.unique(episodes, return_index=True, return_counts=True)
    ranges = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
    rows = dict(zip(numbers.tolist(), ranges, strict=True))
    for number, (start, stop) in rows.items():
        steps = frames[start:stop]
        is_in_order = (episodes[start:stop] == number).all() and (steps[1:] > steps[:-1]).all()
        is_inside = steps[0] >= 0 and steps[-1] < lengths.get(number, 0)
        if not (is_in_order and is_inside and steps.dtype.kind in "iu"):
            raise MalformedError(
                f"the rows for episode {number} do not match its steps",
                "Compute the scores again for this dataset",
            )
    return rows

"""Writing the Parquet tables of a LeRobot dataset, which hold every feature but the cameras."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.exporters.lerobot.steps import Steps
from replaytool.fields import Array
from replaytool.sources.decoders.rows import rows_per_block


def table_step_bytes(steps: Steps) -> int:
    """Return about how many bytes one step takes in a table."""
    sizes = [math.prod(feature.shape) for feature in steps.features if not feature.is_camera]
    return 8 * (sum(sizes) + 5)


def write_table(steps: Steps, episodes: range, path: Path) -> Iterator[None]:
    """Write these episodes to one file. This yields after each block, so that it can be stopped."""
    parquet = require("pyarrow.parquet", "lerobot")
    start, stop = steps.starts[[episodes.start, episodes.stop]].tolist()
    size = rows_per_block(table_step_bytes(steps))
    schema = _block(steps, start, start + 1).schema
    with open(path, "wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for first in range(start, stop, size):
            writer.write_table(_block(steps, first, min(first + size, stop)))
            yield


def _block(steps: Steps, start: int, stop: int) -> Any:
    """Return the steps from index `start` to `stop` as an Arrow table."""
    indices = np.arange(start, stop, dtype=np.int64)
    rows = steps.rows_of(indices)
    columns = {f.key: steps.values(f, rows) for f in steps.features if not f.is_camera}
    columns |= steps.index_columns(indices)
    arrow = require("pyarrow", "lerobot")
    return arrow.table({key: _as_arrow(arrow, values) for key, values in columns.items()})


def _as_arrow(arrow: Any, values: Array) -> Any:
    """Return a column as LeRobot types it: a vector has a fixed size, and a matrix nests lists."""
    column = arrow.array(values.reshape(-1))
    if values.ndim == 2:
        return arrow.FixedSizeListArray.from_arrays(column, values.shape[1])
    for size in reversed(values.shape[1:]):
        offsets = np.arange(0, len(column) + 1, size, dtype=np.int32)
        column = arrow.ListArray.from_arrays(offsets, column)
    return column

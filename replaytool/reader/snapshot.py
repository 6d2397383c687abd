"""A store as it was at one commit: its columns, and the tables that describe its episodes."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import damaged
from replaytool.fields import Array, Field
from replaytool.layout import manifest as layout
from replaytool.layout.shards import check_files
from replaytool.reader.columns import Column
from replaytool.reader.mapping import Residency


class Snapshot:
    """Shared by a store and all its subsets. Tables load on first use."""

    def __init__(self, path: Path, max_resident_bytes: int, mmap: bool) -> None:
        self.path = path
        self.max_resident_bytes = max_resident_bytes
        self.mmap = mmap
        self.manifest = manifest = layout.read_manifest(path)
        self.disk_bytes = {
            name: check_files(path, array, manifest.store_id)
            for name, array in manifest.arrays.items()
        }
        columns = self._data_columns()
        self.steps = {name: columns[field.steps] for name, field in manifest.fields.items()}
        self.finals = {
            name: columns[field.final] for name, field in manifest.fields.items() if field.final
        }
        self.ends = self.table(layout.ENDS)
        self.lengths = np.diff(self.ends, prepend=0)
        if self.ends[-1] != manifest.num_steps or self.lengths.min() < 1:
            raise damaged(path / layout.ENDS, "the episode index does not rise to the step count")

    def _data_columns(self) -> dict[str, Column]:
        """Small arrays stay resident; those that do not fit share what is left of the budget."""
        manifest = self.manifest
        paths = [path for f in manifest.fields.values() for path in (f.steps, f.final) if path]
        arrays = sorted((manifest.arrays[path] for path in paths), key=lambda array: array.nbytes)
        raw = [array for array in arrays if not array.compressed]
        budget = self.max_resident_bytes
        room = budget if sum(array.nbytes for array in raw) <= budget else budget * 3 // 4
        resident = set()
        for array in raw:
            if array.nbytes <= room:
                resident.add(array.path)
                room -= array.nbytes
                budget -= array.nbytes
        residency = Residency(budget)
        return {
            array.path: Column(
                self.path,
                array,
                manifest.store_id,
                self.mmap,
                None if array.path in resident else residency,
            )
            for array in arrays
        }

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {
            name: Field(
                name,
                self.steps[name].array.row_shape,
                self.steps[name].dtype,
                self.lines(field.categories) if field.categories else None,
            )
            for name, field in self.manifest.fields.items()
        }

    @cached_property
    def returns(self) -> Array:
        return self.table(layout.RETURNS)

    @cached_property
    def endings(self) -> Array:
        return self.table(layout.ENDINGS)

    @cached_property
    def has_final(self) -> Array:
        return self.table(layout.HAS_FINAL)

    @cached_property
    def ids(self) -> list[str]:
        return self.lines(layout.IDS)

    def metadata(self, episode: int) -> dict[str, Any]:
        ends = self._metadata_ends
        start = int(ends[episode - 1]) if episode else 0
        column = self._metadata_column
        if not 0 <= start < ends[episode] <= column.array.rows:
            raise damaged(self.path / layout.METADATA_ENDS, "it points outside the metadata")
        return dict(self._parse(layout.EPISODE_METADATA, column.copy(start, int(ends[episode])))[0])

    @cached_property
    def _metadata_ends(self) -> Array:
        return self.table(layout.METADATA_ENDS)

    @cached_property
    def _metadata_column(self) -> Column:
        return self._plain_column(layout.EPISODE_METADATA)

    def table(self, path: str) -> Array:
        column = self._plain_column(path)
        return column.copy(0, column.array.rows)

    def lines(self, path: str) -> list[Any]:
        return self._parse(path, self.table(path))

    def _plain_column(self, path: str) -> Column:
        return Column(self.path, self.manifest.arrays[path], self.manifest.store_id)

    def _parse(self, path: str, text: Array) -> list[Any]:
        try:
            return layout.parse_lines(text.tobytes())
        except ValueError as error:
            raise damaged(self.path / path, "not valid JSON lines") from error

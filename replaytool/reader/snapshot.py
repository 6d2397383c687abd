"""A store as it was at one commit: its columns, and the tables that describe its episodes."""

from pathlib import Path
from typing import Any

from replaytool.errors import damaged_store
from replaytool.fields import Field
from replaytool.layout import manifest as layout
from replaytool.layout.shards import check_files
from replaytool.layout.tables import Tables, parse_lines
from replaytool.lazy import cached
from replaytool.reader.columns import Column
from replaytool.reader.memory_map import Residency


class Snapshot:
    """Shared by a store and all its subsets. Tables load on first use."""

    def __init__(self, path: Path, max_resident_bytes: int, mmap: bool, threads: int = 1) -> None:
        self.path = path
        self.max_resident_bytes = max_resident_bytes
        self.mmap = mmap
        self.threads = threads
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
        self.tables = Tables(path, manifest)

    def _data_columns(self) -> dict[str, Column]:
        """Small arrays stay resident; those that do not fit share what is left of the budget."""
        manifest = self.manifest
        paths = [path for f in manifest.fields.values() for path in (f.steps, f.final) if path]
        arrays = sorted((manifest.arrays[path] for path in paths), key=lambda array: array.nbytes)
        raw = [array for array in arrays if array.codec.is_plain]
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
                self.threads,
            )
            for array in arrays
        }

    @cached
    def fields(self) -> dict[str, Field]:
        return {
            name: Field(
                name,
                self.steps[name].array.row_shape,
                self.steps[name].dtype,
                self.tables.lines(field.categories) if field.categories else None,
                str(self.steps[name].array.codec),
                list(names) if (names := self.tables.description.names.get(name)) else None,
            )
            for name, field in self.manifest.fields.items()
            if name in self.steps
        }

    def forget_fields(self, kept: int) -> None:
        """Be as the store was when it had this many. Only for a snapshot that is not yet used."""
        for name in self.tables.added_fields[::-1][: len(self.steps) - kept]:
            del self.steps[name]
            self.finals.pop(name, None)

    def metadata(self, episode: int) -> dict[str, Any]:
        ends, column = self.tables.metadata_ends, self._metadata_column
        start, stop = int(ends[episode - 1]) if episode else 0, int(ends[episode])
        if not 0 <= start < stop <= column.array.rows:
            raise damaged_store(self.path / layout.METADATA_ENDS, "it points outside the metadata")
        return dict(parse_lines(self.path / layout.EPISODE_METADATA, column.copy(start, stop))[0])

    @cached
    def _metadata_column(self) -> Column:
        array = self.manifest.arrays[layout.EPISODE_METADATA]
        return Column(self.path, array, self.manifest.store_id)

"""`Snapshot`, the open files of a store as they were when `open_store` was called.

A snapshot reads the store's manifest (the list of its fields and arrays), checks the arrays' files,
and makes a `Column` to read each array. It does not see episodes that are appended later. A store
and all its subsets share one snapshot, and therefore one memory budget.
"""

from pathlib import Path
from typing import Any

from replaytool.errors import damaged_store
from replaytool.fields import Field
from replaytool.layout import manifest as layout
from replaytool.layout.folders import open_folder
from replaytool.layout.tables import Tables, parse_lines
from replaytool.lazy import cached
from replaytool.reader.columns import Column
from replaytool.reader.memory_map import Residency
from replaytool.reader.remote_columns import RemoteColumn
from replaytool.urls import Location, Url


class Snapshot:
    """The columns and episode tables of a store, as they were when it was opened.

    `steps` has a column for each stored field, with a row for each step. `finals` has a column for
    each observation field, with a row for each episode's final observation. `tables` has the
    episodes' lengths, ids and so on, and loads each on first use. `arguments` are what opens the
    store again in the same way.
    """

    def __init__(
        self,
        path: Location,
        max_resident_bytes: int,
        mmap: bool,
        threads: int = 1,
        cache_dir: str | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.path = path
        self.max_resident_bytes = max_resident_bytes
        self.threads = threads
        self.mmap = mmap
        self.arguments: tuple[Any, ...] = (str(path), max_resident_bytes, mmap, threads)
        self._column_type: type[Column] = Column
        if isinstance(path, Url):
            self.arguments = (path, max_resident_bytes, mmap, threads, cache_dir, cache_bytes)
            self._column_type = RemoteColumn
        self.folder = folder = open_folder(
            path, Path(cache_dir) if cache_dir else None, cache_bytes
        )
        folder.check_sizes()
        self.manifest = manifest = folder.manifest
        columns = self._data_columns()
        self.steps = {name: columns[field.steps] for name, field in manifest.fields.items()}
        self.finals = {
            name: columns[field.final] for name, field in manifest.fields.items() if field.final
        }
        self.tables = Tables(path, manifest, folder.open)

    def _data_columns(self) -> dict[str, Column]:
        """Return a column for each array of the fields, by its path, within the memory budget.

        If all the uncompressed arrays fit in the budget, they may all stay in memory. Otherwise the
        smallest may, in up to three quarters of it, and the others share what is left.
        """
        manifest = self.manifest
        paths = [
            path
            for field in manifest.fields.values()
            for path in (field.steps, field.final)
            if path
        ]
        arrays = sorted((manifest.arrays[path] for path in paths), key=lambda array: array.nbytes)
        uncompressed = [array for array in arrays if array.codec.is_plain]
        budget = self.max_resident_bytes
        all_fit = sum(array.nbytes for array in uncompressed) <= budget
        limit = budget if all_fit else budget * 3 // 4
        resident = set()
        resident_bytes = 0
        for array in uncompressed:
            if resident_bytes + array.nbytes <= limit:
                resident.add(array.path)
                resident_bytes += array.nbytes
        residency = Residency(budget - resident_bytes)
        return {
            array.path: self._column_type(
                self.folder,
                array,
                self.mmap,
                None if array.path in resident else residency,
                self.threads,
            )
            for array in arrays
        }

    @cached
    def fields(self) -> dict[str, Field]:
        """The public description of each stored field, by name."""
        fields = {}
        for name, column in self.steps.items():
            categories_path = self.manifest.fields[name].categories
            categories = self.tables.lines(categories_path) if categories_path else None
            names = self.tables.description.names.get(name)
            fields[name] = Field(
                name,
                column.array.row_shape,
                column.dtype,
                categories,
                str(column.array.codec),
                list(names) if names else None,
            )
        return fields

    def forget_fields(self, kept: int) -> None:
        """Hide the fields that `add_field` added last, so that only `kept` fields remain.

        This must be called before the snapshot is used.
        """
        newest_first = self.tables.added_fields[::-1]
        for name in newest_first[: len(self.steps) - kept]:
            del self.steps[name]
            self.finals.pop(name, None)

    def metadata(self, episode: int) -> dict[str, Any]:
        """Return the metadata of the episode that has this number on disk."""
        ends = self.tables.metadata_ends
        column = self._metadata_column
        start = int(ends[episode - 1]) if episode else 0
        stop = int(ends[episode])
        if not 0 <= start < stop <= column.array.rows:
            raise damaged_store(
                self.path / layout.METADATA_ENDS,
                f"the array is damaged, because its entry for episode {episode} points outside "
                "the metadata",
            )
        return dict(parse_lines(self.path / layout.EPISODE_METADATA, column.copy(start, stop))[0])

    @cached
    def _metadata_column(self) -> Column:
        array = self.manifest.arrays[layout.EPISODE_METADATA]
        return self._column_type(self.folder, array)

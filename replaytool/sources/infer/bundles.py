"""Grouping a source's files into bundles, each of which is read as one set of arrays.

A bundle is usually a single file. It can also be a Zarr group, or several files that are each named
after one array, such as `obs.npy` and `actions.npy`. Image files beside a bundle may join it as an
array of frames. `detect` turns bundles into tasks, and `preview` describes them.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from replaytool.sources.base import Note, Options
from replaytool.sources.containers import CONTAINERS, NPY, NPZ, arrays, pictures
from replaytool.sources.containers.base import Container, Contents
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import side_by_side
from replaytool.sources.errors import blaming
from replaytool.sources.files import File, files_under, natural_key
from replaytool.sources.infer import names
from replaytool.sources.infer.reader import read_hints
from replaytool.sources.lookalikes import family_of
from replaytool.sources.recipe.fields import mapped_names
from replaytool.sources.recipe.options import mapping_of
from replaytool.sources.recipe.roles import Role

_FRAME_NUMBER = re.compile(r"(frame|image|img|step)(_?(id|idx|index|no|num|number))?", re.I)
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup")


@dataclass(frozen=True)
class Bundle:
    """Files that are read together as one set of named arrays.

    Attributes:
        stem: The start of the ids of its episodes.
        members: Its files, each under the name that it gives to its arrays. A single file has the
            name "", and the files of a Zarr group have their relative paths.
        container: The type of its files, or None for a Zarr group.
        series: The series of numbered images beside it, each as its files by number.
        named: For each column of image paths, the file that each row refers to.
    """

    stem: str
    members: Mapping[str, File]
    container: Container | None
    series: Mapping[str, dict[int, File]] = field(default_factory=dict)
    named: Mapping[str, list[File]] = field(default_factory=dict)

    @property
    def file(self) -> File:
        """The first file, which stands for the whole bundle in messages."""
        return next(iter(self.members.values()))

    @property
    def files(self) -> list[File]:
        """Every file that is read, including the images."""
        numbered = (file for by_number in self.series.values() for file in by_number.values())
        named = {id(file): file for column in self.named.values() for file in column}
        return [*self.members.values(), *numbered, *named.values()]

    @property
    def num_bytes(self) -> int:
        """The size of its files, without the images."""
        return sum(file.size for file in self.members.values())

    @property
    def family(self) -> tuple[str, str]:
        """A key shared by files whose names differ only in numbers or hashes, as one loop's do."""
        return family_of(self.stem), self.file.suffix

    @contextmanager
    def open(
        self, options: Options, is_preview: bool = False, checks_paths: bool = True
    ) -> Iterator[Contents]:
        """Open the files, and give all their arrays. Errors in the block name the first file.

        With `is_preview`, a table may be cut to its first rows. Otherwise, with `checks_paths`,
        step data that is a column of image paths is an error unless `named` has its files.
        """
        hints = read_hints(options, is_preview)
        checks_paths = checks_paths and not is_preview
        with ExitStack() as stack:
            contents = Contents()
            if self.container is None:
                contents = arrays.zarr_contents(self.members, options.switch("missing_chunks"))
            else:
                for name, file in self.members.items():
                    opened = stack.enter_context(
                        self.container.open(file, hints._replace(name=name))
                    )
                    contents.add_notes(opened.notes)
                    # `--map` may name an array that has the name of its file.
                    is_own_name = len(self.members) == 1 and name in opened
                    contents.update(opened if is_own_name else _named_after_file(name, opened))
            with blaming(self.file):
                self._add_series(contents, options.keeps_jpeg)
                for key, rows in contents.items():
                    if key in self.named:
                        files = self.named[key]
                        contents[key] = pictures.image_rows(key, files, options.keeps_jpeg)
                    elif checks_paths and hints.is_step_data(key) and pictures.holds_paths(rows):
                        # With no files to choose from, this raises an error that names the image.
                        pictures.resolve_paths(key, rows, self.file.folder, {})
                yield contents

    def _add_series(self, contents: Contents, is_lazy: bool) -> None:
        """Add each series of images to the arrays, unless it is too short or its name is taken."""
        num_steps = max(map(length_of, contents.values()), default=0)
        for name, numbered in self.series.items():
            if 2 * len(numbered) <= num_steps:  # they are probably plots or screenshots
                text = (
                    f"The numbered images {quoted(name)} were left out, because there are too few "
                    "of them to be one for each step"
                )
                contents.add_notes([Note(text, code="too-few-images")])
            elif name in contents:
                text = (
                    f"The numbered images {quoted(name)} were left out, because an array has the "
                    "same name. To keep both, rename one of them"
                )
                contents.add_notes([Note(text, code="image-name-taken")])
            else:
                contents[name] = _series_as_rows(name, numbered, contents, is_lazy)


def _series_as_rows(
    name: str, numbered: dict[int, File], contents: Contents, is_lazy: bool
) -> Rows:
    """Return a series' images. If a column of frame numbers skips some, it chooses them."""
    for key, rows in contents.items():
        if _FRAME_NUMBER.fullmatch(key) and rows.dtype.kind in "iu" and len(rows.shape) == 1:
            numbers = rows[:].tolist()
            gaps = [after - before for before, after in itertools.pairwise(numbers)]
            if gaps and min(gaps) > 0 and max(gaps) > 1 and numbered.keys() >= set(numbers):
                return pictures.image_rows(name, [numbered[number] for number in numbers], is_lazy)
    return pictures.series_rows(name, numbered, is_lazy)


def _named_after_file(name: str, opened: Contents) -> Mapping[str, Rows]:
    """Return the arrays of a file such as `obs.csv` under that file's name, here `obs`.

    A single array takes the name itself, and unnamed columns are joined into one array.
    """
    if not name:
        return opened
    if list(opened) == ["0"] or all(len(rows.shape) == 1 for rows in opened.values()):
        columns = list(opened.values())
        if len(columns) == 1 and next(iter(opened))[0] != "#":
            return {name: columns[0]}
        if all(key.isdigit() for key in opened):
            return {name: side_by_side(columns)}
    return {f"{name}/{key}": rows for key, rows in opened.items()}


def unlisted_bundles(
    container: Container, files: Sequence[File], options: Options
) -> Iterator[Bundle]:
    """Yield bundles of this type for the files whose suffix is not that of any known type."""
    unlisted = (
        file
        for file in files
        if file.suffix not in pictures.SUFFIXES and not any(each.holds(file) for each in CONTAINERS)
    )
    return _grouped(container, unlisted, options)


def _stem(file: File) -> str:
    """Return a file's name without its suffix, or without both suffixes if it is compressed."""
    is_compressed = any(file.suffix in container.compressions for container in CONTAINERS)
    return file.stem.removesuffix(PurePosixPath(file.stem).suffix) if is_compressed else file.stem


def bundles(container: Container, files: Sequence[File], options: Options) -> Iterator[Bundle]:
    """Yield a bundle for each set of one-array files of this type, and for each other such file."""
    return _grouped(container, filter(container.holds, files), options)


def _grouped(container: Container, files: Iterable[File], options: Options) -> Iterator[Bundle]:
    by_folder: dict[PurePosixPath, list[File]] = defaultdict(list)
    for file in files:
        by_folder[file.folder].append(file)
    mapped = mapped_names(mapping_of(options))
    for folder, remaining in by_folder.items():
        by_name = {_stem(file).rpartition("/")[2]: file for file in remaining}
        # A recipe names every array, so one of them may have the name of its file by chance.
        heads = {name.partition("/")[0].partition("[")[0] for name in mapped if "," not in name}
        is_chance = len(heads & by_name.keys()) == 1 < len(heads)
        file_names = set() if options.recipe and is_chance else mapped
        if len(heads & by_name.keys()) > 1:
            file_names = file_names | heads  # as in `states/x` and `inputs/y`
        file_sets = {} if container is NPZ else _find_file_sets(by_name, file_names, container)
        for prefix, members in file_sets.items():
            stem = remaining[0].name.rpartition("/")[0] or folder.name
            yield Bundle(f"{stem}/{prefix}" if prefix else stem, members, container)
            remaining = [file for file in remaining if file not in members.values()]
        yield from (Bundle(_stem(file), {"": file}, container) for file in remaining)


def _find_file_sets(
    by_name: Mapping[str, File], mapped: set[str], container: Container
) -> dict[str, dict[str, File]]:
    """Return the sets of files in one folder that are each named after an array.

    Several sets can share a folder if they differ by a prefix, as `train_obs.npy` and
    `test_obs.npy` do. The result is keyed by that prefix, or by "" if there is only one set.
    """
    by_prefix: dict[str, dict[str, File]] = defaultdict(dict)
    for name, file in by_name.items():
        tails = (name[match.end() :] for match in re.finditer(r"^|[-_ .]", name))
        array_name = next(filter(names.is_exact, tails), name)
        by_prefix[name.removesuffix(array_name).rstrip("-_ .")][array_name] = file
    complete = {
        prefix: members
        for prefix, members in by_prefix.items()
        if prefix and _is_file_set(members, set(), are_npy=False)
    }
    names_a_file = any(name.partition("/")[0] in by_name for name in mapped)
    if len(complete) > 1 and not names_a_file:
        return complete
    if complete and not names_a_file:
        [members] = complete.values()
        others = {name: file for name, file in by_name.items() if file not in members.values()}
        by_name = others | members
    are_npy = container is NPY
    if not _is_file_set(by_name, mapped, are_npy):
        return {}
    names_to_keep = [name for name in by_name if are_npy or name in mapped or _role(name)]
    return {"": {name: by_name[name] for name in names_to_keep}}


def _is_file_set(by_name: Mapping[str, File], mapped: set[str], are_npy: bool) -> bool:
    """Return whether these files hold actions and observations, or a name that `--map` mentions.

    An npy file of actions needs no file of observations, because those may be images.
    """
    if not mapped.isdisjoint(by_name):
        return True
    roles = set(map(_role, by_name))
    actions_suffice = are_npy and (len(roles) > 1 or "action" in by_name or "actions" in by_name)
    return Role.ACTION in roles and (actions_suffice or bool(roles & {Role.OBSERVATION, Role.VIEW}))


def _role(name: str) -> Role | None:
    """Return the role that a file's name suggests, ignoring a number at either end."""
    unnumbered = re.sub(r"[-_ ]?\d+$|^\d+[-_ ]", "", name)
    return names.role_of(name) or names.role_of(unnumbered)


def zarr_bundles(files: Sequence[File]) -> Iterator[Bundle]:
    """Yield a bundle for each Zarr group that is not inside another."""
    nodes = {file.folder for file in files if file.location.name in _ZARR_METADATA_FILES}
    roots = [folder for folder in nodes if nodes.isdisjoint(folder.parents)]
    by_root = files_under(roots, files)
    for root in sorted(by_root, key=lambda folder: natural_key(str(folder))):
        members = by_root[root]
        first = next(name for name in _ZARR_METADATA_FILES if name in members)
        stem = members[first].name.rpartition("/")[0] or root.name
        yield Bundle(stem.removesuffix(".zarr"), {first: members[first]} | members, None)


class Pictures:
    """All the image files of a source, indexed so that each bundle can find its own."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = [file for file in files if file.suffix in pictures.SUFFIXES]
        self.by_location = {file.location: file for file in self.files}
        self._by_folder: dict[PurePosixPath, list[File]] = defaultdict(list)
        for file in self.files:
            for folder in (file.folder, file.folder.parent):
                self._by_folder[folder].append(file)

    def attach_series(self, bundle: Bundle, is_alone: bool) -> Bundle:
        """Return the bundle with the numbered images that belong to it.

        A bundle that `is_alone` in its folder gets those of that folder and its direct subfolders.
        Otherwise they must be in a folder named after it, such as `run1/` beside `run1.csv`.
        """
        folder = bundle.file.folder if is_alone else bundle.file.location.with_suffix("")
        return replace(bundle, series=pictures.find_series(folder, self._by_folder.get(folder, ())))

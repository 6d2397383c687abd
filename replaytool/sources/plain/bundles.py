"""Which files make one replay: a single one, or one for each array, and the images beside them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from replaytool.sources.base import Note, Options
from replaytool.sources.containers import NPY, NPZ, arrays, pictures
from replaytool.sources.containers.base import Container, Contents
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import side_by_side
from replaytool.sources.errors import blaming
from replaytool.sources.files import File, files_under, natural_key
from replaytool.sources.plain import names
from replaytool.sources.plain.labels import mapped_names
from replaytool.sources.plain.reader import read_hints

_FRAME_NUMBER = re.compile(r"(frame|image|img|step)(_?(id|idx|index|no|num|number))?", re.I)
_ZARR_NODES = ("zarr.json", ".zgroup")


@dataclass(frozen=True)
class Bundle:
    """`members` are its files, by the name that each gives its arrays.

    With no `container`, they are those of a Zarr group. `series` are folders of numbered images,
    and `named` has, for each column of paths, the image of each row.
    """

    stem: str
    members: Mapping[str, File]
    container: Container | None
    series: Mapping[str, dict[int, File]] = field(default_factory=dict)
    named: Mapping[str, list[File]] = field(default_factory=dict)

    @property
    def file(self) -> File:
        return next(iter(self.members.values()))

    @property
    def files(self) -> list[File]:
        numbered = (file for own in self.series.values() for file in own.values())
        named = {id(file): file for own in self.named.values() for file in own}
        return [*self.members.values(), *numbered, *named.values()]

    @property
    def family(self) -> tuple[str, str]:
        """Equal for files that one loop wrote."""
        return re.sub(r"[0-9a-f-]{16,}|\d+", "0", self.stem), self.file.suffix

    @contextmanager
    def open(
        self, options: Options, is_glance: bool = False, follows_paths: bool = True
    ) -> Iterator[Contents]:
        """Whatever goes wrong inside the block is reported against its first file."""
        wanted, follows_paths = read_hints(options, is_glance), follows_paths and not is_glance
        with ExitStack() as stack:
            contents = Contents()
            if self.container is None:
                contents = arrays.zarr_contents(self.members, options.switch("missing_chunks"))
            else:
                for name, file in self.members.items():
                    own = wanted._replace(name=name)
                    opened = stack.enter_context(self.container.open(file, own))
                    contents.noting(opened.notes).update(_under(name, opened))
            with blaming(self.file):
                self._add_series(contents, options.keeps_jpeg)
                for key, rows in contents.items():
                    if key in self.named:
                        contents[key] = pictures.picture_rows(
                            key, self.named[key], options.keeps_jpeg
                        )
                    elif follows_paths and wanted.is_step_data(key) and pictures.holds_paths(rows):
                        # With no files to choose from, this raises an error that names the image.
                        pictures.named_files(key, rows, self.file.folder, {})
                yield contents

    def _add_series(self, contents: Contents, is_lazy: bool) -> None:
        """Far fewer images than steps are plots or screenshots."""
        steps = max(map(length_of, contents.values()), default=0)
        for name, numbered in self.series.items():
            if 2 * len(numbered) > steps and name not in contents:
                contents[name] = _pictures(name, numbered, contents, is_lazy)
            else:
                contents.noting([Note(f"Images in {name!r} left out, as they are not one a step")])


def _pictures(name: str, numbered: dict[int, File], contents: Contents, is_lazy: bool) -> Rows:
    """A column of frame numbers that skips some says which images belong to the steps."""
    for key, rows in contents.items():
        if _FRAME_NUMBER.fullmatch(key) and rows.dtype.kind in "iu" and len(rows.shape) == 1:
            numbers = rows[:].tolist()
            gaps = [after - before for before, after in itertools.pairwise(numbers)]
            if gaps and min(gaps) > 0 and max(gaps) > 1 and numbered.keys() >= set(numbers):
                return pictures.picture_rows(name, [numbered[n] for n in numbers], is_lazy)
    return pictures.series_rows(name, numbered, is_lazy)


def _under(name: str, opened: Contents) -> Mapping[str, Rows]:
    """A file that is named for what it holds. The columns of such a table are one array."""
    if not name:
        return opened
    if list(opened) == ["0"] or all(len(rows.shape) == 1 for rows in opened.values()):
        columns = list(opened.values())
        if len(columns) == 1 and next(iter(opened))[0] != "#":
            return {name: columns[0]}
        if all(key.isdigit() for key in opened):
            return {name: side_by_side(columns)}
    return {f"{name}/{key}": rows for key, rows in opened.items()}


def _stem(file: File) -> str:
    is_packed = file.suffix in (".gz", ".gzip")
    return file.stem.removesuffix(PurePosixPath(file.stem).suffix) if is_packed else file.stem


def bundles(container: Container, files: Sequence[File], options: Options) -> Iterator[Bundle]:
    by_folder: dict[PurePosixPath, list[File]] = defaultdict(list)
    for file in filter(container.holds, files):
        by_folder[file.folder].append(file)
    asked = mapped_names(options.map)
    for folder, own in by_folder.items():
        named = {_stem(file).rpartition("/")[2]: file for file in own}
        sets = {} if container is NPZ else _sets(named, asked, container)
        for prefix, members in sets.items():
            stem = own[0].name.rpartition("/")[0] or folder.name
            yield Bundle(f"{stem}/{prefix}" if prefix else stem, members, container)
            own = [file for file in own if file not in members.values()]
        yield from (Bundle(_stem(file), {"": file}, container) for file in own)


def _sets(
    named: Mapping[str, File], asked: set[str], container: Container
) -> dict[str, dict[str, File]]:
    """The files that are named for their arrays. Sets that lie together differ by a prefix."""
    groups: dict[str, dict[str, File]] = defaultdict(dict)
    for name, file in named.items():
        tails = (name[match.end() :] for match in re.finditer(r"^|[-_ .]", name))
        tail = next(filter(names.is_exact, tails), name)
        groups[name.removesuffix(tail).rstrip("-_ .")][tail] = file
    whole = {key: own for key, own in groups.items() if key and _is_set(own, set(), False)}
    if len(whole) > 1 and not asked:
        return whole
    if whole and not asked:
        [own] = whole.values()
        named = {name: file for name, file in named.items() if file not in own.values()} | own
    if not _is_set(named, asked, container is NPY):
        return {}
    return {"": {k: file for k, file in named.items() if _role(k, asked) or container is NPY}}


def _is_set(named: Mapping[str, File], asked: set[str], are_arrays: bool) -> bool:
    """An array of actions needs no more, as its observations may be images."""
    roles = {_role(name, asked) for name in named}
    is_alone = are_arrays and (len(roles) > 1 or any(map(re.compile("actions?").fullmatch, named)))
    return "asked" in roles or (
        "action" in roles and (is_alone or bool(roles & {"observation", "view"}))
    )


def _role(name: str, asked: set[str]) -> str | None:
    unnumbered = re.sub(r"[-_ ]?\d+$|^\d+[-_ ]", "", name)
    return "asked" if name in asked else names.role_of(name) or names.role_of(unnumbered)


def zarr_bundles(files: Sequence[File]) -> Iterator[Bundle]:
    nodes = {file.folder for file in files if file.location.name in _ZARR_NODES}
    roots = [folder for folder in nodes if nodes.isdisjoint(folder.parents)]
    for root, own in sorted(
        files_under(roots, files).items(), key=lambda p: natural_key(str(p[0]))
    ):
        first = next(name for name in _ZARR_NODES if name in own)
        stem = own[first].name.rpartition("/")[0] or root.name
        yield Bundle(stem.removesuffix(".zarr"), {first: own[first]} | own, None)


class Pictures:
    """The images of a source, to be given to the replays that they belong to."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = [file for file in files if file.suffix in pictures.SUFFIXES]
        self.known = {file.location: file for file in self.files}
        self._by_folder: dict[PurePosixPath, list[File]] = defaultdict(list)
        for file in self.files:
            for folder in (file.folder, file.folder.parent):
                self._by_folder[folder].append(file)

    def beside(self, bundle: Bundle, is_alone: bool) -> Bundle:
        """With the numbered images of its folder, or of a folder that has its name."""
        folder = bundle.file.folder if is_alone else bundle.file.location.with_suffix("")
        return replace(bundle, series=pictures.series(folder, self._by_folder.get(folder, ())))

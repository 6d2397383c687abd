"""Exporting a store as a LeRobot dataset, version 3.0 or 2.1, or as a link that holds no data.

LeRobot is not imported. `plan` and `features` decide what LeRobot is to see, and `steps` reads the
store in those terms. `files` writes the `tables` and the `videos`, `meta` describes them, and
`link` stands in for them.
"""

from collections.abc import Generator, Iterator, Mapping
from functools import partial

from replaytool.errors import ArgumentError, require
from replaytool.exporters.base import FolderExporter, FolderRequest
from replaytool.exporters.lerobot.features import JOINED_KEYS
from replaytool.exporters.lerobot.files import plan_runs, write_runs
from replaytool.exporters.lerobot.link import write_link
from replaytool.exporters.lerobot.meta import write_meta
from replaytool.exporters.lerobot.plan import plan_steps
from replaytool.exporters.lerobot.videos import DEFAULT_CRF, Encoding, choose_encoding
from replaytool.sources.base import Note
from replaytool.wording import list_some, short_repr

_OPTIONS: dict[str, list[str]] = {
    "version": ["3.0", "2.1"],
    "data": ["files", "link"],
    "frames": ["encode", "copy"],
    **{name: [] for name in ("crf", "fps", "task", "task_field", *JOINED_KEYS)},
}
_MAX_CRF = 51


def write(request: FolderRequest) -> Generator[int | Note, None, None]:
    """Write the dataset, and yield the number of steps in each episode, and notes."""
    options = request.options
    _check_options(options)
    require("pyarrow.parquet", "lerobot")
    version = options.get("version", "3.0")
    steps, notes = plan_steps(request.store, options)
    yield from notes
    if options.get("data") == "link":
        write_meta(steps, request.folder, version, None, {})
        write_link(steps, request.folder, request.final_folder)
        text = (
            "The dataset is a link to the store, so keep the store as it is. Train with "
            "--dataset.discover_packages_path=replaytool.compat.lerobot"
        )
        yield Note(text, code="lerobot-export-link")
        yield from steps.index.lengths.tolist()
        return
    is_copy = options.get("frames") == "copy"
    crf = int(options.get("crf", DEFAULT_CRF))
    columns = steps.index.snapshot.steps
    encodings = {
        camera.key: choose_encoding(camera, columns[camera.fields[0]], is_copy, crf)
        for camera in steps.cameras
    }
    yield from _video_notes(encodings, is_copy)
    runs = plan_runs(steps, version, request.jobs)
    describe = partial(write_meta, steps, request.folder, version, runs, encodings)
    yield from write_runs(steps, request.folder, version, runs, encodings, request.jobs, describe)


def _check_options(options: Mapping[str, str]) -> None:
    """Refuse an option that another one would leave without effect, and a bad `crf`."""
    conflicts = []
    if options.get("data") == "link":
        conflicts += [("data=link", name) for name in ("frames", "crf") if name in options]
        if options.get("version") == "2.1":
            conflicts.append(("data=link", "version=2.1"))
    if options.get("frames") == "copy" and "crf" in options:
        conflicts.append(("frames=copy", "crf"))
    if conflicts:
        first, second = conflicts[0]
        raise ArgumentError(
            f"--option {first} cannot be combined with --option {second}",
            remedy="Pass only one of them",
        )
    if options.get("crf", "0") not in map(str, range(_MAX_CRF + 1)):
        raise ArgumentError(
            f"--option crf cannot be {short_repr(options['crf'])}",
            remedy=f"Pass an integer from 0, the best quality, to {_MAX_CRF}",
        )


def _video_notes(encodings: Mapping[str, Encoding], is_copy: bool) -> Iterator[Note]:
    if not encodings:
        return
    if is_copy:
        text = "The frames were kept as they are. LeRobot reads such videos, but browsers do not"
        yield Note(text, code="lerobot-export-copied-frames")
        return
    text = (
        "The frames were encoded as H.264, which changes them slightly. To avoid that, pass "
        "--option frames=copy"
    )
    yield Note(text, code="lerobot-export-encoded-frames")
    if odd := [
        short_repr(key) for key, each in encodings.items() if each.pixel_format != "yuv420p"
    ]:
        text = (
            f"Some browsers cannot play {list_some(odd)}, whose height or width is odd. To avoid "
            "that, convert the store with --crop or --resize first"
        )
        yield Note(text, warning=True, code="lerobot-export-odd-size")


EXPORTER = FolderExporter(_OPTIONS, write)

"""The file that makes a LeRobot dataset a link to a store, with no data of its own.

`meta/replaytool.json` says where the store is, which state of it the link describes, and which of
its episodes and fields LeRobot is to see. `compat.lerobot` reads the steps.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from replaytool.errors import DamagedStoreError, NotFoundError, reporting_path_errors
from replaytool.exporters.lerobot.features import Feature
from replaytool.exporters.lerobot.meta import write_json
from replaytool.exporters.lerobot.steps import Steps, Tasks
from replaytool.reader.index import index_of
from replaytool.reader.store import open_store
from replaytool.sources.formats.lerobot import LINK
from replaytool.urls import Url, is_url

_LINK_AGAIN = "replaytool export STORE OUT --format lerobot --option data=link --overwrite"


def write_link(steps: Steps, folder: Path, final_folder: Path) -> None:
    """Write the link into `folder`, which will be renamed to `final_folder`."""
    paths = [str(steps.store.path)]
    with suppress(ValueError):  # there is no relative path to a URL, or to another drive
        paths.insert(0, Path(os.path.relpath(steps.store.path, final_folder)).as_posix())
    link = {
        "store_paths": paths,
        "store_checksum": steps.index.snapshot.manifest.checksum,
        "fps": steps.fps,
        "features": [feature._asdict() for feature in steps.features],
        "tasks": steps.tasks._asdict(),
        "episodes": steps.index.numbers.tolist(),
    }
    write_json(folder / LINK, link)


@reporting_path_errors()
def open_link(folder: Path) -> Steps:
    """Return the steps that a link stands for, after checking that its store has not changed.

    The store is found if the link was moved together with it, or if it is still where it was.
    """
    path = folder / LINK
    try:
        link = json.loads(path.read_bytes())
        places = [
            Url.parse(place) if is_url(place) else (folder / place).resolve()
            for place in link["store_paths"]
        ]
        features = [Feature(**feature) for feature in link["features"]]
        tasks = Tasks(**link["tasks"])
        checksum, episodes, fps = link["store_checksum"], link["episodes"], link["fps"]
    except (FileNotFoundError, LookupError, TypeError, ValueError) as error:
        raise DamagedStoreError(
            f"{path}: the file is missing or damaged", remedy=f"Make it again with `{_LINK_AGAIN}`"
        ) from error
    existing = [place for place in places if isinstance(place, Url) or place.exists()]
    if not existing:
        raise NotFoundError(
            f"{folder}: the dataset is a link to the store {places[-1]}, which is no longer there",
            remedy=f"Put the store back, or link to its new place with `{_LINK_AGAIN}`",
        )
    for place in existing:
        store = open_store(place)
        if index_of(store).snapshot.manifest.checksum == checksum:
            return Steps(store.select(episodes), features, tasks, fps)
    raise DamagedStoreError(
        f"{folder}: the store {existing[0]} has changed since this link was made, so the link's "
        "episodes and statistics no longer describe it",
        remedy=f"Make the link again with `{_LINK_AGAIN}`",
    )

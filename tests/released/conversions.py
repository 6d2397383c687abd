"""A digest of the store that each test layout, built example and corpus file converts to.

    PYTHONPATH=tests:tests/sources python -m released.conversions CORPUS NEW_FILE.json

`test_released_conversions.py` checks the result. A digest leaves out the store's history, so that
messages can be reworded.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from builders import BUILDERS
from layouts import CONTAINERS, SPELLINGS, walks
from released.values import digest

from replaytool import ReplayError, convert, open_store

LAYOUTS = {
    f"{name}, {layout}": (name, layout)
    for name, (layouts, _) in CONTAINERS.items()
    for layout in layouts
}
EXAMPLES = {f"{format}, {variant}": build for (format, variant), build in BUILDERS.items()}


def store_digest(path, lossy=()):
    """Return a digest of everything in a store, apart from the values of the `lossy` fields."""
    store = open_store(path)
    fields = [[field, field.codec, field.names] for field in store.fields.values()]
    names = [name for name in store.fields if name not in lossy]
    episodes = []
    for episode in store.episodes:
        final = episode.final_observation
        facts = [episode.id, episode.ending, episode.total_reward, episode.metadata]
        facts.append(final and [final[name] for name in names if name in final])
        episodes.append([*facts, *(episode[name] for name in names)])
    return digest([store.fps, store.metadata, fields, episodes])


def layout_digest(case, folder):
    name, layout = LAYOUTS[case]
    layouts, save = CONTAINERS[name]
    spelling = random.Random(case).choice(SPELLINGS)
    save(folder / name, layouts[layout](spelling, walks([7, 4, 9, 5], 0)))
    convert(folder / name, folder / "out.zarr")
    return store_digest(folder / "out.zarr")


def example_digest(case, folder):
    """Leave out the videos, since they are encoded by whichever FFmpeg is installed."""
    (folder / "source").mkdir()
    readings = EXAMPLES[case](folder / "source")
    convert(folder / "source", folder / "out.zarr")
    return store_digest(folder / "out.zarr", readings[0].videos)


def corpus_digest(source, folder):
    """Skip bad episodes, since some of the real datasets are partial downloads."""
    convert(source, folder / "out.zarr", skip_bad=True)
    return store_digest(folder / "out.zarr")


def in_a_new_folder(function, case):
    with tempfile.TemporaryDirectory() as folder:
        return function(case, Path(folder))


def corpus_digests(corpus, sources):
    """Yield each source's digest. A folder that does not convert as a whole is tried in parts."""
    for source in sorted(sources):
        try:
            yield source.relative_to(corpus).as_posix(), in_a_new_folder(corpus_digest, source)
        except ReplayError:
            yield from corpus_digests(corpus, source.iterdir() if source.is_dir() else [])


def record(corpus):
    return {
        "layouts": {case: in_a_new_folder(layout_digest, case) for case in LAYOUTS},
        "examples": {case: in_a_new_folder(example_digest, case) for case in EXAMPLES},
        "corpus": dict(corpus_digests(corpus, corpus.glob("*/*/*/*"))),
    }


if __name__ == "__main__":
    digests = record(Path(sys.argv[1]).resolve())
    Path(sys.argv[2]).write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n")

"""Write a LeRobot dataset, or convert it and print a digest of each sampler's batches.

CI writes it once, then compares what `read` prints beside each trainer with what it prints on the
newest libraries. Writing needs the tests' builders on PYTHONPATH.
"""

import hashlib
import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import replaytool
from replaytool.show.clip import write_clip

CAMERA, FRAME_SHAPE = "observation.images.top", (240, 320, 3)


def write(folder):
    """Write videos of noise, which are large enough to be shared between two workers."""
    from builders import robots

    episodes = robots.lerobot(folder, "v2.1")
    random = np.random.default_rng(0)
    for video, episode in zip(sorted(folder.rglob("*.mp4")), episodes, strict=True):
        shape = len(episode.fields["action"]), *FRAME_SHAPE
        write_clip(video, random.integers(256, size=shape, dtype=np.uint8), 10)
    info = json.loads((folder / "meta/info.json").read_bytes())
    info["features"][CAMERA]["shape"] = FRAME_SHAPE
    (folder / "meta/info.json").write_text(json.dumps(info))


def samplers(store):
    transitions = store.transitions(n_step=3, gamma=0.97, stack=2)
    padded = store.sequences(3, pad=(1, 1), fields=["action", "return_to_go", "row_index"])
    return {
        "sequences": store.sequences(2).batches(4),
        "padded sequences": padded.batches(4),
        "transitions": transitions.batches(4, goals={"goal": replaytool.Goal()}),
        "weights": transitions.batches(4, weights=[1, 2, 3]),
        "lanes": store.lanes(2, 3),
        "mix": itertools.islice(replaytool.mix([transitions, transitions]).batches(4), 5),
    }


def read(folder):
    events = Counter()
    sys.addaudithook(lambda event, arguments: events.update([event]))
    for codec in ("raw", "zstd", "jpeg"):
        with tempfile.TemporaryDirectory() as scratch:
            events.clear()
            path = replaytool.convert(folder, Path(scratch, "a.zarr"), codec=codec, jobs=2).output
            assert events["subprocess.Popen"] >= 2, "the conversion did not start two workers"
            verdict = replaytool.verify(path, folder, jobs=2)
            assert verdict.ok and verdict.compared_episodes == 3, verdict
            for name, batches in samplers(replaytool.open_store(path)).items():
                digest = hashlib.sha256()
                for batch in batches:
                    for key, rows in batch.items():
                        digest.update(f"{key} {rows.dtype} {rows.shape}".encode() + rows.tobytes())
                print(f"{codec}, {name}: {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))

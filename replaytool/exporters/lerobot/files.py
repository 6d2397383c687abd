"""Which data files and videos a LeRobot dataset has, and the threads that write them.

The episodes are divided into runs, and each run has one table and one video for each camera. In
version 2.1 every run is a single episode.
"""

import math
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from replaytool import interrupts, system
from replaytool.exporters.lerobot.plan import frame_rate
from replaytool.exporters.lerobot.steps import Steps
from replaytool.exporters.lerobot.tables import table_step_bytes, write_table
from replaytool.exporters.lerobot.videos import Encoding, open_video

FILES_PER_CHUNK = 1000  # LeRobot calls each numbered folder a "chunk"
DATA_PATHS = {
    "3.0": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "2.1": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
}
VIDEO_PATHS = {
    "3.0": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    "2.1": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
# These give files of about the sizes that LeRobot writes.
_TABLE_BYTES = 200 << 20
_VIDEO_PIXELS = 1 << 30
_RUNS_PER_JOB = 4  # so that the jobs finish at about the same time
_POLL_SECONDS = 0.2


def plan_runs(steps: Steps, version: str, jobs: int) -> list[range]:
    """Return the episodes of each run."""
    count = steps.store.num_episodes
    if version == "2.1":
        return [range(episode, episode + 1) for episode in range(count)]
    limits = [_TABLE_BYTES // table_step_bytes(steps)]
    limits += [_VIDEO_PIXELS // math.prod(camera.shape[:2]) for camera in steps.cameras]
    if jobs > 1:
        limits.append(steps.store.num_steps // (_RUNS_PER_JOB * jobs))
    runs = []
    start = 0
    while start < count:
        stop = int(steps.starts.searchsorted(steps.starts[start] + min(limits), "right")) - 1
        runs.append(range(start, max(stop, start + 1)))
        start = runs[-1].stop
    return runs


def write_runs(
    steps: Steps,
    folder: Path,
    version: str,
    runs: Sequence[range],
    encodings: Mapping[str, Encoding],
    jobs: int,
    meanwhile: Callable[[], None],
) -> Iterator[int]:
    """Write all the tables and videos, and yield each episode's length once it has been written.

    Threads are enough to use every core, because the codecs and pyarrow release the GIL. This
    thread calls `meanwhile` once they have started.
    """
    unclaimed = iter(range(len(runs)))
    results: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
    stopping = threading.Event()

    def work() -> None:
        try:
            for number in unclaimed:
                writing = _write_run(steps, folder, version, number, runs[number], encodings)
                with closing(writing):
                    for length in writing:
                        if stopping.is_set():
                            return
                        if length is not None:
                            results.put(length)
            results.put(None)
        except BaseException as error:
            results.put(error)

    with ThreadPoolExecutor(jobs) as threads:
        try:
            for _ in range(jobs):
                threads.submit(work)
            meanwhile()
            working = jobs
            while working:
                interrupts.check()
                try:
                    result = results.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue  # a wait with no time limit cannot be interrupted on Windows
                if isinstance(result, BaseException):
                    raise result
                if result is None:
                    working -= 1
                else:
                    yield result
        finally:
            stopping.set()


def _write_run(
    steps: Steps,
    folder: Path,
    version: str,
    number: int,
    episodes: range,
    encodings: Mapping[str, Encoding],
) -> Generator[int | None, None, None]:
    """Write one run's files. Yield None after each block, and a length after each episode."""
    chunk, file = divmod(number, FILES_PER_CHUNK)
    paths: list[Path] = []

    def new_path(template: str, camera: str = "") -> Path:
        path = folder / template.format(
            chunk_index=chunk,
            file_index=file,
            episode_chunk=chunk,
            episode_index=number,
            video_key=camera,
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        paths.append(path)
        return path

    yield from write_table(steps, episodes, new_path(DATA_PATHS[version]))
    with ExitStack() as stack:
        videos = []
        for camera in steps.cameras:
            path = new_path(VIDEO_PATHS[version], camera.key)
            column = steps.index.snapshot.steps[camera.fields[0]]
            video = open_video(path, camera, column, encodings[camera.key], frame_rate(steps.fps))
            videos.append(stack.enter_context(video))
        for episode in episodes:
            start = int(steps.index.starts[episode])
            length = int(steps.index.lengths[episode])
            for writer in videos:
                yield from writer.add(start, start + length)
            yield length
    for path in paths:
        system.sync_file(path)  # now, while the other threads have work to do

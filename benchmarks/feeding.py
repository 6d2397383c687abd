"""How long a training loop waits for its batches, with a DataLoader's worker and without one."""

import time
from pathlib import Path

from torch.utils.data import DataLoader

from benchmarks.harness import report, seconds_per_call, stepper, warm
from replaytool import open_store
from replaytool.compat.torch import BatchDataset

BATCH, WARM_UP, STEPS = 32, 3, 40


def share_waited(dataset: BatchDataset, workers: int, step: float) -> float:
    """The share of a loop's time that is not in its step, once the worker has started."""
    next_batch = stepper(DataLoader(dataset, batch_size=None, num_workers=workers))
    times = []
    for _ in range(WARM_UP + STEPS):
        began = time.perf_counter()
        next_batch()  # this also frees the previous batch, which counts as waiting
        received = time.perf_counter()
        time.sleep(step)
        times.append((received - began, time.perf_counter() - began))
    waited, total = map(sum, zip(*times[WARM_UP:], strict=True))
    return waited / total


def waiting(path: Path, field: str) -> None:
    """Report the row for random batches of one field's frames."""
    warm(Path(path))
    store = open_store(path)
    batches = store.sequences(1, fields=field).batches(BATCH, epochs=None, drop_last=True)
    decoding = seconds_per_call({"decoding": stepper(batches)})["decoding"]
    alone, fed = (share_waited(BatchDataset(batches), n, 1.5 * decoding) for n in (0, 1))
    shape = "x".join(map(str, store.fields[field].shape))
    frames = f"{BATCH} frames of {shape} ({store.fields[field].codec})"
    report(
        "One DataLoader worker, and a sleeping step 1.5 times as long as a batch takes to decode: "
        "the share of the time that the loop waits",
        fed,
        most=0.15,
        detail=f"{alone:.2f} with no worker; {frames} decode in {decoding * 1000:.0f} ms",
    )

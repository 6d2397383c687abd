"""Training batches, beside one `np.take` a field from arrays that are all in RAM.

The rival draws random rows for each batch, and has every derived array computed beforehand. It is
timed with fresh and with reused outputs, and the faster counts.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import aligned, evict, report, seconds_when_warm, stepper, warm
from benchmarks.stores import EPISODE_STEPS as T
from benchmarks.stores import EVERYTHING, NO_FRAME, write_store
from replaytool import Goal, Store, create_store, mix, open_store

Takes = dict[str, tuple[np.ndarray, np.ndarray]]  # each field's array, and the rows wanted of it
RANDOM = np.random.default_rng(0)


def by_hand(choose: Callable[[], Takes], reuses: bool) -> Iterator[dict[str, np.ndarray]]:
    def room(array: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        like = array.take(rows, 0, mode="clip")
        return aligned(like.nbytes).view(like.dtype).reshape(like.shape) if reuses else None

    # A loop still holds one batch while the next is filled.
    for out in itertools.cycle([{k: room(*v) for k, v in choose().items()} for _ in range(2)]):
        yield {k: array.take(rows, 0, out[k], "clip") for k, (array, rows) in choose().items()}


def race(
    what: str, folder: Path, ours: Iterable[Any], choose: Callable[[], Takes], least: float
) -> None:
    rivals = {str(reuses): stepper(by_hand(choose, reuses)) for reuses in (False, True)}
    times = seconds_when_warm(folder, {"ours": stepper(ours)} | rivals)
    mine, best = times["ours"], min(map(times.get, rivals))
    report(what, best / mine, least, detail=f"{mine * 1e6:,.0f} µs against {best * 1e6:,.0f}")


def same_rows(arrays: dict[str, np.ndarray], rows: np.ndarray) -> Takes:
    return {name: (array, rows) for name, array in arrays.items()}


def write_locomotion(path: Path) -> Store:
    """The sizes of halfcheetah-medium."""
    with create_store(path) as writer:
        for _ in range(1000):
            shapes = {"observation": (T + 1, 17), "action": (T, 6), "reward": (T,)}
            steps = {name: RANDOM.random(shape, np.float32) for name, shape in shapes.items()}
            writer.add_episode(steps, truncated=True)
    return open_store(path)


def d4rl(folder: Path) -> None:
    store = write_locomotion(folder / "first.zarr")
    transitions, count = store.transitions(), store.num_steps
    arrays, summed = (
        each.take(np.arange(count)) for each in (transitions, store.transitions(n_step=3))
    )

    def uniform() -> np.ndarray:
        return RANDOM.integers(count, size=256)

    ours = transitions.batches(256, epochs=None)
    race("D4RL transitions, 256", folder, ours, lambda: same_rows(arrays, uniform()), 0.95)
    ours = store.transitions(n_step=3).batches(256, epochs=None)
    race("with `n_step=3`", folder, ours, lambda: same_rows(summed, uniform()), 0.9)
    weights = RANDOM.random(count)
    sums = weights.cumsum() / weights.sum()
    ours = transitions.batches(256, epochs=None, weights=weights)
    race(
        "with weights",
        folder,
        ours,
        lambda: same_rows(arrays, sums.searchsorted(RANDOM.random(256))),
        0.9,
    )
    lasts = np.arange(count) // T * T + T - 1

    def with_goals() -> Takes:
        rows, kinds = uniform(), RANDOM.random(256)
        later = np.minimum(rows + RANDOM.geometric(0.01, 256), lasts.take(rows))
        goals = np.where(kinds < 0.2, rows, np.where(kinds < 0.7, later, uniform()))
        return same_rows(arrays, rows) | {"goal": (arrays["observation"], goals)}

    ours = transitions.batches(256, epochs=None, goals={"goal": Goal(0.2, 0.5, 0.3, 0.99)})
    race("with goals", folder, ours, with_goals, 0.9)
    decision_transformer(folder, store)
    mixed = mix([transitions, write_locomotion(folder / "second.zarr").transitions()])
    steps = {
        "mix": stepper(mixed.batches(256)),
        "one": stepper(transitions.batches(256, epochs=None)),
    }
    times = seconds_when_warm(folder, steps)
    report("A mix of two stores, share of one", times["one"] / times["mix"], 0.8)


def decision_transformer(folder: Path, store: Store) -> None:
    """The rival's arrays have 19 rows of zeros before each episode."""
    fields = ["observation", "action", "return_to_go", "step_index"]
    arrays = {name: store.array(name) for name in fields} | {"mask": np.ones(store.num_steps, bool)}
    padded = {k: np.insert(v, np.arange(0, len(v), T).repeat(19), 0, 0) for k, v in arrays.items()}
    starts, window = np.flatnonzero(padded["mask"]) - 19, np.arange(20)

    def choose() -> Takes:
        return same_rows(padded, starts.take(RANDOM.integers(len(starts), size=(64, 1))) + window)

    ours = store.sequences(20, fields=fields, pad=(19, 0), fill="zero").batches(64, epochs=None)
    race("Decision Transformer, 64 x 20", folder, ours, choose, 0.9)


def atari(folder: Path) -> None:
    count, frames = 100, RANDOM.integers(256, size=(T + 1, 84, 84), dtype=np.uint8)
    with create_store(folder / "atari.zarr") as writer:
        for _ in range(count):
            steps = {"action": RANDOM.integers(6, size=T), "reward": RANDOM.random(T, np.float32)}
            writer.add_episode(steps | {"observation": frames}, terminated=True)
    store = open_store(folder / "atari.zarr")
    scalars = store.transitions(["action", "reward", "terminated", "truncated", "discount"])
    arrays, every = scalars.take(np.arange(len(scalars))), np.concatenate([frames] * count)
    episodes, steps = np.divmod(np.arange(len(scalars))[:, None], T)
    seen, following = (
        episodes * (T + 1) + np.maximum(steps + np.arange(n - 3, n + 1), 0) for n in (0, 1)
    )

    def choose() -> Takes:
        rows = RANDOM.integers(len(seen), size=32)
        stacks = {"seen": (every, seen.take(rows, 0)), "next": (every, following.take(rows, 0))}
        return same_rows(arrays, rows) | stacks

    ours = store.transitions(stack=4).batches(32, epochs=None)
    race("Atari, 32 stacks with next observations", folder, ours, choose, 0.95)


def sequences(folder: Path) -> None:
    write_store(folder / "store.zarr", 64)
    store = open_store(folder / "store.zarr")
    arrays = {name: np.array(store.array(name)) for name in EVERYTHING}
    for label, size, length, names in (
        ("Pixels", 32, 64, EVERYTHING),
        ("Frames", 256, 1, EVERYTHING),
        ("State", 256, 20, NO_FRAME),
    ):
        starts = np.flatnonzero(store.array("step_index") <= T - length)
        own, window = {name: arrays[name] for name in names}, np.arange(length)

        def choose(
            size: int = size, own: Any = own, starts: Any = starts, window: Any = window
        ) -> Takes:
            return same_rows(
                own, starts.take(RANDOM.integers(len(starts), size=(size, 1))) + window
            )

        ours = store.sequences(length, fields=names).batches(size, epochs=None)
        race(f"{label}, {size} x {length}", folder, ours, choose, 0.95)


def cold_epoch(what: str, path: Path, batches: Callable[[Store], Iterable[Any]]) -> None:
    def timed(work: Callable[[], Any], is_cold: bool) -> float:
        if is_cold:
            evict(path)
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def epoch() -> None:
        for _ in batches(open_store(path)):
            pass

    rounds = [
        (timed(epoch, True), timed(lambda: warm(path), True), timed(epoch, False)) for _ in range(5)
    ]
    cold, read, later = map(statistics.median, zip(*rounds, strict=True))
    detail = f"{cold:.2f} s against {read:.2f} and {later:.2f}"
    report(
        f"{what}: cold epoch, times a plain read and a warm epoch",
        cold / (read + later),
        most=1.5,
        detail=detail,
    )


def run(folder: Path) -> None:
    for work in (d4rl, atari, sequences):
        (own := folder / work.__name__).mkdir()
        work(own)
    cold_epoch("D4RL", folder / "d4rl/first.zarr", lambda store: store.transitions().batches(256))
    cold_epoch(
        "Frames", folder / "sequences/store.zarr", lambda store: store.sequences(1).batches(256)
    )

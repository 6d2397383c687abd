"""The checks of `test_batch_dataset.py`, which runs each in a fresh process, because they fork.

The reference is always a plain loop over the same batches.
"""

import copy
import itertools
import os
import pickle
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from replaytool import Goal, mix, open_store
from replaytool.compat.torch import BatchDataset
from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayError
from replaytool.reader.batch_plan import BatchPlan

warnings.filterwarnings(
    "ignore",
    ".*(multi-threaded|worker processes in total|no accelerator|set_vital|nested).*",
)

ENDLESS = 11  # how many batches to take from a loop that never ends


def samplers(path):
    store = open_store(path)
    sequences, transitions = store.sequences(3), store.transitions()
    goals = {"goal": Goal(current=0.2, random=0.3)}
    weights = np.arange(store.num_steps) + 1
    return {
        "batches": partial(sequences.batches, 7),
        "one batch": partial(sequences.batches, 1000),
        "ranks": partial(sequences.batches, 5, epochs=2, rank=1, world_size=2),
        "goals": partial(transitions.batches, 9, weights=weights, goals=goals),
        "endless": partial(sequences.batches, 3, epochs=None),
        "lanes": partial(store.lanes, 2, 9, epochs=2),
        "mix": partial(mix([transitions, store.select([0, 2]).transitions()]).batches, 6),
    }


def plain(batch):
    return [
        (key, np.asarray(v).dtype, v.shape, np.asarray(v).tobytes()) for key, v in batch.items()
    ]


def take(batches, count=ENDLESS):
    return [plain(batch) for batch in itertools.islice(batches, count)]


def load(dataset, workers, loader=DataLoader, **options):
    return loader(dataset, batch_size=None, num_workers=workers, **options)


def epochs(path, workers, method, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    for name, make in samplers(path).items():
        if method == "spawn" and name != ("mix" if persistent else "lanes"):
            continue  # each spawned worker takes seconds to import PyTorch
        expected, dataset = make(), BatchDataset(make())
        loader = load(dataset, workers, pin_memory=True, **options)
        for loop in range(4 if persistent or method != "spawn" else 2):
            torch.manual_seed(0)  # which gives every loop's workers the same seeds
            if loop == 2:
                expected.set_epoch(7)
                dataset.set_epoch(7)
            assert take(loader) == take(expected), (name, loop)


def leaving_early(path, workers, persistent):
    makers = samplers(path)
    # A loop over several epochs moves on by a fixed number, wherever it was left.
    for name, count, next_epoch in [("batches", 1, 1), ("ranks", 1, 2), ("endless", 40, 1)]:
        loader = load(BatchDataset(makers[name]()), workers, persistent_workers=persistent)
        expected = makers[name]()
        assert take(loader, count) == take(expected, count)
        expected.set_epoch(next_epoch)
        assert take(loader) == take(expected), name


def start_late(worker):
    time.sleep(0.2 * worker)


def slow_workers_and_several_loaders(path):
    make = samplers(path)["batches"]
    expected, dataset = make(), BatchDataset(make())
    assert len(load(dataset, 2)) == len(expected)
    loader = load(dataset, 2, worker_init_fn=start_late)
    first = iter(loader)
    head = take(first, 1)
    second = take(loader)  # it starts before the first loop's other worker has
    assert [head + take(first), second] == [take(expected), take(expected)]
    for workers in (3, 0, 1, 3):
        torch.manual_seed(0)
        assert take(load(dataset, workers)) == take(expected)


def following_the_batches(path):
    make = samplers(path)["lanes"]
    expected, batches = make(), make()
    take(expected, 4)
    state = expected.state_dict()
    expected.load_state_dict(state)
    rest = take(expected)
    batches.load_state_dict(state)
    loader = load(BatchDataset(batches), 3, persistent_workers=True)
    assert take(loader) == rest
    for each in (expected, batches):
        each.set_epoch(5)
    assert take(loader) == take(expected)
    batches.load_state_dict(state)
    batches.set_epoch(0)
    assert take(loader) == rest


def copies_and_files(path):
    tempfile.tempdir = str(Path(path).parent)
    make = samplers(path)["batches"]
    expected, dataset = make(), BatchDataset(make())
    assert take(load(dataset, 2)) == take(expected)
    assert len(list(Path(tempfile.tempdir).glob("replaytool-epoch-*"))) == 1
    pickled, copied = pickle.dumps(dataset), copy.deepcopy(dataset)
    del dataset
    second = take(expected)
    assert take(load(pickle.loads(pickled), 2)) == take(load(copied, 2)) == second
    del copied
    assert not list(Path(tempfile.tempdir).glob("replaytool-epoch-*"))


def loading_only_what_is_yielded(path):
    log, real_load = Path(path).with_name("loads"), BatchPlan.load

    def logged_load(*arguments):
        with open(log, "a") as file:
            file.write(f"{os.getpid()}\n")
        return real_load(*arguments)

    def transform(batch):
        assert all(isinstance(v, np.ndarray) and v.flags.writeable for v in batch.values())
        return get_worker_info().id, os.getpid()

    batches = samplers(path)["lanes"]()
    BatchPlan.load = logged_load
    workers, pids = zip(*load(BatchDataset(batches, transform), 3), strict=True)
    assert list(workers) == [number % 3 for number in range(len(batches))]
    assert sorted(map(int, log.read_text().split())) == sorted(pids)


class SlowToSend(dict):
    """A batch that stays in its worker's queue while the worker loads more."""

    def __reduce__(self):
        time.sleep(0.02)
        return dict, (dict(self),)


def queued_batches(path):
    make = partial(open_store(path).sequences(30).batches, 8)
    expected = take(make(), 20)
    assert len(expected) == 20 and next(iter(make()))["observation/frame"].nbytes > 64 << 10
    for convert in (torch.utils.data.default_convert, dict):

        def collate(batch, convert=convert):
            return SlowToSend(convert(batch))

        loader = load(BatchDataset(make()), 1, prefetch_factor=10, collate_fn=collate)
        assert take(list(loader), 20) == expected


def large_batches(path):
    """Tensors of a megabyte or more come in shared memory that the worker uses again."""

    def enlarge(batch):
        values = np.resize(batch["observation/frame"], 1 << 20)
        return {"array": values, "tensor": torch.from_numpy(values).to(torch.bfloat16)}

    make = partial(open_store(path).sequences(2).batches, 2)
    expected = [enlarge(batch)["array"] for batch in make()]
    views, blocks = {}, set()
    for number, batch in enumerate(load(BatchDataset(make(), enlarge), 1)):
        assert type(batch) is dict and batch["tensor"].dtype == torch.bfloat16
        assert (batch["tensor"].to(torch.uint8).numpy() == expected[number]).all()
        address = f"{batch['array'].data_ptr() & ~4095:x}-"
        maps = Path("/proc/self/maps").read_text().splitlines()
        blocks |= {line.split()[4] for line in maps if line.startswith(address)}
        if number % 8 == 0:
            views[number] = batch["array"][5:].numpy()
        if number == 3:
            waiting, finished = os.pipe()
            if not (child := os.fork()):
                os.read(waiting, 1)
                os._exit(int((batch["array"].numpy() != expected[3]).any()))
    os.write(finished, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all((view == expected[number][5:]).all() for number, view in views.items())
    assert 0 < len(blocks) <= len(expected) // 2
    [batch, *_] = load(BatchDataset(make(), enlarge), 1, collate_fn=lambda batch: batch)
    assert type(batch["array"]) is np.ndarray


def refusals(path):
    store, makers = open_store(path), samplers(path)
    mixed = mix([store.sequences(2)])
    assert mixed and BatchDataset(makers["mix"]())
    for wrong in (mixed, *(makers[name]() for name in ("batches", "endless", "lanes", "mix"))):
        with pytest.raises(ArgumentTypeError, match="BatchDataset"):
            next(iter(load(wrong, 1)))
    for arguments in ([mixed], [store.sequences(2)], [makers["batches"](), 3]):
        with pytest.raises(ArgumentTypeError):
            BatchDataset(*arguments)
    with pytest.raises(ArgumentError, match="epoch"):
        BatchDataset(makers["batches"]()).set_epoch(-1)


def nested_tensors(path):
    def ragged(batch):
        return {"ragged": torch.nested.nested_tensor([torch.ones(1 << 19), torch.ones(5)])}

    dataset = BatchDataset(samplers(path)["one batch"](), ragged)
    [batch] = load(dataset, 1, timeout=20)
    assert [part.sum() for part in batch["ragged"].unbind()] == [1 << 19, 5]


def stopping_transform(path, workers):
    dataset = BatchDataset(samplers(path)["batches"](), lambda batch: next(iter(())))
    with pytest.raises(ReplayError, match="raised StopIteration"):
        list(load(dataset, workers))


def deleted_file(path, workers):
    tempfile.tempdir = str(Path(path).parent)
    dataset = BatchDataset(samplers(path)["batches"]())
    for file in Path(tempfile.tempdir).glob("replaytool-epoch-*"):
        file.unlink()
    with pytest.raises(ReplayError, match="has been deleted.*TMPDIR"):
        list(load(dataset, workers))


def stateful(make, workers, state=None, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = load(BatchDataset(make()), workers, StatefulDataLoader, **options)
    loader.load_state_dict(pickle.loads(pickle.dumps(state or {})))
    return loader


def resuming(path, workers, options):
    """Three loops, which are stopped and resumed by a new loader after every few batches."""
    for name in ("batches", "lanes", "mix"):
        make = samplers(path)[name]
        reference = make()
        expected = [batch for _ in range(3) for batch in take(reference, 20)][:20]
        seen, state = [], None
        for count in itertools.cycle([1, 4, 2]):
            loader = stateful(make, workers, state, **options)
            seen += take(itertools.chain.from_iterable(itertools.repeat(loader, 3)), count)
            state = loader.state_dict()
            if len(seen) >= len(expected):
                break
        assert seen[: len(expected)] == expected, name


def resuming_between_loops(path, workers, persistent):
    make = samplers(path)["batches"]
    reference = make()
    loops = [take(reference) for _ in range(6)]
    again = partial(stateful, make, workers, persistent_workers=persistent)
    loader = again()
    unstarted = loader.state_dict()
    assert [take(loader), take(loader)] == loops[:2]
    finished = loader.state_dict()
    take(loader, 2)
    midway = loader.state_dict()
    for state, epoch, wanted in [
        (unstarted, None, loops[:2]),
        (finished, None, loops[2:4]),
        (finished, 2, loops[2:4]),
        (finished, 4, loops[4:6]),
        (midway, 2, [loops[2][2:], loops[3]]),
    ]:
        loader = again(state=state)
        if epoch is not None:
            loader.dataset.set_epoch(epoch)
        assert [take(loader), take(loader)] == wanted, epoch


def resuming_under_spawn(path):
    make = samplers(path)["goals"]
    loader = stateful(make, 2)
    seen = take(loader, 3)
    seen += take(stateful(make, 2, loader.state_dict(), multiprocessing_context="spawn"))
    assert seen == take(make())
    with pytest.raises(ArgumentError, match="seed"):
        take(stateful(partial(make, seed=1), 2, loader.state_dict()))

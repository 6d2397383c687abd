"""Tests with PyTorch. Each runs in a fresh process, with warnings as errors."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, cli, python, write_store
from robot_stores import marked_frames

from replaytool import create_store

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed"),
]


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (2, "spawn")])
@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_a_data_loader_over_sequences(out, workers, method, codec):
    write_store(out, [40, 30], codec={"observation/frame": codec})
    python(
        f"""
        import sys, warnings
        from torch.utils.data import DataLoader
        from replaytool import open_store

        warnings.filterwarnings("ignore", ".*(multi-threaded|worker processes in total).*")
        store = open_store(sys.argv[1], threads=2)
        sequences = store.sequences(8, fields=["observation", "is_last"])
        options = dict(num_workers={workers}, multiprocessing_context={method!r})
        loader = DataLoader(sequences, batch_size=5, shuffle=True, **options)
        for epoch in range(2):
            starts = []
            for batch in loader:
                starts += batch["observation/mark"][:, 0].tolist()
                batch["observation/mark"].zero_()
                batch["observation/frame"].add_(1)
            assert sorted(starts) == [*range(33), *range(1000, 1023)]
        """,
        out,
    )


def test_tensors_share_a_batchs_memory_and_keep_it(out):
    write_store(out, [200])
    python(
        """
        import sys, torch
        from replaytool import open_store

        kept = []
        for batch in open_store(sys.argv[1]).sequences(30).batches(8):
            tensor = torch.from_numpy(batch["observation/frame"]).add_(1)
            assert tensor.data_ptr() == batch["observation/frame"].ctypes.data
            kept.append((tensor[1:], tensor[1:].clone()))
        assert len(kept) > 9 and all(torch.equal(*pair) for pair in kept)
        """,
        out,
    )


DDP = """
import json, sys, torch
from replaytool import open_store

path, rendezvous, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
store, shared = open_store(path), {"rank": rank, "world_size": 2}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimiser, seen = torch.optim.SGD(model.parameters(), 1e-7), []
for sampler in (store.sequences(4).batches(7, **shared), store.lanes(2, 4, **shared)):
    seen.append([])
    for batch in sampler:
        model(torch.from_numpy(batch["reward"])).mean().backward()
        optimiser.step()
        marks = batch["observation/mark"]
        seen[-1] += (marks[batch["mask"]] if "mask" in batch else marks[:, 0]).tolist()
print(json.dumps([*seen, model.module.weight.tolist()]))
torch.distributed.destroy_process_group()
"""


def test_two_ddp_processes_finish_together_on_disjoint_data(out):
    store = write_store(out, [61, 5, 30, 9, 18])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", DDP, out, out.with_name("rendezvous")]
    ranks = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"
    ]
    first, second = (json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks)
    assert len({*first[0], *second[0]}) == len(first[0] + second[0]) == len(store.sequences(4))
    assert len({*first[1], *second[1]}) == len(first[1] + second[1]) == store.num_steps
    assert first[2] == second[2]


def test_the_behaviour_cloning_example_learns(tmp_path):
    cli("demo", tmp_path)
    losses = example("behaviour_cloning", tmp_path / "demo.zarr")
    assert losses[-1] < 0.6 * losses[0]


def example(name, *arguments):
    """Run a script from examples/, and return the last number of each line that it prints."""
    command = [sys.executable, "-W", "error", ROOT / f"examples/{name}.py", *arguments]
    printed = subprocess.check_output(command, text=True)
    return [float(line.split()[-1]) for line in printed.splitlines()]


def test_the_recurrent_learner_example_learns():
    [explained] = example("recurrent_learner")
    assert explained > 0.9


def test_the_examples_of_q_learning_and_a_decision_transformer_learn(out):
    recorded, learnt = example("offline_q_learning", out)
    assert learnt > 5 * recorded
    first, last = example("decision_transformer", out)
    assert last < 0.95 * first


def test_the_example_of_action_chunks_learns_from_a_mix_of_robots(tmp_path, out):
    """The second robot has another camera, fewer joints and no gripper."""
    marks = np.arange(20)
    frames, move = marked_frames(marks), np.float64([marks, -marks, marks % 3]).T
    robots = {
        out: ({"top": frames, "wrist": frames[:, :32]}, {"move": move, "grip": marks % 2 == 0}),
        tmp_path / "second.zarr": ({"image": frames}, {"move": move[:, :2]}),
    }
    for path, (observation, action) in robots.items():
        with create_store(path, codec="jpeg") as writer:
            writer.add_episode({"observation": observation, "action": action})
    first, last = example("action_chunks", *robots)
    assert last < 0.8 * first


def test_tensors_select_as_arrays_do_and_a_loader_says_what_it_takes(out):
    write_store(out, [4, 3, 5])
    python(
        """
        import sys, pytest, torch
        from replaytool import open_store
        from replaytool.errors import ArgumentTypeError

        store = open_store(sys.argv[1])
        mask = torch.tensor([False, False, True])
        for chosen in (mask, list(mask), torch.tensor([2]), torch.tensor(2)):
            assert [each.id for each in store.select(chosen).episodes] == ["run/2"]
        with pytest.raises(ArgumentTypeError, match="episode.*True"):
            store.episodes[mask[2]]
        for sampler in (store.sequences(2).batches(2), store.lanes(1, 2)):
            with pytest.raises(ArgumentTypeError, match="DataLoader.*store.sequences"):
                next(iter(torch.utils.data.DataLoader(sampler, batch_size=None)))
        """,
        out,
    )

"""Every format gives the same store from a bucket as from a folder."""

import json
import shutil

import numpy as np
import pytest
import servers
from helpers import ROOT, cli, contents, mostly_slow, python
from released import conversions

from replaytool import ReplayBuffer, convert, open_store, verify

DIGESTS = json.loads((ROOT / "tests/released/0.2.0/conversions.json").read_bytes())


def build(bucket, case):
    (bucket.folder / "source").mkdir()
    conversions.EXAMPLES[case](bucket.folder / "source")
    return f"{bucket.url}/source"


@pytest.mark.parametrize("case", mostly_slow(conversions.EXAMPLES, 13))
def test_built_examples(bucket, tmp_path, out, case):
    url = build(bucket, case)
    local = convert(bucket.folder / "source", tmp_path / "local.zarr")
    remote = convert(url, out, storage_options=bucket.options)
    assert conversions.store_digest(out) == conversions.store_digest(local.output)
    assert [each.code for each in remote.messages] == [each.code for each in local.messages]
    assert verify(out, url, storage_options=bucket.options).ok


@pytest.fixture(scope="module")
def corpus_server(corpus, s3, tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus") / "buckets"
    root.symlink_to(corpus)
    with servers.s3_server(root, "--read-only") as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("case", DIGESTS["corpus"])
def test_corpus(corpus_server, cache, out, case):
    convert(f"s3://{case}", out, skip_bad=True, storage_options=corpus_server.options)
    assert conversions.store_digest(out) == DIGESTS["corpus"][case]


@pytest.mark.slow
def test_hdf5_objects_that_are_garbage_cannot_hang_a_request(site, out):
    h5py = pytest.importorskip("h5py")
    with h5py.File(site.folder / "run.h5", "w") as file:
        file.update(observations=np.ones((9000, 99)), actions=np.arange(9000))
    code = """
        import gc, sys, h5py
        from replaytool import convert
        from replaytool.remote import transfers

        def read_pieces(pieces, read=transfers.read_pieces):
            cycle = [h5py.h5s.create_simple((1,))]
            cycle.append(cycle)
            del cycle
            return read(pieces)

        transfers.read_pieces = read_pieces
        gc.set_threshold(300)
        assert convert(*sys.argv[1:]).num_steps == 9000 and gc.isenabled()
    """
    python(code, f"{site.url}/run.h5", out, timeout=60)


def test_a_replay_buffer_is_read_from_a_copy(bucket, tmp_path, out):
    with ReplayBuffer(bucket.folder / "buffer", 100) as buffer:
        for step in range(12):
            buffer.add([step, 0.5], step % 2, 1.0, [step + 1, 0.5], terminated=step % 4 == 3)
    convert(bucket.folder / "buffer", tmp_path / "local.zarr")
    convert(f"{bucket.url}/buffer", out, storage_options=bucket.options)
    assert contents(out) == contents(tmp_path / "local.zarr")


def test_files_that_are_not_wanted_are_not_fetched(bucket, out):
    url = build(bucket, "lerobot, v2.1")
    convert(url, out, fields="action", include="*_1", storage_options=bucket.options)
    steps = {path.rpartition("/")[2] for path in bucket.server.fetched() if "/meta/" not in path}
    assert steps == {"episode_000001.parquet"} and open_store(out).num_episodes == 1


@pytest.mark.slow
def test_two_ranks_train_from_a_bucket_that_was_converted_from_one(corpus, bucket, tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(corpus / "datasets/samples/lerobot/v21_g1_partial", bucket.folder / "robot")
    url = f"{bucket.url}/robot.zarr"
    options = "--include", "*_29", "--fields", "observation,action", "-j2", *bucket.flags
    assert cli("convert", f"{bucket.url}/robot", url, *options).exit_code == 0
    code = """
        import multiprocessing, sys, warnings
        import torch
        from torch.utils.data import DataLoader
        from replaytool import open_store
        from replaytool.compat.torch import BatchDataset

        warnings.filterwarnings("ignore", ".*(multi-threaded|worker processes in total).*")
        url, key, secret, endpoint = sys.argv[1:]
        options = {"key": key, "secret": secret, "endpoint_url": endpoint}
        store = open_store(url, cache_bytes=150e6, storage_options=options)
        assert store.summary()["disk_bytes"] > 200e6
        camera = "observation/images/cam_high"
        samples = store.sequences(1, fields=[camera, "action", "row_index"])

        def train(rank, results):
            torch.set_num_threads(1)
            policy = torch.nn.Linear(6 * 8 * 3, store.fields["action"].shape[0])
            optimiser, rows, losses = torch.optim.Adam(policy.parameters(), 1e-2), [], []
            batches = samples.batches(5, rank=rank, world_size=2, shuffle_bytes=60e6)
            for batch in DataLoader(BatchDataset(batches), batch_size=None, num_workers=1):
                pixels = batch[camera][:, 0, ::80, ::80].flatten(1) / 255 - 0.5
                loss = (policy(pixels) - batch["action"][:, 0]).square().mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                rows += batch["row_index"].flatten().tolist()
                losses.append(loss.item())
            results.put((rows, min(losses) < losses[0] / 2))

        fork = multiprocessing.get_context("fork")
        results = fork.Queue()
        for rank in range(2):
            fork.Process(target=train, args=(rank, results)).start()
        (first, first_learned), (second, second_learned) = (results.get(timeout=90) for _ in "ab")
        assert first_learned and second_learned and len({*first, *second}) == 220
    """
    python(code, url, *bucket.options.values())

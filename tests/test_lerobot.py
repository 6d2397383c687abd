"""Exports and links, read by the real LeRobot. It stays offline, and never uploads anything."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import cli, lengths, values
from robot_stores import LENGTHS, awkward_fields, robot_steps, write_robot
from sources.test_rlds import write_rlds

from replaytool import ReplayError, create_store, export, open_store

os.environ["HF_HUB_OFFLINE"] = "1"
pytest.importorskip("lerobot", reason="LeRobot is installed in CI's `trainers` job")
torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

from lerobot.datasets import lerobot_dataset  # noqa: E402

READS_VERSION_3 = hasattr(lerobot_dataset, "BaseDatasetReader")
version_3 = pytest.mark.skipif(not READS_VERSION_3, reason="this LeRobot reads version 2.1")
WINDOWS = {
    "observation.images.top": [-0.1, 0],
    "observation.images.wrist": [0.2],
    "observation.state": [-0.1, 0],
    "action": [step / 10 for step in range(-1, 9)],
    "next.reward": [0, 0.1],
    "frame_index": [0, 0.3],
}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")


def load(root, **options):
    if READS_VERSION_3:
        import replaytool.compat.lerobot  # noqa: F401
    return lerobot_dataset.LeRobotDataset("local/robot", root=root, **options)


def assert_same_items(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                found[key], value, rtol=0, atol=0, msg=lambda m, k=key: f"{k}: {m}"
            )
        else:
            assert found[key] == value, key


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize(
    ("codec", "frames", "tolerance"),
    [("raw", "encode", 4), ("jpeg", "copy", 2), ("raw", "copy", 0), ("video", "copy", 2)],
)
def test_lerobot_reads_every_step_of_an_export(tmp_path, backend, codec, frames, tolerance):
    store = write_robot(tmp_path / "a.zarr", extra=awkward_fields, codec=codec, fps=30000 / 1001)
    options = {"version": "3.0" if READS_VERSION_3 else "2.1", "frames": frames}
    export(store, tmp_path / "out", "lerobot", options=options, jobs=1)
    dataset = load(tmp_path / "out", video_backend=backend)
    assert len(dataset) == store.num_steps and dataset.meta.robot_type == "arm"
    np.testing.assert_allclose(
        dataset.meta.stats["action"]["std"], store.array("action").std(0), 1e-6
    )
    items = [dataset[index] for index in range(len(dataset))]
    assert [item["task"] for item in items] == values(store, "info/task").tolist()
    for name in ("action", "observation/state", "observation/pose"):
        found = np.stack([item[name.replace("/", ".")] for item in items])
        np.testing.assert_array_equal(found, store.array(name))
    for name in ("observation/images/top", "observation/odd"):
        found = torch.stack([item[name.replace("/", ".")] for item in items]).permute(0, 2, 3, 1)
        errors = np.abs((found * 255).round().numpy() - store.array(name))
        assert errors.mean(axis=(1, 2, 3)).max() <= tolerance


@version_3
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delta_timestamps": WINDOWS, "return_uint8": True},
        {"delta_timestamps": WINDOWS, "episodes": [3, 1, 2], "image_transforms": torch.fliplr},
        {"episode_filter": lambda episode: episode["length"] < 7, "return_uint8": True},
    ],
)
def test_a_links_items_equal_lerobots_own(tmp_path, options):
    store = write_robot(tmp_path / "a.zarr", [2, *LENGTHS], awkward_fields).select([4, 1, 2, 3])
    export(store, tmp_path / "files", "lerobot", options={"frames": "copy"})
    export(store, tmp_path / "link", "lerobot", options={"data": "link"})
    own = load(tmp_path / "files", **options)
    linked = load(tmp_path / "link", **options)
    assert (len(linked), linked.num_episodes) == (len(own), own.num_episodes)
    assert linked.absolute_to_relative_idx == own.absolute_to_relative_idx
    assert linked.meta.camera_keys == own.meta.camera_keys
    order = np.random.default_rng(0).permutation(len(own)).tolist()
    copied = pickle.loads(pickle.dumps(linked))
    for found, index in zip(copied.__getitems__(order), order, strict=True):
        assert_same_items(found, own[index])
    assert_same_items(linked[-1], own[-1])
    with pytest.raises(IndexError):
        linked[len(own)]
    collate = torch.utils.data.default_collate
    assert_same_items(collate(linked.__getitems__(order)), collate(own.__getitems__(order)))


@version_3
def test_a_link_to_a_store_that_has_grown_is_refused(tmp_path):
    export(write_robot(tmp_path / "a.zarr"), tmp_path / "link", "lerobot", options={"data": "link"})
    first = open_store(tmp_path / "a.zarr").episodes[0]
    with create_store(tmp_path / "a.zarr", append=True) as writer:
        steps = {name: first[name][:2] for name in open_store(tmp_path / "a.zarr").fields}
        writer.add_episode(steps | {"info/task": ["new"] * 2})
    with pytest.raises(ReplayError, match="has changed"):
        load(tmp_path / "link")


@version_3
def test_lerobot_can_delete_episodes_from_an_export(tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes

    store = write_robot(tmp_path / "a.zarr")
    export(store, tmp_path / "out", "lerobot", jobs=1)
    rest = delete_episodes(load(tmp_path / "out"), [0, 1], tmp_path / "rest", "local/rest")
    assert len(rest) == sum(LENGTHS[2:])
    assert rest[0]["action"].tolist() == store.episodes[2]["action"][0].tolist()


def train(*arguments):
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout + result.stderr


OFFLINE = [
    "--dataset.repo_id=local/robot",
    "--trackio.enable=false",
    "--policy.push_to_hub=false",
    "--policy.pretrained_backbone_weights=null",
    "--policy.device=cpu",
    "--batch_size=2",
    "--log_freq=1",
]
SMALL_ACT = ["--policy.type=act", "--policy.dim_model=64", "--policy.n_encoder_layers=1"]
SMALL_ACT += ["--policy.dim_feedforward=64", "--policy.n_vae_encoder_layers=1"]
READER = "--dataset.discover_packages_path=replaytool.compat.lerobot"


def write_idle_rlds(folder):
    """Three episodes in which the robot waits for five steps, moves for ten, and waits again."""
    episodes = []
    for number in range(3):
        steps = robot_steps(10 * number + 1 + np.arange(-5, 15).clip(0, 10))
        episodes.append(
            {
                "observation/image": steps["observation/images/top"],
                "observation/state": steps["observation/state"],
                "action": steps["action"],
                "language_instruction": np.array([b"wave"] * 20, object),
            }
        )
    return write_rlds(folder, [episodes])


@version_3
def test_lerobot_trains_on_a_trimmed_rlds_dataset_and_on_its_link(tmp_path):
    source = write_idle_rlds(tmp_path / "rlds")
    result = cli("convert", source, tmp_path / "a.zarr", "--codec", "jpeg", "--trim-idle")
    assert result.exit_code == 0, result.output
    assert all(10 <= length <= 12 for length in lengths(open_store(tmp_path / "a.zarr")))
    for name, options in [("files", []), ("link", ["--option", "data=link"])]:
        arguments = ["--format", "lerobot", "--option", "fps=5", *options]
        result = cli("export", tmp_path / "a.zarr", tmp_path / name, *arguments)
        assert result.exit_code == 0 and "Warning" not in result.output, result.output
        log = train(
            *OFFLINE,
            *SMALL_ACT,
            *([READER] if options else []),
            f"--dataset.root={tmp_path / name}",
            f"--output_dir={tmp_path / f'{name}_run'}",
            "--steps=3",
            "--num_workers=0",
            "--save_checkpoint=false",
        )
        assert "step:3" in log and "loss:nan" not in log


@version_3
def test_diffusion_trains_on_a_link_with_a_worker_and_resumes(tmp_path):
    with create_store(tmp_path / "a.zarr", fps=10, codec="jpeg") as writer:
        for episode in write_robot(tmp_path / "b.zarr", [20] * 4).episodes:
            names = ["observation/images/top", "observation/state", "action"]
            writer.add_episode({name: episode[name] for name in names})
    export(tmp_path / "a.zarr", tmp_path / "link", "lerobot", options={"data": "link"})
    train(
        *OFFLINE,
        READER,
        "--policy.type=diffusion",
        "--policy.down_dims=[16,32]",
        f"--dataset.root={tmp_path / 'link'}",
        f"--output_dir={tmp_path / 'run'}",
        "--dataset.episodes=[1,3]",
        "--dataset.image_transforms.enable=true",
        "--steps=2",
        "--num_workers=1",
    )
    config = tmp_path / "run/checkpoints/last/pretrained_model/train_config.json"
    log = train(READER, f"--config_path={config}", "--resume=true", "--steps=3")
    assert "step:3" in log and "step:1 " not in log

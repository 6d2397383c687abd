"""Datasets that the real LeRobot writes, compared with what it reads back from them."""

import importlib.util
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_identical, codes, values

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("lerobot"), reason="LeRobot is not installed"),
    pytest.mark.filterwarnings("ignore"),  # those of LeRobot's many dependencies
]

LENGTHS = (5, 3)
DEPTH, COLOUR = "observation.images.depth", "observation.images.top"


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """LeRobot asks the Hub for any part that a local dataset lacks, unless it is told not to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", os.fspath(tmp_path_factory.mktemp("cache")))
        from huggingface_hub import constants

        patch.setattr(constants, "HF_HUB_OFFLINE", True)  # in case it was imported earlier
        yield


def record(root, features, frame, **settings):
    """Record two episodes. `frame()` gives the values of `features` for one step."""
    from lerobot.datasets import LeRobotDataset

    features = features | {"action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}}
    dataset = LeRobotDataset.create("local/set", 10, features, root, "arm", **settings)
    for number, length in enumerate(LENGTHS):
        for step in range(length):
            dataset.add_frame(frame() | {"action": np.float32([number, step]), "task": f"{number}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def load(root, **settings):
    from lerobot.datasets import LeRobotDataset

    return LeRobotDataset("local/set", root, video_backend="pyav", **settings)


def column(dataset, key):
    return np.stack([np.asarray(dataset[row][key]) for row in range(len(dataset))])


def camera(dtype, channels, **more):
    return {
        "dtype": dtype,
        "shape": (64, 72, channels),
        "names": ["height", "width", "channels"],
        **more,
    }


@pytest.mark.parametrize(
    ("dtype", "unit", "curve"),
    [
        ("video", "mm", {}),
        ("video", "m", {"depth_min": 0.2, "depth_max": 6.0, "shift": 1.0}),
        ("video", "mm", {"depth_max": 7.0, "use_log": False}),
        ("image", "mm", {}),
        ("image", "m", {}),
    ],
)
def test_depth_is_what_was_recorded_and_what_lerobot_reads(tmp_path, converted, dtype, unit, curve):
    from lerobot.configs import DepthEncoderConfig

    recorded = np.random.default_rng(0).integers(300, 5000, (sum(LENGTHS), 64, 72), np.uint16)
    per_millimetre = {"mm": 1, "m": 0.001}
    if unit == "m":
        recorded = np.float32(recorded / 1000)
    frames = iter(recorded[..., None])
    features = {DEPTH: camera(dtype, 1, info={"is_depth_map": True})}
    encoder = DepthEncoderConfig(**curve)
    root = record(tmp_path / "set", features, lambda: {DEPTH: next(frames)}, depth_encoder=encoder)
    store = converted(root)
    found = values(store, "observation/images/depth")
    assert found.dtype == recorded.dtype and "lerobot-depth-range-assumed" not in codes(store)
    # The video's 4,096 levels are up to 3 mm apart at these distances.
    rounding = 2 * per_millimetre[unit] if dtype == "video" else 0
    np.testing.assert_allclose(found.astype(float), recorded, rtol=0, atol=rounding)
    for wanted in ("mm", "m"):
        found = values(converted(root, options={"depth_unit": wanted}), "observation/images/depth")
        theirs = column(load(root, depth_output_unit=wanted), DEPTH)[:, 0]
        # LeRobot computes in float32, so it may round half a millimetre the other way.
        differences = np.abs(found - theirs) / per_millimetre[wanted]
        assert differences.max() <= 1 and (differences > 0.01).mean() < 0.005


def test_cameras_tasks_and_scores_are_what_lerobot_reads(tmp_path, converted):
    from lerobot.datasets.scores import ScoreWriter

    random = np.random.default_rng(0)
    features = {
        COLOUR: camera("video", 3),
        "said": {"dtype": "string", "shape": (1,), "names": None},
    }

    def frame():
        return {COLOUR: random.integers(0, 256, (64, 72, 3), np.uint8), "said": "go"}

    root = record(tmp_path / "set", features, frame)
    dataset = load(root, return_uint8=True)
    writer = ScoreWriter(dataset, "critic", info={}, episodes=[1])
    writer.write_episode(1, [0, 2], {"value": np.float32([0.25, 0.75])})
    writer.finalize()
    store = converted(root)
    frames = column(dataset, COLOUR).transpose(0, 2, 3, 1)
    assert_identical(values(store, "observation/images/top"), frames)
    assert_identical(values(store, "action"), column(dataset, "action"))
    for key in ("task", "said"):
        assert values(store, f"info/{key}").tolist() == column(dataset, key).tolist()
    scores = np.float32([np.nan] * 5 + [0.25, np.nan, 0.75])
    assert_identical(values(store, "info/scores/critic/value"), scores)
    assert store.metadata == {"robot_type": "arm"} and "left-out" not in codes(store)


def test_the_subtask_is_the_one_that_lerobot_finds_active(tmp_path, converted):
    from lerobot.datasets.language import language_feature_info
    from lerobot.datasets.language_render import active_at

    root = record(tmp_path / "set", {}, dict)
    usual = {"role": "assistant", "style": "subtask", "camera": None, "tool_calls": None}
    plan = [
        usual | {"content": text, "timestamp": float(np.float32(time))}
        for text, time in (("reach", 0.1), ("grasp", 0.3))
    ]
    [path] = root.glob("data/*/*.parquet")
    table = pq.read_table(path).replace_schema_metadata()
    table = table.append_column("language_persistent", pa.array([plan] * len(table)))
    pq.write_table(table.append_column("language_events", pa.array([[]] * len(table))), path)
    info = json.loads((root / "meta/info.json").read_bytes())
    info["features"] |= language_feature_info()
    (root / "meta/info.json").write_text(json.dumps(info))
    dataset = load(root)
    active = [
        active_at(float(item["timestamp"]), persistent=item["language_persistent"], style="subtask")
        for item in dataset.__getitems__(list(range(len(dataset))))
    ]
    expected = [row["content"] if row else "" for row in active]
    assert set(expected) == {"", "reach", "grasp"}
    assert values(converted(root), "info/subtask").tolist() == expected

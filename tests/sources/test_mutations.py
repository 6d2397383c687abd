"""Whatever happens to a file's bytes, converting it ends in a result or a ReplayError."""

import os
import random
import shutil
from contextlib import suppress

import pytest

from replaytool import ReplayError, convert, verify

TRIALS = int(os.environ.get("REPLAYTOOL_MUTATIONS", "30"))
SOURCES = [
    "frameworks/samples/mlagents/genA_Basic.demo",
    "frameworks/samples/mlagents/genC_test4.demo",
    "frameworks/generated/mlagents/chw_5ch_mapping.demo",
    "frameworks/generated/rllib/json_batch_builder",
    "frameworks/generated/rllib/json_dict_nested_plain",
    "frameworks/generated/rllib/json_ray080_pyarrow",
    "frameworks/generated/rllib/parquet_episodes_complete",
    "frameworks/generated/rllib/parquet_tabular_dict",
    "frameworks/samples/rllib/cartpole/cartpole-v1.jsonl",
    "frameworks/generated/mushroom/v1_cartpole_callback_object.pkl",
    "frameworks/generated/mushroom/v1_caronhill_object_array.npy",
    "frameworks/generated/mushroom/v2_dataset.pkl",
    "frameworks/generated/mushroom/v2_dataset_torch.msh",
    "datasets/generated/dreamer/v2_episodes",
    "datasets/generated/dreamer/v3_chunks",
    "datasets/generated/minari/dictimage/arrow-v0",
    "datasets/generated/lerobot/v30",
    "datasets/generated/minari/stillimage/hdf5-v0",
    "datasets/samples/d4rl/hopper_medium_replay-v1.hdf5",
    "datasets/samples/robomimic/robomimic_test.hdf5",
    "minerl/composed/v1/MineRLObtainDiamond-v0/v1_made_up_player-2_100-301",
]


def mutated(data, seeded):
    data = bytearray(data)
    for _ in range(seeded.choice([1, 1, 3, 10])):
        at = seeded.randrange(min(len(data), seeded.choice([300, len(data)])) or 1)
        data[at : at + seeded.choice([0, 1, 1, 1, 4, len(data)])] = seeded.choice(
            [
                b"",
                seeded.randbytes(1),
                seeded.randbytes(1),
                b"\xff" * 4,
                b"\0" * 4,
                b"9",
                b"-",
                data[at : at + 20],
            ]
        )
    return data


@pytest.mark.parametrize("path", SOURCES)
def test_mutations(corpus, tmp_path, out, path):
    source, seeded = tmp_path / "source", random.Random(path)
    originals = sorted(p for p in [corpus / path, *(corpus / path).rglob("*")] if p.is_file())
    copies = [source / original.relative_to((corpus / path).parent) for original in originals]
    for original, copy in zip(originals, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    refused = 0
    for trial in range(TRIALS):
        victim = seeded.choice(copies)
        data = victim.read_bytes()
        victim.write_bytes(mutated(data, seeded))
        refused += 1
        with suppress(ReplayError):
            refused -= not convert(source, out, overwrite=True, skip_bad=trial % 2).skipped
            assert verify(out).ok
        victim.write_bytes(data)
    assert refused

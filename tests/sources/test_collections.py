"""The corpus's robot datasets, compared with the values that their own loaders give."""

import json
import shutil

import h5py
import numpy as np
import pytest
from expectations import check_reading
from helpers import cli, codes, contents, lengths, message, mostly_slow, total, values
from numpy.testing import assert_array_equal

from replaytool import ReplayError, convert, open_store
from replaytool.layout.manifest import read_manifest
from replaytool.reader.index import index_of

ARRAY_RECORD = "generated/rlds/droid_like_arrayrecord/1.0.0"
ALOHA = "generated/aloha/mobile_compressed"
LIBERO = "generated/libero/original/turn_on_the_stove_demo.hdf5"
REGENERATED = "generated/libero/regenerated/turn_on_the_stove_demo.hdf5"
ENTRIES = [
    ALOHA,
    "generated/aloha/sim_raw",
    LIBERO,
    REGENERATED,
    "generated/maniskill/v2_rgbd/trajectory.rgbd.pd_ee_delta_pose.h5",
    "generated/maniskill/v3_no_obs/trajectory.h5",
    "generated/maniskill/v3_rgbd/trajectory.rgbd.pd_ee_delta_pose.physx_cpu.h5",
    "generated/rlds/dmlab_like_legacy/1.1.0",
    "generated/rlds/droid_like/1.0.0",
    "generated/rlds/encodings/1.0.0",
    "generated/rlds/envlogger_walk",
    "generated/rlds/fractal_like/0.1.0",
    "generated/rlds/rlu_atari_asterix/1.3.0",
    "generated/rlds/ur5_like/0.1.0",
    "samples/maniskill/pickcube/trajectory.h5",
    "samples/maniskill/so101/trajectory.h5",
    "samples/rlds/bridge_dataset/1.0.0",
    "samples/rlds/mt_opt_rlds/1.0.0",
    "samples/rlds/tfds_bridge_dummy/0.0.1",
]


def test_every_entry_of_these_formats_is_tested(expected):
    formats = ("rlds", "aloha", "maniskill", "libero")
    listed = [path for path in expected if any(f"/{name}/" in path for name in formats)]
    assert sorted(listed) == sorted([*ENTRIES, ARRAY_RECORD])


@pytest.mark.parametrize("path", mostly_slow(ENTRIES, 4))
def test_the_store_has_the_expected_values(collections, expected, converted, path):
    truth, store = expected[path], converted(collections / path)
    assert store.conversions[0]["sources"][0]["format"] == truth["format"].split("-")[0]
    check_reading(store, truth)
    if "task" in truth:
        assert set(values(store, "info/task")) == {truth["task"]}
    if "last_row" in truth:
        other = {"real": "filler", "filler": "real"}[truth["last_row"]]
        assert f"--option last_row={other}" in message(store, f"rlds-last-row-{truth['last_row']}")


@pytest.mark.parametrize(
    "path",
    [ALOHA, "generated/rlds/fractal_like/0.1.0", "../datasets/samples/lerobot/v21_g1_partial"],
)
@pytest.mark.slow
def test_the_commands_with_jpeg(collections, out, path):
    source = collections / path
    shaping = ["--resize", "48x64", "--skip-bad"] if "lerobot" in path else []
    assert cli("convert", source, out, "--codec", "jpeg", "-j2", *shaping).exit_code == 0
    assert "jpeg" in cli("stats", out).output
    assert cli("verify", out, "--against", source, "-j1").exit_code == 0
    store = open_store(out)
    assert sum(len(batch["step_index"]) for batch in batches(store)) == store.num_steps


def batches(store):
    return store.sequences(1, fields=["observation", "step_index"]).batches(7, drop_last=False)


def stored_files(store, name):
    return index_of(store).snapshot.steps[name].files(0, store.num_steps)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("samples/rlds/mt_opt_rlds/1.0.0", {}),
        ("generated/rlds/fractal_like/0.1.0", {}),
        (ALOHA, {"channels": "rgb"}),
        ("../datasets/generated/minari/stillimage/hdf5-v0", {}),
    ],
)
@pytest.mark.slow
def test_a_sources_own_jpeg_files_are_kept(collections, converted, path, options):
    source = collections / path
    kept, raw = converted(source, codec="jpeg", options=options), converted(source, options=options)
    assert contents(kept) == contents(raw) and "lossy-jpeg" not in codes(kept)
    everything = b"".join(p.read_bytes() for p in source.rglob("*") if p.is_file())
    cameras = [name for name, field in kept.fields.items() if field.codec != "raw"]
    assert {kept.fields[name].codec for name in cameras} == {"jpeg"}
    assert all(file in everything for name in cameras for file in stored_files(kept, name))


@pytest.mark.parametrize(
    ("options", "codec"), [({"codec": "jpeg:80"}, "jpeg:80"), ({"resize": "32x32"}, "jpeg:90")]
)
def test_a_quality_or_a_size_encodes_them_again(collections, converted, options, codec):
    store = converted(collections / "generated/rlds/droid_like", **{"codec": "jpeg"} | options)
    assert store.fields["observation/wrist_image_left"].codec == codec and "lossy-jpeg" in codes(
        store
    )


def test_array_record_is_refused_by_name(collections, out):
    with pytest.raises(ReplayError, match="array_record-00000-of-00001: .*ArrayRecord"):
        convert(collections / ARRAY_RECORD, out)


def test_alohas_colours(collections, converted):
    name, source = "observation/images/cam_high", collections / ALOHA
    usual = converted(source)
    as_rgb = converted(source, options={"channels": "rgb"})
    assert_array_equal(values(usual, name), values(as_rgb, name)[..., ::-1])
    assert "--option channels=rgb" in message(usual, "aloha-channels-swapped")
    assert len(usual.conversions[0]["warnings"]) == 1
    assert as_rgb.conversions[0]["warnings"] == []
    lossy = converted(source, codec="jpeg")
    assert lossy.fields[name].codec == "jpeg:90"
    assert np.abs(values(lossy, name).astype(int) - values(usual, name)).mean() < 3


@pytest.fixture
def copy_of(collections, tmp_path):
    def copy(path):
        source, target = collections / path, tmp_path / "copy"
        shutil.copytree(
            source if source.is_dir() else source.parent, target, copy_function=shutil.copyfile
        )
        return target if source.is_dir() else target / source.name

    return copy


@pytest.mark.parametrize("layout", ["variable", "strings"])
def test_alohas_forks_store_their_files_in_other_ways(collections, copy_of, converted, layout):
    for path in (source := copy_of(ALOHA)).iterdir():
        with h5py.File(path, "r+") as file:
            del file.attrs["compress"]
            for name, padded in list((cameras := file["observations/images"]).items()):
                files = [row.tobytes().rstrip(b"\0") for row in padded]
                del cameras[name]
                if layout == "strings":
                    cameras[name] = np.array(files)
                    continue
                rows = cameras.create_dataset(name, (len(files),), h5py.vlen_dtype(np.uint8))
                for number, data in enumerate(files):
                    rows[number] = np.frombuffer(data, np.uint8)
    assert contents(converted(source)) == contents(converted(collections / ALOHA))


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
@pytest.mark.parametrize(("row", "lost"), [(4, slice(-600, None)), (4, slice(0, 9)), (0, slice(9))])
def test_a_bad_frame_is_found_while_converting(copy_of, out, codec, row, lost):
    with h5py.File((source := copy_of(ALOHA)) / "episode_1.hdf5", "r+") as file:
        frames = file["observations/images/cam_low"]
        data = frames[row]
        data[: np.flatnonzero(data)[-1] + 1][lost] = 0
        frames[row] = data
    options = {"codec": codec, "options": {"channels": "rgb"}}
    with pytest.raises(ReplayError, match=f"episode_1.hdf5: .*image {row} of '.*cam_low'"):
        convert(source, out, **options)
    assert convert(source, out, skip_bad=True, **options).num_episodes == 1


def test_libero_as_stored(collections, expected, converted):
    store = converted(collections / LIBERO, options={"rows": "as_stored"})
    truth = expected[LIBERO]["as_stored"]
    assert lengths(store) == truth["lengths"]
    assert total(store, "action") == pytest.approx(truth["action_sum"])
    assert "--option rows=shifted" in message(store, "libero-rows-as-stored")


def test_liberos_states_go_with_the_observations(collections, converted):
    for path in (LIBERO, REGENERATED):
        store = converted(collections / path)
        joints = values(store, "observation/joint_states")
        assert np.allclose(values(store, "info/states")[:, 1:8], joints, atol=0.02)


@pytest.mark.parametrize("path", [LIBERO, REGENERATED])
def test_liberos_joints_outweigh_its_attributes(collections, copy_of, converted, path):
    with h5py.File(source := copy_of(path), "r+") as file:
        if path == LIBERO:
            file["data"].attrs.clear()
        else:
            file["data"].attrs["bddl_file_name"] = "task.bddl"
    assert contents(converted(source)) == contents(converted(collections / path))


def test_libero_without_joints_is_shifted_with_a_warning(tmp_path, converted):
    moves = np.arange(1.0, 5.0)
    with h5py.File(source := tmp_path / "KITCHEN_SCENE3_open_it_demo.hdf5", "w") as file:
        file.update({"data/demo_0/actions": moves, "data/demo_0/obs/x": moves.cumsum()})
        file["data"].attrs["bddl_file_name"] = "task.bddl"
    store = converted(source)
    [episode] = store.episodes
    assert (episode["observation/x"].tolist(), episode["action"].tolist()) == ([1, 3, 6], [2, 3, 4])
    assert episode.final_observation["observation/x"] == 10
    assert store.fields["info/task"].categories == ["open it"]
    assert "--option rows=as_stored" in message(store, "libero-rows-shifted")
    assert len(store.conversions[0]["warnings"]) == 1


def test_maniskills_description_is_metadata_and_must_match(copy_of, converted, out):
    folder = copy_of("samples/maniskill/pickcube")
    metadata = converted(folder).episodes[1].metadata
    assert (metadata["env_id"], metadata["episode_id"]) == ("PickCube-v1", 1)
    stated = json.loads((folder / "trajectory.json").read_bytes())
    stated["episodes"][1]["elapsed_steps"] = 7
    (folder / "trajectory.json").write_text(json.dumps(stated))
    with pytest.raises(ReplayError, match="traj_1: .*50 steps.*'elapsed_steps'.* 7"):
        convert(folder, out)


def test_maniskills_replays_of_one_file_are_not_merged(copy_of, out):
    folder = copy_of("samples/maniskill/pickcube")
    shutil.copy(folder / "trajectory.h5", folder / "trajectory.state.pd_joint_pos.physx_cpu.h5")
    with pytest.raises(ReplayError, match="trajectory.state.pd_joint_pos.*--include"):
        convert(folder, out)
    assert convert(folder, out, include="trajectory/*").num_episodes == 2
    assert read_manifest(out).version == 1


def test_a_jpeg_file_with_extra_bytes_is_decoded_and_not_kept(collections, copy_of, converted):
    with h5py.File((source := copy_of(ALOHA)) / "episode_1.hdf5", "r+") as file:
        cameras = file["observations/images"]
        files = [row.tobytes().rstrip(b"\0") for row in cameras.pop("cam_low")]
        cameras["cam_low"] = np.array([data[:-2] + b"spare" * 4 + data[-2:] for data in files])
    assert contents(converted(source)) == contents(converted(collections / ALOHA))
    kept = converted(source, codec="jpeg", options={"channels": "rgb"})
    assert not any(b"spare" in data for data in stored_files(kept, "observation/images/cam_low"))


def test_alohas_attributes_and_an_empty_first_frame(copy_of, converted, out):
    path = copy_of(ALOHA) / "episode_1.hdf5"
    with h5py.File(path, "r+") as file:
        file.attrs.update(
            robot=np.bytes_("viper"), rate=np.float32(50), home=[1, 2], big=np.ones(999)
        )
    store = converted(path)
    assert (
        store.episodes[0].metadata.items() >= {"robot": "viper", "rate": 50, "home": [1, 2]}.items()
    )
    assert "'big'" in message(store, "left-out")
    with h5py.File(path, "r+") as file:
        cameras = file["observations/images"]
        files = [row.tobytes().rstrip(b"\0") for row in cameras.pop("cam_low")]
        cameras["cam_low"] = np.array([b"", *files[1:]])
    with pytest.raises(ReplayError, match="image 0 of '.*cam_low'.*JPEG.*--fields"):
        convert(path, out)

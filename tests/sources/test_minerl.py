"""Converting MineRL datasets."""

import hashlib
import json
import shlex
import shutil
import tarfile

import av
import numpy as np
import pytest
from helpers import cli, codes, contents, lengths, message, messages, values, write_stream
from numpy.testing import assert_allclose

from replaytool import ReplayError, convert, open_store
from replaytool.errors import BadReplayError
from replaytool.sources.decoders.video import count_frames, open_video
from replaytool.sources.scan import scan

ENVIRONMENT = "MineRLTreechop-v0"
LOADERS = {"v1": "0.2.9", "v3": "0.3.7", "v4": "0.4.4"}


@pytest.fixture
def root(tmp_path):
    for number, length in enumerate([20, 12]):
        write_stream(tmp_path / "data" / ENVIRONMENT / f"v3_a_b-{number}_1-2", length)
    return tmp_path / "data"


@pytest.mark.parametrize("version", LOADERS)
@pytest.mark.slow
def test_every_composed_episode_equals_what_minerl_loads(corpus, converted, version):
    composed = corpus / "minerl/composed"
    truth = json.loads((composed / f"ground_truth_minerl_{LOADERS[version]}.json").read_bytes())
    stores = {folder.name: converted(folder) for folder in (composed / version).glob("MineRL*")}
    wanted = {path: expected for path, expected in truth.items() if path.startswith(version)}
    assert len(wanted) == sum(store.num_episodes for store in stores.values())
    for path, expected in wanted.items():
        store = stores[path.split("/")[1]]
        episode = store.episodes[path.partition("/")[2]]
        assert episode.metadata["success"] is (str(expected["metadata"]["success"]) == "True")
        for key, field in expected["fields"].items():
            name = (
                key.replace("obs/", "observation/")
                .replace(".", "/")
                .replace("compassAngle", "compass/angle")
            )
            rows = episode["is_last" if name == "done" else name]
            assert list(rows.shape) == field["shape"]
            if "counts" in field:
                words = np.array(store.fields[name.removeprefix("next_")].categories)[rows]
                assert (
                    dict(zip(*np.unique(words, return_counts=True), strict=True)) == field["counts"]
                )
                continue
            assert rows.dtype == field["dtype"] or name.endswith("mainhand/type")
            assert (
                hashlib.sha256(rows.astype(field["dtype"]).tobytes()).hexdigest() == field["sha256"]
            ), key


@pytest.mark.parametrize("environment", ["MineRLNavigate-v0", "MineRLObtainDiamond-v0"])
@pytest.mark.slow
def test_the_three_versions_give_the_same_store(corpus, converted, environment):
    first, *others = (converted(corpus / "minerl/composed" / v / environment) for v in LOADERS)
    for other in others:
        assert other.fields == first.fields
        assert contents(other, ids=False) == contents(first, ids=False)


@pytest.mark.slow
def test_real_videos_decode_bit_for_bit(corpus):
    for name, expected in json.loads(
        (corpus / "minerl/samples/video_ground_truth.json").read_bytes()
    ).items():
        [file] = scan(corpus / "minerl/samples" / name, None, []).files
        assert count_frames(file) == expected["decoded_frames"]
        with open_video(file) as video:
            frames = video.read(expected["decoded_frames"])
            video.expect_end()
        assert hashlib.sha256(frames).hexdigest() == expected["rgb_sha256"]


def test_frames_align_at_the_end_and_the_last_is_repeated(root, converted):
    episode = converted(root).episodes[0]
    assert_allclose(episode["observation/pov"].mean(axis=(1, 2, 3)), 5 * np.arange(3, 23), atol=2)
    assert (episode.final_observation["observation/pov"] == episode["observation/pov"][-1]).all()


def test_every_way_of_giving_the_data(root, tmp_path, converted):
    expected = contents(converted(root))
    assert expected[0][0] == f"{ENVIRONMENT}/v3_a_b-0_1-2"
    assert contents(converted(root / ENVIRONMENT)) == expected
    assert contents(converted(root / ENVIRONMENT / "v3_a_b-1_1-2")) == expected[1:]
    with tarfile.open(tmp_path / "minimal.tar", "w") as tar:
        tar.add(root / ENVIRONMENT, ENVIRONMENT)
        tar.add(root / ENVIRONMENT / "v3_a_b-0_1-2", f"{ENVIRONMENT}/v3_a_b-0_1-2")
    assert contents(converted(tmp_path / "minimal.tar")) == expected
    for inside in (root, root / ENVIRONMENT):
        assert (
            contents(converted(shutil.make_archive(str(tmp_path / ENVIRONMENT), "zip", inside)))
            == expected
        )
    (root / "download/v3").mkdir(parents=True)
    shutil.move(tmp_path / "minimal.tar", root / "download/v3")
    store = converted(root)
    assert contents(store) == expected
    assert codes(store)["minerl-archived-copies"] == 2


def test_a_routine_conversion_prints_only_that_frames_were_skipped(root, out):
    report = convert(root, out)
    assert codes(report)["minerl-lead-in-frames"] == 6
    printed = [note.code for note in messages(report) if not note.detail]
    assert [code for code in printed if code.startswith("minerl-")] == ["minerl-lead-in-frames"]


def test_a_messy_copy_changes_nothing(root, tmp_path, converted):
    messy = tmp_path / "run_v2_a é [old]" / ENVIRONMENT / ENVIRONMENT
    shutil.copytree(root / ENVIRONMENT, messy)
    for stream in list(messy.iterdir()):
        metadata = stream / "metadata.json"
        metadata.write_text(
            json.dumps(json.loads(metadata.read_bytes()), indent=1), "utf-8-sig", newline="\r\n"
        )
        (stream / "recording.mp4").rename(stream / "recording.MP4")
        for litter in (
            stream / "._rendered.npz",
            stream / "recording.mp4.part",
            messy / ".DS_Store",
        ):
            litter.write_bytes(b"\0")
    assert contents(converted(messy.parents[1])) == contents(converted(root))


def test_video_tags_need_not_be_utf8(root, converted):
    expected = contents(converted(root))
    for video in root.rglob("recording.mp4"):
        before, _, after = video.read_bytes().rpartition(b"Lavf")
        assert before
        video.write_bytes(before + "Lévf".encode("latin-1") + after)
    assert contents(converted(root)) == expected


def test_basalt_enums_have_their_whole_vocabulary(tmp_path, converted):
    arrays = {
        "action$use": np.zeros(3, int),
        "action$equip": np.array(["none", "log#0", "none"]),
        **{f"observation$inventory${item}": np.zeros(4, int) for item in ("acacia_door", "log#0")},
        "observation$equipped_items$mainhand$type": np.array(["other"] * 4),
    }
    store = converted(
        write_stream(tmp_path / "MineRLBasaltBuildVillageHouse-v0/v4_a_1-2", 3, arrays=arrays)
    )
    assert store.fields["action/equip"].categories == ["none", "acacia_door", "log#0", "other"]
    assert values(store, "action/equip").tolist() == ["none", "log#0", "none"]
    assert "observation/inventory/log#0" in store.fields


def test_the_blacklisted_stream_is_skipped_with_a_warning(root, out):
    write_stream(root / ENVIRONMENT / "v3_tempting_capers_shapeshifter-14_1-2")
    assert "shapeshifter-14_1-2" in cli("convert", root, out, "-j", 1).stderr
    store = open_store(out)
    assert store.num_episodes == 2
    assert "shapeshifter-14_1-2" in message(store, "minerl-blacklisted")


def test_environments_with_other_fields_get_a_command_each(root, out, monkeypatch):
    odd = write_stream(
        root / "MineRLNavigate-v0/v3_a_1-2", arrays={"observation$compassAngle": np.zeros(21)}
    )
    video = (odd / "recording.mp4").read_bytes()
    (odd / "recording.mp4").write_bytes(b"never opened")
    result = cli("convert", root.rename(root.with_name("my data")), out)
    assert result.exit_code == 1
    monkeypatch.chdir(out.parent)
    next(out.parent.glob("my data/MineRLNavigate-v0/*/recording.mp4")).write_bytes(video)
    assert [
        cli(*shlex.split(line)[1:], "-j", 1).exit_code for line in result.stderr.splitlines()[1:]
    ] == [0, 0]
    assert lengths(open_store(f"{ENVIRONMENT}.zarr")) == [20, 12]


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def index_first_then_cut(path):
    moved = path.with_name("moved.mp4")
    with av.open(path) as source, av.open(moved, "w", options={"movflags": "faststart"}) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    path.write_bytes(moved.read_bytes()[:-30])
    moved.unlink()
    path.with_name("metadata.json").write_text("{}")


@pytest.mark.parametrize(
    ("name", "harm", "facts"),
    [
        ("recording.mp4", cut_in_half, "recording.mp4: .*damaged"),
        ("recording.mp4", index_first_then_cut, "recording.mp4: .*damaged"),
        ("recording.mp4", lambda path: path.unlink(), "recording.mp4: .*missing.*folder"),
        ("rendered.npz", cut_in_half, "rendered.npz: .*damaged"),
        ("rendered.npz", lambda path: path.unlink(), "rendered.npz: .*missing.*folder"),
        (
            "rendered.npz",
            lambda path: np.savez(path, reward=np.zeros(30, "f4")),
            "recording.mp4: .*24 frames.*30 steps.*31",
        ),
        (
            "rendered.npz",
            lambda path: np.savez(path, reward=[1.0], **{"action$forward": [1, 2]}),
            "rendered.npz: 'action.forward' has 2 rows.* 1 reward",
        ),
        ("rendered.npz", lambda path: np.savez(path, reward=[]), "rendered.npz: .*no steps"),
        (
            "rendered.npz",
            lambda path: np.savez(path, other=[1]),
            "rendered.npz: .*'reward'.*--format",
        ),
        ("metadata.json", cut_in_half, "metadata.json: .*damaged"),
        (
            "metadata.json",
            lambda path: path.write_text("[]"),
            "metadata.json: .*JSON object",
        ),
        (
            "metadata.json",
            lambda path: path.write_text('{"true_video_frame_count": 25}'),
            "recording.mp4: .*24 frames.*metadata.json.* 25",
        ),
    ],
)
def test_a_bad_stream_is_named_or_skipped(root, out, name, harm, facts):
    harm(root / ENVIRONMENT / "v3_a_b-0_1-2" / name)
    with pytest.raises(BadReplayError, match=facts) as caught:
        convert(root, out)
    assert "v3_a_b-0_1-2" in str(caught.value)
    assert [path.name for path in out.parent.iterdir()] == ["data"]
    assert len(convert(root, out, skip_bad=True).skipped) == 1
    assert lengths(open_store(out)) == [12]


def test_more_frames_than_stated_still_align(root, converted):
    expected = contents(converted(root))
    (root / ENVIRONMENT / "v3_a_b-0_1-2/metadata.json").write_text('{"true_video_frame_count": 22}')
    store = converted(root)
    assert contents(store) == expected
    assert codes(store)["minerl-extra-frames"] == 1


def test_a_cut_off_archive_is_refused(root, tmp_path, out):
    for kind in ("tar", "zip"):
        cut_in_half(archive := tmp_path / shutil.make_archive(str(tmp_path / "a"), kind, root))
        with pytest.raises(ReplayError, match=f"a.{kind}: .*cut off"):
            convert(archive, out)


def test_real_damage(corpus, root, out):
    stream = root / ENVIRONMENT / "v3_a_b-0_1-2"
    footage = bytearray((corpus / "minerl/samples/minerl-video-original/caves1.mp4").read_bytes())
    footage[900_000:920_000] = bytes(20_000)
    (stream / "recording.mp4").write_bytes(footage)
    with pytest.raises(ReplayError, match="recording.mp4.*damaged"):
        convert(root, out)
    shutil.copyfile(
        corpus / "minerl/samples/minerl-npz-damaged/treechop.npz", stream / "rendered.npz"
    )
    with pytest.raises(ReplayError, match="rendered.npz: .*damaged"):
        convert(root, out)

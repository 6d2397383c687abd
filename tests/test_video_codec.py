"""What is particular to the `video` codec: key frames, their followers, and FFmpeg's decoder."""

import io
import multiprocessing
import platform
import re
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import probes
import pytest
import zarr
from helpers import ROOT, assert_identical, codes, needs_zarr_3, pictures, posix_only, tries, values
from hypothesis import given, settings
from hypothesis import strategies as st
from robot_stores import marked_frames

from replaytool import ReplayError, add_field, convert, create_store, open_store, verify
from replaytool.layout.codecs import video
from replaytool.reader.index import index_of

CAMERA = "observation/camera"
LENGTHS = [9, 1, 2, 14, 5]


def write(path, lengths=LENGTHS, codec="video", **size):
    with create_store(path, codec=codec) as writer:
        for number, length in enumerate(lengths):
            marks = 20 * number + np.arange(length + 1)
            writer.add_episode({CAMERA: marked_frames(marks, **size), "action": marks[:-1]})
    return open_store(path)


def chunks_of(store):
    return index_of(store).snapshot.steps[CAMERA].files(0, store.num_steps)


def is_key(chunk):
    return chunk[8:12] == b"\0\0\1\xb3"


def mean_errors(found, expected):
    return np.abs(found.astype(float) - expected).reshape(len(found), -1).mean(axis=1)


@pytest.fixture
def packets_decoded(monkeypatch):
    calls, decode = [], video._Converter.decode

    def watched(converter, data):
        calls.append(bytes(data))
        return decode(converter, data)

    monkeypatch.setattr(video._Converter, "decode", watched)
    return calls


def test_every_other_step_of_an_episode_is_a_key_frame(out):
    store = write(out)
    assert store.fields[CAMERA].codec == "video:75" and store.summary()["format_version"] == 3
    assert list(map(is_key, chunks_of(store))) == (store.array("step_index") % 2 == 0).tolist()
    assert mean_errors(store.array(CAMERA), marked_frames(store.array("action"))).max() < 2
    following = store.array(f"next_{CAMERA}")
    assert mean_errors(following, marked_frames(store.array("action") + 1)).max() < 2


def test_frames_are_not_darkened(out):
    frames = pictures(8, 64, 64)
    with create_store(out, codec="video:90") as writer:
        writer.add_episode({CAMERA: frames})
    bias = (open_store(out).array(CAMERA).astype(float) - frames).mean()
    is_x86 = re.fullmatch(r"x86_64|amd64", platform.machine().lower())
    assert abs(bias) < (0.4 if is_x86 else 1.5)


@settings(max_examples=tries(60))
@given(
    st.integers(1, 50),
    st.integers(4, 70),
    st.sampled_from(["last", "first", "grey", "grey last", "grey first"]),
    st.integers(1, 100),
    st.booleans(),
)
def test_any_frame_is_stored_and_verifies(tmp_path_factory, height, width, layout, quality, noise):
    folder = tmp_path_factory.mktemp("shapes")
    frames = pictures(6, height, width)
    if noise:
        frames = np.random.default_rng(0).integers(256, size=frames.shape, dtype=np.uint8)
    frames = {
        "last": frames,
        "first": frames.transpose(0, 3, 1, 2),
        "grey": frames[..., 0],
        "grey last": frames[..., :1],
        "grey first": frames[:, None, ..., 0],
    }[layout]
    with create_store(folder / "raw.zarr") as writer:
        writer.add_episode({CAMERA: frames, "action": np.arange(5)})
    convert(folder / "raw.zarr", folder / "video.zarr", codec={CAMERA: f"video:{quality}"})
    assert verify(folder / "video.zarr", folder / "raw.zarr").damage == []
    if not noise:
        found = open_store(folder / "video.zarr").array(CAMERA)
        assert mean_errors(found, frames[:5]).max() < (4 if quality >= 75 else 16)


def test_a_side_that_mpeg_cannot_state_is_padded(out):
    frames = pictures(2, 8, 4096)
    with create_store(out, codec="video") as writer:
        writer.add_episode({CAMERA: frames})
    assert mean_errors(open_store(out).array(CAMERA), frames).max() < 5


def test_the_packets_do_not_depend_on_how_the_steps_arrive(tmp_path):
    whole = write(tmp_path / "whole.zarr", [7])
    reused = np.empty((48, 64, 3), np.uint8)
    with create_store(tmp_path / "steps.zarr", codec="video") as writer:
        for step, frame in enumerate(marked_frames(range(7))):
            reused[:] = frame
            writer.add_step({CAMERA: reused, "action": step})
            if step == 6:
                with pytest.raises(ReplayError):
                    writer.end_episode(final_observation={"camera": reused[:3]})
        writer.end_episode()
    assert chunks_of(open_store(tmp_path / "steps.zarr")) == chunks_of(whole)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_frame_is_the_same_whatever_was_read_before_it(out, small_shards, threads):
    write(out, [3, *LENGTHS] * 4, height=128, width=128)
    store = open_store(out, threads=threads)
    column = index_of(store).snapshot.steps[CAMERA]
    assert any(map(column.is_follower, range(0, store.num_steps, column.array.shard_rows)))
    video._idle_converters.cache_clear()
    expected = np.stack([column.copy(row, row + 1)[0] for row in range(store.num_steps)])
    sequences = store.sequences(1, fields=CAMERA)

    def check(seed):
        rows = np.random.default_rng(seed).integers(store.num_steps, size=1 + 9 * seed)
        assert_identical(sequences.take(rows)[CAMERA][:, 0], expected[rows])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(16)))


def test_a_batch_decodes_each_packet_once(out, packets_decoded):
    store = write(out)
    sequences = store.sequences(
        2, fields=[CAMERA, "next_observation"], offsets={CAMERA: [-1, 0, 5]}
    )
    packets_decoded.clear()
    next(iter(sequences.batches(len(sequences))))
    assert len(packets_decoded) == len(set(packets_decoded)) > 30
    packets_decoded.clear()
    store.episodes[0][CAMERA, 3]
    assert len(packets_decoded) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it counts FFmpeg's threads in /proc")
def test_reading_leaves_no_thread(out):
    store = write(out, height=240, width=320)
    video._idle_converters.cache_clear()
    before = probes.held()["threads"]
    store.array(CAMERA)
    assert probes.held()["threads"] == before


@posix_only("Windows cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_the_same_frames(out):
    store = write(out, height=240, width=320)
    expected = store.array(CAMERA)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: assert_identical(store.array(CAMERA), expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_damaged_key_frame_never_gives_a_smeared_follower(out):
    store = write(out, [6])
    key, path = chunks_of(store)[2], out / "steps" / CAMERA / "c.0"
    del store
    content = bytearray(path.read_bytes())
    content[content.index(key) + len(key) // 2] ^= 1
    path.write_bytes(content)
    episode = open_store(out).episodes[0]
    with pytest.raises(ReplayError, match=re.escape(f"{path}: frame 2")):
        episode[CAMERA, 3]
    assert mean_errors(episode[CAMERA, 4:], marked_frames([4, 5])).max() < 2


def test_merges_subsets_and_appends_copy_the_packets(tmp_path, out):
    first, second = write(tmp_path / "a.zarr"), write(tmp_path / "b.zarr", [3], "video:40")
    report = convert([first.path, second.path], out, jobs=2)
    assert chunks_of(open_store(out)) == chunks_of(first) + chunks_of(second) and not report.psnr
    assert open_store(out).fields[CAMERA].codec == "video"
    convert(first.select([3]), out, overwrite=True)
    convert(second, out, append=True)
    assert chunks_of(open_store(out)) == chunks_of(first)[12:26] + chunks_of(second)
    assert convert(second, out, append=True).num_episodes == 0


@pytest.mark.parametrize(
    ("edits", "kept", "encoded_again"),
    [
        ({"steps": lambda episode: slice(2, 8)}, [2, 3, 4, 5, 6, 7], 0),
        ({"steps": lambda episode: slice(3, 8)}, [3, 4, 5, 6, 7], 1),
        ({"steps": lambda episode: slice(0, 3)}, [0, 1, 2], 1),  # step 3 is the final observation
        ({"every": 2}, [0, 2, 4, 6, 8], 0),
        ({"every": 3}, [0, 3, 6, 9], 2),
        ({"every": 2, "steps": lambda episode: slice(1, None)}, [1, 3, 5, 7, 9], 5),
    ],
)
def test_an_edit_encodes_only_the_followers_that_lose_their_key_frames(
    tmp_path, out, edits, kept, encoded_again
):
    source = write(tmp_path / "a.zarr", [10], "video:90")
    report = convert(source, out, **edits)
    edited = open_store(out)
    assert codes(report).get("frames-encoded-again", 0) == encoded_again
    assert codes(report)["kept-jpeg-frames"] == len(kept) + 1 - encoded_again
    assert edited.fields[CAMERA].codec == "video:90" and is_key(chunks_of(edited)[0])
    assert mean_errors(edited.array(CAMERA), source.array(CAMERA)[kept]).max() < 1.5
    assert verify(out, source.path).damage == []


def test_a_store_changes_between_the_lossy_codecs_only_when_asked(tmp_path, out):
    source = write(tmp_path / "a.zarr", codec="jpeg")
    convert(source, out, codec=["video", "zstd"])
    assert open_store(out).fields[CAMERA].codec == "video:75" and verify(out, source.path).ok
    mixed = convert([source.path, out], tmp_path / "mixed.zarr")
    assert "jpeg-expanded" in codes(mixed)
    with pytest.raises(ReplayError, match="video:75.*append.*jpeg"):
        convert(source, out, append=True, codec="jpeg")
    with pytest.raises(ReplayError, match="jpeg and video were both requested"):
        convert(source, tmp_path / "both.zarr", codec=["jpeg", "video"])


def test_an_added_video_field_makes_a_store_version_3(out):
    write(out, codec="raw")
    add_field(out, "info/copy", lambda episode: episode[CAMERA], codec="video")
    store = open_store(out)
    assert store.summary()["format_version"] == 3 and verify(out).ok
    assert mean_errors(store.array("info/copy"), store.array(CAMERA)).max() < 2


@needs_zarr_3
@pytest.mark.filterwarnings("ignore:.*Zarr V3 specification")
def test_zarr_and_pyav_alone_decode_an_array_as_the_docs_say(out, small_shards):
    store = write(out, height=33, width=41)
    assert "camera" in dict(zarr.open_group(out, mode="r")["steps/observation"].members())
    page = (ROOT / "docs/format.md").read_text("utf-8")
    [code] = [b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "import av" in b]
    namespace = {}
    exec(code, namespace)
    for row in (0, 1, 9, 11, 25):
        found = namespace["read_frame"](out / "steps" / CAMERA, row, 33, 41)
        assert_identical(found, values(store, CAMERA)[row])


@pytest.mark.slow
@pytest.mark.skipif(np.__version__ < "2" or sys.version_info < (3, 11), reason="0.2.0 needs more")
def test_release_0_2_0_refuses_a_video_store(tmp_path):
    command = ["git", "archive", "aa3f5f261696a8d72eaf7d434c6d52fb9aed6f07", "replaytool"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the release's commit is not in this checkout")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    command = [sys.executable, "-m", "replaytool", "stats", ROOT / "tests/stores/v3.zarr"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and re.search(r"version 3.*Upgrade", result.stderr, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("datasets/samples/lerobot/v21_g1_partial", {"include": "*_29"}),
        ("collections/samples/rlds/bridge_dataset", {}),
        ("collections/generated/aloha/mobile_compressed", {}),
    ],
)
def test_real_robot_data_converts_verifies_and_trains(corpus, converted, name, options):
    store = converted(corpus / name, codec="video", **options)
    assert any(field.codec == "video:75" for field in store.fields.values())
    pytest.importorskip("torch")
    command = [sys.executable, ROOT / "examples/action_chunks.py", store.path]
    subprocess.run(command, check=True, capture_output=True)


def test_a_follower_that_loses_its_key_frame_keeps_its_own_quality(tmp_path, out):
    stores = [
        write(tmp_path / "fine.zarr", [6], "video:100"),
        write(tmp_path / "coarse.zarr", [4], "video:20"),
    ]
    convert(stores, tmp_path / "both.zarr")
    convert(tmp_path / "both.zarr", out, every=3)
    codec = index_of(open_store(out)).snapshot.steps[CAMERA].array.codec
    assert list(map(codec.quality_of, chunks_of(open_store(out)))) == [100, 100, 20, 20]

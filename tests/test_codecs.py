"""Compressed fields: choosing them, writing them, reading them, and finding their damage."""

import io
import pickle
import re
import shutil
import threading

import gymnasium
import numpy as np
import probes
import pytest
from helpers import (
    assert_identical,
    cli,
    contents,
    files_of,
    message,
    pictures,
    tries,
    values,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from replaytool import ReplayError, convert, create_store, open_store, verify
from replaytool.compat.gymnasium import RecordEpisodes
from replaytool.conversion import estimate, pipeline, plan
from replaytool.errors import ReplayWarning
from replaytool.layout.codecs import jpeg
from replaytool.layout.shards import Shard
from replaytool.reader import decoding
from replaytool.reader.index import index_of

CAMERA = "observation/camera"


def steps(number, length, final=True, **size):
    return {
        CAMERA: pictures(length + final, first=100 * number, **size),
        "observation/mark": 1000 * number + np.arange(length + final),
        "action": np.arange(length),
    }


def write_replays(folder, lengths, first=0, **size):
    folder.mkdir(exist_ok=True)
    for number, length in enumerate(lengths, first):
        arrays = steps(number, length, final=number % 3 != 1, **size)
        np.savez_compressed(folder / f"ep{number}.npz", **arrays)
    return folder


@pytest.fixture
def data(tmp_path):
    return write_replays(tmp_path / "data", [40, 9, 1, 70])


def codecs(path):
    return {n: f.codec for n, f in open_store(path).fields.items() if f.codec != "raw"}


def stored_files(path, name=CAMERA):
    store = open_store(path)
    return index_of(store).snapshot.steps[name].files(0, store.num_steps)


def decibels(first, second):
    return 10 * np.log10(255**2 / np.mean((first.astype(float) - second) ** 2))


ASSORTED = {
    "observation/rgb": np.zeros((2, 32, 32, 3), np.uint8),
    "observation/chw": np.zeros((2, 3, 32, 32), np.uint8),
    "observation/grey": np.zeros((2, 32, 32), np.uint8),
    "observation/depth": np.zeros((2, 32, 32, 3), np.uint8),
    "observation/seg_map": np.zeros((2, 32, 32, 3), np.uint8),
    "observation/rgba": np.zeros((2, 32, 32, 4), np.uint8),
    "observation/floats": np.zeros((2, 32, 32, 3), np.float32),
    "observation/grid": np.zeros((2, 7, 7, 3), np.uint8),
}
LARGE = dict.fromkeys(["rgb", "chw", "grey", "depth", "seg_map", "rgba", "floats"], "zstd")
COLOUR = {"rgb": "jpeg:90", "chw": "jpeg:90"}


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        ("raw", {}),
        ("JPG", COLOUR),
        ("zstd", LARGE),
        (["zstd", "jpeg"], LARGE | COLOUR),
        (["jpeg:50", "observation/chw=raw"], {"rgb": "jpeg:50"}),
        ({"observation/depth": "jpeg:100"}, {"depth": "jpeg:100"}),
        ({"observation": "jpeg"}, COLOUR | {"grey": "jpeg:90"}),
    ],
)
def test_which_fields_a_codec_applies_to(out, codec, expected):
    with create_store(out, codec=codec) as writer:
        writer.add_episode(ASSORTED)
    assert codecs(out) == {f"observation/{name}": text for name, text in expected.items()}
    is_lossy = any("jpeg" in text for text in expected.values())
    assert open_store(out).summary()["format_version"] == 1 + is_lossy


@pytest.mark.parametrize(
    ("codec", "pattern"),
    [
        ("png", "no codec 'png'"),
        ("jpeg:0", "from 1 to 100"),
        ("jpeg:101", "from 1 to 100"),
        (["raw", "zstd"], "raw and zstd"),
        ({"action": "jpeg"}, "'action' is int64"),
        ({"observation/camra": "jpeg"}, "Did you mean 'observation/camera'"),
        ({CAMERA: 90}, f"'{CAMERA}' to 90"),
    ],
)
def test_a_codec_that_cannot_work(data, out, codec, pattern):
    with pytest.raises(ReplayError, match=pattern):
        convert(data, out, codec=codec)
    assert not out.exists()


def test_a_conflict_with_compress_names_that_option(out):
    with pytest.raises(ReplayError, match="raw and zstd.*compress"):
        create_store(out, codec="raw", compress=True)


def test_a_codec_that_applies_to_no_field_is_mentioned(data, out):
    report = convert(data, out, codec="jpeg", fields="action")
    assert "FIELD=jpeg" in message(report, "unused-codec")
    assert len(report.warnings) == 1


@pytest.mark.parametrize(
    "arrange",
    [
        lambda frames: frames,
        lambda frames: frames.transpose(0, 3, 1, 2),
        lambda frames: frames[..., 0],
        lambda frames: frames[..., :1],
        lambda frames: frames[:, None, ..., 0],
    ],
)
def test_frames_are_what_pillow_decodes_and_near_the_original(out, small_shards, arrange):
    frames = arrange(pictures(301, 23, 41))
    with create_store(out, codec={CAMERA: "jpeg"}) as writer:
        writer.add_episode({CAMERA: frames, "action": np.arange(300)})
    [episode] = open_store(out).episodes
    decoded = np.stack([Image.open(io.BytesIO(file)) for file in stored_files(out)])
    expected = arrange(decoded if decoded.ndim == 4 else decoded[..., None])
    assert_identical(episode[CAMERA], expected)
    assert decibels(episode[CAMERA], frames[:-1]) > 35
    assert decibels(episode.final_observation[CAMERA], frames[-1]) > 35


@pytest.fixture(scope="module", params=["jpeg", "video"])
def twins(request, tmp_path_factory):
    """Stores with equal values: lossy, raw and Zstd. The frames are large, and get a chunk each."""
    folder = tmp_path_factory.mktemp("twins")
    data = write_replays(folder / "data", [12, 5, 1, 7], height=96, width=128)
    convert(data, folder / "lossy.zarr", codec={CAMERA: request.param, "observation/mark": "zstd"})
    for codec in ("raw", "zstd"):
        convert(folder / "lossy.zarr", folder / f"{codec}.zarr", codec=codec)
        assert codecs(folder / f"{codec}.zarr").get(CAMERA, "raw") == codec
    return folder


@settings(max_examples=tries(40))
@given(st.data(), st.sampled_from(["lossy", "zstd"]), st.integers(1, 4), st.integers(1, 5))
@pytest.mark.slow
def test_every_sampler_gives_a_raw_stores_batches(twins, data, codec, threads, length):
    fields = ["observation", *data.draw(st.sampled_from([[], ["next_observation"]]))]
    pad = data.draw(st.none() | st.tuples(*[st.integers(0, length - 1)] * 2))
    offsets = data.draw(st.none() | st.just({CAMERA: [-2, 0, 0, 3]}))
    size, seed = data.draw(st.integers(1, 9)), data.draw(st.integers(0, 9))

    def samples(store):
        sequences = pickle.loads(
            pickle.dumps(store.sequences(length, fields=fields, pad=pad, offsets=offsets))
        )
        yield from (sequences[0], sequences[-1], *sequences.__getitems__([1, 1, 0]))
        yield from sequences.batches(size, seed=seed)
        yield from store.lanes(size, length, fields=fields, seed=seed)

    found = samples(open_store(twins / f"{codec}.zarr", threads=threads))
    for batch, expected in zip(found, samples(open_store(twins / "raw.zarr")), strict=True):
        np.testing.assert_equal(batch, expected)


def test_statistics_stats_and_show(twins, tmp_path):
    lossy, raw = (open_store(twins / f"{codec}.zarr") for codec in ("lossy", "raw"))
    np.testing.assert_equal(lossy.statistics(), raw.statistics())
    assert lossy.fields[CAMERA].codec in cli("stats", lossy.path).output
    assert cli("show", lossy.path, "-o", tmp_path / "sheet.png").exit_code == 0


@pytest.fixture
def decoded(monkeypatch):
    """The array, chunk and thread of each decoding."""
    calls, decode_into = [], Shard.decode_into

    def watched(shard, out, chunk):
        calls.append((shard.path, chunk, threading.get_ident()))
        decode_into(shard, out, chunk)

    monkeypatch.setattr(Shard, "decode_into", watched)
    return calls


@pytest.mark.parametrize("twins", ["jpeg"], indirect=True)
@pytest.mark.parametrize("codec", ["lossy", "zstd"])
def test_a_batch_decodes_each_chunk_once(twins, decoded, codec):
    sequences = open_store(twins / f"{codec}.zarr").sequences(
        4, fields=["observation", "next_observation"], offsets={CAMERA: [-1, 0, 5]}
    )
    next(iter(sequences.batches(len(sequences))))
    assert len(decoded) == len(set(decoded)) > 20


@pytest.mark.parametrize("twins", ["jpeg"], indirect=True)
def test_threads_share_the_work_and_end_with_the_call(twins, decoded, monkeypatch):
    both, work = threading.Barrier(2, timeout=30), decoding._work
    monkeypatch.setattr(decoding, "_work", lambda jobs: (both.wait(), work(jobs)))
    batches = iter(
        open_store(twins / "lossy.zarr", threads=2).sequences(1).batches(25, epochs=None)
    )
    before = threading.enumerate()
    for _ in range(200):
        next(batches)
        assert threading.enumerate() == before
        if len({thread for *_, thread in decoded}) > 1:
            break
    else:
        pytest.fail("one thread decoded everything")
    assert probes.children() == []


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("share", [0, 0.3, 0.9])
@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_a_damaged_frame_names_its_file(data, out, codec, threads, share):
    convert(write_replays(data, [30], height=96, width=128), out, codec=codec, include="ep0")
    file, [path] = stored_files(out)[17], (out / "steps" / CAMERA).glob("c.*")
    content = bytearray(path.read_bytes())
    content[content.index(file) + int(share * len(file))] ^= 1
    path.write_bytes(content)
    with pytest.raises(ReplayError, match=re.escape(f"{path}: frame 17")):
        list(open_store(out, threads=threads).sequences(1).batches(30))
    [finding] = verify(out).damage
    assert (finding.file, finding.episodes) == (str(path), ["ep0"])
    with pytest.raises(ReplayError, match=re.escape(str(path))):
        convert(out, out.with_name("copy.zarr"))


@pytest.mark.parametrize("codec", ["jpeg:70", "video"])
def test_the_psnr_is_measured(data, out, converted, codec):
    report = convert(data, out, codec=codec)
    true = decibels(values(open_store(out), CAMERA), values(converted(data), CAMERA))
    assert report.psnr == {CAMERA: pytest.approx(true, abs=0.5)}
    assert verify(out, data).psnr == {CAMERA: pytest.approx(true, abs=0.05)}
    assert f"{report.psnr[CAMERA]:.1f} dB" in message(open_store(out), "lossy-jpeg")


@pytest.mark.parametrize("codec", ["jpeg:30", "jpeg:90", "video:30", "video:90"])
@pytest.mark.parametrize(
    ("row", "change"),
    [
        (5, lambda frames: frames[6]),
        (5, lambda frames: frames[5] + 1),
        (40, lambda frames: frames[39]),
    ],
)
def test_verify_catches_a_frame_that_is_off_by_one(data, out, codec, row, change):
    convert(data, out, codec=codec)
    arrays = steps(0, 40)
    arrays[CAMERA][row] = change(arrays[CAMERA])
    np.savez(data / "ep0.npz", **arrays)
    [finding] = verify(out, data).damage
    assert ("step 5" if row == 5 else "final observation") in finding.message


def test_merging_and_appending_never_encode_again(data, tmp_path, out, small_shards, monkeypatch):
    first, second = tmp_path / "first.zarr", tmp_path / "second.zarr"
    convert(data, first, codec="jpeg:60")
    convert(write_replays(tmp_path / "more", [200], first=5), second, codec="jpeg:95")
    expected = stored_files(first) + stored_files(second)
    convert([first, second], out)
    assert stored_files(out) == expected and codecs(out) == {CAMERA: "jpeg"}
    assert verify(out, [first, second]).ok
    convert(first, out, overwrite=True, codec="jpeg")
    assert codecs(out) == {CAMERA: "jpeg:60"}
    convert(second, out, append=True)
    assert stored_files(out) == expected and verify(out, [first, second]).ok


def test_a_merge_with_a_raw_store_loses_nothing_more(data, tmp_path, out):
    lossy, raw = tmp_path / "lossy.zarr", tmp_path / "raw.zarr"
    convert(data, lossy, codec="jpeg")
    convert(write_replays(tmp_path / "more", [3], first=5), raw)
    convert([lossy, raw], out)
    assert contents(out) == contents(lossy) + contents(raw)


@pytest.mark.parametrize("codec", ["jpeg:60", "video:60"])
def test_an_append_follows_the_store(data, tmp_path, out, small_shards, codec):
    convert(data, out, codec=codec)
    write_replays(data, [90], first=4)
    (data / "ep0.npz").touch()
    with pytest.raises(ReplayError, match=f"{codec}.*append.*zstd"):
        convert(data, out, append=True, codec="zstd")
    assert convert(data, out, append=True).num_episodes == 1
    convert(data, whole := tmp_path / "whole.zarr", codec=codec, jobs=2)
    assert stored_files(out) == stored_files(whole) and contents(out) == contents(whole)


@pytest.mark.parametrize("codec", ["jpeg:60", "video:60"])
def test_only_encoded_frames_reach_the_disk_and_a_run_resumes(
    data, tmp_path, out, monkeypatch, codec
):
    write_replays(data, [20] * 6, height=96, width=128)
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 100_000)

    def stop(progress):
        if progress.steps >= 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(data, out, codec=codec, on_progress=stop)
    work = files_of(tmp_path / ".out.zarr.partial")
    spools = sum(len(content) for name, content in work.items() if name.startswith("scratch"))
    assert 0 < spools < pictures(20, 96, 128).nbytes / 2
    resumed = convert(data, out, codec=codec)
    unbroken = convert(data, tmp_path / "unbroken.zarr", codec=codec)
    assert resumed.resumed_episodes == 5 and resumed.psnr == pytest.approx(unbroken.psnr)
    assert contents(out) == contents(unbroken.output)


@pytest.mark.slow
def test_a_dry_run_estimates_each_codec(data, out):
    write_replays(data, [150] * 4, height=96, width=128)
    sizes = convert(data, out, dry_run=True, codec="jpeg:40").codec_bytes
    for name, codec in {
        "chosen": "jpeg:40",
        "raw": "raw",
        "zstd": "zstd",
        "jpeg": "jpeg",
        "video": "video",
    }.items():
        convert(data, out, overwrite=True, codec=codec)
        on_disk = sum(map(len, files_of(out / "steps").values()))
        assert sizes[name] == pytest.approx(on_disk, rel=0.3), name
    assert ", jpeg " in cli("convert", data, out, "--overwrite", "--dry-run").output


@pytest.mark.parametrize("has_step_counts", [True, False])
def test_a_large_raw_store_is_announced_first(corpus, tmp_path, out, monkeypatch, has_step_counts):
    monkeypatch.setattr(estimate, "_WORTH_ADVICE_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 8)
    path = "samples/rlds/mt_opt_rlds" if has_step_counts else "generated/libero/regenerated"
    monkeypatch.setattr(estimate, "_FAR_LARGER", 5 if has_step_counts else 0.5)
    source, advice = corpus / "collections" / path, []

    def listen(warning):
        assert not list(tmp_path.rglob("c.0*"))
        advice.append(warning)

    report = convert(source, out, on_advice=listen)
    assert report.warnings == advice
    assert "--codec jpeg" in message(report, "large-raw-store")
    assert cli("convert", source, out, "--overwrite").output.count("--codec jpeg") == 1
    assert convert(source, out, overwrite=True, codec="raw").warnings == []


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (24, 40, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.frames = iter(pictures(4))
        return next(self.frames), {}

    def step(self, action):
        return next(self.frames), 0.0, bool(action), False, {}


def test_a_recorder_takes_a_codec(out):
    with RecordEpisodes(Camera(), out, codec="jpeg:95") as env:
        env.reset()
        for action in (0, 0, 1):
            env.step(action)
    [episode] = open_store(out).episodes
    assert codecs(out) == {"observation": "jpeg:95"}
    assert decibels(episode["next_observation"], pictures(4)[1:]) > 40


def test_a_files_quality_is_read_from_its_tables():
    frame = pictures(1)[0]
    for quality in range(1, 101):
        codec = jpeg.Jpeg(frame.shape)
        file = jpeg.encode(frame, quality)
        assert codec.is_encoding_of(frame, file, codec.decoded([file])[0])


@pytest.mark.parametrize("quality", [None, 50, 90])
@pytest.mark.slow
def test_an_append_knows_its_episodes_whatever_was_mixed_in(corpus, tmp_path, out, quality):
    source, other = tmp_path / "source", tmp_path / "other.zarr"
    shutil.copytree(corpus / "collections/generated/rlds/fractal_like", source)
    count = convert(source, out, codec=f"jpeg:{quality}" if quality else "jpeg").num_episodes
    convert(source, other, codec="jpeg:20", include="*_0")
    convert(other, out, append=True)
    for codec in (None, "jpeg"):
        for path in source.rglob("*"):
            path.touch()
        assert convert(source, out, append=True, codec=codec).already_present == count
    assert verify(out, source).damage == []
    with pytest.raises(ReplayError, match="append.*jpeg:70"):
        convert(source, out, append=True, codec="jpeg:70")


def test_a_jpeg_store_is_never_decoded_without_a_warning(data, tmp_path, out):
    convert(data, lossy := tmp_path / "lossy.zarr", codec="jpeg")
    convert(write_replays(tmp_path / "more", [3], first=5), raw := tmp_path / "raw.zarr")
    convert(lossy, out, resize="16x16")
    assert codecs(out) == {CAMERA: "jpeg:90"}
    for source, options in (([lossy, raw], {}), (lossy, {"compress": True})):
        report = convert(source, out, overwrite=True, **options)
        assert len(report.warnings) == 1 and CAMERA in message(report, "jpeg-expanded")
    assert convert(lossy, out, overwrite=True, codec="raw").warnings == []


def test_images_that_jpeg_skips_are_named(tmp_path, out):
    with (
        pytest.warns(ReplayWarning, match="FIELD=jpeg") as caught,
        create_store(source := tmp_path / "source.zarr", codec="jpeg") as writer,
    ):
        writer.add_episode({"observation/depth_camera": pictures(3)})
    assert caught.pop(ReplayWarning).message.code == "unused-codec"
    convert(source, out, codec="jpeg")
    assert "--codec observation/depth_camera=jpeg" in message(open_store(out), "jpeg-not-applied")

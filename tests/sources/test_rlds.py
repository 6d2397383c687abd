"""RLDS folders that the tests write with the protobuf library, intact or broken in many ways."""

import gzip
import io
import json
import shutil
import struct
import tracemalloc

import google_crc32c
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from helpers import assert_identical, codes, contents, lengths, message, pictures, values
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from replaytool import ReplayError, convert, open_store
from replaytool.sources.formats.rlds import last_row, records
from replaytool.versions import message_class


def example_class(packed):
    kinds = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")
    for name, fields in {
        "Bytes": [("value", "BYTES", True)],
        "Floats": [("value", "FLOAT", True)],
        "Ints": [("value", "INT64", True)],
        "Feature": [
            ("bytes", "Bytes", False),
            ("floats", "Floats", False),
            ("ints", "Ints", False),
        ],
        "Entry": [("key", "STRING", False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }.items():
        message = schema.message_type.add(name=name)
        for number, (label, kind, repeated) in enumerate(fields, 1):
            field = message.field.add(name=label, number=number)
            field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            if kind.isupper():
                field.type = getattr(kinds, f"TYPE_{kind}")
            else:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            if kind in ("FLOAT", "INT64"):
                field.options.packed = packed
    (pool := descriptor_pool.DescriptorPool()).Add(schema)
    return message_class(message_factory, pool.FindMessageTypeByName("Example"))


EXAMPLES = {packed: example_class(packed) for packed in (True, False)}


def record(steps, packed=True):
    example = EXAMPLES[packed]()
    for name, rows in steps.items():
        key = name[1:] if name.startswith("/") else f"steps/{name}"
        feature = example.features.feature.add(key=key).value
        if rows.dtype.kind == "f":
            feature.floats.value.extend(rows.ravel().tolist())
        elif rows.dtype.kind == "O":
            feature.bytes.value.extend(rows.ravel().tolist())
        else:
            feature.ints.value.extend(rows.astype(np.int64).ravel().tolist())

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    payload = example.SerializeToString()
    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def write_rlds(folder, shards, packed=True, **dtypes):
    folder.mkdir(parents=True, exist_ok=True)
    members = {
        name: {
            "tensor": {
                "dtype": dtypes.get(name, rows.dtype.name.replace("object", "string")),
                "shape": {"dimensions": list(map(str, rows.shape[1:]))},
            }
        }
        for name, rows in shards[0][0].items()
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": members}}, "length": "-1"}}
    (folder / "features.json").write_text(
        json.dumps({"featuresDict": {"features": {"steps": steps}}})
    )
    size = 0
    for number, episodes in enumerate(shards):
        path = folder / f"toy-train.tfrecord-{number:05}-of-{len(shards):05}"
        size += path.write_bytes(b"".join(record(e, packed) for e in episodes)) - 16 * len(episodes)
    split = {"name": "train", "shardLengths": [str(len(s)) for s in shards], "numBytes": str(size)}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": [split]}))
    return folder


def walk(number, rows=4, last_action=0):
    return {
        "observation": 100 * number + np.arange(rows),
        "action": np.r_[np.arange(1, rows), last_action],
        "is_last": np.arange(rows) == rows - 1,
    }


@pytest.fixture
def source(tmp_path):
    return write_rlds(tmp_path / "toy", [[walk(2 * n), walk(2 * n + 1)] for n in range(3)])


def shard(source, number):
    return source / f"toy-train.tfrecord-0000{number}-of-00003"


def ids(path):
    return [
        int(episode.id.removeprefix("toy/train/episode_")) for episode in open_store(path).episodes
    ]


@settings(max_examples=40)
@given(st.data(), st.integers(1, 9), st.booleans(), st.sampled_from([12, 64, 1 << 16]))
@pytest.mark.slow
def test_values_are_those_that_protobuf_wrote(tmp_path_factory, data, rows, packed, run_bytes):
    kinds = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32"]
    shapes = st.sampled_from([(), (1,), (5,), (2, 3)])
    steps = {kind: data.draw(arrays(kind, (rows, *data.draw(shapes)))) for kind in kinds}
    words = data.draw(st.lists(st.text(max_size=200), min_size=rows, max_size=rows))
    steps["words"] = np.array([word.encode() for word in words], object)
    folder = tmp_path_factory.mktemp("rlds")
    with pytest.MonkeyPatch.context() as patch, np.errstate(invalid="ignore"):
        patch.setattr(records, "_RUN_BYTES", run_bytes)
        patch.setattr("replaytool.sources.decoders.rows.BLOCK_BYTES", 200)
        convert(write_rlds(folder / "in", [[steps]], packed), folder / "out.zarr")
    [episode] = (store := open_store(folder / "out.zarr")).episodes
    for kind in kinds:
        assert_identical(episode[f"info/{kind}"], steps[kind])
    assert [store.fields["info/words"].categories[code] for code in episode["info/words"]] == words


def test_the_last_row_is_decided_for_the_whole_dataset(tmp_path, converted):
    source = write_rlds(tmp_path / "toy", [[walk(0), walk(1)], [walk(2, last_action=5)]])
    assert lengths(converted(source)) == [4, 4, 4]
    assert lengths(converted(source, include="*_0")) == [4]
    explicit = converted(source, options={"last_row": "filler"})
    assert lengths(explicit) == [3, 3, 3] and codes(explicit)["rlds-nonzero-last-row"] == 1
    assert explicit.episodes[2].final_observation["observation"] == 203


def test_filler_rows_can_be_kept(source, converted):
    assert values(converted(source), "action").tolist() == [1, 2, 3] * 6
    assert (
        values(converted(source, options={"last_row": "real"}), "action").tolist()
        == [1, 2, 3, 0] * 6
    )


def test_a_real_last_row_that_the_sample_missed_stops_the_run(tmp_path, out, monkeypatch):
    monkeypatch.setattr(last_row, "_SAMPLED_EPISODES", 2)
    source = write_rlds(tmp_path / "toy", [[walk(0), walk(1), walk(2, last_action=5)]])
    with pytest.raises(ReplayError, match="episode_2'.*last_row=real"):
        convert(source, out, skip_bad=True)


def test_an_episode_of_only_filler_is_counted(tmp_path, converted):
    store = converted(write_rlds(tmp_path / "toy", [[walk(0), walk(1, rows=1)]]))
    assert lengths(store) == [3] and codes(store)["empty-episodes"] == 1


def test_a_few_shards_now_and_the_rest_later(source, tmp_path, out, converted):
    whole = contents(converted(source))
    shard(source, 1).rename(tmp_path / "aside")
    with pytest.raises(ReplayError, match="1 of its 3 shards.*00001.*2 of its 6.*--skip-bad"):
        convert(source, out)
    assert convert(source, out, include="*_[014]", dry_run=True).num_episodes == 3
    assert len(convert(source, out, skip_bad=True).skipped) == 1 and ids(out) == [0, 1, 4, 5]
    (tmp_path / "aside").rename(shard(source, 1))
    convert(source, out, append=True)
    assert sorted(contents(out)) == whole


@pytest.mark.parametrize(
    ("change", "cause", "left"),
    [
        (lambda data: data[:-9], "ends inside a record", [2]),
        (lambda data: data[: len(record(walk(2)))], "1 episode, .*dataset_info.json.* 2", [2]),
        (lambda data: data + record(walk(9)), "3 episodes, .*dataset_info.json.* 2", [2, 3]),
        (lambda data: data.replace(b"\1\2\3\0", b"\1\2\3\7", 1), "record 0: .*checksum", [3]),
        (lambda data: b"\1" + data[1:], "record.*byte 0", []),
        (lambda data: b"", "empty", []),
        (lambda data: b"<html>403</html>", "error page", []),
    ],
)
def test_a_damaged_shard_loses_only_its_own_episodes(source, out, change, cause, left):
    shard(source, 1).write_bytes(change(shard(source, 1).read_bytes()))
    with pytest.raises(ReplayError, match=f"00001-of-00003.*{cause}"):
        convert(source, out)
    convert(source, out, skip_bad=True)
    assert ids(out) == [0, 1, *left, 4, 5] and set(lengths(open_store(out))) == {3}


def restate(source, **changes):
    stated = json.loads((path := source / "dataset_info.json").read_bytes())
    stated["splits"][0] |= changes
    path.write_text(json.dumps(stated))


def test_a_shard_written_after_the_last_description_is_read(source, out):
    restate(source, shardLengths=["2", "2"])
    assert codes(convert(source, out))["rlds-unlisted-shards"] == 1 and ids(out) == list(range(6))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"filepathTemplate": "{DATASET.__class__}-{SHARD_INDEX}"},
            "'filepathTemplate'.*__class__",
        ),
        (
            {"filepathTemplate": "../toy/toy-train.tfrecord-{SHARD_X_OF_Y}"},
            "00000-of-00003: .*dataset_info.json.*'toy'",
        ),
        ({"shardLengths": ["2", "2", str(10**15)]}, "2 episodes.*1,000,000,000,000,000"),
        ({"shardLengths": ["two"]}, "dataset_info.json: .*'two'"),
    ],
)
def test_dataset_info_that_does_not_match_the_shards(source, out, changes, cause):
    restate(source, **changes)
    with pytest.raises(ReplayError, match=cause):
        convert(source, out)


@pytest.mark.parametrize(("dtype", "cause"), [("int8", "cannot hold"), ("float32", "integers")])
def test_features_that_do_not_match_the_records(tmp_path, out, dtype, cause):
    with pytest.raises(ReplayError, match=f"steps/observation.*{cause}.*features.json.*{dtype}"):
        convert(write_rlds(tmp_path / "toy", [[walk(3)]], observation=dtype), out)


def test_files_that_only_resemble_rlds_get_specific_errors(source, tmp_path, out):
    with pytest.raises(ReplayError, match="00000-of-00003: .*dataset_info.json.*features.json"):
        convert(shard(source, 0), out)
    (folder := tmp_path / "own").mkdir()
    (folder / "run_1-00000-of-00100").write_bytes(gzip.compress(record(walk(0))))
    with pytest.raises(ReplayError, match="gzipped TFRecord"):
        convert(folder, out)
    (source / "features.json").write_text('{"featuresDict": {"features": {"label": {"text": {}}}}}')
    with pytest.raises(ReplayError, match="features.json: .*'steps'.*RLDS"):
        convert(source, out)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives_and_workers_give_the_same(source, tmp_path, converted, kind):
    archive = shutil.make_archive(tmp_path / "packed", kind, source)
    assert contents(converted(archive, jobs=2)) == contents(converted(source))


@pytest.mark.slow
def test_a_long_record_is_never_held_whole(tmp_path, out):
    steps = {"observation": np.ones((4000, 4096), np.float32), "action": np.ones(4000, int)}
    source = write_rlds(tmp_path / "toy", [[steps]])
    tracemalloc.start()
    convert(source, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < steps["observation"].nbytes / 2


def test_zero_rewards_do_not_imply_filler_if_the_action_cannot_be_read(tmp_path, converted):
    source = write_rlds(
        tmp_path / "toy", [[walk(0, last_action=7) | {"reward": np.zeros(4, "f4")}]]
    )
    described = json.loads((source / "features.json").read_bytes())
    steps = described["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    steps["featuresDict"]["features"]["action"]["tensor"]["shape"] = {"dimensions": ["-1"]}
    (source / "features.json").write_text(json.dumps(described))
    assert lengths(converted(source)) == [4]


def moving(actions, terminated=False):
    """Return an episode whose reward is 1 for each action that is not zero."""
    rows = np.arange(len(actions))
    return {
        "observation": np.float32(rows + 1),
        "action": np.array(actions),
        "reward": np.float32(np.array(actions) != 0),
        "is_last": rows == rows[-1],
        "is_terminal": (rows == rows[-1]) & terminated,
    }


def test_filler_in_terminated_episodes_only(tmp_path, converted):
    episodes = [moving([1.0, 2, 3, 4])] * 20 + [moving([1.0, 2, 3, 0], terminated=True)]
    store = converted(write_rlds(tmp_path / "toy", [episodes], action="float32"))
    assert lengths(store) == [4] * 20 + [3] and "rlds-last-row-mixed" in codes(store)
    timed_out, ended = store.episodes[-2:]
    assert timed_out.truncated and timed_out.final_observation is None
    assert ended.terminated and ended.final_observation["observation"] == 4
    assert ended["reward"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "others",
    [
        [moving([1, 2, 3, 4]), moving([1, 2, 3, 0], terminated=True)],  # 0 is a discrete action
        [moving([1.0, 2, 3, 4]), moving([1.0, 2, 0, 0], terminated=True)],  # it came to rest
        [moving([1.0, 2, 3, 4], terminated=True), moving([1.0, 2, 3, 0], terminated=True)],
        [moving([1.0, 2, 3, 4]), moving([1.0, 2, 3, 0])],
    ],
)
def test_zeros_that_prove_nothing_are_steps_unless_the_user_knows(tmp_path, converted, others):
    source = write_rlds(tmp_path / "toy", [others])
    assert lengths(converted(source)) == [4, 4]
    assert lengths(converted(source, options={"last_row": "mixed"})) == [4, 3]


def test_d4rls_made_up_final_observations_are_left_out(tmp_path, converted, monkeypatch):
    monkeypatch.setattr(last_row, "_SAMPLED_EPISODES", 1)
    source = write_rlds(tmp_path / "toy", [[moving([1.0, 2, 0], True), moving([1.0, 2, 3])]])
    restate(source, filepathTemplate="toy-train.tfrecord-{SHARD_X_OF_Y}")
    info = source / "dataset_info.json"
    info.write_text(info.read_text().replace('"toy"', '"d4rl_mujoco_hopper"'))
    store = converted(source)
    assert lengths(store) == [2, 3] and codes(store)["rlds-false-final-observations"] == 1
    assert [episode.final_observation for episode in store.episodes] == [None, None]


def tensor(dtype, *shape, **more):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


def sequence(length, feature):
    return {"sequence": {"feature": feature, "length": str(length)}}


def write_with(folder, extras, in_steps=(), outside=()):
    """Write a walk for each dict of extra keys. A key that starts with / is outside the steps."""
    write_rlds(folder, [[walk(0)], [walk(0, last_action=5) | each for each in extras]])
    next(folder.glob("*00000-of*")).unlink()
    restate(folder, shardLengths=[str(len(extras))], numBytes="0")
    next(folder.glob("*00001-of*")).rename(folder / "toy-train.tfrecord-00000-of-00001")
    described = json.loads((folder / "features.json").read_bytes())
    features = described["featuresDict"]["features"]
    features["steps"]["sequence"]["feature"]["featuresDict"]["features"].update(in_steps)
    features.update(outside)
    (folder / "features.json").write_text(json.dumps(described))
    return folder


def in_sequences(key, items, *lengths):
    """Return the keys under which TFDS stores a sequence that is inside another."""
    listed = {f"{key}/ragged_row_lengths_{n}": np.array(each) for n, each in enumerate(lengths)}
    return {f"{key}/ragged_flat_values": items} | listed


def png_files(frames):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    return np.array([file.getvalue() for file in files], object)


def test_sequences_of_fixed_length_are_axes(tmp_path, converted):
    tips, grid = np.float32(np.arange(24).reshape(4, 2, 3)), np.arange(24).reshape(4, 3, 2)
    frames, words = pictures(8), np.array([b"a", b"b"] * 4, object)
    stored = in_sequences("hand/tips", tips, [2] * 4) | in_sequences("hand/name", words, [2] * 4)
    stored |= in_sequences("grid", grid, [3] * 4, [2] * 12)
    stored |= in_sequences("views", png_files(frames), [2] * 4)
    stored |= in_sequences("seen/box", np.arange(3), [1, 2, 0, 0])
    stored |= {"/goal": np.arange(3)} | in_sequences("/corners", np.arange(4), [2, 2])
    hand = {"featuresDict": {"features": {"tips": tensor("float32", 3), "name": {"text": {}}}}}
    in_steps = {
        "hand": sequence(2, hand),
        "grid": sequence(3, sequence(2, tensor("int64"))),
        "views": sequence(2, {"image": {"dtype": "uint8"}}),
        "seen": sequence(-1, {"featuresDict": {"features": {"box": tensor("int64")}}}),
    }
    outside = {
        "goal": sequence(3, tensor("int64")),
        "corners": sequence(2, sequence(2, tensor("int64"))),
    }
    store = converted(write_with(tmp_path / "toy", [stored], in_steps, outside))
    assert_identical(values(store, "info/hand/tips"), tips)
    assert_identical(values(store, "info/grid"), np.int64(grid))
    assert_identical(values(store, "info/views"), frames.reshape(4, 2, *frames.shape[1:]))
    assert values(store, "info/hand/name").tolist() == [["a", "b"]] * 4
    metadata = store.episodes[0].metadata
    assert (metadata["goal"], metadata["corners"]) == ([0, 1, 2], [[0, 1], [2, 3]])
    [left_out] = message(store, "left-out").splitlines()
    assert "'steps/seen'" in left_out


def test_a_sequence_must_have_its_stated_length(tmp_path, out):
    stored = in_sequences("pair", np.arange(8), [1, 3, 2, 2])
    source = write_with(tmp_path / "toy", [stored], {"pair": sequence(2, tensor("int64"))})
    with pytest.raises(ReplayError, match="'steps/pair'.*length is not 2"):
        convert(source, out)


def test_only_an_optional_feature_may_be_missing(tmp_path, converted, out):
    extras = [{"/rating": np.float32([4]), "/remark": np.array([b"good"], object)}, {}]
    extras[0]["force"] = np.arange(4)
    outside = {"rating": tensor("float32", optional=True), "remark": {"text": {}}}
    in_steps = {"force": tensor("int64", optional=True)}
    store = converted(write_with(tmp_path / "toy", extras, in_steps, outside))
    found = [(each.metadata["rating"], each.metadata["remark"]) for each in store.episodes]
    assert found == [(4, "good"), (None, None)]
    assert "'info/force'" in message(store, "dropped-optional-field")
    with pytest.raises(ReplayError, match="record 1: .*'rating'"):
        convert(write_with(tmp_path / "strict", extras, (), {"rating": tensor("float32")}), out)


def test_image_files_that_are_declared_as_strings_are_images(tmp_path, converted):
    source = write_rlds(tmp_path / "toy", [[walk(0) | {"observation": png_files(pictures(4))}]])
    [episode] = converted(source).episodes
    assert_identical(episode["observation"], pictures(4)[:3])
    assert_identical(episode.final_observation["observation"], pictures(4)[3])


def test_flags_and_files_that_are_not_stored_are_named(tmp_path, converted):
    source = write_rlds(tmp_path / "toy", [[walk(0) | {"is_first": np.arange(4) % 2 == 0}]])
    (source / "steps-action.labels.txt").write_text("stay\ngo\n")
    (source / "metadata.json").write_text('{"robot": "arm"}')
    store = converted(source)
    assert codes(store)["rlds-early-end-flag"] == 1
    assert "'metadata.json', 'steps-action.labels.txt'" in message(store, "left-out")

"""Editing episodes while they are converted, against a slow reference and on real robots' data."""

import json
import os
import statistics
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import cv2
import numpy as np
import pytest
from helpers import (
    assert_identical,
    cli,
    codes,
    contents,
    lengths,
    message,
    mostly_slow,
    pictures,
    python,
    values,
    write_npz,
    write_store,
)

from replaytool import ReplayError, convert, create_store, open_store, verify
from replaytool.conversion import pipeline, plan
from replaytool.conversion.edits import held
from replaytool.fields import Coded
from replaytool.reader.index import index_of
from replaytool.sources.base import Bad, End, Format, Steps, Task

TEXTS = ("lift", "push", "wait")


def replaying(tmp_path, events, fps=30):
    """Return a source, and a format that reads these events (or a function's) from it."""
    (tmp_path / "a.bin").write_text("events")
    read = events if callable(events) else partial(iter, events)
    return tmp_path / "a.bin", Format("events", lambda files, _: [Task("a", files, read, fps=fps)])


def convert_events(tmp_path, events, **options):
    source, format = replaying(tmp_path, events)
    report = convert(source, tmp_path / "out.zarr", format=format, overwrite=True, **options)
    assert verify(report.output, source, format=format).damage == []
    return open_store(report.output)


def random_episode(random, name):
    """Return an episode as a list of steps, in which a robot rests, moves and rests again."""
    rests = random.integers(0, 9, 2)
    moves = random.normal(size=(random.integers(1, 14), 3)) * [1, 1, 0.001]
    deltas = np.concatenate([np.zeros((rests[0], 3)), moves, np.zeros((rests[1] + 1, 3))])
    states = deltas.cumsum(0) - deltas + random.normal(size=deltas.shape) * 0.002
    actions = deltas if random.random() < 0.5 else states + deltas
    rows = [
        {
            "observation/state": state,
            "observation/camera": random.integers(0, 256, (9, 12, 3), np.uint8),
            "observation/said": TEXTS[0],
            "action": action.astype(np.float32),
            "reward": np.float32(random.normal() if random.random() < 0.1 else 0),
            "info/task": TEXTS[random.integers(3)],
            "info/number": np.int64(number),
        }
        for number, (state, action) in enumerate(zip(states, actions, strict=True))
    ]
    return {
        "id": name,
        "steps": rows[:-1],
        "final": observation_of(rows[-1]) if random.random() < 0.7 else None,
        "ending": ("terminated", "truncated", "unfinished")[random.integers(3)],
    }


def observation_of(row):
    return {name: value for name, value in row.items() if name.startswith("observation/")}


def interleaved(random, episodes):
    """Return the episodes' events in blocks of random sizes. They begin in their given order."""

    def block(rows):
        arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        if "info/task" in arrays:
            arrays["info/task"] = Coded(np.array([*map(TEXTS.index, arrays["info/task"])]), TEXTS)
        return arrays

    queues = []
    for each in episodes:
        steps = each["steps"]
        cuts = np.flatnonzero(random.random(len(steps) - 1) < random.random()) + 1
        bounds = zip([0, *cuts], [*cuts, len(steps)], strict=True)
        flags = each["ending"] == "terminated", each["ending"] == "truncated"
        end = End(each["id"], *flags, each["final"] and block([each["final"]]), {"seed": 1})
        queues.append([*(Steps(each["id"], block(steps[a:b])) for a, b in bounds), end])
    events, begun = [], []
    while queues or begun:
        if queues and (not begun or random.random() < 0.3):
            begun.append(queues.pop(0))
            queue = begun[-1]
        else:
            queue = begun[random.integers(len(begun))]
        events.append(queue.pop(0))
        begun = [queue for queue in begun if queue]
    return events


def slow_trim(steps):
    """Return the start and stop that docs/editing.md describes, one number at a time."""
    still = [], []
    for name in ("action", "observation/state"):
        series = [[float(step[name][element]) for step in steps] for element in range(3)]
        ranges = [max(xs) - min(xs) for xs in series]
        columns = []
        for xs, extent in zip(series, ranges, strict=True):
            tolerance = 0.1 * max(extent, sorted(ranges)[1])
            if name != "action" and len(xs) > 2:
                bends = [abs(xs[t] - 2 * xs[t + 1] + xs[t + 2]) for t in range(len(xs) - 2)]
                tolerance = max(tolerance, 5 * statistics.median(bends))
            columns.append((xs, tolerance or float("inf")))
        for counts, order in zip(still, (range(len(steps)), range(len(steps))[::-1]), strict=True):
            far = [max(abs(xs[t] - xs[order[0]]) / limit for xs, limit in columns) for t in order]
            if moved := [t for t, distance in enumerate(far) if distance > 1]:
                resting = [t for t in range(1, moved[0]) if far[t] - far[t - 1] <= 0.005]
                counts.append(max(resting, default=0))
    if not all(still):
        return 0, len(steps)
    kept = list(range(min(still[0]), len(steps) - min(still[1]))) or list(range(len(steps)))
    kept += [t for t, step in enumerate(steps) if step["reward"] != 0]
    return min(kept), max(kept) + 1


def slow_edit(episode, options, chosen, removed):
    """Return an episode after the edits, or None. `removed` counts the steps of each edit."""
    steps, final, ending = episode["steps"], episode["final"], episode["ending"]
    if "steps" in options:
        numbers = list(range(len(steps)))[chosen] if chosen else []
        removed["cut-steps"] += len(steps) - len(numbers)
        if not numbers:
            return None
        if numbers[-1] + 1 < len(steps):
            final, ending = observation_of(steps[numbers[-1] + 1]), "unfinished"
        steps = [steps[number] for number in numbers]
    if "trim_idle" in options:
        start, stop = slow_trim(steps)
        removed["trimmed-steps"] += len(steps) - (stop - start)
        final = observation_of(steps[stop]) if stop < len(steps) else final
        steps = steps[start:stop]
    kept = []
    for number, step in enumerate(steps):
        if number % options.get("every", 1):
            kept[-1]["reward"] += float(step["reward"])
            removed["thinned-steps"] += 1
        else:
            kept.append(step | {"reward": float(step["reward"])})

    def edited(row):
        row = dict(row)
        for name in row.keys() & options.get("relabel", {}):
            row[name] = options["relabel"][name].get(row[name], row[name])
        if "crop" in options:
            row["observation/camera"] = row["observation/camera"][1:, 2:-1]
        if "resize" in options:
            row["observation/camera"] = cv2.resize(row["observation/camera"], (6, 5))
        return row

    steps = [edited(step) | {"reward": np.float32(step["reward"])} for step in kept]
    return {"id": episode["id"], "steps": steps, "final": final and edited(final), "ending": ending}


@pytest.mark.parametrize("seed", mostly_slow(range(192), 5))
def test_every_combination_of_edits_equals_a_slow_reference(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(held, "_MEMORY_BYTES", 4000)
    random = np.random.default_rng(seed)
    episodes = [random_episode(random, f"e{number}") for number in range(6)]
    bounds = [None, None, None, *range(-6, 12)]
    chosen = {
        each["id"]: slice(*random.choice(bounds, 2)) if random.random() < 0.8 else None
        for each in episodes
    } | {"e3": slice(None)}
    edits = {
        "steps": lambda episode: chosen[episode.id],
        "trim_idle": True,
        "every": int(random.choice([2, 3, 5, 50])),
        "crop": "1:,2:-1",
        "resize": {"observation/camera": (5, 6)},
        "relabel": {
            "info/task": {"lift": "push", "push": "lift", "wait": "lift"},
            "observation/said": {"lift": "raise"},
        },
    }
    options = {key: edits[key] for bit, key in enumerate(edits) if seed >> bit & 1}
    store = convert_events(tmp_path, interleaved(random, episodes), **options)
    removed = dict.fromkeys(["cut-steps", "trimmed-steps", "thinned-steps"], 0)
    wanted = [slow_edit(each, options, chosen[each["id"]], removed) for each in episodes]

    def check(name, found, expected):
        if store.fields[name].categories:
            assert np.array_equal(store.fields[name].decode(found), expected), name
        else:
            assert_identical(found, expected, name)

    for found, expected in zip(store.episodes, filter(None, wanted), strict=True):
        assert (found.id, found.ending) == (expected["id"], expected["ending"])
        assert found.metadata == {"seed": 1}
        for name in expected["steps"][0]:
            check(name, found[name], np.array([step[name] for step in expected["steps"]]))
        assert (found.final_observation or {}).keys() == (expected["final"] or {}).keys()
        for name, value in (expected["final"] or {}).items():
            check(name, found.final_observation[name], value)
    assert {code: codes(store).get(code, 0) for code in removed} == removed
    assert store.fps == 30 / options.get("every", 1)


def trimmed(tmp_path, **fields):
    """Return the steps of one episode that trimming keeps, and the codes of the messages."""
    numbers = np.arange(len(fields["action"]))
    fields = {name.replace("__", "/"): rows for name, rows in fields.items()} | {"info/t": numbers}
    store = convert_events(tmp_path, [Steps("e", fields), End("e", True)], trim_idle=True)
    assert store.episodes[0].terminated
    kept = values(store, "info/t")
    return (kept[0], kept[-1]), codes(store)


RAMP = np.clip(np.arange(100.0) - 20, 0, 60)[:, None] / 60  # it moves from step 20 to step 80


def test_trimming_absolute_targets_allows_for_noise_an_idle_arm_and_a_gripper_in_percent(tmp_path):
    random = np.random.default_rng(0)
    arm = RAMP * [1, -0.5, 0.3, 0.8, 0.2, 0.6]
    gripper = 100.0 * (np.arange(100) > 60)[:, None]
    action = np.hstack([arm, gripper, np.zeros((100, 7))]) + random.normal(0, 0.001, (100, 14))
    effort = random.normal(size=(100, 14))
    (first, last), _ = trimmed(tmp_path, action=action, observation__effort=effort)
    assert 16 <= first <= 20 and 80 <= last <= 84


def test_trimming_changes_of_position_tells_a_constant_speed_from_rest(tmp_path):
    action = np.diff(RAMP, axis=0, append=1).round(6)
    assert trimmed(tmp_path, action=action, observation=RAMP)[0] == (19, 80)
    assert trimmed(tmp_path, action=action[20:], observation=RAMP[20:])[0] == (0, 60)
    assert "trimmed-without-state" in trimmed(tmp_path, action=action)[1]


@pytest.mark.parametrize("gap", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [[0], [50], [99], [10, 30, 31, 90]])
def test_trimming_takes_no_missing_value_for_a_movement(tmp_path, gap, rows):
    action = np.hstack([RAMP + 100, RAMP * np.nan])
    action[rows] = gap
    assert trimmed(tmp_path, action=action, observation=action)[0] == (20, 80)


def test_trimming_keeps_a_movement_at_a_high_frame_rate(tmp_path):
    action = np.clip(np.arange(10_000.0) - 2000, 0, 6000)[:, None] / 6000
    action += np.random.default_rng(0).normal(0, 1e-4, action.shape)
    (first, last), _ = trimmed(tmp_path, action=action, observation=action)
    assert 1950 <= first <= 2005 and 7995 <= last <= 8050


def test_trimming_keeps_rewards_and_episodes_that_never_move(tmp_path):
    reward = np.zeros(100)
    reward[[5, 90]] = -1, np.nan
    assert trimmed(tmp_path, action=RAMP, reward=reward)[0] == (5, 90)
    kept, found = trimmed(tmp_path, action=np.ones(9))
    assert kept == (0, 8) and found["still-episodes"] == 1 and "no-steps-removed" in found
    kept, found = trimmed(tmp_path, action=np.array(["stay"] * 9 + ["go"] + ["stay"] * 9))
    assert kept == (8, 10) and found["mostly-idle-episodes"] == 1


def test_trimming_a_real_robot_drops_its_wait_and_none_of_its_reach(corpus, converted):
    source = corpus / "datasets/samples/lerobot/v21_g1_partial"
    fields = ["observation/state", "action"]
    wholes = converted(source, fields=fields, skip_bad=True).episodes
    shorts = converted(source, fields=fields, skip_bad=True, trim_idle=True).episodes
    for whole, short in zip(wholes, shorts, strict=True):
        dropped = len(whole) - len(short)
        assert_identical(short["action"], whole["action"][dropped:])
        state = whole["observation/state"]
        assert dropped >= 15 and np.abs(state[: dropped + 1] - state[0]).max() < 0.05  # radians


@pytest.mark.parametrize("name", ["samples/rlds/bridge_dataset", "generated/aloha/sim_raw"])
def test_trimming_leaves_robots_that_move_throughout(collections, converted, name):
    whole = converted(collections / name, codec="jpeg")
    assert contents(converted(collections / name, codec="jpeg", trim_idle=True)) == contents(whole)


def test_frames_that_an_edit_leaves_alone_are_not_encoded_again(tmp_path, converted):
    frames = pictures(11)
    with create_store(tmp_path / "a.zarr", codec="jpeg:70", names={"action": ["x"]}) as writer:
        cameras = {f"observation/{name}": frames for name in ("top", "side", "wrist")}
        writer.add_episode(cameras | {"action": np.arange(10.0)[:, None]})
    store = converted(
        tmp_path / "a.zarr",
        steps=lambda episode: slice(1, 8),
        every=3,
        crop={"observation/side": (slice(None), slice(0, 40))},
        resize={"observation/wrist": "16x16", None: "24x40"},
    )
    files = index_of(open_store(tmp_path / "a.zarr")).snapshot.steps["observation/top"].files(0, 10)
    snapshot = index_of(store).snapshot
    for name in ("observation/top", "observation/side"):
        assert snapshot.steps[name].files(0, 3) == files[1:8:3]
        assert snapshot.finals[name].files(0, 1) == [files[8]]
    assert store.fields["observation/wrist"].shape == (16, 16, 3)
    assert store.fields["action"].names == ["x"]


def test_depth_and_channels_first_are_cropped_and_resized(tmp_path):
    depth = np.arange(2 * 8 * 12, dtype=np.uint16).reshape(2, 8, 12) * 100
    planes = pictures(2, 8, 12).transpose(0, 3, 1, 2)
    events = [Steps("e", {"observation/depth": depth, "observation/rgb": planes}), End("e")]
    store = convert_events(tmp_path, events, crop=((2, 8), (0, 9)))
    assert_identical(values(store, "observation/rgb"), planes[:, :, 2:, :9])
    assert "observation/depth" in message(store, "uncropped-field")
    del store  # Windows cannot overwrite a store that is open
    crop = ["2:,:9", "observation/depth=2:,:9"]
    store = convert_events(tmp_path, events, crop=crop, resize="observation/depth=2x3")
    assert_identical(values(store, "observation/depth"), depth[:, 3::3, 1:9:3])
    assert "uncropped-field" not in codes(store)


@pytest.mark.parametrize(
    ("reward", "total"),
    [(np.int8(100), 200), (np.True_, 2), (np.float16(40000), 80000), (np.int64(2**62), 2**63)],
)
def test_a_sum_of_rewards_never_wraps_around(tmp_path, reward, total):
    events = [Steps("e", {"reward": np.full((2, 2), reward)}), End("e")]
    with pytest.raises(ReplayError, match="--dtype reward=float64"):
        convert_events(tmp_path, events, every=2)
    store = convert_events(tmp_path, events, every=2, dtype={"reward": "float64"})
    assert values(store, "reward").tolist() == [[total, total]]


@pytest.mark.parametrize("options", [{"every": 3}, {"trim_idle": True}])
def test_an_edit_hides_no_bad_episode(tmp_path, options):
    def steps(name, actions=3, rewards=3):
        return Steps(name, {"action": np.arange(actions), "reward": np.ones(rewards)})

    events = [steps("lost"), steps("uneven", 3, 2), steps("good"), Bad("Broken.", ["lost"])]
    events += [steps("uneven"), End("uneven"), End("good")]
    store = convert_events(tmp_path, events, skip_bad=True, **options)
    assert [each.id for each in store.episodes] == ["good"]
    assert len(store.conversions[0]["skipped"]) == 2


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"every": 0}, "every=0"),
        ({"trim_idle": "no"}, "trim_idle"),
        ({"trim_idle": True, "fields": "reward"}, "ep0.npz.*'action'"),
        ({"crop": "0:8"}, "rows.*columns"),
        ({"crop": "0:8,0:33"}, "observation/frame.*32 columns"),
        ({"crop": "8:8,:"}, "8:8,:"),
        ({"crop": {"reward": ":,:"}}, "'reward' holds no images"),
        ({"crop": ":,:", "fields": "reward"}, "no image field to crop"),
        ({"resize": {"observation/fame": "8x8"}}, "observation/fame.*observation/frame"),
        ({"relabel": {"action": "left"}}, "relabel must be"),
        ({"relabel": {"reward": {"a": "b"}}}, "'reward' does not hold text"),
        ({"relabel": {"actoin": {"a": "b"}}}, "actoin.*action"),
        ({"steps": slice(3)}, "must be a function"),
        ({"steps": lambda episode: True}, "ep0.npz.*returned True"),
        ({"steps": lambda episode: slice(0, 4, 2)}, "pass every"),
        ({"steps": lambda episode: slice(0.5)}, "integers"),
        ({"steps": lambda episode: None}, "no episode.*steps function"),
        ({"steps": lambda episode: episode["rewrd"]}, "ep0.*rewrd.*reward"),
        ({"steps": lambda episode: 1 / 0, "skip_bad": True}, "ep0.*ZeroDivisionError"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(tmp_path, out, options, facts):
    with pytest.raises(ReplayError, match=facts):
        convert(write_npz(tmp_path / "data", [5, 6]), out, **options)
    assert os.listdir(tmp_path) == ["data"]


def test_the_function_sees_an_episode_as_a_store_shows_it(tmp_path, out):
    store = write_store(tmp_path / "a.zarr", [4, 5])
    seen = []

    def compare(episode):
        stored = store.episodes[episode.id]
        for name in ("metadata", "terminated", "truncated", "ending", "total_reward"):
            assert getattr(episode, name) == getattr(stored, name)
        assert len(episode) == len(stored) and "reward" in episode and "x" not in episode
        assert list(episode["action"]) == list(store.fields["action"].decode(stored["action"]))
        for name, row in stored.final_observation.items():
            assert_identical(episode.final_observation[name], row)
            assert_identical(episode[name], stored[name])
            assert_identical(episode[name, -1], stored[name, -1])
            episode[name][:] = 0
        seen.append(episode)
        return slice(None)

    convert(store, out, steps=compare)
    assert len(seen) == 2 and contents(out) == contents(store)
    with pytest.raises(ReplayError, match="no longer"):
        seen[0]["reward"]


def test_the_metadata_follows_the_text(tmp_path, converted):
    with create_store(tmp_path / "a.zarr") as writer:
        texts = {"info/task": ["a", "b", "b"], "info/task2": ["z", "y", "z"]}
        given = {"tasks": ["a", "b"], "task2": "z", "split": "a", "ep_meta": {"lang": "a", "n": 1}}
        writer.add_episode(texts, metadata=given)

    def metadata(**options):
        return converted(tmp_path / "a.zarr", **options).episodes[0].metadata

    swap = {"info/task": "info/task2", "info/old": "info/task"}
    assert metadata(map=swap) == given | {"tasks": ["z", "y"], "ep_meta": {"lang": "z", "n": 1}}
    assert metadata(map=swap, relabel={"info/task": {"y": "x"}})["tasks"] == ["z", "x"]
    assert metadata(map=swap, relabel={"info/old": {"a": "x"}})["tasks"] == ["z", "y"]
    assert metadata(map={"info/t": "info/task"}, relabel={"info/t": {"a": "x"}})["tasks"][0] == "x"
    relabel = {"info/task": {"a": "b"}, "info/task2": {"z": "w", "typo": "v"}}
    changed = {"tasks": ["b"], "task2": "w", "ep_meta": {"lang": "b", "n": 1}}
    assert metadata(relabel=relabel) == given | changed
    store = converted(tmp_path / "a.zarr", relabel=relabel)
    assert store.fields["info/task"].categories == ["b"]
    assert codes(store)["unmatched-text"] == 1 and "typo" in message(store, "unmatched-text")


def test_the_command_line_equals_python_and_a_dry_run_counts_alike(tmp_path, out, converted):
    data = write_npz(tmp_path / "data", [7, 9])
    flags = "--every 2 --trim-idle --crop observation/frame=0:16,8: --resize 4x4 --resize 8x12"
    assert cli("convert", data, out, "-j", 1, *flags.split()).exit_code == 0
    options = {"crop": {"observation/frame": "0:16,8:"}, "resize": (8, 12), "trim_idle": True}
    assert contents(out) == contents(converted(data, every=2, **options))
    report = convert(data, tmp_path / "dry.zarr", every=2, dry_run=True, **options)
    assert codes(report) == codes(open_store(out)) and codes(report)["thinned-steps"] == 7
    assert report.estimate.num_steps == 9 and not report.output.exists()


def test_an_append_reuses_the_edits_and_counts_only_new_episodes(tmp_path, out, converted):
    options = {"every": 2, "crop": "8:,:", "resize": "8x8", "relabel": {"action": {"left": "l"}}}
    source = write_store(tmp_path / "a.zarr", [6, 7], fps=10).path
    convert(source, out, **options)
    write_store(source, [8], first=2, append=True)
    report = convert(source, out, append=True)
    assert "every=2" in message(report, "reused-edits") and codes(report)["thinned-steps"] == 4
    assert contents(out) == contents(converted(source, **options))
    slow = write_store(tmp_path / "b.zarr", [5], first=3, fps=5).path
    convert(slow, out, append=True, every=1)
    assert (lengths(open_store(out)), open_store(out).fps) == ([3, 4, 4, 5], 5)
    assert verify(out, [source, slow]).damage == []


def test_an_append_names_a_reused_edit_that_fails_and_can_turn_it_off(tmp_path, out, converted):
    convert(write_store(tmp_path / "a.zarr", [6]).path, out, crop="-10:,:", resize="8x8")
    second = write_store(tmp_path / "b.zarr", [5], first=1).path
    edited = converted(second, crop="-10:,:", resize="8x8")
    with pytest.raises(ReplayError, match=r"reused: crop="):
        convert(edited, out, append=True)
    assert convert(edited, out, append=True, crop=":,:").num_episodes == 1


def test_a_function_is_never_stored_or_assumed_but_its_results_are(tmp_path, out):
    def kept(episode):
        return slice(1, -1) if len(episode) > 5 else None

    convert(data := write_npz(tmp_path / "data", [5, 6]), out, steps=kept)
    [entry] = json.loads(json.dumps(open_store(out).conversions))
    assert entry["options"]["edits"] == {"steps": True}
    assert entry["sources"][0]["steps"] == {"ep0": [0, 0], "ep1": [1, 5]}
    write_npz(data, [7], first=2)
    verdict = verify(out, data)
    assert verdict.ok and [(each.code, each.episodes) for each in verdict.remarks] == [
        ("unrecorded-steps", ["ep2"])
    ]
    with pytest.raises(ReplayError, match="steps=function"):
        convert(data, out, append=True)
    with pytest.raises(ReplayError, match="ep1.*changed"):
        convert(data, out, append=True, steps=lambda episode: slice(2))
    convert(data, out, append=True, steps=lambda episode: slice(1, -1))
    assert lengths(open_store(out)) == [4, 3, 5]
    assert cli("verify", out, "--against", data, "-j", 1).exit_code == 0
    np.savez(data / "ep1.npz", **np.load(data / "ep2.npz"))
    assert [each.episodes for each in verify(out, data).damage] == [["ep1"]]


def test_verify_finds_several_cuts_of_one_episode(tmp_path, out):
    store = write_store(tmp_path / "a.zarr", [6, 7])
    for kept in (slice(3), slice(3, None)):
        convert(store.path, out, append=True, steps=lambda episode, kept=kept: kept)
    verdict = verify(out, store.path)
    assert (verdict.damage, verdict.compared_episodes) == ([], 4)


def test_verify_does_not_guess_between_episodes_that_share_an_id(tmp_path):
    events = [event for n in (4, 6) for event in (Steps("e", {"action": range(n)}), End("e"))]
    with pytest.raises(ReplayError, match="several episodes have the id 'e'"):
        convert_events(tmp_path, events, steps=lambda episode: slice(-1))


@pytest.mark.parametrize(
    ("before", "after", "resumes"),
    [
        ({"every": 2, "trim_idle": True}, {"every": 2, "trim_idle": True}, True),
        ({"every": 2}, {"every": 3}, False),
        ({"crop": "8:,:"}, {"crop": ":-8,:"}, False),
        ({"relabel": {"action": {"left": "a"}}}, {"relabel": {"action": {"left": "b"}}}, False),
        ({"steps": lambda episode: slice(2)}, {"steps": lambda episode: slice(3)}, False),
    ],
)
def test_only_the_same_edits_resume(tmp_path, out, converted, monkeypatch, before, after, resumes):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline.Conversion, "_next_round_bytes", lambda *_: 1)

    def interrupt(progress):
        if progress.fraction > 0.6:
            raise KeyboardInterrupt

    data = write_npz(tmp_path / "data", [6] * 4)
    with pytest.raises(KeyboardInterrupt):
        convert(data, out, on_progress=interrupt, **before)
    report = convert(data, out, **after)
    assert report.resumed_episodes == (3 if resumes else 0)
    unbroken = converted(data, **after)
    assert contents(out) == contents(unbroken)
    assert codes(report) == codes(unbroken) | ({} if resumes else {"not-resumed": None})


@pytest.mark.slow
def test_a_function_in_a_script_runs_in_workers(tmp_path, out, converted):
    data = write_npz(tmp_path / "data", [300, 301, 302])
    script = """
        import sys, replaytool
        LAST = 7
        def kept(episode):
            return slice(len(episode) % 3, LAST)
        replaytool.convert(*sys.argv[1:], steps=kept, every=2, jobs=2)
        assert replaytool.verify(sys.argv[2], sys.argv[1], jobs=2).ok
    """
    python(script, data, out)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        store = converted(data, steps=lambda e: slice(len(e) % 3, 7), every=2, executor=executor)
    assert contents(out) == contents(store) and lengths(store) == [4, 3, 3]
    lock = threading.Lock()
    with pytest.raises(ReplayError, match="jobs=1"):
        convert(data, out, overwrite=True, jobs=2, steps=lambda episode: lock and slice(3))


@pytest.mark.slow
def test_a_long_camera_episode_takes_little_memory(tmp_path, out):
    def read():
        for step in range(200):  # 200 MB
            frames = np.full((1, 512, 640, 3), step, np.uint8)
            yield Steps("e", {"observation": frames, "action": [min(step, 150)]})
        yield End("e")

    source, format = replaying(tmp_path, read)
    edits = {"steps": lambda episode: slice(10, None), "trim_idle": True, "every": 2}
    tracemalloc.start()
    try:
        convert(source, out, format=format, crop=":8,:8", **edits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert values(open_store(out), "observation")[:, 0, 0, 0].tolist() == list(range(10, 151, 2))
    assert peak < 50 << 20

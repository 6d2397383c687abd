"""Minecraft's recordings, and Dopamine's Atari buffers."""

import gzip
import pickle

import numpy as np
from helpers import write_stream
from test_vpt import IDLE

from builders.story import WALKS, builds, greys, joined, npy, write_json
from replaytool.show.clip import write_clip

ITEMS = (
    "coal cobblestone crafting_table dirt furnace iron_axe iron_ingot iron_ore iron_pickaxe log "
    "planks stick stone stone_axe stone_pickaxe torch wooden_axe wooden_pickaxe"
)
HAND = "observation/equipped_items/mainhand"


def obtain(walk, version):
    """The arrays of a stream, and the fields that they stand for."""
    counts = walk.marks[:, None] + np.arange(18)
    items = {f"observation/inventory/{k}": counts[:, n] for n, k in enumerate(ITEMS.split())}
    crafted, held = walk.choices % 5, np.int32(walk.marks % 4)
    fields = items | {
        "action/craft": np.array(["none", "torch", "stick", "planks", "crafting_table"])[crafted],
        f"{HAND}/type": np.array(["none", "air", "wooden_axe", "wooden_pickaxe"])[held],
        f"{HAND}/damage": np.int32(walk.marks),
    }
    if version == 1:
        arrays = {"observation_inventory": counts, "observation_damage": np.int32(walk.marks)}
        return arrays | {"observation_type": held, "action_craft": crafted}, fields
    keys = {name: name.replace("/", "$") for name in fields}
    if version == 3:
        keys = {name: key.replace("$mainhand$", ".mainhand.") for name, key in keys.items()}
    return {keys[name]: rows for name, rows in fields.items()}, fields


def navigate(walk, version):
    angle, placed = walk.marks / 2, walk.choices % 2
    words = np.array(["none", "dirt"])[placed]
    fields = {"observation/compass/angle": angle, "observation/inventory/dirt": walk.marks}
    if version == 1:
        arrays = {"observation_compassAngle": angle[:, None], "action_place": placed}
        arrays["observation_inventory"] = walk.marks[:, None]
    else:
        arrays = {"observation$inventory$dirt": walk.marks, "action$place": words}
        arrays["observation$compassAngle" if version == 3 else "observation$compass$angle"] = angle
    return arrays, fields | {"action/place": words}


def obfuscated(walk, version):
    rows = {"observation": walk.marks, "action": walk.choices}
    fields = {f"{name}/vector": each[:, None] / np.arange(32.0, 96) for name, each in rows.items()}
    return {name.replace("/", "$"): each for name, each in fields.items()}, fields


TASKS = {"ObtainDiamond": obtain, "Navigate": navigate, "TreechopVectorObf": obfuscated}


@builds(
    "minerl",
    *(f"{task} {version}" for task in ("Navigate", "ObtainDiamond") for version in (1, 3, 4)),
    "TreechopVectorObf 3",
)
def minerl(folder, variant):
    task, version, expected = variant[:-2], int(variant[-1]), []
    for walk in WALKS[:2]:
        is_won = walk.ending == "terminated"
        arrays, fields = TASKS[task](walk, version)
        rewards = np.float32(walk.terminated * (100 if task == "Navigate" else 1571))
        if task != "TreechopVectorObf":
            arrays["action_camera" if version == 1 else "action$camera"] = walk.actions
            fields["action/camera"] = walk.actions
        stream = folder / f"MineRL{task}-v0/v{version}_quiet_plum_owl-{walk.number}_10-20"
        # Version 1's flag is wrong here, as it can be in real files.
        write_stream(
            stream, walk.length, success={1: not is_won, 3: str(is_won), 4: is_won}[version]
        )
        np.savez_compressed(stream / "rendered.npz", reward=rewards, **arrays)
        frames = 3 + np.arange(walk.length + 1).clip(max=walk.length - 1)
        fields |= {"observation/pov": greys(5 * frames, 64), "reward": rewards}
        ending = "terminated" if is_won else "unfinished"
        expected.append(walk.reading(fields, ending=ending, videos=["observation/pov"]))
    return expected


BUTTONS = (
    "attack back forward jump left right sneak sprint use drop inventory ESC swapHands pickItem"
)


@builds("vpt")
def vpt(folder):
    """Attack is stuck until line 2 presses it, slot 3 is chosen on line 3, and line 4 is idle."""
    walk, stem = WALKS[2], "quiet-plum-owl-0123456789ab-20220421-092639"
    mice = [
        {"buttons": [0], "newButtons": [0], "dx": 20.0},
        {"buttons": [0, 1], "newButtons": [1], "dy": -10.0},
        {"buttons": [0], "newButtons": [0]},
        {},
        {},
    ]
    keys = [["w"], ["w", "space"], [], ["e"], []]
    lines = [
        {"mouse": IDLE["mouse"] | mouse | {"x": 640.0, "y": 10.0 * t}, "isGuiOpen": t == 4}
        | {"keyboard": {"keys": [f"key.keyboard.{key}" for key in held]}, "hotbar": 2 * (t >= 3)}
        for t, (mouse, held) in enumerate(zip(mice, keys, strict=True))
    ]
    write_json(folder / f"{stem}.jsonl", *lines)
    write_clip(folder / f"{stem}.mp4", frames := greys(30 * np.arange(6), 16), 20)
    pressed = {"forward": [0, 1], "jump": [1], "use": [1], "attack": [2]}
    pressed |= {"inventory": [3], "hotbar.3": [3]}
    t, buttons = np.arange(5), [*BUTTONS.split(), *(f"hotbar.{n}" for n in range(1, 10))]
    fields = {f"action/{name}": np.int64(np.isin(t, pressed.get(name, []))) for name in buttons}
    fields |= {
        "observation/pov": frames,
        "action/camera": np.float32([[0, 3], [-1.5, 0], [0, 0], [0, 0], [0, 0]]),
        "reward": None,
        "info/is_null": t == 4,
        "info/gui_open": t == 4,
        "info/hotbar": 2 * (t >= 3),
        "info/mouse_position": np.float64([[640, 10 * n] for n in t]),
    }
    return [walk.reading(fields, videos=["observation/pov"])]


@builds("dopamine", "checkpoints", "replay logs")
def dopamine(folder, variant):
    """Snapshots of a ring, in which three rows of zeros come before each episode."""
    is_log = variant == "replay logs"
    capacity, counts = (6, [5, 11, 17, 21]) if is_log else (12, [11, 13, 21])

    def stream(column):
        return joined(lambda w: np.concatenate([0 * column(w)[:3], column(w)[: w.length]]))

    columns = {
        "observation": stream(lambda walk: walk.pixels[..., 0]),
        "action": stream(lambda walk: np.int32(walk.choices)),
        "reward": stream(lambda walk: walk.rewards),
        "terminal": stream(lambda walk: np.uint8(walk.done if is_log else walk.terminated)),
    }
    ends = np.flatnonzero(stream(lambda walk: np.uint8(walk.done)))
    for number, count in enumerate(counts, 8):
        held, cursor, files = np.arange(max(0, count - capacity), count), count % capacity, {}
        for name, rows in columns.items():
            ring = np.full_like(rows[:capacity], 99)  # never initialised
            ring[held % capacity] = rows[held]
            files[f"$store$_{name}"] = npy(ring)
        files["add_count"] = npy(cursor if is_log and count == counts[-1] else count)
        files["invalid_range"] = npy((cursor - 1 + np.arange(5)) % capacity)
        if not is_log:
            files["episode_end_indices"] = pickle.dumps(set(np.intersect1d(ends, held) % capacity))
        for name, data in files.items():
            suffix = number - 8 * is_log
            (folder / f"{name}_ckpt.{suffix}.gz").write_bytes(gzip.compress(data))
    return [
        walk.reading(
            {"observation": walk.pixels[..., 0], "action": np.int32(walk.choices)},
            final=False,
            ending="terminated" if is_log and walk.done.any() else None,
        )
        for walk in WALKS
    ]

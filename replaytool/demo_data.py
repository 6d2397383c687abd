"""Synthetic replays in MineRL's format, which `replaytool demo` writes and then converts.

In each episode an agent turns towards a beacon and walks to it. As in MineRL, an episode is a
folder with its arrays in `rendered.npz`, its frames in `recording.mp4`, and a `metadata.json`.
"""

import json
from pathlib import Path

import numpy as np

from replaytool.fields import Array
from replaytool.show.clip import write_clip

ENVIRONMENT = "MineRLNavigateDense-v0"
_BUTTONS = ("attack", "back", "jump", "left", "right", "sneak", "sprint")
_SIZE = 64  # the height and width of a frame
_FPS = 20
_LEAD_IN = 7  # MineRL's videos have extra frames before the first step
_BEACON_COLOUR = (70, 230, 225)


def write_replays(root: Path, count: int = 6) -> None:
    """Write `count` episodes into the existing folder `root`. They are the same on every call."""
    (root / "VERSION").write_text("3\n")
    for number in range(count):
        arrays, frames = _simulate_episode(np.random.default_rng(number))
        length = len(arrays["reward"])
        folder = root / ENVIRONMENT / f"v3_demo_player-{number}_0-{length}"
        folder.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(folder / "rendered.npz", **arrays)  # type: ignore[arg-type]
        write_clip(
            folder / "recording.mp4", np.concatenate([frames[:1]] * _LEAD_IN + [frames]), _FPS
        )
        metadata = {
            "success": "True",
            "duration_ms": 1000 // _FPS * length,
            "duration_steps": length,
            "total_reward": float(arrays["reward"].sum()),
            "stream_name": folder.name,
            "true_video_frame_count": _LEAD_IN + len(frames),
        }
        (folder / "metadata.json").write_text(json.dumps(metadata))


def _simulate_episode(random: np.random.Generator) -> tuple[dict[str, Array], Array]:
    """Return one episode's arrays, under MineRL's names, and its frames."""
    angles = [random.uniform(-150, 150)]
    distances = [random.uniform(15, 40)]
    turns, walks = [], []
    while distances[-1] > 2:
        turns.append(float(np.clip(0.1 * angles[-1], -4, 4) + random.normal(0, 1)))
        walks.append(abs(angles[-1]) < 30 and random.random() < 0.9)
        angles.append(angles[-1] - turns[-1])
        distances.append(distances[-1] - 0.25 * walks[-1])
    length = len(turns)
    arrays: dict[str, Array] = {
        "reward": -np.diff(distances).astype(np.float32),
        "observation$compassAngle": np.array(angles),
        "observation$inventory$dirt": np.zeros(length + 1, np.int64),
        "action$camera": np.stack([np.zeros(length), turns], 1).astype(np.float32),
        "action$forward": np.array(walks, np.int64),
        "action$place": np.full(length, "none"),
        **{f"action${button}": np.zeros(length, np.int64) for button in _BUTTONS},
    }
    return arrays, np.stack(
        [_render_frame(*state) for state in zip(angles, distances, strict=True)]
    )


def _render_frame(angle: float, distance: float) -> Array:
    """Draw the sky, hills, ground and beacon, given the beacon's angle and distance."""
    y, x = np.mgrid[:_SIZE, :_SIZE] - _SIZE / 2
    bearing = x - angle
    hills = -4 - 3 * np.sin(np.radians(bearing) * 5) - 2 * np.sin(np.radians(bearing) * 11)
    frame = np.empty((_SIZE, _SIZE, 3), np.uint8)
    frame[:] = 135, 190, 245
    frame[y > hills] = 95, 125, 110
    frame[y > 0] = 90, 155, 60
    frame[(y > 0) & ((40 / np.maximum(y, 1) - distance) % 4 < 2)] = 80, 140, 55
    is_beacon = (abs(bearing) < 24 / distance) & (-70 / distance < y) & (y < 40 / distance)
    frame[is_beacon] = _BEACON_COLOUR
    return frame

"""Stores for the tests of the exports to LeRobot, in which every value reveals its step."""

import numpy as np

from replaytool import create_store, open_store

LENGTHS = [7, 1, 12, 5]
JOINTS = ["shoulder", "elbow", "gripper"]


def marked_frames(marks, height=48, width=64):
    """Frames whose colour and moving square change a lot in each step, so that a shift shows."""
    y, x = np.ogrid[:height, :width]
    frames = np.empty((len(marks), height, width, 3), np.uint8)
    for frame, mark in zip(frames, marks, strict=True):
        frame[:] = 40 + (mark * np.array([37, 59, 83])) % 170
        frame[(abs(x - mark * 5 % width) < 6) & (y < height // 2)] += 30
    return frames


def robot_steps(marks):
    marks = np.asarray(marks, np.int64)
    return {
        "observation/images/top": marked_frames(marks),
        "observation/images/wrist": marked_frames(marks + 100, 32, 32),
        "observation/state": np.float32([marks, -marks, marks / 2]).T,
        "action": np.float32([marks + 0.5, marks % 3, -marks]).T,
        "reward": np.float32(marks / 4),
        "info/task": np.where(marks % 10 < 8, "pick it up", "put it down, «gently»"),
    }


def write_robot(path, lengths=LENGTHS, extra=lambda marks: {}, fps=10, **options):
    names = {"observation/state": JOINTS, "action": JOINTS}
    options.setdefault("metadata", {"robot_type": "arm"})
    with create_store(path, fps=fps, names=names, **options) as writer:
        for number, length in enumerate(lengths):
            marks = sum(lengths[:number]) + np.arange(length, dtype=np.int64)
            ending = {"terminated": number % 3 == 0, "truncated": number % 3 == 1}
            writer.add_episode(robot_steps(marks) | extra(marks), id=f"day/{number}", **ending)
    return open_store(path)


def awkward_fields(marks):
    """Fields of every kind that a store from another format may have."""
    grey = marked_frames(marks)[..., 0]
    return {
        "observation/grey": grey,
        "observation/planar": marked_frames(marks).transpose(0, 3, 1, 2),
        "observation/odd": marked_frames(marks, 33, 41),
        "observation/depth": grey[:, :8, :8, None].astype(np.float32) / 100,
        "observation/image_code": np.float16([marks, marks / 8]).T,
        "observation/pose": np.float64(marks[:, None, None] + np.eye(3)[:2]),
        "observation/phase": np.where(marks % 2, "odd", "even"),
        "observation/one": np.float32(marks[:, None]),
        "info/count": marks.astype(np.uint16),
        "info/index": marks * 2,
        "info/done": marks % 2 == 0,
        "info/timestamp": 1000 + marks / 7,
    }

"""The source format for Minecraft recordings from OpenAI's VPT and from BASALT 2022.

VPT stands for Video PreTraining. A recording is a pair of files with the same name: an `.mp4` video
at 20 frames a second, and a `.jsonl` file with one line of mouse and keyboard input for each frame.
Line i goes with frame i, and the video usually has one more frame, which is the final observation.

Each pair becomes one episode, whose actions are derived from the input as VPT's own loader derives
them. There are no rewards, and a file ends wherever the session was cut, so every episode is
unfinished. The format registry uses `FORMAT`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Steps, Task, or_broken
from replaytool.sources.decoders import images
from replaytool.sources.decoders.rows import cut, rows_per_block
from replaytool.sources.decoders.text import numbered_lines, text_head
from replaytool.sources.errors import MalformedError, bad, expecting, explained
from replaytool.sources.files import File
from replaytool.sources.naming import left_out
from replaytool.wording import counted

FPS = 20.0
DEGREES_PER_PIXEL = 360 / 2400
_CAPTURED_HEIGHT = 720  # mouse positions refer to the screen, which was larger than the video
_KEYS = {
    "w": "forward",
    "s": "back",
    "a": "left",
    "d": "right",
    "space": "jump",
    "left.shift": "sneak",
    "left.control": "sprint",
    "e": "inventory",
    "q": "drop",
    "f": "swapHands",
    "escape": "ESC",
    **{str(slot): f"hotbar.{slot}" for slot in range(1, 10)},
}
_ACTION_OF_KEY = {f"key.keyboard.{key}": action for key, action in _KEYS.items()}
_ACTION_OF_BUTTON = {0: "attack", 1: "use", 2: "pickItem"}
_BUTTONS = [*_KEYS.values(), *_ACTION_OF_BUTTON.values()]
# The game state that some recordings have on each line, with the dtype that it is stored in.
_STATE: dict[str, type[np.generic]] = {
    "hotbar": np.int64,
    "milli": np.int64,
    "yaw": np.float64,
    "pitch": np.float64,
    "xpos": np.float64,
    "ypos": np.float64,
    "zpos": np.float64,
}


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each selected recording, and the files of every one, to claim them."""
    pairs: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        if file.suffix in (".mp4", ".jsonl"):
            pairs[file.stem][file.suffix] = file
    # In a folder that holds a recording, half of a pair is an error rather than an unrelated file.
    folders = {
        pair[".jsonl"].folder
        for pair in pairs.values()
        if ".jsonl" in pair
        and (_holds_inputs(pair[".jsonl"]) or (".mp4" in pair and pair[".jsonl"].impostor()))
    }
    for episode, pair in pairs.items():
        pair_files = list(pair.values())
        if pair_files[0].folder not in folders and not options.format:
            continue
        if ".mp4" not in pair and not _holds_inputs(pair[".jsonl"]):
            continue
        yield from pair_files
        if not options.wants(episode):
            continue
        yield from or_broken(_task(episode, pair, options), pair_files, episode)


def _world_saves(files: Sequence[File]) -> Iterator[File]:
    """Yield each zip file that is named like a recording, and so holds its Minecraft world."""
    inputs = {file.stem: file for file in files if file.suffix == ".jsonl"}
    for file in files:
        if file.suffix == ".zip" and file.stem in inputs and _holds_inputs(inputs[file.stem]):
            yield file


def _holds_inputs(file: File) -> bool:
    """Return whether a file starts with a line of mouse and keyboard input."""
    head = text_head(file)
    return b'"mouse"' in head and b'"keyboard"' in head


def _task(episode: str, pair: dict[str, File], options: Options) -> Found:
    """Yield the task that reads one recording. It needs the video only if images are selected."""
    from replaytool.sources.decoders.video import open_video

    if ".jsonl" not in pair:
        cause = "the video has no .jsonl file of the same name, which would hold its actions"
        raise bad(pair[".mp4"], cause, "Put that file beside it, and convert their folder")
    length = None
    video_file = None
    if options.needs("observation/pov"):
        if ".mp4" not in pair:
            raise bad(
                pair[".jsonl"],
                "the file has no .mp4 video of the same name, which would hold its images",
                "Put the video beside it and convert their folder, or pass --fields action to "
                "convert only the actions",
            )
        video_file = pair[".mp4"]
        with open_video(video_file) as video:
            length = max(video.stated_frames - 1, 1)
            if round(video.fps) != FPS:
                raise bad(
                    video_file,
                    f"the video runs at {video.fps:g} frames a second, but its inputs were "
                    f"recorded at {FPS:g}",
                    "Use the original video, not one that was encoded again",
                )
    read_pair = partial(read, episode, pair[".jsonl"], video_file, options)
    yield Task(episode, list(pair.values()), read_pair, [episode], length, FPS)


def read(episode: str, inputs: File, video_file: File | None, options: Options) -> Iterator[Event]:
    """Yield the events of one recording. Without a `video_file`, it has no observations."""
    from replaytool.sources.decoders.video import count_frames, open_video

    fields, notes = read_inputs(inputs)
    length = len(fields["action/camera"])
    final = None
    if video_file is None:
        yield Steps(episode, fields)
    else:
        total = count_frames(video_file)
        if total not in (length, length + 1):
            raise bad(
                video_file,
                f"the video has {counted(total, 'frame')}, but {inputs.location.name} has "
                f"{counted(length, 'line')}, so it should have {length:,} or {length + 1:,}",
                "Check that the two files are complete, and come from the same recording",
            )
        cursor = _load_cursor(options.cursor) if options.cursor else None
        with open_video(video_file) as video:
            block_rows = rows_per_block(math.prod(video.shape))
            for start in range(0, length, block_rows):
                block = cut(fields, slice(start, start + block_rows))
                frames = video.read(min(block_rows, length - start))
                block["observation/pov"] = frames
                if cursor is not None:
                    for row in np.flatnonzero(block["info/gui_open"]):
                        _draw_cursor(cursor, frames[row], block["info/mouse_position"][row])
                yield Steps(episode, block)
            final = {"observation/pov": video.read(1)} if total > length else None
            video.expect_end()
            yield from video.notes()
        menu_frames = int(fields["info/gui_open"].sum())
        if cursor is None and menu_frames:
            advice = "To draw it as VPT's own loader does, pass its image with --cursor"
            yield Note.counted(
                "vpt-missing-cursor",
                menu_frames,
                f"frame shows a menu without the mouse cursor. {advice}",
                f"frames show a menu without the mouse cursor. {advice}",
            )
    yield End(episode, final=final)
    yield Note.counted(
        "vpt-null-steps",
        int(fields["info/is_null"].sum()),
        "step has no input. VPT's own loader would drop it, but it was kept, and is flagged in "
        "'info/is_null'",
        "steps have no input. VPT's own loader would drop them, but they were kept, and are "
        "flagged in 'info/is_null'",
        detail=True,
    )
    yield from notes


def read_inputs(file: File) -> tuple[dict[str, Array], list[Note]]:
    """Return the action and info fields of a `.jsonl` file, and notes on any input it ignored."""
    columns: dict[str, list[Any]] = defaultdict(list)
    is_attack_stuck = False
    cleared_attacks = 0
    unmapped_key_steps = 0
    hotbar_slot = 0
    line_number = 0
    with _reporting_line(file, lambda: line_number):
        for line_number, line in numbered_lines(file):  # noqa: B007
            # Typed text may be in a Windows code page. No action depends on it.
            tick = json.loads(line.decode(errors="replace"))
            mouse = tick["mouse"] or {}
            keyboard = tick["keyboard"] or {}
            new_buttons = mouse.get("newButtons", [])
            buttons_down = set(mouse.get("buttons", []))
            # A left click on the first line is left over from before the recording. The button
            # then shows as down until the player really presses it.
            if not columns:
                is_attack_stuck = new_buttons == [0]
            elif is_attack_stuck and 0 in new_buttons:
                is_attack_stuck = False
            if is_attack_stuck and 0 in buttons_down:
                buttons_down.remove(0)
                cleared_attacks += 1
            actions = {_ACTION_OF_KEY.get(key) for key in keyboard.get("keys", [])}
            if None in actions:
                unmapped_key_steps += 1
            actions |= {_ACTION_OF_BUTTON.get(button) for button in buttons_down}
            actions.discard(None)
            motion = _number(mouse, "dy"), _number(mouse, "dx")
            columns["info/is_null"].append(not actions and motion == (0, 0))
            # The mouse wheel changes the slot without any key being pressed.
            if tick.get("hotbar", hotbar_slot) != hotbar_slot:
                hotbar_slot = int(_number(tick, "hotbar"))
                actions.add(f"hotbar.{hotbar_slot + 1}")
            columns["buttons"].append([button in actions for button in _BUTTONS])
            columns["action/camera"].append(motion)
            columns["info/gui_open"].append(bool(tick.get("isGuiOpen")))
            columns["info/mouse_position"].append([_number(mouse, axis) for axis in "xy"])
            for key in _STATE.keys() & tick.keys():
                columns[key].append(_number(tick, key))
        buttons = np.array(columns.pop("buttons"), np.int64)
        state = {key: np.array(columns.pop(key), _STATE[key]) for key in _STATE if key in columns}
    fields = {name: np.array(values) for name, values in columns.items()}
    fields["action/camera"] = (fields["action/camera"] * DEGREES_PER_PIXEL).astype(np.float32)
    fields |= {f"action/{name}": values for name, values in zip(_BUTTONS, buttons.T, strict=True)}
    complete = {key: values for key, values in state.items() if len(values) == len(buttons)}
    notes = [
        Note.counted(
            "vpt-stuck-attack",
            cleared_attacks,
            "step had the attack button stuck down since its recording began. That attack was "
            "cleared, as in VPT's own loader",
            "steps had the attack button stuck down since their recording began. Those attacks "
            "were cleared, as in VPT's own loader",
        ),
        Note.counted(
            "vpt-unmapped-keys",
            unmapped_key_steps,
            "step has a key down that is not one of VPT's actions. The step was kept without it",
            "steps have a key down that is not one of VPT's actions. They were kept without it",
        ),
        *left_out(state.keys() - complete.keys(), "only some lines have a value"),
    ]
    return fields | {f"info/{key}": values for key, values in complete.items()}, notes


def _number(values: dict[str, Any], key: str) -> float:
    """Return the number under a key, or 0 if the key is missing."""
    try:
        return float(values.get(key, 0))
    except (TypeError, ValueError):
        cause = f"{key!r} is {json.dumps(values[key])[:40]}, not a number"
        raise MalformedError(cause, "Correct that value") from None


@contextmanager
def _reporting_line(file: File, line_number: Callable[[], int]) -> Iterator[None]:
    """Report any error inside the block against the line that is being read."""
    try:
        with expecting("a line of mouse and keyboard input"):
            yield
    except Exception as error:
        raise explained(file, error, f", line {line_number()}") from error


def _load_cursor(path: str) -> Array:
    """Return the top-left 16x16 RGBA pixels of the cursor image, which VPT's loader uses."""
    try:
        return images.decode(Path(path).read_bytes(), "show", "RGBA")[:16, :16]
    except OSError as error:
        raise ArgumentError(
            f"{path}: the file given to --cursor cannot be read as an image",
            remedy="Pass the path of the mouse cursor's PNG file from VPT's repository",
        ) from error


def _draw_cursor(cursor: Array, frame: Array, position: Array) -> None:
    """Blend the cursor into a frame in place, as VPT's loader does, clipping it at the edges."""
    x, y = (int(value * (len(frame) / _CAPTURED_HEIGHT)) for value in position)
    target = frame[max(y, 0) : max(y + len(cursor), 0), max(x, 0) : max(x + cursor.shape[1], 0)]
    visible = cursor[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
    alpha = visible[..., 3:] / 255.0
    target[...] = target * (1 - alpha) + visible[..., :3] * alpha


FORMAT = Format("vpt", find, flags=("cursor",), ignores=_world_saves)

"""VPT and BASALT 2022: pairs of a video and a file of inputs, aligned at the start."""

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

FPS = 20.0
DEGREES_PER_PIXEL = 360 / 2400
_CAPTURED_HEIGHT = 720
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
_STATE = {"hotbar": np.int64, "milli": np.int64}
_STATE |= dict.fromkeys(("yaw", "pitch", "xpos", "ypos", "zpos"), np.float64)  # type: ignore[arg-type]


def find(files: Sequence[File], options: Options) -> Found:
    pairs: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        if file.suffix in (".mp4", ".jsonl"):
            pairs[file.stem][file.suffix] = file
    # Once a folder holds one recording, half a pair in it is a broken one.
    folders = {
        pair[".jsonl"].folder
        for pair in pairs.values()
        if ".jsonl" in pair
        and (_holds_inputs(pair[".jsonl"]) or (".mp4" in pair and pair[".jsonl"].impostor()))
    }
    for episode, pair in pairs.items():
        own = list(pair.values())
        if own[0].folder not in folders and not options.format:
            continue
        if len(own) == 1 and own[0].suffix == ".jsonl" and not _holds_inputs(own[0]):
            continue
        yield from own
        if not options.wants(episode):
            continue
        yield from or_broken(_task(episode, pair, options), own, episode)


def _world_saves(files: Sequence[File]) -> Iterator[File]:
    """A recording may come with a zip of the same name, which holds its Minecraft world."""
    inputs = {file.stem: file for file in files if file.suffix == ".jsonl"}
    for file in files:
        if file.suffix == ".zip" and file.stem in inputs and _holds_inputs(inputs[file.stem]):
            yield file


def _holds_inputs(file: File) -> bool:
    head = text_head(file)
    return b'"mouse"' in head and b'"keyboard"' in head


def _task(episode: str, pair: dict[str, File], options: Options) -> Found:
    from replaytool.sources.decoders.video import open_video

    if ".jsonl" not in pair:
        raise bad(pair[".mp4"], "has no .jsonl file of the same name", "Download that too")
    length = None
    if options.needs("observation/pov"):
        if ".mp4" not in pair:
            remedy = "Download that too, or pass --fields action to do without"
            raise bad(pair[".jsonl"], "has no .mp4 file of the same name", remedy)
        with open_video(pair[".mp4"]) as video:
            length = max(video.stated_frames - 1, 1)
            if round(video.fps) != FPS:
                raise bad(pair[".mp4"], f"runs at {video.fps:g} frames a second, not 20")
    film = pair[".mp4"] if length else None
    read_pair = partial(read, episode, pair[".jsonl"], film, options)
    yield Task(episode, list(pair.values()), read_pair, [episode], length, FPS)


def read(episode: str, inputs: File, film: File | None, options: Options) -> Iterator[Event]:
    from replaytool.sources.decoders.video import count_frames, open_video

    fields, notes = read_inputs(inputs)
    length, final = len(fields["action/camera"]), None
    if film is None:
        yield Steps(episode, fields)
    else:
        total = count_frames(film)
        if total not in (length, length + 1):
            raise bad(film, f"has {total} frames for the {length} lines of {inputs.location.name}")
        cursor = _cursor(options.cursor) if options.cursor else None
        with open_video(film) as video:
            step = rows_per_block(math.prod(video.shape))
            for start in range(0, length, step):
                block = cut(fields, slice(start, start + step))
                frames = block["observation/pov"] = video.read(min(step, length - start))
                if cursor is not None:
                    for row in np.flatnonzero(block["info/gui_open"]):
                        _draw(cursor, frames[row], block["info/mouse_position"][row])
                yield Steps(episode, block)
            final = {"observation/pov": video.read(1)} if total > length else None
            video.expect_end()
            yield from video.notes()
        if cursor is None and (menus := int(fields["info/gui_open"].sum())):
            yield Note("Menu frames that lack the cursor VPT's loader draws (see --cursor)", menus)
    yield End(episode, final=final)
    yield Note("Null steps kept, and flagged in info/is_null", int(fields["info/is_null"].sum()))
    yield from notes


def read_inputs(file: File) -> tuple[dict[str, Array], list[Note]]:
    """Each line as an action, and what that cleared or left out."""
    columns: dict[str, list[Any]] = defaultdict(list)
    stuck, cleared, unmapped, slot, number = False, 0, 0, 0, 0
    with _at_line(file, lambda: number):
        for number, line in numbered_lines(file):  # noqa: B007
            # Typed text may be in a Windows code page. No action depends on it.
            tick = json.loads(line.decode(errors="replace"))
            mouse, keyboard = tick["mouse"] or {}, tick["keyboard"] or {}
            pressed, held = mouse.get("newButtons", []), set(mouse.get("buttons", []))
            stuck = pressed == [0] if not columns else stuck and 0 not in pressed
            if stuck and 0 in held:
                held.remove(0)
                cleared += 1
            down = {_ACTION_OF_KEY.get(key) for key in keyboard.get("keys", [])}
            unmapped += None in down
            down = (down | {_ACTION_OF_BUTTON.get(button) for button in held}) - {None}
            motion = _number(mouse, "dy"), _number(mouse, "dx")
            columns["info/is_null"].append(not down and motion == (0, 0))
            if tick.get("hotbar", slot) != slot:  # the wheel changes the slot with no key
                slot = int(_number(tick, "hotbar"))
                down.add(f"hotbar.{slot + 1}")
            columns["buttons"].append([button in down for button in _BUTTONS])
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
    whole = {key: values for key, values in state.items() if len(values) == len(buttons)}
    notes = [
        Note("Steps whose attack was a button stuck since the start, and was cleared", cleared),
        Note("Steps with a key held that is none of the actions, and was left out", unmapped),
        *left_out(state.keys() - whole.keys(), "only some lines have it"),
    ]
    return fields | {f"info/{key}": values for key, values in whole.items()}, notes


def _number(values: dict[str, Any], key: str) -> float:
    try:
        return float(values.get(key, 0))
    except (TypeError, ValueError):
        raise MalformedError(f"{key!r} is {json.dumps(values[key])[:40]}, not a number") from None


@contextmanager
def _at_line(file: File, number: Callable[[], int]) -> Iterator[None]:
    try:
        with expecting("a line of mouse and keyboard input"):
            yield
    except Exception as error:
        raise explained(file, error, f", line {number()}") from error


def _cursor(path: str) -> Array:
    try:
        return images.decode(Path(path).read_bytes(), "show", "RGBA")[:16, :16]
    except OSError as error:
        raise ArgumentError(f"{path}: not a readable PNG. Give VPT's cursor image.") from error


def _draw(cursor: Array, frame: Array, position: Array) -> None:
    """Blend the cursor in as VPT's loader does, clipped to the frame."""
    x, y = (int(value * (len(frame) / _CAPTURED_HEIGHT)) for value in position)
    target = frame[max(y, 0) : max(y + len(cursor), 0), max(x, 0) : max(x + cursor.shape[1], 0)]
    shown = cursor[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
    alpha = shown[..., 3:] / 255.0
    target[...] = target * (1 - alpha) + shown[..., :3] * alpha


FORMAT = Format("vpt", find, flags=("cursor",), ignores=_world_saves)

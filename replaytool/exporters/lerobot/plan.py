"""Work out the frame rate, the tasks and the features of a store's LeRobot dataset."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import chain

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.exporters.lerobot.features import is_annotation, plan_features
from replaytool.exporters.lerobot.steps import Steps, Tasks
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.reader.summary import task_field
from replaytool.sources.base import Note
from replaytool.wording import list_some, short_repr

_TIMESTAMP = "info/timestamp"
_TOLERANCE_SECONDS = 1e-4  # how far from its frame LeRobot lets a timestamp be
_MAX_EXACT_SECONDS = 1024  # float32 timestamps keep within that tolerance for this long
_MAX_FPS = 10_000


def frame_rate(fps: float) -> Fraction:
    """Return a frame rate as the fraction that a video file can state, such as 30000/1001."""
    return Fraction(fps).limit_denominator(1001)


def plan_steps(store: Store, options: Mapping[str, str]) -> tuple[Steps, list[Note]]:
    """Return the store in LeRobot's terms, and notes on what differs or cannot be held."""
    fps = _fps(store, options)
    tasks, task_notes = _tasks(store, options)
    annotations = [f.categories or [] for f in store.fields.values() if is_annotation(f)]
    tasks = tasks._replace(texts=list(dict.fromkeys(chain(tasks.texts, *annotations))))
    skipped = [tasks.field] if tasks.field else []
    if _has_regular_timestamps(store, fps):
        skipped.append(_TIMESTAMP)
    stored = index_of(store).snapshot.manifest.fields
    unsigned = [name for name, field in store.fields.items() if field.dtype == np.uint64]
    if huge := [name for name in unsigned if (stored[name].max or 0) >= 2**63]:
        text = (
            f"Left out {list_some(list(map(short_repr, huge)))}, because LeRobot reads integers as "
            "int64, which cannot hold such large values"
        )
        task_notes.append(Note(text, warning=True, code="lerobot-export-unsupported-fields"))
    features, feature_notes = plan_features(store.fields, options, skipped + huge)
    steps = Steps(store, features, tasks, fps)
    return steps, [*task_notes, *feature_notes, *_loss_notes(steps)]


def _fps(store: Store, options: Mapping[str, str]) -> float:
    """Return the frame rate, as an int if it is whole, because LeRobot's tools expect one."""
    remedy = "Pass the number of steps in a second, such as --option fps=10"
    given = options.get("fps", store.fps)
    if given is None:
        raise ArgumentError(
            f"{store.path}: LeRobot needs a frame rate, and the store's replays did not state one",
            remedy=remedy,
        )
    try:
        fps = float(given)
    except ValueError:
        fps = math.nan
    if not 0.001 <= fps <= _MAX_FPS:
        raise ArgumentError(
            f"The frame rate must be a number from 0.001 to {_MAX_FPS}, not {short_repr(given)}",
            remedy=remedy,
        )
    rate = frame_rate(fps)
    return rate.numerator if rate.denominator == 1 else float(rate)


def _tasks(store: Store, options: Mapping[str, str]) -> tuple[Tasks, list[Note]]:
    """Return the instructions that the options name, or otherwise those that the store has."""
    if "task" in options:
        if "task_field" in options:
            raise ArgumentError(
                "The options task and task_field both set the task", remedy="Pass only one of them"
            )
        return Tasks([options["task"]], None, [0] * store.num_episodes), []
    texts = [name for name, field in store.fields.items() if field.categories and not field.shape]
    choices = list_some(list(map(short_repr, texts)))
    name = options.get("task_field")
    if name is not None and name not in texts:
        raise ArgumentError(
            f"{store.path}: {short_repr(name)} is not a field with one text in each step",
            remedy=f"Name one of {choices}" if texts else "Pass --option task=TEXT instead",
        )
    if name is None and (field := task_field(store.fields)):
        name = field.name
    if name is not None:
        note = Note(f"The task is the text of {short_repr(name)}", code="lerobot-export-task-field")
        tasks = Tasks(store.fields[name].categories or [], name)
        return tasks, [] if name == "info/task" else [note]
    text = (
        "The store has no instruction, so the task is an empty string. For a policy that reads "
        "language, pass --option task=TEXT"
    )
    if texts:
        text += f", or --option task_field=FIELD with one of {choices}"
    note = Note(text, warning=True, code="lerobot-export-no-task")
    return Tasks([""], None, [0] * store.num_episodes), [note]


def _has_regular_timestamps(store: Store, fps: float) -> bool:
    """Return whether the store's own timestamps are those that LeRobot will be given."""
    field = store.fields.get(_TIMESTAMP)
    if field is None or field.shape or field.dtype.kind != "f":
        return False
    for episode in store.episodes:
        regular = np.arange(len(episode), dtype=np.int64) / fps
        if not np.allclose(episode[_TIMESTAMP], regular, 2.0**-22, _TOLERANCE_SECONDS):
            return False
    return True


def _loss_notes(steps: Steps) -> Iterator[Note]:
    """Yield notes on what the store has, and LeRobot has no place for."""
    index = index_of(steps.store)
    yield Note.counted(
        "lerobot-export-no-final-observations",
        int(index.has_final.sum()),
        "final observation was left out, because LeRobot keeps none",
        "final observations were left out, because LeRobot keeps none",
    )
    yield Note(
        "LeRobot has no place for the episodes' metadata. Their ids and endings are in "
        "meta/episodes, but its loader ignores them",
        code="lerobot-export-no-metadata",
    )
    if any(_TIMESTAMP in feature.fields for feature in steps.features):
        text = (
            "'timestamp' is each step's number divided by the frame rate, because LeRobot finds "
            "frames by it. The recorded times differ, and are in 'info.timestamp'"
        )
        yield Note(text, code="lerobot-export-new-timestamps")
    stored = index.snapshot.manifest.fields
    if names := [short_repr(n) for f in steps.features for n in f.fields if stored[n].non_finite]:
        text = (
            f"The store has NaN or infinite values in {list_some(names)}. They are left out of the "
            "statistics, but a policy that reads one gets a loss of NaN"
        )
        yield Note(text, warning=True, code="lerobot-export-not-finite")
    advice = (
        f"longer than {_MAX_EXACT_SECONDS:,} seconds, where LeRobot's float32 timestamps become "
        "inexact. If it reports a timestamp error, train with --tolerance_s=0.005"
    )
    yield Note.counted(
        "lerobot-export-long-episodes",
        int((index.lengths > _MAX_EXACT_SECONDS * steps.fps).sum()),
        f"episode is {advice}",
        f"episodes are {advice}",
        warning=True,
    )

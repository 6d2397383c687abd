"""The episodes that every builder writes, and the tools that several of them need."""

import functools
import io
import json
import pickle
import sys
import types
from dataclasses import dataclass
from unittest import mock

import numpy as np
from PIL import Image

BUILDERS = {}


def builds(format, *variants):
    """Register a builder for a format. A builder with variants gets the one to write."""

    def register(build):
        for variant in variants:
            BUILDERS[format, variant] = functools.partial(build, variant=variant)
        if not variants:
            BUILDERS[format, build.__name__] = build
        return build

    return register


@dataclass
class Reading:
    """An observation has one more row than the other fields if there is a final one."""

    fields: dict
    ending: str
    videos: tuple = ()  # the fields that went through a lossy codec


class Walk:
    """An episode in which no observation, action or reward occurs twice."""

    def __init__(self, number, length, ending):
        self.number, self.length, self.ending = number, length, ending
        self.marks = 10 * number + np.arange(length + 1, dtype=np.int64)
        self.seen = np.float32(self.marks[:, None] + [100 * number, 0.25, 0.5])
        self.actions = np.float32(self.marks[:-1, None] + [1, 0.5]) / 32
        self.choices = self.marks[:-1] + 1
        self.rewards = np.float32(self.marks[:-1] + 1) / 4
        self.pixels = np.uint8(self.marks[:, None] + np.arange(72)).reshape(-1, 4, 6, 3)
        self.last = np.arange(length) == length - 1
        self.terminated = self.last & (ending == "terminated")
        self.truncated = self.last & (ending == "truncated")
        self.done = self.terminated | self.truncated

    def reading(self, changes=(), *, final=True, ending=None, videos=()):
        """The usual fields, with `changes`. A field gives way to None, or to its own members."""
        usual = {"observation": self.seen, "action": self.actions, "reward": self.rewards}
        parents = {name.split("/")[0] for name in changes}
        fields = {k: v for k, v in usual.items() if k not in parents} | dict(changes)
        return Reading(
            {
                name: rows[: self.length + (final and name.startswith("observation"))]
                for name, rows in fields.items()
                if rows is not None
            },
            ending or self.ending,
            videos,
        )

    def jpegs(self):
        """Flat frames whose red and blue differ, on which JPEG decoders agree."""
        frames = greys(4 * self.marks, 32) + np.uint8([120, 60, 10])
        return [encoded(frame, "JPEG") for frame in frames]


WALKS = [Walk(0, 4, "terminated"), Walk(1, 3, "truncated"), Walk(2, 5, "unfinished")]


def joined(column, walks=WALKS):
    return np.concatenate([column(walk) for walk in walks])


def only_terminated(walk):
    """The ending in a format that does not record time limits."""
    return "terminated" if walk.ending == "terminated" else "unfinished"


def zero_first(rows):
    return np.concatenate([np.zeros_like(rows[:1]), rows])


def zero_last(rows):
    return np.concatenate([rows, np.zeros_like(rows[:1])])


def greys(levels, size):
    return np.uint8(np.zeros((size, size, 3)) + np.reshape(levels, (-1, 1, 1, 1)))


def encoded(frame, format="PNG"):
    Image.fromarray(frame).save(file := io.BytesIO(), format)
    return file.getvalue()


def decoded(files):
    return np.stack([Image.open(io.BytesIO(file)) for file in files])


def npy(rows):
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_json(path, *lines):
    text = "\n".join(json.dumps(line, default=lambda value: value.tolist()) for line in lines)
    place(path).write_text(text, encoding="utf-8")


_MODULES = {}


@functools.cache
def stand_in(path):
    """An empty class that pickles under the name of a library's, which need not be installed."""
    *parts, name = path.split(".")
    for count in range(1, len(parts) + 1):
        module = ".".join(parts[:count])
        _MODULES.setdefault(module, types.ModuleType(module))
    setattr(_MODULES[module], name, kind := type(name, (), {"__module__": module}))
    return kind


def instance(path, **attributes):
    vars(made := stand_in(path)()).update(attributes)
    return made


def pickled(value, protocol=4, pickler=pickle.Pickler):
    with mock.patch.dict(sys.modules, _MODULES):
        pickler(file := io.BytesIO(), protocol).dump(value)
    return file.getvalue()

"""Fail each write, sync and rename of an operation in turn, as SQLite's tests do."""

import errno
import itertools
import os
import shutil
from contextlib import contextmanager

import pytest
from helpers import files_of

from replaytool import ReplayError, system

STEPS = (system, "pwrite"), (system, "sync"), (os, "replace"), (system, "exchange")


@contextmanager
def before_each_step(action):
    """Call `action` before every write, sync and rename in the `with` block."""

    def preceded(function):
        def call(*arguments):
            action()
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in STEPS:
            patch.setattr(module, name, preceded(getattr(module, name)))
        yield


def full_disk(step):
    """Make every write, sync and rename fail from this step on, because a full disk stays full."""
    counter = itertools.count()

    def fail():
        if next(counter) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return before_each_step(fail)


def after_each_full_disk(folder, operate):
    """Fill the disk at each step of `operate` in turn, and yield with `folder` as that left it."""
    start = shutil.copytree(folder, folder.with_name("start"))
    for step in itertools.count():
        try:
            with full_disk(step):
                return operate()
        except ReplayError as error:
            assert "No space left" in str(error), step
        yield step
        shutil.rmtree(folder)
        shutil.copytree(start, folder)


def after_each_death(folder, operate):
    """Put `folder` in the state that a kill at each step of `operate` would leave, and yield.

    Nothing is buffered, so a kill leaves the files exactly as they are at that moment.
    """
    states = []

    def remember():
        files = files_of(folder)
        if not states or files != states[-1][1]:
            states.append(([path for path in folder.rglob("*") if path.is_dir()], files))

    with before_each_step(remember):
        operate()
    for step, (folders, files) in enumerate(states):
        shutil.rmtree(folder)
        for path in (folder, *folders):
            path.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        yield step

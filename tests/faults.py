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
    def preceded(function):
        return lambda *arguments: (action(), function(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        for module, name in STEPS:
            patch.setattr(module, name, preceded(getattr(module, name)))
        yield


def full_disk(step):
    """A full disk stays full, so everything from this step on fails."""
    counter = itertools.count()

    def fail():
        if next(counter) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return before_each_step(fail)


def after_each_full_disk(folder, operate):
    """Put `folder` in each state that a full disk leaves, and yield."""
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
    """Likewise for a kill. Nothing is buffered, so that leaves the files as they are just then."""
    states = []

    def remember():
        if [files := files_of(folder)] != [state[1] for state in states[-1:]]:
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

"""Fail each write, sync and rename of an operation in turn, as SQLite's tests do.

Run as a script, so that forking for each trial is safe: `faults.py FOLDER SCENARIO FAULT`.
"""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import contents

from replaytool import ReplayError, add_field, convert, create_store, open_store, verify
from replaytool.conversion import plan, rounds
from replaytool.layout import arrays
from replaytool.store import disk

DIED, FAILED, FINISHED = 77, 78, 0


def inject(step, fault):
    counter = itertools.count()

    def failing(function):
        def call(*arguments):
            # A full disk stays full, so everything from this step on fails.
            if next(counter) >= step:
                if fault == "exit":
                    os._exit(DIED)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return call

    for name in ("pwrite", "fsync", "replace"):
        setattr(os, name, failing(getattr(os, name)))
    swap = failing(disk.exchange)

    def exchange(first, second):
        with disk.writing(second):
            return swap(first, second)

    disk.exchange = exchange


def episodes(first):
    for number in range(first, first + 2):
        yield f"ep{number}", {"action": np.full((9, 4096), number, np.uint8)}


def record(path):
    with create_store(path, append=True, metadata={"site": "a"}) as writer:
        for name, steps in episodes(2):
            writer.add_episode(steps, id=name)


def main(folder, scenario, fault):
    patch = pytest.MonkeyPatch().setattr  # which refuses a name that has moved
    patch(arrays, "SHARD_BYTES", 65536)
    patch(arrays, "CHUNK_BYTES", 4096)
    patch(plan, "_GROUP_BYTES", 1)
    patch(rounds, "ROUND_BYTES", 0)
    patch(rounds, "_NEW_PER_REWRITTEN", 0)
    if scenario.startswith("overwrite "):
        patch(disk, "exchange", lambda first, second: False)
    if scenario == "overwrite in place":
        patch(disk, "move_folder", lambda source, target: False)
    for source, first in (("old", 0), ("new", 2)):
        (folder / source).mkdir()
        for name, steps in episodes(first):
            np.savez(folder / source / name, **steps)
    convert(folder / "old", folder / "old.zarr")
    out, options = folder / "trial" / "out.zarr", {scenario.split()[0]: True}
    options.pop("convert", None)

    def prepare():
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()
        if scenario != "convert":
            shutil.copytree(folder / "old.zarr", out)

    def operate():
        if scenario == "record":
            record(out)
        elif scenario != "add_field":
            convert(folder / "new", out, **options)
        elif "sum" not in open_store(out).fields:
            add_field(out, "sum", lambda episode: episode["action"].sum(1))
        else:  # any later writer tidies up
            create_store(out, append=True).close()

    def state():
        return contents(out) if out.exists() else None

    prepare()
    old = state()
    operate()
    new = state()
    legal = [old, new, None] if scenario.startswith("overwrite ") else [old, new]
    for step in itertools.count():
        prepare()
        if not (child := os.fork()):
            inject(step, fault)
            try:
                operate()
            except ReplayError as error:
                os._exit(FAILED if "No space left" in str(error) else 1)
            os._exit(FINISHED)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == FINISHED:
            break
        assert status == (DIED if fault == "exit" else FAILED), (step, status)
        assert state() in legal, step
        assert not out.exists() or verify(out).ok, (step, verify(out))
        operate()
        assert state() == new, step
        assert verify(out).ok and not verify(out).remarks, step
        assert os.listdir(out.parent) == ["out.zarr"], step
    return step


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), *sys.argv[2:]))

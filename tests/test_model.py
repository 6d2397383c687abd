"""Random sequences of writes, appends, crashes and reads, compared with an in-memory model."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from helpers import episode, posix_only
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_array_equal

from replaytool import ReplayError, create_store, open_store, verify
from replaytool.store import recording


class Killed(BaseException):
    pass


def read(store):
    """Check every episode's values, and return each one's number and length."""
    found = [(int(each.id), len(each)) for each in store.episodes]
    for each, key in zip(store.episodes, found, strict=True):
        expected = episode(*key)
        assert_array_equal(each["observation/frame"], expected["observation/frame"][:-1])
        assert_array_equal(
            each.final_observation["observation/frame"], expected["observation/frame"][-1]
        )
        assert [store.fields["action"].categories[code] for code in each["action"]] == expected[
            "action"
        ].tolist()
    return found


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "store.zarr"
        self.committed, self.written = [], []
        self.writer, self.replacing = None, False
        self.readers, self.count, self.generation = [], 0, 0

    @precondition(lambda self: not self.writer)
    @rule(overwrite=st.sampled_from([False, False, False, True]), compress=st.booleans())
    def open_writer(self, overwrite, compress):
        compress = compress and (overwrite or not self.committed)
        self.writer = create_store(
            self.path, append=not overwrite, overwrite=overwrite, compress=compress
        )
        self.written, self.replacing = [] if overwrite else list(self.committed), overwrite
        self.add(70)

    @precondition(lambda self: self.writer)
    @rule(length=st.integers(1, 140))
    def add(self, length):
        self.count += 1
        self.writer.add_episode(episode(self.count, length), id=str(self.count))
        self.written.append((self.count, length))

    @precondition(lambda self: self.writer)
    @rule(close=st.booleans())
    def commit(self, close):
        if close:
            self.writer.close()
        else:
            self.writer.commit()
        self.published()
        self.writer = None if close else self.writer

    def published(self):
        self.generation += self.replacing
        self.committed, self.replacing = list(self.written), False

    @precondition(lambda self: self.writer)
    @rule(renames=st.integers(0, 50))
    def crash_while_committing(self, renames):
        replace, left = os.replace, iter(range(renames))

        def dying(source, target):
            if next(left, None) is None:
                raise Killed
            replace(source, target)

        with mock.patch("os.replace", dying):
            try:
                self.writer.commit()
                self.published()
            except Killed:
                pass
        # A killed process cleans up nothing. The kernel only closes its files.
        session = self.writer._recording
        session.closed, self.writer = True, None
        session._spool.close()
        session._transaction.close(keep_work=True)

    @precondition(lambda self: self.committed)
    @rule(mmap=st.booleans())
    def open_reader(self, mmap):
        self.readers.append((open_store(self.path, mmap=mmap), self.committed, self.generation))

    @precondition(lambda self: self.readers)
    @rule()
    def read_through_an_old_reader(self):
        store, expected, generation = self.readers.pop(0)
        try:
            assert read(store) == expected
        except ReplayError:
            assert generation != self.generation

    @invariant()
    def the_path_holds_the_last_commit(self):
        assert self.path.exists() == bool(self.committed)
        if self.committed:
            assert read(open_store(self.path)) == self.committed
            assert verify(self.path).damage == []

    def teardown(self):
        if self.writer:
            self.writer.close()
        shutil.rmtree(self.path.parent)


@pytest.mark.slow
@posix_only("replaces files that are open")
@pytest.mark.usefixtures("small_shards")
def test_the_store_follows_the_model(monkeypatch):
    monkeypatch.setattr(recording, "COMMIT_SECONDS", 1e9)
    # Shrinking a failure takes many minutes of real commits, so it is left to whoever needs it.
    quick = settings(max_examples=30, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(Machine, settings=quick)

"""A state machine that compares `ReplayBuffer` with a plain list of the steps that were added."""

import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from helpers import tries
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from replaytool import Goal, ReplayBuffer
from replaytool.buffer import appender, ring, timeline
from replaytool.errors import ArgumentError
from replaytool.fields import flatten

# For each layout, the shapes of the observation's arrays and of the extras.
LAYOUTS = {
    "in memory": ({"x": (3,)}, {"log_prob": ()}),
    "a stack": ({"x": (3,), "stack": (4, 6, 6)}, {}),
    "packed": ({f"x{number}": (40,) for number in range(4)}, {"log_prob": ()}),
    "large extras": ({"x": (3,)}, {"hidden": (200,), "a": (100,), "b": (100,)}),
}


@dataclass
class Step:
    values: dict
    env: int
    is_first: bool


class Machine(RuleBasedStateMachine):
    @initialize(
        seed=st.integers(0, 999), layout=st.sampled_from(list(LAYOUTS)), capacity=st.integers(1, 60)
    )
    def start(self, seed, layout, capacity):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "buffer")
        self.random = np.random.default_rng(seed)
        self.observed, self.extras = LAYOUTS[layout]
        self.capacity = capacity
        self.steps, self.lowest, self.open, self.seen = [], 0, {}, {}
        self.buffer = ReplayBuffer(self.path, capacity, stack=4, alpha=1)

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()
            del self.buffer
            self.folder.cleanup()

    @property
    def first(self):
        return max(self.lowest, len(self.steps) - self.capacity)

    def arrays(self, shapes):
        # With so few values, frames and whole observations often repeat.
        levels = self.random.integers(3, size=(len(shapes), 4)).astype(np.float32)
        return {
            name: np.resize(level.repeat(36) if name == "stack" else level, shape)
            for (name, shape), level in zip(shapes.items(), levels, strict=True)
        }

    def play(self, env):
        """Make up a step, record it in the model, and return the arguments of `add`."""
        before = self.seen.get(env) if self.random.random() < 0.9 else None
        before = before or self.arrays(self.observed)
        after = self.arrays(self.observed)
        if "stack" in after and self.random.random() < 0.8:
            after["stack"][:-1] = before["stack"][1:]
        if "stack" in after and self.random.random() < 0.6:
            order = self.random.permutation(3)
            after["stack"] = after["stack"].transpose(order).copy().transpose(order.argsort())
        terminated, truncated = (self.random.random(2) < 0.05).tolist()
        row = len(self.steps)
        values = {
            "observation": before,
            "action": row,
            "reward": float(row % 5),
            "next_observation": after,
            "terminated": terminated,
            "truncated": truncated,
            "info": self.arrays(self.extras),
        }
        last = self.open.pop(env, -1)
        continues = last >= self.first and all(
            np.array_equal(array, self.steps[last].values[f"next_observation/{name}"])
            for name, array in before.items()
        )
        self.steps.append(Step(flatten(values), env, not continues))
        if not terminated and not truncated:
            self.open[env] = row
        self.seen[env] = after
        return (*list(values.values())[:6], env, values["info"])

    def later(self, row, cross_episodes=False):
        """Return the rows of an episode or an environment, from `row` on."""
        rows = [row]
        for other, step in enumerate(self.steps[row + 1 :], row + 1):
            if step.env == self.steps[row].env:
                if step.is_first and not cross_episodes:
                    break
                rows.append(other)
        return rows

    @rule(envs=st.lists(st.integers(0, 2), min_size=1, max_size=20))
    def add(self, envs):
        for env in envs:
            self.buffer.add(*self.play(env))

    @rule(envs=st.lists(st.integers(0, 2), min_size=1, max_size=80) | st.just(list(range(7))))
    def add_batch(self, envs):
        def stacked(column):
            if isinstance(column[0], dict):
                return {name: np.stack([each[name] for each in column]) for name in column[0]}
            return np.array(column, np.int64 if type(column[0]) is int else None)

        self.buffer.add_batch(*map(stacked, zip(*map(self.play, envs), strict=True)))

    @rule()
    def checkpoint(self):
        self.buffer.checkpoint()

    @rule()
    def clear(self):
        self.buffer.clear()
        self.lowest = len(self.steps)

    @rule(is_pickled=st.booleans())
    def reopen(self, is_pickled):
        self.buffer.close()
        if is_pickled:
            self.buffer = pickle.loads(pickle.dumps(self.buffer))
        else:
            self.buffer = ReplayBuffer(self.path, self.capacity, 4, alpha=1, resume=True)
        self.open = {}

    @precondition(lambda self: self.first < len(self.steps))
    @rule()
    def prefer_one_row(self):
        rows = np.arange(self.first, len(self.steps), dtype=np.int64)
        chosen = self.random.choice(rows)
        for priorities in (*self.random.random((3, len(rows))), (rows == chosen) * 1.0):
            self.buffer.update_priorities(rows, priorities)
            self.buffer.checkpoint()
        assert set(ReplayBuffer(self.path, alpha=1).sample(20)["row_index"]) == {chosen}
        self.buffer.update_priorities(rows, np.ones(len(rows)))

    @precondition(lambda self: self.first < len(self.steps))
    @rule(n_step=st.integers(1, 4))
    def sample(self, n_step):
        assert len(self.buffer) == len(self.steps) - self.first
        goals = {"goal": Goal(current=0.1, random=0.1)}
        batch = self.buffer.sample(40, n_step, gamma=0.5, goals=goals)
        for place, row in enumerate(batch["row_index"]):
            assert self.first <= row
            episode = self.later(row)
            window = [self.steps[each].values for each in episode[:n_step]]
            expected = window[0] | {
                name: value
                for name, value in window[-1].items()
                if name.startswith(("next_", "terminated", "truncated"))
            }
            expected["reward"] = sum(0.5**k * each["reward"] for k, each in enumerate(window))
            expected["discount"] = 0 if expected["terminated"] else 0.5 ** len(window)
            if (distance := batch["steps_to/goal"][place]) >= 0:
                goal = self.steps[episode[distance]].values
                expected |= {f"goal/{name}": goal[f"observation/{name}"] for name in self.observed}
            for name, value in expected.items():
                assert np.array_equal(batch[name][place], value), (name, row)

    @precondition(lambda self: self.first < len(self.steps))
    @rule(length=st.integers(1, 12), cross_episodes=st.booleans())
    def sample_sequences(self, length, cross_episodes):
        runs = (self.later(row, cross_episodes) for row in range(self.first, len(self.steps)))
        fitting = {tuple(run[:length]) for run in runs if len(run) >= length}
        if not fitting:
            with pytest.raises(ArgumentError, match="no sequence"):
                self.buffer.sample_sequences(1, length, cross_episodes)
            return
        batch = self.buffer.sample_sequences(25 * len(fitting), length, cross_episodes)
        assert set(map(tuple, batch["row_index"].tolist())) == fitting
        for place, row in np.ndenumerate(batch["row_index"][:3]):
            assert batch["is_first"][place] == self.steps[row].is_first
            for name, value in self.steps[row].values.items():
                assert np.array_equal(batch[name][place], value), (name, row)


@pytest.mark.parametrize("remembered_bytes", [0, 1 << 20])
def test_a_buffer_behaves_like_a_list_of_steps(monkeypatch, remembered_bytes):
    monkeypatch.setattr(ring, "LEAST_SEGMENT_ROWS", 4)
    monkeypatch.setattr(timeline, "_MIN_NEWER_ROWS", 16)
    monkeypatch.setattr(appender, "_MAX_REMEMBERED_BYTES", remembered_bytes)
    quick = settings(max_examples=tries(40), stateful_step_count=30, phases=[Phase.generate])
    run_state_machine_as_test(Machine, settings=quick)

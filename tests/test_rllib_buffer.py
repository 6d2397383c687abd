"""`compat.rllib.ReplayBuffer`, compared with RLlib's own buffers.

Ray is in a folder of its own, so one subprocess runs this file as a script, and reports how each
`check_` function went. Ray is never started, because it would contact cloud metadata addresses.
"""

import json
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import with_python_path

from replaytool.errors import MissingExtraError, ReplayWarning

TYPE = "replaytool.compat.rllib.ReplayBuffer"


def refuse_to_start(*args, **kwargs):
    raise AssertionError("The tests must not start Ray.")


if __name__ == "__main__":
    os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
    import ray

    ray.init = ray._private.worker.init = refuse_to_start

    from gymnasium import spaces
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.connectors.common import AddObservationsFromEpisodesToBatch
    from ray.rllib.connectors.learner import AddNextObservationsFromEpisodesToTrainBatch
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.policy.sample_batch import SampleBatch
    from ray.rllib.utils import replay_buffers as stock
    from ray.rllib.utils.from_config import from_config
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
    from ray.rllib.utils.replay_buffers.utils import update_priorities_in_episode_replay_buffer

    from replaytool.compat.rllib import ReplayBuffer


def vector(number):
    return np.array([number, -number], np.float32)


def nested(number):
    return {"b": (number, vector(number)), "a": {"x/y": vector(number), "x": number % 2}}


def chunk(episode, start, stop, ending=None, observe=vector):
    """Return steps of an episode, with a lookback. Step `t` observes `100 * episode + t`."""
    first = max(start - 1, 0)
    return SingleAgentEpisode(
        str(episode),
        observations=[observe(100 * episode + t) for t in range(first, stop + 1)],
        actions=[t % 2 for t in range(first, stop)],
        rewards=[episode + t / 2 for t in range(first, stop)],
        terminated=ending == "terminated",
        truncated=ending == "truncated",
        t_started=start,
        len_lookback_buffer=start - first,
    )


def filled(buffer, observe=vector, is_numpy=False):
    """Add 18 steps of three interleaved episodes, the last of which is unfinished."""
    for start in (0, 2, 4):
        endings = ["terminated", "truncated", None] if start == 4 else [None] * 3
        chunks = [chunk(n, start, start + 2, end, observe) for n, end in enumerate(endings)]
        buffer.add([each.to_numpy() for each in chunks] if is_numpy else chunks)
    return buffer


def plain(value):
    if isinstance(value, dict):
        return "dict", *((key, plain(value[key])) for key in sorted(value))
    if isinstance(value, tuple):
        return "tuple", *map(plain, value)
    value = np.asarray(value)
    return value.dtype.str, value.shape, value.tobytes()


def extra(episode, key):
    return episode.get_extra_model_outputs(key, 0)


def start_of(episode):
    return int(episode.get_observations(0)[0])


def sampled(buffer, size=500, **options):
    buffer.rng = np.random.default_rng(0)
    options = {"n_step": 1, "gamma": 0.5, "beta": 0.4} | options
    return buffer.sample(size, sample_episodes=True, **options)


def drawn(buffer, **options):
    """Return the set of transitions, each of which ends with its weight and its `n_step`."""
    return {
        (
            *(plain(each.get_observations(t)) for t in (0, 1)),
            plain(each.get_actions(0)),
            round(float(each.get_rewards(0)), 6),
            each.is_terminated,
            each.is_truncated,
            round(float(extra(each, "weights")), 6),
            extra(each, "n_step"),
        )
        for each in sampled(buffer, **options)
    }


def counters(buffer):
    names = "num_timesteps", "num_episodes", "num_episodes_evicted"
    names += "added_timesteps", "sampled_timesteps"
    return [len(buffer), *(getattr(buffer, f"get_{name}")() for name in names)]


def check_transitions_equal_the_stock_ones(folder):
    for observe in (vector, int, nested):
        expected = drawn(filled(stock.PrioritizedEpisodeReplayBuffer(100), observe))
        assert len(expected) == 18
        for is_numpy in (False, True):
            assert drawn(filled(ReplayBuffer(100), observe, is_numpy)) == expected
    assert drawn(filled(ReplayBuffer(100))) == drawn(filled(stock.EpisodeReplayBuffer(100)))


def check_n_step_transitions_report_their_true_length(folder):
    ours = filled(ReplayBuffer(100))
    found = drawn(ours, n_step=3)
    whole = drawn(filled(stock.PrioritizedEpisodeReplayBuffer(100)), n_step=3)
    assert (len(found), len(whole)) == (18, 12)
    assert {each for each in found if each[-1] == 3} == whole
    shortened = drawn(filled(stock.EpisodeReplayBuffer(100)), n_step=3)
    # The plain class loses the ending of a shortened transition, and reports the full `n_step`.
    assert {each[:4] for each in found} == {each[:4] for each in shortened}
    assert [sum(each[flag] for each in found) for flag in (4, 5)] == [3, 3]
    episodes = sampled(ours, n_step=(2, 5), to_numpy=True)
    for each in episodes:
        assert each.is_numpy
        assert each.get_observations(1)[0] - start_of(each) == extra(each, "n_step")
    assert {extra(each, "n_step") for each in episodes if start_of(each) == 0} == {2, 3, 4}


def check_dqn_accepts_the_configuration_and_the_samples(folder):
    observations, actions = spaces.Box(-999, 999, (2,)), spaces.Discrete(2)
    config = DQNConfig().environment(observation_space=observations, action_space=actions)
    config.training(replay_buffer_config={"type": TYPE, "capacity": 1_000_000})
    config.validate()
    ours = from_config(stock.ReplayBuffer, config.replay_buffer_config | {"unknown": 1})
    assert type(ours) is ReplayBuffer and ours.buffer.capacity == 1_000_000
    assert not hasattr(ours, "_sum_segment")
    spec = config.get_multi_rl_module_spec(spaces={"default_policy": (observations, actions)})
    module = spec.build()
    connector = config.build_learner_connector(observations, actions)
    connector.insert_after(
        AddObservationsFromEpisodesToBatch, AddNextObservationsFromEpisodesToTrainBatch()
    )

    def rows(buffer, beta):
        options = {"batch_length_T": 0, "lookback": 0, "min_batch_length_T": 0, "beta": beta}
        episodes = sampled(filled(buffer), 200, **options)
        batch = connector(rl_module=module, batch={}, episodes=episodes, shared_data={})
        columns = dict(batch["default_policy"])
        assert {"obs", "new_obs", "weights", "n_step"} <= set(columns)
        return {plain({key: columns[key][n] for key in columns}) for n in range(200)}

    assert rows(ours, None) == rows(stock.PrioritizedEpisodeReplayBuffer(100), 0.4)
    ours.update_priorities(np.ones(200))


def prioritise(buffer, priority_of):
    errors = np.array([priority_of(start_of(each)) for each in sampled(buffer)])
    update_priorities_in_episode_replay_buffer(
        replay_buffer=buffer, td_errors={"default_policy": {"td_error": errors}}
    )


def check_priorities_and_weights_equal_the_stock_ones(folder):
    ours = ReplayBuffer(100, alpha=0.6)
    theirs = stock.PrioritizedEpisodeReplayBuffer(100, alpha=0.6)
    for buffer in (ours, theirs):
        prioritise(filled(buffer), lambda start: 9.0)
        prioritise(buffer, lambda start: 2.0 + start % 3)
        buffer.add(chunk(3, 0, 2))  # these get 9, which no step has any longer
        buffer.add(chunk(4, 0, 1), weight=5.0)
    assert drawn(ours) == drawn(theirs)
    for buffer in (ours, theirs):
        prioritise(buffer, lambda start: 1e-6 if start else 1000.0)
    assert drawn(ours, size=3) == drawn(theirs, size=3)
    assert all(start_of(each) == 0 and extra(each, "weights") < 0.01 for each in sampled(ours, 3))
    with pytest.raises(ValueError, match="expects 3"):
        ours.update_priorities([1.0])
    with pytest.raises(ValueError, match="finite"):
        ours.update_priorities([1.0, np.nan, 1.0])


def check_counters_and_metrics_equal_the_stock_ones(folder):
    results = []
    for buffer in (ReplayBuffer(100), stock.PrioritizedEpisodeReplayBuffer(100)):
        sampled(filled(buffer))
        logger = MetricsLogger(root=True)
        logger.aggregate([buffer.get_metrics()], key="buffer")
        metrics = logger.peek("buffer")
        names = [name for name in metrics if not name.endswith("_stored")]
        results.append((counters(buffer), {name: metrics[name] for name in names}))
    (our_counters, ours), (their_counters, theirs) = results
    assert our_counters == their_counters == [18, 18, 3, 0, 18, 500]
    assert ours["num_env_steps_added"] == 18 and ours["num_env_steps_sampled_lifetime"] == 500
    assert ours == {name: theirs[name] for name in ours}


def check_a_state_is_a_snapshot(folder):
    for path in (None, folder / "first"):
        ours = filled(ReplayBuffer(20, path=path, alpha=0.6))
        prioritise(ours, lambda start: 1.0 + start % 3)
        expected, counts = drawn(ours, n_step=2), counters(ours)
        state, pickled = ours.get_state(), pickle.dumps(ours)
        ours.add(chunk(5, 0, 30))
        other = ReplayBuffer(20, path=path and folder / "second", alpha=0.6)
        other.set_state(state)
        assert path is None or other.buffer.path.name == "second"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ReplayWarning)
            ours.set_state(state)
            ours.buffer.checkpoint()
            copy = pickle.loads(pickled)
        assert any(each.category is ReplayWarning for each in caught) == bool(path)
        for buffer in (other, ours, copy):
            assert counters(buffer) == counts
            assert drawn(buffer, n_step=2) == expected
            buffer.add(chunk(6, 0, 2))
            assert len(buffer) == 20
            buffer.buffer.close()  # equal snapshots of one path share a folder
    ours = filled(ReplayBuffer(20))
    ours.set_state(ReplayBuffer(20).get_state())
    assert counters(ours) == [0] * 6


def check_a_folder_can_be_resumed(folder):
    first = filled(ReplayBuffer(100, path=folder), nested)
    first.buffer.close()
    second = ReplayBuffer(100, path=folder, resume=True)
    assert drawn(second) == drawn(first) and second.get_num_episodes() == 3
    assert len(filled(ReplayBuffer(100, path=folder, resume=False))) == 18


def check_bookkeeping_is_bounded(folder):
    ours = ReplayBuffer(10, alpha=0.5)
    for number in range(600):
        # The observations are equal, so only the ids keep these abandoned episodes apart.
        ours.add(chunk(number, 0, 1, observe=lambda _: vector(0)))
    assert len(ours._open_episodes) + len(ours._free_envs) <= 11
    assert counters(ours) == [10, 10, 10, 590, 600, 0]
    assert {extra(each, "n_step") for each in sampled(ours, 50, n_step=3)} == {1}
    ours.add(chunk(600, 0, 700, "terminated"))
    assert counters(ours)[:4] == [10, 10, 1, 600] and not ours._open_episodes
    ours.buffer.clear()
    assert ours.get_num_episodes() == 0


def check_a_channels_last_stack_stores_each_frame_once(folder):
    frames = np.random.default_rng(0).integers(0, 256, (84, 84, 44), np.uint8)
    ours = ReplayBuffer(100, path=folder)
    for t in range(40):
        ours.add(chunk(0, t, t + 1, observe=lambda n: frames[..., n : n + 4].copy()))
    ours.buffer.checkpoint()
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1.2 * frames.nbytes
    for each in sampled(ours, 20):
        t = int(each.get_rewards(0) * 2)
        assert np.array_equal(each.get_observations(0), frames[..., t : t + 4])
        assert np.array_equal(each.get_observations(1), frames[..., t + 1 : t + 5])


def check_threads_can_share_a_buffer(folder):
    ours = filled(ReplayBuffer(50, alpha=0.6))

    def work(number):
        for t in range(20):
            ours.add(chunk(number, t, t + 1))
            for each in ours.sample(4, n_step=2):
                assert each.get_observations(1)[0] - start_of(each) == extra(each, "n_step")
            ours.get_metrics()
            if t % 10 == 0:
                ours.set_state(ours.get_state())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [3, 4, 5]))


def check_what_is_not_supported_is_refused(folder):
    ours = ReplayBuffer(100)
    with pytest.raises(ValueError, match="empty"):
        ours.sample(1)
    filled(ours)
    recurrent = SingleAgentEpisode(extra_model_outputs={"state_out": []})
    for episode, error, text in [
        (MultiAgentEpisode(), TypeError, "multi-agent"),
        (SampleBatch({"obs": np.zeros(1)}), TypeError, "old API stack"),
        (recurrent, ValueError, "recurrent"),
        (chunk(7, 0, 1, observe=nested), ValueError, "structure"),
    ]:
        with pytest.raises(error, match=text):
            ours.add(episode)
    for options, text in [
        ({"batch_length_T": 20, "lookback": 1}, "recurrent"),
        ({"sample_episodes": False}, "sequences"),
        ({"include_infos": True}, "infos"),
        ({"n_step": (3, 3)}, "n_step"),
    ]:
        with pytest.raises(ValueError, match=text):
            ours.sample(1, **options)
    with pytest.raises(ValueError, match="not from"):
        ours.set_state(stock.EpisodeReplayBuffer(10).get_state())
    assert counters(ours) == [18, 18, 3, 0, 18, 0]


CHECKS = [name for name in globals() if name.startswith("check_")]


def run_checks(folder):
    """Write the traceback of each check to a file, or None for one that passed."""
    failures = dict.fromkeys(CHECKS)
    for name in CHECKS:
        try:
            globals()[name](folder / name)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    assert not ray.is_initialized()
    (folder / "failures.json").write_text(json.dumps(failures))


def test_the_buffer_works_with_rllib(tmp_path):
    """This is a single test, because each process needs seconds to import RLlib."""
    if not (rllib := os.environ.get("REPLAYTOOL_RLLIB")):
        pytest.skip("REPLAYTOOL_RLLIB does not name a folder that has RLlib")
    paths = os.pathsep.join([str(Path(__file__).parents[1]), rllib])
    command = [sys.executable, __file__, tmp_path]
    subprocess.run(command, env=with_python_path(paths), check=True)
    failures = json.loads((tmp_path / "failures.json").read_text())
    assert list(failures) == CHECKS
    if any(failures.values()):
        pytest.fail("\n".join(filter(None, failures.values())), pytrace=False)


def test_a_missing_ray_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r'pip install "ray\[rllib\]"'):
        import replaytool.compat.rllib  # noqa: F401


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]))

"""The recorders, on the real Gymnasium and MushroomRL."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import assert_identical, contents, lengths, mostly_slow, python, values
from numpy.testing import assert_array_equal

from replaytool import open_store, versions
from replaytool.compat.gymnasium import RecordEpisodes, RecordVectorEpisodes
from replaytool.compat.mushroom import RecordDataset
from replaytool.errors import ArgumentError, MissingExtraError
from replaytool.store import recording, spool

HAS_AUTORESET_MODES = hasattr(gymnasium.vector, "AutoresetMode")
needs_autoreset_modes = pytest.mark.skipif(not HAS_AUTORESET_MODES, reason="needs Gymnasium 1.1")


class Counting(gymnasium.Env):
    """Counts to `length` in an array that each episode reuses, and pays the action it was given."""

    observation_space = spaces.Dict(
        t=spaces.Box(0, 99, (1,), np.int16),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Tuple([spaces.Discrete(100), spaces.Box(-1, 1, (2,))])

    def __init__(self, length):
        self.length, self.t = length, np.zeros(1, np.int16)

    def observe(self):
        return {"t": self.t, "pair": (self.length, np.ones(2, np.int8))}

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(1, np.int16)
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over = bool(self.t[0] == self.length)
        return (
            self.observe(),
            int(action[0]),
            over and self.length % 2 == 1,
            over and self.length % 2 == 0,
            {},
        )


def assert_aligned(store):
    for episode in store.episodes:
        length = int(episode["observation/pair/0"][0])
        assert episode["observation/t"].ravel().tolist() == list(range(len(episode)))
        assert episode.final_observation["observation/t"] == len(episode)
        assert_array_equal(episode["reward"], episode["action/0"])
        whole = len(episode) == length
        assert (episode.terminated, episode.truncated) == (
            whole and length % 2 == 1,
            whole and length % 2 == 0,
        )


def test_cartpole_is_recorded_as_it_was_played(out):
    played = []
    with RecordEpisodes(gymnasium.make("CartPole-v1"), out) as env:
        for seed in range(3):
            observation, over = env.reset(seed=seed)[0], False
            while not over:
                played.append(observation)
                observation, _, over, _, _ = env.step(len(played) % 3 % 2)
    store = open_store(out)
    assert_identical(values(store, "observation"), np.array(played))
    assert_array_equal(store.episodes[2].final_observation["observation"], observation)
    assert store.episodes[2].metadata == {"environment": "CartPole-v1", "seed": 2}


def test_an_early_reset_or_close_keeps_an_unfinished_episode(out):
    with versions.gymnasium_autoreset_wrapper()(RecordEpisodes(Counting(3), out)) as env:
        for steps in (2, 0, 5):
            env.reset()
            for _ in range(steps):
                env.step(env.action_space.sample())
    # From Gymnasium 1.0 on, the wrapper spends a step on the reset.
    assert lengths(open_store(out)) == [2, 3, 1 if versions.version_of("gymnasium") >= (1,) else 2]
    assert_aligned(open_store(out))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("vector", mostly_slow([SyncVectorEnv, AsyncVectorEnv], 2))
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@needs_autoreset_modes
def test_vector_environments_in_each_autoreset_mode(out, monkeypatch, vector, mode):
    monkeypatch.setattr(spool, "MAX_BUFFERED_BYTES", 0)  # so that open episodes span commits
    monkeypatch.setattr(recording, "COMMIT_BYTES", 200)
    makers = [lambda length=length: Counting(length) for length in (1, 4, 7)]
    envs = RecordVectorEpisodes(vector(makers, autoreset_mode=mode), out)
    envs.reset()
    for _ in range(30):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        if mode == "Disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    envs.close()
    store = open_store(out)
    assert store.num_steps == (15 + 24 + 27 if mode == "NextStep" else 90)
    assert_aligned(store)


@pytest.mark.skipif(HAS_AUTORESET_MODES, reason="needs a Gymnasium before 1.1")
def test_an_old_gymnasium_is_named_when_a_vector_environment_is_recorded(out):
    with pytest.raises(MissingExtraError, match="Gymnasium 1.1.* RecordEpisodes"):
        RecordVectorEpisodes(SyncVectorEnv([lambda: Counting(3)]), out)
    assert not any(out.parent.iterdir())


def test_a_space_is_described_alike_by_every_gymnasium(out):
    env = Counting(3)
    env.action_space = spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])])
    play(RecordEpisodes(env, out), 1)
    described = open_store(out).metadata["action_space"]["subspaces"][1]
    assert described == {"type": "MultiDiscrete", "nvec": [2, 3], "start": [0, 0], "dtype": "int64"}


def test_what_cannot_be_recorded_is_refused(out):
    autoreset = versions.gymnasium_autoreset_wrapper()
    with pytest.raises(ArgumentError, match=rf"{autoreset.__name__}\(RecordEpisodes"):
        RecordEpisodes(autoreset(Counting(3)), out)
    env = Counting(3)
    env.observation_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(ArgumentError, match="'observation'.*Sequence"):
        RecordEpisodes(env, out)
    with RecordEpisodes(Counting(3), out) as env:
        env.reset()
        with pytest.raises(ArgumentError, match="'action/0'.*float64.*int64"):
            env.step((0.5, np.zeros(2)))
        with pytest.raises(ArgumentError, match=r"'action/1'.*\(3,\).*\(2,\)"):
            env.step((0, np.zeros(3)))


@pytest.mark.skipif(
    not importlib.util.find_spec("mushroom_rl"), reason="mushroom-rl is not installed"
)
@pytest.mark.slow
def test_the_mushroom_callback_stores_what_collect_dataset_holds(tmp_path, converted):
    python(
        """
        import pickle, warnings
        warnings.simplefilter("ignore")
        import numpy as np
        from mushroom_rl.algorithms.value import QLearning
        from mushroom_rl.core import Core
        from mushroom_rl.environments import GridWorld
        from mushroom_rl.policy import EpsGreedy
        from mushroom_rl.utils.callbacks import CollectDataset
        from mushroom_rl.utils.parameters import Parameter
        from replaytool.compat.mushroom import RecordDataset

        np.random.seed(1)
        world, collected = GridWorld(4, 4, (3, 3)), CollectDataset()
        agent = QLearning(world.info, EpsGreedy(Parameter(1.0)), Parameter(0.1))
        with RecordDataset("recorded.zarr") as recorder:
            core = Core(agent, world, callbacks_fit=[collected], callback_step=recorder)
            for _ in range(3):
                core.learn(n_steps=170, n_steps_per_fit=1, quiet=True)
        with open("collected.pkl", "wb") as file:
            pickle.dump(collected.get(), file)
        """,
        cwd=tmp_path,
    )
    recorded = open_store(tmp_path / "recorded.zarr")
    assert recorded.num_steps == 510
    assert sum(not (each.terminated or each.truncated) for each in recorded.episodes) > 1
    assert contents(recorded, ids=False) == contents(
        converted(tmp_path / "collected.pkl"), ids=False
    )


def play(env, steps=11):
    env.reset()
    for _ in range(steps):
        env.step(env.action_space.sample())
    env.close()


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(("mode", "steps"), [("SameStep", 11), ("NextStep", 9)])
@needs_autoreset_modes
def test_the_mode_is_not_taken_from_metadata_that_others_share(out, mode, steps, as_list):
    inner = SyncVectorEnv([lambda: Counting(3)], autoreset_mode=mode)
    other = gymnasium.vector.AutoresetMode("NextStep" if mode == "SameStep" else "SameStep")
    env = gymnasium.wrappers.vector.DictInfoToList(inner) if as_list else inner
    inner.metadata = {"autoreset_mode": other}
    play(RecordVectorEpisodes(env, out))
    assert_aligned(open_store(out))
    assert open_store(out).num_steps == steps


def test_an_environment_made_from_a_recorders_spec_does_not_record(out):
    play(env := RecordEpisodes(gymnasium.make("CartPole-v1"), out, overwrite=True), steps=3)
    play(gymnasium.make(env.spec), steps=5)
    assert lengths(open_store(out)) == [3]


def test_threads_that_share_a_callback_keep_their_own_episodes(out):
    together = threading.Barrier(2)

    def run(start):
        for t in range(start, start + 4):
            recorder([(np.array([t]), np.array([0]), 0.0, np.array([t + 1]), False, t % 10 == 3)])
            together.wait(60)

    with RecordDataset(out) as recorder, ThreadPoolExecutor(2) as threads:
        list(threads.map(run, [0, 10]))
    seen = sorted(each["observation"].ravel().tolist() for each in open_store(out).episodes)
    assert seen == [[0, 1, 2, 3], [10, 11, 12, 13]]


@pytest.mark.parametrize("form", ["objects", "arrays", "tensors", "dict for each"])
@needs_autoreset_modes
def test_a_final_observation_under_the_older_key(out, form):
    """ManiSkill gives every sub-environment's observation there, as nested tensors."""
    as_tensor = pytest.importorskip("torch").as_tensor if form == "tensors" else np.asarray

    def nested(batch):
        return {"t": as_tensor(batch["t"]), "pair": tuple(map(as_tensor, batch["pair"]))}

    class OlderKey(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            seen, *outcomes, info = self.env.step(actions)
            finals = info.get("final_obs")
            info = {}
            if form == "dict for each":
                each = [None] * 3 if finals is None else finals
                info = [{"final_observation": final} for final in each]
            elif finals is not None and form == "objects":
                info["final_observation"] = finals
            elif finals is not None:
                batch = {"t": seen["t"].copy(), "pair": seen["pair"]}
                for env in np.flatnonzero(outcomes[1] | outcomes[2]):
                    batch["t"][env] = finals[env]["t"]
                info["final_observation"] = nested(batch)
            return nested(seen), *map(as_tensor, outcomes), info

    makers = [lambda length=length: Counting(length) for length in (1, 4, 7)]
    envs = RecordVectorEpisodes(OlderKey(SyncVectorEnv(makers, autoreset_mode="SameStep")), out)
    envs.reset()
    for _ in range(10):
        envs.step(envs.action_space.sample())
    envs.close()
    assert sorted(lengths(open_store(out))) == [1] * 10 + [2, 3, 4, 4, 7]
    assert_aligned(open_store(out))


@needs_autoreset_modes
def test_a_reset_by_index_interrupts_only_those_episodes(out):
    class ByIndex(gymnasium.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            mask = options and {"reset_mask": np.isin([0, 1], options["env_idx"])}
            return self.env.reset(options=mask)

    envs = RecordVectorEpisodes(ByIndex(SyncVectorEnv([lambda: Counting(7)] * 2)), out)
    for options in (None, {"env_idx": [1]}):
        envs.reset(options=options)
        envs.step(envs.action_space.sample())
    envs.close()
    assert sorted(lengths(open_store(out))) == [1, 1, 2]
    assert_aligned(open_store(out))

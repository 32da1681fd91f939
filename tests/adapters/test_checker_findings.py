"""The faults that `corral check` finds by comparing runs, copies and rewards, and the envs in which it finds none."""

import random
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from corral.envs.checker import trials
from corral.envs.checker.check import check
from tests.envs import Counter

WORLD = SimpleNamespace(place=0.0, copies=0)
GENERATOR = np.random.default_rng()


@pytest.fixture(autouse=True)
def short_play(monkeypatch):
    monkeypatch.setattr(trials, "_ENOUGH_STEPS", 300)
    monkeypatch.setattr(trials, "_ENOUGH_EPISODES", 25)


def found(env, **options):
    """Whether each finding is a fault, by name."""
    return {one.name: one.is_fault for one in check(env, step_timeout=None, seconds=100, **options).findings}


class Walk(gymnasium.Env):
    """A sound random walk, but for the one flaw that it is given."""

    metadata = {"render_modes": ["rgb_array"]}
    action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])

    def __init__(self, flaw=None, render_mode=None):
        if flaw == "one instance" and WORLD.copies:
            raise RuntimeError("the licence is in use")
        WORLD.copies += flaw == "one instance"
        self.flaw, self.render_mode, self.total = flaw, render_mode, 0
        self.world = WORLD if flaw == "shared world" else SimpleNamespace()
        dtype = {"fractions": np.int32, "overflow": np.int8}.get(flaw, np.float64)
        self.observation_space = spaces.Box(-np.inf if dtype is np.float64 else -100, np.inf, (1,), dtype)

    def noise(self):
        if self.flaw == "unseeded":
            return np.random.default_rng().random() - 0.5
        draws = {"np.random": np.random.rand, "random": random.random, "module": GENERATOR.random}
        return draws.get("np.random" if "global" in str(self.flaw) else self.flaw, self.np_random.random)() - 0.5

    def observe(self):
        if self.flaw == "overflow":
            return np.array([300])
        offset = 1e8 * (self.flaw == "offset") + 1e6 * (self.flaw == "outlier" and self.total == 100)
        return np.array([self.world.place + offset])

    def action_masks(self):
        masks = {"empty mask": [1, 1, 0, 0, 0], "short mask": [1, 1, 1], "logit mask": [0, 0, 0, -1e9, 0]}
        return masks.get(self.flaw if self.steps == 3 else None, [1, 1, 1, 0, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=42 if self.flaw == "fixed seed" else seed)
        if self.flaw == "fixed global seed" or (self.flaw == "global seed" and seed is not None):
            np.random.seed(0 if "fixed" in self.flaw else seed)
        self.steps, self.world.place = 0, self.noise()
        return self.observe(), {}

    def step(self, action):
        assert action[1] != 6 or "mask" in str(self.flaw)
        self.steps, self.total = self.steps + 1, self.total + 1
        self.world.place += self.noise() + action[0] - 0.5
        if self.flaw == "exit" and self.steps == 4:
            sys.exit(0)
        if self.flaw == "changes action":
            action[0] = 0
        metrics = {"text metric": {"a": "far"}, "odd key": {"a\r": 1}, "metric list": [1], "inf metric": {"a": np.inf}}
        info = {"episode_metrics": metrics.get(self.flaw, {"a": np.float32(1), "b": np.nan}), "is_success": True}
        reward = 1e9 if self.flaw == "reward outlier" and self.total == 100 else 1.0
        terminated = 0.5 if self.flaw == "half done" else abs(self.world.place) > 2
        return self.observe(), reward, terminated, self.steps == 12, info

    def get_state(self):
        name = sys if self.flaw == "object in state" else "cave"
        return {"place": self.world.place, "steps": self.steps, "total": self.total, "name": name}

    def set_state(self, state):
        self.world.place = float(state["position" if self.flaw == "set_state raises" else "place"])
        self.steps = 0 if self.flaw == "partial state" else int(state["steps"])
        self.total = int(state["total"])

    def render(self):
        return np.arange(48, dtype=np.uint8).reshape(4, 4, 3) * (self.flaw != "black")

    def close(self):
        WORLD.copies -= self.flaw == "one instance"
        if self.flaw == "close raises":
            raise OSError("still busy")


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        (None, {}),
        ("shared world", {"shared-world": True}),
        ("one instance", {"one-instance": False}),
        *[(flaw, {"global-random": False}) for flaw in ("np.random", "random", "module", "unseeded", "global seed")],
        ("fixed global seed", {"global-random": False, "seed": True}),
        ("fixed seed", {"seed": True}),
        ("fractions", {"dtype": True}),
        ("overflow", {"dtype": True, "bounds": True}),
        ("offset", {"precision": False}),
        *[(flaw, {"outliers": False}) for flaw in ("outlier", "reward outlier")],
        *[(flaw, {"error": True}) for flaw in ("exit", "close raises")],
        ("half done", {"api": True}),
        ("changes action", {"changed-action": False}),
        *[(flaw, {"action-mask": True}) for flaw in ("empty mask", "short mask", "logit mask")],
        *[(flaw, {"metrics": False}) for flaw in ("text metric", "odd key", "metric list", "inf metric")],
        *[(flaw, {"state": True}) for flaw in ("partial state", "set_state raises")],
        ("object in state", {"state": False}),
        ("black", {"render": True}),
    ],
)
def test_each_flaw_is_found_and_nothing_else(flaw, expected):
    assert found(Walk, env_kwargs={"flaw": flaw}) == expected


class BuiltOnce(Walk):
    def close(self):
        pass


def test_a_simulator_that_a_process_can_build_only_once_goes_through_every_trial():
    verdict = check(BuiltOnce, env_kwargs={"flaw": "one instance"}, seconds=0.3)
    assert [(finding.name, finding.is_fault) for finding in verdict.findings] == [("one-instance", False)]


def test_the_users_global_generators_are_left_alone():
    np.random.seed(3)
    found(Walk)
    assert np.random.rand() == np.random.RandomState(3).rand()


class Centring(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        return observation - self.mean


@pytest.mark.parametrize(
    ("wrapper", "is_fault"),
    [(Centring, True), (gymnasium.wrappers.NormalizeObservation, False), (gymnasium.wrappers.NormalizeReward, False)],
)
def test_a_wrapper_with_running_statistics_is_a_fault_unless_corral_takes_its_place(wrapper, is_fault):
    assert found(Walk, wrappers=[wrapper]) == {"running-statistics": is_fault, "state": False}


class Batch(VectorEnv):
    """Counters with a limit of 3, which reset by one rule and declare another."""

    def __init__(self, follows, declares, num_envs):
        self.follows, self.num_envs = follows, num_envs
        self.metadata = {"autoreset_mode": declares} if declares else {}
        self.single_observation_space, self.single_action_space = Counter().observation_space, Counter().action_space

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros((self.num_envs, 1), np.float32)
        return self.counts.copy(), {}

    def step(self, actions):
        resetting = (self.counts[:, 0] >= 3) & (self.follows == "next_step")
        self.counts = np.where(resetting[:, None], 0, self.counts + 1)
        ended = self.counts[:, 0] >= 3
        self.counts[ended & (self.follows == "same_step")] = 0
        return self.counts.copy(), 1.0 - resetting, np.zeros_like(ended), ended, {}


@pytest.mark.parametrize("follows", ["same_step", "next_step", "disabled"])
@pytest.mark.parametrize("declares", [None, "same_step", "next_step"])
def test_a_reset_rule_is_compared_with_the_steps(follows, declares):
    findings = check(Batch, env_kwargs={"follows": follows, "declares": declares}, step_timeout=None).findings
    about_rule = [finding for finding in findings if finding.name == "reset-rule"]
    assert [finding.is_fault for finding in about_rule] == ([] if declares == follows else [declares is not None])
    if declares is None:
        words = {"same_step": "step that ends", "next_step": "step after", "disabled": "never resets"}
        assert words[follows] in about_rule[0].problem


def test_a_batch_whose_envs_all_get_one_seed():
    class OneSeed(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=[seed] * self.num_envs, options=options)

    assert found(lambda num_envs: OneSeed([lambda: gymnasium.make("CartPole-v1")] * num_envs))["seed"]


@pytest.mark.parametrize(
    ("quirk", "expected"),
    [
        *[(quirk, None) for quirk in (None, "crash", "new goal")],
        *[(quirk, True) for quirk in ("bonus", "unpaid", "time-out")],
        *[(quirk, False) for quirk in ("reads info", "may read info")],
    ],
)
def test_compute_reward_is_compared_with_the_steps(quirk, expected, monkeypatch):
    from tests.data.test_hindsight import Line  # here, so that workers need not import PyTorch

    monkeypatch.setattr("corral.envs.checker.goals._STEPS", 300)
    assert found(Line, env_kwargs={"quirk": quirk}).get("compute-reward") is expected


def test_an_image_that_is_always_black():
    space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    blind = gymnasium.wrappers.TransformObservation(Counter(render_mode="rgb_array"), lambda _: space.low.copy(), space)
    assert found(blind) == {"blank-observation": False}


@pytest.mark.parametrize(
    ("env", "needs"),
    [
        *[(env, "gymnasium") for env in ("CartPole-v1", "Taxi", "corral/Tiles-v0", "corral/Racer-v0")],
        ("minigrid:MiniGrid-DoorKey-5x5-v0", "minigrid"),
    ],
)
def test_sound_envs_raise_no_alarm(env, needs):
    pytest.importorskip(needs)
    findings = check(env, step_timeout=None, seconds=0.5).findings
    # So short a check may see no episode end.
    assert [finding for finding in findings if finding.name != "never-ends"] == []


class Drift(gymnasium.Env):
    """A sound env with continuous actions and a generator of its own, but for the one flaw that it is given."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (1,), np.float64), empty=spaces.Box(0, 1, (0,)))

    def __init__(self, flaw=None):
        self.flaw, self.steps, self.episodes, self.rng = flaw, 0, 0, random.Random()

    def observe(self, offset=0.0):
        extra = {"goal": np.ones(1)} if self.flaw == "extra key" else {}
        return {"x": np.array([self.rng.random() + offset]), "empty": np.zeros(0, np.float32), **extra}

    def reset(self, *, seed=None, options=None):
        if seed is not None or self.flaw == "seed or 0":
            self.rng, self.episodes = random.Random(seed or 0), 0
        self.steps = self.steps if self.flaw == "stale counter" else 0
        self.episodes += 1
        return self.observe(1e9 if self.flaw == "outlier at reset" and self.episodes == 7 else 0), {}

    def step(self, action):
        self.steps += 1
        reward = 1e39 if self.flaw == "huge reward" else 0.0
        if self.flaw == "fails at the limit" and abs(action[0]) == 1:
            reward = np.inf
        return self.observe(), reward, False, self.steps >= 10, {}


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        (None, {}),
        ("extra key", {"shape": False}),
        ("seed or 0", {"seed": False}),
        ("stale counter", {"incomplete-reset": True}),
        ("outlier at reset", {"outliers": False}),
        ("huge reward", {"outliers": False}),
        ("fails at the limit", {"nan": True}),
    ],
)
def test_flaws_that_plain_random_steps_do_not_show(flaw, expected):
    assert found(Drift, env_kwargs={"flaw": flaw}) == expected

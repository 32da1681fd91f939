import os
import runpy
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from corral.core.errors import InputError
from corral.core.spaces import Layout
from corral.envs.checker.check import check
from corral.envs.checker.values import judge_endings, judge_leaf, observation_arrays
from tests.conftest import REPOSITORY
from tests.envs import Counter
from tests.systems import KILLED, kill


class Flawed(gymnasium.Env):
    """A sound random walk, but for the one flaw that it is given."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space = spaces.Dict(lidar=spaces.Box(0, 1, (2,), np.float32))
    action_space = spaces.Discrete(2)

    def __init__(self, flaw=None, render_mode=None):
        self.flaw, self.render_mode, self.buffer = flaw, render_mode, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.flaw == "seed" else seed)
        self.steps = 0
        return self.observe() if self.flaw == "api" else (self.observe(), {})

    def observe(self):
        self.buffer[:] = self.np_random.random(2)
        if self.steps == 7:
            self.buffer[1] = {"bounds": 1.5, "nan": np.nan}.get(self.flaw, 0.5)
        flawed = {"dtype": self.buffer.astype(float), "shape": self.buffer[:1], "reused-arrays": self.buffer}
        return {"lidar": flawed.get(self.flaw, self.buffer.copy())}

    def step(self, action):
        self.steps += 1
        if self.steps == 7:
            if self.flaw == "error":
                raise ZeroDivisionError("no wheels")
            if self.flaw == "crash":
                kill(os.getpid())
            if self.flaw == "hang":
                time.sleep(600)
        terminated, truncated = self.np_random.random() < 0.05, self.steps >= 20
        if self.flaw == "time-limit":
            terminated, truncated = terminated or truncated, False
        if self.flaw == "never-ends":
            terminated = truncated = False
        return self.observe(), None if self.flaw == "reward" else 1.0, terminated, truncated, {}

    def render(self):
        return np.arange(48).reshape(4, 4, 3).astype(float if self.flaw == "render" else np.uint8)


def faults(env, **options):
    return [finding.name for finding in check(env, step_timeout=None, **options).findings if finding.is_fault]


FLAWS = ["api", "shape", "dtype", "bounds", "nan", "reward", "reused-arrays", "seed", "time-limit", "render"]


@pytest.mark.legacy
@pytest.mark.parametrize("flaw", [None, *FLAWS, "error", "never-ends"])
def test_each_flaw_is_found_and_nothing_else(flaw):
    assert faults(Flawed, env_kwargs={"flaw": flaw}, seconds=100) == ([flaw] if flaw else [])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("flaw", [None, "time-limit"])
def test_batched_envs_are_checked_under_each_reset_rule(mode, flaw):
    def batch(num_envs):
        return SyncVectorEnv([lambda: Flawed(flaw, "rgb_array")] * num_envs, autoreset_mode=mode)

    assert faults(batch, n_envs=2) == ([flaw] if flaw else [])


def test_a_wrong_reset_rule_is_found():
    batch = SyncVectorEnv([Counter], autoreset_mode="SameStep")
    assert faults(batch, source_autoreset="next_step") == ["reset-rule"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi", "FrozenLake-v1"])
def test_sound_envs_raise_no_alarm(env):
    assert faults(env, seconds=0.5) == []


def test_a_finding_says_where():
    (finding,) = check(Flawed("bounds", "rgb_array"), step_timeout=None).findings
    assert finding.problem.startswith("The observation's 'lidar' has 1.5 at index [1] at step ")
    (finding,) = check(Flawed("error"), step_timeout=None).findings
    assert "raised ZeroDivisionError in step(): no wheels" in finding.problem
    assert "test_checker.py" in finding.problem
    assert "subject.py" not in finding.problem


@pytest.mark.parametrize(("value", "expected"), [(1 + 1e-7, []), (1.02, [False]), (1.2, [True]), (-0.2, [True])])
def test_a_slight_overshoot_is_only_a_warning(value, expected):
    (leaf,) = Layout(spaces.Box(0, 1, (), np.float64)).leaves
    assert [finding.is_fault for finding in judge_leaf(leaf, np.array(value), "")] == expected


def test_running_out_of_time_is_only_a_warning():
    (finding,) = check(Flawed("never-ends", "rgb_array"), step_timeout=None, seconds=0.001).findings
    assert (finding.name, finding.is_fault) == ("never-ends", False)


@pytest.mark.parametrize(("flaw", "words"), [("crash", KILLED), ("hang", "hung for 5 s")])
def test_crashes_and_hangs_are_findings(flaw, words):
    (finding,) = check(Flawed, env_kwargs={"flaw": flaw}, seconds=1, step_timeout=4).findings
    assert finding.is_fault
    assert words in finding.problem
    assert ("step_timeout" in finding.cure) == (flaw == "hang")


def test_a_mistake_in_the_request_is_not_blamed_on_the_simulator():
    with pytest.raises(InputError, match="Did you mean 'flaw'"):
        faults(Flawed, env_kwargs={"flaws": 1})


def test_chance_does_not_look_like_a_time_limit():
    generator = np.random.default_rng(0)
    for chance in (0.7, 0.2, 0.02):
        for count in (4, 50, 1000):
            for _ in range(30):
                assert not list(judge_endings([(n, True) for n in generator.geometric(chance, count).tolist()]))


@given(st.integers(0, 2**31))
def test_a_sample_of_a_space_is_sound(seed):
    leaves = [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 9], start=[4, 0]), spaces.MultiBinary(2)]
    space = spaces.Dict(a=spaces.Tuple(leaves), b=spaces.Box(-1, np.inf, ()), c=spaces.Box(0, 3, (2,), np.uint8))
    space.seed(seed)
    layout = Layout(space)
    for leaf, array in zip(layout.leaves, observation_arrays(layout, space.sample(), (), ""), strict=True):
        assert not list(judge_leaf(leaf, array, ""))


def test_the_command_exits_with_1_on_a_fault_that_is_not_allowed(run_corral):
    arguments = "check", "tests.envs:Counter", "--env-arg", "terminate=true", "--seconds", "1"
    result = run_corral(*arguments)
    assert (result.returncode, result.stderr) == (1, "")
    assert "FAULT [time-limit]" in result.stdout
    assert run_corral(*arguments, "--allow", "time-limit").returncode == 0


def test_the_example_is_sound_and_runs(tmp_path, monkeypatch, capsys):
    example = REPOSITORY / "examples" / "own_simulator.py"
    assert check(f"{example}:Dock", step_timeout=None).findings == []
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert "success_rate" in capsys.readouterr().out


def test_a_space_of_no_fixed_size_is_a_finding_of_its_own():
    def build():
        env = gymnasium.make("CartPole-v1")
        env.observation_space = gymnasium.spaces.Text(4)
        return env

    (finding,) = check(build, step_timeout=None).findings
    assert finding.name == "space"
    assert finding.problem.startswith("The Text space has no fixed size.")


def test_loading_the_kernels_of_a_built_in_simulator_is_no_hang():
    assert not any(finding.is_fault for finding in check("corral/Racer-v0", seconds=0.1, step_timeout=0.01).findings)

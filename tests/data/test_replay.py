"""What comes out of replay, against what the envs really did."""

import shutil
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from corral.algorithms.registry import build_policy
from corral.core.errors import InputError
from corral.data.replay import DrawnSteps, Replay
from corral.data.rollout import Rollout
from corral.kernels.hindsight import EPISODE, FINAL, draw_goals
from corral.kernels.replay import NONE, DrawOptions
from tests.conftest import REPOSITORY
from tests.tasks import BitFlipping, Sampler, drawn_from_replay, replaying


class Counter(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        ended = self.count == 3
        return np.float32([self.count]), 100.0 * self.count, ended and self.terminates, ended, {}


def drawn(trainer, minibatches=40):
    return drawn_from_replay(trainer, minibatches).drawn


@pytest.mark.parametrize("terminates", [False, True])
def test_the_last_row_of_an_episode_after_wrap_around(terminates):
    with replaying(lambda: Counter(terminates), "sac", buffer_size=23, gamma=0.5) as trainer:
        batch = drawn(trainer.learn(100))
    seen, following = batch.frames[0].reshape(2, -1)
    assert set(seen) == {0, 1, 2}
    assert (batch.rewards == 100 * (seen + 1)).all()
    assert (batch.discounts == np.where(seen == 2, 0.5 * (not terminates), 0.5)).all()
    assert (following == seen + 1)[batch.discounts > 0].all()


def test_replay_stays_raw_under_normalisation_and_stacking():
    with replaying(Counter, "sac", normalize=True, frame_stack=2) as trainer:
        algorithm = trainer.learn(60)._agent.algorithm
        assert algorithm.updates
        assert set(algorithm.replay.stores[0][:60, 0]) == {0, 1, 2, 3}
        assert set(algorithm.replay.ring.rewards) == {0, 100, 200, 300}
        minibatch = next(drawn_from_replay(trainer, 1).minibatches())
    assert minibatch.observations[""].min() < 0 < minibatch.rewards.max() < 10


def test_drawn_stacks_are_what_the_policy_saw():
    pixels = spaces.Dict(eye=spaces.Box(0, 255, (12, 12, 1), np.uint8), speed=spaces.Box(0, 1, (2,)))
    settings = {"frame_stack": 4, "normalize": False, "buffer_size": 50, "learning_starts": 1000}
    with replaying(lambda: Sampler(pixels, spaces.Discrete(3), limit=7), "dqn", **settings) as trainer:
        seen = set()

        def rows(inputs):
            return {row.numpy().tobytes() for row in torch.cat([part.flatten(1) for part in inputs.values()], dim=1)}

        trainer.policy.network.encoder.register_forward_pre_hook(lambda _, inputs: seen.update(rows(inputs[0])))
        trainer.learn(160)
        for minibatch in drawn_from_replay(trainer, 40).minibatches():
            assert rows(minibatch.observations) <= seen


OUTCOMES = st.sampled_from(["goes on"] * 5 + ["terminated", "truncated", "hidden", "lost"])


def play(policy, replay, outcomes, envs):
    """Feed rollouts of two steps whose frames are all different. Returns each step, by the frame that it acted on."""
    stack, numbers = policy.preprocessor.stack, iter(range(1, 10_000))
    episodes, steps = [[next(numbers)] for _ in range(envs)], {}
    for part in np.reshape(outcomes[: len(outcomes) // (2 * envs) * 2 * envs], (-1, 2, envs)):
        rollout = Rollout(policy, 2, envs)
        for env, episode in enumerate(episodes):
            rollout.frames[0][:stack, env, 0], rollout.ages[0, env] = (
                ([-1] * stack + episode)[-stack:],
                len(episode) - 1,
            )
        for (step, env), outcome in np.ndenumerate(part):
            episode, after = episodes[env], next(numbers)
            if outcome != "lost":
                steps[episode[-1]] = (episode[-stack:], outcome, after)
                rollout.valid[step, env], rollout.has_final[step, env] = True, outcome != "hidden"
                rollout.rewards[step, env] = rollout.actions[step, env] = episode[-1]
                rollout.terminated[step, env] = outcome == "terminated"
                rollout.truncated[step, env] = outcome in ("truncated", "hidden")
                rollout.finals.frames[0][step, env] = after
            episodes[env] = [*episode, after] if outcome == "goes on" else [next(numbers)]
            rollout.frames[0][step + stack, env], rollout.ages[step + 1, env] = (
                episodes[env][-1],
                len(episodes[env]) - 1,
            )
        replay.add(rollout)
    return steps


def expected_row(steps, frame, n_steps, stack):
    reward, discount = 0, 1
    for _ in range(n_steps):
        frames, outcome, after = steps[frame]
        reward, discount = reward + discount * frame, discount * 0.5 * (outcome != "terminated")
        following = frames if outcome in ("terminated", "hidden") else [*frames, after][-stack:]
        if (frame := after) not in steps:
            break
    return reward, discount, following


@given(st.lists(OUTCOMES, min_size=30, max_size=90), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.data())
def test_every_row_equals_a_plain_record(outcomes, envs, stack, n_steps, data):
    policy = build_policy(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)), {"algo": "sac", "frame_stack": stack})
    least = 2 * envs * (stack + 1)
    first, second = (Replay(policy, data.draw(st.integers(least, 150)), envs, 0, False) for _ in range(2))
    steps = play(policy, first, ["goes on", *outcomes], envs)
    second.restore({name: array.copy() for name, array in first.state().items()})
    for replay in (first, second):
        batch, found = DrawnSteps(policy, 2000), set()
        if not replay.fill(batch, DrawOptions(n_steps, 0.5, 1.0, np.inf)):
            continue
        stacks = [column[stack - 1 - age :] for column, age in zip(batch.frames[0][..., 0].T.tolist(), batch.ages[0])]  # noqa: B905
        for row, frame in enumerate(batch.actions[:, 0].tolist()):
            found.add(frame)
            assert stacks[row] == steps[frame][0]
            assert (batch.rewards[row], batch.discounts[row], stacks[2000 + row]) == expected_row(
                steps, frame, n_steps, stack
            )
        if min(first.capacity, second.capacity) >= 2 * len(steps):
            assert found == steps.keys()
            assert len(replay) == len(steps)


@given(st.lists(OUTCOMES, min_size=60, max_size=90), st.integers(1, 6), st.integers(12, 99), st.integers(0, 2))
def test_goals_are_drawn_evenly_from_the_frames_that_links_lead_to(outcomes, envs, capacity, strategy):
    capacity = max(capacity, 4 * envs)
    policy = build_policy(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)), {"algo": "sac"})
    replay, index, indexed = Replay(policy, capacity, envs, 0, True), np.zeros((2, capacity), np.int64), 0
    ring, add = replay.ring, replay.add

    def reached(serial):
        later = ring.following[serial % capacity]
        return [later % capacity, *reached(later)] if later > serial else []

    def check(rollout):
        nonlocal indexed
        add(rollout)
        oldest, written, _ = ring.counters
        stepped = [serial for serial in range(oldest, written) if ring.following[serial % capacity] != NONE]
        slots, goals = np.repeat(np.int64(stepped) % capacity, 400), np.zeros((len(stepped), 400), np.int64)
        draw_goals(ring[:], *index, indexed, strategy, slots, goals.ravel())
        indexed = written
        for serial, found in zip(stepped, goals, strict=True):
            first = serial
            while strategy == EPISODE and ring.previous[first % capacity] >= oldest:
                first = ring.previous[first % capacity]
            expected = reached(first)[-1 if strategy == FINAL else 0 :] or [NONE]
            values, counts = np.unique(found, return_counts=True)
            assert set(values) == set(expected) or (len(expected) > 20 and set(values) < set(expected))
            assert counts.max() < 400 / len(expected) + 55

    replay.add = check
    play(policy, replay, outcomes, envs)


def test_steps_that_the_user_collects_leave_a_gap_and_no_false_link():
    with replaying(Counter, "sac", n_envs=1, frame_stack=2) as trainer:
        for _ in range(10):
            experience = trainer.learn(1).collect(1)
        batch = drawn(trainer)
    assert experience.values is None
    assert (batch.frames[0][-1, batch.rows :] == batch.frames[0][-1, : batch.rows] + 1).all()


def test_a_replay_that_cannot_fit_is_refused_with_both_numbers():
    with pytest.raises(InputError, match=r"needs 4,100\.0 GB, and the machine has \d+\.\d GB\. Lower buffer_size"):
        replaying("CartPole-v1", "dqn", buffer_size=10**11)
    with pytest.raises(InputError, match="too small"):
        replaying("CartPole-v1", "dqn", buffer_size=3)


MEASURE = """
import re, sys, numpy as np
from gymnasium import spaces
import corral
from tests.tasks import Sampler, replaying

class Screen(Sampler):
    def _observe(self):
        return np.full((84, 84), 1 + self.steps, np.uint8)

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

def screen():
    return Screen(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2))

if sys.argv[1] == "write":
    sizes = {"buffer_size": 100_000, "learning_starts": 10**6, "n_envs": 16, "train_freq": 25}
    trainer = replaying(screen, "dqn", out="run", encoder=[{"pool": 84}], frame_stack=4, **sizes).learn(1)
    before, agent = peak(), trainer._agent
    for _ in range(250):
        agent.algorithm._store_rollout()
    trainer.save()
else:
    before, trainer = peak(), corral.Trainer.resume("run", screen)
print(peak() - before, trainer._agent.algorithm.replay.ring.counters[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100000_stacked_frames_fit_in_one_copy_also_through_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    for stage, limit in (("write", 0.8e9), ("read", 1.1e9)):  # reading also imports PyTorch's lazy parts
        output = subprocess.check_output([sys.executable, "-c", MEASURE, stage], cwd=tmp_path, text=True)
        grown, frames = map(int, output.split())
        assert frames > 100_000
        assert 0.6e9 < grown < limit
    shutil.rmtree(tmp_path / "run")


class Walk(gymnasium.Env):
    """Its position names the episode and the step. The real goal is never reached."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1e6, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired)  # wrong on a batch

    def _observe(self):
        return {
            "observation": self.place.copy(),
            "achieved_goal": self.place.copy(),
            "desired_goal": np.float32([-1, -1]),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([self.np_random.integers(10**6), 0])
        return self._observe(), {}

    def step(self, action):
        self.place[1] += 1
        return self._observe(), self.compute_reward(self.place, -1, {}), self.place[1] == 5, False, {}


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_takes_goals_from_later_in_the_same_episode(strategy, caplog):
    with replaying(Walk, "dqn", hindsight=strategy, batch_size=10, frame_stack=2, buffer_size=70) as trainer:
        batch, hindsight = drawn(trainer.learn(200), 100), trainer._agent.algorithm.hindsight
    assert "does not take batches" in caplog.text
    place, later = batch.frames[0][-1, :, hindsight.achieved.columns].reshape(2, -1, 2)
    goals = batch.frames[0][..., hindsight.desired.columns].reshape(4, -1, 2)
    assert (goals == goals[0]).all()
    goal, new = goals[0], goals[0, :, 0] >= 0
    assert new.mean() == 0.8
    assert batch.rewards == pytest.approx(-np.linalg.norm(later - goal, axis=1))
    assert (goal[new, 0] == place[new, 0]).all()
    pairs = set(zip(place[new, 1], goal[new, 1], strict=True))
    earliest = {"future": lambda now: now + 1, "final": lambda now: 5, "episode": lambda now: 1}[strategy]
    assert pairs == {(now, then) for now in range(5) for then in range(earliest(now), 6)}


def test_hindsight_learns_to_flip_bits_and_logs_success():
    settings = {"hindsight": "future", "net_arch": [64], "batch_size": 64, "gamma": 0.8, "learning_rate": 3e-3}
    with replaying(lambda: BitFlipping(5), "dqn", buffer_size=5000, target_update_interval=50, **settings) as trainer:
        trainer.learn(6000)
        assert trainer.evaluate(30).metrics["success_rate"] > 0.8
        assert trainer.progress.metrics()["rollout/success_rate"] > 0.5


def test_hindsight_says_what_an_env_lacks():
    with pytest.raises(InputError, match="achieved_goal and desired_goal"):
        replaying("CartPole-v1", "dqn", hindsight="future")
    lacking = replaying(lambda: Sampler(Walk.observation_space, Walk.action_space), "dqn", hindsight="final")
    with lacking, pytest.raises(InputError, match="needs compute_reward"):
        lacking.learn(1)

import itertools
import math
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import corral
from corral.algorithms import recipes
from corral.algorithms.proposals import Choice, Proposal, Remedy
from corral.algorithms.registry import ALGORITHMS
from corral.core import clock
from corral.core.errors import InputError, TrainingError
from corral.runs.learning_curve import LearningCurve
from corral.runs.storage import checkpoints
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import read_progress
from corral.runs.storage.policy_file import read_header
from tests.envs import Counter, RandomWalk
from tests.runs.clocked import Costly
from tests.tasks import BitFlipping, Flatten, Sampler, weights

STEPS = 4096
TINY = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "net_arch": [16], "learning_rate": [2e-2, 1e-2]}


class Cue(gymnasium.Env):
    """Shows a sign, and pays for naming it one step later. A policy without a memory cannot do better than 0.5."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.is_due = int(self.np_random.integers(2)), False
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        ended, self.is_due = self.is_due, True
        return np.zeros(1, np.float32), float(ended and action == self.sign), ended, False, {}

    def get_state(self):
        return {"sign": self.sign, "is_due": self.is_due}

    def set_state(self, state):
        self.sign, self.is_due = int(state["sign"]), bool(state["is_due"])


def auto(env, **settings):
    return corral.Trainer(env, "auto", **{"backend": "inline", "device": "cpu", "verbose": False, **settings})


@pytest.fixture
def propose(monkeypatch):
    """Replaces the algorithms' proposals, so that the mechanism is tested apart from their rules."""

    def replace_with(**proposals):
        for name, algorithm in ALGORITHMS.items():
            monkeypatch.setattr(algorithm, "propose", lambda _, name=name: proposals.get(name), raising=False)

    return replace_with


def on_policy(*remedies, merit=0.5):
    choices = [Choice("four envs", n_envs=4), Choice("small", **TINY)]
    return Proposal(merit, "it is quick", choices, remedies, patience=256)


def off_policy(merit):
    small = Choice("small", net_arch=[8], learning_starts=16, buffer_size=500, batch_size=8, train_freq=8)
    return Proposal(merit, "it replays", [Choice("two envs", n_envs=2), small], patience=256)


USELESS = Remedy(Choice("a shorter horizon", gamma=0.5), if_flat=0.9, if_levelled=0.9)
STACK = Remedy(Choice("memory", frame_stack=2), if_flat=0.5, if_levelled=0)
UNFIT = Remedy(Choice("cannot be built", grayscale=True), if_flat=1, if_levelled=1)


def survey_of(env, **settings):
    with auto(env, **{"total_steps": 10**5} | settings) as trainer:
        return trainer.progress.auto.survey


def test_the_survey_finds_what_the_simulator_is_like(propose, simulated_clock):
    propose()
    cue = survey_of(Cue)
    assert (cue.inputs, cue.discrete_actions, cue.episode_length, cue.terminates) == (1, [2], 2, True)
    assert (cue.reward_rate, cue.highest_reward) == (pytest.approx(0.25, abs=0.08), 1)
    assert (cue.time_limit, cue.has_goals, cue.step_seconds) == (math.inf, False, 0)
    simulated_clock.seconds = 0
    slow = survey_of(Costly, env_kwargs={"step_seconds": 2, "limit": 7}, total_steps=None, total_time="1h", n_envs=1)
    assert (slow.step_seconds, slow.time_limit, slow.terminates, slow.affordable_steps()) == (2, 7, False, 1800)
    assert simulated_clock.seconds < 0.04 * 3600
    assert survey_of(BitFlipping).has_goals
    assert not survey_of(lambda: gymnasium.wrappers.TransformReward(BitFlipping(), lambda paid: paid + 5)).has_goals


def test_the_survey_leaves_the_policys_time_out_of_a_steps_cost(propose, monkeypatch):
    propose()
    monkeypatch.setattr(clock, "now", itertools.count(step=1000.0).__next__)  # all that the collector does not time
    assert 0 < survey_of(Cue, total_steps=None, total_time="1000h", n_envs=1).step_seconds < 10


def test_the_best_proposal_that_fits_starts_and_the_users_settings_win(propose):
    propose(ppo=on_policy(), sac=off_policy(0.9), dqn=off_policy(0.7))
    with auto(Counter, total_steps=1000, batch_size=4) as trainer:
        assert (trainer.config.algo, trainer.config.n_envs, trainer.config.batch_size) == ("dqn", 2, 4)
        assert all(line in trainer.plan for line in ("episodes of about 3 steps", "algo=dqn: it replays", "n_envs=2: "))
        assert "batch_size" not in trainer.plan
    for settings, algo in (({"n_steps": 8}, "ppo"), ({"memory": "gru"}, "ppo"), ({"buffer_size": 99}, "dqn")):
        with auto(Counter, total_steps=1000, n_envs=3, **settings) as trainer:
            assert (trainer.config.algo, trainer.envs.num_envs) == (algo, 3)
            assert settings.items() <= dict(trainer.config).items()
    with pytest.raises(InputError, match="No algorithm takes all"):
        auto(Counter, n_epochs=2, buffer_size=99)


def test_without_a_budget_the_choice_waits_for_learn_and_comes_out_the_same(propose, tmp_path):
    propose(ppo=on_policy(), dqn=off_policy(0.7))
    auto(RandomWalk, seed=3, out=tmp_path, eval_every=0).close()
    assert RunFolder(tmp_path).read_config()["algo"] == "auto"
    with corral.Trainer.resume(tmp_path) as late, auto(RandomWalk, seed=3, total_steps=200, eval_every=0) as early:
        assert torch.equal(weights(late.learn(200)), weights(early.learn(200)))
        assert RunFolder(tmp_path).read_config()["algo"] == late.config.algo != "auto"


def test_envs_that_the_user_has_touched_stay(propose):
    propose(ppo=on_policy())
    with auto(Counter) as trainer:
        envs = trainer.envs
        envs.set_attr("limit", 5)
        assert trainer.learn(512).envs is envs
        assert trainer.progress.recent_return == 5


@pytest.mark.parametrize(
    "actions", [spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])], ids=str
)
def test_the_algorithms_own_proposals_can_be_built_for_any_budget(actions):
    with auto(lambda: Sampler(spaces.Box(-1, 1, (3,)), actions), total_steps=100) as trainer:
        survey = trainer.progress.auto.survey
        assert "takes the given settings" not in trainer.plan
    budgets = {"steps": 1}, {"steps": 1e9}, {"steps": math.inf, "seconds": 30, "step_seconds": 0.5}
    for name, algorithm in ALGORITHMS.items():
        for budget in budgets:
            if proposal := algorithm.propose(replace(survey, n_envs=None, **budget)):
                choices = *proposal.choices, *(remedy.choice for remedy in proposal.remedies)
                for choice in choices if "propose" in vars(algorithm) else ():
                    corral.runs.config.Config.parse({"algo": name, **choice.settings}).check_algorithm()


def test_a_slow_simulator_learns_within_its_budget(simulated_clock, command, tmp_path):
    slow = "tests.runs.clocked:Costly", "--env-arg", "step_seconds=0.1", "--set", "backend=inline"
    assert command("train", *slow, "--time", "30s", "--out", "run")[0] == 0
    assert simulated_clock.seconds == pytest.approx(30, rel=0.1)
    assert corral.load(tmp_path / "run" / "best.safetensors").steps > 0


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ("tests.envs:Counter --set gamma=0.9", "algo=dqn: it replays"),
        ("CartPole-v1", "algo=ppo: it has a tuned preset"),
        ("tests.envs:Counter --set n_epochs=1", None),
        ("tests.envs:Counter --algo a2c", None),
        ("tests.envs:Counter --config found.yaml", None),
    ],
)
def test_the_command_uses_auto_unless_an_algorithm_or_one_of_its_settings_is_given(propose, command, arguments, line):
    propose(dqn=off_policy(0.7))
    Path("found.yaml").write_text("config_version: 2\ngamma: 0.9\n")  # as a search writes it
    status, out, _ = command("train", *arguments.split(), "--steps", 1, "--set", "eval_every=0", "--set", "n_envs=1")
    assert status == 0
    assert line in out if line else "algo=" not in out


@pytest.mark.parametrize(
    ("shape", "trend"),
    [
        (lambda step: 0, "flat"),
        (lambda step: step, "rising"),
        (lambda step: 5 * math.log(step), "rising"),
        (lambda step: 5 * min(step, 5), "levelled"),
        (lambda step: max(step - 30, 0), "rising"),
    ],
    ids=["noise", "straight", "ever slower", "levelled", "late"],
)
def test_a_curves_trend(shape, trend):
    curve, generator = LearningCurve(), np.random.default_rng(0)
    for step in range(1, 41):
        curve.add(shape(step) + generator.normal(size=20))
        curve.close_point(step)
    assert curve.trend(doublings=1) == trend


def test_a_slow_rise_after_a_steep_one_is_worth_waiting_for_only_early_in_the_budget():
    curve = LearningCurve()
    for step in range(1, 41):
        curve.add([100 * min(step, 5) + 2 * step] * 8)
        curve.close_point(step)
    assert (curve.trend(doublings=3), curve.trend(doublings=1)) == ("rising", "levelled")


def test_a_remedys_further_settings_give_way_to_the_users(propose):
    propose(ppo=on_policy(Remedy(Choice("memory", frame_stack=2, gamma=0.5), if_flat=0.5, if_levelled=0.5)))
    with auto(Cue, eval_episodes=40, gamma=0.9) as trainer:
        assert (trainer.learn(STEPS).config.frame_stack, trainer.config.gamma) == (2, 0.9)


def test_pictures_leave_time_for_fewer_steps(propose):
    propose()
    grid = replace(survey_of(Cue), has_images=True, inputs=400, steps=math.inf, seconds=60, step_seconds=1e-4)
    assert grid.affordable_steps() == pytest.approx(600_000)
    assert replace(grid, inputs=84 * 84 * 4).affordable_steps() < 100_000


def test_a_stuck_learner_is_replaced_by_a_remedy_that_works(propose, tmp_path, capsys):
    propose(ppo=on_policy(STACK, USELESS, UNFIT))
    with auto(Cue, out=tmp_path, eval_episodes=40, verbose=True) as trainer:
        trainer.learn(STEPS)
    told = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines() if line.startswith("auto at")]
    assert told[:4] == [
        "the return of ppo has not risen; trying ppo with gamma=0.5 from scratch",
        "ppo with gamma=0.5 is unlikely to beat ppo, and is dropped",
        "the return of ppo has not risen; trying ppo with frame_stack=2 from scratch",
        "ppo with frame_stack=2 beats ppo, and takes its place",
    ]
    stored, rows = RunFolder(tmp_path).read_config(), read_progress(tmp_path / "progress.csv")
    assert (stored["algo"], stored["frame_stack"], stored["gamma"], trainer.steps) == ("ppo", 2, 0.99, STEPS)
    assert corral.evaluate(corral.load(tmp_path), episodes=20).mean == trainer.progress.best == 1
    assert (np.diff([row["time/total_timesteps"] for row in rows]) > 0).all()
    assert rows[-1]["train/learning_rate"] == pytest.approx(1e-2, rel=0.05)
    assert not list(tmp_path.glob("checkpoints/leader-*"))


def test_in_a_time_budget_the_leader_gets_the_end_even_if_a_challenger_diverges(propose, simulated_clock, monkeypatch):
    def diverge(self, progress):
        raise TrainingError("NaN")

    propose(ppo=on_policy(USELESS), dqn=off_policy(0.2))
    monkeypatch.setattr(ALGORITHMS["dqn"], "update", diverge)
    with auto(lambda: Costly(Counter())) as trainer:
        events = " ".join(trainer.learn(time=3000).progress.auto.events)
        assert all(part in events for part in ("gamma=0.5 is unlikely", "dqn failed", "going on with ppo"))
        assert (trainer.config.algo, trainer.config.gamma) == ("ppo", 0.99)
    assert simulated_clock.seconds == pytest.approx(3000, rel=0.05)


def test_a_run_folder_does_not_change_when_trials_are_judged(propose, tmp_path):
    propose(ppo=on_policy())
    with auto(Counter) as bare, auto(Counter, out=tmp_path) as stored:
        assert bare.learn(64).progress.evaluated_at == stored.learn(64).progress.evaluated_at == 64


def test_a_further_call_may_start_a_trial_early_in_its_own_budget(propose):
    propose(ppo=on_policy(USELESS)._replace(patience=600))
    with auto(Counter) as trainer:
        assert not trainer.learn(512).progress.auto.events
        assert "trying" in trainer.learn(1536).progress.auto.events[0]
        assert trainer.progress.auto.survey.steps == 2048


def test_a_stop_in_a_trial_leaves_the_leader(propose):
    class StopInTrial(corral.Callback):
        def on_update(self, trainer):
            if trainer.config.gamma == 0.5:
                trainer.stop()
            else:
                self.leader = weights(trainer)

    propose(ppo=on_policy(USELESS))
    with auto(Counter, callbacks=[callback := StopInTrial()]) as trainer:
        assert torch.equal(weights(trainer.learn(STEPS)), callback.leader)
        assert trainer.steps < STEPS / 2


def test_a_resume_from_any_moment_of_a_change_of_learner_ends_as_the_unbroken_run(propose, tmp_path, monkeypatch):
    """Every file is written whole and then renamed, so a copy after each rename is what a SIGKILL would leave."""
    propose(ppo=on_policy(merit=0.2), dqn=off_policy(0.7))
    run, copies, rename = tmp_path / "run", [], Path.replace

    def rename_and_copy(self, target):
        rename(self, target)
        if target.suffix in (".yaml", ".safetensors") and target.name not in ("policy.safetensors", "best.safetensors"):
            copies.append(shutil.copytree(run, tmp_path / f"killed-{len(copies)}"))

    with auto(Cue, out=run, total_steps=800, checkpoint_every=10**6, eval_every=10**6, eval_episodes=40) as unbroken:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", rename_and_copy)
            unbroken.learn(800)
        assert "going on with dqn" in unbroken.progress.auto.events[-1]
    assert len(copies) >= 6
    for copy in copies[1:-2]:
        with corral.Trainer.resume(copy, verbose=False) as resumed:
            resumed.learn(800 - resumed.steps)
            assert torch.equal(weights(resumed), weights(unbroken)), copy.name
            assert resumed.progress.auto.events == unbroken.progress.auto.events
        assert RunFolder(copy).read_config() == RunFolder(run).read_config()
        assert read_header(copy / "best.safetensors")["steps"] == read_header(run / "best.safetensors")["steps"]


def test_a_checkpoint_cannot_name_code_for_a_learner(propose, tmp_path):
    propose(ppo=on_policy())
    with auto(Counter, out=tmp_path, total_steps=64) as trainer:
        path = trainer.save()
    state = checkpoints.read_file(path)
    state.header["progress"]["auto"]["learner"]["settings"]["encoder"] = "tests.tasks:Flatten"
    checkpoints.write_file(path, state)
    with pytest.raises(InputError, match="would not choose"):
        corral.Trainer.resume(tmp_path)


def sampler(observations=None, actions=None):
    return lambda: Sampler(observations or spaces.Box(-1, 1, (3,)), actions or spaces.Box(-1, 1, (1,)))


GRID = sampler(spaces.Box(0, 255, (10, 10, 3), np.uint8), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("env", "settings", "holds"),
    [
        (sampler(), {"buffer_size": 99}, lambda config: config.algo == "sac"),
        (sampler(), {"use_sde": True}, lambda config: config.algo == "sac" and not config.noise_correlation),
        (sampler(), {"n_epochs": 1, "batch_size": 1000}, lambda config: config.n_envs * config.n_steps >= 1000),
        (GRID, {"grayscale": True, "n_epochs": 1}, lambda config: config.image_layout == "auto"),
        (GRID, {"encoder": Flatten, "n_epochs": 1}, lambda config: config.image_layout == "auto"),
    ],
    ids=["replay", "noise", "batch", "grey", "encoder"],
)
def test_a_proposal_makes_room_for_the_users_settings(env, settings, holds):
    with auto(env, total_steps=100, kernels=False, **settings) as trainer:
        assert holds(trainer.config)
        assert "takes the given settings" not in trainer.plan


def test_a_survey_in_which_no_episode_ends_does_not_shorten_the_horizon():
    short = replace(survey_of(Cue), terminates=False, episode_length=16)
    assert recipes.discount(short, 1e7, share=0.2).settings == {"gamma": 0.99}


def test_a_batched_simulator_that_can_be_built_only_once_keeps_its_first_batch(propose):
    built = []

    def build(num_envs):
        if built:
            raise RuntimeError("It is running already.")
        built.append(num_envs)
        return gymnasium.vector.SyncVectorEnv([Counter] * num_envs)

    propose(ppo=on_policy())
    with auto(build, total_steps=256) as trainer:
        assert [trainer.learn(256).envs.num_envs] == built == [16]
        assert "n_envs=" not in trainer.plan


@pytest.fixture
def in_trial(propose, tmp_path):
    """Leaves a run that was interrupted while DQN was on trial, and gives the weights of its leader."""

    class Interrupt(corral.Callback):
        def on_update(self, trainer):
            if trainer.config.algo == "dqn":
                raise KeyboardInterrupt
            self.leader = weights(trainer)

    propose(ppo=on_policy(), dqn=off_policy(0.2))
    with auto(Counter, out=tmp_path, callbacks=[callback := Interrupt()]) as trainer, pytest.raises(KeyboardInterrupt):
        trainer.learn(STEPS)
    return callback.leader


@pytest.mark.parametrize(
    "change", [{"n_epochs": 3}, {"env_kwargs": {"limit": 5}}, {"eval_env_kwargs": {"limit": 5}}], ids=str
)
def test_a_resume_with_a_change_goes_on_with_the_leader(in_trial, tmp_path, change):
    with corral.Trainer.resume(tmp_path, verbose=False, **change) as resumed:
        assert torch.equal(weights(resumed), in_trial)
        resumed.learn(64)
    with corral.Trainer.resume(tmp_path, verbose=False) as again:
        assert (change | {"algo": "ppo"}).items() <= dict(again.config).items()
    assert not list(tmp_path.glob("checkpoints/leader-*"))


def test_a_resume_says_so_if_it_cannot_follow_a_setting(in_trial, tmp_path, caplog):
    with pytest.raises(InputError, match="buffer_size=99 is for algo=dqn"):
        corral.Trainer.resume(tmp_path, buffer_size=99)
    folder = RunFolder(tmp_path)
    folder.write_config(folder.read_config() | {"gamma": 0.5})
    with corral.Trainer.resume(tmp_path) as resumed:
        assert "on trial against ppo" in resumed.plan
    assert "replace those in config.yaml for gamma. " in caplog.text

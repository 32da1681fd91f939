"""The numbers in infos and the user's own values, on their way to the logs; and controllers in `evaluate`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO

import corral
from corral.runs.storage.logs import read_progress
from tests.diagnosis import sims

TINY = {"n_envs": 2, "n_steps": 8, "batch_size": 16, "backend": "inline", "verbose": False}


class Telling(sims.Signal):
    length = 3

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"age": 1000}  # a reset's numbers belong to no step

    def outcome(self, action):
        info = {"age": self.age, "deep": {"half": np.float32(0.5)}, "odd": self.age % 2 == 1, "picture": np.ones(5)}
        return 1.0, False, info | ({"prize": np.array(7.0)} if self.age == 3 else {"broken": np.nan})

    def get_state(self):
        return {"age": self.age, "sign": self.sign}

    def set_state(self, state):
        self.age, self.sign = int(state["age"]), float(state["sign"])


TOLD = {"age": (6, 2, 3), "deep.half": (1.5, 0.5, 0.5), "odd": (2, 2 / 3, 1), "prize": (7, 7, 7)}


@pytest.mark.parametrize("way", ["inline", "process", *(mode.value for mode in AutoresetMode)])
def test_every_kind_of_env_adds_up_the_same_numbers(way):
    batch = None if way in ("inline", "process") else SyncVectorEnv([Telling] * 2, autoreset_mode=way)
    with corral.make(batch) if batch else corral.make(Telling, 2, backend=way) as envs:
        envs.reset_in_place([0, 1])
        envs.step_in_place()
        envs.reset_in_place([0, 1])
        for _ in range(8):
            envs.step_in_place()
        assert [episode.info for episode in envs.pop_episodes()] == [TOLD] * 4
        assert corral.evaluate("random", envs, episodes=3).info["age"] == {"sum": 6, "mean": 2, "last": 3}


def test_the_sums_under_way_are_part_of_the_state():
    with corral.make(Telling, 2, backend="inline") as first, corral.make(Telling, 2, backend="inline") as second:
        first.reset_in_place([0, 1])
        first.step_in_place()
        second.set_state(first.get_state())
        second.step_in_place()
        second.step_in_place()
        assert [episode.info for episode in second.pop_episodes()] == [TOLD] * 2


def test_they_reach_the_logs_as_do_a_zoo_files_keywords(tmp_path):
    (tmp_path / "ppo.yml").write_text(
        "tests.diagnosis.test_numbers:Telling:\n  policy: MlpPolicy\n  n_steps: 8\n  batch_size: 8\n  n_timesteps: 16\n"
        "  monitor_kwargs: dict(info_keywords=('age',))\n"
    )
    settings = corral.read_config_file(tmp_path / "ppo.yml", "tests.diagnosis.test_numbers:Telling")
    with corral.Trainer(out=tmp_path / "run", verbose=False, **settings) as trainer:
        trainer.learn(16)
    row = read_progress(tmp_path / "run" / "progress.csv")[-1]
    assert [row[name] for name in ("info_sum/age", "info_mean/age", "rollout/age", "eval/age")] == [6, 2, 3, 3]
    assert not [name for name in row if "broken" in name or "picture" in name]


def test_names_that_keep_changing_get_only_so_many_columns(tmp_path):
    class Chatty(sims.Signal):
        def outcome(self, action):
            return 0.0, False, {f"object {self.np_random.integers(10**9)}": 1}

    with corral.Trainer(Chatty, out=tmp_path, **TINY) as trainer:
        trainer.learn(400)
    assert (tmp_path / "progress.csv").read_text().count("info_sum/") == 64


def test_a_recorded_value_is_in_the_next_row_and_never_lost(tmp_path):
    class Listening(corral.Callback):
        rows = []

        def on_log(self, trainer, metrics):
            self.rows.append(dict(metrics))
            trainer.record("pace", metrics["time/fps"])

    with corral.Trainer(sims.Signal, out=tmp_path, callbacks=[Listening()], **TINY) as trainer:
        trainer.record("wind", np.float32(3))
        trainer.record("time/total_timesteps", -1)
        trainer.learn(32)
        trainer.record("wind", 4)
        for name, value in (("wind", "strong"), ("wind", np.ones(2)), (3.0, "wind")):
            with pytest.raises(corral.InputError, match="record takes"):
                trainer.record(name, value)
    for rows in (read_progress(tmp_path / "progress.csv"), Listening.rows):
        assert [(row["time/total_timesteps"], row.get("wind")) for row in rows] == [(16, 3), (32, None), (32, 4)]
    assert "Recorded values" in (tmp_path / "report.html").read_text()


def test_a_controller_scores_as_in_a_plain_loop_one_episode_at_a_time():
    class Integrating:
        resets = 0

        def reset(self):
            self.resets, self.total = self.resets + 1, 0.0

        def predict(self, observation):
            self.total += observation[2]
            return int(observation[2] + observation[3] + 0.1 * self.total > 0)

    class Seeds(gymnasium.Wrapper):
        seen = []

        def reset(self, *, seed=None, options=None):
            self.seen += [] if seed is None else [seed]
            return super().reset(seed=seed, options=options)

    controller, env, expected = Integrating(), gymnasium.make("CartPole-v1", max_episode_steps=300), []
    arguments = {"env_kwargs": {"max_episode_steps": 300}, "backend": "inline"}
    result = corral.evaluate(controller, "CartPole-v1", 3, wrappers=[Seeds], **arguments)
    assert controller.resets == 3
    for seed in Seeds.seen[-3:]:
        controller.reset()
        observation, total, is_over = env.reset(seed=seed)[0], 0, False
        while not is_over:
            observation, reward, *flags, _ = env.step(controller.predict(observation))
            total, is_over = total + reward, any(flags)
        expected.append(total)
    assert result.returns == expected
    assert corral.evaluate(controller, "CartPole-v1", 3, n_envs=2, **arguments).returns == expected


def test_functions_models_and_names_stand_in_for_a_policy():
    assert corral.evaluate(lambda seen: seen[0] > 0, sims.Signal).mean == 10
    assert corral.evaluate("neutral", sims.Battery).mean == -5
    assert corral.evaluate("random", sims.Signal) == corral.evaluate("random", sims.Signal)
    model = PPO("MlpPolicy", sims.Signal(), seed=0)
    as_function = corral.evaluate(lambda seen: model.predict(seen, deterministic=True)[0], sims.Signal)
    assert corral.evaluate(model, sims.Signal) == as_function


def test_random_play_covers_any_space_and_obeys_a_mask():
    class Wide(sims.Signal):
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(5), sign=sims.Signal.observation_space)
        action_space = spaces.Dict(
            a=spaces.Box(0, np.inf, (2,)), b=spaces.Discrete(3, start=4), c=spaces.MultiBinary(1)
        )
        taken = set()

        def observe(self):
            return {"action_mask": np.array([1, 0, 1, 1, 1], np.int8), "sign": super().observe()}

        def outcome(self, action):
            self.taken.add((int(action["b"]), int(action["c"][0])))
            return float(self.action_space.contains(action) and action["b"] != 5), False, {}

    assert corral.evaluate("random", Wide, backend="inline").mean == 10
    assert Wide.taken >= {(4, 0), (4, 1), (6, 0), (6, 1)}


@pytest.mark.parametrize(
    ("controller", "env", "message"),
    [
        ("randon", sims.Signal, "Did you mean 'random'"),
        ("random", None, "Name an env"),
        ("neutral", sims.Signal, "have no neutral one"),
        (3, sims.Signal, "not int"),
        (lambda _: 2, sims.Signal, r"returned 2 at step 0, which is no action of Discrete\(2\)"),
        (lambda _: None, sims.Battery, "returned None"),
        (lambda _: [np.nan], sims.Battery, r"returned \[nan\]"),
    ],
)
def test_a_mistake_with_a_controller_is_named(controller, env, message):
    with pytest.raises(corral.InputError, match=message):
        corral.evaluate(controller, env)

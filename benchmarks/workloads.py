"""The training workloads, and how each library is set up for them with identical settings."""

import importlib
import inspect
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.measure import BERLIN
from corral.integrations.zoo.defaults import ARGUMENTS, IMPLIED

SMALL = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}
LARGE = {"n_steps": 128, "batch_size": 512, "n_epochs": 4}
LARGE_RACER = {"n_steps": 64, "batch_size": 1024, "n_epochs": 4, "gamma": 0.995, "learning_rate": 1e-3}
MEDIUM = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
# Everything that a Corral default or preset would otherwise set differently from SB3.
SB3_DEFAULTS = {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "clip_range": 0.2, "ent_coef": 0.0}
PONG = "PongNoFrameskip-v4"
BOUNDED = f"{Path(__file__).parents[1]}/examples/extra_loss.py:BoundedPPO"


@dataclass(frozen=True)
class Workload:
    title: str
    env: str
    n_envs: int
    settings: dict
    targets: dict[str, float]  # for each of our contenders, as a multiple of SB3
    rollouts: int = 1  # in one timed sample
    sbx: bool = False
    normalize: bool = False
    lstm: int = 0
    algo: str = "ppo"
    net_arch: list[int] = field(default_factory=lambda: [64, 64])
    own_algorithm: str = ""  # a subclass of `algo` that Corral runs, while the peer runs the plain algorithm

    @property
    def steps(self) -> int:
        return self.rollouts * self.n_envs * self.settings.get("n_steps", 1)


WORKLOADS = {
    "small-cartpole": Workload("small-batch PPO, CartPole", "CartPole-v1", 16, SMALL, {"corral": 10}, sbx=True),
    "large-cartpole": Workload("large-batch PPO, CartPole", "CartPole-v1", 16, LARGE, {"corral": 3}, 12),
    "small-racer": Workload("small-batch PPO", "Rustoracer", 16, SMALL, {"corral": 8, "racer": 30}, sbx=True),
    "large-racer": Workload("large-batch PPO", "Rustoracer", 256, LARGE_RACER, {"racer": 4}, 2, normalize=True),
    "recurrent": Workload("recurrent PPO, CartPole", "CartPole-v1", 8, MEDIUM, {"corral": 20}, 3, lstm=64),
    "pixel": Workload("pixel PPO, Pong", PONG, 8, MEDIUM, {"corral": 2}, net_arch=[]),
    "pixel-lstm": Workload("CNN with LSTM, Pong", PONG, 8, MEDIUM, {"corral": 2}, lstm=256, net_arch=[]),
    "dqn": Workload("DQN, CartPole", "CartPole-v1", 1, {}, {"corral": 15}, 10_000, sbx=True, algo="dqn"),
    "sac": Workload("SAC, Pendulum", "Pendulum-v1", 1, {}, {"corral": 3.5}, 500, True, algo="sac", net_arch=[256, 256]),
    "td3": Workload("TD3, Pendulum", "Pendulum-v1", 1, {}, {"corral": 2}, 500, True, algo="td3", net_arch=[400, 300]),
    "tqc": Workload("TQC, Pendulum", "Pendulum-v1", 1, {}, {"corral": 2}, 400, True, algo="tqc", net_arch=[256, 256]),
    "extra-loss": Workload(
        "PPO with a user's loss term", "Pendulum-v1", 16, SMALL, {"corral": 3}, own_algorithm=BOUNDED
    ),
}


def sb3_defaults(name: str) -> dict:
    """Corral's settings for an off-policy workload, as SB3 has them by default."""
    workload = WORKLOADS[name]
    own = {"algo": workload.algo, "net_arch": workload.net_arch, "normalize": False, "preset": False}
    return ARGUMENTS[workload.algo] | IMPLIED[workload.algo] | own


def corral_trainer(workload: Workload, own_racer: bool = False, **more):
    import corral

    env, settings = workload.env, {**SB3_DEFAULTS, **workload.settings}
    if own_racer:
        env, settings["env_kwargs"] = "corral/Racer-v0", {"map": str(BERLIN)}
    elif env == "Rustoracer":
        env, settings["env_kwargs"] = "rustoracerpy.env:RustoracerEnv", {"yaml": str(BERLIN)}
    if env == PONG:
        settings |= {"encoder": "nature", "frame_stack": 4}
    if workload.lstm:
        settings |= {"memory": "lstm", "memory_size": workload.lstm}
    settings |= {"normalize": workload.normalize, "net_arch": workload.net_arch, "activation": "tanh"}
    settings |= {"preset": False, "scale_actions": False, "log_std_init": 0.0, "eval_every": 0, "device": "cpu"}
    if workload.algo != "ppo":
        settings = sb3_defaults(workload.algo) | {"eval_every": 0, "device": "cpu"}
    if workload.own_algorithm:
        settings["algo"] = workload.own_algorithm
    return corral.Trainer(env, verbose=False, **settings | {"n_envs": workload.n_envs} | more)


def peer_model(workload: Workload, library: str, device: str = "cpu", workers: bool = False):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

    if workload.env == PONG:
        import ale_py  # noqa: F401 (registers the games)

        stepping = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if workers else {}
        envs = VecFrameStack(make_atari_env(PONG, workload.n_envs, seed=0, **stepping), 4)
    elif workload.env == "Rustoracer":
        envs = rustoracer_for_sb3(workload.n_envs)
    else:
        envs = make_vec_env(workload.env, workload.n_envs, seed=0)
    envs = VecNormalize(envs, gamma=workload.settings["gamma"]) if workload.normalize else envs

    policy, options = "Cnn" if workload.env == PONG else "Mlp", {"net_arch": workload.net_arch}
    if workload.algo != "ppo":  # SB3's defaults; SBX's DQN has other ones
        module = "sbx" if library == "sbx" else "sb3_contrib" if workload.algo == "tqc" else "stable_baselines3"
        algorithm = getattr(importlib.import_module(module), workload.algo.upper())
        known = inspect.signature(algorithm).parameters
        settings = {name: value for name, value in ARGUMENTS[workload.algo].items() if name in known}
        return algorithm("MlpPolicy", envs, policy_kwargs=options, seed=0, device=device, **settings)
    if workload.lstm:
        from sb3_contrib import RecurrentPPO as Algorithm

        policy, options["lstm_hidden_size"] = f"{policy}Lstm", workload.lstm
    elif library == "sbx":
        from sbx import PPO as Algorithm  # noqa: N811
    else:
        from stable_baselines3 import PPO as Algorithm  # noqa: N811
    settings = {**SB3_DEFAULTS, **workload.settings}
    return Algorithm(f"{policy}Policy", envs, policy_kwargs=options, seed=0, device=device, **settings)


def rustoracer_for_sb3(count: int):
    """The thinnest adapter that SB3 accepts."""
    from rustoracerpy.env import RustoracerEnv
    from stable_baselines3.common.vec_env import VecEnv

    class Adapter(VecEnv):
        def __init__(self):
            self.env = RustoracerEnv(yaml=str(BERLIN), num_envs=count)
            super().__init__(count, self.env.single_observation_space, self.env.single_action_space)

        def reset(self):
            return self.env.reset(seed=0)[0].copy()

        def step_async(self, actions):
            self.actions = actions.astype(np.float64)

        def step_wait(self):
            observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
            return observations.copy(), rewards.copy(), terminated | truncated, [{} for _ in range(count)]

        def get_attr(self, attr_name, indices=None):
            return [getattr(self.env, attr_name)] * count

        close = set_attr = env_method = env_is_wrapped = None

    return Adapter()

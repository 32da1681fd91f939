"""PPO on tensor simulators with 4,096 envs, beside rsl_rl: python -m benchmarks.tensors [WORKLOAD...] [--device cuda]

The settings are equal. For the speeds the two take turns, after an update that is not timed. For the scores, one
function plays each trained policy for the first episode of each of 4,096 new envs.
"""

import argparse
import contextlib
import runpy
import time
from functools import partial
from typing import NamedTuple

from benchmarks.measure import HERE, alternate, print_table

ENVS, STEPS, EPOCHS, MINIBATCHES = 4096, 24, 5, 4
LEARNING_RATE, GAMMA, LAMBDA, ENTROPY = 1e-3, 0.99, 0.95, 0.005


class Workload(NamedTuple):
    title: str
    widths: list[int]
    timed: int  # updates in each turn


WORKLOADS = {
    "drones": Workload("Drones, 64x64", [64, 64], 2),
    "vmas": Workload("VMAS `simple_spread`, 64x64", [64, 64], 1),
    "vmas-large": Workload("VMAS `simple_spread`, 128x128x128", [128, 128, 128], 1),
}


def simulator(name: str, device: str):
    if name == "drones":
        return runpy.run_path(str(HERE.folder / "examples/tensor_simulator.py"))["Drones"](ENVS, device)
    import vmas

    return vmas.make_env("simple_spread", ENVS, device, max_steps=25, n_agents=3)


class ForRslRl:
    """Either simulator as rsl_rl's `VecEnv`, with no work that rsl_rl does not need."""

    cfg, num_envs = {}, ENVS

    def __init__(self, name: str, device: str, seed: int) -> None:
        import torch

        self.env, self.device, self.is_vmas = simulator(name, device), device, name != "drones"
        self.num_actions, self.max_episode_length = (6, 25) if self.is_vmas else (2, self.env.max_episode_length)
        self.episode_length_buf = torch.zeros(ENVS) if self.is_vmas else self.env.episode_length_buf
        first = self.env.reset(seed=seed)
        self._observe(first if self.is_vmas else first[0])

    def _observe(self, seen):
        import torch
        from tensordict import TensorDict

        self.observations = TensorDict({"policy": torch.cat(seen, dim=1)} if self.is_vmas else seen, batch_size=[ENVS])
        return self.observations

    def get_observations(self):
        return self.observations

    def step(self, actions):
        if not self.is_vmas:
            self.env.episode_length_buf = self.episode_length_buf  # rsl_rl staggers the episodes by replacing it
            seen, rewards, terminated, truncated, _ = self.env.step(actions)
            return self._observe(seen), rewards, terminated | truncated, {"time_outs": truncated & ~terminated}
        seen, rewards, dones, _ = self.env.step(list(actions.clamp(-1, 1).split(2, dim=1)))
        seen = self.env.reset() if dones[0] else seen  # all its episodes end together
        return self._observe(seen), sum(rewards) / len(rewards), dones, {"time_outs": dones}


def train_rsl_rl(name: str, device: str, seed: int):
    """Returns a function that takes some updates, and one from a `TensorDict` to the best actions."""
    import torch
    from rsl_rl.runners import OnPolicyRunner

    torch.manual_seed(seed)
    model = {"class_name": "MLPModel", "hidden_dims": WORKLOADS[name].widths, "activation": "elu"}
    model |= {"obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", "init_std": 1.0, "std_type": "log"}
    algorithm = {"class_name": "PPO", "num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES}
    algorithm |= {"learning_rate": LEARNING_RATE, "schedule": "fixed", "gamma": GAMMA, "lam": LAMBDA}
    algorithm |= {"entropy_coef": ENTROPY, "use_clipped_value_loss": False, "normalize_advantage_per_mini_batch": True}
    groups = {"actor": ["policy"], "critic": ["policy", "critic"] if name == "drones" else ["policy"]}
    config = {"num_steps_per_env": STEPS, "save_interval": 10**6, "obs_groups": groups, "algorithm": algorithm}
    config |= {"actor": model | {"distribution_cfg": noise}, "critic": dict(model)}
    runner = OnPolicyRunner(ForRslRl(name, device, seed), config, device=device)

    def learn(updates: int) -> None:
        runner.learn(updates, init_at_random_ep_len=runner.current_learning_iteration is None)

    return learn, lambda groups: runner.get_inference_policy(device)(groups)


def train_corral(name: str, device: str, seed: int):
    import numpy as np
    import torch

    import corral

    settings = {"n_steps": STEPS, "n_epochs": EPOCHS, "batch_size": ENVS * STEPS // MINIBATCHES, "gamma": GAMMA}
    settings |= {"learning_rate": LEARNING_RATE, "gae_lambda": LAMBDA, "ent_coef": ENTROPY, "vf_coef": 1.0}
    settings |= {"net_arch": WORKLOADS[name].widths, "activation": "elu", "ortho_init": False, "log_std_init": 0.0}
    settings |= {"normalize": "obs", "max_grad_norm": 1.0, "optimizer_eps": 1e-8, "overlap": False}
    trainer = corral.Trainer(simulator(name, device), "ppo", seed=seed, device=device, verbose=False, **settings)

    def act(groups):
        seen = groups["policy"].cpu().numpy()
        if name == "drones":
            return torch.tensor(trainer.policy.predict({"policy": seen})[0], device=device)
        by_agent = {f"agent_{index}": part for index, part in enumerate(np.split(seen, 3, axis=1))}
        return torch.tensor(np.concatenate([*trainer.policy.predict(by_agent)[0].values()], axis=1), device=device)

    return lambda updates: trainer.learn(updates * ENVS * STEPS), act


CONTENDERS = {"Corral": train_corral, "rsl_rl": train_rsl_rl}


def score(name: str, device: str, act) -> float:
    import torch

    env = ForRslRl(name, device, seed=1000)
    groups, returns, playing = env.get_observations(), torch.zeros(ENVS, device=device), 1
    with torch.inference_mode():
        for _ in range(env.max_episode_length):
            groups, rewards, dones, _ = env.step(act(groups))
            returns, playing = returns + playing * rewards, playing * ~dones
    return returns.mean().item()


def speeds(name: str, device: str, rounds: int) -> list[str]:
    def steps_per_second(learn) -> float:
        started = time.perf_counter()
        learn(WORKLOADS[name].timed)  # both read their losses back after an update, and so wait for a GPU
        return WORKLOADS[name].timed * ENVS * STEPS / (time.perf_counter() - started)

    with contextlib.redirect_stdout(None):
        learners = {label: start(name, device, 0)[0] for label, start in CONTENDERS.items()}
        for learn in learners.values():
            learn(1)
        rates = alternate({label: partial(steps_per_second, learn) for label, learn in learners.items()}, rounds)
    ours, theirs = rates.values()
    return [WORKLOADS[name].title, f"{ours:,.0f}", f"{theirs:,.0f}", f"**{ours / theirs:.2f}x**"]


def scores(name: str, device: str, seeds: int, updates: int) -> list[str]:
    def trained_score(start, seed: int) -> str:
        with contextlib.redirect_stdout(None):
            learn, act = start(name, device, seed)
            learn(updates)
            return f"{score(name, device, act):.1f}"

    cells = (", ".join(trained_score(start, seed) for seed in range(seeds)) for start in CONTENDERS.values())
    return [WORKLOADS[name].title, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--device", default="cpu", help="of the simulator and of both learners")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 leaves that out")
    parser.add_argument("--seeds", type=int, default=3, help="for the scores; 0 leaves them out")
    parser.add_argument("--updates", type=int, default=30, help="before a score")
    options = parser.parse_args()
    names, device = options.workloads or WORKLOADS, options.device
    if options.rounds:
        print_table(("Steps a second", *CONTENDERS, "Ratio"), (speeds(name, device, options.rounds) for name in names))
    if options.seeds:
        print_table(("Scores", *CONTENDERS), (scores(name, device, options.seeds, options.updates) for name in names))


if __name__ == "__main__":
    main()

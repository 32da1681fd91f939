"""Sampling on Ray: python -m benchmarks.scaling_out {rllib,waiting,scores,limits}

Each starts a local Ray. `rllib` needs RLlib, so run it with .venv-legacy/bin/python (`make test-legacy` builds that).
"""

import argparse
import functools
import statistics
import time
from contextlib import ExitStack

import gymnasium

import corral
from benchmarks.measure import alternate, print_table
from corral.integrations.ray.cluster import Cluster
from corral.integrations.ray.fragments import Fragment
from corral.nn.weights import to_arrays
from corral.runs.ray_settings import RaySettings
from corral.training.sampling import sampling_rate

FRAGMENT = 2000  # steps from each worker
QUIET = {"collector": "ray", "verbose": False, "eval_every": 0, "device": "cpu"}
# Env, its arguments, envs on each worker, Corral's settings and RLlib's for a network of the same size.
MLP = {"net_arch": [64, 64], "activation": "tanh"}, {"fcnet_hiddens": [64, 64], "vf_share_layers": False}
CNN = (
    {
        "encoder": [{"conv": 16, "kernel": 8, "stride": 4}, {"conv": 32, "kernel": 4, "stride": 2}, {"linear": 256}],
        "net_arch": [],
        "preset": False,
    },
    {
        "conv_filters": [[16, 8, 4, "valid"], [32, 4, 2, "valid"]],
        "head_fcnet_hiddens": [256],
        "vf_share_layers": True,
    },
)
WORKLOADS = {
    "CartPole": ("CartPole-v1", {}, 16, *MLP),
    "tile world, rays": ("corral/Tiles-v0", {"obs": "rays"}, 16, *MLP),
    "tile world, pixels": ("corral/Tiles-v0", {}, 16, *CNN),
}


def chosen(names, options):
    return [name for name in names if options.only.lower() in name.lower()]


def rllib_rate(group, seconds):
    """Weights out and one fragment back from each runner, as in an iteration of its PPO."""
    steps, elapsed, started = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        group.sync_weights(inference_only=True)
        fragments = group.foreach_env_runner(lambda runner: runner.sample(), local_env_runner=False)
        steps += sum(len(episode) for episodes in fragments for episode in episodes)
        elapsed = time.perf_counter() - started
    return steps / elapsed


def rllib(options):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    def row(name):
        env, kwargs, envs, ours, theirs = WORKLOADS[name]
        # RLlib gets the faster of its ways to each env: Gymnasium's own batched CartPole, and our batched tile world.
        config = (
            PPOConfig()
            .environment(corral.to_rllib(env, env_kwargs=kwargs) if env.startswith("corral/") else env)
            .rl_module(model_config=theirs)
            .training(train_batch_size_per_learner=FRAGMENT * options.workers)
            .env_runners(
                num_env_runners=options.workers,
                num_envs_per_env_runner=envs,
                num_cpus_per_env_runner=0,
                rollout_fragment_length=FRAGMENT // envs,
                gym_env_vectorize_mode="vector_entry_point",
            )
        )
        shape = {"ray_workers": options.workers, "n_envs": envs * options.workers, "n_steps": FRAGMENT // envs}
        with ExitStack() as resources:
            trainer = resources.enter_context(corral.Trainer(env, env_kwargs=kwargs, **shape, **ours, **QUIET))
            group = EnvRunnerGroup(config=config, local_env_runner=True)
            resources.callback(group.stop)
            contenders = {
                "Corral": functools.partial(sampling_rate, trainer._agent, options.seconds),
                "RLlib": functools.partial(rllib_rate, group, options.seconds),
            }
            alternate(contenders, 1)
            rates = alternate(contenders, options.rounds)
        return name, f"{rates['Corral']:,.0f}", f"{rates['RLlib']:,.0f}", f"{rates['Corral'] / rates['RLlib']:.1f}x"

    print_table(
        [f"{options.workers} workers", "Corral, steps/s", "RLlib", "Ratio"], map(row, chosen(WORKLOADS, options))
    )


class Waiting(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def waiting(options):
    with ExitStack() as resources:
        contenders = {}
        for workers in (1, 2, 4, 8):
            shape = {"ray_workers": workers, "n_envs": workers, "n_steps": 64, "normalize": False}
            trainer = resources.enter_context(corral.Trainer("CartPole-v1", wrappers=[Waiting], **shape, **QUIET))
            trainer._agent.collect()
            contenders[workers] = functools.partial(sampling_rate, trainer._agent, options.seconds)
        rates = alternate(contenders, options.rounds)
    rows = ((workers, f"{rate:,.1f}", f"{rate / workers / rates[1]:.0%}") for workers, rate in rates.items())
    print_table(["Workers, at 20 ms a step", "Steps/s", "Of linear"], rows)


def scores(options):
    ways = {"local": {**QUIET, "collector": "local"}, "Ray": QUIET, "Ray, overlapped": {**QUIET, "ray_overlap": True}}

    def score(env, steps, seed, settings):
        with corral.Trainer(env, seed=seed, **settings) as trainer:
            return trainer.learn(steps).evaluate(20).mean

    def row(env, steps):
        found = ([score(env, steps, seed, way) for seed in options.seeds] for way in ways.values())
        return env, f"{steps:,}", *(", ".join(f"{value:.1f}" for value in values) for values in found)

    tasks = {"CartPole-v1": 100_000, "LunarLander-v3": 500_000}
    print_table(["Mean return for each seed", "Steps", *ways], (row(env, tasks[env]) for env in chosen(tasks, options)))


def limits(options):
    """What the learner spends on each worker and each step: the figures behind the estimate in docs/ray.md."""
    tasks = {
        "CartPole": ("CartPole-v1", {"preset": False}),
        "racer": ("corral/Racer-v0", {}),
        "tile world, pixels": ("corral/Tiles-v0", {}),
    }

    def seconds_for(work, clock=time.perf_counter):
        def once():
            started = clock()
            work()
            return clock() - started

        work()
        return statistics.median(once() for _ in range(options.rounds))

    def row(name):
        env, settings = tasks[name]
        with corral.Trainer(env, ray_workers=1, n_envs=16, n_steps=128, **settings, **QUIET) as trainer:
            agent = trainer._agent
            sampling, steps = seconds_for(agent.collect), agent.rollout.valid.size
            gathering = seconds_for(agent.collect, time.process_time)
            updating = seconds_for(lambda: agent.update(0))
            size = sum(array.nbytes for array in Fragment.of(agent.rollout).arrays) / steps
            weights = sum(array.nbytes for array in to_arrays(agent.policy).values())
        each = (f"{seconds / steps * 1e6:,.1f}" for seconds in (sampling, updating))
        return name, f"{size:,.0f}", f"{weights / 1e3:,.0f}", *each, f"{gathering * 1e3:.1f}"

    header = ["Bytes a step", "Weights, kB", "Sampling, µs a step", "Update, µs a step", "Learner's CPU, ms a fragment"]
    print_table(["Fragments of 2,048", *header], map(row, chosen(tasks, options)))


if __name__ == "__main__":
    commands = {command.__name__: command for command in (rllib, waiting, scores, limits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--workers", type=int, default=2, help="for rllib")
    parser.add_argument("--only", default="", help="a part of the names of the rows to run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="for scores")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with Cluster.using(RaySettings()):
        commands[arguments.command](arguments)

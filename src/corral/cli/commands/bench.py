import itertools
from typing import Annotated, Any

import typer

from corral.cli.options import EnvArgs, EnvArgument, Settings, check_names, parse_pairs
from corral.core.credentials import scrubbed
from corral.core.errors import InputError

_SETTINGS = ("n_envs", "step_timeout", "max_restarts", "wrappers", "source_autoreset", "vector_entry_point")
_DEFAULT_ENVS = 16
_AS_GOOD = 0.9  # closer than this, a short timing cannot tell two settings apart


def command(
    env: EnvArgument,
    env_args: EnvArgs = None,
    settings: Settings = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=600, metavar="N", help="How long to time each backend.")
    ] = 1.0,
) -> None:
    """Time a simulator on each backend, and name the best setting.

    With --set collector=local or ray, time sampling by an untrained policy instead.
    """
    options, env_kwargs = parse_pairs(settings, "--set"), parse_pairs(env_args, "--env-arg")
    if "collector" in options:
        if "env_kwargs" in options:
            raise InputError("corral bench takes the env's arguments as --env-arg KEY=VALUE.")
        _time_sampling(env, seconds, {**options, "env_kwargs": env_kwargs})
    else:
        _time_backends(env, seconds, options, env_kwargs)


def _time_sampling(env: str, seconds: float, settings: dict[str, Any]) -> None:
    from corral.training.sampling import time_sampling

    found = time_sampling(env, seconds, settings)
    print(scrubbed("\n".join(found.plan)))
    print(f"rollouts of {found.rollout_steps:,} steps, by an untrained policy, with no update")
    print(f"\n{found.steps_per_second:11,.0f}  steps/s")
    print(f"{found.bytes_per_step:11,.0f}  bytes for each step, to the learner")
    print(f"{found.weight_bytes:11,}  bytes of weights, from it")


def _time_backends(env: str, seconds: float, options: dict[str, Any], env_kwargs: dict[str, Any]) -> None:
    from corral.envs.engine.options import EnvCountError
    from corral.envs.throughput import try_backends

    for key in options:
        if key.startswith("ray_"):
            raise InputError(f"Setting {key} needs --set collector=ray.")
    check_names(options, (*_SETTINGS, "collector"), "bench")
    options["env_kwargs"] = env_kwargs
    asked = options.pop("n_envs", None)
    n_envs = _DEFAULT_ENVS if asked is None else asked
    try:
        trials = [next(remaining := try_backends(env, n_envs, seconds, **options))]
    except EnvCountError as error:
        if asked is not None:
            raise
        n_envs = error.own
        trials = [next(remaining := try_backends(env, n_envs, seconds, **options))]

    print(f"{scrubbed(env)}, n_envs={n_envs}, random actions\n\n{'steps/s':>11}  setting")
    for trial in itertools.chain(trials[:1], remaining):
        trials.append(trial)
        setting = " ".join(f"{key}={value}" for key, value in trial.settings.items())
        print(f"{trial.steps_per_second:11,.0f}  {setting:<27} {trial.placement}", flush=True)
    best = max(trials, key=lambda trial: trial.steps_per_second)
    if trials[0].steps_per_second >= _AS_GOOD * best.steps_per_second:
        print("\nBest setting: the default, backend=auto." + ("" if best is trials[0] else " None beats it by 10%."))
    else:
        print("\nBest setting: " + " ".join(f"--set {key}={value}" for key, value in best.settings.items()))

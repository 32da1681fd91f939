"""The constructor arguments that a preset gives the training envs and the evaluation envs."""

from collections.abc import Collection, Mapping
from typing import Any

from corral.runs.config import Config
from corral.runs.presets import EnvFamily, family_of, sees_past_steps


def with_env_kwargs(given: Config) -> Config:
    """A new run's config, with the preset's constructor arguments where the user gave none."""
    preset = family_of(given)
    config = _filled_in(given, preset.training_kwargs, preset.evaluation_kwargs, given.env_kwargs)
    return _at_one_rate(config) if sees_past_steps(config) else config


def _at_one_rate(config: Config) -> Config:
    """A memory or a frame stack ties a policy to the rate at which it trains, so it is evaluated at that rate.

    The two rates of the racer's preset come along when a run's config is repeated with such a policy. Any other pair
    is the user's own choice.
    """
    timeless = family_of(config.model_copy(update={"memory": "none", "frame_stack": 1}))
    rates = [kwargs.get("action_repeat") for kwargs in _in_use(timeless, config)]
    if None in rates:
        return config
    return config.model_copy(update={"eval_env_kwargs": config.eval_env_kwargs | {"action_repeat": rates[0]}})


def keeping_env_kwargs(resumed: Config, stored: Mapping[str, Any]) -> Config:
    """New arguments replace those that the user gave. The preset's stay, since the other settings go with them."""
    before = Config.parse({name: stored.get(name, {}) for name in ("env_kwargs", "eval_env_kwargs")})
    preset = family_of(resumed.model_copy(update={"env_kwargs": before.env_kwargs}))
    training, evaluation = _in_use(preset, before)
    return _filled_in(resumed, training, evaluation, resumed.env_kwargs.keys() - training.keys())


def _filled_in(
    given: Config, training: Mapping[str, Any], evaluation: Mapping[str, Any], users: Collection[str]
) -> Config:
    """Add the preset's arguments, except those named in `users`: the user gave those, for both envs."""
    taken = {*users, "max_steps"} if "max_episode_steps" in users else set(users)
    training, evaluation = (
        {name: value for name, value in kwargs.items() if name not in taken}
        for kwargs in (training, evaluation if given.eval_env is None else {})
    )
    changes = {"env_kwargs": training | given.env_kwargs, "eval_env_kwargs": evaluation | given.eval_env_kwargs}
    return given.model_copy(update=changes)


def _in_use(preset: EnvFamily, config: Config) -> list[dict[str, Any]]:
    """Those of its arguments that the training envs get, and the evaluation envs."""
    pairs = (preset.training_kwargs, config.env_kwargs), (preset.evaluation_kwargs, config.eval_env_kwargs)
    return [{name: value for name, value in own.items() if given.get(name) == value} for own, given in pairs]


def describe_env_kwargs(config: Config) -> list[str]:
    """Lines for the plan."""
    return [
        f"{use}: " + " ".join(f"{name}={value}" for name, value in kwargs.items())
        for use, kwargs in zip(("training", "evaluation"), _in_use(family_of(config), config), strict=True)
        if kwargs
    ]

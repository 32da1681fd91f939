"""Opens envs for a run or for a stored policy, with the preprocessing that belongs inside the env."""

from collections.abc import Mapping
from typing import Any

from corral.core import clock
from corral.core.credentials import hidden, revealed
from corral.core.errors import InputError, suggestion
from corral.envs.adapters.contract import Request
from corral.envs.adapters.env_pool import level_range_for
from corral.envs.adapters.remote_names import is_server
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.envs import Envs
from corral.envs.engine.options import DefaultCount
from corral.envs.make import make
from corral.envs.masks import ExposeActionMask
from corral.envs.multi_agent.joint import STATE, with_state
from corral.envs.normalizers import check_no_normalizer, without_normalizers
from corral.envs.resolve import as_list, is_instance, name_of, resolve
from corral.nn.encoders import named
from corral.nn.policy import Policy
from corral.runs.config import Config, EnvSettings
from corral.runs.storage import trust
from corral.runs.storage.given_again import give_again
from corral.runs.storage.stored_config import (
    RECIPE,
    check_saved,
    env_as_data,
    is_saved,
    with_tuples,
    without_arguments,
    without_credentials,
)

SHARED = "shared"
_MAKE_OPTIONS = (*EnvSettings.model_fields, "seed", "render_mode", "evaluation")
# Arguments of the Atari source that shape observations and steps; they follow a policy to another game id.
_ATARI_PREPROCESSING = ("frame_skip", "screen_size", "grayscale", "full_action_space")


def open_envs(options: Mapping[str, Any], action_mask: str, default_count: int) -> Envs:
    """Call `corral.make` with a run's options.

    Args:
        options: Those of `make`, and `replace_normalizers`.
        action_mask: The setting of that name. With `env`, the env's mask is added to its observations.
        default_count: How many envs to open without `n_envs`, unless the simulator has a count of its own.
    """
    options = {name: with_tuples(value) for name, value in options.items()}
    without_credentials(options)  # from here on, no message shows them
    if options.pop("replace_normalizers"):
        if isinstance(options["env"], Envs):
            check_no_normalizer(options["env"])
        if options.get("wrappers") or not isinstance(options["env"], Envs):
            options["wrappers"] = [*as_list(options.get("wrappers")), without_normalizers]
    if action_mask == "env":
        options["wrappers"] = [*options.get("wrappers", ()), ExposeActionMask]
    started = clock.now()
    envs = _make_with_count(options, default_count)
    envs.opening_seconds = clock.now() - started
    return envs


def _make_with_count(options: Mapping[str, Any], default_count: int) -> Envs:
    if options.get("n_envs") or has_own_count(options["env"]) or "num_envs" in options.get("env_kwargs", {}):
        return make(**options)
    return make(**{**options, "n_envs": DefaultCount(default_count)})


def has_own_count(env: Any) -> bool:
    """A live env, or a list with an entry for each env. There may be no second set of either."""
    return isinstance(env, list | tuple) or is_instance(env)


def takes_a_count(config: Config) -> bool:
    """Whether the env, which has no count of its own, is known to be batched before it is built."""
    request = Request(name_of(config.env), 1, None, config.env_kwargs, None, False)
    return resolve(config.env, request, (), config.vector_entry_point, None).batched


def borrows_envs(config: Config, envs: Envs) -> bool:
    """Whether evaluation and clips use the training envs, because there may be no second simulator."""
    if config.eval_env is not None:
        return bool(config.eval_env == SHARED)
    may_be_only_one = is_server(config.env) or tensor_device(envs) is not None
    return has_own_count(config.env) or (may_be_only_one and not config.eval_env_kwargs)


def training_options(config: Config) -> dict[str, Any]:
    options = EnvSettings.values_in(config) | {"replace_normalizers": config.replace_normalizers}
    if STATE in (config.critic_obs_keys or ()) and not isinstance(config.env, Envs):
        options["wrappers"] = [*config.wrappers, with_state]
    return options


def evaluation_options(training: Mapping[str, Any], eval_env: Any, eval_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in training.items() if name not in ("n_envs", "workers")}
    if eval_env is None or eval_env == SHARED:
        return {
            **options,
            "env_kwargs": {**training.get("env_kwargs", {}), **eval_kwargs},
            "evaluation": True,
        }
    own = {
        "env": eval_env,
        "env_kwargs": {**level_range_for(eval_env, training.get("env_kwargs", {})), **eval_kwargs},
        "source_autoreset": None,
        "vector_entry_point": False,
    }
    return {**options, **own, "evaluation": True}


def _recipe_of(policy: Policy) -> dict[str, Any]:
    """Only what training records. A file from elsewhere may hold any other option of `make`, and of any type."""
    recipe = {name: value for name, value in policy.env.items() if name in RECIPE}
    try:
        Config.parse(recipe)
    except InputError as error:
        raise InputError(f"The policy's record of its env is damaged. {error}") from None
    return recipe


def _check_options(given: Mapping[str, Any]) -> None:
    for name in given.keys() - set(_MAKE_OPTIONS):
        raise InputError(f"Unknown option {name!r}.{suggestion(name, _MAKE_OPTIONS)}")


def open_plain_envs(env: Any, default_count: int = 1, action_mask: str = "none", **given: Any) -> Envs:
    """Evaluation envs for a controller, which sees them as they are. `given` are options of `make`."""
    _check_options(given)
    options = {"env": env, "evaluation": True, **given, "env_kwargs": given.get("env_kwargs") or {}}
    return open_envs(options | {"replace_normalizers": False}, action_mask, default_count)


def open_envs_for(policy: Policy, env: Any = None, default_count: int = 1, **given: Any) -> Envs:
    """Evaluation envs for a policy: the ones that it was evaluated on in training, or `env` prepared alike.

    Args:
        policy: Its `env` attribute holds the recorded settings.
        env: Another simulator to use. It gets the recorded wrappers.
        default_count: How many envs to open without `n_envs`.
        given: Options of `make`. Its `env_kwargs` add to the recorded ones where the env is the same.
    """
    _check_options(given)
    recipe = _recipe_of(policy)
    eval_env, eval_kwargs = recipe.pop("eval_env", None), recipe.pop("eval_env_kwargs", {})
    recorded = evaluation_options(recipe, eval_env, eval_kwargs)
    if env is None and recorded.get("env") is None:
        raise InputError("This policy does not record its env. Name one.")
    if env is not None:
        name = hidden(env_as_data(env))
        if not is_saved(name) or name not in (recorded.get("env"), recipe.get("env")):
            kept = {key: value for key, value in recorded["env_kwargs"].items() if key in _ATARI_PREPROCESSING}
            is_atari = isinstance(name, str) and ("ALE/" in name or "NoFrameskip" in name)
            recorded = {"env_kwargs": kept if is_atari else {}, "wrappers": recorded.get("wrappers", [])}
        elif name != recorded.get("env"):
            recorded = evaluation_options(recipe, None, {})
        recorded.pop("env", None)
        if is_instance(env):
            recorded = {}

    arguments = given.pop("env_kwargs", None) or {}
    recorded = {name: value for name, value in recorded.items() if name not in given and name in _MAKE_OPTIONS}
    filled, kwargs = give_again({"env_kwargs": {}} | recorded, arguments)
    filled, recorded = without_arguments(filled, kwargs), revealed(without_arguments(recorded, kwargs))
    if not policy.trusted:
        trust.check_no_code(recorded, "The policy")
        encoder = {"encoder": named(policy.settings.encoder), "encoder_kwargs": policy.settings.encoder_kwargs}
        if not trust.made_here(revealed(policy.env) | encoder):
            trust.check_no_text(trust.unknown_text(recorded, {} if env is None else {"env": env}), "The policy")
    check_saved(filled)
    filled = revealed(filled)
    options = {"env": env, "evaluation": True, **filled, "env_kwargs": filled["env_kwargs"] | kwargs, **given}
    options["replace_normalizers"] = policy.settings.replace_normalizers
    return open_envs(options, policy.settings.action_mask, default_count)

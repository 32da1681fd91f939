"""The foreign APIs and the env names that Corral knows. `contract` says what an entry must do."""

import pkgutil
from typing import Any

from corral.core.errors import import_extra
from corral.envs.adapters.atari import build_atari, is_atari
from corral.envs.adapters.contract import Adapter, NameHook, Request
from corral.envs.adapters.control_suite import build_control_task, is_control_task
from corral.envs.adapters.deepmind import DmEnv, is_dm_env
from corral.envs.adapters.env_pool import EnvPoolAdapter, build_pool, is_pool, is_pool_name
from corral.envs.adapters.foreign import descends_from
from corral.envs.adapters.gym_three import Gym3, is_gym3
from corral.envs.adapters.legacy_gym import LegacyGym, build_gym, is_gym, is_gym_name
from corral.envs.adapters.remote_names import is_remote
from corral.envs.multi_agent.petting_zoo import has_several_agents, to_joint
from corral.envs.multi_agent.super_suit import SuperSuitBatch, is_super_suit_batch

# Integrations build on this package, so their parts are named here and loaded when an env first needs them.
_FROM_SB3 = "corral.integrations.sb3.from_vec_env:FromVecEnv"
_OPEN_RPC = "corral.integrations.dm_env_rpc.client.opening:open_env"


def is_vec_env(env: Any) -> bool:
    return descends_from(env, "stable_baselines3", "VecEnv")


def _adapt_vec_env(env: Any) -> Any:
    return pkgutil.resolve_name(_FROM_SB3)(env)


def _build_remote(request: Request) -> Any:
    import_extra("dm_env_rpc", "rpc")
    return pkgutil.resolve_name(_OPEN_RPC)(request)


ADAPTERS: tuple[Adapter, ...] = (
    Adapter(is_super_suit_batch, SuperSuitBatch),
    Adapter(has_several_agents, to_joint),
    Adapter(is_pool, EnvPoolAdapter),
    Adapter(is_vec_env, _adapt_vec_env),
    Adapter(is_gym, LegacyGym),
    Adapter(is_gym3, Gym3),
    Adapter(is_dm_env, DmEnv),
)

NAME_HOOKS: tuple[NameHook, ...] = (
    NameHook(is_remote, _build_remote, remote=True),
    NameHook(is_atari, build_atari),
    NameHook(is_pool_name, build_pool),
    NameHook(is_control_task, build_control_task),
    NameHook(is_gym_name, build_gym),
)

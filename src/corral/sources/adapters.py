"""The foreign APIs and the env names that Corral knows. `contract` says what an entry must do."""

from corral.sources.atari import build_atari, is_atari
from corral.sources.contract import Adapter, NameHook
from corral.sources.control_suite import build_control_task, is_control_task
from corral.sources.deepmind import DmEnv, is_dm_env
from corral.sources.gym_three import Gym3, is_gym3
from corral.sources.legacy_gym import LegacyGym, build_gym, is_gym, is_gym_name
from corral.sources.pools import Pool, build_pool, is_pool, is_pool_name
from corral.sources.rpc.names import build_remote, is_remote
from corral.sources.sb3_vec_env import FromVecEnv, is_vec_env

ADAPTERS: tuple[Adapter, ...] = (
    Adapter(is_pool, Pool),
    Adapter(is_vec_env, FromVecEnv),
    Adapter(is_gym, LegacyGym),
    Adapter(is_gym3, Gym3),
    Adapter(is_dm_env, DmEnv),
)

NAME_HOOKS: tuple[NameHook, ...] = (
    NameHook(is_remote, build_remote, remote=True),
    NameHook(is_atari, build_atari),
    NameHook(is_pool_name, build_pool),
    NameHook(is_control_task, build_control_task),
    NameHook(is_gym_name, build_gym),
)

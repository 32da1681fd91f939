"""The foreign APIs and the env names that Corral knows. `contract` says what an entry must do."""

from corral.sources.atari import build_atari, is_atari
from corral.sources.contract import Adapter, NameHook
from corral.sources.pools import Pool, build_pool, is_pool, is_pool_name

ADAPTERS: tuple[Adapter, ...] = (Adapter(is_pool, Pool),)

NAME_HOOKS: tuple[NameHook, ...] = (NameHook(is_atari, build_atari), NameHook(is_pool_name, build_pool))

"""The foreign APIs and the env names that Corral knows. `contract` says what an entry must do."""

from corral.sources.contract import Adapter, NameHook

ADAPTERS: tuple[Adapter, ...] = ()

NAME_HOOKS: tuple[NameHook, ...] = ()

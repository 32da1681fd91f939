"""Carries the env ids that this process has registered to its workers, which never run the user's script."""

import contextlib
import functools
import pickle
import sys
import warnings
from dataclasses import replace
from importlib import import_module
from typing import Any

import cloudpickle
from gymnasium.envs.registration import load_env_creator

_ENTRY_POINTS = ("entry_point", "vector_entry_point")


class Registrations:
    """Pickles as the present registries of Gymnasium and the old `gym`. `install` adds them to another process's."""

    def __init__(self, pickled_specs: list[tuple[str, bytes]] | None = None) -> None:
        self._pending = pickled_specs or []

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = list(self._pending)
        for package in ("gymnasium", "gym"):
            registry = getattr(sys.modules.get(f"{package}.envs.registration"), "registry", None)
            for spec in registry.values() if isinstance(registry, dict) else ():
                with contextlib.suppress(Exception):  # an id that cannot be pickled may never be used
                    pickled.append((package, cloudpickle.dumps(_lazy(spec))))
        return Registrations, (pickled,)

    def install(self) -> None:
        pending, self._pending = self._pending, []
        if pending:  # a package that is imported later registers its ids once more
            warnings.filterwarnings("ignore", ".*Overriding environment")
        for package, pickled in pending:
            with contextlib.suppress(Exception):
                spec = pickle.loads(pickled)
                import_module(f"{package}.envs.registration").registry[spec.id] = spec


def portable(spec: Any) -> Any:
    """The spec, with entry points in `__main__` replaced by their objects, since a worker cannot import the script."""
    named = {name: str(getattr(spec, name, None)) for name in _ENTRY_POINTS}
    found = {name: load_env_creator(text) for name, text in named.items() if text.startswith("__main__:")}
    return replace(spec, **found) if found else spec


def _lazy(spec: Any) -> Any:
    spec = portable(spec)
    creators = {name: creator for name in _ENTRY_POINTS if callable(creator := getattr(spec, name, None))}
    return replace(spec, **{name: _LazyCreator(cloudpickle.dumps(creator)) for name, creator in creators.items()})


class _LazyCreator:
    """An entry point that is unpickled on first use, so that a worker imports only the simulators that it runs."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyCreator, (self._pickled,)

    @functools.cached_property
    def __wrapped__(self) -> Any:
        return pickle.loads(self._pickled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name != "metadata":  # Gymnasium reads the render modes from it
            raise AttributeError(name)
        return self.__wrapped__.metadata

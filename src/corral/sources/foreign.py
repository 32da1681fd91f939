"""What the adapters share: knowing an object without importing its package, and reaching through to it."""

from typing import Any

import gymnasium

# A saved state would lack the foreign generator, so a resume from it would not be exact.
_NOT_PASSED_ON = ("foreign", "get_state", "set_state")


def descends_from(thing: Any, package: str, name: str | None = None) -> bool:
    """Whether one of its classes comes from this package, and has this name."""
    return any(
        str(kind.__module__).partition(".")[0] == package and name in (None, kind.__name__)
        for kind in type(thing).__mro__
    )


class ForeignEnv(gymnasium.Env[Any, Any]):
    """A single env of another API. Attributes that the adapter lacks are read and set on `foreign`."""

    foreign: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _NOT_PASSED_ON:
            raise AttributeError(name)
        return getattr(self.foreign, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "foreign" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
            return
        layer = self.foreign  # gym's wrappers pass reads inward, but not writes
        while name not in vars(layer) and "env" in vars(layer):
            layer = layer.env
        setattr(layer, name, value)

    def close(self) -> None:
        if hasattr(self.foreign, "close"):
            self.foreign.close()

"""The simulators that are open in this process and that a new copy might disturb, such as one for evaluation."""

import contextlib
import io
import pickle
import weakref
from dataclasses import replace
from typing import Any

import cloudpickle

from corral.envs.engine.sharing import Sharing
from corral.envs.engine.sources import Source

_open: "weakref.WeakSet[Neighbour]" = weakref.WeakSet()
_names_built_here: set[str] = set()


class Neighbour:
    """The record of one open set of envs. Create it before their simulator is first built."""

    def __init__(self, source: Source) -> None:
        self.name, self.code = source.name, source.code
        self.sharing: Sharing | None = None  # where it is known already that its copies must be kept apart
        self.build_seconds = 0.0
        # A script's class travels to a worker with its data as it stands, and that may say "one exists already".
        self.code_before_building: bytes | None = None
        if source.reach.may_share and source.code is not None:
            with contextlib.suppress(Exception):
                self.code_before_building = cloudpickle.dumps(source.code)

    def register(self, sharing: Sharing | None, build_seconds: float) -> None:
        self.sharing, self.build_seconds = sharing, build_seconds
        _open.add(self)
        _names_built_here.add(self.name)

    def unregister(self) -> None:
        _open.discard(self)

    def is_copy_of(self, source: Source) -> bool:
        return self.name == source.name and self.code is source.code


def open_neighbours() -> list[Neighbour]:
    return list(_open)


def was_built_here(source: Source) -> bool:
    return source.name in _names_built_here


def pickle_source(source: Source) -> bytes:
    """With the code of the simulators that are open here as it was before they were built."""
    earlier = {id(one.code): one.code_before_building for one in open_neighbours() if one.code_before_building}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            return (pickle.loads, (earlier[id(thing)],)) if id(thing) in earlier else super().reducer_override(thing)

    Pickler(file := io.BytesIO()).dump(replace(source, code=None))
    return file.getvalue()

"""What `set_attr` set, in a form that a checkpoint holds, so that a resumed run's envs get it again."""

from collections.abc import Callable, Mapping
from typing import Any

from corral.core.errors import InputError
from corral.envs.engine.base_engine import BaseEngine
from corral.envs.engine.block import State
from corral.envs.engine.packing import pack, unpack

Attributes = Mapping[str, Mapping[int, Any] | None]  # by name and env; None where the values were not stored


def save_attributes(engine: BaseEngine, may_store: Callable[[str, Any], bool] = lambda name, value: True) -> State:
    """Where a value is not plain data, or `may_store` refuses it, only the attribute's name is saved."""
    state = {}
    for name, values in {**engine.attributes, **dict.fromkeys(engine.lost_attributes)}.items():
        groups: dict[int, tuple[list[int], Any]] = {}  # a value that many envs got is stored once
        for env, value in (values or {}).items():
            groups.setdefault(id(value), ([], value))[0].append(env)
        is_allowed = values is not None and all(may_store(name, value) for _, value in groups.values())
        packed = pack(list(groups.values())) if is_allowed else None
        state[name] = pack(None) if packed is None else packed
    return state  # type: ignore[return-value]


def read_attributes(state: State) -> Attributes:
    found = {name: unpack(packed) for name, packed in state.items()}
    return {
        name: None if groups is None else {env: value for envs, value in groups for env in envs}
        for name, groups in found.items()
    }


def restore_attributes(engine: BaseEngine, attributes: Attributes, saved_count: int) -> None:
    """Env i gets env i's value. Where the run has more envs than before, a value that all had goes to all."""
    for name, values in attributes.items():
        if values is not None and len(values) == saved_count < engine.count:
            distinct = {id(value): value for value in values.values()}.values()
            is_uniform = len({bytes(packed) for packed in map(pack, distinct) if packed is not None}) == 1
            values = dict.fromkeys(range(engine.count), values[0]) if is_uniform else None
        if values is None:
            engine.lost_attributes.add(name)
        elif present := {env: value for env, value in values.items() if env < engine.count}:
            engine.set_attr(name, present)


def require_attributes(engine: BaseEngine) -> None:
    """Refuse to train on envs that lack a value which the run had set."""
    for name in sorted(engine.lost_attributes):
        raise InputError(
            f"This run set {name!r} with set_attr, to a value that its checkpoint could not hold, or to one for each "
            f"of fewer envs. Resume from Python, and call trainer.envs.set_attr({name!r}, ...) before learn."
        )

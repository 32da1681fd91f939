"""Finds an algorithm by its name, and builds its policy. No other code needs to know which algorithms there are."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import create_model

from corral.algorithms.a2c import A2C
from corral.algorithms.base import Algorithm
from corral.algorithms.bc import BC
from corral.algorithms.dqn import DQN
from corral.algorithms.off_policy import OffPolicy
from corral.algorithms.on_policy import OnPolicy
from corral.algorithms.ppo import PPO
from corral.algorithms.sac import SAC
from corral.algorithms.td3 import TD3
from corral.algorithms.tqc import TQC
from corral.core.errors import InputError, suggestion
from corral.core.spaces import Space
from corral.envs.locate import anchor, locate_object
from corral.nn.action_tables import UnsuitedActionsError
from corral.nn.actions import ActionCoding
from corral.nn.off_policy_network import OffPolicyNetwork
from corral.nn.policy import Policy
from corral.nn.settings import PolicySettings

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "a2c": A2C,
    "dqn": DQN,
    "sac": SAC,
    "td3": TD3,
    "tqc": TQC,
    "bc": BC,
}
CLONER = BC  # with which every algorithm starts from demonstrations
DEFAULT_ALGORITHM = "ppo"
AUTO = "auto"  # no algorithm, but a request to choose one; until that is done, the default stands in
LEARNER_SETTINGS = frozenset(name for one in ALGORITHMS.values() for name in one.Settings.model_fields) - {"algo"}
_HINTS = {"ddpg": "Use algo=td3 with ddpg=true.", "ppo_lstm": "Use algo=ppo with memory=lstm."}


def names_code(algo: Any) -> bool:
    """Whether finding this algorithm would import a module or a file."""
    return isinstance(algo, str) and ":" in algo


def canonical(algo: Any) -> Any:
    """A built-in algorithm's name in lower case, for that name or its class. Anything else stays as it is."""
    if algo is None:
        return DEFAULT_ALGORITHM
    if isinstance(algo, str):
        return algo.strip() if names_code(algo) else algo.strip().lower()
    return next((name for name, built_in in ALGORITHMS.items() if built_in is algo), algo)


def stored_name(algo: Any) -> str:
    """The text by which another process, in another folder, finds it."""
    return anchor(algo) if isinstance(algo, str) else f"{algo.__module__}:{algo.__qualname__}"


def find_algorithm(algo: Any) -> type[Algorithm]:
    """From a built-in one's name, `file.py:Class`, `package.module:Class` or a class. The caller checks trust."""
    algo = canonical(algo)
    if isinstance(algo, str) and not names_code(algo):
        algo = DEFAULT_ALGORITHM if algo == AUTO else algo
        if algo not in ALGORITHMS:
            names = AUTO, *ALGORITHMS
            usual = f"Choose {', '.join(names)}, or your own as file.py:Class.{suggestion(algo, names)}"
            raise InputError(f"Setting algo={algo!r:.80}: there is no such algorithm. {_HINTS.get(algo, usual)}")
        return ALGORITHMS[algo]
    try:
        found = locate_object(algo) if isinstance(algo, str) else algo
    except InputError as error:
        way_on = "If it has moved, name it with --algo, on a resume with --set algo=, or from Python with algo=."
        raise InputError(f"Cannot import the algorithm: {error} {way_on}") from None
    if not (inspect.isclass(found) and issubclass(found, OnPolicy | OffPolicy)):
        raise InputError(f"Setting algo={algo!r:.200}: should be a subclass of one of those in corral.algorithms.")
    missing = [*sorted(found.__abstractmethods__), *([] if hasattr(found, "Network") else ["Network"])]
    if missing:
        raise InputError(f"The algorithm {found.__name__} must define {' and '.join(missing)}.")
    _check_declaration(found)
    return found


def _check_declaration(algorithm: type[Algorithm]) -> None:
    def check(name: str, wanted: type, shown: str) -> None:
        if not (inspect.isclass(declared := getattr(algorithm, name)) and issubclass(declared, wanted)):
            raise InputError(f"{algorithm.__name__}.{name} must be a subclass of {shown}.")

    base = next(base for base in algorithm.__mro__[1:] if base in (*ALGORITHMS.values(), OnPolicy, OffPolicy))
    assert issubclass(base, Algorithm)
    check("Settings", base.Settings, f"{base.__name__}.Settings")
    network = OffPolicyNetwork if algorithm.off_policy else OnPolicy.Network
    check("Network", network, "OffPolicyNetwork" if algorithm.off_policy else "OnPolicy.Network")


def algorithms_using(name: str, value: Any) -> list[str]:
    return [
        algo for algo, algorithm in ALGORITHMS.items() if algorithm.learns_from_envs and algorithm.uses(name, value)
    ]


def algorithm_for_acting(algo: Any) -> Any:
    """A user's algorithm with a built-in one's network acts as that one does, so its policy needs no code."""
    algorithm, parts = find_algorithm(algo), ("Network", "network_settings", "actions")
    for base in (*algorithm.__mro__, *ALGORITHMS.values()):
        if base in ALGORITHMS.values() and all(getattr(base, part) == getattr(algorithm, part) for part in parts):
            return canonical(base)
    return canonical(algo)


class _WithNetworkSettings(PolicySettings):
    def __reduce__(self) -> tuple[Any, ...]:
        """Its subclasses are made at run time, so pickle could not find them by name."""
        return policy_settings, (dict(self),)


@functools.cache
def policy_settings_class(algorithm: type[Algorithm]) -> type[PolicySettings]:
    """The shared settings of a policy, and those that this algorithm's network adds."""
    fields = algorithm.Settings.model_fields
    for name in set(algorithm.network_settings) - fields.keys():
        raise InputError(f"{algorithm.__name__}.network_settings names {name!r}, which is not in its Settings.")
    own: dict[str, Any] = {name: (fields[name].annotation, fields[name]) for name in algorithm.network_settings}
    return create_model("PolicySettings", __base__=_WithNetworkSettings, **own) if own else PolicySettings


def policy_settings(values: Mapping[str, Any]) -> PolicySettings:
    """Those of these settings that shape the policy of the algorithm that they name."""
    algo = algorithm_for_acting(values.get("algo"))
    kind = policy_settings_class(find_algorithm(algo))
    return kind.parse({name: value for name, value in values.items() if name in kind.model_fields} | {"algo": algo})


def build_policy(observation_space: Space, action_space: Space, values: Mapping[str, Any]) -> Policy:
    """A new policy, with the network of the algorithm that these settings name."""
    settings = policy_settings(values)
    algorithm = find_algorithm(settings.algo)
    try:
        return Policy(observation_space, action_space, settings, algorithm.Network, algorithm.actions)
    except UnsuitedActionsError as error:
        others = [algo for algo, other in ALGORITHMS.items() if other.learns_from_envs and _takes(other, action_space)]
        advice = f"Use algo={' or '.join(others)}{f', or {error.remedy}' if error.remedy else ''}"
        raise InputError(f"{algorithm.__name__} {error}. {advice}.") from None


def _takes(algorithm: type[Algorithm], action_space: Space) -> bool:
    try:
        ActionCoding(action_space, PolicySettings.parse({}), algorithm.actions)
    except InputError:
        return False
    return True

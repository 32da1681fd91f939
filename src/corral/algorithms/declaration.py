"""What an algorithm declares about itself, which is all that is needed before a run exists."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from corral.algorithms.proposals import Proposal, Survey
from corral.algorithms.settings import AlgorithmSettings
from corral.nn import network
from corral.nn.action_tables import ActionKind


class Preset:
    """Tuned settings for a well-known env.

    Args:
        steps: What `corral train` runs without `--steps`.
        settings: Their values. `on_cuda` may hold further ones for a GPU, where updates are cheap.
    """

    def __init__(self, steps: int, /, **settings: Any) -> None:
        self.steps, self.on_cuda, self.settings = steps, settings.pop("on_cuda", {}), settings


class Task(NamedTuple):
    """What the defaults may depend on."""

    given: Mapping[str, Any]  # the user's own settings
    preset: str = ""  # the name of the env's family in `presets`
    n_envs: int | None = None  # None until the envs are open
    images: bool = False  # whether a CNN will see any
    on_cuda: bool = False
    tensor_device: str | None = None  # that of a tensor simulator


class Declaration:
    """The class attributes of an algorithm."""

    Settings: ClassVar[type[AlgorithmSettings]]
    """Its settings, as a pydantic model."""
    Network: ClassVar[type[network.Network]]
    """Its networks, as one module. A policy file holds its weights."""
    network_settings: ClassVar[tuple[str, ...]] = ()
    """Those of its own settings that the network reads. The policy file stores them."""
    unused_settings: ClassVar[tuple[str, ...]] = ()
    """Shared settings that it would ignore, and therefore refuses."""
    actions: ClassVar[ActionKind] = "any"
    """`discrete` gives the network one choice, and `continuous` values between -1 and 1."""
    off_policy: ClassVar[bool]
    learns_from_envs: ClassVar[bool] = True
    tunes_ent_coef: ClassVar[bool] = False

    defaults: ClassVar[dict[str, Any]] = {}
    """Values for the settings that the user does not give. They add to those of the base classes."""
    defaults_with: ClassVar[dict[str, dict[str, Any]]] = {}
    """Further defaults for when a setting is switched on, by its name; also for `images` and `demonstrations`."""
    presets: ClassVar[dict[str, Preset]] = {}
    search_space: ClassVar[dict[str, Any]] = {}
    """What `corral search` tries without `--space`, written as in a space file."""
    search_space_with: ClassVar[dict[str, dict[str, Any]]] = {}
    """Further entries for `continuous actions` and for `images`."""

    @classmethod
    def default_settings(cls, task: Task) -> dict[str, Any]:
        """Each class adds its defaults, then those that depend on the task, then its preset, over its base's."""
        fields = cls.Settings.model_fields
        holds = {name for name in task.given.keys() & fields.keys() if task.given[name] != fields[name].default}
        holds |= {"images"} if task.images else set()
        holds |= {"demonstrations"} if task.given.get("demonstrations") else set()
        values: dict[str, Any] = {}
        for declared in map(vars, reversed(cls.__mro__)):
            values |= declared.get("defaults", {})
            for condition, more in declared.get("defaults_with", {}).items():
                values |= more if condition in holds else {}
            if task.preset in cls.presets and (preset := declared.get("presets", {}).get(task.preset)):
                values |= preset.settings | (preset.on_cuda if task.on_cuda else {})
        return values

    @classmethod
    def propose(cls, survey: Survey) -> Proposal | None:
        """What it offers `algo=auto` for this task, if anything. A subclass does not inherit its base's offer."""
        return None

    @classmethod
    def uses(cls, name: str, value: Any) -> bool:
        """Whether it heeds this setting, with this value."""
        if name == "ent_coef" and isinstance(value, str):
            return cls.tunes_ent_coef
        return name in cls.Settings.model_fields and name not in cls.unused_settings

"""`Config`: every setting of a run, whether it comes from Python, a YAML file or the command line."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from pydantic import Field, PrivateAttr, create_model, field_validator

from corral.algorithms.base import Algorithm
from corral.algorithms.off_policy import OffPolicySettings
from corral.algorithms.on_policy import OnPolicySettings
from corral.algorithms.registry import (
    ALGORITHMS,
    DEFAULT_ALGORITHM,
    algorithms_using,
    canonical,
    find_algorithm,
    names_code,
    stored_name,
)
from corral.core.errors import InputError
from corral.core.settings import Count, Seconds, Settings
from corral.nn.settings import PolicySettings
from corral.runs.ray_settings import RaySettings


class EnvSettings(Settings):
    env: Any = None
    """The simulator: an id, `module:factory`, `file.py:Factory`, and from Python a callable or an instance."""
    env_kwargs: dict[str, Any] = {}
    """Arguments for its constructor."""
    wrappers: list[Any] = []
    """Callables, dotted paths, or `{dotted.path: {argument: value}}`, applied to each env in order."""
    n_envs: int | None = Field(None, ge=1, le=2**20)
    """How many copies run side by side."""
    backend: Literal["auto", "inline", "process"] = "auto"
    """Where they step. The results are the same."""
    workers: int | None = Field(None, ge=1)
    """How many processes step them."""
    step_timeout: Seconds | None = Field(None, gt=0)
    """Seconds after which a simulator counts as hung."""
    max_restarts: int = Field(0, ge=0)
    """How often a crashed or hung simulator is replaced."""
    source_autoreset: Any = None
    """The reset rule of a batched env that declares none: `same_step`, `next_step` or `disabled`."""
    vector_entry_point: bool = False
    """Build a Gymnasium id through its own vector entry point."""


class RunSettings(Settings):
    preset: bool = True
    """For a well-known env, take tuned values for the settings that are not given."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the whole run on one machine. With a slow simulator, also set [`overlap`](overlap.md#how-auto-decides)."""
    total_steps: Count | None = Field(None, ge=1)
    """The horizon of schedules. By default the step at which the latest `learn` call ends."""
    total_time: Seconds | None = Field(None, gt=0)
    """The [time budget](training.md#a-time-budget) of a run that is given no steps: seconds, or text such as `5m`."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1`; `auto` takes a GPU if there is one, except for a small MLP, which is faster without."""
    overlap: bool | Literal["auto"] = "auto"
    """[Learn while the envs step](overlap.md), so that they act on weights one update old. `auto`: where it pays."""
    init_from: str | None = None
    """A run or a policy file whose weights and statistics this run starts from."""
    demonstrations: str | None = None
    """The folder of a Minari dataset, whose actions the run [clones and then improves on](demonstrations.md)."""
    policies: dict[str, str] = {}
    """With [several agents](multi-agent.md): the name of the policy for an agent or a role. By default its role."""
    sides: list[list[str]] | None = None
    """The agents or roles that win and lose together. By default random play shows them."""

    eval_every: Count | None = Field(None, ge=0)
    """Env steps between evaluations; 0 for none. By default [about ten a run](training.md#evaluation)."""
    eval_episodes: int = Field(10, ge=1)
    """Episodes in each."""
    eval_deterministic: bool = True
    """Evaluate the most likely actions, and not sampled ones."""
    eval_env: Any = None
    """Another env to evaluate on, or `shared` to borrow the training envs."""
    eval_env_kwargs: dict[str, Any] = {}
    """Constructor arguments for evaluation. Without `eval_env` they add to `env_kwargs`."""

    stop_reward: float | None = None
    """Stop at the first evaluation whose mean return reaches this."""
    stop_plateau: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a better mean."""
    time_limit: Seconds | None = Field(None, gt=0)
    """Stop a `learn` call after this long: seconds, or text such as `2h`."""

    checkpoint_every: Count | None = Field(None, ge=1)
    """Env steps between checkpoints. By default [up to a minute apart](runs.md#checkpoints)."""
    keep_checkpoints: int = Field(3, ge=2)
    """How many of the newest stay on disk."""
    log_every: Count | None = Field(None, ge=1)
    """Env steps between log rows. By default a run has at most about 1,000."""
    info_keywords: list[str] = []
    """Numbers in `info` whose last value in an episode is logged, beside [the usual ones](verdict.md#your-numbers)."""
    video_every: Count = Field(0, ge=0)
    """Env steps between video clips; 0 for none."""
    video_length: int = Field(1000, ge=1)
    """Frames in a clip. Episodes follow each other to fill it."""
    video_envs: int = Field(1, ge=1, le=64)
    """How many envs a clip shows, as a grid."""
    video_format: Literal["mp4", "gif"] = "mp4"
    """H.264 or GIF."""
    wandb: str | None = None
    """A Weights & Biases project to log to."""
    wandb_kwargs: dict[str, Any] = {}
    """For `wandb.init`: `entity`, `name`, `id`, `group`, `job_type`, `notes`, `tags`, `mode`, `config`."""

    @field_validator("init_from", "demonstrations", "device", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return value if value is None else str(value)

    @field_validator("policies", mode="before")
    @classmethod
    def _as_names(cls, value: Any) -> Any:
        """Agents may be numbered, and YAML reads such a name as a number."""
        if not isinstance(value, Mapping) or not all(isinstance(name, str | int) for name in value.values()):
            raise ValueError("should give the name of a policy for an agent or a role, as in {player_2: second}")
        return {str(agent): str(name) for agent, name in value.items()}

    @field_validator("sides", mode="before")
    @classmethod
    def _as_lists_of_names(cls, value: Any) -> Any:
        """A name by itself is a side of its own."""
        if value is None:
            return None
        if not isinstance(value, list | tuple):
            raise ValueError("should list the agents or roles of each side, as in [[cat], [mouse_0, mouse_1]]")
        return [list(map(str, side if isinstance(side, list | tuple | set) else [side])) for side in value]


# What other libraries call a setting, where the spelling alone would not suggest ours. Only hints use these.
OTHER_NAMES = {
    "lr": "learning_rate",
    "steps": "total_steps",
    "timesteps": "total_steps",
    "n_timesteps": "total_steps",
    "total_timesteps": "total_steps",
    "time": "total_time",
    "num_envs": "n_envs",
    "eval_freq": "eval_every",
    "save_freq": "checkpoint_every",
    "n_stack": "frame_stack",
    "reward_threshold": "stop_reward",
}
# These are arguments of `Trainer`, so no algorithm can have a setting of the same name.
TRAINER_ARGUMENTS = ("out", "run", "callbacks", "verbose", "trust", "move_old")

if TYPE_CHECKING:

    class _BuiltInSettings(OnPolicySettings, OffPolicySettings): ...

else:
    # Subclasses first, as Python's order of resolution demands.
    _groups = sorted({one.Settings: None for one in ALGORITHMS.values()}, key=lambda group: -len(group.__mro__))
    _BuiltInSettings = create_model("BuiltInSettings", __base__=tuple(_groups))


class Config(_BuiltInSettings, RaySettings, RunSettings, EnvSettings):
    """Every setting of a run. For a user's algorithm, it is a subclass that adds that one's settings."""

    algo: Any = Field(DEFAULT_ALGORITHM, description=PolicySettings.model_fields["algo"].description)
    _unchecked: dict[str, Any] = PrivateAttr({})  # settings that only a user's algorithm knows, until it is imported

    @field_validator("algo")
    @classmethod
    def _canonical(cls, value: Any) -> Any:
        return canonical(value)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate settings by name. It never imports code, so it is safe on anyone's values.

        For an algorithm that is named as `file.py:Class`, its own settings are checked later, by `with_algorithm`.
        """
        algo = canonical(values.get("algo"))
        if cls is not Config:
            return cls._parse_fields(values)
        if not names_code(algo):
            return cast(Self, _config_class(find_algorithm(algo))._parse_fields(values))
        own = own_settings(values)
        known = cls._parse_fields({name: value for name, value in values.items() if name not in own})
        known._unchecked = own
        return known

    @classmethod
    def _parse_fields(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() & OTHER_NAMES.keys() - cls.model_fields.keys():
            raise InputError(f"Unknown setting {name!r}. Did you mean {OTHER_NAMES[name]!r}?")
        return super().parse(values)

    @property
    def algorithm(self) -> type[Algorithm]:
        """Imports a user's algorithm, so the settings must be the user's own or trusted."""
        return find_algorithm(self.algo)

    @property
    def algorithm_name(self) -> str:
        """For people to read."""
        return self.algo.rpartition(":")[2] if names_code(self.algo) else self.algorithm.__name__

    @property
    def off_policy(self) -> bool:
        return self.algorithm.off_policy

    def with_algorithm(self, values: Mapping[str, Any] | None = None) -> "Config":
        """This config, or these values, checked against the settings of the algorithm itself."""
        return _config_class(self.algorithm)._parse_fields(self.given() if values is None else values)

    def with_absolute_algorithm(self) -> Self:
        """With the algorithm's file as an absolute path, since a simulator may change the working folder."""
        return self.model_copy(update={"algo": stored_name(self.algo)}) if names_code(self.algo) else self

    def given(self) -> dict[str, Any]:
        """The settings that were passed in, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set} | self._unchecked

    def of_other_algorithms(self) -> set[str]:
        """The names of the built-in settings that this algorithm does not have."""
        return _BuiltInSettings.model_fields.keys() - self.algorithm.Settings.model_fields.keys()

    def check_algorithm(self) -> None:
        """Refuse a setting that the algorithm does not know, or would ignore."""
        config, algorithm = self.with_algorithm(), self.algorithm
        for name, field in sorted(_BuiltInSettings.model_fields.items()):
            if not algorithm.uses(name, value := getattr(config, name)) and value not in (field.default, []):
                hint = " frame_stack works with every algorithm." if name == "memory" else ""
                users = " or ".join(algorithms_using(name, value))
                own = self.algo if self.algo in ALGORITHMS else self.algorithm_name
                raise InputError(f"Setting {name}={value!r} is for algo={users}, not {own}.{hint}")


def own_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that only a user's algorithm can know. Empty for a built-in one."""
    if not (names_code(algo := values.get("algo")) or isinstance(algo, type)):
        return {}
    return {name: value for name, value in values.items() if name not in (*Config.model_fields, *TRAINER_ARGUMENTS)}


@functools.cache
def _config_class(algorithm: type[Algorithm]) -> type[Config]:
    own = algorithm.Settings
    if issubclass(Config, own):
        return Config
    taken = {*TRAINER_ARGUMENTS, *EnvSettings.model_fields, *RunSettings.model_fields, *RaySettings.model_fields}
    for name in sorted(own.model_fields.keys() & taken):
        raise InputError(f"{algorithm.__name__}.Settings cannot have a field {name!r}. Give it a value in `defaults`.")
    return cast(type[Config], create_model("Config", __base__=(own, Config)))

"""The one typed config behind Python, YAML and flags."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from corral.algos.dqn import DQNSettings
from corral.algos.ppo import PPOSettings
from corral.algos.sac import SACSettings
from corral.collect.remote.settings import RaySettings
from corral.core.errors import InputError
from corral.core.settings import Count, OnlyFor, Seconds, Settings
from corral.policy.settings import PolicySettings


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
    """Fixes the whole run on one machine."""
    total_steps: Count | None = Field(None, ge=1)
    """The horizon of schedules. By default the step at which the latest `learn` call ends."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1`; `auto` takes a GPU if there is one, except for a small MLP, which is faster without."""
    init_from: str | None = None
    """A run or a policy file whose weights and statistics this run starts from."""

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

    @field_validator("init_from", "device", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return value if value is None else str(value)


# What other libraries call a setting, where the spelling alone would not suggest ours. Only hints use these.
OTHER_NAMES = {
    "lr": "learning_rate",
    "steps": "total_steps",
    "timesteps": "total_steps",
    "n_timesteps": "total_steps",
    "total_timesteps": "total_steps",
    "num_envs": "n_envs",
    "eval_freq": "eval_every",
    "save_freq": "checkpoint_every",
    "n_stack": "frame_stack",
    "reward_threshold": "stop_reward",
}
_LEARNERS: dict[str, type[Settings]] = {"ppo": PPOSettings, "a2c": PPOSettings, "dqn": DQNSettings, "sac": SACSettings}


class Config(PPOSettings, DQNSettings, SACSettings, PolicySettings, RaySettings, RunSettings, EnvSettings):
    """Every setting of a run."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() & OTHER_NAMES.keys():
            raise InputError(f"Unknown setting {name!r}. Did you mean {OTHER_NAMES[name]!r}?")
        return super().parse(values)

    def given(self) -> dict[str, Any]:
        """The settings that were passed in, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def of_other_algorithms(self) -> set[str]:
        names = {name for group in _LEARNERS.values() for name in group.model_fields}
        return names - _LEARNERS[self.algo].model_fields.keys()

    def _takers(self, name: str) -> Sequence[str]:
        """The algorithms that heed this setting, with its present value."""
        if name == "ent_coef" and isinstance(self.ent_coef, str):
            return ["sac"]
        for mark in Config.model_fields[name].metadata:
            if isinstance(mark, OnlyFor):
                return mark.algos
        return [algo for algo, group in _LEARNERS.items() if name in group.model_fields] or list(_LEARNERS)

    def check_algorithm(self) -> None:
        """Refuse a setting that the algorithm would ignore."""
        for name in sorted(Config.model_fields):
            algos = self._takers(name)
            if self.algo not in algos and (value := getattr(self, name)) != Config.model_fields[name].default:
                hint = " frame_stack works with every algorithm." if name == "memory" else ""
                raise InputError(f"Setting {name}={value!r} is for algo={' or '.join(algos)}, not {self.algo}.{hint}")
        if self.off_policy and isinstance(self.net_arch, dict) and not self.net_arch.keys() & {"qf", "vf"}:
            raise InputError(f"Setting net_arch={self.net_arch}: {self.algo} needs qf, the widths of its Q network.")

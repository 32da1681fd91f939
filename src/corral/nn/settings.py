"""The settings that shape a policy. A policy file stores them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from corral.core.settings import Count, Settings

MAX_TABLE = 4096  # actions
RANGES = "ranges"  # the encoder for distances
Width = Annotated[Count, Field(ge=1, le=65_536)]
Widths = Annotated[list[Width], Field(max_length=256)]
ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]
# What a stored policy or run that lacks these settings was trained with.
WHEN_NOT_STORED = {"replace_normalizers": False, "grid_images": False, "critic_obs_keys": list[str]()}


class PolicySettings(Settings):
    algo: Any = None
    """The name of [an algorithm](algorithms.md), [`auto`](auto.md), or your own as `file.py:Class` or a class."""
    net_arch: Widths | dict[Literal["pi", "vf", "qf"], Widths] = [64, 64]
    """Hidden widths of the actor and of the critic, or `{pi: [...], vf: [...]}`; `qf` stands for `vf`."""
    activation: Literal["tanh", "relu", "gelu", "elu", "silu"] = "tanh"
    """Between those layers."""
    layer_norm: bool = False
    """Put a LayerNorm before each of those activations."""
    residual: bool = False
    """Make each hidden layer after the first a residual block, where it keeps the width."""
    ortho_init: bool = True
    """Orthogonal initial weights, with a small last layer for the actor."""
    encoder: Any = "auto"
    """`auto`, `mlp`, `ranges`, `small`, `nature`, `impala`, a list of layers, a module class, or one for each key."""
    encoder_kwargs: dict[str, Any] = {}
    """Arguments for your own encoder class. The built-in CNNs take `features_dim`."""
    memory: Literal["none", "lstm", "gru"] = "none"
    """A recurrent layer between the encoder and the hidden layers."""
    memory_size: Width = 128
    """Its width."""
    critic_memory: Literal["separate", "shared", "none"] = "separate"
    """Whether the critic has a memory of its own, reads the actor's, or has a linear layer in its place."""

    normalize: bool | Literal["obs", "reward"] = True
    """Normalise vector observations and scale rewards by running statistics; or only one of the two."""
    normalize_images: bool = False
    """Also normalise each pixel by its running statistics. It makes small moving things stand out."""
    replace_normalizers: bool = True
    """Leave out the env's `VecNormalize`, `NormalizeObservation` or `NormalizeReward`, and do their work here."""
    clip_obs: float = Field(10.0, gt=0)
    """The limit of a normalised observation."""
    frame_stack: int = Field(1, ge=1, le=256)
    """How many of the latest observations the network sees."""
    obs_keys: list[str] | None = None
    """The keys of a Dict observation to use, with dots for nesting. By default all but `critic_obs_keys`."""
    critic_obs_keys: list[str] | None = None
    """Further keys, which only the critic sees; by default `critic`. `predict` and exports do not ask for them."""
    image_layout: ImageLayout | dict[str, ImageLayout] = "auto"
    """`channels_first`, `channels_last`, or `flat` for an array that is no image; or one for each key."""
    grid_images: bool = True
    """Read a grid of 0 and 1 with channels, such as MinAtar's, as an image from 8x8 on."""
    resize: tuple[Width, Width] | None = None
    """Height and width to which images are scaled, or one number for both."""
    grayscale: bool = False
    """Turn colour images grey."""
    action_mask: str = "auto"
    """The observation key that masks actions (`auto`: `action_mask`), `none`, or `env` to ask the env."""

    scale_actions: bool = True
    """Map the network's [-1, 1] onto the bounds of a Box. Otherwise on-policy actions are only clipped, as in SB3."""
    action_grid: int | None = Field(None, ge=2, le=MAX_TABLE)
    """Offer continuous actions as one choice among all combinations of this many even steps for each value."""
    action_list: Annotated[list[Any], Field(min_length=1, max_length=MAX_TABLE)] | None = None
    """Offer only these actions, each written as the env takes it."""
    log_std_init: float = Field(0.0, ge=-20, le=5)
    """The logarithm of the first standard deviation of continuous actions."""
    noise_correlation: float = Field(0.0, ge=0, lt=1)
    """How much of one step's noise on continuous actions carries over to the next. It explores further."""
    use_sde: bool = False
    """Explore with generalised state-dependent noise (gSDE)."""
    sde_sample_freq: int = Field(-1, ge=-1)
    """Steps between draws of that noise; -1 for once a rollout."""
    use_expln: bool = False
    """Let that noise's deviation grow only logarithmically above 1."""

    @field_validator("action_list", mode="before")
    @classmethod
    def _as_data(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: cls._as_data(item) for key, item in value.items()}
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return [cls._as_data(item) for item in value] if isinstance(value, list | tuple) else value

    @field_validator("encoder", "encoder_kwargs", mode="before")
    @classmethod
    def _with_plain_numbers(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: cls._with_plain_numbers(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(cls._with_plain_numbers, value))
        return value.item() if isinstance(value, np.generic) else value

    @field_validator("resize", mode="before")
    @classmethod
    def _square(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int | float | np.number) else value

    @field_validator("obs_keys", "critic_obs_keys", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [key.strip() for key in value.split(",")] if isinstance(value, str) else value

    @field_validator("normalize", mode="before")
    @classmethod
    def _by_part(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in ("obs", "reward", "true", "false"):
            raise ValueError("should be true, false, 'obs' or 'reward'")
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_kind_of_noise(self) -> Self:
        if self.noise_correlation and self.use_sde:
            raise ValueError("noise_correlation and use_sde are two ways to make noise last. Set only one.")
        return self

    @property
    def normalizes_observations(self) -> bool:
        return self.normalize in (True, "obs")

    @property
    def normalizes_rewards(self) -> bool:
        return self.normalize in (True, "reward")

    def holds_ranges(self, key: str) -> bool:
        """Whether that key's encoder takes raw distances, which must not be normalised."""
        choice = self.encoder.get(key) if isinstance(self.encoder, Mapping) else self.encoder
        return isinstance(choice, str) and choice.lower() == RANGES

    def hidden_widths(self, side: Literal["pi", "vf"]) -> list[int]:
        if not isinstance(self.net_arch, dict):
            return self.net_arch
        return self.net_arch.get(side, self.net_arch.get("qf", []) if side == "vf" else [])

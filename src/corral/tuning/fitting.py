"""Looks at the env once, so that a candidate that cannot work is refused without building envs or weights for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Space
from corral.nn.encoders import Encoder, code_named_by
from corral.nn.preprocessing import Preprocessor
from corral.runs.config import Config
from corral.runs.opening import open_envs, training_options
from corral.runs.preset_arguments import with_env_kwargs

MAX_ENCODER_WEIGHTS = 25_000_000
SHAPING_THE_ENV = frozenset({"env_kwargs", "wrappers", "vector_entry_point", "action_mask"})


@dataclass(frozen=True)
class EnvFacts:
    observations: Space
    continuous: bool

    @classmethod
    def of(cls, config: Config) -> "EnvFacts":
        options = training_options(with_env_kwargs(config)) | {"n_envs": None, "workers": None}
        with open_envs(options, config.action_mask, 1) as envs:
            continuous = any(isinstance(leaf.space, spaces.Box) for leaf in envs.action_layout.leaves)
            return cls(envs.single_observation_space, continuous)

    def has_images(self, config: Config) -> bool:
        return config.encoder != "mlp" and bool(Preprocessor(self.observations, config).images)


def why_unfit(settings: Mapping[str, Any], env: EnvFacts | None) -> str | None:
    """Without `env`, or with a user's own encoder, the trainer's constructor has the last word."""
    try:
        config = Config.parse(settings)
        config.check_algorithm()
        if env is None or code_named_by(config.encoder):
            return None
        preprocessor = Preprocessor(env.observations, config)
        with torch.device("meta"):
            encoder = Encoder(preprocessor, config, for_critic=True)
    except InputError as error:
        return str(error)
    weights = sum(parameter.numel() for parameter in encoder.parameters())
    if weights > MAX_ENCODER_WEIGHTS:
        return f"The encoder would have {weights:,} weights, and a search's limit is {MAX_ENCODER_WEIGHTS:,}."
    return None

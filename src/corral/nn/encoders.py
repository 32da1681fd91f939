"""From the `encoder` setting to a module that turns the preprocessed keys into one feature vector."""

import math
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.core.errors import CorralError, InputError, suggestion
from corral.nn import cnn_layers
from corral.nn.preprocessing import Preprocessor
from corral.nn.settings import RANGES, PolicySettings

CNNS = {"small": cnn_layers.small, "nature": cnn_layers.nature, "impala": cnn_layers.impala}
BUILT_IN = ("auto", "mlp", RANGES, *CNNS)


class InverseRanges(nn.Module):
    """Raw distances in metres become their scaled inverses, so a small thing nearby counts for more than a far wall."""

    def forward(self, ranges: Tensor) -> Tensor:
        # From 6.4 at a touch, through 0 at 2 m, to about -1.2 at 10 m.
        return 4 / (ranges.flatten(1).clamp(min=0) + 0.5) - 1.6


def named(encoder: Any) -> Any:
    """The setting as plain data, with each class replaced by its import path."""
    if isinstance(encoder, Mapping):
        return {key: named(value) for key, value in encoder.items()}
    if isinstance(encoder, type):
        return f"{encoder.__module__}:{encoder.__qualname__}"
    return encoder


def code_named_by(encoder: Any) -> list[str]:
    """The import paths that building this encoder would follow."""
    if isinstance(encoder, Mapping):
        return [path for value in encoder.values() for path in code_named_by(value)]
    return [encoder] if isinstance(encoder, str) and encoder.lower() not in BUILT_IN else []


class Encoder(nn.Module):
    """An encoder for each key, with their outputs side by side; or one user's module for all keys."""

    def __init__(self, preprocessor: Preprocessor, settings: PolicySettings, for_critic: bool) -> None:
        super().__init__()
        setting, kwargs = settings.encoder, settings.encoder_kwargs
        inputs, images = preprocessor.input_spaces, {image.leaf.name for image in preprocessor.images}
        choices = {} if _is_custom(setting) else _by_key(setting, list(inputs), images)
        for leaf in () if for_critic else preprocessor.critic_leaves:
            del inputs[leaf.name]
        self.shapes = {key: space.shape for key, space in inputs.items()}
        self.nested = preprocessor.layout.nested
        self.has_images = bool(images)
        self.whole = _is_custom(setting)
        self.labels: list[str] = []  # one for each part that does more than flatten
        self.parts = nn.ModuleList()
        self.width = 0
        if self.whole:
            self._add_custom(setting, spaces.Dict(list(inputs.items())) if self.nested else inputs[""], kwargs)
            return
        for key in inputs:
            if _is_custom(choice := choices[key]):
                self._add_custom(choice, inputs[key], kwargs)
            else:
                self._add_built_in(key, choice, kwargs)
        if kwargs and all(choice in ("mlp", RANGES) for choice in choices.values()):
            raise InputError("encoder_kwargs is set, but no encoder takes it.")

    def _add_built_in(self, key: str, choice: Any, kwargs: Mapping[str, Any]) -> None:
        shape = self.shapes[key]
        part: nn.Module
        if choice in ("mlp", RANGES):
            part, width = nn.Flatten() if choice == "mlp" else InverseRanges(), math.prod(shape)
        elif isinstance(choice, str):
            features = kwargs.get("features_dim", 1)
            is_whole = type(features) in (int, float) and features > 0 and features % 1 == 0
            if is_whole and kwargs.keys() <= {"features_dim"}:
                part, width = CNNS[choice](shape, **dict.fromkeys(kwargs, int(features)))
            else:
                raise InputError(f"The {choice} encoder takes only features_dim, a positive whole number.")
        else:
            part, width = cnn_layers.from_layer_list(shape, choice)
        if choice not in ("mlp", RANGES):
            name = f"{choice} CNN" if isinstance(choice, str) else f"{len(choice)} layers"
            size = "x".join(map(str, shape[1:]))
            seen = f"{shape[0]} channels of {size}" if size else f"{shape[0]} values"
            self.labels.append(f"{key}: {name} on {seen}".removeprefix(": "))
        self.parts.append(part.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        self.width += width

    def _add_custom(self, choice: Any, space: spaces.Box | spaces.Dict, kwargs: Mapping[str, Any]) -> None:
        factory = _import(choice) if isinstance(choice, str) else choice
        if not (isinstance(factory, type) and issubclass(factory, nn.Module)):
            raise InputError(f"The encoder {named(choice)} is no subclass of torch.nn.Module.")
        probe: Any = {key: torch.zeros(2, *shape) for key, shape in self.shapes.items()}
        try:
            part = factory(space, **kwargs)
            with torch.no_grad():
                output = part.eval()(probe if isinstance(space, spaces.Dict) else torch.zeros(2, *space.shape))
        except CorralError:
            raise
        except Exception as error:
            raise InputError(f"The encoder {factory.__name__} raised {type(error).__name__}: {error}") from error
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"The encoder {factory.__name__} must return (batch, features), not {found}.")
        part.keeps_its_weights = True  # type: ignore[assignment]
        self.parts.append(part)
        self.labels.append(factory.__name__)
        self.width += output.shape[1]

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        shaped = {
            key: inputs[key] if inputs[key].ndim > len(shape) else inputs[key].unflatten(1, shape)
            for key, shape in self.shapes.items()
        }
        if self.whole:
            plain = {key: _plain(value) for key, value in shaped.items()}
            features = [self.parts[0](plain if self.nested else plain[""])]
        else:
            features = [
                part(_plain(value) if hasattr(part, "keeps_its_weights") else value)
                for part, value in zip(self.parts, shaped.values(), strict=True)
            ]
        return torch.cat(features, dim=1) if len(features) > 1 else features[0]


def _plain(inputs: Tensor) -> Tensor:
    """A copy in the usual memory order, for users' modules: their `.view` would fail on channels-last maps."""
    return inputs.clone(memory_format=torch.contiguous_format)


def _is_custom(choice: Any) -> bool:
    return isinstance(choice, type) or (isinstance(choice, str) and choice.lower() not in BUILT_IN)


def _by_key(setting: Any, keys: list[str], images: set[str]) -> dict[str, Any]:
    """A choice for every key. A single choice applies to the images, and a layer list to vectors if none."""
    if isinstance(setting, Mapping):
        for key in setting.keys() - set(keys):
            raise InputError(f"encoder: the policy sees no key {key!r}.{suggestion(str(key), keys)}")
        choices = {key: setting.get(key, "auto") for key in keys}
    else:
        choices = {key: setting if key in images or not images else "auto" for key in keys}
    for key, choice in choices.items():
        if isinstance(choice, str) and not _is_custom(choice):
            choice = choice.lower()
            choices[key] = ("small" if key in images else "mlp") if choice == "auto" else choice
            if choice in CNNS and key not in images:
                subject = f"{key!r}" if key else "the observation"
                raise InputError(f"The {choice} encoder needs an image, and {subject} is none.")
            if choice == RANGES and key in images:
                raise InputError(f"The {RANGES} encoder takes no image. Set image_layout=flat, or choose another.")
        elif not isinstance(choice, str | type | list | tuple):
            raise InputError(
                f"encoder should be one of {', '.join(BUILT_IN)}, a list of layers or a module class "
                f"(not an instance), and is {choice!r:.80}."
            )
    return choices


def _import(path: str) -> Any:
    module, separator, name = path.rpartition(":" if ":" in path else ".")
    if not separator:
        raise InputError(f"Unknown encoder {path!r}.{suggestion(path, BUILT_IN)}")
    try:
        found: Any = sys.modules.get(module) or import_module(module)
        for attribute in name.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import the encoder {path}: {error}. From Python, pass the class itself as encoder=."
        ) from None
    return found

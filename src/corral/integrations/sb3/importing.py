"""Turns a saved SB3 model into a Corral policy with the same actions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from corral.algorithms.registry import build_policy
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Layout, Space, describe
from corral.envs.make import make
from corral.envs.normalizers import Replaced, without_normalizers
from corral.integrations.sb3.files import SavedModel, SavedNormalizer, read_model, read_normalizer
from corral.integrations.sb3.inert_pickle import StandIn
from corral.integrations.sb3.inputs import find_routes
from corral.integrations.sb3.off_policy_weights import DQNWeights, SACWeights, TD3Weights, TQCWeights
from corral.integrations.sb3.statistics import find_statistics
from corral.integrations.sb3.weights import ActorCriticWeights, Weights
from corral.integrations.zoo.entry import is_sb3_image
from corral.nn.mlp import ACTIVATIONS
from corral.nn.observations import check_spaces
from corral.nn.origins import origins_for
from corral.nn.policy import Policy
from corral.nn.statistics import EPSILON
from corral.nn.torch_rng import seeded_torch
from corral.runs.config import Config
from corral.runs.storage import stored_config, trust
from corral.runs.storage.policy_file import write_policy

_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_WEIGHTS: dict[str, Callable[[Mapping[str, Tensor]], Weights]] = {
    "ppo": ActorCriticWeights,
    "dqn": DQNWeights,
    "sac": SACWeights,
    "td3": TD3Weights,
    "tqc": TQCWeights,
}


def import_sb3(
    model: str | Path,
    out: str | Path | None = None,
    *,
    vecnormalize: str | Path | None = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    frame_stack: int | None = None,
) -> Policy:
    """The policy of a PPO, A2C, RecurrentPPO, DQN, SAC, TD3, DDPG or TQC zip. It is also written to `out`, if given.

    Args:
        model: The zip.
        out: The policy file to write.
        vecnormalize: The file of the model's `VecNormalize`. By default it is looked for beside the zip;
            "none" says that observations were not normalised.
        env: An env to check the model against, which the policy records for evaluation.
        env_kwargs: That env's arguments.
        wrappers: That env's wrappers.
        frame_stack: The count of `VecFrameStack`, which the zip does not record. By default it follows from `env` or
            `vecnormalize`. With neither, the policy takes stacked observations, as SB3's `predict` does.
    """
    path = Path(model).expanduser()
    if not path.exists() and Path(f"{path}.zip").exists():  # SB3 adds the suffix by itself
        path = Path(f"{path}.zip")
    saved = read_model(path)
    statistics = find_statistics(path, saved) if vecnormalize is None else None
    if vecnormalize is not None and str(vecnormalize).lower() != "none":
        statistics = Path(vecnormalize).expanduser()
    target = None if out is None else Path(out).expanduser()
    if target and target.resolve() in (path.resolve(), statistics and statistics.resolve()):
        raise InputError(f"{target} is a file to be imported. Choose another name for the policy.")
    if env is None and (env_kwargs or wrappers):
        raise InputError("Arguments and wrappers for an env need the env itself. Name it with --env.")
    recipe = {"env": env, "env_kwargs": dict(env_kwargs or {}), "wrappers": list(wrappers)}
    config = Config.parse({**recipe, "frame_stack": 1 if frame_stack is None else frame_stack})

    normalizer = read_normalizer(statistics) if statistics else None
    if env is None:
        # Statistics that were taken after stacking say nothing about the env's own space.
        is_unstacked = normalizer and not _same_shapes(normalizer.observation_space, saved.observation_space)
        given = normalizer.observation_space if normalizer and is_unstacked else None
        policy = _convert(saved, normalizer, given, frame_stack)
    else:
        with make(env, env_kwargs=env_kwargs, wrappers=[*wrappers, without_normalizers], backend="inline") as envs:
            given, actions = envs.single_observation_space, envs.single_action_space
            if Replaced.of(envs).observations and not normalizer:
                raise InputError(
                    f"{envs.name} normalises its observations by running statistics, and the zip does not hold those "
                    "that the model learned with. Pass a saved VecNormalize with --vecnormalize."
                )
        policy = _convert(saved, normalizer, given, frame_stack)
        check_spaces(policy.preprocessor, policy.coding.layout, given, actions)
        data = stored_config.to_data(config)
        policy.env, policy.trusted = {name: data[name] for name in stored_config.RECIPE}, True
        if target:
            trust.remember(data)
    if target:
        write_policy(target, policy)
    return policy


def _same_shapes(first: Space, second: Space) -> bool:
    shapes = [{leaf.name: leaf.shape for leaf in Layout(space).leaves} for space in (first, second)]
    return shapes[0] == shapes[1]


def _convert(
    saved: SavedModel, normalizer: SavedNormalizer | None, given: Space | None, frame_stack: int | None
) -> Policy:
    weights = _WEIGHTS[saved.algo](saved.weights)
    activation, seen = _check_options(saved), saved.observation_space
    leaves = Layout(seen).leaves
    cnns = {leaf.name for leaf in leaves if f"{weights.extractor(leaf.name)}cnn.0.weight" in weights.left}
    scales = saved.options.get("normalize_images", True)
    scaled = {leaf.name for leaf in leaves if scales and is_sb3_image(leaf.space)}
    if any(len(leaf.shape) != 3 for leaf in leaves if leaf.name in cnns):
        raise InputError(f"The model has a CNN, and observes {describe(seen)}.")
    routes = find_routes(seen, cnns | scaled, given, frame_stack)
    raw = [(key, route.space) for key, route in routes.items()]
    space = spaces.Dict(raw) if isinstance(seen, spaces.Dict) else raw[0][1]

    parts = bool(normalizer and normalizer.moments), bool(normalizer and normalizer.scales_rewards)
    settings = {
        **weights.architecture(cnns),
        "algo": saved.algo,
        "activation": activation,
        "encoder": "nature" if cnns else "mlp",
        "image_layout": {key: route.layout for key, route in routes.items()},
        "frame_stack": next(iter(routes.values())).stack,
        "normalize": {(True, False): "obs", (False, True): "reward"}.get(parts, parts[0]),
        "replace_normalizers": parts[0],
        "clip_obs": normalizer.clip if normalizer else 10.0,
        "action_mask": "none",
        "scale_actions": False,
        "use_sde": saved.use_sde,
        "use_expln": bool(saved.options.get("use_expln")),
        "sde_sample_freq": saved.sde_sample_freq,
    }
    with seeded_torch(0), torch.no_grad():
        with torch.device("meta"):  # so that a small file cannot make us allocate
            outline = build_policy(space, saved.action_space, settings)
        if sum(map(Tensor.numel, outline.parameters())) > 2 * sum(map(Tensor.numel, saved.weights.values())):
            raise InputError("The model's weights are too few for its spaces.")
        policy = build_policy(space, saved.action_space, settings)
        weights.fill(policy, routes)
        if saved.algo == "dqn":
            policy.network.get_buffer("exploration_rate").fill_(saved.exploration_rate)
    for image in policy.preprocessor.images:
        if (image.shift, image.scale) != (0, 1 / 255 if image.leaf.name in scaled else 1):
            raise InputError(f"Corral scales the image {describe(image.leaf.space)} to [0, 1], and the model does not.")
    if normalizer and normalizer.moments:
        _set_statistics(policy, normalizer)
    if cnns and saved.algo == "ppo" and not saved.options.get("share_features_extractor", True):
        notice("The model's critic has a CNN of its own, which is left out. The actions are the same.")
    policy.steps = saved.steps
    return policy


def _check_options(saved: SavedModel) -> str:
    """Refuse what changes the actions and cannot be seen in the weights. Returns the activation."""
    options = saved.options
    if saved.use_sde and options.get("clip_mean", 2) != 2:
        raise InputError("The model has a clip_mean other than 2, which is all that Corral's SAC has.")
    if options.get("squash_output"):
        raise InputError("The model has squash_output=True, and Corral's policies clip their actions.")
    extractor = options.get("features_extractor_class")
    if extractor and _class_name(extractor, "stable_baselines3.") not in _EXTRACTORS:
        name = _class_name(extractor, "")
        raise InputError(f"The model's features_extractor_class is {name}, which is code of its own.")
    activation = options.get("activation_fn", StandIn("torch.nn.Tanh" if saved.algo == "ppo" else "torch.nn.ReLU"))
    if (name := _class_name(activation, "torch.nn.").lower()) not in ACTIVATIONS:
        raise InputError(
            f"The model's activation_fn is {_class_name(activation, '')}. Corral has {', '.join(ACTIVATIONS)}."
        )
    return name


def _class_name(value: Any, package: str) -> str:
    is_named = isinstance(value, StandIn) and value.arguments is None and value.name.startswith(package)
    return value.short_name if is_named else "a custom one"


def _set_statistics(policy: Policy, normalizer: SavedNormalizer) -> None:
    preprocessor = policy.preprocessor
    boxes = [vector for vector in preprocessor.vectors if isinstance(vector.leaf.space, spaces.Box)]
    if differing := normalizer.moments.keys() ^ {vector.leaf.name for vector in boxes}:
        raise InputError(
            f"VecNormalize treats {min(differing) or 'the observation'} otherwise than Corral can: "
            "Corral normalises every Box that is no image, and no image."
        )
    for vector in boxes:
        moments = normalizer.moments[vector.leaf.name]
        if moments.mean.shape != vector.leaf.shape:
            raise InputError(
                f"VecNormalize has statistics of shape {moments.mean.shape} for an observation of "
                f"{vector.leaf.shape}. If it came after VecFrameStack, import without --env and "
                "--frame-stack, and give the policy stacked observations."
            )
        mean, variance, columns = moments.mean.ravel(), moments.variance.ravel(), vector.columns
        if vector in preprocessor.wide_vectors:
            origins = origins_for(mean if vector.leaf.dtype.kind == "f" else mean.round(), np.sqrt(variance))
            preprocessor.origins[columns], mean = torch.tensor(origins), mean - origins
        epsilon = np.minimum(variance, EPSILON)  # Corral adds it again
        preprocessor.moments.mean[columns] = torch.tensor(mean)
        preprocessor.moments.variance[columns] = torch.tensor(variance - epsilon)
        preprocessor.moments.epsilon[columns] = torch.tensor(epsilon)
        preprocessor.moments.count.fill_(moments.count)

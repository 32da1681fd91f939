"""From an env's observation to the network's inputs, in two stages with storage between them.

Before storage come the stateless steps, which give *frames*: one float32 matrix that holds every vector
key, then one array for each image. After storage come stacking, scaling and normalisation.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Array, Layout, Leaf, Space
from corral.kernels.sequences import Call, Job
from corral.kernels.statistics import fill_normalization
from corral.nn.images import MAX_VALUES, ImageInput, detect_layout
from corral.nn.origins import add_origins, choose_origins, is_wide, subtract_origins
from corral.nn.settings import PolicySettings
from corral.nn.statistics import RobustMoments, RunningMoments

MASK_KEY = "action_mask"
MAX_COLUMNS = 2**22


class VectorInput(nn.Module):
    """One key that is no image: some columns of the vector frame. Discrete values are one-hot."""

    offsets: Tensor

    def __init__(self, leaf: Leaf, start: int) -> None:
        super().__init__()
        self.leaf, self.start = leaf, start
        self.one_hot = isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
        self.width = leaf.size
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec)
            self.width = sum(sizes.tolist())
            self.lowest = np.ravel(leaf.space.start).astype(np.int64)
            self.sizes = sizes.astype(np.int64)
            self.hot_offsets = np.cumsum(self.sizes) - self.sizes - self.lowest
            self.register_buffer("offsets", torch.tensor(self.hot_offsets), persistent=False)
        self.columns = slice(start, start + self.width)
        if self.columns.stop > MAX_COLUMNS:
            raise InputError(f"The observation needs more than the limit of {MAX_COLUMNS:,} inputs.")

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(-1, self.leaf.size)
        if not self.one_hot:
            return values.float()
        hot = torch.zeros(values.shape[0], self.width, device=values.device)
        return hot.scatter(1, values.long() + self.offsets, 1.0)

    def outside(self, values: Array) -> Array:
        """The rows that hold a discrete value which the space does not."""
        ranks = values.reshape(len(values), -1) - self.lowest
        return np.flatnonzero(((ranks < 0) | (ranks >= self.sizes)).any(axis=1))


class Preprocessor(nn.Module):
    normalized: Tensor
    origins: Tensor
    recency: Tensor

    def __init__(self, space: Space, settings: PolicySettings) -> None:
        super().__init__()
        self.layout, self.stack, self.clip = Layout(space), settings.frame_stack, settings.clip_obs
        self.mask_leaf = _find_mask(self.layout, settings.action_mask)
        for_critic = _choose(self.layout, settings.critic_obs_keys, self.mask_leaf) if settings.critic_obs_keys else []
        for_actor = _choose(self.layout, settings.obs_keys, self.mask_leaf)
        self.actor_leaves = [leaf for leaf in for_actor if settings.obs_keys or leaf not in for_critic]
        if not self.actor_leaves:
            raise InputError("critic_obs_keys leaves nothing for the actor to see. Name the actor's keys in obs_keys.")
        self.critic_leaves = [leaf for leaf in for_critic if leaf not in self.actor_leaves]  # the critic's alone
        self.leaves = [leaf for leaf in self.layout.leaves if leaf in for_actor or leaf in for_critic]
        self.used_leaves = self.actor_leaves + ([self.mask_leaf] if self.mask_leaf else [])  # all that acting needs
        if isinstance(settings.image_layout, dict):
            _choose(self.layout, list(settings.image_layout), None)
        self.vectors: list[VectorInput] = []
        self.images: list[ImageInput] = []
        self.columns = 0
        for leaf in self.leaves:
            layout = detect_layout(leaf, settings)
            if layout == "flat":
                self.vectors.append(VectorInput(leaf, self.columns))
                self.columns += self.vectors[-1].width
            else:
                self.images.append(ImageInput(leaf, layout, settings))
        if not self.images and (settings.resize or settings.grayscale):
            raise InputError("resize and grayscale need an image, and the observation has none.")
        if self.stack * sum(math.prod(shape) for shape, _ in self.frame_types) > MAX_VALUES:
            raise InputError(
                f"The policy would see more than the limit of {MAX_VALUES:,} values. Resize or stack less."
            )
        self.parts = nn.ModuleList([*self.vectors, *self.images])

        normalized = np.zeros(self.columns, bool)
        self._ranges = [vector for vector in self.vectors if settings.holds_ranges(vector.leaf.name)]
        for vector in self.vectors:
            is_box = isinstance(vector.leaf.space, spaces.Box)
            normalized[vector.columns] = is_box and settings.normalizes_observations and vector not in self._ranges
        self.normalizes = bool(normalized.any())
        self.moments = RobustMoments(self.columns)
        # The normalised keys whose type is wider than float32. Only their columns have origins other than 0.
        self.wide_vectors = [v for v in self.vectors if normalized[v.start] and is_wide(v.leaf.dtype)]
        self.register_buffer("origins", torch.zeros(self.columns, dtype=torch.float64))
        self.register_load_state_dict_post_hook(Preprocessor._drop_unused_origins)  # type: ignore[no-untyped-call]
        self._arrays: tuple[Array, ...] = ()
        self._is_normalized = normalized
        self.register_buffer("normalized", torch.tensor(normalized), persistent=False)
        self.register_buffer("recency", torch.arange(self.stack - 1, -1, -1), persistent=False)

    def _drop_unused_origins(self, _: object) -> None:
        """With `init_from`, a float32 key may inherit the statistics of a float64 one."""
        for vector in self.vectors:
            if vector not in self.wide_vectors:
                self.moments.mean[vector.columns] += self.origins[vector.columns]
                self.origins[vector.columns] = 0

    @property
    def frame_types(self) -> list[tuple[tuple[int, ...], np.dtype[np.generic]]]:
        return [
            ((self.columns,), np.dtype(np.float32)),
            *((image.shape, image.dtype) for image in self.images),
        ]

    @property
    def input_spaces(self) -> dict[str, spaces.Box]:
        """What encoders see, by key. Images are (channels, height, width)."""
        found = {}
        for vector in self.vectors:
            shape: tuple[int, ...] = (self.stack * vector.width,)
            if len(vector.leaf.shape) > 1 and not vector.one_hot:
                shape = (self.stack * vector.leaf.shape[0], *vector.leaf.shape[1:])
            found[vector.leaf.name] = spaces.Box(-np.inf, np.inf, shape)
        for image in self.images:
            low, high = (-image.limit, image.limit) if image.moments else (0, 1)
            found[image.leaf.name] = spaces.Box(low, high, (self.stack * image.shape[2], *image.size))
        return {leaf.name: found[leaf.name] for leaf in self.leaves}

    def to_frames(self, observation: dict[str, Tensor]) -> list[Tensor]:
        """The stateless stage, on a batch of each leaf by name. A key for the critic alone may be left out."""
        seen = observation[self.actor_leaves[0].name]

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(seen.shape[0], *shape, device=seen.device)

        def columns_of(vector: VectorInput) -> Tensor:
            if (values := observation.get(vector.leaf.name)) is None:
                return zeros(vector.width)
            if vector in self.wide_vectors:
                return subtract_origins(values.reshape(-1, vector.width), self.origins[vector.columns])
            return vector.forward(values)

        def frame_of(image: ImageInput) -> Tensor:
            if (values := observation.get(image.leaf.name)) is None:
                return zeros(*image.shape).to(torch.uint8 if image.dtype == np.uint8 else torch.float32)
            return image.forward(values)

        columns = torch.cat(list(map(columns_of, self.vectors)), dim=1) if self.vectors else zeros(0)
        return [columns, *map(frame_of, self.images)]

    def raw_values(self, vector: VectorInput, frames: Array) -> Array:
        """One key of vector frames (rows, columns), as the env gave it but for float32's rounding."""
        values = frames[:, vector.columns]
        if vector.one_hot:
            values = values.nonzero()[1].reshape(len(frames), -1) - vector.hot_offsets
        elif vector in self.wide_vectors:
            values = add_origins(values, self.origins[vector.columns].cpu().numpy(), vector.leaf.dtype)
        return values.reshape(len(frames), *vector.leaf.shape).astype(vector.leaf.dtype)

    def start_from_raw(self, observations: Any, valid: Array) -> None:
        """Choose the origins by a run's first raw observations (steps, envs, ...), and add those to the statistics."""
        if not valid.any():
            return
        values = {leaf.name: leaf.pick(observations)[valid] for leaf in self.leaves}
        for vector in self.wide_vectors:
            # Hindsight copies achieved goals over desired ones in the frames, so the two share their origins.
            own = values[vector.leaf.name]
            shared = values.get(vector.leaf.name.replace("desired_goal", "achieved_goal"), own)
            rows = (shared if shared.shape == own.shape else own).reshape(len(own), -1)
            self.origins[vector.columns] = torch.from_numpy(choose_origins(rows)).to(self.origins.device)
        frames = self.to_frames({name: torch.from_numpy(part).to(self.origins.device) for name, part in values.items()})
        self.observe([part.contiguous().cpu().numpy() for part in frames], valid[valid])

    @property
    def lacks_statistics(self) -> bool:
        return any(not moments.count for _, moments in self._statistics())

    def weigh_statistics(self, steps: int) -> None:
        """Let those so far count as if they came from at least that many steps."""
        for _, moments in self._statistics():
            moments.count.clamp_(min=steps)

    def _statistics(self) -> list[tuple[int, RunningMoments]]:
        by_frame = [self.moments if self.normalizes else None, *(image.moments for image in self.images)]
        return [(index, moments) for index, moments in enumerate(by_frame) if moments]

    def observe(self, frames: Sequence[Array], valid: Array) -> None:
        """Add frames of (steps, envs, ...) to the running statistics."""
        for index, moments in self._statistics():
            moments.observe(frames[index], valid)

    def observing_jobs(self, frames: Sequence[Array], valid: Array) -> list[Job]:
        """`observe`, for contiguous arrays whose contents change."""
        if self.images or not self.origins.is_cpu:
            return [functools.partial(self.observe, frames, valid)]
        return [self.moments.observing(frames[0], valid)] if self.normalizes else []

    def normalization(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, scale and limit of each column. Those that are not normalised get 0, 1 and infinity."""
        return (
            torch.where(self.normalized, self.moments.mean.float(), 0.0),
            torch.where(self.normalized, self.moments.scale().float(), 1.0),
            torch.where(self.normalized, self.clip, torch.inf),
        )

    def normalization_arrays(self) -> tuple[Array, ...]:
        """The same for the kernels, which ask before every rollout and every update. It reuses the arrays."""
        for job in self.normalization_jobs():
            job()
        return self._arrays

    def normalization_jobs(self) -> list[Job]:
        """Those that bring the arrays of `normalization_arrays` up to date."""
        self._arrays = self._arrays or tuple(part.numpy() for part in self.normalization())
        if not self.normalizes:
            return []
        statistics = self.moments.mean.numpy(), self.moments.variance.numpy(), self.moments.epsilon.numpy()
        return [Call(fill_normalization, (*self._arrays[:2], *statistics, self._is_normalized))]

    def to_inputs(self, stacks: Sequence[Tensor], ages: Tensor | None) -> dict[str, Tensor]:
        """The stage after storage. Stacks are (batch, stack, ...), oldest first.

        `ages` counts each row's steps since its episode began; frames from before that become zeros.
        """
        present = self.recency <= ages[:, None] if self.stack > 1 and ages is not None else None
        inputs = self.vector_inputs(stacks[0], present, self.normalization()) if self.vectors else {}
        for image, stack in zip(self.images, stacks[1:], strict=True):
            inputs[image.leaf.name] = image.to_input(stack, present)
        return inputs

    def vector_inputs(
        self, stacks: Tensor, present: Tensor | None, normalization: tuple[Tensor, Tensor, Tensor]
    ) -> dict[str, Tensor]:
        if self.normalizes:
            mean, scale, limit = normalization
            stacks = torch.clamp((stacks - mean) * scale, -limit, limit)
        if present is not None:
            stacks = torch.where(present[:, :, None], stacks, 0.0)
        return {vector.leaf.name: stacks[:, :, vector.columns].flatten(1) for vector in self.vectors}

    def describe(self) -> list[str]:
        steps = {image.leaf.name: image.describe() for image in self.images}
        for vector in self.vectors:
            plain = "distances, as their inverses" if vector in self._ranges else "as it is"
            if self._is_normalized[vector.start]:
                plain = f"normalised, clipped to ±{self.clip:g}"
            steps[vector.leaf.name] = f"{vector.width} one-hot inputs" if vector.one_hot else plain
        for leaf in self.critic_leaves:
            steps[leaf.name] += ", for the critic only"
        lines = [f"{leaf.name}: {steps[leaf.name]}".removeprefix(": ") for leaf in self.leaves]
        if self.stack > 1:
            lines.append(f"the last {self.stack} frames, stacked")
        return lines + ([f"{self.mask_leaf.name}: masks the actions"] if self.mask_leaf else [])


def _find_mask(layout: Layout, setting: str) -> Leaf | None:
    by_name = {leaf.name: leaf for leaf in layout.leaves}
    if setting in ("auto", "none"):
        return by_name.get(MASK_KEY) if setting == "auto" else None
    name = MASK_KEY if setting == "env" else setting
    if name not in by_name:
        raise InputError(f"action_mask: the observation has no key {name!r}.{suggestion(name, by_name)}")
    return by_name[name]


def _choose(layout: Layout, keys: list[str] | None, mask: Leaf | None) -> list[Leaf]:
    def under(key: str) -> list[Leaf]:
        return [leaf for leaf in layout.leaves if leaf.name == key or leaf.name.startswith(f"{key}.")]

    names = [leaf.name for leaf in layout.leaves]
    if len(set(names)) < len(names):
        raise InputError(f"Two keys of the observation have the same dotted name: {names}.")
    for key in keys or []:
        if not under(key):
            hint = suggestion(key, names) or (f" It has {', '.join(names)}." if layout.nested else "")
            raise InputError(f"The observation has no key {key!r}.{hint}")
    wanted = set(names) if keys is None else {leaf.name for key in keys for leaf in under(key)}
    chosen = [leaf for leaf in layout.leaves if leaf.name in wanted and leaf is not mask and leaf.size]
    if not chosen:
        raise InputError("No part of the observation is left for the policy to see.")
    return chosen

"""Finds out whether an array is an image and how it is laid out, and turns it into stored frames."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.spaces import Leaf, describe
from corral.nn.settings import ImageLayout, PolicySettings
from corral.nn.statistics import RobustMoments, RunningMoments

MAX_VALUES = 2**25  # in the inputs for one observation, and in the matrix that resizes an image
_NOISE_FLOOR = 0.03  # of the pixel range; a pixel that never changed is not blown up when it does
_LARGEST_SCALED, _LARGEST_UNSCALED = 1e3, 1e6  # for a float pixel, so that a stray one cannot overflow a gradient
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


def detect_layout(leaf: Leaf, settings: PolicySettings) -> ImageLayout:
    """`channels_first`, `channels_last` or `flat`: as the user says, or as the shape leaves no doubt."""
    given = settings.image_layout
    layout = given.get(leaf.name, "auto") if isinstance(given, dict) else given
    if not isinstance(leaf.space, spaces.Box) or not 2 <= len(leaf.shape) <= 4:
        return "flat"
    is_bytes = leaf.dtype == np.uint8
    if len(leaf.shape) == 2:
        named = isinstance(given, dict) and layout != "auto"
        is_image = named or min(leaf.shape) >= (8 if is_bytes else 32)
        return "channels_first" if is_image and layout != "flat" else "flat"
    if layout != "auto":
        return layout
    first, middle, last = leaf.shape[-3:]
    if _is_grid(leaf, settings) and first == middle >= last and middle >= 8:  # also with as many channels as rows
        return "channels_last"
    smallest = 8 if is_bytes or _is_grid(leaf, settings) else 16
    if first < min(middle, last) >= smallest:
        return "channels_first"
    if last < min(first, middle) >= smallest:
        return "channels_last"
    if not is_bytes or max(first, middle, last) < smallest or settings.encoder == "mlp":
        return "flat"
    subject = f"The observation {leaf.name!r}" if leaf.name else "The observation"
    raise InputError(
        f"{subject} is {describe(leaf.space)}, and its layout is ambiguous. "
        "Set image_layout to channels_first, channels_last, or flat if it is no image."
    )


def _is_grid(leaf: Leaf, settings: PolicySettings) -> bool:
    """Whether it holds only 0 and 1, as a board with a channel for each kind of piece does, and may get a CNN."""
    space, encoder = leaf.space, settings.encoder
    if isinstance(encoder, Mapping):
        encoder = encoder.get(leaf.name, "auto")
    if not (settings.grid_images and isinstance(space, spaces.Box) and leaf.size and leaf.dtype.kind in "bi"):
        return False
    is_cnn = isinstance(encoder, str) and encoder.lower() in ("auto", "small", "impala", "nature")
    return is_cnn and (space.low.min(), space.high.max()) == (0, 1)


class ImageInput(nn.Module):
    """One image key. A stored frame is (height, width, channels), as bytes if the env's values fit them."""

    def __init__(self, leaf: Leaf, layout: ImageLayout, settings: PolicySettings) -> None:
        super().__init__()
        assert isinstance(leaf.space, spaces.Box)
        self.leaf, self.channels_first = leaf, layout == "channels_first"
        picture = leaf.shape[-3:] if len(leaf.shape) > 2 else (1, *leaf.shape)
        self.picture = picture
        self.pictures = leaf.size // math.prod(picture)  # more than one where the env stacks frames
        channels, *size = picture if self.channels_first else (picture[2], *picture[:2])
        # Four channels are RGBA where they come last, and a stack of grey frames where they come first.
        self.greys = settings.grayscale and (channels == 3 or (channels == 4 and not self.channels_first))
        self.source_size = tuple(size)
        self.size = settings.resize or self.source_size
        self.shape = (*self.size, self.pictures * (1 if self.greys else channels))
        fits_bytes = leaf.dtype == np.uint8 or (_is_grid(leaf, settings) and self.only_moves_bytes)
        self.dtype = np.dtype(np.uint8 if fits_bytes else np.float32)
        resizing = [old * new for old, new in zip(size, self.size, strict=True) if self.size != self.source_size]
        if max([math.prod(self.shape), *resizing]) > MAX_VALUES:
            raise InputError(f"An image of {self.size[0]}x{self.size[1]} is over the limit of {MAX_VALUES:,} values.")

        low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
        bounded = 0 < high - low < 1e9
        self.shift, self.scale = (low, 1 / (high - low)) if bounded else (0.0, 1.0)
        self.moments: RunningMoments | None = None
        self.limit = math.inf if fits_bytes else _LARGEST_SCALED if bounded else _LARGEST_UNSCALED
        if settings.normalize_images:
            self.moments = (RunningMoments if fits_bytes else RobustMoments)(math.prod(self.shape))
            self.limit = settings.clip_obs
        if self.size != self.source_size:
            for name, old, new in zip(("rows", "columns"), self.source_size, self.size, strict=True):
                self.register_buffer(name, _area_weights(old, new), persistent=False)

    @property
    def only_moves_bytes(self) -> bool:
        return not self.greys and self.size == self.source_size

    def forward(self, images: Tensor) -> Tensor:
        """From a batch as the env gave it to stored frames."""
        images = images.reshape(-1, self.pictures, *self.picture)
        if not self.channels_first:
            images = images.permute(0, 1, 4, 2, 3)
        if not self.only_moves_bytes:
            images = images.float()
            if self.greys:
                red, green, blue = (images[:, :, index : index + 1] for index in range(3))
                images = _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue
            if self.size != self.source_size:
                images = self.get_buffer("rows") @ images @ self.get_buffer("columns").T
            if self.dtype == np.uint8:
                images = images.round()
        frames = images.permute(0, 3, 4, 1, 2).reshape(-1, *self.shape)
        return frames.to(torch.uint8 if self.dtype == np.uint8 else torch.float32)

    def normalization(self) -> tuple[Tensor, Tensor]:
        """The shift and the scale of each value of a frame."""
        if self.moments is None:
            return torch.full(self.shape, self.shift), torch.full(self.shape, self.scale)
        scale = (self.moments.variance + (_NOISE_FLOOR / self.scale) ** 2).rsqrt()
        return self.moments.mean.float().view(self.shape), scale.float().view(self.shape)

    def to_input(self, stacks: Tensor, present: Tensor | None) -> Tensor:
        """From (batch, stack, height, width, channels) to scaled floats, in channels-last memory."""
        stacks = stacks.permute(0, 2, 3, 1, 4).to(torch.float32, memory_format=torch.contiguous_format)
        if self.moments:
            shift, scale = self.normalization()
            stacks = (stacks - shift[:, :, None]) * scale[:, :, None]
        else:
            stacks = (stacks - self.shift if self.shift else stacks) * self.scale
        if self.limit < math.inf:
            stacks = stacks.clamp(-self.limit, self.limit)
        if present is not None:
            stacks = stacks * present[:, None, None, :, None]
        return stacks.flatten(3).permute(0, 3, 1, 2)

    def describe(self) -> str:
        order = "channels first" if self.channels_first else "channels last"
        steps = [f"image, {order}" if len(self.leaf.shape) > 2 else "grey image"]
        if self.pictures > 1:
            steps.append(f"{self.pictures} stacked by the env")
        if self.greys:
            steps.append("to grey")
        if self.size != self.source_size:
            steps.append(f"resized to {self.size[0]}x{self.size[1]}")
        if self.moments or self.scale != 1:
            steps.append("each pixel normalised" if self.moments else "scaled to [0, 1]")
        return ", ".join(steps)


def _area_weights(old: int, new: int) -> Tensor:
    """(new, old): how much of each old pixel a new one covers. As a product, a resize exports exactly."""
    edges = torch.arange(new + 1, dtype=torch.float64) * (old / new)
    pixels = torch.arange(old, dtype=torch.float64)
    overlap = torch.minimum(edges[1:, None], pixels + 1) - torch.maximum(edges[:-1, None], pixels)
    return (overlap.clamp(min=0) * (new / old)).float()

"""Works out how an env's observations were stacked and turned on their way to an SB3 network."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout, Leaf, Space, describe
from corral.nn.settings import ImageLayout


@dataclass(frozen=True)
class InputRoute:
    """One key's way from the env to the network."""

    space: Space  # as the env gives it
    stack: int
    layout: ImageLayout
    columns: Array | None = None  # for each of Corral's inputs the position of SB3's, where they differ


def find_routes(seen: Space, images: set[str], given: Space | None, frame_stack: int | None) -> dict[str, InputRoute]:
    """`seen` is the network's space, and `given` the env's where that is known."""
    leaves = Layout(seen).leaves
    if given is None:
        raw = {leaf.name: _unstacked(leaf, leaf.name in images, frame_stack or 1) for leaf in leaves}
    else:
        raw = {leaf.name: leaf for leaf in Layout(given).leaves}
    routes = {}
    for leaf in leaves:
        find = _image_route if leaf.name in images else _vector_route
        if leaf.name in raw and (route := find(leaf, raw[leaf.name])):
            routes[leaf.name] = route
    stacks = {route.stack for route in routes.values()} | ({frame_stack} if frame_stack else set())
    if len(routes) < len(leaves) or len(stacks) > 1:
        source = describe(given) if given else "anything"
        raise InputError(
            f"The model observes {describe(seen)}, which is not {source}"
            f"{f' in a stack of {frame_stack}' if frame_stack else ' or a stack of it'}."
        )
    return routes


def _unstacked(leaf: Leaf, image: bool, stack: int) -> Leaf:
    if stack == 1 or not isinstance(leaf.space, spaces.Box) or not leaf.shape:
        return leaf
    every = np.s_[::stack] if image else np.s_[..., ::stack]  # VecFrameStack repeats each bound
    return Leaf(leaf.path, spaces.Box(leaf.space.low[every], leaf.space.high[every], dtype=leaf.dtype.type))


def _image_route(seen: Leaf, raw: Leaf) -> InputRoute | None:
    channels, *size = seen.shape
    shape = list(raw.shape) if len(raw.shape) != 2 else [1, *raw.shape]
    if len(shape) != 3 or (seen.dtype == np.uint8) != (raw.dtype == np.uint8):
        return None
    if shape[1:] == size and channels % shape[0] == 0:
        return InputRoute(raw.space, channels // shape[0], "channels_first")
    if shape[:2] == size and channels % shape[2] == 0:
        return InputRoute(raw.space, channels // shape[2], "channels_last")
    return None


def _vector_route(seen: Leaf, raw: Leaf) -> InputRoute | None:
    if not (isinstance(seen.space, spaces.Box) and isinstance(raw.space, spaces.Box)):
        alike = describe(seen.space) == describe(raw.space) or seen.space == raw.space
        return InputRoute(raw.space, 1, "flat") if alike else None
    stack = seen.size // max(raw.size, 1)
    if seen.shape == raw.shape:
        return InputRoute(raw.space, 1, "flat")
    if raw.shape and seen.shape == (*raw.shape[:-1], stack * raw.shape[-1]):
        columns = np.arange(seen.size).reshape(-1, stack, raw.shape[-1]).swapaxes(0, 1).ravel()
        return InputRoute(raw.space, stack, "flat", columns)
    if raw.shape and seen.shape == (stack * raw.shape[0], *raw.shape[1:]):
        return InputRoute(raw.space, stack, "flat")
    return None

"""Checks that observations and spaces from outside are the ones that a policy was made for."""

from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout, Leaf, Space, describe
from corral.nn.images import ImageInput
from corral.nn.preprocessing import Preprocessor
from corral.nn.statistics import FLOAT32_MAX


def _other_order(image: ImageInput) -> tuple[int, ...] | None:
    """The shape of the same image with its channels at the other end."""
    if len(image.leaf.shape) < 3:
        return None
    *stack, first, middle, last = image.leaf.shape
    return (*stack, middle, last, first) if image.channels_first else (*stack, last, first, middle)


def other_channel_order(image: ImageInput, array: Array) -> Array:
    """A view of images that came in that other shape, in the policy's."""
    return np.moveaxis(array, -1, -3) if image.channels_first else np.moveaxis(array, -3, -1)


def read_observation(preprocessor: Preprocessor, observation: Any) -> tuple[dict[str, Array], int, bool]:
    """A checked batch of each leaf that the policy uses, the batch size, and whether it was one observation."""
    images = {image.leaf.name: image for image in preprocessor.images}
    wide = {vector.leaf.name for vector in preprocessor.wide_vectors}
    arrays, batch_shapes = {}, set()
    for leaf in preprocessor.used_leaves:
        subject = f"The observation's {leaf.name!r}" if leaf.name else "The observation"
        try:
            array = np.asarray(leaf.pick(observation))
            if array.dtype.kind not in "biuf":
                raise TypeError
        except (LookupError, TypeError, ValueError):
            expected = describe(preprocessor.layout.space)
            raise InputError(f"{subject} is missing or holds no numbers. The policy takes {expected}.") from None
        if array.ndim < len(leaf.shape) and array.squeeze().shape == tuple(size for size in leaf.shape if size != 1):
            array = array.reshape(leaf.shape)  # as the engine does in training, such as for a number in a Box of (1,)
        extra = array.ndim - len(leaf.shape)
        image = images.get(leaf.name)
        if image and array.shape[extra:] != leaf.shape and array.shape[extra:] == _other_order(image):
            array = other_channel_order(image, array)
        if extra not in (0, 1) or array.shape[extra:] != leaf.shape:
            raise InputError(f"{subject} has shape {array.shape}. The policy takes {leaf.shape}, or a batch.")
        batch_shapes.add(array.shape[:extra])
        if problem := _misreading(leaf, array, image, leaf.name in wide):
            raise InputError(f"{subject} {problem}.")
        dtype: type[np.generic] = np.float32 if isinstance(leaf.space, spaces.Box) else np.int64
        if array.dtype == np.uint8:
            dtype = np.uint8
        elif leaf.name in wide:
            dtype = np.int64 if array.dtype == np.int64 == leaf.dtype else np.float64
        arrays[leaf.name] = np.array(array.reshape(-1, *leaf.shape), dtype, order="C")
    if len(batch_shapes) > 1:
        raise InputError("The observation's keys have different batch sizes.")
    for vector in preprocessor.vectors:
        if vector.one_hot and vector.leaf.name in arrays and len(vector.outside(arrays[vector.leaf.name])):
            raise InputError(f"The observation has a value outside {describe(vector.leaf.space)}.")
    (batch_shape,) = batch_shapes
    return arrays, batch_shape[0] if batch_shape else 1, not batch_shape


def _misreading(leaf: Leaf, array: Array, image: ImageInput | None, is_wide: bool) -> str | None:
    """Why a cast to the leaf's type would change what these values mean, if it would."""
    is_float = array.dtype.kind == "f"
    if is_float and not np.isfinite(array).all():
        return "holds NaN or infinity"
    if is_float and not is_wide and (np.abs(array) > np.float32(FLOAT32_MAX)).any():
        return "holds a number too large for float32"
    if not isinstance(leaf.space, spaces.Box):
        return "must hold whole numbers" if is_float and (array % 1).any() else None
    if image and leaf.dtype == np.uint8 != array.dtype and ((array < 0) | (array > 255) | (array % 1 > 0)).any():
        return "must hold whole numbers from 0 to 255. The policy scales pixels itself"
    is_scaled_by_bounds = image is not None and not image.moments
    if is_scaled_by_bounds and array.dtype == np.uint8 != leaf.dtype and array.max(initial=0) > leaf.space.high.max():
        return f"holds bytes up to {array.max()}, and the policy takes {describe(leaf.space)}"
    return None


def check_spaces(preprocessor: Preprocessor, own_actions: Layout, observations: Space, actions: Space) -> None:
    """Refuse an env that the policy cannot act in. Float precision, observation bounds and unused keys may differ."""
    if not observes(preprocessor, preprocessor.used_leaves, observations):
        ours = describe(preprocessor.layout.space)
        raise InputError(f"The policy observes {ours}, but the env gives {describe(observations)}.")
    if not takes_actions(own_actions, actions):
        raise InputError(f"The policy acts in {describe(own_actions.space)}, but the env takes {describe(actions)}.")


def observes(preprocessor: Preprocessor, leaves: list[Leaf], observations: Space, is_strict: bool = False) -> bool:
    """Whether the space has these leaves of the policy's. Unless `is_strict`, an image's channels may have moved."""
    theirs = {leaf.path: leaf for leaf in Layout(observations).leaves}
    images = {image.leaf.name: image for image in preprocessor.images}

    def sees(leaf: Leaf) -> bool:
        other, image = theirs.get(leaf.path), images.get(leaf.name)
        if other is None or image is None:
            return other is not None and _alike(leaf, other)
        # An env's normaliser declares its images as floats, also after the policy has taken its place.
        same_range = (leaf.dtype == np.uint8) == (other.dtype == np.uint8) or image.moments is not None
        return same_range and other.shape in (leaf.shape, leaf.shape if is_strict else _other_order(image))

    return all(map(sees, leaves))


def takes_actions(own_actions: Layout, actions: Space) -> bool:
    def acts(leaf: Leaf, other: Leaf) -> bool:
        if leaf.path != other.path or not _alike(leaf, other):
            return False
        if not isinstance(leaf.space, spaces.Box) or not isinstance(other.space, spaces.Box):
            return True
        return np.allclose(leaf.space.low, other.space.low) and np.allclose(leaf.space.high, other.space.high)

    their_actions = Layout(actions).leaves
    return len(their_actions) == len(own_actions.leaves) and all(map(acts, own_actions.leaves, their_actions))


def _alike(leaf: Leaf, other: Leaf) -> bool:
    if type(leaf.space) is not type(other.space) and not isinstance(other.space, type(leaf.space)):
        return False
    names = () if isinstance(leaf.space, spaces.MultiBinary) else ("n", "nvec", "start")  # its n is 3 or (3,)
    return leaf.shape == other.shape and all(
        np.array_equal(getattr(leaf.space, name, 0), getattr(other.space, name, 0)) for name in names
    )

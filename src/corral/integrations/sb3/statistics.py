"""Whether an SB3 model learned from normalised observations, and which file beside its zip has the statistics.

The zip does not say. But it holds the model's latest observation as the network saw it and, if there was a
`VecNormalize`, a raw one. Off-policy models keep a raw one in any case: without `VecNormalize`, that of the step
before.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Array, Layout, Leaf, bounds_of
from corral.integrations.sb3.files import SavedModel, SavedNormalizer, read_normalizer

_USUAL_CLIP = 10
_WAY_ON = "Name the file with --vecnormalize, or pass --vecnormalize none if observations were not normalised."


def find_statistics(path: Path, model: SavedModel) -> Path | None:
    """The saved `VecNormalize` of the model at `path`, or None if it needs none. Raises where that is in doubt."""
    was_normalized = _was_normalized(model)
    if was_normalized is False:
        return None
    fitting = {file: normalizer for file, normalizer in _read_candidates(path) if _fits(normalizer, model)}
    chosen = (
        [file for file in fitting if _is_named_for(file, path)]
        or [file for file, found in fitting.items() if _agrees(found, found.latest, model, 1e-5)][:1]
        or [file for file in fitting if not _belongs_to_another(file, path)]
    )
    if len(chosen) > 1:
        names = ", ".join(str(file.relative_to(path.parent)) for file in chosen[:5])
        raise InputError(f"Several files beside {path.name} could hold its VecNormalize: {names}. {_WAY_ON}")
    if not chosen:
        if was_normalized:
            raise InputError(
                f"{path.name} was trained under VecNormalize, whose statistics are not beside it. {_WAY_ON}"
            )
        notice(f"{path.name} shows no trace of a VecNormalize. If it had one, pass --vecnormalize.")
        return None
    (file,) = chosen
    if not (was_normalized or _is_named_for(file, path) or _agrees(fitting[file], model.raw_latest, model, 0.5)):
        raise InputError(f"{path.name} does not show whether {file.name} holds its statistics. {_WAY_ON}")
    notice(f"Taking the observation statistics from {file}.")
    return file


def _vector_leaves(model: SavedModel) -> list[Leaf]:
    """`VecNormalize` takes only boxes, and declares an image that it normalises as floats."""
    boxes = [leaf for leaf in Layout(model.observation_space).leaves if isinstance(leaf.space, spaces.Box)]
    return [leaf for leaf in boxes if not (leaf.dtype == np.uint8 and len(leaf.shape) == 3)]


def _was_normalized(model: SavedModel) -> bool | None:
    """None where the zip leaves it open."""
    leaves = _vector_leaves(model)
    if not (model.raw_latest and leaves):
        return False
    if model.algo == "ppo":
        return True
    known = model.latest.keys() & model.raw_latest.keys()
    pairs = [(leaf, model.latest[leaf.name], model.raw_latest[leaf.name]) for leaf in leaves if leaf.name in known]
    if any(_shows_normalizing(*pair) for pair in pairs):
        return True
    return False if all(np.array_equal(seen, raw) for _, seen, raw in pairs) else None


def _shows_normalizing(leaf: Leaf, seen: Array, raw: Array) -> bool:
    """Whether these cannot be the observations of two steps in a row."""
    low, high = bounds_of(leaf.space)
    if seen.shape != raw.shape or seen.dtype != raw.dtype:  # a frame stack above it, or its cast to float32
        return True
    if seen.shape[1:] != leaf.shape:
        return False

    def is_inside(values: Array) -> bool:
        return bool(((values >= low - 0.01) & (values <= high + 0.01)).all())

    is_scaled_down = np.abs(seen).max(initial=0) <= _USUAL_CLIP and np.abs(raw).max(initial=0) > 3 * _USUAL_CLIP
    return bool(is_scaled_down) or (is_inside(raw) and not is_inside(seen))


def _read_candidates(path: Path) -> Iterator[tuple[Path, SavedNormalizer]]:
    """Beside the zip under any name, or one folder down, where the zoo keeps them."""
    for file in sorted([*path.parent.glob("*.pkl"), *path.parent.glob("*/vecnormalize.pkl")]):
        with contextlib.suppress(OSError, InputError):
            if not file.is_file() or (file.parent != path.parent and not _is_zoo_folder(file.parent, path)):
                continue
            with file.open("rb") as stream:
                start = stream.read(200)  # a replay buffer may take gigabytes
            if b"VecNormalize" in start:
                yield file, read_normalizer(file)


def _is_zoo_folder(folder: Path, path: Path) -> bool:
    """The zoo names it as it names the final model. Any other folder may be another run."""
    return folder.name == path.stem or (folder / "config.yml").exists()


def _fits(normalizer: SavedNormalizer, model: SavedModel) -> bool:
    """Whether the model observes the normaliser's space, or a stack of it."""
    sizes = {leaf.name: leaf.size for leaf in Layout(normalizer.observation_space).leaves}
    leaves = Layout(model.observation_space).leaves
    return all(sizes.get(leaf.name) and leaf.size % sizes[leaf.name] == 0 for leaf in leaves)


def _is_named_for(file: Path, path: Path) -> bool:
    """As `CheckpointCallback` names it, with the zip's name and a word for it, or in the zoo's folder for the zip."""
    if file.parent != path.parent:
        return file.parent.name == path.stem
    return re.sub(r"(^|[._-])vec[_-]?norm(ali[sz]e)?", "", file.stem, flags=re.IGNORECASE).strip("._-") == path.stem


def _belongs_to_another(file: Path, path: Path) -> bool:
    others = [other for other in path.parent.glob("*.zip") if other != path]
    return file.parent == path.parent and any(_is_named_for(file, other) for other in others)


def _agrees(normalizer: SavedNormalizer, raw: dict[str, Array], model: SavedModel, tolerance: float) -> bool:
    """Whether the statistics turn `raw` into the model's latest observation."""
    for key, moments in normalizer.moments.items():
        seen, given = model.latest.get(key), raw.get(key)
        if seen is None or given is None or not seen.shape == given.shape == (*given.shape[:1], *moments.mean.shape):
            return False
        expected = ((given - moments.mean) / np.sqrt(moments.variance)).clip(-normalizer.clip, normalizer.clip)
        if not np.allclose(expected, seen, tolerance, tolerance):
            return False
    return True

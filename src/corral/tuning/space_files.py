"""Reads a search space from YAML, and refuses a mistake in it before any trial runs."""

import copy
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.algorithms.base import Algorithm
from corral.algorithms.registry import names_code
from corral.core.errors import InputError
from corral.core.yaml_files import read_yaml
from corral.nn.cnn_layers import Layer
from corral.runs.config import Config
from corral.runs.config_keys import Keys, tidy_name, with_tidy_names
from corral.tuning.space import Categorical, Constant, Fields, Range, SpaceNode, Stack

MAX_GENES = 500
MAX_CHOICES = 200
MAX_LAYERS = 32
_LARGEST = 1e15
_DEFINING_THE_SCORE = (
    "env",
    "seed",
    "eval_env",
    "eval_env_kwargs",
    "eval_episodes",
)  # or trials would not be scored alike
NEEDING_TRUST = ("init_from", "ray_address", "ray_files")  # trust is given to one value of each
_RANGE_WORDS = {"low", "high"}
_RANGE_MISSPELLINGS = {"min", "max", "range", "uniform", "loguniform", "log_uniform", "distribution", "values"}

_IMAGE_NETWORKS = {
    "encoder": {
        "layers": {"low": 2, "high": 4},
        "each": {"conv": [16, 32, 64], "kernel": [3, 4, 5], "stride": [2, 3], "padding": [0, 1]},
        "then": [{"linear": [128, 256, 512]}],
    },
    "net_arch": [[], [128]],
    "activation": "relu",
}


def read_space(path: Path) -> dict[str, Any]:
    data = read_yaml(path.expanduser())
    if not isinstance(data, dict) or not data:
        raise InputError(f"{path} should hold a range on each line, such as `batch_size: [64, 128, 256]`.")
    return with_tidy_names(data, path)


def default_space(algorithm: type[Algorithm], images: bool, continuous: bool) -> dict[str, Any]:
    """What is searched without --space: the algorithm's own space, and over it the parts that fit the env."""
    more = algorithm.search_space_with
    space = algorithm.search_space | (more.get("continuous actions", {}) if continuous else {})
    return copy.deepcopy(space | (_IMAGE_NETWORKS | more.get("images", {}) if images else {}))


def with_own_types(data: Mapping[str, Any], config: Config, origin: str) -> dict[str, Any]:
    """The space, with ranges typed like the settings that a user's algorithm adds, which `parse_space` cannot know."""
    own = config.algorithm.Settings.model_fields.keys() - Config.model_fields.keys()
    return {
        name: _typed_like_the_setting(name, value, origin, config.algo, True) if name in own else value
        for name, value in data.items()
    }


def parse_space(data: Mapping[str, Any], algo: Any, origin: str, may_import: bool = False) -> Fields:
    """Check a space, and turn it into a tree.

    Args:
        data: As in a space file.
        algo: The algorithm of all trials, unless the space itself searches that.
        origin: Where the space comes from, for errors.
        may_import: Import a user's algorithm, to check the values of its settings. Only for a trusted `algo`.
    """
    try:
        json.dumps(data, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        raise InputError(f"{origin} may hold only text, finite numbers, lists and mappings with names.") from None
    nodes = {}
    owner = None if "algo" in data else algo  # where that is searched too, each candidate is checked by itself
    for name, value in data.items():
        if name in _DEFINING_THE_SCORE or name in NEEDING_TRUST:
            raise InputError(f"{origin}: {name} must be the same for all trials. Give it with --set.")
        nodes[name] = _node(_typed_like_the_setting(name, value, origin, owner), f"{origin}: {name}")
        for example in nodes[name].examples():
            _parsed(name, example, origin, owner, may_import, _hint(name, value))
            if name == "encoder":
                _check_layers(example, origin)
    if not 0 < _count_genes(Fields(nodes)) <= MAX_GENES:
        raise InputError(f"{origin} must leave from 1 to {MAX_GENES} values to search: give a list or a range.")
    if len(Fields(nodes).distributions()) < _count_genes(Fields(nodes)):
        raise InputError(f"{origin} searches one name twice, as `a.b` and as `b` within `a`. Drop one.")
    return Fields(nodes)


def _check_layers(encoder: Any, origin: str) -> None:
    """Their spelling only. Whether they fit is asked of each candidate."""
    for choice in encoder.values() if isinstance(encoder, dict) else [encoder]:
        for layer in choice if isinstance(choice, list) else ():
            if not isinstance(layer, dict) or len({"conv", "pool", "linear"} & layer.keys()) != 1:
                raise InputError(f"{origin}: Encoder layer {layer!r:.80} should have one of conv, pool and linear.")
            try:
                Layer.parse(layer)
            except InputError as error:
                raise InputError(f"{origin}: encoder: {error}") from None


def _count_genes(node: SpaceNode) -> int:
    """Without listing them, since stacks within stacks multiply."""
    match node:
        case Fields():
            return sum(map(_count_genes, node.nodes.values()))
        case Categorical():
            return 1 + sum(map(_count_genes, node.options))
        case Stack():
            longest = int(max(node.layers.examples()))
            return longest * _count_genes(node.each) + sum(map(_count_genes, (node.layers, *node.then)))
    return int(isinstance(node, Range))


def _hint(name: str, value: Any) -> str:
    if isinstance(value, list) and name in ("net_arch", "wrappers", "obs_keys"):
        return " A list holds choices, so a value that is itself a list goes inside one: [[...], [...]]."
    is_range = isinstance(value, dict) and not _words(value) & {*_RANGE_WORDS, "layers"}
    return " Write a range as {low: 1, high: 9}." if is_range else ""


def _parsed(name: str, value: Any, origin: str, algo: Any, may_import: bool, hint: str = "") -> Any:
    try:
        config = Config.parse({"algo": algo, name: value})
        if algo and (may_import or not names_code(algo)):
            config.check_algorithm()
            config = config.with_algorithm()
        return config.given()[name]
    except InputError as error:
        raise InputError(f"{origin}: {error}{hint}") from None


def _words(value: Any) -> set[str]:
    return set(map(tidy_name, value)) if isinstance(value, dict) else set()


def _typed_like_the_setting(name: str, value: Any, origin: str, algo: Any, may_import: bool = False) -> Any:
    """So that gae_lambda from 0 to 1 takes fractions, and total_steps from 1e4 to 1M does not."""
    if isinstance(value, list):
        return [_typed_like_the_setting(name, option, origin, algo, may_import) for option in value]
    if not _words(value) & _RANGE_WORDS or name.endswith("_kwargs"):
        return value
    ends = {
        key: _parsed(name, end, origin, algo, may_import)
        for key, end in value.items()
        if tidy_name(key) in _RANGE_WORDS
    }
    return value | {key: end for key, end in ends.items() if type(end) in (int, float)}


def _node(value: Any, origin: str, is_layer: bool = False) -> SpaceNode:
    words = _words(value)
    if isinstance(value, list):
        return _choice(value, origin, is_layer)
    if words & _RANGE_WORDS:
        return _range(Keys(with_tidy_names(value, origin), origin))
    if "each" in words:
        return _stack(Keys(with_tidy_names(value, origin), origin))
    if words and words <= _RANGE_MISSPELLINGS | {"log"}:
        raise InputError(f"{origin}: write a range as {{low: 1, high: 9}}, and choices as [1, 2, 3].")
    if words:
        return Fields({str(key): _node(item, f"{origin}: {key}") for key, item in value.items()})
    return Constant(value)


def _choice(values: list[Any], origin: str, is_layer: bool) -> SpaceNode:
    if not 0 < len(values) <= MAX_CHOICES:
        raise InputError(f"{origin}: a list holds from 1 to {MAX_CHOICES} choices. For an empty list, write [[]].")
    options = [
        _node(value, origin)
        if _words(value) & {*_RANGE_WORDS, "each"} or (is_layer and isinstance(value, dict))
        else Constant(value)
        for value in values
    ]
    return Categorical(tuple(options)) if len(options) > 1 else options[0]


def _number(keys: Keys, key: str) -> Any:
    value = keys.take(key)
    if value is not None and not (type(value) in (int, float) and abs(value) < _LARGEST):
        keys.refuse(key, f"should be a number below {_LARGEST:g}, not {value!r:.80}")
    return value


def _range(keys: Keys) -> Range:
    low, high, step, falls_to = (_number(keys, key) for key in ("low", "high", "step", "falls_to"))
    log = keys.flag("log", False)
    keys.finish()
    if low is None or high is None or low >= high:
        keys.refuse("low", "a range needs a low and a higher high")
    if log and low <= 0:
        keys.refuse("log", "needs a low above 0")
    if step is not None and (log or step <= 0 or not math.isclose((high - low) / step, round((high - low) / step))):
        keys.refuse("step", "should lead from low to high in whole steps, without log")
    if falls_to is not None and not 0 <= falls_to <= 1:
        keys.refuse("falls_to", "should be a fraction from 0 to 1")
    whole = all(isinstance(number, int) for number in (low, high, step or 1))
    return Range(low, high, whole, log, step, falls_to)


def _stack(keys: Keys) -> Stack:
    layers = _node(keys.take("layers"), f"{keys.origin}: layers")
    each, then = _node(keys.take("each"), f"{keys.origin}: each", is_layer=True), keys.take("then", [])
    keys.finish()
    if not all(type(count) is int and 0 <= count <= MAX_LAYERS for count in layers.examples()):
        keys.refuse("layers", f"should be a count from 0 to {MAX_LAYERS}, or a range or a list of such")
    if not isinstance(then, list) or len(then) > MAX_LAYERS:
        keys.refuse("then", f"should be a list of up to {MAX_LAYERS} layers")
    stack = Stack(layers, each, tuple(_node(layer, f"{keys.origin}: then", is_layer=True) for layer in then))
    if any(isinstance(example[0], list) for example in stack.examples()):
        keys.refuse("each", "a layer should be a number or a mapping")
    return stack

import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given

from corral.core.errors import InputError
from corral.core.space_json import space_from_json, space_to_json
from corral.core.spaces import Layout, describe
from tests.strategies import nested_spaces


@pytest.mark.legacy
@given(nested_spaces)
def test_a_value_survives_flattening(space):
    space.seed(0)
    layout, value = Layout(space), space.sample()
    assert data_equivalence(layout.unflatten(layout.flatten(value)), value)
    assert [part.shape[1:] for part in layout.allocate(3)] == [np.shape(part) for part in layout.flatten(value)]


@pytest.mark.legacy
@given(nested_spaces)
def test_a_space_survives_strict_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


def test_key_order_survives_json():
    space = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(3))])
    assert list(space_from_json(space_to_json(space))) == ["z", "a"]


def test_a_huge_space_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="limit"):
        space_from_json({"type": "Box", "shape": [10**6, 10**6], "dtype": "uint8", "low": [0], "high": [1]})


def test_a_space_of_no_fixed_size_is_refused_by_key():
    with pytest.raises(InputError, match=r"Text space at 'a\.0'"):
        Layout(spaces.Dict(a=spaces.Tuple([spaces.Text(4)])))


def test_descriptions_are_short():
    space = spaces.Dict(gear=spaces.Discrete(3), view=spaces.Box(0, 255, (60, 80, 3), np.uint8))
    assert describe(space) == "{gear: Discrete(3), view: Box(60x80x3 uint8 in [0, 255])}"

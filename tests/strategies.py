"""Hypothesis strategies for Gymnasium spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)])


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int32]))
    low = draw(st.integers(-5, 5))
    high = low + draw(st.integers(1, 9))
    if dtype is not np.int32:
        low, high = draw(st.sampled_from([low + 0.1, -np.inf])), draw(st.sampled_from([high + 0.3, np.inf]))
    return spaces.Box(dtype(low), dtype(high), draw(shapes), dtype)


@st.composite
def multi_discretes(draw):
    shape = draw(shapes.filter(bool))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    return spaces.MultiDiscrete(generator.integers(1, 5, shape), start=generator.integers(-3, 3, shape))


leaf_spaces = st.one_of(
    boxes(),
    st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-3, 3)),
    multi_discretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | st.just((2, 2))),
)
nested_spaces = st.recursive(
    leaf_spaces,
    lambda inner: (
        (st.tuples(inner) | st.tuples(inner, inner)).map(spaces.Tuple)
        | st.fixed_dictionaries({"b": inner}, optional={"a": inner}).map(spaces.Dict)
    ),
    max_leaves=4,
)

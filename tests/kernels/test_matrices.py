import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.kernels.matrices import ZEROS, multiply, strided, tanh, transpose
from tests.conftest import REPOSITORY

sizes = st.integers(1, 20) | st.integers(60, 140) | st.integers(250, 410)


@numba.njit
def product(out, bias, a, b, with_bias):
    start = strided(bias) if with_bias else ZEROS
    multiply(strided(out), start, strided(a), strided(b), out.shape[0], out.shape[1], a.shape[1])


@numba.njit
def flip(target, source, height, width):
    transpose(target, source, height, width)


@numba.njit
def squash(values):
    for i in range(len(values)):
        values[i] = tanh(values[i])


def check_product(height, width, depth, with_bias):
    generator = np.random.default_rng(0)
    a, b, bias = (generator.normal(size=size).astype("f") for size in ((height, depth), (depth, width), width))
    frame = np.full((height + 2, width + 2), 7, np.float32)
    expected = frame.copy()
    expected[1:-1, 1:-1] = a.astype(float) @ b + bias * with_bias
    product(frame[1:-1, 1:-1], bias, a, b, with_bias)
    np.testing.assert_allclose(frame, expected, atol=1e-4)


@settings(max_examples=100)
@given(sizes, sizes, sizes, st.booleans())
def test_products_of_any_shape_match_numpy_and_write_nothing_else(height, width, depth, with_bias):
    check_product(height, width, depth, with_bias)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86 feature sets")
@pytest.mark.parametrize(("features", "lanes"), [("+avx,+avx2,+fma", 8), ("+sse2", 4)])
def test_products_are_right_with_narrower_vectors(features, lanes):
    script = (
        "from tests.kernels.test_matrices import *; from corral.kernels.tile import LANES\n"
        "for width in range(1, 40): check_product(13, width, 9, True)\nprint(LANES)"
    )
    variables = {**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, cwd=REPOSITORY, text=True)
    assert int(output) == lanes


@given(sizes, sizes)
def test_transposes_of_any_shape(height, width):
    source = np.arange(height * width, dtype=np.float32)
    target = np.empty_like(source)
    flip(target, source, height, width)
    np.testing.assert_array_equal(target.reshape(width, height), source.reshape(height, width).T)


def test_tanh_is_good_to_float32_rounding_and_keeps_nan():
    inputs = np.concatenate([np.linspace(-20, 20, 100_001), [1e-20, np.inf, -np.inf, np.nan]]).astype("f")
    values = inputs.copy()
    squash(values)
    np.testing.assert_allclose(values, np.tanh(inputs.astype(float)), rtol=6e-7)

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.kernels.matrices import ZEROS, multiply_and_end, strided, transpose
from corral.kernels.tile import PLAIN, RELU
from tests.conftest import REPOSITORY

sizes = st.integers(1, 4) | st.integers(1, 20) | st.integers(60, 140) | st.integers(250, 410)


@numba.njit
def product(out, bias, a, b, sizes, with_bias, ending):
    multiply_and_end(out, strided(bias) if with_bias else ZEROS, a, b, *sizes, ending)


@numba.njit
def flip(target, source, height, width):
    transpose(target, source, height, width)


def check_product(height, width, depth, with_bias, transposed="", ending="plain"):
    generator = np.random.default_rng(0)
    a, b, bias = (generator.normal(size=size).astype("f") for size in ((height, depth), (depth, width), width))
    a[generator.random(a.shape) < 0.7] = 0  # as after a ReLU
    a, b = (np.asfortranarray(one) if name == transposed else one for name, one in (("a", a), ("b", b)))
    frame = np.full((height + 2, width + 2), 7, np.float32)
    expected, gate = frame.copy(), generator.normal(size=frame.shape).astype("f")[1:-1, 1:-1]
    plain = a.astype(float) @ b + bias * with_bias
    endings = {"plain": (PLAIN, plain), "relu": (RELU, plain.clip(0)), "gate": (gate.ctypes.data, plain * (gate > 0))}
    code, expected[1:-1, 1:-1] = endings[ending]
    out, a_at, b_at = ((one.ctypes.data, *one.strides) for one in (frame[1:-1, 1:-1], a, b))
    product(out, bias, a_at, b_at, (height, width, depth), with_bias, code)
    np.testing.assert_allclose(frame, expected, atol=1e-4)


@settings(max_examples=300)
@given(sizes, sizes, sizes, st.booleans(), st.sampled_from(["", "a", "b"]), st.sampled_from(["plain", "relu", "gate"]))
def test_products_of_any_shape_match_numpy_and_write_nothing_else(height, width, depth, with_bias, transposed, ending):
    check_product(height, width, depth, with_bias, transposed, ending)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86 feature sets")
@pytest.mark.parametrize(("features", "lanes"), [("+avx,+avx2,+fma", 8), ("+sse2", 4)])
def test_products_are_right_with_narrower_vectors(features, lanes):
    script = (
        "from tests.kernels.test_matrices import *; from corral.kernels.tile import LANES\n"
        "for width in [*range(1, 40), 131]:\n"
        "    for transposed in ('', 'a', 'b'): check_product(13, width, 21, True, transposed)\nprint(LANES)"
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

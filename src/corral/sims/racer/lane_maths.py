"""Elementary functions of lanes, as polynomials. They are good to about five decimal places."""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.racer.lanes import Lanes, absolute, copysign, floor, maximum, minimum, polynomial, where


def _fit_in_squares(function: Callable[[Array], Array], limit: float, degree: int) -> tuple[float, ...]:
    """Coefficients of p such that p(x²) follows an even function on [-limit, limit]."""
    fit = Chebyshev.interpolate(lambda square: function(np.sqrt(square)), degree, domain=[0, limit**2])
    return tuple(map(float, fit.convert(kind=Polynomial).coef[::-1]))


_ARCTAN = _fit_in_squares(lambda x: np.arctan(x) / x, 1.0, 6)
_SINE = _fit_in_squares(lambda x: np.sin(x) / x, math.pi, 5)
_COSINE = _fit_in_squares(np.cos, math.pi, 5)
_EXPONENTIAL = tuple(1 / math.factorial(power) for power in range(6, -1, -1))


@inline
def arctan(x: Lanes) -> Lanes:
    size = absolute(x)
    folded = minimum(size, 1.0 / size)
    angle = folded * polynomial(folded * folded, _ARCTAN)
    return copysign(where(size > 1.0, math.pi / 2 - angle, angle), x)


@inline
def wrap(angle: Lanes) -> Lanes:
    """The same direction, in [-π, π)."""
    return angle - math.tau * floor(angle * (1 / math.tau) + 0.5)


@inline
def sin(angle: Lanes) -> Lanes:
    """For an angle in [-π, π]."""
    return angle * polynomial(angle * angle, _SINE)


@inline
def cos(angle: Lanes) -> Lanes:
    """For an angle in [-π, π]."""
    return polynomial(angle * angle, _COSINE)


@inline
def logistic(x: Lanes) -> Lanes:
    """1 / (1 + exp(-x)), with the exponential as the sixteenth power of a short series."""
    root = polynomial(maximum(minimum(x * (-1 / 16), 1.25), -1.25), _EXPONENTIAL)
    square = root * root
    fourth = square * square
    eighth = fourth * fourth
    return 1.0 / (1.0 + eighth * eighth)

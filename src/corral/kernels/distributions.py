"""The action distribution on one row of network outputs: Gaussian means, then each choice's logits."""

import math
from typing import NamedTuple

from numba import float32

from corral.core.jit import inline
from corral.core.spaces import Array

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
MASKED_LOGIT = -1e8


class Head(NamedTuple):
    gaussians: int
    log_std: int  # offset in the parameters
    edges: Array  # choice k owns the outputs from edges[k] to edges[k + 1]; edges[0] is `gaussians`


@inline
def log_softmax(logits: Array, allowed: Array, masked: bool) -> None:
    """Turn one choice's logits into log-probabilities, in place."""
    largest = float32(-math.inf)
    for i in range(len(logits)):
        if masked and not allowed[i]:
            logits[i] = MASKED_LOGIT
        largest = max(largest, logits[i])
    total = float32(0)
    for i in range(len(logits)):
        logits[i] -= largest
        total += math.exp(logits[i])
    log_total = math.log(total)
    for i in range(len(logits)):
        logits[i] -= log_total

"""Student's t, for every interval that gpuprobe gives. scipy is too large for this alone."""

import math
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=64)
def student_t(confidence: float, freedom: float) -> float:
    """The half-width of the interval, in standard errors."""
    freedom = min(max(freedom, 1), 1000)
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))

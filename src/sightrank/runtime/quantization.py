"""The int8 scheme that traced and hand-built graphs share. It needs no torch."""

import math
from typing import Any

import numpy as np

from sightrank._util.openvino import ov

MIN_INT8 = -128
MAX_INT8 = 127
MIN_WEIGHT_MAGNITUDE = 1e-12  # avoids a scale of 0 for an all-zero row of weights
ACTIVATION_EPSILON = 1e-6  # likewise, for an all-zero token
_INT8_LEVEL_COUNT = 256
_MAX_HADAMARD_SIZE = 64  # at 16, SigLIP has three times the error on flat-color images


def build_hadamard_matrix(feature_count: int) -> np.ndarray:
    """Build an orthogonal float32 matrix with entries of equal magnitude, whose size divides `feature_count`."""
    power_of_two_factor = feature_count & -feature_count
    size = min(power_of_two_factor, _MAX_HADAMARD_SIZE)
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(size)


def create_fake_quantize(values: Any) -> Any:
    """Create the operation that rounds `values`, which are in [-1, 1], to the int8 grid."""
    step = np.float32(1 / MAX_INT8)
    low = np.float32(MIN_INT8) * step
    high = np.float32(MAX_INT8) * step
    return ov.opset13.fake_quantize(values, low, high, low, high, _INT8_LEVEL_COUNT)

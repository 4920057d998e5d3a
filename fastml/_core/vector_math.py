"""Functions of vectors for which LLVM would call a scalar library lane by lane."""

import numpy as np

from fastml._core.jit import helper
from fastml._core.simd import Vector, bits_to_float, float_to_bits, floats

_SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
_ONE_BITS = int(np.float64(1).view(np.int64))
_TWO_52_BITS = int(np.float64(2**52).view(np.int64))


@helper
def log(values: Vector) -> Vector:
    """Return the natural logarithm of positive, normal floats, to a few units in the last place."""
    # values = 2**exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
    bits = float_to_bits(values) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent = bits_to_float((bits >> 52) & 0x7FF | _TWO_52_BITS) - (2.0**52 + 1023)
    mantissa = bits_to_float((bits & (2**52 - 1)) + _SQRT_HALF_BITS)
    # log(m) = 2 atanh(z) with z = (m - 1) / (m + 1); |z| < 0.172, so ten terms suffice.
    z = (mantissa - 1.0) / (mantissa + 1.0)
    series = floats(2 / 19)
    for term in range(8, -1, -1):
        series = series * (z * z) + 2 / (2 * term + 1)
    return exponent * 0.6931471805599453 + z * series

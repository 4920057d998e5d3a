"""Functions of vectors for which LLVM would call a scalar library lane by lane."""

import math
from typing import Any

import numpy as np

from fastml._core.jit import helper
from fastml._core.rows import filled_like, fused
from fastml._core.simd import (
    Vector,
    bits_to_float,
    float_to_bits,
    floats,
    maximum,
    minimum,
    where,
)

_SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
_ONE_BITS = int(np.float64(1).view(np.int64))
_TWO_52_BITS = int(np.float64(2**52).view(np.int64))
_INVERSE_FACTORIALS = tuple(1 / math.factorial(power) for power in range(14))

# Adding this to a float below 2**51 rounds it to an integer, which then stands in the sum's low bits.
ROUNDER = 1.5 * 2**52
ROUNDER_BITS = int(np.float64(ROUNDER).view(np.int64))


@helper
def small_int_to_float(numbers: Vector) -> Vector:
    """Convert int64 below 2**51, for which AVX2 has no instruction."""
    return bits_to_float(numbers + ROUNDER_BITS) - ROUNDER


@helper
def exp(values: Vector) -> Vector:
    """Return e to the power of values clipped to ±600, so that sums of results stay finite."""
    values = minimum(maximum(values, floats(-600.0)), floats(600.0))
    rounded = values * 1.4426950408889634 + ROUNDER
    exponent = rounded - ROUNDER
    # log(2) in two parts, of which the first gives an exact product.
    rest = values - exponent * 0.6931471803691238 - exponent * 1.9082149292705877e-10
    even, odd = floats(_INVERSE_FACTORIALS[12]), floats(_INVERSE_FACTORIALS[13])
    for power in range(10, -1, -2):
        even = even * (rest * rest) + _INVERSE_FACTORIALS[power]
        odd = odd * (rest * rest) + _INVERSE_FACTORIALS[power + 1]
    return bits_to_float(float_to_bits(even + odd * rest) + (float_to_bits(rounded) << 52))


def new_decay(is_single: bool) -> Any:
    """Return a helper for 2 to the power of any number of lanes, clipped to between -100 and 0. NaN counts as -100."""
    degree, n_bits = (6, 23) if is_single else (11, 52)
    # Dropping Chebyshev's terms from a longer Taylor series spreads the error evenly. The constant stays 1.
    series = np.polynomial.Polynomial([math.log(2) ** power / math.factorial(power) for power in range(1, 18)])
    short = series.convert(domain=[-0.5, 0.5], kind=np.polynomial.Chebyshev).truncate(degree)
    terms, rounder = (1.0, *short.convert(kind=np.polynomial.Polynomial).coef.tolist()), 1.5 * 2**n_bits

    @helper
    def decay(values: Vector) -> Vector:
        values = minimum(maximum(values, -100.0), 0.0)
        rounded = values + rounder
        rest, power = values - (rounded - rounder), filled_like(values, terms[degree])
        for term in range(degree - 1, -1, -1):
            power = fused(power, rest, filled_like(values, terms[term]))
        return bits_to_float(float_to_bits(power) + (float_to_bits(rounded) << n_bits))

    return decay


def new_tanh(is_single: bool) -> Any:
    """Return a helper that is good to a few units in the last place of 1."""
    decay = new_decay(is_single)

    @helper
    def tanh(values: Vector) -> Vector:
        small = decay(maximum(values, 0.0 - values) * (-2 / math.log(2)))
        return where(values < 0.0, small - 1.0, 1.0 - small) / (1.0 + small)

    return tanh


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

"""Between derivatives, integer cells and gains."""

import math

from fastml._core.bits import bit_length
from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.simd import Vector, bits_to_float, float_to_bits, load_pair, pair_of, where
from fastml._core.vector_math import ROUNDER, ROUNDER_BITS, small_int_to_float
from fastml._engines.boosting.state import Booster, Node, Scales, Scores

_SUM_BITS = 49  # With their sign and rounding, sums must fit 51 bits: to convert quickly, and in a narrow word.
COUNT_FIELD, HESSIAN_FIELD = 13, 25  # The bits in a narrow word (see `slabs`). The gradient has the rest.
_COARSE_MEAN = 2.0**12
TIE_FACTOR = 1 + 2.0**-40  # Gains within this factor differ only by rounding.
PLAIN, PENALISED, BOUNDED = range(3)  # Forms of the gain, each slower and more general than the one before.
Rounding = tuple[Vector, Vector, Vector, int]


@helper
def set_scales(booster: Booster) -> None:
    """Scale so that the sums over all rows fill their bits. No outlier or weight can then overflow them.

    Bounded derivatives may instead be *coarse*: scaled by their mean, so that both fit a narrow word.
    """
    scales, total, n_rows = booster.scales, booster.scores.total, booster.bins.n_rows
    scales.count_bits = bit_length(n_rows)
    scales.gradient = _power_of_two_below(_SUM_BITS, total.gradient_size)
    scales.hessian = _power_of_two_below(min(_SUM_BITS, 62 - scales.count_bits), total.hessian)
    scales.hessian_power, scales.is_coarse = (float_to_bits(scales.hessian) >> 52) - 1023, False
    if booster.scores.bound:
        gradient, hessian = _COARSE_MEAN * n_rows / total.gradient_size, _COARSE_MEAN * n_rows / total.hessian
        most = 2.0 ** (HESSIAN_FIELD - 1) / booster.scores.bound  # One row must always fit.
        if max(gradient, hessian / 4) < most and hessian < scales.hessian:
            scales.gradient, scales.hessian, scales.is_coarse = gradient, hessian, True
    scales.is_narrow = scales.is_coarse or booster.scores.pair_shift == 0
    scales.l2 = min(booster.rules.l2 * scales.hessian, 1e100)
    scales.noise = total.gradient_square * scales.gradient * scales.gradient / (total.hessian * scales.hessian)


@helper
def _power_of_two_below(n_bits: int, total: float) -> float:
    """Return the largest power of two that keeps `total` under `2**n_bits`."""
    exponent = n_bits - ((float_to_bits(total) >> 52) - 1022)
    return bits_to_float(min(exponent, 1000) + 1023 << 52)


@helper
def rounding_for(booster: Booster) -> Rounding:
    scales, shift = booster.scales, booster.scores.pair_shift
    factors, constants = pair_of(scales.gradient, scales.hessian * shift), pair_of(0.0, scales.hessian * (1 - shift))
    return factors, constants, pair_of(0, scales.count_bits), shift


@helper
def scaled_pair(pairs: Float64s, row: int, rounding: Rounding) -> Vector:
    return load_pair(pairs, row << rounding[3]) * rounding[0] + rounding[1]


@helper
def rounded(values: Vector) -> Vector:
    return float_to_bits(values + ROUNDER) - ROUNDER_BITS


@helper
def cell_of(pairs: Float64s, row: int, rounding: Rounding) -> Vector:
    """Return what a row adds to a histogram."""
    return (rounded(scaled_pair(pairs, row, rounding)) << rounding[2]) + pair_of(0, 1)


@helper
def pair_at(scores: Scores, row: int) -> tuple[float, float]:
    return (scores.pairs[2 * row], scores.pairs[2 * row + 1]) if scores.pair_shift else (scores.pairs[row], 1.0)


@helper
def count_in(scales: Scales, packed: Vector) -> Vector:
    return packed & (1 << scales.count_bits) - 1


@helper
def hessian_in(scales: Scales, packed: Vector) -> Vector:
    return small_int_to_float(packed >> scales.count_bits)


@helper
def newton_step(scales: Scales, node: Node) -> float:
    """Return the node's best value, were it unbounded."""
    return -node.gradient / max(hessian_in(scales, node.packed) + scales.l2, 1.0)


@helper
def gain_tolerance(scales: Scales, node: Node) -> float:
    """Return the most that rounding could let a useless split gain."""
    step, hessian = newton_step(scales, node), max(hessian_in(scales, node.packed), 1.0)
    return 8 * (1 + step * step) * node.count / hessian + 1e-14 * step * step * hessian


@helper
def gain_of(booster: Booster, node: Node, gradient: Vector, packed: Vector, direction: Vector, form: int) -> Vector:
    """Return the gain of sending these sums left, or -inf if that is forbidden. Takes scalars too."""
    scales, fewest = booster.scales, booster.rules.min_samples_leaf
    count, hessian, total = count_in(scales, packed), hessian_in(scales, packed), hessian_in(scales, node.packed)
    is_allowed = (count >= fewest) & (count <= node.count - fewest)
    is_allowed &= (hessian >= scales.min_hessian) & (hessian <= total - scales.min_hessian)
    left, right, slope = hessian + scales.l2, (total + scales.l2) - hessian, small_int_to_float(gradient)
    if form == BOUNDED:
        other = node.gradient - slope
        left_value, right_value = _bounded(node, (0.0 - slope) / left), _bounded(node, (0.0 - other) / right)
        is_allowed &= (right_value - left_value) * direction >= 0.0
        after = left_value * (2.0 * slope + left * left_value) + right_value * (2.0 * other + right * right_value)
        gain = node.value * (2.0 * node.gradient + (total + scales.l2) * node.value) - after
    elif form == PLAIN:
        excess = slope + hessian * newton_step(scales, node)
        gain = excess * excess * total / (hessian * (total - hessian))
    else:
        # Measured from the node's own step, so that a large common part of the gradients cancels first.
        step = newton_step(scales, node)
        excess = slope + left * step
        other = excess - step * scales.l2
        gain = (excess * excess * right + other * other * left) / (left * right) - step * step * scales.l2
    return where(is_allowed, gain, -math.inf)


@helper
def _bounded(node: Node, values: Vector) -> Vector:
    return where(values > node.lower, where(values < node.upper, values, node.upper), node.lower)

"""Between derivatives, integer cells and gains."""

import math

from fastml._core.bits import bit_length
from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.simd import Vector, bits_to_float, float_to_bits, load_pair, pair_of, where
from fastml._core.vector_math import ROUNDER, ROUNDER_BITS, small_int_to_float
from fastml._engines.boosting.state import Booster, Node, Scales

_SUM_BITS = 50  # Sums must stay below 2**51 to convert quickly.
TIE = 1 + 2.0**-40  # Gains within this factor differ only by rounding.
Rounding = tuple[Vector, Vector, int]


@helper
def set_scales(booster: Booster) -> None:
    """Scale so that the sums over all rows fill their bits. No outlier or weight can then overflow them."""
    scales, total = booster.scales, booster.scores.total
    scales.count_bits = bit_length(booster.bins.n_rows)
    scales.gradient = _power_of_two_below(_SUM_BITS, total.gradient_size)
    scales.hessian = _power_of_two_below(min(_SUM_BITS, 62 - scales.count_bits), total.hessian)
    scales.l2 = min(booster.rules.l2 * scales.hessian, 1e100)
    scales.noise = total.gradient_square * scales.gradient * scales.gradient / (total.hessian * scales.hessian)


@helper
def _power_of_two_below(n_bits: int, total: float) -> float:
    """Return the largest power of two that keeps `total` under `2**n_bits`."""
    exponent = n_bits - ((float_to_bits(total) >> 52) - 1022)
    return bits_to_float(min(exponent, 1000) + 1023 << 52)


@helper
def rounding_for(scales: Scales) -> Rounding:
    return pair_of(scales.gradient, scales.hessian), pair_of(0, scales.count_bits), ROUNDER_BITS


@helper
def cell_of(pairs: Float64s, row: int, rounding: Rounding) -> Vector:
    """Return what a row adds to a histogram."""
    factors, shifts, offset = rounding
    return (float_to_bits(load_pair(pairs, 2 * row) * factors + ROUNDER) - offset << shifts) + pair_of(0, 1)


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
def gain_of(booster: Booster, node: Node, gradient: Vector, packed: Vector, direction: Vector, bounded: bool) -> Vector:
    """Return the gain of sending these sums left, or -inf if that is forbidden. Takes scalars too."""
    scales, fewest = booster.scales, booster.rules.min_samples_leaf
    count, hessian, total = count_in(scales, packed), hessian_in(scales, packed), hessian_in(scales, node.packed)
    is_allowed = (count >= fewest) & (count <= node.count - fewest)
    is_allowed &= (hessian >= scales.min_hessian) & (hessian <= total - scales.min_hessian)
    left, right, slope = hessian + scales.l2, (total + scales.l2) - hessian, small_int_to_float(gradient)
    if bounded:
        other = node.gradient - slope
        left_value, right_value = _bounded(node, (0.0 - slope) / left), _bounded(node, (0.0 - other) / right)
        is_allowed &= (right_value - left_value) * direction >= 0.0
        after = left_value * (2.0 * slope + left * left_value) + right_value * (2.0 * other + right * right_value)
        gain = node.value * (2.0 * node.gradient + (total + scales.l2) * node.value) - after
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

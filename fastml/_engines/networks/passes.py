"""A block of rows on its way forward through the layers, and its deltas on their way back."""

import math
from typing import Any, NamedTuple

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Float64s
from fastml._core.precision import Values, span_of
from fastml._core.random import below, random_bits
from fastml._core.rows import filled_like, fused, load_floats, narrow, store_some, store_whole, widen
from fastml._core.simd import LANES, Vector, load, loader, maximum, store, where
from fastml._core.tile import BEST_HEIGHT, register_tile, widths_for
from fastml._core.vector_math import new_decay, new_tanh
from fastml._engines.distances.points import extent_of, prefetch_row, value_at, values_at
from fastml._engines.networks.layers import IDENTITY, LOGISTIC, RELU, TANH, Layer, Network


class Passes(NamedTuple):
    """Each takes the network, and a block's first place among the values and its number of rows."""

    forward: Kernel  # Also the place of its first row in `rows`.
    backward: Kernel  # Also the flipped matrices and the deltas, of which the last layer's are set.
    write: Kernel  # Also where its scores go.


@helper
def _keep(out: tuple[Any, int, int], row: int, sums: Vector) -> None:
    if row < out[2]:
        store(out[0], row * out[1], sums)


def new_product(is_single: bool) -> Any:
    """Return a helper as `register_tile` does, whose `out` is a span, its pitch and the number of rows wanted."""
    return register_tile(widths_for(is_single)[1], fused, _keep, BEST_HEIGHT)


@helper
def _random_place(network: Network, stream: int, row: int, n_places: int) -> int:
    return below(n_places, random_bits(random_bits(network.seed, stream), row))


def _passes(is_single: bool) -> Passes:
    span, width, tile = span_of[is_single], widths_for(is_single)[1], new_product(is_single)
    rounded, decay, load_panel = narrow if is_single else widen, new_decay(is_single), loader(width)
    tanh = new_tanh(is_single)

    @helper
    def multiply(out: Any, left: Any, panels: Any, shape: tuple[int, int, int]) -> None:
        (outputs, output_pitch), (inputs, pitch), (count, depth, n_columns) = out, left, shape
        for j in range(0, n_columns, width):
            for i in range(0, count, BEST_HEIGHT):
                sums = outputs[i * output_pitch + j :], output_pitch, count - i
                tile(sums, (inputs[i * pitch :], 1, pitch), (panels[j * depth :], width), depth)

    @helper
    def gather(network: Network, layer: Layer, place: int, row: int) -> None:
        points, size = network.points, layer.n_inputs
        inputs, (start, stop) = span(network.values)[place * layer.input_pitch :], extent_of(points, row)
        is_dense, noise = not len(points.row_starts), network.noise
        if len(noise):
            noise = noise[_random_place(network, 0, place, len(noise) - size) :]
        for column in range(0, size, LANES):
            values = (
                values_at(points, start + column, size - column)
                if is_dense
                else filled_like(widen(load(inputs, 0)), 0.0)
            )
            store(inputs, column, rounded(values + load_floats(noise, column, size - column) if len(noise) else values))
        for entry in range(start, start if is_dense else stop):
            inputs[points.columns[entry]] += value_at(points, entry)
        inputs[size] = 1.0

    @helper
    def multiply_sparse(network: Network, layer: Layer, outputs: Any, row: int) -> None:
        points, (start, stop) = network.points, extent_of(network.points, row)
        for first in range(0, layer.n_outputs, width):
            if len(span(network.first_coef)):  # The last panel then overlaps the one before, to stay in the array.
                j, step = min(first, layer.n_outputs - width), layer.n_outputs
                panel, sums = span(network.first_coef)[j:], load_panel(span(network.first_intercept), j)
            else:
                j, step, panel = first, width, span(network.parameters)[first * (layer.n_inputs + 1) :]
                sums = load_panel(panel, layer.n_inputs * width)
            for entry in range(start, stop):
                sums = fused(load_panel(panel, points.columns[entry] * step), value_at(points, entry), sums)
            store(outputs, j, sums)

    @helper
    def activated(sums: Vector, activation: int) -> Vector:
        if activation in (RELU, IDENTITY):
            return where(sums < (0.0 if activation == RELU else -math.inf), filled_like(sums, 0.0), sums)
        if activation == TANH:
            return tanh(sums)
        small = decay(maximum(sums, 0.0 - sums) * (-1 / math.log(2)))
        return where(sums < 0.0, small, 1.0) / (1.0 + small)

    @helper
    def times_slope(deltas: Vector, values: Vector, activation: int) -> Vector:
        if activation in (RELU, IDENTITY):
            return where(values > (0.0 if activation == RELU else -math.inf), deltas, 0.0)
        return deltas * (values * (1.0 - values) if activation == LOGISTIC else 1.0 - values * values)

    @helper
    def mask_for(network: Network, index: int, place: int) -> Any:
        return span(network.masks)[_random_place(network, index + 1, place, network.n_masks) :]

    def forward(network: Network, place: int, count: int, first: int) -> None:
        values, rows, activation = span(network.values), network.rows[first:], network.activation
        for index in range(len(network.layers)):
            layer = network.layers[index]
            outputs, pitch = values[layer.outputs + place * layer.output_pitch :], layer.output_pitch
            for i in range(count if index == 0 else 0):
                if network.is_sparse:
                    multiply_sparse(network, layer, outputs[i * pitch :], rows[i])
                else:
                    if not len(network.points.row_starts):
                        prefetch_row(network.points, rows[min(i + 4, len(rows) - 1)])
                    gather(network, layer, place + i, rows[i])
            if index or not network.is_sparse:
                inputs = values[layer.inputs + place * layer.input_pitch :], layer.input_pitch
                shape = count, layer.n_inputs + 1, layer.n_outputs
                multiply((outputs, pitch), inputs, span(network.parameters)[layer.start :], shape)
            for i in range(count if index + 1 < len(network.layers) else 0):
                own = outputs[i * pitch :]
                mask = mask_for(network, index, place + i) if network.n_masks else outputs[:0]
                for j in range(0, layer.n_outputs, LANES):
                    some = activated(load(own, j), activation)
                    store_whole(own, j, some * load(mask, j) if len(mask) else some)
                own[layer.n_outputs] = 1.0

    def backward(network: Network, place: int, count: int, flipped: Values, deltas: Values) -> None:
        for index in range(len(network.layers) - 1, 0, -1):
            layer, activation = network.layers[index], network.activation
            start, pitch = layer.inputs + place * layer.input_pitch, layer.input_pitch
            later = span(deltas)[layer.outputs + place * layer.output_pitch :], layer.output_pitch
            shape = count, layer.n_outputs, layer.n_inputs
            multiply((span(deltas)[start:], pitch), later, span(flipped)[layer.flipped_start :], shape)
            for i in range(count):
                own, values = span(deltas)[start + i * pitch :], span(network.values)[start + i * pitch :]
                mask = mask_for(network, index - 1, place + i) if network.n_masks else own[:0]
                for j in range(0, layer.n_inputs, LANES):
                    some, value = load(own, j), load(values, j)
                    if len(mask):
                        some, value = some * load(mask, j), value * network.kept_share
                    store_whole(own, j, times_slope(some, value, activation))

    def write(network: Network, place: int, count: int, scores: Float64s) -> None:
        layer = network.layers[len(network.layers) - 1]
        for i in range(count):
            outputs = span(network.values)[layer.outputs + (place + i) * layer.output_pitch :]
            for j in range(0, layer.n_outputs, LANES):
                store_some(scores, i * layer.n_outputs + j, widen(load(outputs, j)), layer.n_outputs - j)

    return Passes(*(Kernel(each, variant=str(is_single)) for each in (forward, backward, write)))


PASSES = {is_single: _passes(is_single) for is_single in (False, True)}

"""A network as kernels see it.

A layer's *matrix* has a row per input and then one of intercepts, which meets a constant 1 among the inputs.
It is stored in panels as wide as the tile.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Float64s, Int32s, Records, Struct, as_records
from fastml._core.precision import Values, new_values
from fastml._core.tile import widths_for
from fastml._engines.distances.points import Points

ACTIVATIONS = "identity", "logistic", "tanh", "relu"
IDENTITY, LOGISTIC, TANH, RELU = range(4)
BLOCK = 24  # So many rows go through all layers together. It is a multiple of any tile's height.


class Layer(Struct):
    n_inputs: int
    n_outputs: int
    start: int  # Of its matrix among the parameters,
    flipped_start: int  # and of the transpose without the intercepts.
    inputs: int  # Where its rows start among the values and the deltas, and how far apart they are.
    input_pitch: int
    outputs: int
    output_pitch: int


class Network(Struct):
    layers: Records[Layer]
    activation: int
    parameters: Values
    values: Values
    points: Points
    rows: Int32s  # Those at hand.
    is_sparse: bool  # Whether the first layer reads the points where they are, and not its inputs.
    first_coef: Values  # If set, such a layer takes these two as they are, in place of its matrix.
    first_intercept: Values
    seed: int
    noise: Float64s  # Each row takes a stretch of these two from a random place. Either may be empty.
    masks: Values
    n_masks: int
    kept_share: float


class Layout:
    """For layers of these sizes, the input's among them, and so many rows at once.

    Unless it `packs_first`, the first layer has no matrix among the parameters.
    """

    def __init__(
        self, sizes: Sequence[int], is_single: bool, n_rows: int, *, is_sparse: bool, packs_first: bool = True
    ) -> None:
        self._first_packed = 0 if packs_first else 1
        self.is_single, self.is_sparse, self.width = is_single, is_sparse, widths_for(is_single)[1]
        self.layers: list[Layer] = []
        # An odd number of panels keeps rows from competing for the same sets of the processor's cache.
        pitches = [self._rounded(size + 1) | self.width for size in sizes]
        pitches[0] *= not is_sparse
        starts = np.cumsum([0, *pitches]) * (n_rows + BLOCK)
        self.n_values, self.n_parameters, self.n_flipped = int(starts[-1]), 0, 0
        for index, (n_inputs, n_outputs) in enumerate(itertools.pairwise(sizes)):
            layer = Layer(n_inputs=n_inputs, n_outputs=n_outputs, start=self.n_parameters, flipped_start=self.n_flipped)
            layer.inputs, layer.outputs = starts[index : index + 2]
            layer.input_pitch, layer.output_pitch = pitches[index : index + 2]
            self.n_parameters += (n_inputs + 1) * self._rounded(n_outputs) * (index >= self._first_packed)
            self.n_flipped += self._rounded(n_inputs) * n_outputs * (index > 0)
            self.layers.append(layer)
        self._records = as_records(self.layers)

    def _rounded(self, size: int) -> int:
        return size + self.width - 1 & -self.width

    def new_network(self, activation: str, parameters: Values) -> Network:
        network = Network(layers=self._records, activation=ACTIVATIONS.index(activation), parameters=parameters)
        network.values, network.is_sparse = new_values(self.n_values, self.is_single), self.is_sparse
        network.first_coef = network.first_intercept = Values()
        return network

    def array_of(self, values: Values) -> NDArray[Any]:
        return values.singles if self.is_single else values.doubles

    def _panels(self, values: Values, start: int, n_rows: int, n_columns: int) -> NDArray[Any]:
        """Return a view by row, panel and lane."""
        size = n_rows * self._rounded(n_columns)
        return self.array_of(values)[start : start + size].reshape(-1, n_rows, self.width).swapaxes(0, 1)

    def _fill(self, panels: NDArray[Any], matrix: NDArray[Any]) -> None:
        n_whole, n_rest = divmod(matrix.shape[1], self.width)
        panels[:, :n_whole] = matrix[:, : n_whole * self.width].reshape(len(matrix), n_whole, self.width)
        panels[:, -1, :n_rest] = matrix[:, n_whole * self.width :]

    def pack(self, coefs: list[NDArray[Any]], intercepts: list[NDArray[Any]]) -> Values:
        values = new_values(self.n_parameters, self.is_single)
        for layer, coef, intercept in list(zip(self.layers, coefs, intercepts, strict=True))[self._first_packed :]:
            panels = self._panels(values, layer.start, layer.n_inputs + 1, layer.n_outputs)
            self._fill(panels[:-1], coef)
            self._fill(panels[-1:], intercept[None])
        return values

    def unpack(self, values: Values) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        coefs, intercepts = [], []
        for layer in self.layers:
            panels = self._panels(values, layer.start, layer.n_inputs + 1, layer.n_outputs)
            matrix = panels.reshape(len(panels), -1)[:, : layer.n_outputs]
            coefs.append(matrix[:-1].copy())
            intercepts.append(matrix[-1].copy())
        return coefs, intercepts

    def flip(self, coefs: list[NDArray[Any]]) -> Values:
        values = new_values(self.n_flipped, self.is_single)
        for layer, coef in zip(self.layers[1:], coefs[1:], strict=True):
            self._fill(self._panels(values, layer.flipped_start, layer.n_outputs, layer.n_inputs), coef.T)
        return values

"""Steps on batches. The threads share a batch's rows to find the deltas, and then the parameters to move them.

Each sum is made by one thread, in the order of the rows, so their number changes nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Routine, Struct, invoke
from fastml._core.precision import Values, new_values, span_of
from fastml._core.random import random_bits
from fastml._core.rows import filled_like, fused, load_floats, narrow, widen
from fastml._core.simd import LANES, Vector, floats, load, loader, maximum, square_root, store, sum_of, where
from fastml._core.team import Team, new_team, run_team, share
from fastml._core.threads import batches, count_parts, part_bounds
from fastml._core.tile import BEST_HEIGHT, widths_for
from fastml._engines.distances.points import Matrix, as_points, extent_of, value_at
from fastml._engines.networks.layers import BLOCK, Layer, Layout, Network
from fastml._engines.networks.outputs import DERIVERS, Targets
from fastml._engines.networks.passes import PASSES, new_product
from fastml._engines.networks.scoring import scores_of

METHODS = "adam", "momentum", "nesterov", "gradient"
ADAM, MOMENTUM, NESTEROV, GRADIENT = range(4)  # The last only adds up the slopes.
_PIECE = 2 * BLOCK  # The rows of a panel that are found and moved together.
_NEGLIGIBLE = 1e-18  # Parameters of dead units would go on shrinking until they are slow denormals.
_PRODUCTS_WORTH_A_THREAD, _PRODUCTS_PER_CALL = 1 << 17, 1 << 29
_FEWEST_DRAWS, _MOST_DRAWS = 1 << 8, 1 << 16


class Recipe(NamedTuple):
    activation: str
    loss: str
    method: str
    alpha: float
    batch_size: int
    first_decay: float = 0.9  # Or the momentum.
    second_decay: float = 0.999
    epsilon: float = 1e-8
    dropout: float = 0.0
    input_noise: float = 0.0


class _Job(Struct):
    network: Network
    targets: Targets
    team: Team
    forward: Routine
    write: Routine
    derive: Routine
    backward: Routine
    find_deltas: Routine
    move: Routine
    order: Int32s
    batch_size: int
    weight: float  # The batch's.
    scores: Float64s
    losses: Float64s
    squares: Float64s  # Of the coefficients, per piece.
    flipped: Values
    deltas: Values
    slopes: Values
    firsts: Values  # Adam's moments. The first also serves as the velocity.
    seconds: Values
    method: int
    alpha: float
    rate: float
    step_size: float
    first_decay: float
    second_decay: float
    epsilon: float
    n_steps: int
    loss: float  # Each batch's mean, times its rows; but for GRADIENT the weighted sum.
    penalty: float


@kernel
def _run_batches(job: _Job) -> None:
    network, targets = job.network, job.targets
    for start in range(0, len(job.order), job.batch_size):
        network.rows, network.seed = job.order[start : start + job.batch_size], random_bits(network.seed, 0)
        job.n_steps, job.weight, job.step_size, loss, squares = job.n_steps + 1, 0.0, job.rate, 0.0, 0.0
        for i in range(len(network.rows)):
            job.weight += targets.weights[network.rows[i]] if len(targets.weights) else 1.0
        if job.method == ADAM:
            job.step_size *= math.sqrt(1 - job.second_decay**job.n_steps) / (1 - job.first_decay**job.n_steps)
        share(job.team, job.find_deltas, job.team.size)
        share(job.team, job.move, job.team.size)
        for i in range(len(network.rows)):
            loss += job.losses[i]
        for piece in range(len(job.squares)):
            squares += job.squares[piece]
        factor = 1.0 if job.method == GRADIENT else len(network.rows) / job.weight
        job.loss, job.penalty = job.loss + factor * loss, job.penalty + factor * job.alpha * squares / 2


@helper
def _flushed(values: Vector, least: float) -> Vector:
    return where(maximum(values, 0.0 - values) < least, filled_like(values, 0.0), values)


def _kernels(is_single: bool) -> tuple[Kernel, Kernel]:
    span, width, tile = span_of[is_single], widths_for(is_single)[1], new_product(is_single)
    rounded, load_panel = narrow if is_single else widen, loader(width)

    def find_deltas(job: _Job, task: int, n_tasks: int) -> None:
        network, size = job.network, job.targets.n_scores
        n_tiles, last = -(-len(network.rows) // BEST_HEIGHT), network.layers[len(network.layers) - 1]
        stop = min(n_tiles * (task + 1) // n_tasks * BEST_HEIGHT, len(network.rows))
        for first in range(n_tiles * task // n_tasks * BEST_HEIGHT, stop, BLOCK):
            count, scores = min(BLOCK, stop - first), job.scores[first * size :]
            invoke(job.forward, network, first, count, first)
            invoke(job.write, network, first, count, scores)
            invoke(job.derive, job.targets, network.rows[first : first + count], scores, job.losses[first:])
            for i in range(count):
                deltas = span(job.deltas)[last.outputs + (first + i) * last.output_pitch :]
                for j in range(0, size, LANES):
                    store(deltas, j, rounded(load_floats(scores, i * size + j, size - j)))
            invoke(job.backward, network, first, count, job.flipped, job.deltas)

    @helper
    def add_sparse_rows(network: Network, layer: Layer, deltas: Any, slopes: Any) -> None:
        points, constant = network.points, layer.n_inputs * width
        for at in range(0, constant + width, width):
            store(slopes, at, filled_like(load_panel(slopes, at), 0.0))
        for i in range(len(network.rows)):
            (start, stop), own = extent_of(points, network.rows[i]), load_panel(deltas, i * layer.output_pitch)
            store(slopes, constant, load_panel(slopes, constant) + own)
            for entry in range(start, stop):
                at = points.columns[entry] * width
                store(slopes, at, fused(own, value_at(points, entry), load_panel(slopes, at)))

    @helper
    def step(job: _Job, start: int, stop: int, n_penalised: int) -> float:
        """Move a stretch of the parameters, and return the squares that its first so many had."""
        parameters = span(job.network.parameters)
        firsts = span(job.firsts)
        seconds = span(job.seconds)
        squares = floats(0.0)
        method, decay, second_decay, unit = job.method, job.first_decay, job.second_decay, 1 / job.weight
        for at in range(start, stop, LANES):
            values, slopes = load(parameters, at), load(span(job.slopes), at)
            if method == GRADIENT:
                store(firsts, at, load(firsts, at) + slopes)
                continue
            if at - start < n_penalised:
                squares, slopes = fused(widen(values), widen(values), squares), fused(values, job.alpha, slopes)
            slopes = _flushed(slopes * unit, _NEGLIGIBLE)
            if method == ADAM:
                first = fused(load(firsts, at), decay, slopes * (1 - decay))
                second = fused(load(seconds, at), second_decay, slopes * slopes * (1 - second_decay))
                store(seconds, at, where(second < _NEGLIGIBLE**2, filled_like(second, 0.0), second))
                move = first * -job.step_size / (square_root(second) + job.epsilon)
            else:
                first = fused(load(firsts, at), decay, slopes * -job.step_size)
                move = fused(first, decay, slopes * -job.step_size) if method == NESTEROV else first
            store(firsts, at, _flushed(first, _NEGLIGIBLE))
            store(parameters, at, _flushed(values + move, _NEGLIGIBLE))
        return sum_of(squares)

    @helper
    def flip(job: _Job, layer: Layer, rows: tuple[int, int], column: int) -> None:
        parameters = span(job.network.parameters)[layer.start + column * (layer.n_inputs + 1) :]
        for row in range(rows[0], min(rows[1], layer.n_inputs)):
            lanes = span(job.flipped)[layer.flipped_start + (row & -width) * layer.n_outputs + (row & width - 1) :]
            for j in range(min(width, layer.n_outputs - column)):
                lanes[(column + j) * width] = parameters[row * width + j]

    def move(job: _Job, task: int, n_tasks: int) -> None:
        network, n_done = job.network, 0
        for index in range(len(network.layers)):
            layer, is_sparse = network.layers[index], network.is_sparse and index == 0
            depth, n_panels = layer.n_inputs + 1, -(-layer.n_outputs // width)
            height = depth if is_sparse else _PIECE
            n_pieces = -(-depth // height) * n_panels
            for piece in range(*part_bounds(n_pieces, task, n_tasks)):
                first, column = piece // n_panels * height, piece % n_panels * width
                stop, start = min(first + height, depth), layer.start + column * depth
                deltas, slopes = span(job.deltas)[layer.outputs + column :], span(job.slopes)[start:]
                if is_sparse:
                    add_sparse_rows(network, layer, deltas, slopes)
                for row in range(first, first if is_sparse else stop, BEST_HEIGHT):
                    inputs = span(network.values)[layer.inputs + row :], layer.input_pitch, 1
                    tile(
                        (slopes[row * width :], width, stop - row),
                        inputs,
                        (deltas, layer.output_pitch),
                        len(network.rows),
                    )
                n_penalised = (layer.n_inputs - first) * width
                job.squares[n_done + piece] = step(job, start + first * width, start + stop * width, n_penalised)
                if index and job.method != GRADIENT:
                    flip(job, layer, (first, stop), column)
            n_done += n_pieces

    return Kernel(find_deltas, variant=str(is_single)), Kernel(move, variant=str(is_single))


_KERNELS = {is_single: _kernels(is_single) for is_single in (False, True)}
type Parameters = tuple[list[NDArray[Any]], list[NDArray[Any]]]  # Coefficients and intercepts, by layer.


class Trainer:
    """Trains a copy of the parameters, in the precision of the first. `job.rate` and `job.n_steps` may be set."""

    def __init__(self, parameters: Parameters, recipe: Recipe, is_sparse: bool, n_threads: int) -> None:
        self.sizes, is_single = [len(parameters[0][0]), *map(len, parameters[1])], parameters[0][0].itemsize == 4
        self._recipe, self._n_threads, size, passes = recipe, n_threads, recipe.batch_size, PASSES[is_single]
        # Noise on every value makes a sparse row dense.
        self.layout = layout = Layout(self.sizes, is_single, size, is_sparse=is_sparse and not recipe.input_noise)
        self.job = job = _Job(method=METHODS.index(recipe.method), derive=DERIVERS[recipe.loss], **passes._asdict())
        for name in ("alpha", "batch_size", "first_decay", "second_decay", "epsilon"):
            setattr(job, name, getattr(recipe, name))
        job.network, (job.find_deltas, job.move) = layout.new_network(recipe.activation, Values()), _KERNELS[is_single]
        job.deltas = new_values(layout.n_values, is_single)
        job.scores = np.empty(size * self.sizes[-1])
        job.losses = np.empty(size)
        job.slopes, job.firsts, job.seconds = (new_values(layout.n_parameters, is_single) for _ in range(3))
        job.squares = np.zeros(
            sum((each.n_inputs // _PIECE + 1) * (each.n_outputs // layout.width + 1) for each in layout.layers)
        )
        job.team = new_team(count_parts(n_threads, size * layout.n_parameters // _PRODUCTS_WORTH_A_THREAD), job)
        self.set_parameters(parameters)

    def set_parameters(self, parameters: Parameters) -> None:
        self.job.network.parameters, self.job.flipped = self.layout.pack(*parameters), self.layout.flip(parameters[0])

    def parameters(self) -> Parameters:
        return self.layout.unpack(self.job.network.parameters)

    def moments(self) -> list[Parameters]:
        return [self.layout.unpack(each) for each in (self.job.firsts, self.job.seconds)]

    def set_moments(self, moments: list[Parameters]) -> None:
        self.job.firsts, self.job.seconds = (self.layout.pack(*each) for each in moments)

    def set_rows(self, X: Matrix, y: NDArray[Any], weights: NDArray[np.float64] | None) -> None:
        """y is class numbers for a softmax, or has a column per score."""
        self.job.network.points, self.job.targets = as_points(X), Targets(n_scores=self.sizes[-1])
        if y.ndim == 1:
            self.job.targets.labels = np.ascontiguousarray(y, np.int32)
        else:
            self.job.targets.values = np.ascontiguousarray(y, np.float64)
        if weights is not None:
            self.job.targets.weights = np.ascontiguousarray(weights)

    def scores(self, X: Matrix) -> NDArray[np.float64]:
        parameters = self.job.network.parameters
        return scores_of(X, self.sizes, self._recipe.activation, parameters, self.layout.is_single, self._n_threads)

    def draw(self, seed: int, n_rows: int) -> None:
        """Renew the noise and the masks, with enough for so many rows."""
        recipe, network, random = self._recipe, self.job.network, np.random.default_rng(seed)
        network.seed, widest = seed, max(self.sizes[1:])
        n_noisy, n_masks = (min(max(n_rows * size, _FEWEST_DRAWS), _MOST_DRAWS) for size in (self.sizes[0], widest))
        if recipe.input_noise:
            network.noise = random.normal(0, recipe.input_noise, n_noisy + self.sizes[0])
        if recipe.dropout:
            network.masks, network.n_masks = new_values(n_masks + widest, self.layout.is_single), n_masks
            network.kept_share, masks = 1 - recipe.dropout, self.layout.array_of(network.masks)
            masks[:] = (random.random(len(masks)) < network.kept_share) / network.kept_share

    def run(self, order: NDArray[np.int32]) -> tuple[float, float]:
        """Take a step per batch of these rows. Return the sums of their losses and of their penalties."""
        job, size = self.job, self._recipe.batch_size
        job.loss = job.penalty = 0.0
        for start, stop in batches(
            0, len(order), size * max(_PRODUCTS_PER_CALL // (size * self.layout.n_parameters), 1)
        ):
            job.order = order[start:stop]
            run_team(job.team, _run_batches, job)
        return job.loss, job.penalty

    def gradient(self, parameters: Parameters, order: NDArray[np.int32]) -> tuple[float, Parameters]:
        """Under the method "gradient", return the weighted sum of the losses and its derivatives."""
        self.set_parameters(parameters)
        self.layout.array_of(self.job.firsts).fill(0)
        return self.run(order)[0], self.layout.unpack(self.job.firsts)

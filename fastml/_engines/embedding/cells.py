"""A kd-tree over an embedding, and the list of masses that stands for all its points as seen from one box."""

import math

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import bit_length, count_bits, first_lanes
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Int32s, Int64s, Struct
from fastml._core.rows import filled_like
from fastml._core.simd import (
    LANES,
    lane_numbers,
    load,
    load_16,
    mask_bits,
    maximum,
    minimum,
    padded,
    store,
    store_packed,
)
from fastml._engines.distances.points import as_points
from fastml._engines.distances.splitting import split

LEAF_SIZE = 24
_SMOOTH = 1 / 16  # The forces are smooth near zero, so a small cell needn't be far away.


class Cells(Struct):
    """Nodes are numbered as in `splitting`. Coordinates lie axis by axis, `pitch` or `node_pitch` apart."""

    n_axes: int
    places: Float32s  # The embedding, `stride` floats per row.
    stride: int
    squared_angle: float
    n_leaves: int
    rows: Int32s
    starts: Int64s
    pitch: int
    points: Float32s  # In the order of `rows`.
    node_pitch: int
    centres: Float32s
    lows: Float32s
    highs: Float32s
    masses: Float32s
    squared_sizes: Float32s


class Masses(Struct):
    """A thread's list. It ends with a vector of massless entries."""

    count: int
    pitch: int
    places: Float32s
    masses: Float32s
    waiting: Int32s
    box: Float32s  # Per axis, the least and the greatest coordinate of those who see it.


def new_cells(places: NDArray[np.float32], n_axes: int, angle: float, n_threads: int) -> Cells:
    cells = Cells(n_axes=n_axes, places=places, stride=places.shape[1], squared_angle=angle * angle)
    sort_into_cells(cells, n_threads)
    cells.pitch, cells.node_pitch = len(places) + LEAF_SIZE, 2 * cells.n_leaves + LANES
    cells.points = padded(n_axes * cells.pitch, "f4")
    cells.centres, cells.lows, cells.highs = (padded(n_axes * cells.node_pitch, "f4") for _ in range(3))
    cells.masses, cells.squared_sizes = (padded(cells.node_pitch, "f4") for _ in range(2))
    return cells


def sort_into_cells(cells: Cells, n_threads: int) -> None:
    """Any order gives sound cells. A fresh one gives small ones."""
    splits = split(as_points(cells.places), LEAF_SIZE, LANES, n_threads)
    cells.n_leaves, cells.rows, cells.starts = splits.n_leaves, splits.rows, splits.starts


def squared_leaf_sizes(cells: Cells) -> NDArray[np.float32]:
    return cells.squared_sizes[cells.n_leaves : 2 * cells.n_leaves]


def new_masses(cells: Cells) -> Masses:
    pitch = cells.pitch + cells.node_pitch + 4 * LANES
    masses = Masses(pitch=pitch, places=padded(cells.n_axes * pitch, "f4"), masses=padded(pitch, "f4"))
    masses.waiting, masses.box = padded(cells.node_pitch, "i4"), padded(2 * cells.n_axes, "f4")
    return masses


@helper
def _set_size(cells: Cells, node: int) -> None:
    size = 0.0
    for at in range(node, cells.n_axes * cells.node_pitch, cells.node_pitch):
        size = maximum(size, np.float64(cells.highs[at] - cells.lows[at]))
    cells.squared_sizes[node] = size * size


@helper
def measure_leaves(cells: Cells, first: int, stop: int) -> None:
    for leaf in range(first, stop):
        start, end, node = cells.starts[leaf], cells.starts[leaf + 1], cells.n_leaves + leaf
        for axis in range(cells.n_axes):
            total, low, high = 0.0, np.float32(math.inf), np.float32(-math.inf)
            for i in range(start, end):
                cells.points[axis * cells.pitch + i] = value = cells.places[cells.rows[i] * cells.stride + axis]
                total, low, high = total + value, minimum(low, value), maximum(high, value)
            at = axis * cells.node_pitch + node
            cells.centres[at], cells.lows[at], cells.highs[at] = total / (end - start), low, high
        cells.masses[node] = end - start
        _set_size(cells, node)


@kernel
def measure_inner_nodes(cells: Cells) -> None:
    for node in range(cells.n_leaves - 1, 0, -1):
        cells.masses[node] = cells.masses[2 * node] + cells.masses[2 * node + 1]
        share = cells.masses[2 * node + 1] / cells.masses[node]
        for at in range(node, cells.n_axes * cells.node_pitch, cells.node_pitch):
            left = at + node
            cells.centres[at] = cells.centres[left] + (cells.centres[left + 1] - cells.centres[left]) * share
            cells.lows[at] = minimum(cells.lows[left], cells.lows[left + 1])
            cells.highs[at] = maximum(cells.highs[left], cells.highs[left + 1])
        _set_size(cells, node)


@helper
def list_masses(cells: Cells, found: Masses, n_axes: int) -> None:
    """Go down three levels at a time, as a node's descendants there fill a vector. Near leaves give their points."""
    depth = bit_length(cells.n_leaves) - 1
    top = 1 << (depth - 1) % 3 + 1 if depth else 1
    count, n_waiting = _sort_out(cells, found, (top, first_lanes(top)), (0, 0), n_axes)
    done = 0
    while done < n_waiting:
        node, done = found.waiting[done], done + 1
        if node < cells.n_leaves:
            count, n_waiting = _sort_out(cells, found, (LANES * node, 255), (count, n_waiting), n_axes)
            continue
        start, stop = cells.starts[node - cells.n_leaves], cells.starts[node - cells.n_leaves + 1]
        for i in range(0, LEAF_SIZE, LANES):
            for axis in range(n_axes):
                values = load(cells.points, axis * cells.pitch + start + i)
                store(found.places, axis * found.pitch + count + i, values)
            store(found.masses, count + i, filled_like(load(found.masses, 0), 1.0))
        count += stop - start
    store(found.masses, count, filled_like(load_16(found.masses, 0), 0.0))
    found.count = count


@helper
def _sort_out(cells: Cells, found: Masses, nodes: tuple, counts: tuple, n_axes: int) -> tuple[int, int]:
    """List the nodes that look small from the box, and have the others wait."""
    (first, valid), (count, n_waiting) = nodes, counts
    squares = filled_like(load(cells.masses, first), _SMOOTH)
    for axis in range(n_axes):
        centres = load(cells.centres, axis * cells.node_pitch + first)
        gaps = maximum(maximum(found.box[2 * axis] - centres, centres - found.box[2 * axis + 1]), 0.0)
        squares += gaps * gaps
    far = mask_bits(load(cells.squared_sizes, first) < squares * cells.squared_angle) & valid
    for axis in range(n_axes):
        store_packed(
            found.places, axis * found.pitch + count, load(cells.centres, axis * cells.node_pitch + first), far
        )
    store_packed(found.masses, count, load(cells.masses, first), far)
    store_packed(found.waiting, n_waiting, lane_numbers() + first, valid & ~far)
    return count + count_bits(far), n_waiting + count_bits(valid & ~far)

"""The SIMD layer, spans, structs, ordering and random numbers, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from fastml._core import simd
from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, Int64s, address_of_array
from fastml._core.ordering import Heap, heap_pop, heap_push, new_heap, new_sorter, partition, radix_sort
from fastml._core.random import advance, below, random_bits, random_fraction
from fastml._core.rows import widen
from fastml._core.simd import LANES, load, store
from fastml._core.vector_math import log
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("without_disk_cache")


@pytest.fixture
def without_disk_cache(monkeypatch):
    """The cache doesn't notice edits to the kernels in this file."""
    monkeypatch.setattr("fastml._core.cache.save", lambda name, compiled: None)


@kernel
def vector_operations(x: Float64s, y: Float64s, out: Float64s) -> None:
    a, b = load(x, 0), load(y, 0)
    store(out, 0, simd.running_sum(a))
    store(out, LANES, simd.where(a < b, a * b - 1, 0.5))
    first, second = simd.zip_lanes(a, b)
    store(out, 2 * LANES, first)
    store(out, 3 * LANES, simd.unzip(first, second)[1])
    out[4 * LANES], out[4 * LANES + 1], out[4 * LANES + 2] = simd.sum_of(a), simd.smallest(a), simd.largest(a)
    out[4 * LANES + 3] = simd.mask_bits(a >= b)


@given(*[arrays(float, LANES, elements=st.integers(-99, 99))] * 2)
def test_vector_operations(a, b):
    out = np.zeros(4 * LANES + 4)
    vector_operations(a, b, out)
    reductions = [a.sum(), a.min(), a.max(), (a >= b) @ 2 ** np.arange(LANES)]
    assert_array_equal(
        out, np.r_[a.cumsum(), np.where(a < b, a * b - 1, 0.5), np.c_[a, b].ravel()[:LANES], b, reductions]
    )


@kernel
def logarithms(values: Float64s) -> None:
    for i in range(0, len(values), LANES):
        store(values, i, log(load(values, i)))


def test_log():
    values = np.r_[np.geomspace(1e-300, 1e300, 4000), np.linspace(0.5, 2, 3999), 1]
    expected = np.log(values)
    logarithms(values)
    assert_allclose(values, expected, rtol=1e-15)


@kernel
def gather_every_third(values: Float32s, indices: Int32s, out: Float64s) -> None:
    store(out, 0, simd.gather(values, indices, 3))


def test_gather():
    values, indices, out = np.arange(60, dtype="f4") / 7, np.array([3, 19, 0, 7, 7, 1, 12, 5], "i4"), np.zeros(LANES)
    gather_every_third(values, indices, out)
    assert_array_equal(out, values[3 * indices])


@kernel
def partition_both(ints: Int32s, floats: Float64s, bits: Bytes, size: int, int_spill: Int32s, spill: Float64s) -> int:
    partition(ints, bits, size, int_spill)
    return partition(floats, bits, size, spill)


@given(arrays(bool, st.integers(1, 70)))
def test_partition_is_stable_and_stays_in_bounds(chosen):
    size, room = len(chosen), len(chosen) + 2 * LANES
    ints = np.arange(room, dtype="i4")
    floats = np.arange(room, dtype="f8")
    bits = np.packbits(chosen, bitorder="little")
    assert partition_both(ints, floats, bits, size, np.empty_like(ints), np.empty_like(floats)) == chosen.sum()
    expected = np.r_[np.argsort(~chosen, kind="stable"), size:room]
    assert_array_equal(ints, expected)
    assert_array_equal(floats, expected)


@given(st.integers(1, 3000), st.sampled_from([0, 1, 300, 2**20, 2**31 - 1]))
def test_radix_sort(size, largest_key):
    keys, sorter = np.random.default_rng(size).integers(largest_key + 1, size=size), new_sorter(size)
    buffers = {id(each): each for each in (sorter.items, sorter.spare_items)}
    sorter.keys[:size], sorter.items[:size], sorter.size, sorter.largest_key = keys, range(size), size, largest_key
    radix_sort(sorter)
    assert any(np.array_equal(items[:size], keys.argsort(kind="stable")) for items in buffers.values())


@kernel
def heap_sort(heap: Heap, priorities: Float64s, order: Int64s) -> None:
    for i in range(len(priorities)):
        heap_push(heap, priorities[i], i)
    for i in range(len(priorities)):
        order[i] = heap_pop(heap)


@given(arrays(float, st.integers(0, 50), elements=st.integers(-9, 9)))
def test_heap(priorities):
    order = np.empty(len(priorities), np.int64)
    heap_sort(new_heap(len(priorities)), priorities, order)
    assert_array_equal(np.sort(order), np.arange(len(order)))
    assert_array_equal(priorities[order], np.sort(priorities))


@kernel
def draw(seed: int, bits: Int64s, fractions: Float64s, digits: Int64s) -> None:
    state = seed
    for i in range(len(bits)):
        state = advance(state)
        bits[i], fractions[i], digits[i] = random_bits(seed, i), random_fraction(seed, i), below(10, state)


def test_random_streams():
    bits, fractions, digits = np.empty(50_000, np.int64), np.empty(50_000), np.empty(50_000, np.int64)
    draw(0, bits, fractions, digits)
    assert bits.view(np.uint64)[0] == 0xE220A8397B1DCDAF  # SplitMix64's first output for seed 0.
    assert_allclose(np.bincount((fractions * 10).astype(int)), 5000, rtol=0.05)
    assert_allclose(np.bincount(digits[1:] * 10 + digits[:-1]), 500, rtol=0.2)


@pytest.mark.parametrize("wrong", [np.zeros(8, "f4"), np.zeros(16)[::2], np.zeros(8, ">f8")])
def test_arrays_that_a_kernel_would_misread_are_refused(wrong):
    with pytest.raises(TypeError, match="C-contiguous array of float64"):
        logarithms(wrong)


def test_bounds_checks_cover_spans():
    code = """
        from fastml._core.ordering import new_sorter, radix_sort
        sorter = new_sorter(4)
        sorter.size = 100
        try:
            radix_sort(sorter)
        except IndexError:
            print("caught")
    """
    assert run_python(code, NUMBA_BOUNDSCHECK=1) == "caught"


def test_an_arrays_address_is_numpys():
    for array in (np.arange(9.0), np.arange(9)[3:], np.broadcast_to(np.int8(1), (2, 2)), np.empty(0)):
        assert address_of_array(array) == array.ctypes.data


@kernel
def widen_longs(longs: Int64s, out: Float64s) -> None:
    store(out, 0, widen(load(longs, 0)))


@given(arrays(np.int64, LANES, elements=st.integers(-(2**63), 2**63 - 1) | st.sampled_from([2**53 + 1, -(2**63)])))
def test_longs_round_to_the_nearest_float(longs):
    widen_longs(longs, out := np.empty(LANES))
    assert out.tobytes() == longs.astype(float).tobytes()

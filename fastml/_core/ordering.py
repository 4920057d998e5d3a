"""Sorting, partitioning and priority queues for kernels."""

from fastml._core.bits import bit_length, count_bits
from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Struct
from fastml._core.simd import LANE_BITS, LANES, load, padded, store_packed, where
from fastml._core.spans import copy

_MAX_DIGIT_BITS = 11
_FEW_KEYS = 20


class Sorter(Struct):
    """Sorts the first `size` of `keys`, each in [0, largest_key], and moves `items` along."""

    keys: Int32s
    items: Int32s
    size: int
    largest_key: int
    spare_keys: Int32s
    spare_items: Int32s
    offsets: Int32s


def new_sorter(capacity: int) -> Sorter:
    buffers = {name: padded(capacity, "i4") for name in ("keys", "items", "spare_keys", "spare_items")}
    return Sorter(offsets=padded(1 << _MAX_DIGIT_BITS, "i4"), **buffers)


@kernel
def radix_sort(sorter: Sorter) -> None:
    """Sort stably. The result is in `sorter.keys` and `sorter.items`, which may have been swapped."""
    if sorter.size <= _FEW_KEYS:
        _sort_by_insertion(sorter.keys[: sorter.size], sorter.items)
        return
    key_bits = bit_length(sorter.largest_key | 1)
    # More buckets than keys would cost more to sum than they save.
    widest_digit = max(4, min(bit_length(sorter.size), _MAX_DIGIT_BITS))
    n_passes = (key_bits + widest_digit - 1) // widest_digit
    digit_bits = (key_bits + n_passes - 1) // n_passes
    mask, offsets = (1 << digit_bits) - 1, sorter.offsets
    for done in range(n_passes):
        keys, items, shift = sorter.keys, sorter.items, done * digit_bits
        for digit in range(mask + 1):
            offsets[digit] = 0
        for i in range(sorter.size):
            offsets[keys[i] >> shift & mask] += 1
        total = 0
        for digit in range(mask + 1):
            total, offsets[digit] = total + offsets[digit], total
        for i in range(sorter.size):
            key = keys[i]
            place = offsets[key >> shift & mask]
            offsets[key >> shift & mask] = place + 1
            sorter.spare_keys[place], sorter.spare_items[place] = key, items[i]
        sorter.keys, sorter.spare_keys = sorter.spare_keys, keys
        sorter.items, sorter.spare_items = sorter.spare_items, items


@helper
def _sort_by_insertion(keys: Int32s, items: Int32s) -> None:
    for i in range(1, len(keys)):
        key, item, hole = keys[i], items[i], i
        while hole > 0 and keys[hole - 1] > key:
            keys[hole], items[hole], hole = keys[hole - 1], items[hole - 1], hole - 1
        keys[hole], items[hole] = key, item


@helper
def partition(values: Int32s | Float64s, goes_first: Bytes, size: int, spill: Int32s | Float64s) -> int:
    """Stably move to the front the values whose bit is set, in a byte per vector; return their count.

    Nothing past `size` is written, as another thread may be at work there.
    """
    # The front is packed in place, but for the last vector's part: that goes ahead of the spilled rest.
    n_first, n_whole = 0, size - 1 & -LANES
    last, last_bits = load(values, n_whole), goes_first[n_whole >> LANE_BITS] & (1 << size - n_whole) - 1
    store_packed(spill, 0, last, last_bits)
    spilled = spill[count_bits(last_bits) :]
    for i in range(0, n_whole, LANES):
        vector, bits = load(values, i), goes_first[i >> LANE_BITS]
        store_packed(values, n_first, vector, bits)
        store_packed(spilled, i - n_first, vector, ~bits)
        n_first += count_bits(bits)
    store_packed(spilled, n_whole - n_first, last, ~last_bits)
    copy(spill, values[n_first:], size - n_first)
    return n_first + count_bits(last_bits)


class Heap(Struct):
    """A priority queue whose top, at index 0, has the lowest priority value."""

    priorities: Float64s
    items: Int32s
    size: int


def new_heap(capacity: int) -> Heap:
    return Heap(priorities=padded(capacity, "f8"), items=padded(capacity, "i4"))


@helper
def heap_push(heap: Heap, priority: float, item: int) -> None:
    hole = heap.size
    heap.size += 1
    while hole > 0 and heap.priorities[(hole - 1) >> 1] > priority:
        parent = (hole - 1) >> 1
        heap.priorities[hole], heap.items[hole] = heap.priorities[parent], heap.items[parent]
        hole = parent
    heap.priorities[hole], heap.items[hole] = priority, item


@helper
def heap_pop(heap: Heap) -> int:
    """Remove the top and return its item."""
    top, priorities = heap.items[0], heap.priorities
    heap.size -= 1
    hole, last = 0, heap.size
    while 2 * hole + 1 < last:
        child = 2 * hole + 1
        child += priorities[child + 1] < priorities[child]
        if priorities[child] >= priorities[last]:
            break
        priorities[hole], heap.items[hole] = priorities[child], heap.items[child]
        hole = child
    priorities[hole], heap.items[hole] = priorities[last], heap.items[last]
    return top


@helper
def last_up_to(values: Int32s, start: int, count: int, key: int) -> int:
    """Return the place of the last value not over the key in an ascending stretch, or else its start."""
    while count > 1:
        half = count >> 1
        start, count = where(values[start + half] <= key, start + half, start), count - half
    return start

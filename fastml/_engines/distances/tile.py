"""The register tile: the keys (see `codes`) between six rows and a panel of lanes."""

from typing import Any

from fastml._core import words
from fastml._core.jit import helper
from fastml._core.memory import Int32s
from fastml._core.simd import Vector, bits_to_float, float_to_bits, loader, maximum
from fastml._core.spans import prefetch
from fastml._engines.distances.codes import BYTES, FLOATS, SHORTS, WIDTH
from fastml._engines.distances.metrics import CHEBYSHEV, EUCLIDEAN, MANHATTAN

HEIGHT = 6
load_lanes = loader(WIDTH)

OPERATIONS = {
    (BYTES, EUCLIDEAN): words.add_byte_products,
    (SHORTS, EUCLIDEAN): words.add_short_products,
    (BYTES, MANHATTAN): words.add_larger_bytes,
    (SHORTS, MANHATTAN): words.add_larger_shorts,
    (SHORTS, CHEBYSHEV): words.keep_largest_short_gaps,
    (FLOATS, EUCLIDEAN): words.add_squared_gaps,
    (FLOATS, MANHATTAN): words.add_absolute_gaps,
    (FLOATS, CHEBYSHEV): words.keep_largest_gaps,
}


@helper
def _same(sums: Vector) -> Vector:
    return sums


@helper
def _larger_half(sums: Vector) -> Vector:
    return maximum(sums & 0xFFFF, sums >> 16)


def new_tile(precision: int, norm: int, *, fetches: bool = False) -> Any:
    """Return a helper for six vectors of keys. If it `fetches`, it prefetches half a panel from any `coming` on."""
    add, start, finish = OPERATIONS[precision, norm], _same, _same
    if precision == FLOATS:  # These sums are never negative, so their bits order as they do.
        start, finish = bits_to_float, float_to_bits
    elif precision == SHORTS and norm == CHEBYSHEV:
        finish = _larger_half

    @helper
    def tile(rows: Any, panel: Int32s, pitch: int, n_words: int, coming: int) -> Any:
        first = second = third = fourth = fifth = sixth = start(load_lanes(panel, 0))
        step = WIDTH >> 1 if coming else 0
        word, place = 0, pitch
        while place <= n_words * pitch:  # LLVM would unroll a plain count, and then run out of registers.
            lanes = load_lanes(panel, place)
            if fetches:
                for line in range(0, max(WIDTH >> 1, 16), 16):
                    prefetch(panel, coming + word * step + line)
            first, second = add(first, rows[0][word], lanes), add(second, rows[1][word], lanes)
            third, fourth = add(third, rows[2][word], lanes), add(fourth, rows[3][word], lanes)
            fifth, sixth = add(fifth, rows[4][word], lanes), add(sixth, rows[5][word], lanes)
            word, place = word + 1, place + pitch
        return finish(first), finish(second), finish(third), finish(fourth), finish(fifth), finish(sixth)

    return tile


@helper
def six_rows(codes: Int32s, pitch: int, numbers: Int32s) -> Any:
    """Return the codes of the first six numbers. If there are fewer, the last is repeated."""
    last = len(numbers) - 1
    return (
        codes[numbers[0] * pitch :],
        codes[numbers[min(1, last)] * pitch :],
        codes[numbers[min(2, last)] * pitch :],
        codes[numbers[min(3, last)] * pitch :],
        codes[numbers[min(4, last)] * pitch :],
        codes[numbers[min(5, last)] * pitch :],
    )

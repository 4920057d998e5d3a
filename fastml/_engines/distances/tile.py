"""The register tile: the keys (see `codes`) between six rows and a panel of lanes."""

from typing import Any

from fastml._core import words
from fastml._core.jit import helper
from fastml._core.memory import Int32s
from fastml._core.simd import Vector, loader, maximum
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


def new_tile(precision: int, norm: int, *, fetches: bool = False) -> Any:
    """Return a helper for six vectors of keys. If it `fetches`, it prefetches half a panel from any `coming` on."""
    add = OPERATIONS[precision, norm]

    @helper
    def finish(sums: Vector) -> Vector:
        return maximum(sums & 0xFFFF, sums >> 16) if precision == SHORTS and norm == CHEBYSHEV else sums

    @helper
    def tile(rows: Any, panel: Int32s, pitch: int, n_words: int, coming: int) -> Any:
        first = second = third = fourth = fifth = sixth = load_lanes(panel, 0)
        step = WIDTH >> 1 if coming else 0
        word, place = 0, pitch
        while True:  # LLVM would unroll a plain count, and then run out of registers.
            lanes = load_lanes(panel, place)
            if fetches:
                for line in range(0, max(WIDTH >> 1, 16), 16):
                    prefetch(panel, coming + word * step + line)
            first, second = add(first, rows[0][word], lanes), add(second, rows[1][word], lanes)
            third, fourth = add(third, rows[2][word], lanes), add(fourth, rows[3][word], lanes)
            fifth, sixth = add(fifth, rows[4][word], lanes), add(sixth, rows[5][word], lanes)
            word, place = word + 1, place + pitch
            if place > n_words * pitch:
                return finish(first), finish(second), finish(third), finish(fourth), finish(fifth), finish(sixth)

    @helper
    def in_halves(rows: Any, panel: Int32s, pitch: int, n_words: int, coming: int) -> Any:
        """Differences need registers too. The compiler drops the rows that go unused."""
        upper = tile(rows, panel, pitch, n_words, coming)
        lower = tile((rows[3], rows[4], rows[5], rows[0], rows[1], rows[2]), panel, pitch, n_words, 0)
        return upper[0], upper[1], upper[2], lower[0], lower[1], lower[2]

    return in_halves if precision == FLOATS else tile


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

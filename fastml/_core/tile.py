"""The register tile of all products of floats.

They work on blocks that are already shifted and in the cache, where BLAS would copy its operands once more.
"""

from typing import Any

from fastml._core import cpu
from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.rows import add_to, filled_like, fused
from fastml._core.simd import LANES, Vector, loader

_HAS_32_REGISTERS = cpu.REGISTER_BYTES == 64
HEIGHT = 8 if _HAS_32_REGISTERS else 4
BEST_HEIGHT = 8 if _HAS_32_REGISTERS else 6  # Faster, for callers who need no power of two.


def widths_for(is_single: bool) -> tuple[int, int]:
    """Return the columns of the narrow tile and of the wide one, whose sums fill half of the registers."""
    narrow = 2 * LANES if is_single else LANES
    return narrow, 2 * narrow if _HAS_32_REGISTERS else narrow


def register_tile(width: int, add: Any, keep: Any, height: int = HEIGHT) -> Any:
    """Return a helper that meets 4 to 8 rows with `width` lanes. It takes `out` and the last three of `new_tile`'s.

    `add(lanes, value, sums)` makes one step for one row, and `keep(out, row, sums)` gets each row's outcome, in order.
    """
    load_right, n_lower = loader(width), height - 4

    @helper
    def add_four(sums: Any, left: Any, stride: int, last: int, right: Vector) -> Any:
        """Rows past the last repeat it. They are never kept, so LLVM drops them."""
        return (
            add(right, left[0], sums[0]),
            add(right, left[min(1, last) * stride], sums[1]),
            add(right, left[min(2, last) * stride], sums[2]),
            add(right, left[min(3, last) * stride], sums[3]),
        )

    @helper
    def tile(out: Any, left: Any, right: Any, depth: int) -> None:
        (lefts, step, stride), (rights, pitch) = left, right
        zeros, at, place = filled_like(load_right(rights, 0), 0.0), 0, 0
        upper = lower = zeros, zeros, zeros, zeros
        while place < depth * pitch:  # LLVM would unroll a plain count, and then run out of registers.
            upper = add_four(upper, lefts[at:], stride, 3, load_right(rights, place))
            if n_lower:
                lower = add_four(lower, lefts[at + 4 * stride :], stride, n_lower - 1, load_right(rights, place))
            at, place = at + step, place + pitch
        for i in range(4):
            keep(out, i, upper[i])
        for i in range(n_lower):
            keep(out, i + 4, lower[i])

    return tile


@helper
def _add_row(out: tuple[Float64s, int], row: int, sums: Vector) -> None:
    add_to(out[0], row * out[1], sums)


def new_tile(is_single: bool) -> Any:
    """Return a helper for `sums[i, j] += Σ lefts[k * step + i * stride] * rights[k * pitch + j]`, over k < depth.

    Its arguments are `(sums, their pitch), (lefts, step, stride), (rights, pitch), depth`, and the number of columns
    that are wanted. It does `HEIGHT` rows, and one of the two widths. The sums are float64 in any case.
    """
    narrow, wide = widths_for(is_single)
    narrow_tile, wide_tile = register_tile(narrow, fused, _add_row), register_tile(wide, fused, _add_row)

    @helper
    def tile(out: tuple[Float64s, int], left: Any, right: Any, depth: int, n_columns: int) -> None:
        if n_columns > narrow or narrow == wide:
            wide_tile(out, left, right, depth)
        else:
            narrow_tile(out, left, right, depth)

    return tile

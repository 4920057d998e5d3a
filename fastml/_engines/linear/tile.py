"""The register tile of all matrix products here.

They work on blocks that are already shifted and in the cache, where BLAS would copy its operands once more.
"""

from typing import Any

from fastml._core import cpu
from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.rows import add_to, fused
from fastml._core.simd import LANES, Vector, loader

_HAS_32_REGISTERS = cpu.REGISTER_BYTES == 64
HEIGHT = 8 if _HAS_32_REGISTERS else 4


def widths_for(is_single: bool) -> tuple[int, int]:
    """Return the columns of the narrow tile and of the wide one, whose sums fill half of the registers."""
    narrow = 2 * LANES if is_single else LANES
    return narrow, 2 * narrow if _HAS_32_REGISTERS else narrow


@helper
def _first_four(left: Any, stride: int, right: Vector) -> Any:
    return right * left[0], right * left[stride], right * left[2 * stride], right * left[3 * stride]


@helper
def _add_four(sums: Any, left: Any, stride: int, right: Vector) -> Any:
    return (
        fused(right, left[0], sums[0]),
        fused(right, left[stride], sums[1]),
        fused(right, left[2 * stride], sums[2]),
        fused(right, left[3 * stride], sums[3]),
    )


def _new_tile(width: int) -> Any:
    load_right, half = loader(width), HEIGHT - 4

    @helper
    def add_product(out: Any, left: Any, right: Any, depth: int) -> None:
        (sums, sum_pitch), (lefts, step, stride), (rights, pitch) = out, left, right
        upper = _first_four(lefts, stride, load_right(rights, 0))
        lower = _first_four(lefts[half * stride :], stride, load_right(rights, 0))
        at, place = step, pitch
        while place < depth * pitch:  # LLVM would unroll a plain count, and then run out of registers.
            upper = _add_four(upper, lefts[at:], stride, load_right(rights, place))
            if half:
                lower = _add_four(lower, lefts[at + half * stride :], stride, load_right(rights, place))
            at, place = at + step, place + pitch
        for i in range(4):
            add_to(sums, i * sum_pitch, upper[i])
            if half:
                add_to(sums, (i + half) * sum_pitch, lower[i])

    return add_product


def new_tile(is_single: bool) -> Any:
    """Return a helper for `sums[i, j] += Σ lefts[k * step + i * stride] * rights[k * pitch + j]`, over k < depth.

    Its arguments are `(sums, their pitch), (lefts, step, stride), (rights, pitch), depth`, and the number of columns
    that are wanted. It does `HEIGHT` rows, and one of the two widths. The sums are float64 in any case.
    """
    narrow, wide = widths_for(is_single)
    narrow_tile, wide_tile = _new_tile(narrow), _new_tile(wide)

    @helper
    def tile(out: tuple[Float64s, int], left: Any, right: Any, depth: int, n_columns: int) -> None:
        if n_columns > narrow or narrow == wide:
            wide_tile(out, left, right, depth)
        else:
            narrow_tile(out, left, right, depth)

    return tile

"""Bit operations on int64, for kernels."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fastml._core.jit import helper
from fastml._core.memory import INT64

_FALSE = ir.IntType(1)(0)


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, values: builder.ctpop(values[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.cttz(values[0], _FALSE)


@intrinsic
def bit_length(typing: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(INT64(64), builder.ctlz(values[0], _FALSE))

    return types.int64(types.int64), emit


def _on_raw_bits(instruction: str) -> Any:
    @intrinsic
    def operate(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values)

        return types.int64(types.int64, types.int64), emit

    return operate


# For hashing: int64 arithmetic whose overflow is defined, and a shift that ignores the sign.
wrapping_add, wrapping_multiply, shift_right = map(_on_raw_bits, ("add", "mul", "lshr"))


@helper
def first_lanes(count: int) -> int:
    """Return the mask of so many lanes, up to 64."""
    return -1 if count >= 64 else (1 << count) - 1

"""Arithmetic on 32-bit words that pack four bytes, two int16, or one float32. Words are typed as int32.

Each `add_*` takes sums, one word, and a vector of words. It combines the word with each lane, and adds
the outcome to that lane's sum. Sums of gaps between floats are float32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fastml._core import cpu
from fastml._core.jit import helper
from fastml._core.memory import INT32
from fastml._core.rows import fused
from fastml._core.simd import (
    LANES,
    Vector,
    VectorType,
    bits_to_float,
    broadcast,
    call_llvm,
    constant_lanes,
    float_to_bits,
    maximum,
)

_FLOAT = ir.FloatType()
HAS_DOT_PRODUCTS = cpu.has("avx512vnni") or cpu.has("avxvnni")
HAS_BYTE_PRODUCTS = cpu.has("avx2")
# The largest signed byte in a product, whose unsigned one may be twice that. AVX2 adds two products in int16.
BYTE_LIMIT = 127 if HAS_DOT_PRODUCTS else 90


def _split(builder: Any, words: Any, bits: int) -> Any:
    return builder.bitcast(words, ir.VectorType(ir.IntType(bits), words.type.count * words.type.element.width // bits))


def _portable_products(builder: Any, sums: Any, word: Any, lanes: Any, bits: int) -> Any:
    n_parts = 32 // bits
    wide = ir.VectorType(INT32, sums.type.count * n_parts)
    extend = builder.zext if bits == 8 else builder.sext
    products = builder.mul(extend(_split(builder, word, bits), wide), builder.sext(_split(builder, lanes, bits), wide))
    parts = [
        builder.shuffle_vector(products, products, constant_lanes(range(i, wide.count, n_parts)))
        for i in range(n_parts)
    ]
    total = parts[0]
    for part in parts[1:]:
        total = builder.add(total, part)
    return builder.add(sums, total)


def _byte_products(builder: Any, sums: Any, word: Any, lanes: Any) -> Any:
    if HAS_DOT_PRODUCTS:
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, word, lanes)
    if HAS_BYTE_PRODUCTS:
        name = "llvm.x86.avx2.pmadd.ub.sw" if sums.type.count == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        shorts = _split(builder, sums, 16).type
        pairs = call_llvm(builder, name, shorts, _split(builder, word, 8), _split(builder, lanes, 8))
        return _short_products(builder, sums, pairs, shorts([1] * shorts.count))
    return _portable_products(builder, sums, word, lanes, 8)


def _short_products(builder: Any, sums: Any, word: Any, lanes: Any) -> Any:
    if HAS_DOT_PRODUCTS:
        # The saturating form, which LLVM doesn't split in two for Intel's CPUs. Callers' sums never overflow.
        return call_llvm(builder, f"llvm.x86.avx512.vpdpwssds.{32 * sums.type.count}", sums.type, sums, word, lanes)
    if cpu.has("avx2"):
        name = "llvm.x86.avx2.pmadd.wd" if sums.type.count == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return builder.add(
            sums, call_llvm(builder, name, sums.type, _split(builder, word, 16), _split(builder, lanes, 16))
        )
    return _portable_products(builder, sums, word, lanes, 16)


def _add_larger(products: Callable[..., Any], bits: int, ones: int) -> Callable[..., Any]:
    def operate(builder: Any, sums: Any, word: Any, lanes: Any) -> Any:
        larger = _larger_parts(builder, _split(builder, word, bits), _split(builder, lanes, bits))
        return products(builder, sums, sums.type([ones] * sums.type.count), builder.bitcast(larger, sums.type))

    return operate


def _larger_parts(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.icmp_signed(">", left, right), left, right)


def _keep_larger_shorts(builder: Any, *operands: Any) -> Any:
    sums, word, lanes = (_split(builder, each, 16) for each in operands)
    gaps = builder.sub(lanes, word)
    sizes = _larger_parts(builder, gaps, builder.neg(gaps))
    return builder.bitcast(_larger_parts(builder, sums, sizes), operands[0].type)


def _accumulator(operate: Callable[..., Any]) -> Any:
    """Return an intrinsic that applies `operate` a register at a time, as x86's own intrinsics need."""

    @intrinsic
    def accumulate(typing: Any, sums: Any, word: Any, lanes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = values[0], broadcast(context, builder, values[1], types.int64, sums), values[2]
            width, parts = min(sums.n_lanes, cpu.REGISTER_BYTES // 4), []
            for first in range(0, sums.n_lanes, width):
                some = constant_lanes(range(first, first + width))
                parts.append(operate(builder, *(builder.shuffle_vector(each, each, some) for each in operands)))
            while len(parts) > 1:
                both = constant_lanes(range(2 * parts[0].type.count))
                parts = [builder.shuffle_vector(*pair, both) for pair in zip(parts[::2], parts[1::2], strict=True)]
            return parts[0]

        return sums(sums, types.int64, sums), emit

    return accumulate


add_byte_products = _accumulator(_byte_products)  # The word's bytes are unsigned, and the lanes' are signed.
add_short_products = _accumulator(_short_products)
add_larger_bytes = _accumulator(_add_larger(_byte_products, 8, 0x01010101))
add_larger_shorts = _accumulator(_add_larger(_short_products, 16, 0x00010001))
keep_largest_short_gaps = _accumulator(_keep_larger_shorts)  # One for each half of the word.


@helper
def _gaps(word: int, lanes: Vector) -> Vector:
    return bits_to_float(lanes) - bits_to_float(np.int32(word))


@helper
def _sizes(word: int, lanes: Vector) -> Vector:
    return bits_to_float(float_to_bits(_gaps(word, lanes)) & 0x7FFFFFFF)


@helper
def add_squared_gaps(sums: Vector, word: int, lanes: Vector) -> Vector:
    return fused(_gaps(word, lanes), _gaps(word, lanes), sums)


@helper
def add_absolute_gaps(sums: Vector, word: int, lanes: Vector) -> Vector:
    return sums + _sizes(word, lanes)


@helper
def keep_largest_gaps(sums: Vector, word: int, lanes: Vector) -> Vector:
    return maximum(sums, _sizes(word, lanes))


def _packer(bits: int) -> Any:
    @intrinsic
    def pack(typing: Any, vector: Any) -> Any:
        """Return float64 lanes as words. For integers, they must be whole and fit, with or without a sign."""
        kind = VectorType(types.int32, LANES * bits // 32)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if bits == 32:
                narrow = builder.fptrunc(values[0], ir.VectorType(_FLOAT, LANES))
            else:
                whole = builder.fptosi(values[0], ir.VectorType(INT32, LANES))
                narrow = builder.trunc(whole, ir.VectorType(ir.IntType(bits), LANES))
            return builder.bitcast(narrow, context.get_value_type(kind))

        return kind(vector), emit

    return pack


pack_bytes, pack_shorts, pack_singles = map(_packer, (8, 16, 32))


@helper
def word_of_single(value: float) -> int:
    """Return the bits of the nearest float32."""
    return np.int64(float_to_bits(np.float32(value)))  # type: ignore[return-value]


@helper
def single_of_word(word: int) -> float:
    return np.float64(bits_to_float(np.int32(word)))

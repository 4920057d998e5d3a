"""Vector operations along rows of floats, whose length and type the caller doesn't choose."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fastml._core import cpu
from fastml._core.jit import helper
from fastml._core.memory import INT32, INT64, SpanType, element_address
from fastml._core.simd import (
    LANES,
    Vector,
    VectorType,
    broadcast,
    call_llvm,
    constant_lanes,
    emit_load,
    lane_of,
    load,
    store,
    sum_of,
    zip_lanes,
)

_HAS_SLOW_MASKS = cpu.has("avx") and not cpu.has("avx512f")  # Such a masked store is microcoded on AMD's CPUs.
_SPLITTER = 2.0**27 + 1  # Cuts a float into halves whose products are exact.


def _masked_access(context: Any, builder: Any, span: SpanType, values: Any, count: Any) -> tuple[str, list[Any]]:
    """Return the end of the name of LLVM's masked load and store, and the arguments that they share."""
    data, index = values[:2]
    element_address(context, builder, span, data, builder.sub(builder.add(index, count), INT64(1)))  # To check.
    vector = context.get_value_type(VectorType(span.element))
    address = builder.bitcast(element_address(context, builder, span, data, index), vector.as_pointer())
    counts = broadcast(context, builder, count, types.int64, VectorType(types.int32))
    mask = builder.icmp_signed("<", constant_lanes(range(LANES)), counts)
    return f"v{LANES}{'f' if span.dtype.kind == 'f' else 'i'}{span.element.bitwidth}.p0", [address, INT32(1), mask]


@intrinsic
def _load_some(typing: Any, span: Any, index: Any, count: Any) -> Any:
    kind = VectorType(span.element)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        suffix, arguments = _masked_access(context, builder, span, values, values[2])
        return call_llvm(builder, f"llvm.masked.load.{suffix}", vector, *arguments, vector(None))

    return kind(span, types.int64, types.int64), emit


@intrinsic
def _store_some(typing: Any, span: Any, index: Any, vector: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        suffix, arguments = _masked_access(context, builder, span, values, values[3])
        call_llvm(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), values[2], *arguments)

    return types.none(span, types.int64, VectorType(span.element), types.int64), emit


@helper
def store_some(span: Any, index: int, vector: Vector, count: int) -> None:
    """Write up to `count` lanes from `span[index]` on."""
    if count >= LANES:
        store(span, index, vector)
    elif not _HAS_SLOW_MASKS:
        _store_some(span, index, vector, count)
    else:
        for lane in range(LANES - 1):
            if lane < count:
                span[index + lane] = lane_of(vector, lane)


@intrinsic
def _fenced(typing: Any, vector: Any) -> Any:
    """Return the same lanes, but hide from LLVM how they were made."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        n_words = vector.n_lanes * vector.element.bitwidth // 32
        words = builder.bitcast(values[0], ir.VectorType(ir.FloatType(), n_words))
        fenced = call_llvm(builder, f"llvm.arithmetic.fence.v{n_words}f32", words.type, words)
        return builder.bitcast(fenced, values[0].type)

    return vector(vector), emit


@helper
def store_whole(span: Any, index: int, vector: Vector) -> None:
    """Do as `store`, for lanes that `where` partly took from the same place. LLVM would make that a masked store."""
    store(span, index, _fenced(vector) if _HAS_SLOW_MASKS else vector)


@intrinsic
def widen(typing: Any, vector: Any) -> Any:
    """Return lanes of any type as float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if vector.element == types.int64 and not cpu.has("avx512dq"):
            return _longs_as_floats(builder, values[0])
        convert = builder.fpext if vector.is_float else builder.sitofp if vector.element.signed else builder.uitofp
        return convert(values[0], context.get_value_type(signature.return_type))

    return VectorType(types.float64, vector.n_lanes)(vector), emit


def _longs_as_floats(builder: Any, longs: Any) -> Any:
    """LLVM would convert them one by one. Each half goes into a float's last digits, and only their sum rounds."""
    doubles = ir.VectorType(ir.DoubleType(), longs.type.count)
    high = builder.xor(builder.lshr(longs, longs.type(32)), longs.type(0x453 << 52 | 1 << 31))
    low = builder.or_(builder.and_(longs, longs.type(2**32 - 1)), longs.type(0x433 << 52))
    offset = doubles(2.0**84 + 2.0**63 + 2.0**52)
    return builder.fadd(builder.fsub(builder.bitcast(high, doubles), offset), builder.bitcast(low, doubles))


@intrinsic
def narrow(typing: Any, vector: Any) -> Any:
    """Return float64 lanes as float32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fptrunc(values[0], context.get_value_type(signature.return_type))

    return VectorType(types.float32, vector.n_lanes)(vector), emit


@intrinsic
def filled_like(typing: Any, model: Any, value: Any) -> Any:
    """Return a vector of the model's type, with the value in each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return broadcast(context, builder, values[1], value, model)

    return model(model, value), emit


@intrinsic
def gather_pairs(typing: Any, span: Any, indices: Any, stride: Any) -> Any:
    """Return `span[index * stride]` for sixteen indices, and the values after those. One load fetches both float32."""
    kind = VectorType(types.float32, 2 * LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = [ir.VectorType(ir.DoubleType(), LANES)(None)] * 2
        for lane in range(2 * LANES):
            index = element_address(context, builder, indices, values[1], INT64(lane))
            index = builder.zext(builder.load(builder.bitcast(index, INT32.as_pointer())), INT64)
            pair = element_address(context, builder, span, values[0], builder.mul(index, values[2]), 2)
            pair = builder.load(builder.bitcast(pair, ir.DoubleType().as_pointer()), align=4)
            halves[lane // LANES] = builder.insert_element(halves[lane // LANES], pair, INT32(lane % LANES))
        halves = [builder.bitcast(half, context.get_value_type(kind)) for half in halves]
        parts = [builder.shuffle_vector(*halves, constant_lanes(range(odd, 4 * LANES, 2))) for odd in (0, 1)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(kind, 2)(span, indices, types.int64), emit


@intrinsic
def _load_like(typing: Any, span: Any, index: Any, model: Any) -> Any:
    return emit_load(span, model.n_lanes, model)


@helper
def add_to(span: Any, index: int, vector: Vector) -> None:
    """Add any number of float lanes to float64 values."""
    store(span, index, _load_like(span, index, vector) + widen(vector))


@helper
def load_floats(span: Any, index: int, count: int) -> Vector:
    """Return up to `LANES` of the `count` values from `span[index]` on, as float64, and then zeros."""
    return widen(load(span, index) if count >= LANES else _load_some(span, index, count))


@intrinsic
def fused(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, rounded once if the CPU can. `right` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.fmuladd.v{left.n_lanes}f{left.element.bitwidth}"
        factor = broadcast(context, builder, values[1], right, left)
        return call_llvm(builder, name, factor.type, values[0], factor, values[2])

    return left(left, right, left), emit


@intrinsic
def halves_of(typing: Any, vector: Any) -> Any:
    """Return sixteen lanes as two vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = (constant_lanes(range(start, start + LANES)) for start in (0, LANES))
        parts = [builder.shuffle_vector(values[0], values[0], half) for half in halves]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(VectorType(vector.element), 2)(vector), emit


@helper
def total_of_16(vector: Vector) -> float:
    low, high = halves_of(vector)
    return sum_of(low + high)


@intrinsic
def shift_in(typing: Any, before: Any, vector: Any) -> Any:
    """Return the last lane of `before`, and then all but the last of `vector`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.shuffle_vector(*values, constant_lanes(range(LANES - 1, 2 * LANES - 1)))

    return vector(vector, vector), emit


@helper
def transposed(span: Any, pitch: int) -> Any:
    """Return the first eight columns of eight rows, as vectors."""
    block = (
        load(span, 0), load(span, pitch), load(span, 2 * pitch), load(span, 3 * pitch),
        load(span, 4 * pitch), load(span, 5 * pitch), load(span, 6 * pitch), load(span, 7 * pitch),
    )  # fmt: skip
    return _interleave(_interleave(_interleave(block)))


@helper
def _interleave(block: Any) -> Any:
    """Three rounds of this transpose eight vectors."""
    halves = zip_lanes(block[0], block[4]) + zip_lanes(block[1], block[5])
    return halves + zip_lanes(block[2], block[6]) + zip_lanes(block[3], block[7])


@helper
def round_up(length: int) -> int:
    """Return the length of the whole vectors that hold so many."""
    return length + LANES - 1 & -LANES


@helper
def add_exactly(high: Vector, low: Vector, more: Vector) -> tuple[Vector, Vector]:
    """Add to a sum held in two parts, of which the second collects the first's rounding errors. Takes scalars too."""
    total = high + more
    taken = total - high
    return total, low + ((high - (total - taken)) + (more - taken))


@helper
def product_error(left: Vector, right: float) -> Vector:
    """Return what rounding takes from `left * right` (Dekker, 1971). Takes scalars too."""
    left_scaled, right_scaled = left * _SPLITTER, right * _SPLITTER
    left_high, right_high = left_scaled - (left_scaled - left), right_scaled - (right_scaled - right)
    left_low, right_low = left - left_high, right - right_high
    return (
        ((left_high * right_high - left * right) + left_high * right_low) + left_low * right_high
    ) + left_low * right_low

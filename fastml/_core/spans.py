"""What kernels can do with spans besides indexing and slicing them."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from fastml._core.memory import INT32, INT64, SpanType, element_address, in_region


def _word_address(context: Any, builder: Any, span: SpanType, data: Any, offset: Any) -> Any:
    return builder.bitcast(element_address(context, builder, span, data, offset, 4), INT32.as_pointer())


@intrinsic
def store_word(typing: Any, data: Any, offset: Any, word: Any) -> Any:
    """Write an int32 at any offset of a span of bytes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _word_address(context, builder, data, values[0], values[1])
        in_region(builder, builder.store(values[2], address, align=1), data.name)

    return types.none(data, types.int64, types.int32), emit


@intrinsic
def load_word(typing: Any, data: Any, offset: Any) -> Any:
    """Read an int32 at any offset of a span of bytes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _word_address(context, builder, data, values[0], values[1])
        return in_region(builder, builder.load(address, align=1), data.name)

    return types.int32(data, types.int64), emit


@intrinsic
def prefetch(typing: Any, span: Any, index: Any) -> Any:
    """Start loading `span[index]` into the cache. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        offset = builder.mul(values[1], INT64(span.dtype.itemsize))
        address = builder.gep(builder.extract_value(values[0], 0), [offset])
        kind = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, INT32(0), INT32(3), INT32(1)])

    return types.none(span, types.int64), emit


@intrinsic
def copy(typing: Any, source: Any, destination: Any, count: Any) -> Any:
    """Copy exactly `count` elements between spans that don't overlap."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for span in values[:2]:
            element_address(context, builder, source, span, values[2], count=0)  # For its bounds check.
        origin, target = (builder.extract_value(span, 0) for span in values[:2])
        cgutils.raw_memcpy(builder, target, origin, values[2], source.dtype.itemsize)

    return types.none(source, source, types.int64), emit

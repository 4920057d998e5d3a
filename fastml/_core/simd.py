"""Vectors for kernels, in target-independent LLVM IR.

A vector has `LANES` lanes unless its loader says otherwise, and LLVM spreads them over whatever
registers the CPU has. Sums therefore run in the same order, and give the same bits, on every machine.
Vectors take the usual operators, with a vector or a scalar on the other side;
comparisons give masks. Shuffles and reductions are for `LANES` lanes only.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model
from numpy.typing import DTypeLike, NDArray

from fastml._core.jit import helper
from fastml._core.memory import BYTE, INT32, INT64, SpanType, address_of_array, element_address, in_region, typing_of

LANE_BITS = 3
LANES = 1 << LANE_BITS
_CACHE_LINE = 64
Vector = Any  # The annotation for vectors and masks; they exist only in compiled code.


def padded(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return aligned zeros with room for vector accesses that start at any of the first `length`."""
    memory = np.zeros(length + LANES + _CACHE_LINE, dtype)
    start = -address_of_array(memory) % _CACHE_LINE // memory.itemsize
    return memory[start : start + length + LANES]


class VectorType(types.Type):
    """Numba's type for some values of one scalar type."""

    def __init__(self, element: types.Type, n_lanes: int = LANES) -> None:
        self.element, self.n_lanes = element, n_lanes
        self.is_float = isinstance(element, types.Float)
        super().__init__(f"Vector[{n_lanes} {element}]")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        lane = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, kind.n_lanes))


def constant_lanes(values: Iterable[int]) -> Any:
    lanes = list(values)
    return ir.VectorType(INT32, len(lanes))(lanes)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def broadcast(context: Any, builder: Any, value: Any, kind: types.Type, to: VectorType) -> Any:
    if kind == to:
        return value
    empty = context.get_value_type(to)(None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, to.element), INT32(0))
    return builder.shuffle_vector(first, empty, constant_lanes([0] * to.n_lanes))


def _define_operator(operations: list[Any], on_floats: str, on_integers: str) -> None:
    compares = not on_floats.isalpha()

    def resolve(left: types.Type, right: types.Type | None = None) -> Any:
        kind, other = (left, right) if isinstance(left, VectorType) else (right, left)
        if isinstance(kind, VectorType) and (other == kind or isinstance(other, types.Number | types.Boolean)):
            return (VectorType(types.boolean, kind.n_lanes) if compares else kind)(left, right)
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = next(each for each in signature.args if isinstance(each, VectorType))
        left, right = (broadcast(context, builder, *pair, kind) for pair in zip(values, signature.args, strict=True))
        if compares:
            compare = builder.fcmp_ordered if kind.is_float else builder.icmp_signed
            return compare(on_floats, left, right)
        return getattr(builder, on_floats if kind.is_float else on_integers)(left, right)

    for operation in operations:
        typing_of(operation, types.Type)(resolve)
        lower_builtin(operation, VectorType, types.Any)(emit)
        lower_builtin(operation, types.Number, VectorType)(emit)


_define_operator([operator.add, operator.iadd], "fadd", "add")
_define_operator([operator.sub, operator.isub], "fsub", "sub")
_define_operator([operator.mul, operator.imul], "fmul", "mul")
_define_operator([operator.truediv], "fdiv", "undefined")
_define_operator([operator.and_, operator.iand], "undefined", "and_")
_define_operator([operator.or_, operator.ior], "undefined", "or_")
_define_operator([operator.lshift], "undefined", "shl")
_define_operator([operator.rshift], "undefined", "lshr")  # Shifts in zeros: AVX2 has no other for int64.
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator([getattr(operator, _name)], _symbol, _symbol)


def _filled_with(element: types.Type) -> Any:
    @intrinsic
    def fill(typing: Any, value: Any) -> Any:
        kind = VectorType(element)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return broadcast(context, builder, values[0], element, kind)

        return kind(element), emit

    return fill


floats = _filled_with(types.float64)
ints = _filled_with(types.int32)
longs = _filled_with(types.int64)


@intrinsic
def pair_of(typing: Any, first: Any, second: Any) -> Any:
    kind = VectorType(types.unliteral(first), 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(broadcast(context, builder, values[0], kind.element, kind), values[1], INT32(1))

    return kind(kind.element, kind.element), emit


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """Return 0, 1, 2... as int32."""
    return VectorType(types.int32)(), lambda *_: constant_lanes(range(LANES))


def _vector_address(context: Any, builder: Any, span: SpanType, values: Any, kind: VectorType) -> Any:
    address = element_address(context, builder, span, values[0], values[1], kind.n_lanes)
    return builder.bitcast(address, context.get_value_type(kind).as_pointer())


def emit_load(span: SpanType, n_lanes: int, *unused: types.Type) -> Any:
    """Return the signature and the code of an intrinsic that loads from a span and an index."""
    kind = VectorType(span.element, n_lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _vector_address(context, builder, span, values, kind)
        return in_region(builder, builder.load(address, align=1), span.name)

    return kind(span, types.int64, *unused), emit


def loader(n_lanes: int) -> Any:
    @intrinsic
    def load(typing: Any, span: Any, index: Any) -> Any:
        """Return `span[index : index + n_lanes]`."""
        return emit_load(span, n_lanes)

    return load


load, load_pair, load_16 = map(loader, (LANES, 2, 16))


@intrinsic
def store(typing: Any, span: Any, index: Any, vector: Any) -> Any:
    """Write the lanes from `span[index]` on."""
    kind = VectorType(span.element, vector.n_lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _vector_address(context, builder, span, values, kind)
        in_region(builder, builder.store(values[2], address, align=1), span.name)

    return types.none(span, types.int64, kind), emit


@intrinsic
def with_lane(typing: Any, vector: Any, lane: Any, value: Any) -> Any:
    """Return the vector with one lane replaced. Eight of these beat a hardware gather."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return vector(vector, types.int64, vector.element), emit


@intrinsic
def gather(typing: Any, span: Any, indices: Any, stride: Any) -> Any:
    """Return `span[indices[lane] * stride]` as float64."""
    kind = VectorType(types.float64)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def read(owner: SpanType, data: Any, index: Any) -> Any:
            address = element_address(context, builder, owner, data, index)
            pointer = context.get_value_type(owner.element).as_pointer()
            return in_region(builder, builder.load(builder.bitcast(address, pointer)), owner.name)

        vector = context.get_value_type(VectorType(span.element))(None)
        for lane in range(LANES):
            index = context.cast(builder, read(indices, values[1], INT64(lane)), indices.element, types.int64)
            vector = builder.insert_element(vector, read(span, values[0], builder.mul(index, values[2])), INT32(lane))
        return builder.fpext(vector, context.get_value_type(kind))

    return kind(span, indices, types.int64), emit


@intrinsic
def permute(typing: Any, vector: Any, lanes: Any) -> Any:
    """Return `vector[lanes[lane]]`. It is fast only where a register holds the whole vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0].type(None)
        for lane in map(INT32, range(LANES)):
            source = builder.extract_element(values[1], lane)
            result = builder.insert_element(result, builder.extract_element(values[0], source), lane)
        return result

    return vector(vector, lanes), emit


@intrinsic
def lane_of(typing: Any, vector: Any, lane: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, builder.extract_element(*values), vector.element, signature.return_type)

    return (types.float64 if vector.is_float else types.int64)(vector, types.int64), emit


def _converter(element: types.Type, instruction: str) -> Any:
    @intrinsic
    def convert(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], context.get_value_type(signature.return_type))

        return VectorType(element, vector.n_lanes)(vector), emit

    return convert


to_floats, to_singles = _converter(types.float64, "sitofp"), _converter(types.float32, "sitofp")
to_longs = _converter(types.int64, "zext")
to_ints = _converter(types.int32, "fptosi")


@intrinsic
def square_root(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{vector.n_lanes}f{vector.element.bitwidth}", values[0].type, *values)

    return vector(vector), emit


@helper
def add_pair(span: Any, index: int, first: float, second: float) -> None:
    """Add to `span[index]` and `span[index + 1]` in one instruction."""
    store(span, index, load_pair(span, index) + pair_of(first, second))


def _shuffler(sources: list[int]) -> Any:
    @intrinsic
    def shuffle(typing: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            halves = (constant_lanes(sources[start : start + LANES]) for start in (0, LANES))
            parts = [builder.shuffle_vector(*values, half) for half in halves]
            return context.make_tuple(builder, signature.return_type, parts)

        return types.UniTuple(first, 2)(first, first), emit

    return shuffle


# Between two vectors, and the two vectors that hold their lanes in alternation.
zip_lanes = _shuffler([lane + other for lane in range(LANES) for other in (0, LANES)])
unzip = _shuffler([2 * lane + odd for odd in (0, 1) for lane in range(LANES)])


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """Choose without a branch: by lane between vectors, or by a bool between scalars."""
    kind = types.unliteral(chosen)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = broadcast if isinstance(kind, VectorType) else type(context).cast
        selected = builder.select(values[0], values[1], convert(context, builder, values[2], otherwise, kind))
        # Or LLVM may turn a scalar choice back into a branch.
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return kind(mask, kind, otherwise), emit


@helper
def minimum(left: Vector, right: Vector) -> Vector:
    return where(left < right, left, right)


@helper
def maximum(left: Vector, right: Vector) -> Vector:
    return where(left > right, left, right)


@helper
def absolute(values: Vector) -> Vector:
    return bits_to_float(float_to_bits(values) & (2**63 - 1))


def _reduction(combine: Callable[[Any, bool, Any, Any], Any]) -> Any:
    @intrinsic
    def reduce(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            partial, width = values[0], LANES
            while width > 1:
                width //= 2
                halves = (constant_lanes(range(start, start + width)) for start in (0, width))
                low, high = (builder.shuffle_vector(partial, partial, half) for half in halves)
                partial = combine(builder, vector.is_float, low, high)
            result = builder.extract_element(partial, INT32(0))
            return context.cast(builder, result, vector.element, signature.return_type)

        return (types.float64 if vector.is_float else types.int64)(vector), emit

    return reduce


def _add(builder: Any, is_float: bool, left: Any, right: Any) -> Any:
    return (builder.fadd if is_float else builder.add)(left, right)


def _keep_if(symbol: str) -> Callable[[Any, bool, Any, Any], Any]:
    def keep(builder: Any, is_float: bool, left: Any, right: Any) -> Any:
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        return builder.select(compare(symbol, left, right), left, right)

    return keep


sum_of, smallest, largest = _reduction(_add), _reduction(_keep_if("<")), _reduction(_keep_if(">"))


@intrinsic
def running_sum(typing: Any, vector: Any) -> Any:
    """Return the inclusive prefix sums of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, block = values[0], 1
        while block < LANES:
            # The upper half of each double block takes its lower half's total. This order keeps
            # most shuffles inside one register.
            sources = [lane // block * block - 1 if lane & block else LANES for lane in range(LANES)]
            nothing = sums.type([-0.0] * LANES) if vector.is_float else sums.type(None)
            carried = builder.shuffle_vector(sums, nothing, constant_lanes(sources))
            sums, block = _add(builder, vector.is_float, sums, carried), 2 * block
        return sums

    return vector(vector), emit


@intrinsic
def mask_bits(typing: Any, mask: Any) -> Any:
    """Return a mask as an integer, with lane 0 in the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.n_lanes)), INT64)

    return types.int64(mask), emit


def _packing_orders(module: Any, words_per_lane: int) -> Any:
    """Return a table of the orders of int32 words that bring a mask's lanes to the front."""
    name, n_lanes = f"fastml.packing_orders.{words_per_lane}", LANES // words_per_lane
    if name not in module.globals:
        orders = [
            sorted(range(LANES), key=lambda word: not mask >> word // words_per_lane & 1) for mask in range(2**n_lanes)
        ]
        rows = [ir.VectorType(BYTE, LANES)(order) for order in orders]
        cgutils.global_constant(module, name, ir.ArrayType(rows[0].type, len(rows))(rows))
    return module.globals[name]


@intrinsic
def store_packed(typing: Any, span: Any, index: Any, vector: Any, bits: Any) -> Any:
    """Store the lanes whose bits are set from `span[index]` on. The rest of `LANES` cells is spoilt."""
    words_per_lane = span.dtype.itemsize // 4
    n_lanes, words_type = LANES // words_per_lane, ir.VectorType(INT32, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data, index, vector, bits = values
        for first in range(0, LANES, n_lanes):
            lanes = builder.shuffle_vector(vector, vector, constant_lanes(range(first, first + n_lanes)))
            mask = builder.and_(builder.lshr(bits, INT64(first)), INT64(2**n_lanes - 1))
            order = builder.load(builder.gep(_packing_orders(builder.module, words_per_lane), [INT64(0), mask]))
            order = builder.zext(order, words_type)
            words, packed = builder.bitcast(lanes, words_type), words_type(None)
            for word in map(INT32, range(LANES)):  # LLVM turns this into one variable shuffle.
                packed = builder.insert_element(
                    packed, builder.extract_element(words, builder.extract_element(order, word)), word
                )
            address = builder.bitcast(
                element_address(context, builder, span, data, index, n_lanes), words_type.as_pointer()
            )
            in_region(builder, builder.store(packed, address, align=1), span.name)
            index = builder.add(index, builder.ctpop(mask))

    return types.none(span, types.int64, VectorType(span.element), types.int64), emit


@intrinsic
def count_where(typing: Any, counts: Any, mask: Any) -> Any:
    """Add 1 in the mask's lanes. It is one instruction if what was compared is as wide as the counts."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(values[0], builder.sext(values[1], values[0].type))

    return counts(counts, mask), emit


@intrinsic
def truncated_for(typing: Any, span: Any, vector: Any) -> Any:
    """Return integer lanes as the span's narrower type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.trunc(values[1], context.get_value_type(signature.return_type))

    return VectorType(span.element, vector.n_lanes)(span, vector), emit


def _reinterpreter(family: str) -> Any:
    @intrinsic
    def reinterpret(typing: Any, value: Any) -> Any:
        """Takes a scalar or a vector, and keeps its width."""
        is_vector = isinstance(value, VectorType)
        element = getattr(types, f"{family}{(value.element if is_vector else value).bitwidth}")
        kind = VectorType(element, value.n_lanes) if is_vector else element

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(kind))

        return kind(value), emit

    return reinterpret


float_to_bits, bits_to_float = _reinterpreter("int"), _reinterpreter("float")

"""How kernels see memory: spans of array elements, and structs that group them.

A span is a pointer and a length. It has no reference count and no negative indices, so it costs
what a C pointer costs; with NUMBA_BOUNDSCHECK=1 every access is checked. A struct is a mutable
record that Python fills and kernels receive by reference.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from struct import Struct as Packing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)
from numpy.typing import NDArray

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
ADDRESS = BYTE.as_pointer()


class StructType(types.Type):
    """Numba's type for a reference to a `Struct`."""

    def __init__(self, declaration: type[Struct]) -> None:
        self.declaration = declaration
        super().__init__(f"{declaration.__module__}.{declaration.__qualname__}")


class SpanType(types.Type):
    """Numba's type for a span of numbers or of structs."""

    def __init__(self, element: types.Type) -> None:
        self.element = element
        is_struct = isinstance(element, StructType)
        self.dtype = np.dtype(element.declaration.layout if is_struct else element.name)
        super().__init__(f"Span[{element}]")


class RoutineType(types.Integer):
    """Numba's type for the address of a kernel."""


_BY_ADDRESS = (StructType, SpanType, RoutineType)
_read_address = ctypes.c_int64.from_address
_write_span = Packing("qq").pack_into

Int8 = Annotated[int, types.int8]
Int32 = Annotated[int, types.int32]
Bytes = Annotated[NDArray[np.uint8], SpanType(types.uint8)]
Int8s = Annotated[NDArray[np.int8], SpanType(types.int8)]
Int32s = Annotated[NDArray[np.int32], SpanType(types.int32)]
Int64s = Annotated[NDArray[np.int64], SpanType(types.int64)]
Float32s = Annotated[NDArray[np.float32], SpanType(types.float32)]
Float64s = Annotated[NDArray[np.float64], SpanType(types.float64)]
Floats = NDArray[np.float64]  # For Python's side: of any shape and layout.
Routine = Annotated[Any, RoutineType("routine", 64, True)]
"""A field that holds a kernel, to be called with `invoke`. Kernels never assigned never compile."""

if TYPE_CHECKING:
    type Records[Record] = Any  # Kernels see structs in it, and Python sees an array.
else:

    class Records[Record]:
        """Annotates a span of structs. Python passes an array of `Record.dtype()`."""


class _SpanLayout(ctypes.Structure):
    _fields_ = (("data", ctypes.c_int64), ("length", ctypes.c_int64))


class Struct:
    """Base of the records shared with kernels. Annotate the fields; they start as zero or empty."""

    fields: ClassVar[dict[str, types.Type]]
    layout: ClassVar[type[ctypes.Structure]]
    _setters: ClassVar[dict[str, Callable[[dict[str, Any], Any], None]]]
    _memory: Any

    def __init_subclass__(cls) -> None:
        cls.fields = {name: native_type(hint) for name, hint in cls.__annotations__.items()}
        members = [(name, _ctype(kind)) for name, kind in cls.fields.items()]
        cls.layout = type(cls.__name__, (ctypes.Structure,), {"_fields_": members})
        cls._setters = {name: _setter(name, kind, getattr(cls.layout, name)) for name, kind in cls.fields.items()}
        for name, kind in cls.fields.items():
            if type(kind) not in _BY_ADDRESS:
                setattr(cls, name, property(operator.attrgetter(f"_memory.{name}")))

    def __init__(self, **values: Any) -> None:
        own, setters = self.__dict__, self._setters
        own["_memory"] = self.layout()
        for name, value in values.items():
            setters[name](own, value)

    @classmethod
    @functools.cache
    def dtype(cls) -> np.dtype[Any]:
        return np.dtype(cls.layout)

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            self._setters[name](self.__dict__, value)


def _setter(name: str, kind: types.Type, field: Any) -> Callable[[dict[str, Any], Any], None]:
    """Return what sets a field, given a struct's `__dict__`. Small fits set hundreds, so nothing is looked up."""
    write, offset = field.__set__, field.offset

    def set_number(own: dict[str, Any], value: Any) -> None:
        write(own["_memory"], value)

    def set_address(own: dict[str, Any], value: Any) -> None:
        write(own["_memory"], marshal(value, kind))
        own[name] = value  # Keeps what the field points to alive.

    def set_span(own: dict[str, Any], value: Any) -> None:
        _write_span(own["_memory"], offset, *marshal(value, kind))
        own[name] = value

    return set_span if type(kind) is SpanType else set_address if type(kind) in _BY_ADDRESS else set_number


class _Copies(np.ndarray):
    originals: list[Struct]  # They own what the copies' spans point to.


def as_records(structs: list[Any]) -> NDArray[Any]:
    """Copy structs into an array."""
    copies = np.frombuffer(bytearray().join(bytes(each._memory) for each in structs), structs[0].dtype()).view(_Copies)
    copies.originals = structs
    return copies


def native_type(annotation: Any) -> types.Type:
    """Return the Numba type that an annotation stands for."""
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    if get_origin(annotation) is Records:
        return SpanType(StructType(get_args(annotation)[0]))
    if issubclass(annotation, Struct):
        return StructType(annotation)
    return {int: types.int64, float: types.float64, bool: types.boolean}[annotation]


def address_of_array(array: NDArray[Any]) -> int:
    """Return `array.ctypes.data`, five times as fast: NumPy's ABI puts it right after the object's header."""
    return _read_address(id(array) + object.__basicsize__).value


def address_of_struct(struct: Struct) -> int:
    return ctypes.addressof(struct._memory)


def marshal(value: Any, kind: types.Type) -> Any:
    """Turn a Python value into the plain numbers that compiled code takes for `kind`."""
    if type(kind) is SpanType:  # Numba's types make `isinstance` slow.
        if not (isinstance(value, np.ndarray) and value.dtype == kind.dtype and value.flags.c_contiguous):
            raise TypeError(f"Expected a C-contiguous array of {kind.dtype}, got {value!r:.80}.")
        return address_of_array(value), value.size
    if type(kind) is StructType:
        if type(value) is not kind.declaration:
            raise TypeError(f"Expected {kind}, got {type(value).__name__}.")
        return address_of_struct(value)
    return value.address if type(kind) is RoutineType else value


def _ctype(kind: types.Type) -> Any:
    if isinstance(kind, SpanType):
        return _SpanLayout
    if isinstance(kind, StructType | RoutineType):
        return ctypes.c_int64
    return np.ctypeslib.as_ctypes_type(np.dtype(kind.name))


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, ADDRESS)


@register_model(SpanType)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([ADDRESS, INT64]))


register_model(RoutineType)(models.IntegerModel)


@unbox(StructType)
def _unbox_struct(kind: StructType, address: Any, boxing: Any) -> NativeValue:
    return NativeValue(boxing.builder.inttoptr(boxing.pyapi.long_as_longlong(address), ADDRESS))


@unbox(SpanType)
def _unbox_span(kind: SpanType, pair: Any, boxing: Any) -> NativeValue:
    python, builder = boxing.pyapi, boxing.builder
    data, length = (python.long_as_longlong(python.tuple_getitem(pair, i)) for i in range(2))
    return NativeValue(cgutils.make_anonymous_struct(builder, [builder.inttoptr(data, ADDRESS), length]))


def in_region(builder: Any, access: Any, region: str) -> Any:
    """Tell LLVM that accesses in different regions never overlap, so field loads can leave loops."""
    add, zero = builder.module.add_metadata, INT64(0)
    kind = add([region, add(["fastml"]), zero])
    access.set_metadata("tbaa", add([kind, kind, zero]))
    return access


def element_address(context: Any, builder: Any, kind: SpanType, span: Any, index: Any, count: int = 1) -> Any:
    """Emit the address of `span[index]`, from where `count` elements will be accessed."""
    if numba.config.BOUNDSCHECK:
        past_end = builder.icmp_signed(">", builder.add(index, INT64(count)), builder.extract_value(span, 1))
        with cgutils.if_unlikely(builder, builder.or_(past_end, builder.icmp_signed("<", index, INT64(0)))):
            context.call_conv.return_user_exc(builder, IndexError, (f"index is outside a {kind}",))
    return _advance(builder, builder.extract_value(span, 0), index, kind.dtype.itemsize)


def _advance(builder: Any, address: Any, steps: Any, step_size: int) -> Any:
    typed = builder.bitcast(address, ir.ArrayType(BYTE, step_size).as_pointer())
    return builder.bitcast(builder.gep(typed, [steps], inbounds=True), ADDRESS)


def _widened(kind: types.Type) -> types.Type:
    """Integers are read as int64, so that kernels never mix integer types."""
    return types.int64 if type(kind) is types.Integer else kind


def _read(context: Any, builder: Any, address: Any, kind: types.Type, region: str) -> Any:
    model = context.data_model_manager[kind]
    stored = builder.load(builder.bitcast(address, model.get_data_type().as_pointer()))
    value = model.from_data(builder, in_region(builder, stored, region))
    return context.cast(builder, value, kind, _widened(kind))


def _write(context: Any, builder: Any, address: Any, kind: types.Type, value: Any, region: str) -> None:
    stored = context.data_model_manager[kind].as_data(builder, value)
    in_region(builder, builder.store(stored, builder.bitcast(address, stored.type.as_pointer())), region)


def _field(builder: Any, kind: StructType, struct: Any, name: str) -> tuple[Any, types.Type, str]:
    offset = getattr(kind.declaration.layout, name).offset
    return _advance(builder, struct, INT64(offset), 1), kind.declaration.fields[name], f"{kind}.{name}"


@infer_getattr
class _FieldTyping(AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> types.Type | None:
        return _widened(kind.declaration.fields.get(name))


@lower_getattr_generic(StructType)
def _get_field(context: Any, builder: Any, kind: StructType, struct: Any, name: str) -> Any:
    return _read(context, builder, *_field(builder, kind, struct, name))


@lower_setattr_generic(StructType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    address, kind, region = _field(builder, signature.args[0], values[0], name)
    _write(context, builder, address, kind, context.cast(builder, values[1], signature.args[1], kind), region)


def typing_of(operation: Callable[..., Any], first: type[types.Type]) -> Callable[[Any], None]:
    """Register a function from argument types to a signature, for when the first is a `first`."""

    def register(resolve: Callable[..., Any]) -> None:
        @infer_global(operation)
        class Typing(AbstractTemplate):
            def generic(self, arguments: Any, keywords: Any) -> Any:
                return resolve(*arguments) if isinstance(arguments[0], first) else None

    return register


@typing_of(operator.getitem, SpanType)
def _type_get(span: SpanType, index: types.Type) -> Any:
    if isinstance(index, types.Integer | types.Boolean):
        return _widened(span.element)(span, types.int64)
    return span(span, index) if index == types.slice2_type else None


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _get_element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    address = element_address(context, builder, span, *values)
    if isinstance(span.element, StructType):
        return address
    return _read(context, builder, address, span.element, span.name)


@lower_builtin(operator.getitem, SpanType, types.SliceType)
def _get_slice(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span, bounds = values[0], context.make_helper(builder, signature.args[1], values[1])
    length = builder.extract_value(span, 1)
    stop = builder.select(builder.icmp_signed("<", bounds.stop, length), bounds.stop, length)
    data = element_address(context, builder, signature.args[0], span, bounds.start, count=0)
    return cgutils.make_anonymous_struct(builder, [data, builder.sub(stop, bounds.start)])


@typing_of(operator.setitem, SpanType)
def _type_set(span: SpanType, index: types.Type, value: types.Type) -> Any:
    return types.none(span, types.int64, span.element)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Number)
def _set_element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    address = element_address(context, builder, span, values[0], values[1])
    _write(context, builder, address, span.element, values[2], span.name)
    return context.get_dummy_value()


@typing_of(len, SpanType)
def _type_length(span: SpanType) -> Any:
    return types.int64(span)


@lower_builtin(len, SpanType)
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(values[0], 1)


@intrinsic
def invoke(typing: Any, routine: Any, *arguments: Any) -> Any:
    """Call the kernel at address `routine`. It must take these very types and return None."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention, kinds = context.call_conv, tuple(signature.args[1])
        callee = builder.inttoptr(values[0], convention.get_function_type(types.none, kinds).as_pointer())
        unpacked = cgutils.unpack_tuple(builder, values[1])
        status, _ = convention.call_function(builder, callee, types.none, kinds, unpacked)
        if numba.config.BOUNDSCHECK:
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    packed = types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])
    return types.none(routine, packed), emit

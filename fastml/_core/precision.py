"""Memory for kernels that have a variant for each precision."""

from typing import Any

from fastml._core.jit import helper
from fastml._core.memory import Float32s, Float64s, Struct
from fastml._core.simd import padded


class Values(Struct):
    """Floats of either precision."""

    singles: Float32s
    doubles: Float64s


def new_values(size: int, is_single: bool) -> Values:
    return Values(singles=padded(size, "f4")) if is_single else Values(doubles=padded(size, "f8"))


@helper
def _singles_of(values: Values) -> Float32s:
    return values.singles


@helper
def _doubles_of(values: Values) -> Float64s:
    return values.doubles


span_of: dict[bool, Any] = {True: _singles_of, False: _doubles_of}

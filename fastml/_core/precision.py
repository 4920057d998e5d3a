"""Memory for kernels that have a variant for each precision."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper
from fastml._core.memory import Float32s, Float64s, Struct
from fastml._core.simd import padded


class Values(Struct):
    """Floats of either precision."""

    singles: Float32s
    doubles: Float64s


def new_values(size: int, is_single: bool) -> Values:
    return Values(singles=padded(size, "f4")) if is_single else Values(doubles=padded(size, "f8"))


def as_values(array: NDArray[Any], is_single: bool) -> Values:
    """Copy only if the type or the layout calls for it. There is no room past the end."""
    array = np.require(array, "f4" if is_single else "f8", ["C", "A"])
    return Values(singles=array) if is_single else Values(doubles=array)


@helper
def _singles_of(values: Values) -> Float32s:
    return values.singles


@helper
def _doubles_of(values: Values) -> Float64s:
    return values.doubles


span_of: dict[bool, Any] = {True: _singles_of, False: _doubles_of}

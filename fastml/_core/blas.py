"""Holding BLAS and LAPACK to one thread.

Their results depend on their thread count, and their idle threads spin beside our kernels.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_held_counts: list[list[int]] = []  # What each holder found. The first one's is restored.


@functools.cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The setting is the process's, so it lasts until the last of several threads leaves."""
    with _lock:
        _held_counts.append([library.num_threads for library in _libraries()])
        for library in _libraries():
            library.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            for library, count in zip(_libraries(), _held_counts.pop(), strict=True):
                library.set_num_threads(count)

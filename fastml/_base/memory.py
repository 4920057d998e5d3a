"""Refusing work that the machine has no room for."""

import psutil

_ALWAYS_FITS = 1 << 26  # Asking takes as long as a small fit.


def require_memory(n_bytes: int, purpose: str, remedy: str) -> None:
    if n_bytes > _ALWAYS_FITS and n_bytes > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"{purpose} would need {n_bytes / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB are free. {remedy}"
        )

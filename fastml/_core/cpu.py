"""What the CPU that kernels are compiled for can do. This may change their speed, and never a result."""

from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def has(feature: str) -> bool:
    """`feature` is one of LLVM's names, such as "avx2"."""
    return f"+{feature}" in _FEATURES


REGISTER_BYTES = 64 if has("avx512bw") else 32 if has("avx2") else 16

"""Compiled kernels on disk, one self-checking file each.

Numba's own cache misses changes in a callee's file and raises on a full or read-only disk. Here
any file that is absent, foreign or damaged is a miss, and a failed write costs only a recompile.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import sys
import uuid
from pathlib import Path

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

_PACKAGE = Path(__file__).parent.parent
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    """Return the folder that holds the kernels for these sources, this CPU and these libraries."""
    chosen = numba.config.CACHE_DIR
    root = Path(chosen) if chosen else platformdirs.user_cache_path()
    return root / f"fastml-{_fingerprint()}"


def load(name: str) -> CompileResult | None:
    """Return the saved kernel, or None if there is none that can be trusted."""
    try:
        if not _is_private(folder()):
            return None
        content = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    if checksum != _checksum(name, payload):
        return None
    # Kernels use no Numba runtime, so its slow-to-import registries can stay unloaded.
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def save(name: str, compiled: CompileResult) -> None:
    """Store a kernel atomically, if the disk allows it."""
    payload = serialize.dumps(compiled._reduce())
    unfinished = folder() / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o755, parents=True, exist_ok=True)
        if _is_private(folder()):
            try:
                unfinished.touch(mode=0o644)
                unfinished.write_bytes(_checksum(name, payload) + payload)
                unfinished.replace(folder() / name)
            finally:
                unfinished.unlink(missing_ok=True)


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{_fingerprint()}/{name}".encode() + payload).digest()


def _is_private(path: Path) -> bool:
    """Whether only this user or root can write there: loading a kernel runs its code."""
    if sys.platform == "win32":  # Profile folders are private, and mode bits mean nothing.
        return True
    status = path.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _fingerprint() -> str:
    platform = (
        cpu_target.target_context.codegen().magic_tuple(),
        sys.implementation.cache_tag,
        [library.__version__ for library in (numba, llvmlite, np)],
        numba.config.BOUNDSCHECK,
        int(numba.config.OPT),
    )
    digest = hashlib.sha256(repr(platform).encode())
    for part in ("_core", "_engines"):
        for source in sorted((_PACKAGE / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:24]

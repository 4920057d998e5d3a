"""The container: an uncompressed zip of a JSON manifest and flat `.npy` arrays."""

import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fastml import __version__

FILE_VERSION = 1
_FORMAT, _MANIFEST = "fastml model", "manifest.json"
_LAST_CHARACTER = 0x10FFFF


def is_portable(dtype: np.dtype[Any]) -> bool:
    """Whether its bytes are plain values that mean the same on every CPU."""
    return (dtype.kind in "biuMmUS" or dtype.char in "efd") and dtype.itemsize > 0


def write_archive(path: str | os.PathLike[str], model: Any, arrays: list[NDArray[Any]]) -> None:
    manifest = {"format": _FORMAT, "version": FILE_VERSION, "writer": __version__, "model": model}
    target = Path(path).resolve()  # A link goes on pointing at the new file.
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)!r} exists, and is not a plain file.")
    unfinished = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, separators=(",", ":")))
                for index, array in enumerate(arrays):
                    with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                        npy.write_array(member, array.astype(array.dtype.newbyteorder("<"), copy=False), (1, 0), False)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def read_archive(file: IO[bytes]) -> tuple[Any, list[NDArray[Any]]]:
    """Nothing is allocated that the file's own size doesn't pay for."""
    size = os.fstat(file.fileno()).st_size
    if not zipfile.is_zipfile(file):
        file.seek(0)
        raise ValueError("it is cut short." if file.read(2) == b"PK" else "it is not a fastml model file.")
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if _MANIFEST not in archive.namelist():
            raise ValueError(f"it is not a fastml model file: it has no {_MANIFEST}.")
        if any(each.compress_type != zipfile.ZIP_STORED for each in members):
            raise ValueError("its members are compressed, which those of a model file never are.")
        if sum(max(each.file_size, each.compress_size) for each in members) > size:
            raise ValueError("it declares more data than it holds.")
        model = _model_in(archive.read(_MANIFEST))
        return model, [_read_array(archive, archive.getinfo(f"{index}.npy")) for index in range(len(members) - 1)]


def _model_in(text: bytes) -> Any:
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its manifest is corrupt: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError("it is not a fastml model file.")
    if type(version := manifest["version"]) is not int or version < 1:
        raise ValueError("its format version is corrupt.")
    if version > FILE_VERSION:
        raise ValueError(f"a newer fastml wrote it, in format {version}. This one reads up to {FILE_VERSION}.")
    return manifest["model"]


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(entry) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{entry.filename} is not in version 1.0 of NumPy's format.")
        shape, _, dtype = npy.read_array_header_1_0(member)
        if len(shape) != 1 or not is_portable(dtype):
            raise ValueError(f"{entry.filename} is not a flat array of numbers or text.")
        if shape[0] * dtype.itemsize != (n_held := entry.file_size - member.tell()):
            raise ValueError(f"{entry.filename} declares {shape[0] * dtype.itemsize} bytes, but holds {n_held}.")
        member.seek(0)
        array = npy.read_array(member, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
    most = {"b": (np.uint8, 1), "U": (np.uint32, _LAST_CHARACTER)}.get(dtype.kind)
    if most and array.view(most[0]).max(initial=0) > most[1]:
        raise ValueError(f"{entry.filename} holds values that are not of type {dtype}.")
    return array

"""Model files, which are safe to open wherever they come from. docs/files.md gives the format."""

import os
from typing import Any

from fastml.io._archive import read_archive, write_archive
from fastml.io._decoding import decode_model
from fastml.io._encoding import encode_model

__all__ = ["load", "save"]


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator to a file that every later release opens.

    The file is replaced in one step, so a failure leaves an earlier one whole.

    Parameters
    ----------
    model : fastml estimator
        Fitted or not.
    path : str or path-like

    Raises
    ------
    ValueError
        If the model holds what a file cannot, such as a function or another library's estimator. Nothing is written.
    """
    try:
        manifest, arrays = encode_model(model)
        decode_model(manifest, arrays)  # A model that was edited by hand might not open again.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot save this {type(model).__name__}: {error}") from error
    write_archive(path, manifest, arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read an estimator that `save` wrote. No code from the file runs, and all of it is checked.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    model : fastml estimator

    Raises
    ------
    ValueError
        If the file is cut, corrupt, not a model file, or from a newer release.
    """
    with open(path, "rb") as file:
        try:
            return decode_model(*read_archive(file))
        except MemoryError:
            raise
        except Exception as error:  # Libraries have many kinds of error for bytes that make no sense.
            cause = error if isinstance(error, ValueError) else f"it is corrupt ({type(error).__name__}: {error})"
            raise ValueError(f"Cannot load {os.fspath(path)!r}: {str(cause)[:500]}") from error

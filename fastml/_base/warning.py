"""Warnings that name the user's own line."""

import os
import warnings
from pathlib import Path
from typing import Any

import sklearn
from sklearn.exceptions import ConvergenceWarning

_LIBRARIES = tuple(f"{each}{os.sep}" for each in (Path(__file__).parents[1], Path(sklearn.__file__).parent))


def warn(message: Any, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, skip_file_prefixes=_LIBRARIES)


def warn_unless(has_converged: bool, message: str) -> None:
    if not has_converged:
        warn(message, ConvergenceWarning)

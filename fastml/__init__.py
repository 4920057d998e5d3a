"""Classical machine learning for large data sets, with scikit-learn's interface."""

import importlib
from types import ModuleType

__version__ = "0.1.0"
__all__ = [
    "cluster",
    "decomposition",
    "ensemble",
    "impute",
    "linear_model",
    "manifold",
    "metrics",
    "model_selection",
    "naive_bayes",
    "neighbors",
    "neural_network",
    "semi_supervised",
    "svm",
    "tree",
]


def __getattr__(name: str) -> ModuleType:
    """Import public modules on first use, so that each costs only the programs that need it."""
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

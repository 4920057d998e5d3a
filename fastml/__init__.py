"""Classical machine learning for large data sets, with scikit-learn's interface.

The estimators are in the modules below, at scikit-learn's paths. The package itself offers
`save`, `load`, `to_onnx`, `patch_sklearn` and `unpatch_sklearn`.
"""

import importlib
import sys

from fastml._missing_names import MissingNameFinder, attribute_error

__version__ = "0.1.0"
# Modules only: the functions are not among them, so that `import *` leaves a user's own `load` alone.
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
_FUNCTION_HOMES = {
    "load": "fastml.io",
    "patch_sklearn": "fastml._patching",
    "save": "fastml.io",
    "to_onnx": "fastml._onnx",
    "unpatch_sklearn": "fastml._patching",
}

TYPE_CHECKING = False  # Importing `typing` for this would take longer than all the rest.
if TYPE_CHECKING:
    from fastml import (
        cluster,
        decomposition,
        ensemble,
        impute,
        linear_model,
        manifold,
        metrics,
        model_selection,
        naive_bayes,
        neighbors,
        neural_network,
        semi_supervised,
        svm,
        tree,
    )
    from fastml._onnx import to_onnx as to_onnx
    from fastml._patching import patch_sklearn as patch_sklearn
    from fastml._patching import unpatch_sklearn as unpatch_sklearn
    from fastml.io import load as load
    from fastml.io import save as save
else:

    def __getattr__(name: str) -> object:
        """Import public modules and functions on first use, so that each costs only the programs that need it."""
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _FUNCTION_HOMES:
            return getattr(importlib.import_module(_FUNCTION_HOMES[name]), name)
        raise attribute_error(__name__, name)


sys.meta_path.append(MissingNameFinder())

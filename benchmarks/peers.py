"""The libraries that contest a case, and how each spells its estimator."""

import importlib.util
import inspect
import math
from typing import Any

import joblib
import numpy as np
import pandas as pd

from benchmarks.adapters import ADAPTERS

SETTINGS: dict[str, dict[str, Any]] = {  # Under which scikit-learn is often faster than by default.
    "sklearn-gram": {"precompute": True},
    "sklearn-newton": {"solver": "newton-cholesky"},
    "sklearn-liblinear": {"solver": "liblinear"},
    "sklearn-cd": {"solver": "newton-cd"},
    "sklearn-cd-gram": {"solver": "newton-cd-gram"},
    "sklearn-saga": {"solver": "saga"},
}
PACKAGES = {
    "fastml": "fastml",
    "scikit-learn": "sklearn",
    "intelex": "sklearnex",
    "lightgbm": "lightgbm",
    "lightgbm-quantised": "lightgbm",
    "xgboost": "xgboost",
    "catboost": "catboost",
    **{name: name for name in ("faiss", "scipy", "pykdtree", "superkmeans", "celer", "skglm", "fastcluster")},
    "fastcluster-rows": "fastcluster",
    "opentsne": "openTSNE",
    **dict.fromkeys(SETTINGS, "sklearn"),
}
BOOSTERS = ("lightgbm", "lightgbm-quantised", "xgboost", "catboost")


def new_model(library: str, estimator: str, parameters: dict[str, Any], categorical: list[str]) -> Any:
    """`estimator` is a path below scikit-learn's top package. All get the same cores."""
    if library in BOOSTERS:
        task = "Classifier" if estimator.endswith("Classifier") else "Regressor"
        return _new_booster(library, task, parameters.get("max_leaf_nodes", 31), categorical)
    module, name = estimator.split(".")
    if adapter := ADAPTERS.get((library, module)) or ADAPTERS.get((library, name)):
        return adapter(**parameters)
    if library != "fastml" and name in ("ID3Classifier", "C45Classifier"):
        name, parameters = "DecisionTreeClassifier", {"criterion": "entropy"}
    if library != "fastml" and name == "ProximityImputer":
        importlib.import_module("sklearn.experimental.enable_iterative_imputer")
        forest = new_model(library, "ensemble.RandomForestRegressor", {"n_estimators": 30}, [])
        name, parameters = "IterativeImputer", {"estimator": forest, "max_iter": 4}
    if library != "fastml":
        parameters = {
            key: value for key, value in parameters.items() if key != "batch_size" or "SGD" not in name
        } | SETTINGS.get(library, {})
    kind = getattr(
        importlib.import_module(library if library in ("celer", "skglm") else f"{PACKAGES[library]}.{module}"), name
    )
    usual = {
        name: value
        for name, value in {"n_jobs": -1, "random_state": 0}.items()
        if name in inspect.signature(kind).parameters and (name, kind.__name__) != ("n_jobs", "LogisticRegression")
    }
    return kind(**usual, **parameters)


def _new_booster(library: str, task: str, n_leaves: int, categorical: list[str]) -> Any:
    """Return the nearest thing to scikit-learn's histogram boosting, at its defaults but for the leaves."""
    package, shared = importlib.import_module(PACKAGES[library]), {"n_estimators": 100, "learning_rate": 0.1}
    cores = joblib.cpu_count()
    if library == "xgboost":
        growth = {"max_leaves": n_leaves, "max_depth": 0, "grow_policy": "lossguide"}
        return getattr(package, f"XGB{task}")(**shared, **growth, enable_categorical=True, n_jobs=cores)
    if library == "catboost":
        options = {"depth": math.ceil(math.log2(n_leaves)), "cat_features": categorical, "thread_count": cores}
        return getattr(package, f"CatBoost{task}")(**shared, **options, verbose=False, allow_writing_files=False)
    options = {"num_leaves": n_leaves, "use_quantized_grad": library != "lightgbm", "n_jobs": cores}
    return getattr(package, f"LGBM{task}")(**shared, **options, verbose=-1)


def fastest_predictor(library: str, model: Any, X: Any) -> Any:
    """daal4py runs LightGBM's trees faster than LightGBM does, if X is dense floats."""
    is_plain = isinstance(X, np.ndarray | pd.DataFrame) and np.asarray(X[:1]).dtype.kind == "f"
    is_plain = is_plain and pd.DataFrame(X[:1]).select_dtypes("category").empty
    if library == "lightgbm" and is_plain and importlib.util.find_spec("daal4py"):
        return importlib.import_module("daal4py.mb").convert_model(model)
    return model

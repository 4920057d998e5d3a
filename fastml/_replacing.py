"""scikit-learn's modules, made to hand fastml's estimators to the user's code and their own to all other code.

Nothing in a module is overwritten. scikit-learn and the libraries built on it rely on private parts of
its estimators, so each lookup is answered according to who makes it.
"""

import importlib
import opcode
import sys
from contextlib import ExitStack
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any

# Listed here, so that a script which takes only other names from a module doesn't import ours.
REPLACED = {
    "sklearn.cluster": {"AgglomerativeClustering", "KMeans", "MiniBatchKMeans"},
    "sklearn.decomposition": {"PCA"},
    "sklearn.ensemble": {
        "AdaBoostClassifier",
        "AdaBoostRegressor",
        "BaggingClassifier",
        "BaggingRegressor",
        "ExtraTreesClassifier",
        "ExtraTreesRegressor",
        "GradientBoostingClassifier",
        "GradientBoostingRegressor",
        "HistGradientBoostingClassifier",
        "HistGradientBoostingRegressor",
        "IsolationForest",
        "RandomForestClassifier",
        "RandomForestRegressor",
    },
    "sklearn.linear_model": {
        "ElasticNet",
        "ElasticNetCV",
        "HuberRegressor",
        "Lasso",
        "LassoCV",
        "LinearRegression",
        "LogisticRegression",
        "Ridge",
        "RidgeCV",
        "SGDClassifier",
        "SGDRegressor",
    },
    "sklearn.manifold": {"TSNE"},
    "sklearn.naive_bayes": {"BernoulliNB", "CategoricalNB", "GaussianNB", "MultinomialNB"},
    "sklearn.neighbors": {
        "KNeighborsClassifier",
        "KNeighborsRegressor",
        "LocalOutlierFactor",
        "NearestNeighbors",
        "RadiusNeighborsClassifier",
        "RadiusNeighborsRegressor",
    },
    "sklearn.neural_network": {"MLPClassifier", "MLPRegressor"},
    "sklearn.svm": {"LinearSVC", "SVC", "SVR"},
    "sklearn.tree": {"DecisionTreeClassifier", "DecisionTreeRegressor", "ExtraTreeClassifier", "ExtraTreeRegressor"},
}
_LIBRARIES = {"fastml", "sklearn", *sys.stdlib_module_names}  # Wherever they are installed.
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# The instructions for `from module import name`, `import *`, `module.name`, and the first use of a lazy import.
_SPELLED_OUT_LOOKUPS = {"IMPORT_FROM", "CALL_INTRINSIC_1", "LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME"}


def replace_estimators(module: ModuleType, undo: ExitStack) -> None:
    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = _PatchedModule


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _PatchedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        found, module = super().__getattribute__(name), super().__getattribute__("__name__")
        if name in REPLACED[module] and _is_to_be_replaced(found, module, sys._getframe().f_back):
            return getattr(importlib.import_module("fastml" + module.removeprefix("sklearn")), name)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """joblib sends a function's modules along with it, but knows how only for plain ones."""
        return importlib.import_module, (self.__name__,)


def _is_to_be_replaced(found: object, module: str, caller: FrameType | None) -> bool:
    if not isinstance(found, type) or not found.__module__.startswith("sklearn."):
        return False  # Someone has put a mock or a class of their own there.
    if caller is None or not _is_users_code(caller):
        return False
    # Pickles name a class by its defining module, which in `naive_bayes` is the public one. `pickle` is written
    # in C, so its lookups seem to come from the user's code, but from an instruction that calls something.
    return found.__module__ != module or opcode.opname[caller.f_code.co_code[caller.f_lasti]] in _SPELLED_OUT_LOOKUPS


def _is_users_code(frame: FrameType) -> bool:
    package = package_of(frame)
    if package in ("__main__", "__mp_main__"):
        return True
    folders = PurePath(frame.f_globals.get("__file__") or "").parts
    return package not in _LIBRARIES and _LIBRARY_FOLDERS.isdisjoint(folders)

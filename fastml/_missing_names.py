"""Errors that send the user to scikit-learn for the names that only it has."""

import importlib
import sys

# Listed here, so that asking fastml for a name never has to import scikit-learn.
_TOP_LEVEL_FUNCTIONS = ("clone", "config_context", "get_config", "set_config", "show_versions")
_EXPERIMENTAL = ("sklearn.model_selection.HalvingGridSearchCV", "sklearn.model_selection.HalvingRandomSearchCV")
_mirrors = {"fastml"}


def refer_to_sklearn(package: str) -> None:
    """Make a public package explain the names that it lacks. Type checkers still see that it lacks them."""

    def __getattr__(name: str) -> object:
        raise attribute_error(package, name)

    vars(sys.modules[package])["__getattr__"] = __getattr__
    _mirrors.add(package)


def attribute_error(package: str, name: str) -> AttributeError:
    if advice := _advice(package, name):
        return AttributeError(advice, name=name)  # With a name but no object, Python suggests no lookalike.
    return AttributeError(f"module {package!r} has no attribute {name!r}")


class MissingNameFinder:
    """The last finder that an import asks.

    `from package import name` discards the message of an AttributeError, but first looks for a submodule
    of that name. So this serves classes and functions as well as modules.
    """

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        package, _, name = fullname.rpartition(".")
        if package not in _mirrors or name in vars(sys.modules[package]):
            return
        is_only_asking = sys._getframe(2).f_globals.get("__name__") == "importlib.util"  # Its `find_spec` gives None.
        if not is_only_asking and (advice := _advice(package, name)):
            raise ModuleNotFoundError(advice)  # `from ... import` would swallow it if it had the module's `name`.


def _advice(package: str, name: str) -> str | None:
    theirs = "sklearn" + package.removeprefix("fastml")
    if name.startswith("_"):
        return None
    names = _TOP_LEVEL_FUNCTIONS if theirs == "sklearn" else importlib.import_module(theirs).__all__
    if name in names or f"{theirs}.{name}" in _EXPERIMENTAL or _has_submodule(theirs, name):
        return f"{package} has no {name}. Import it from scikit-learn: from {theirs} import {name}"
    return None


def _has_submodule(package: str, name: str) -> bool:
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    folders = getattr(find_spec(package), "submodule_search_locations", None)
    return bool(folders and PathFinder.find_spec(name, folders))

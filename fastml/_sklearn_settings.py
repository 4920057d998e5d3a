"""What scikit-learn's `set_output`, `set_*_request` and `set_callbacks` leave on an estimator, as plain values."""

from typing import Any

import sklearn

from fastml._sklearn_callbacks import CALLBACK_ATTRIBUTES


def take_settings(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Remove them from a state. Callbacks are code, and are left behind."""
    settings = {}
    if output := state.pop("_sklearn_output_config", {}).get("transform"):
        settings["output"] = output
    if (routing := state.pop("_metadata_request", None)) is not None:
        settings["requests"] = {
            method: {name: alias for name, alias in getattr(routing, method).requests.items() if alias is not None}
            for method in _routed_methods(model)
        }
    for name in CALLBACK_ATTRIBUTES:
        state.pop(name, None)
    return settings


def apply_settings(model: Any, settings: dict[str, Any]) -> None:
    if "output" in settings:
        if settings["output"] not in ("default", "pandas", "polars"):
            raise ValueError(f"The output setting {settings['output']!r} is unknown.")
        model.set_output(transform=settings["output"])
    if "requests" in settings:
        with sklearn.config_context(enable_metadata_routing=True):
            for method in _routed_methods(model):
                getattr(model, f"set_{method}_request")(**settings["requests"].get(method, {}))


def _routed_methods(model: Any) -> list[str]:
    names = (name for name in dir(type(model)) if name.startswith("set_") and name.endswith("_request"))
    return [name.removeprefix("set_").removesuffix("_request") for name in names]


def without_splits(state: dict[str, Any]) -> dict[str, Any]:
    """Return a search's state less what scikit-learn keeps for itself."""
    return {name: value for name, value in state.items() if name not in ("_checked_cv_orig", "_sklearn_version")}

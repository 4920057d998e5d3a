"""What an estimator does with Dask's arrays and frames. It is imported once a method gets one."""

import inspect
from typing import Any

from fastml._dask import predicting
from fastml._dask.fitting import fit, refusal


def call(estimator: Any, kind: type, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Stand in for the method of this name, of the public class `kind`."""
    method = getattr(kind, name)
    given = inspect.signature(method).bind(estimator, *arguments, **options)
    named = {key: value for key, value in list(given.arguments.items())[1:] if value is not None}
    for parameter in given.signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= named.pop(parameter.name, {})
    X = named.pop("X", None)
    if name in ("fit", "partial_fit", "fit_predict", "fit_transform"):
        fit(estimator, X, named, is_partial=name == "partial_fit")
        return getattr(estimator, name.removeprefix("fit_"))(X) if name.startswith("fit_") else estimator
    if name == "score":
        return predicting.score(estimator, kind, X, named.get("y"), named.get("sample_weight"))
    if name in predicting.BY_BLOCK:
        return predicting.by_block(estimator, kind, name, X, named)
    raise refusal(f"{type(estimator).__name__}.{name}")

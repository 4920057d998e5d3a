"""Docstrings with parts that several classes share."""

from typing import Any

_INPUT_ATTRIBUTES = """n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names."""


def documented(**parts: str) -> Any:
    """Return a decorator that fills in the shared parts of a class's docstring."""

    def fill(kind: type) -> type:
        for name, text in (parts | {"input": _INPUT_ATTRIBUTES}).items():
            kind.__doc__ = kind.__doc__ and kind.__doc__.replace(f"{{{name}}}", text)
        return kind

    return fill

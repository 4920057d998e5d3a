"""The only classes that a file can name."""

import importlib
from typing import Any

from fastml.io import _other_schemas, _tree_schemas
from fastml.io._schema import Schema

# What the members of an ensemble have in common is written once. Nothing else may be: a small file could then stand
# for a huge model.
SHARED = {"_categories", "is_categorical_", "_sampling", "_draws", "estimators_features_"}

_SCHEMAS = {
    f"fastml.{module}.{name}": schema
    for module, schemas in (*_tree_schemas.SCHEMAS.items(), *_other_schemas.SCHEMAS.items())
    for names, schema in schemas.items()
    for name in names.split()
}
CLASS_NAMES = list(_SCHEMAS)


def name_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def class_named(name: str) -> Any:
    """Return None unless it is in the catalogue."""
    if name not in _SCHEMAS:
        return None
    module, _, own = name.rpartition(".")
    return getattr(importlib.import_module(module), own)


def schema_of(name: str) -> Schema:
    return _SCHEMAS[name]

"""Decision trees. The three export functions are scikit-learn's."""

import sklearn.tree
from sklearn.tree import export_graphviz, export_text, plot_tree

from fastml._base.estimator import publish
from fastml.tree._classes import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor

__all__ = [
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreeClassifier",
    "ExtraTreeRegressor",
    "export_graphviz",
    "export_text",
    "plot_tree",
]

publish(
    __name__, sklearn.tree, [DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor]
)

"""Decision trees. `export_graphviz` is scikit-learn's."""

import sklearn.tree
from sklearn.tree import export_graphviz

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.tree._classes import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor
from fastml.tree._export import export_text, plot_tree
from fastml.tree._multiway import C45Classifier, ID3Classifier, split_scores

__all__ = [
    "C45Classifier",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreeClassifier",
    "ExtraTreeRegressor",
    "ID3Classifier",
    "export_graphviz",
    "export_text",
    "plot_tree",
    "split_scores",
]

publish(__name__, sklearn.tree, [globals()[name] for name in __all__ if name[0].isupper()])
refer_to_sklearn(__name__)

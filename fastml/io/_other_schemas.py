"""The declared state of the estimators that hold no trees."""

from typing import Any

import numpy as np

from fastml._base.metrics import METRIC_NAMES
from fastml._engines.svm.functions import KINDS as KERNELS
from fastml.io._rules import (
    COUNT,
    FINITE,
    FLAG,
    NOT_NEGATIVE,
    NUMBER,
    NUMBERS,
    RANDOM_STATE,
    TEXT,
    Sizes,
    agree,
    array,
    either,
    is_within,
    labels,
    list_of,
    matrix,
    maybe,
    number,
    of_type,
    one_of,
    record,
    require,
    size,
    tuple_of,
    whole,
)
from fastml.io._schema import CLASSES, INPUT, Schema, fitted_estimator


def _read_by_users(names: str) -> dict[str, Any]:
    """For numbers that no kernel sees."""
    return dict.fromkeys((f"{name}?" for name in names.split()), maybe(NUMBERS))


def _coefficients(value: Any, sizes: Sizes) -> None:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value[None]
    either(matrix("scores features", FINITE), array("scores features", "iu"))(value, sizes)
    require(sizes["scores"] and sizes["features"], "is empty")
    n_classes = sizes.get("classes", sizes["scores"])
    require(sizes["scores"] == n_classes or (n_classes, sizes["scores"]) == (2, 1), "has other rows than classes")


# Users may make a linear model from its coefficients alone.
_LINEAR = {f"{name.rstrip('?')}?": rule for name, rule in INPUT.items()} | {
    "coef_": _coefficients,
    "intercept_": either(array("scores", "iuf"), NUMBER, array("", "iuf")),
    "_exact_intercept?": array("any", "f"),
    **_read_by_users("n_iter_"),
}
_DESCENT = _LINEAR | {
    "t_": number(1, 2**62),
    "loss_curve_": list_of(NUMBER),
    "_n_averaged": array("scores", "f", NOT_NEGATIVE),
    "_standard_coef?": array("scores features", "f"),
    "_standard_intercept?": array("scores", "f"),
}
_PATHS = _LINEAR | _read_by_users("mse_path_ alpha_ alphas_ l1_ratio_ dual_gap_")

_BAYES = INPUT | CLASSES | {"class_count_": array("classes", "f", NOT_NEGATIVE)}
_COUNTING = _BAYES | {"class_log_prior_": array("classes", "f")}
_BY_CLASS = array("classes features", "f")
_COLUMN_SUMS = _COUNTING | {"feature_count_": _BY_CLASS, "feature_log_prob_": _BY_CLASS}
_BY_CATEGORY = list_of(array("classes any", "f"), "features")


def _categories_fit(model: Any) -> None:
    for tables in (model.category_count_, model.feature_log_prob_):
        require([each.shape[1] for each in tables] == model.n_categories_.tolist(), "disagrees with n_categories_")


_PCA = INPUT | {
    "n_samples_": COUNT,
    "n_components_": size("components", 0),
    "components_": array("components features", "f", FINITE),
    "mean_": array("features", "f"),
    "_exact_mean": array("features", "f"),
    **dict.fromkeys(("explained_variance_", "explained_variance_ratio_", "singular_values_"), array("components", "f")),
    "noise_variance_": NUMBER,
}

_NEIGHBOURS = INPUT | {
    "n_samples_fit_": size("rows"),
    "_fit_X": matrix("rows features"),
    "_row_form": one_of({"floats", "bools", "matrices"}),
    "effective_metric_": one_of(METRIC_NAMES),
    "effective_metric_params_": of_type(dict),
}


def _stored_values(X: Any) -> Any:
    """Return those of rows that kernels can read as they are."""
    is_dense = isinstance(X, np.ndarray)
    require(X.dtype.char in "fd" and (X.flags.c_contiguous if is_dense else X.has_canonical_format), "has bad rows")
    return X if is_dense else X.data


def _rows_suit_the_metric(model: Any) -> None:
    X, metric = model._fit_X, model.effective_metric_
    values = _stored_values(X)
    bounds = NOT_NEGATIVE if metric == "precomputed" else FINITE
    require(metric == "nan_euclidean" or is_within(values, *bounds), "has rows with values out of range")
    require(metric != "precomputed" or X.shape[0] == X.shape[1], "has distances that are not square")


def _labels_fit(model: Any) -> None:
    is_listed = isinstance(model.classes_, list)
    require(model.outputs_2d_ == is_listed == (model._y.ndim == 2), "disagrees on its number of outputs")
    require(not is_listed or 0 < len(model.classes_) == model._y.shape[1], "disagrees on its number of outputs")
    require(all(is_within(y, 0, len(classes) - 1) for y, classes in model._outputs()), "has labels out of range")


_VOTES = _NEIGHBOURS | {
    "outputs_2d_": FLAG,
    "classes_": either(labels("any"), list_of(labels("any"))),
    "_y": either(array("rows", "iu"), array("rows any", "iu")),
    "outlier_label_?": maybe(of_type(list)),
}
_MEANS = _NEIGHBOURS | {"_y": either(array("rows", "f"), array("rows any", "f"))}
_OUTLIERS = _NEIGHBOURS | {
    "n_neighbors_": whole(1),
    **dict.fromkeys(("_last_distances", "_densities", "negative_outlier_factor_"), array("rows", "f")),
    "_floor": NUMBER,
    "offset_": NUMBER,
}

_CENTRES = INPUT | {
    "cluster_centers_": array("clusters features", "f", FINITE),
    "labels_?": array("any", "i", below="clusters"),
    **_read_by_users("inertia_ n_iter_"),
}
_MINI_BATCHES = _CENTRES | {
    "_counts": array("clusters", "f", NOT_NEGATIVE),
    "_exact_centres": array("clusters features", "f", FINITE),
    "_n_since_revival": COUNT,
    "n_steps_": COUNT,
    "_stream?": RANDOM_STATE,
}


def _merges(value: Any, sizes: Sizes) -> None:
    array("merges 2", "i")(value, sizes)
    is_sound = (value >= 0) & (value < sizes["rows"] + np.arange(len(value))[:, None])
    require(len(value) < sizes["rows"] and is_sound.all(), "merges clusters that don't exist yet")


_HIERARCHY = INPUT | {
    "n_leaves_": size("rows"),
    "n_clusters_": size("clusters"),
    "n_connected_components_": COUNT,
    "labels_": array("rows", "i", below="clusters"),
    "children_": _merges,
    "distances_?": array("merges", "f"),
    "linkage_matrix_": array("any 4", "f"),
}


def _support_counts(value: Any, sizes: Sizes) -> None:
    n_classes = sizes.get("classes", 1)
    array(str(n_classes), "i", (0, sizes["vectors"]))(value, sizes)
    agree(sizes, "vectors", int(value.sum()))
    sizes.update(lines=max(n_classes - 1, 1), scores=max(n_classes * (n_classes - 1) // 2, 1))


_HIGHEST_DEGREE = 4096  # Each costs a product per pair of rows.
_MACHINE = {
    "shape_fit_": tuple_of(size("rows"), size("features")),
    "support_": array("vectors", "i", below="rows"),
    "n_support_": _support_counts,
    "support_vectors_": either(matrix("vectors features", FINITE), array("0 0", "f")),
    "dual_coef_": matrix("lines vectors", FINITE),
    "intercept_": array("scores", "f"),
    "_coef": maybe(matrix("scores features", FINITE)),
    "_formula": tuple_of(one_of(KERNELS), whole(0, _HIGHEST_DEGREE), number(*FINITE)),
    "_gamma": number(*NOT_NEGATIVE),
    "_fit_X": of_type(type(None)),
    **_read_by_users("fit_status_ n_iter_"),
}
_SIGMOIDS = dict.fromkeys(("probA_", "probB_"), either(array("scores", "f"), array("0", "f")))


def _kernel_fits(model: Any) -> None:
    name = model._formula[0]
    require((model._coef is not None) == (name == "linear"), "has coefficients that don't suit its kernel")
    require(name != "precomputed" or len(set(model.shape_fit_)) == 1, "has a kernel that is not square")
    _stored_values(model.support_vectors_)
    model._checked_coef()


_EMBEDDING = INPUT | {
    "embedding_": array("rows components", "f", (-1e30, 1e30)),
    "_index": maybe(fitted_estimator(("NearestNeighbors",))),
    "_mean_sum": number(*NOT_NEGATIVE),
    **_read_by_users("kl_divergence_ n_iter_ learning_rate_"),
}


def _index_fits(model: Any) -> None:
    places, index = model.embedding_, model._index
    shape = (model.n_features_in_,) * 2 if index is None else index._fit_X.shape
    require(places.size and places.dtype == np.float32, "has a corrupt embedding")
    require(shape == (len(places), model.n_features_in_), "has other rows than its embedding")


_LAYERS = list_of(array("any any", "f"), "layers"), list_of(array("any", "f"), "layers")
_NETWORK = INPUT | {
    "n_outputs_": size("outputs"),
    "out_activation_": one_of({"identity", "exp", "logistic", "softmax"}),
    "coefs_": _LAYERS[0],
    "intercepts_": _LAYERS[1],
    **_read_by_users("n_layers_ n_iter_ loss_curve_"),
}
_STEPS = {"solver": TEXT, "count": COUNT, "rate": NUMBER, "moments": list_of(tuple_of(*_LAYERS), "2")}
_PERCEPTRON = _NETWORK | {
    "t_": COUNT,
    "_steps": maybe(record(_STEPS)),
    "_no_improvement_count?": COUNT,
    **_read_by_users("loss_ best_loss_ validation_scores_ best_validation_score_"),
}


def _layers_fit(model: Any) -> None:
    require(model.coefs_, "has no layers")
    shapes = [[each.shape for each in arrays] for arrays in model._parameters()]
    for moment in (getattr(model, "_steps", None) or {}).get("moments", ()):
        require([[each.shape for each in arrays] for arrays in moment] == shapes, "has moments for other layers")
    n_classes = len(getattr(model, "classes_", ()))
    require((model.out_activation_ in ("logistic", "softmax")) == (n_classes > 0), "has outputs for another task")
    is_binary = model.n_outputs_ == 1 and n_classes <= 2 and model.out_activation_ == "logistic"
    require(is_binary or n_classes in (0, model.n_outputs_), "has other outputs than classes")


_SEARCH = {
    "cv_results_": of_type(dict),
    "multimetric_": FLAG,
    "_scorer_names": of_type(dict),
    "n_splits_": COUNT,
    "best_estimator_?": fitted_estimator(None),
    "best_params_?": of_type(dict),
    "feature_names_in_?": array("any", "OU"),
    **_read_by_users("best_index_ best_score_ refit_time_"),
}

SCHEMAS = {
    "linear_model": {
        "LinearRegression": Schema(_LINEAR | _read_by_users("rank_ singular_")),
        "Ridge": Schema(_LINEAR | {"solver_?": TEXT}),
        "RidgeCV": Schema(_LINEAR | _read_by_users("alpha_ best_score_ cv_results_")),
        "Lasso ElasticNet": Schema(_LINEAR | _read_by_users("dual_gap_")),
        "LassoCV ElasticNetCV": Schema(_PATHS),
        "HuberRegressor": Schema(_LINEAR | {"scale_?": number(*NOT_NEGATIVE), "outliers_?": array("any", "b")}),
        "LogisticRegression": Schema(CLASSES | _LINEAR | {"solver_?": TEXT}),
        "SGDClassifier": Schema(CLASSES | _DESCENT),
        "SGDRegressor": Schema(_DESCENT),
    },
    "naive_bayes": {
        "GaussianNB": Schema(
            _BAYES
            | dict.fromkeys(("theta_", "var_", "_squares"), _BY_CLASS)
            | {"class_prior_": array("classes", "f"), "epsilon_": NUMBER}
        ),
        "MultinomialNB": Schema(_COLUMN_SUMS | {"_has_zeros": FLAG}),
        "BernoulliNB": Schema(_COLUMN_SUMS | {"_smoothing": either(NUMBER, array("", "f"), array("features", "f"))}),
        "CategoricalNB": Schema(
            _COUNTING
            | {"n_categories_": array("features", "i", (1, 2**31))}
            | dict.fromkeys(("category_count_", "feature_log_prob_"), _BY_CATEGORY),
            _categories_fit,
        ),
    },
    "decomposition": {"PCA": Schema(_PCA)},
    "neighbors": {
        "NearestNeighbors": Schema(_NEIGHBOURS, _rows_suit_the_metric),
        "KNeighborsClassifier RadiusNeighborsClassifier": Schema(_VOTES, _rows_suit_the_metric, _labels_fit),
        "KNeighborsRegressor RadiusNeighborsRegressor": Schema(_MEANS, _rows_suit_the_metric),
        "LocalOutlierFactor": Schema(_OUTLIERS, _rows_suit_the_metric),
    },
    "cluster": {
        "KMeans": Schema(_CENTRES),
        "MiniBatchKMeans": Schema(_MINI_BATCHES),
        "AgglomerativeClustering": Schema(_HIERARCHY),
    },
    "svm": {
        "SVC": Schema(INPUT | CLASSES | _MACHINE | _SIGMOIDS | {"class_weight_": array("classes", "f")}, _kernel_fits),
        "SVR": Schema(INPUT | _MACHINE, _kernel_fits),
        "LinearSVC": Schema(CLASSES | _LINEAR),
    },
    "manifold": {"TSNE": Schema(_EMBEDDING, _index_fits)},
    "neural_network": {
        "MLPClassifier": Schema(_PERCEPTRON | CLASSES, _layers_fit),
        "MLPRegressor": Schema(_PERCEPTRON, _layers_fit),
    },
    "semi_supervised": {
        "ConsistencyClassifier": Schema(_NETWORK | CLASSES | {"transduction_": labels("any")}, _layers_fit)
    },
    "model_selection": {"BayesSearchCV": Schema(_SEARCH)},
}

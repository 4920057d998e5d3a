"""The parts of their numpydoc that the gradient-boosted classes share."""

_SHARED = {
    "learning_rate": ("float", "The factor on each tree's values."),
    "subsample": ("float", "The share of the rows that each round draws, without replacement, to fit its trees on."),
    "l2_regularization": ("float", "The penalty on squared leaf values. It is added to each leaf's hessian."),
    "monotonic_cst": (
        "array-like of shape (n_features,), dict of column names, or None",
        "1 where the prediction may only rise with a feature, -1 where it may only fall, and otherwise 0.\n"
        "With two classes it applies to the probability of the second; with more it is refused.",
    ),
    "interaction_cst": (
        '{"pairwise", "no_interactions"}, sequence of sequences of int, or None',
        "Groups of features that may share a path through a tree. Features in no group form one more.",
    ),
    "warm_start": ("bool", "Keep the fitted trees and add rounds to them."),
    "random_state": ("int, RandomState or None", "Seeds the validation split and all draws of rows and features."),
}
HIST_PARAMETERS = _SHARED | {
    "max_iter": ("int", "The most rounds. Each adds a tree, or with more than two classes a tree per class."),
    "min_samples_leaf": ("int", "The fewest rows in a leaf."),
    "max_features": ("float", "The share of the features that each node draws to split on."),
    "max_bins": ("int", "The most bins for a numeric feature's values, up to 255. Categories have no such limit."),
    "early_stopping": ('"auto" or bool', '"auto" stops early with more than 10,000 rows, or if `X_val` is given.'),
    "scoring": ("str, callable or None", 'What early stopping watches: "loss", a scorer, or with None `score`.'),
    "validation_fraction": (
        "float, int or None",
        "The share or number of rows held out for early stopping. None watches the training rows.",
    ),
    "n_iter_no_change": ("int", "Stop when this many rounds in a row have not beaten the one before them."),
    "tol": ("float", "The margin by which they must. It shrinks with a regression loss that starts below 1."),
    "quantile": ("float or None", 'The quantile that loss="quantile" predicts.'),
    "class_weight": (
        'dict, "balanced" or None',
        'Factors on the weights, as `{label: factor}`. "balanced" gives all classes the same weight.',
    ),
}
CLASSIC_PARAMETERS = _SHARED | {
    "n_estimators": ("int", "The most rounds. Each adds a tree, or with more than two classes a tree per class."),
    "criterion": ("str", "Has no effect: trees always reduce the gradients' squared error."),
    "init": (
        'estimator, "zero" or None',
        "A copy of it gives the predictions to start from. None starts from the best constant.",
    ),
    "alpha": ("float", 'The quantile to predict, or under "huber" the share of errors that count as small.'),
    "validation_fraction": ("float", "The share of the rows held out for early stopping, unless `X_val` is given."),
    "n_iter_no_change": (
        "int or None",
        "Stop when the validation loss is below none of this many before it. None never stops early.",
    ),
    "tol": ("float", "The margin by which it must be below."),
}

_ROUND_SIZE = """\
n_trees_per_iteration_ : int
    The number of classes if that is above two, and otherwise 1."""
HIST_ATTRIBUTES = f"""\
n_iter_ : int
    The number of rounds.
{_ROUND_SIZE}
do_early_stopping_ : bool
    Whether early stopping was on.
train_score_, validation_score_ : ndarray of shape (n_iter_ + 1,)
    With early stopping: the scores at the start and after each round. Higher is better."""
CLASSIC_ATTRIBUTES = f"""\
estimators_ : ndarray of DecisionTreeRegressor, of shape (n_estimators_, n_trees_per_iteration_)
    The trees, whose values `learning_rate` multiplies. Rounds may be cut off the end.
n_estimators_ : int
    The number of rounds.
{_ROUND_SIZE}
init_ : estimator or "zero"
    What gives the predictions to start from.
max_features_ : int
    `max_features` as a count.
train_score_ : ndarray of shape (n_estimators_,)
    The loss after each round, on the rows that it drew.
oob_scores_, oob_improvement_ : ndarray of shape (n_estimators_,)
    With `subsample` below 1: the loss on the rows that each round left out, and its fall from the one before.
oob_score_ : float
    The last of `oob_scores_`."""

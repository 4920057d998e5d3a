"""Putting fastml's estimators in place of scikit-learn's, and taking them out again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from fastml import _usage
from fastml._import_hooks import change_modules
from fastml._replacing import REPLACED, replace_estimators
from fastml._workers import start_workers_with

_undo: ExitStack | None = None


def patch_sklearn() -> None:
    """Give your code fastml's estimators wherever it asks scikit-learn for their namesakes.

    This holds for imports and lookups from now on, also in the workers of joblib and in new processes of
    `multiprocessing`. Classes that you have already imported by name stay as they are, so call this first.
    scikit-learn itself and other installed libraries keep the originals. A second call does nothing.

    See Also
    --------
    unpatch_sklearn : Undoes this.

    Examples
    --------
    >>> import fastml
    >>> fastml.patch_sklearn()
    >>> from sklearn.svm import SVC
    >>> SVC
    <class 'fastml.svm.SVC'>
    >>> fastml.unpatch_sklearn()
    """
    global _undo
    if _undo is None:
        in_workers = start_workers_with(partial(_patch_worker, _usage.ledger))
        _undo = change_modules(dict.fromkeys(REPLACED, replace_estimators) | in_workers)


def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`, however often it was called. Without a patch, do nothing.

    Classes that you imported by name in the meantime stay fastml's, and so do their models.
    """
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _patch_worker(ledger: str | None) -> Callable[[], None] | None:
    if ledger:
        _usage.record_in(ledger)
    if _undo is not None:
        return None
    patch_sklearn()
    return unpatch_sklearn

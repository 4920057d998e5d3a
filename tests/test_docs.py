"""The manual's examples run, and its lists are complete."""

import doctest
import re
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

import fastml
from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Struct
from tests.support import EVERY_KIND, table

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {name: re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text("utf-8")) for name, path in PAGES.items()}
N_PROMPTS = {"choosing.md": 21, "files.md": 5, "onnx.md": 10}


def names_that_pages_take_for_granted():
    X, signal = table(300)
    y = (signal > 0.5).astype(int)
    Path("orders").mkdir()
    pd.DataFrame(X).add_prefix("x").assign(returned=y).to_parquet("orders/all.parquet")
    names = {"X": X[:200], "y": y[:200], "X_new": X[200:], "X_val": X[200:], "y_val": y[200:], "np": np}
    names |= {"GridSearchCV": fastml.model_selection.GridSearchCV, "__name__": "__main__"}
    return names | {each.__name__: each for each in [*EVERY_KIND, kernel, Struct]} | {"Float64s": Float64s}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_examples(page, tmp_path, monkeypatch):
    if page == "onnx.md" and sys.version_info >= (3, 15):
        pytest.skip("onnxruntime has no build for this Python.")
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    if EXAMPLES[page][0].startswith(">>>"):
        failed, attempted = doctest.testfile(str(PAGES[page]), module_relative=False)
        assert (failed, attempted) == (0, N_PROMPTS[page])
        return
    monkeypatch.setattr("fastml._core.jit.KERNELS", [])
    monkeypatch.setattr("fastml._core.cache.save", lambda *_: None)  # A page's kernels have no module to be found in.
    names = names_that_pages_take_for_granted()
    for block in EXAMPLES[page]:
        exec(block, names)
    if "client" in names:
        with names["client"]:
            assert names["odds"].compute().shape == (300, 2)


def test_one_page_lists_every_estimator():
    listed = set(re.findall(r"`(\w+)`", PAGES["estimators.md"].read_text("utf-8")))
    assert {kind.__name__ for kind in [*EVERY_KIND, fastml.model_selection.BayesSearchCV]} <= listed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text("utf-8")):
        text = (PAGES[page].parent / (target or page)).read_text("utf-8")
        titles = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in titles, (target, anchor)

"""The layering of the package, and its command line."""

import ast
import importlib
import re
import subprocess
from pathlib import Path

import pytest

import fastml
from tests.support import python_command, run_python

PACKAGE = Path(fastml.__file__).parent
LAYERS = {
    "_core": 0,
    "_engines": 1,
    **{f"_sklearn_{name}": 2 for name in ("bridge", "callbacks", "search", "settings", "trees")},
    "_base": 3,
}  # Public modules are above these.


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_run_one_way():
    for part, (top, *below) in imports():
        if top == "fastml" and below:
            assert LAYERS.get(below[0], 4) <= LAYERS.get(part, 4), f"{part} imports {below[0]}"
        if top == "sklearn":
            assert part not in ("_core", "_engines")
            assert part.startswith("_sklearn") or not any(name.startswith("_") for name in below), f"{part}: {below}"


def command_line(*arguments):
    return f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_module('fastml', run_name='__main__')"


def test_after_a_warm_up_the_demo_compiles_nothing():
    assert "kernels are ready" in run_python(command_line("warmup"))
    no_compiler = "from fastml._core.jit import Kernel; del Kernel._compile\n"
    rows = [line.split() for line in run_python(no_compiler + command_line("demo", "--rows", "2000")).splitlines()[3:]]
    assert len(rows) == 14
    assert all(abs(float(row[-3]) - float(row[-1])) < 0.1 for row in rows)


def test_a_warm_up_that_cannot_save_fails(tmp_path):
    (tmp_path / "file").touch()
    only_one = "import fastml.ensemble; from fastml._core import jit; del jit.KERNELS[1:]\n"
    command = python_command(only_one + command_line("warmup"), NUMBA_CACHE_DIR=tmp_path / "file")
    result = subprocess.run(**command, capture_output=True)
    assert result.returncode == 1
    assert "NUMBA_CACHE_DIR" in result.stderr


def test_importing_the_package_loads_next_to_nothing():
    added = run_python("import sys; before = set(sys.modules); import fastml; print(*set(sys.modules) - before)")
    assert {name.partition("._")[0] for name in added.split()} <= {"fastml", "importlib"}


@pytest.mark.parametrize("name", ["load", "patch_sklearn", "save", "to_onnx", "unpatch_sklearn"])
def test_functions_of_the_package_are_those_that_type_checkers_see(name):
    (home,) = re.findall(rf"from (\S+) import {name} as {name}", (PACKAGE / "__init__.py").read_text())
    assert getattr(fastml, name) is getattr(importlib.import_module(home), name)

"""The kernel cache, each case in new processes."""

import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

import fastml
from tests.support import python_command, run_python

# Prints a kernel's result, and whether it had to be compiled.
RANK = """
from fastml._core import jit
from fastml._core.ordering import new_sorter, radix_sort
sorter = new_sorter(3)
sorter.keys[:3], sorter.size, sorter.largest_key = [2, 3, 1], 3, 3
radix_sort(sorter)
print(sorter.keys[:3], "compiled" if jit._explain_the_wait.cache_info().currsize else "loaded")
"""
COMPILED, LOADED = "[1 2 3] compiled", "[1 2 3] loaded"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert run_python(RANK, NUMBA_CACHE_DIR=folder) == COMPILED
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return Path(shutil.copytree(filled, tmp_path / "cache"))


def test_a_later_process_loads(cache):
    assert run_python(RANK, NUMBA_CACHE_DIR=cache) == LOADED


@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: old[:900] + b"\xff" * 9 + old[909:]])
def test_a_damaged_file_is_replaced(cache, damage):
    (file,) = cache.glob("*/*")
    file.write_bytes(damage(file.read_bytes()))
    assert [run_python(RANK, NUMBA_CACHE_DIR=cache) for _ in range(2)] == [COMPILED, LOADED]


def test_editing_a_callee_makes_the_cache_stale(cache, tmp_path):
    package = Path(shutil.copytree(Path(fastml.__file__).parent, tmp_path / "source" / "fastml"))
    assert run_python(RANK, NUMBA_CACHE_DIR=cache, PYTHONPATH=package.parent) == LOADED
    with (package / "_core" / "simd.py").open("a") as source:
        source.write("# Edited.\n")
    assert run_python(RANK, NUMBA_CACHE_DIR=cache, PYTHONPATH=package.parent) == COMPILED


def test_a_folder_that_others_can_write_is_not_trusted(cache):
    (folder,) = cache.iterdir()
    folder.chmod(0o777)
    assert run_python(RANK, NUMBA_CACHE_DIR=cache) == COMPILED


def test_an_unwritable_disk(tmp_path):
    blocker = tmp_path / "file"  # Permissions would not stop root; a file in place of a folder does.
    blocker.touch()
    assert run_python(RANK, NUMBA_CACHE_DIR=blocker / "cache") == COMPILED


def test_a_full_disk_leaves_no_partial_file(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert run_python(limit + RANK, NUMBA_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1) == COMPILED
    assert not list(tmp_path.glob("*/*"))


def test_importing_compiles_nothing(tmp_path):
    code = """
        import fastml.ensemble, fastml.tree
        from fastml._core import jit
        print(len(jit.KERNELS) > 20, jit._explain_the_wait.cache_info().currsize)
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "True 0"


def test_only_a_terminal_is_told_about_compiling(tmp_path):
    quiet = subprocess.run(**python_command(RANK, NUMBA_CACHE_DIR=tmp_path / "a"), capture_output=True, check=True)
    assert quiet.stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run(**python_command(RANK, NUMBA_CACHE_DIR=tmp_path / "b"), stderr=theirs, check=True)
    os.close(theirs)
    assert b"compiling" in os.read(ours, 1000)
    os.close(ours)

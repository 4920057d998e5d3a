"""CI also runs these with bounds checks, under which a kernel's stray access raises."""

import contextlib
import io
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastml.io import load, save
from fastml.tree import DecisionTreeClassifier, export_text
from tests.saved.make import FOLDER, describe, first_of_each_class

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = first_of_each_class()
NAMES = sorted(EXAMPLES)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "model.fastml"


def original(name):
    return FOLDER / "files_1" / f"{name}.fastml"


def parts_of(name):
    with zipfile.ZipFile(original(name)) as archive:
        arrays = [np.load(io.BytesIO(archive.read(each))) for each in archive.namelist()[1:]]
        return json.loads(archive.read("manifest.json")), arrays


def write(path, manifest, arrays, compression=zipfile.ZIP_STORED):
    """With sound checksums, so that the later checks are reached."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("manifest.json", manifest if isinstance(manifest, str) else json.dumps(manifest))
        for index, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                np.save(buffer := io.BytesIO(), array)
            archive.writestr(f"{index}.npy", buffer.getvalue() if isinstance(array, np.ndarray) else array)
    return path


def open_and_use(path, name):
    try:
        model = load(path)
    except ValueError as error:
        assert "Cannot load" in str(error)  # noqa: PT017
        return False
    # A model with other numbers may well refuse these rows. It may not stray, which bounds checks call an IndexError.
    with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):
        describe(model, EXAMPLES[name][1])
    return True


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@given(st.sampled_from(NAMES), st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(path, name, share, flips):
    content = bytearray(original(name).read_bytes())
    place = int(share * len(content))
    if flips:
        content[place] ^= flips
    path.write_bytes(content if flips else content[:place])
    if open_and_use(path, name):  # Such as a member's date.
        assert flips
        assert pickle.dumps(load(path)) == pickle.dumps(load(original(name)))


ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**31, 2**70, 0.5, -1e308, "", "rbf", [], {"tuple": []}, {"same": 0}]


@settings(max_examples=600)
@given(st.sampled_from(NAMES), st.integers(0, 2**32))
def test_changed_manifests_and_arrays_never_crash(path, name, seed):
    random, (manifest, arrays) = np.random.default_rng(seed), parts_of(name)
    if random.random() < 0.5:
        places = list(places_in(manifest["model"]))
        (holder, key), (other, other_key) = (places[i] for i in random.integers(len(places), size=2))
        choices = [*ODD_VALUES, json.loads(json.dumps(other[other_key]))]
        holder[key] = choices[random.integers(len(choices))]
        if random.random() < 0.1:
            del holder[key]
    elif len(array := arrays[random.integers(len(arrays))]):
        values = [np.nan, np.inf, -1, 0, 1e30, -1e30, 3] if array.dtype.kind == "f" else [-1, 0, 1, 2, 5, 99, 2**31 - 1]
        array[random.integers(len(array), size=2)] = random.choice(values, 2).astype(array.dtype)
    open_and_use(write(path, manifest, arrays), name)


def test_any_wrong_link_in_a_tree_is_refused(path):
    model = load(original("DecisionTreeRegressor"))
    state = model.__getstate__()
    for index in range(len(links := state["_tree"]["left_leaves"])):
        for change in (-1, 1, 200):
            changed = state["_tree"] | {"left_leaves": links + change * (np.arange(len(links)) == index)}
            with pytest.raises(ValueError, match="links"):
                model.__setstate__(state | {"_tree": changed})


def edited(*keys, to):
    def edit(path, manifest, arrays):
        holder = manifest
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = to
        write(path, manifest, arrays)

    return edit


def huge_header(path, manifest, arrays):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    write(path, manifest, [file.getvalue(), *arrays[1:]])


def huge_member(path, manifest, arrays):
    content = bytearray(write(path, manifest, arrays).read_bytes())
    entry = content.rindex(b"PK\1\2")
    content[entry + 20 : entry + 28] = b"\0\0\0\x7f" * 2
    path.write_bytes(content)


OWN = "model", "estimator"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (edited("version", to=2), "newer fastml"),
        (edited(*OWN, "state", to=99), "newer fastml"),
        (edited(*OWN, "class", to="this.s"), "'this.s', which this fastml lacks"),
        (edited(*OWN, "parameters", "max_depth", to={"this": []}), "max_depth has the unknown tag"),
        (edited(*OWN, "parameters", "predict", to=1), "unknown parameter 'predict'"),
        (edited(*OWN, "fitted", "n_features_in_", to=2), "categories.4 is not a column"),
        (edited(*OWN, "fitted", "classes_", to={"array": [0, [10**11], "C"]}), "declares more data"),
        (edited(*OWN, "fitted", "tree", to={"same": 0}), "tree refers to a value"),
        (edited(*OWN, "parameters", "max_depth", to={"objects": [["a", 10**13], []]}), "not a whole number"),
        (edited(*OWN, "parameters", "max_depth", to={"masked": [["a"], [False], "U9"]}), "not a tuple of 2"),
        (huge_header, "declares 8000000000000 bytes"),
        (huge_member, "declares more data"),
        (lambda path, manifest, arrays: write(path, manifest, [np.array([print]), *arrays[1:]]), "not a flat array"),
        (lambda path, manifest, arrays: write(path, manifest, arrays, zipfile.ZIP_DEFLATED), "compressed"),
        (lambda path, _, arrays: write(path, "[" * 10**6, arrays), "corrupt"),
        (lambda path, *_: path.write_bytes(pickle.dumps(print)), "not a fastml model file"),
        (lambda path, *_: path.write_bytes(original("Ridge").read_bytes()[:-30]), "cut short"),
    ],
)
def test_the_cause_is_named(spoil, words, path):
    spoil(path, *parts_of("DecisionTreeClassifier"))
    with pytest.raises(ValueError, match=words):
        load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("chosen", [[3, 9], [3, 47], [3, 48], [3, 63], [3, 64], [3, 900]], ids=str)
def test_a_set_may_hold_only_categories_that_its_column_has(chosen, path):
    """These sets lie in a node, in bits and in a list."""
    X = np.arange(chosen[-1] + 1).repeat(3)[:, None]
    model = DecisionTreeClassifier(categorical_features=[0]).fit(X, np.isin(X[:, 0], chosen))
    save(model, path)
    assert f"{{3, {chosen[-1]}}}" in export_text(load(path))
    model._categories[0].popitem()
    with pytest.raises(ValueError, match="a category that its column lacks"):
        save(model, path)

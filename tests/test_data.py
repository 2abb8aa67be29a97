import gzip

import numpy as np
import pandas as pd
import pytest

from jaxdrop.data import load

X = np.array([[1.5, -2.25, 30], [0.5, 4.0, 7], [2.75, 1.0, 8], [3.5, 0.25, 9]])
CLEAN = "a,b,c,label\n1.5,-2.25,30,cat\n0.5,4.0,7,dog\n2.75,1.0,8,dog\n3.5,0.25,9,cat\n"
ONE_HOT = np.eye(2)[[0, 1, 1, 0]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode())
    return load(path, **options)


SAME_TABLE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "".join("  " + line.replace(",", "   ") for line in CLEAN.splitlines(True)),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Pets, measured in 2020\n\n" + CLEAN,
    "padded title": "Pets,,,\n,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("dog\n", "dog\n\n,,,\n") + "\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "letter case": CLEAN.replace("label", "Label").replace("cat", "Cat ", 1),
    "no header": CLEAN.split("\n", 1)[1],
    "numbers for names": CLEAN.replace("a,b,c", "400,410,420")
    .replace("cat", "0")
    .replace("dog", "1"),
    "label first": pd.DataFrame(
        {"class": [3, 5, 5, 3], "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]}
    ).to_csv(index=False),
    "pandas index": pd.DataFrame(np.column_stack([X, [0, 1, 1, 0]])).to_csv(),
    "pandas numbered": pd.DataFrame(np.column_stack([X, [0, 1, 1, 0]])).to_csv(index=False),
    "r row names": "".join(f'"{i}",' * bool(i) + x for i, x in enumerate(CLEAN.splitlines(True))),
}


@pytest.mark.parametrize("text", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_as_people_save_it_equals_its_clean_twin(tmp_path, text):
    data = read(tmp_path, text)
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(data.y, ONE_HOT)


def test_targets_are_chosen_by_name_and_judged_by_their_values(tmp_path):
    text = CLEAN.replace("cat", "0").replace("dog", "1")
    data = read(tmp_path, text, target=["B", "a"])
    np.testing.assert_array_equal(data.y, X[:, [1, 0]])
    assert data.x.shape == (4, 2)
    assert not read(tmp_path, text, target="c").classes  # whole numbers, but all different
    np.testing.assert_array_equal(read(tmp_path, text, classes=False).y, ONE_HOT[:, 1:])


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (CLEAN.replace("4.0", ""), {}, "line 3, column 'b': a value is missing"),
        ("Title\n\n" + CLEAN.replace("4.0", "four"), {}, "line 5, column 'b': 'four'"),
        (EUROPEAN.replace("4,0", "inf"), {}, "line 3, column 'b'"),
        (CLEAN.replace("dog", "", 1), {}, "line 3, column 'label': a value is missing"),
        (CLEAN.replace("dog", "NA", 1), {}, "line 3, column 'label'"),
        ("a,y\n1,0.5\n2,oops\n3,0.7\n4,0.1\n", {}, "line 3, column 'y': 'oops'"),
        (CLEAN, {"target": "z"}, "no columns are named 'z'"),
        (CLEAN, {"classes": False}, "real numbers"),
        (CLEAN.replace("a,b", "y,b"), {}, "choose the target"),
        (CLEAN + "1,2,3,cat,5\n", {}, "line 6"),
        (CLEAN + "1,2\n", {}, "line 6"),
        (CLEAN.replace("1.5,-2.25,30,cat", ",,30,"), {}, "line 2, column 'a'"),
        (CLEAN.replace("1.5,-2.25,30,cat", "NA,NA,NA,NA"), {}, "line 2, column 'a'"),
        ("1.5,oops,3,0\n2,3,1,1\n4,1,2,0\n", {}, "line 1, column '2'"),
        ('a,y\n900,0\n"1,250",1\n', {}, "thousands"),
        ("a;y\n900;0\n1.250;1\n", {}, "thousands"),
        ("a,b,y\n1,2,\n3,4,\n", {}, "line 2, column 'y': a value is missing"),
        (CLEAN.replace("1.5", "#DIV/0!"), {}, "line 2, column 'a': '#DIV/0!'"),
        ("", {}, "no table"),
        ("a,b\n", {}, "no table"),
    ],
)
def test_a_faulty_table_names_the_cause(tmp_path, text, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text, **options)


def test_a_column_can_be_ignored(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, CLEAN, target="c", ignore="label").x, X[:, :2])


def test_decimal_commas_are_not_split(tmp_path):
    data = read(tmp_path, "1,5;2,25\n3,5;4,75\n1,0;0,5\n")
    np.testing.assert_array_equal(
        np.column_stack([data.x, data.y]), [[1.5, 2.25], [3.5, 4.75], [1, 0.5]]
    )


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.uint8([0, 1, 1, 0])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (tmp_path / "Train-Labels.idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(IMAGES[:2]))
    return tmp_path


def test_an_idx_folder_gives_its_training_set(folder):
    data = load(folder)
    np.testing.assert_array_equal(data.x, IMAGES.reshape(4, 6))
    np.testing.assert_array_equal(data.y, ONE_HOT)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(idx(IMAGES)[:-1]), "cut short"),
        (gzip.compress(idx(IMAGES))[:-12], "ended before"),
        (gzip.compress(idx(IMAGES[:3])), "3 input samples but 4"),
        (gzip.compress(b"<html>"), "not an IDX file"),
        (gzip.compress(bytes([0, 0, 8, 2]) + b"\xff" * 8), "past the limits"),
        (b"plain", "gzip"),
    ],
    ids=range(6),
)
def test_a_broken_idx_file_names_the_cause(folder, content, cause):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": LABELS},
        {"X": X, "Y": ONE_HOT},
        {"x_train": X, "y_train": LABELS[:, None], "x_test": X[:1], "y_test": LABELS[:1]},
        {"pixels": X, "labels": np.array(["a", "b", "b", "a"])},
    ],
)
def test_npz_arrays_are_found_by_their_usual_names(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    data = load(tmp_path / "data.npz")
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(data.y, ONE_HOT)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"p": X, "q": LABELS}, "name them x and y"),
        ({"x": X.astype(object), "y": LABELS}, "pickle"),
        ({"x": X * [1, np.nan, 1], "y": LABELS}, "sample 0, column 1"),
        ({"x": X[:0], "y": LABELS[:0]}, "no samples"),
    ],
)
def test_a_faulty_npz_names_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / "data.npz")


def test_all_identifiers_are_named_at_once(tmp_path):
    with pytest.raises(ValueError, match=r"'patient'.*'bed'.*--ignore"):
        read(tmp_path, "patient,bed,a,y\n" + "".join(f"p{i},b{i},{i},0.5\n" for i in range(6)))

"""NumPy, IDX and CIFAR files as users have them."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxdrop.data import load

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(12, 3)), GENERATOR.normal(size=12)
IMAGES = GENERATOR.integers(256, size=(12, 3072), dtype=np.uint8)


def assert_is_the_data(data):
    assert_array_equal(data.x, X)
    assert_array_equal(data.y, Y[:, None])


def test_an_array_is_a_table(tmp_path):
    np.save(tmp_path / "last.npy", np.asfortranarray(np.column_stack([X, Y])))
    np.save(tmp_path / "first.npy", np.column_stack([Y, np.arange(12), X]).astype(">f8"))
    np.save(tmp_path / "named.npy", np.rec.fromarrays([Y, *X.T], names="Price,a,b,c"))
    assert_is_the_data(load(tmp_path / "last.npy"))
    assert_is_the_data(load(tmp_path / "first.npy", target="1", ignore="2"))
    assert_is_the_data(load(tmp_path / "named.npy", target="price"))


def test_inputs_find_their_outputs(tmp_path):
    np.save(tmp_path / "X.npy", X)
    with pytest.raises(ValueError, match="give the target"):
        load(tmp_path / "X.npy")
    np.save(tmp_path / "y.npy", Y)
    np.save(tmp_path / "other.npy", -Y)
    assert_is_the_data(load(tmp_path / "X.npy"))
    assert_is_the_data(load(tmp_path))
    assert_array_equal(load(tmp_path / "X.npy", target="other.npy").y[:, 0], -Y)


def test_faulty_arrays(tmp_path):
    path = tmp_path / "table.npy"
    for array, message in [
        (np.array([[{}, 1]], object), "not a whole .npy file of numbers"),
        (np.where(np.arange(36).reshape(12, 3) == 13, np.nan, X), "row 5, column '2'"),
        (X.reshape(2, 6, 3), "no table"),
    ]:
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            load(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="not a whole"):
        load(path)
    np.lib.format.open_memmap(path, "w+", np.uint8, (2**20, 2**10))
    with pytest.raises(ValueError, match="past the limits"):
        load(path)


def test_an_idx_file_finds_its_labels(tmp_path):
    for prefix, shift in (("train", 0), ("t10k", 1)):
        header = b"\0\0\x08\x02" + np.array([12, 3072], ">u4").tobytes()
        images = tmp_path / f"{prefix}-images-idx3-ubyte.gz"
        images.write_bytes(gzip.compress(header + IMAGES.tobytes()))
        labels = bytes((i + shift) % 3 for i in range(12))
        (tmp_path / f"{prefix}-labels.idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x0c" + labels)
        assert load(images).y.argmax(axis=1).tolist() == list(labels)


def test_cifar(tmp_path):
    fine, ten, hundred = np.arange(12, dtype=np.uint8) % 6, tmp_path / "10", tmp_path / "100"
    ten.mkdir(), hundred.mkdir()
    records = np.column_stack([fine, IMAGES])
    for name, rows in (
        ("data_batch_1", records[:5]),
        ("data_batch_2", records[5:]),
        ("test_batch", records[:2]),
    ):
        rows.tofile(ten / f"{name}.bin")
    np.column_stack([fine // 2, fine + 90, IMAGES]).tofile(hundred / "train.bin")
    for path in (ten, hundred, hundred / "train.bin"):
        assert_array_equal(load(path).x, IMAGES)
        assert_array_equal(load(path).y.argmax(axis=1), fine)
    assert_array_equal(load(hundred, target="coarse").y.argmax(axis=1), fine // 2)
    red, green, blue = IMAGES[3, 7::1024]
    assert_allclose(load(ten, grey=True).x[3, 7], 0.299 * red + 0.587 * green + 0.114 * blue)

    records.ravel()[:-1].tofile(ten / "data_batch_2.bin")
    with pytest.raises(ValueError, match=r"data_batch_2\.bin is not in CIFAR's binary format"):
        load(ten)
    (ten / "data_batch_1").touch()
    with pytest.raises(ValueError, match="pickled"):
        load(ten)

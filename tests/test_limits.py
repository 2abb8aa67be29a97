"""Input past a limit is refused before it is read, and input within it is read."""

import io
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop as jd
from jaxdrop.approximation import BlowUp, DropoutModel, audit
from jaxdrop.data import dataset, load

KEY = jax.random.key(0)
MODEL = DropoutModel(jnp.dot, np.ones(2), jd.DropConnect(keep_prob=0.5))


def test_a_packed_array_is_refused_by_its_header(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (2**20, 2**10)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in "x.npy", "y.npy":
            archive.writestr(name, header.getvalue())
    with pytest.raises(ValueError, match="past the limits"):
        load(tmp_path / "a.npz")


def test_a_long_table_is_refused_by_its_first_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_ENTRIES", 1000)
    # Read whole, it would be refused for its last byte.
    (tmp_path / "a.csv").write_bytes(b"1.5,2\n" * 10_000 + b"\xff")
    with pytest.raises(ValueError, match="past the limits"):
        load(tmp_path / "a.csv")


def test_a_line_may_be_longer_than_a_csv_field(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.random.default_rng(0).normal(size=(3, 900)), "%.150f", ",")
    assert load(tmp_path / "a.csv").x.shape == (3, 899)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: audit(KEY, MODEL, np.ones((1, 2)), samples=2**32), "samples must be at most"),
        (lambda: BlowUp(MODEL, copies=2**32, sample_subsets=True)(KEY, np.ones(2)), "evaluations"),
        (lambda: jd.sweep(np.eye(2), widths=3, keep_probs=0.5, seeds=range(10**12)), "limit"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()

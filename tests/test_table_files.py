"""Tables as people have them, against what pandas, NumPy and scikit-learn wrote."""

import gzip
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file

from jaxdrop.data import dataset, load, loading

FILES = Path(__file__).parent / "files"
PLOTS = pd.DataFrame(
    {
        "rain": [3.1, 1.5, 2.25, 4.0, 0.5, 2.75],
        "soil": ["clay", "sand", "loam", "clay", "sand", "clay"],
        "sun": [5, 7, 6, 4, 9, 3],
        "crop": ["rye", "oat", "oat", "rye", "oat", "rye"],
    }
)


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / name, **options)

    return read


def encoded(frame):
    parts = [c if c.dtype.kind in "biuf" else pd.get_dummies(c) for _, c in frame.items()]
    return pd.concat(parts, axis=1).to_numpy(float)


def assert_is(data, frame):
    assert_allclose(data.x, encoded(frame.iloc[:, :-1]), rtol=1e-12)
    assert_allclose(data.y, encoded(frame.iloc[:, -1:]), rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("savetxt-header.csv", (5, 2), [1.5]),
        ("savetxt-header.txt", (5, 2), [1.5]),
        ("label-spellings.csv", (5, 2), [1, 0]),
        ("sparse-rows", (4, 3), [0, 1]),
        ("long-preamble.csv", (3, 2), [1.5]),
    ],
)
def test_the_sample_files(name, shape, first):
    data = load(FILES / name)
    assert (data.x.shape, data.y[0].tolist()) == (shape, first)


def test_gaps_are_counted_or_dropped():
    with pytest.raises(ValueError, match=r"'sun': 2, 'rain': 1; .* 3 of the 7 .*drop_incomplete"):
        load(FILES / "gaps-and-text.csv")
    data = load(FILES / "gaps-and-text.csv", drop_incomplete=True)
    assert_is(data, pd.read_csv(FILES / "gaps-and-text.csv", na_values="?").dropna())
    assert (data.dropped, data.one_hot) == (3, ("soil",))


def test_a_row_of_gaps_counts_and_an_empty_row_does_not(read):
    text = "a,b,y\n1,2,0.5\n,,\nNA,?,nan\n\n3,1,1.5\n,2,2.5\n"
    assert read(text, drop_incomplete=True).dropped == 2
    assert read(text, drop_incomplete=True, ignore="a").dropped == 1


@pytest.mark.parametrize("first", ["?,pink,?,rye", ",clay,,rye"])
def test_a_first_row_with_gaps_is_no_header(read, first):
    data = read(f"{first}\n{PLOTS.to_csv(index=False, header=False)}", drop_incomplete=True)
    assert_is(data, PLOTS)
    assert data.dropped == 1


def test_a_mark_can_be_a_name_or_a_label(read):
    assert_is(read(PLOTS.to_csv(index_label="#"), ignore="#"), PLOTS)
    tags = PLOTS.assign(rain=["# 1", "b", "#2", "b", "#2", "b"])
    assert_is(read(tags.to_csv(index=False)), tags)


def test_a_footnote_is_named(read):
    with pytest.raises(ValueError, match="line 5, column 'a': 'Source: 2020'"):
        read("a,b,y\n1,2,3.5\n4,5,6.5\n7,8,1\nSource: 2020\n")


def test_arrays_drop_their_incomplete_samples(tmp_path):
    np.savez(tmp_path / "a.npz", x=[[1, np.nan], [2, 3], [4, 5], [6, 7]], y=[0.5, 1.5, np.nan, 2])
    data = load(tmp_path / "a.npz", drop_incomplete=True)
    assert (data.x.tolist(), data.dropped) == ([[2, 3], [6, 7]], 2)


def test_an_unclear_first_line_is_settled_by_an_option():
    with pytest.raises(ValueError, match=r"header or the first sample.*--no-header"):
        load(FILES / "default-names.csv")
    assert [len(load(FILES / "default-names.csv", header=x).x) for x in (True, False)] == [4, 5]


@pytest.mark.parametrize("names", ["y a b", "y,a,b", "Made by hand\ny, a, b"])
@pytest.mark.parametrize("mark", ["# ", "#", "% "])
@pytest.mark.parametrize("delimiter", " ,\t")
def test_the_header_of_savetxt(tmp_path, names, mark, delimiter):
    rows = np.random.default_rng(0).normal(size=(4, 3))
    options = {"delimiter": delimiter, "comments": mark, "footer": " the end of it all"}
    np.savetxt(tmp_path / "a.txt", rows, header=names, **options)
    assert_is(load(tmp_path / "a.txt"), pd.DataFrame(rows[:, [1, 2, 0]]))


@pytest.mark.parametrize("line", ["# note {}, of many", "note {}", "sensor {},on", "a,b,c,d{}"])
@pytest.mark.parametrize("length", [1, 60, 20_000])
def test_a_preamble_of_any_length(read, line, length):
    preamble = "".join(line.format(i) + "\n" for i in range(length))
    assert_is(read(preamble + PLOTS.to_csv(index=False), target="crop"), PLOTS)


def random_table(rng):
    rows = rng.choice([12, 40, 3000])
    draws = (
        lambda: rng.normal(size=rows).round(4) + 1e-4 / 3,
        lambda: rng.integers(100, 900, rows),
        lambda: np.resize(["dark red", "green", "sky, blue"], rows),
    )
    inputs = {f"x{i}": draws[rng.integers(3)]() for i in range(rng.integers(1, 6))}
    return pd.DataFrame(inputs | {"result": draws[rng.choice([0, 2])]()})


@pytest.mark.parametrize("seed", range(150))
def test_whatever_pandas_writes_is_read_back(read, seed):
    rng = np.random.default_rng(seed)
    frame, separator, header = random_table(rng), rng.choice([*",;\t| "]), rng.random() < 0.7
    text = frame.to_csv(
        sep=separator,
        decimal=rng.choice([*".,"]),
        index=header and separator != " " and rng.random() < 0.5,
        header=header,
        lineterminator=rng.choice(["\n", "\r\n", "\r"]),
    )
    title = rng.choice(["", "Results\n\n", "# run 7, of 2020\n"]) if header else ""
    content = (title + text).encode()
    assert_is(read(gzip.compress(content), "a.csv.gz") if seed % 2 else read(content), frame)


def test_text_columns_that_are_no_categories(read):
    named = PLOTS.assign(owner=list("uvwxyz")).to_csv(index=False)
    with pytest.raises(ValueError, match=r"identifier: 'owner'.*--ignore"):
        read(named, target="crop")
    assert_is(read(named, target="crop", ignore="owner"), PLOTS)
    for form in "${}", "{}%", "{}.5 kg":
        with pytest.raises(ValueError, match=r"line 2, column 'sun'.* is not a finite number"):
            read(PLOTS.assign(sun=[form.format(x) for x in [1, 2] * 3]).to_csv(index=False))
    doors = PLOTS.assign(sun=["2", "4", "more"] * 2)
    assert_is(read(doors.to_csv(index=False)), doors)
    with pytest.raises(ValueError, match="line 8 is marked 'total'"):
        read(PLOTS.to_csv(index=False) + "14.1,Total,34,rye\n")


def test_spellings_of_a_label(read):
    text = PLOTS.to_csv(index=False)
    assert_is(read(text.replace("rye", "\uff52\uff59\uff45", 1).replace("clay", "Clay ", 1)), PLOTS)
    with pytest.raises(ValueError, match=r"line 2.*'rye\.' occurs once.*'rye'"):
        read(text.replace("rye", "rye.", 1))
    assert read(text.replace("rye", "rye+", 1)).y.shape == (6, 3)


def test_a_data_frame_is_a_table():
    before = PLOTS.copy()
    for frame in PLOTS, PLOTS.convert_dtypes(), PLOTS.astype(object), PLOTS.set_index(PLOTS.rain):
        assert_is(load(frame), PLOTS)
    assert_is(load(PLOTS.astype({"soil": "category", "crop": "category"})), PLOTS)
    assert_is(load(PLOTS.set_axis(range(4), axis=1), target=0, ignore=3), PLOTS.iloc[:, [1, 2, 0]])
    pd.testing.assert_frame_equal(PLOTS, before)
    with pytest.raises(ValueError, match="row 1, column 'sun': a value is missing"):
        load(PLOTS.assign(sun=pd.array([None, 1, 2, 3, 4, 5], "Int64")))


def test_excel_and_parquet(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame(["See the next sheet"]).to_excel(book, sheet_name="notes", index=False)
        PLOTS.to_excel(book, sheet_name="plots", startrow=3, startcol=1)
        book.sheets["plots"]["A1"] = "Harvest of 2020"
    PLOTS.set_index(PLOTS.index[::-1]).to_parquet(tmp_path / "a.parquet")
    for name in "a.xlsx", "a.parquet":
        assert_is(load(tmp_path / name), PLOTS)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
        assert_is(load(tmp_path / f"{name}.gz"), PLOTS)


@pytest.mark.parametrize(("name", "extra"), [("a.xlsx", "excel"), ("a.parquet", "parquet")])
def test_a_damaged_file_and_a_missing_reader(read, monkeypatch, name, extra):
    with pytest.raises(ValueError, match=f"(?i)not an? {extra}"):
        read("a,y\n1,2\n", name)
    monkeypatch.setattr("importlib.util.find_spec", lambda module: None)
    with pytest.raises(ValueError, match=rf"jaxdrop\[{extra}\]"):
        read("a,y\n1,2\n", name)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm(tmp_path, zero_based):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 5)) * (rng.random((30, 5)) < 0.4), rng.normal(size=30)
    with gzip.open(tmp_path / "rows.gz", "wb") as stream:
        dump_svmlight_file(x, y, stream, zero_based=zero_based, comment="made by a test")
    assert_is(load(tmp_path / "rows.gz"), pd.DataFrame(np.column_stack([x, y])))


def test_arff_keeps_its_nominal_attributes(read):
    frame = PLOTS.assign(soil=list("132131"))
    header = (
        "% plots\n@RELATION plots\n@attribute rain real\n@attribute soil {1,2,3}\n"
        "@attribute 'sun hours' numeric\n@attribute crop {rye,oat}\n@data\n"
    )
    text = header + frame.to_csv(header=False, index=False)
    assert_is(read(text, "a.arff"), frame)
    assert read(text + "?,1,2,rye\n1,?,2,rye\n", "a.arff", drop_incomplete=True).dropped == 2
    with pytest.raises(ValueError, match="save it as CSV"):
        read(header + "{0 1.5, 3 oat}\n", "a.arff")


@pytest.mark.parametrize("line", [b"1.5,2.5\n", b"1"])
def test_the_limits_hold_after_unpacking_in_little_memory(read, monkeypatch, line):
    monkeypatch.setattr(loading, "MAX_FILE_BYTES", 2**27)
    packed = gzip.compress(line * (2**20 // len(line))) * 2**10
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit"):
        read(packed, "a.csv.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26


def test_sizes_that_a_small_file_can_hide(read, monkeypatch):
    with pytest.raises(ValueError, match="past the limits"):
        read("1 1:2 2000000000:1\n-1 1:3\n", "rows")
    monkeypatch.setattr(dataset, "MAX_ENTRIES", 25)
    with pytest.raises(ValueError, match="6 samples of 5 columns"):
        load(PLOTS)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[PLOTS.to_csv()], daemon=True).start()
    assert_is(load(pipe), PLOTS)


def test_a_table_that_pandas_reads_in_parallel_names_the_same_lines(tmp_path):
    rows = ["a,b,y", *["0.123456789,1.23456789,2.5"] * 600_000]
    path = tmp_path / "large.csv"
    for line, message in (
        ("1,2,3,4", "line 300001 has 4 cells"),
        ("1,,3", "line 300001, column 'b'"),
    ):
        path.write_text("\n".join([*rows[:300_000], line, *rows[300_000:]]))
        with pytest.raises(ValueError, match=message):
            load(path)

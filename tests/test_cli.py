import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import image
from typer.testing import CliRunner

from jaxdrop.cli import app, main


@pytest.fixture(autouse=True)
def _leave_the_users_cache_alone(monkeypatch):
    monkeypatch.setattr("jaxdrop.cli.keep_compilations", lambda: None)


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def table(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 3))
    path = tmp_path / "table.csv"
    rows = np.column_stack([x @ [1, 2, 3], x])
    np.savetxt(path, rows, delimiter=",", header="[red]\x1b[2Jy,a,b,c", comments="")
    return [path, "--target", "[red]\x1b[2Jy", "--width", 4]


def test_with_no_arguments_the_rates_agree_on_digits():
    result = verify()
    assert result.exit_code == 0
    rows = {line[:20].strip(): line[20:] for line in result.stdout.splitlines()}
    eigenvalue, simulated = (
        float(rows[f"rate by {x}"].split()[0]) for x in ("eigenvalue", "simulation")
    )
    assert simulated == pytest.approx(eigenvalue, rel=1e-3)
    assert rows["agree"].startswith("yes")
    assert "risk I" in rows["filter"]
    assert {"set by", "best step size"} <= set(rows)


def test_the_report_says_how_a_table_was_read():
    path = Path(__file__).parent / "files" / "gaps-and-text.csv"
    assert "--drop-incomplete" in verify(path).stderr
    report = json.loads(verify(path, "--drop-incomplete", "--width", 4, "--json").stdout)
    assert (report["samples"], report["dropped"], report["one_hot"]) == (4, 3, ["soil"])
    assert report["data"].endswith("one-hot: 'soil'; 3 incomplete rows dropped")


def test_options_reach_the_problem(table, tmp_path):
    options = "--filter", "dropconnect", "--no-rescale", "--keep-prob", 0.5, "--start", "near"
    result = verify(*table, *options, "--std", 1e-6, "--json", "--plot", tmp_path / "run.png")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["agrees"], report["outputs"]) == (0, True, 1)
    expected = 0.25 * 2 * 3 / (4 + 3)  # q 2 lam sigma / (f + lam)
    assert [report["eigenvalue"], report["simulated"]] == pytest.approx([expected] * 2, rel=1e-3)
    assert image.imread(tmp_path / "run.png").std() > 0.05


@pytest.mark.parametrize("inputs", ["whitened", "standardised", "raw"])
def test_the_inputs_biases_decay_and_depth_reach_the_problem(inputs, tmp_path):
    """One layer is ridge regression."""
    images = np.random.default_rng(0).integers(0, [256, 256, 8, 1], size=(50, 4), dtype=np.uint8)
    labels = (images[:, 0] > 99).astype(np.uint8)
    for name, array in ("images-idx2", images), ("labels-idx1", labels):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (tmp_path / f"{name}-ubyte").write_bytes(header + array.tobytes())
    options = tmp_path, "--inputs", inputs, "--bias", "--weight-decay", 1e-3, "--depth", 1
    report = json.loads(verify(*options, "--json").stdout)

    x, y = images[:, :3] / 255, np.eye(2)[labels]
    if inputs == "standardised":
        x = (x - x.mean(0)) / x.std(0)
    if inputs == "whitened":
        x = np.linalg.qr(x)[0] * 50**0.5
        y = y / np.linalg.norm(y.T @ x / 50)
    x = np.column_stack([x, np.zeros(50), np.ones(50)])
    moments = x.T @ x / 50 + 1e-3 * np.diag([1, 1, 1, 1, 0])
    risk = np.sum(y**2) / 50 - np.sum(x.T @ y * np.linalg.solve(moments, x.T @ y)) / 50**2
    assert report["eigenvalue"] == pytest.approx(2 * np.linalg.eigvalsh(moments)[0], rel=1e-8)
    assert report["risk"] == pytest.approx(risk, rel=1e-8)
    assert (report["agrees"], report["weights"], report["input_scaling"]) == (True, 10, inputs)
    assert ("divided by 255" in verify(*options).stdout) == (inputs == "raw")


def test_the_seed_is_fixed_and_users_text_stays_text(table):
    first, again, other = (verify(*table, *seed).stdout for seed in ((), (), ("--seed", 1)))
    assert first == again
    assert first.splitlines()[7] != other.splitlines()[7]
    assert r"[red]\x1b[2Jy" in first
    assert "\x1b" not in first


def test_the_exit_status_tells_disagreement_from_no_rate(table):
    differing = verify(*table, "--tolerance", 1e-15)
    assert differing.exit_code == 1
    assert "NO" in differing.stdout
    saddle = verify(*table, "--std", 0)
    assert saddle.exit_code == 3
    assert "not a minimizer" in saddle.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--width", 0], "--width"),
        (["--width", "many"], "--width"),
        (["--keep-prob", 0], "--keep-prob"),
        (["--keep-prob", "nan"], "--keep-prob"),
        (["--seed", 10**30], "--seed"),
        (["--filter", "cutout"], "--filter"),
        (["--depth", 0], "depth"),
        (["--weight-decay", -1], "weight decay"),
        (["--bias", "--start", "near"], "closed forms"),
        (["--depth", 3, "--width", 8000], "limit"),
        (["--target", "y"], "need a data file"),
        (["--plot", "nowhere/run.png"], "does not exist"),
        (["--plot", "run.doc"], "format"),
        (["missing.csv"], "No such file"),
        (["broken.npz"], "not a zip file"),
        (["binary.csv"], "UTF-8"),
        (["."], "IDX"),
        (["flat.csv", "--center"], "target is zero"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.npz").write_text("not an archive")
    (tmp_path / "binary.csv").write_bytes(b"\xff\xfe\x00")
    (tmp_path / "flat.csv").write_text("a,y\n1,0.5\n2,0.5\n3,0.5\n")
    monkeypatch.setattr(sys, "argv", ["jaxdrop", "verify", *map(str, arguments)])
    with pytest.raises(SystemExit) as raised:
        main()
    printed = capsys.readouterr()
    assert (raised.value.code, printed.out) == (2, "")
    assert len(printed.err.splitlines()) == 1
    assert cause in printed.err


def test_importing_loads_no_heavy_package_and_changes_no_setting():
    script = (
        "import sys, jax, jaxdrop\n"
        "print(sorted({'pandas', 'matplotlib', 'sklearn', 'typer'} & set(sys.modules)))\n"
        "print(jax.config.jax_enable_x64)"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.split() == ["[]", "False"]


def test_a_batch_size_adds_advice_for_sgd(table, tmp_path):
    result = verify(*table, "--batch-size", 4, "--plot", tmp_path / "run.png")
    rows = {line[:20].strip(): line[20:] for line in result.stdout.splitlines()}
    stable, step = (float(rows[x].split()[0]) for x in ("largest stable step", "at step size"))
    assert 0 < step < stable < float(rows["best step size"].split()[-1].strip(")"))
    assert "of the final risk" in rows["steps"]
    assert "predictions" in rows["cause"]
    assert image.imread(tmp_path / "run.png").shape[:2] == (1080, 900)

    report = json.loads(verify(*table, "--batch-size", 4, "--step-size", 99, "--json").stdout)
    assert (report["steps"], report["steps_status"]) == (None, "unstable_step")
    assert "only 50" in verify(*table, "--batch-size", 51).stderr

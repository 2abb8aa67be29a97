"""Sweeps: their rows, their folder, and the same table however the work is spread."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import image
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.rates.runs import Run, Task, run_of
from jaxdrop.sweeps import DescentProtocol, fit_keep_prob_law, fit_width_law, load_sweep
from jaxdrop.sweeps.scheduler import Request, Scheduler
from tests.networks import regression
from tests.oracles import plain_gradient, planted, small

TARGET = np.asarray(small().target)
GRID = {"widths": 4, "keep_probs": [0.5, 0.8], "seeds": 2}


def test_a_row_is_what_verify_gives():
    table = jd.sweep(
        TARGET, filters=["dropout", "DropConnect"], starts=["near", "gaussian"], **GRID
    )
    assert len(table) == 16
    assert table.agrees.all()
    assert set(table.status) == {"ok"}
    for _, row in table.iloc[::3].iterrows():
        run = Run(*row[list(Run._fields)].tolist())
        problem = run.problem(TARGET)
        w0, key = run.draw(problem)
        alone = jd.verify(key, problem, w0)
        assert_allclose(row.eigenvalue, alone.eigenvalue, rtol=1e-6)
        assert_allclose(row.explicit, jd.explicit_rate(problem), rtol=1e-12)
        assert row.part == jd.Part(alone.part).name.lower()


def test_more_outputs_than_inputs_and_no_dropout():
    table = jd.sweep(planted([0.8, 0.5], 5, 2), widths=4, keep_probs=[0.6, 1], seeds=2, lanes=2)
    assert table.agrees.all()


def test_batches_under_vmap_give_the_same_rates():
    one, three = (jd.sweep(TARGET, lanes=lanes, **GRID) for lanes in (1, 3))
    assert_allclose(three.eigenvalue, one.eigenvalue, rtol=1e-6)
    assert_allclose(three.simulated, one.simulated, rtol=1e-4)


def test_the_descent_protocol_is_a_plain_loop_and_a_fit():
    protocol = DescentProtocol(step_size=0.02, max_steps=5000)
    row = jd.sweep(
        TARGET, widths=4, keep_probs=0.5, seeds=1, rescale=False, rates="descent", descent=protocol
    ).iloc[0]
    run = Run(*row[list(Run._fields)].tolist())
    problem, norms = run.problem(TARGET), []
    w = run.draw(problem)[0]
    while not norms or norms[-1] >= 1e-5:
        gradient = jax.device_get(plain_gradient(problem, w))
        norms.append(np.sqrt(sum(np.sum(g**2) for g in gradient)))
        w = jax.tree.map(lambda a, b: np.asarray(a) - 0.02 * b, w, gradient)
    steps = np.arange(len(norms))
    tail = steps >= 0.9 * steps[-1]
    assert row.descent_steps == steps[-1] > 1000
    assert_allclose(row.descent, -np.polyfit(0.02 * steps[tail], np.log(norms)[tail], 1)[0], 1e-5)


@pytest.mark.usefixtures("optimised")
def test_a_failed_run_is_a_row():
    options = {"rates": ["eigenvalue", "descent"], "descent": DescentProtocol(1e-4, 5000)}
    table = jd.sweep(TARGET, widths=4, keep_probs=0.5, seeds=1, stds=[0, 0.1, 1e3], **options)
    assert table.status[:2].tolist() == ["not_a_minimizer", "max_steps"]
    assert table.status[2] != "ok"
    assert table.eigenvalue.isna().tolist()[:2] == [True, False]
    assert table.descent.isna().all()


def test_a_long_job_holds_up_no_short_one():
    def job(slices):
        count = np.zeros(())
        while count < slices:
            count = yield Request(jax.numpy.add, (count, np.ones(())))
        return slices

    assert list(Scheduler(lanes=2).complete(map(job, [100, 1, 2, 3]))) == [1, 2, 3, 100]


def test_the_decay_in_width_has_the_published_exponent():
    options = {"keep_probs": 0.7, "seeds": 2, "starts": "near", "rescale": False}
    table = jd.sweep(planted([1.0], 1, 10), widths=[4, 8, 16, 32], rates="descent", **options)
    assert abs(fit_width_law(table, "descent").exponent - 1) < 0.1


@pytest.mark.parametrize("rescale", [False, True])
def test_the_laws_recover_the_explicit_rate_of_one_output(rescale):
    runs = [
        Run(f, p, "dropconnect", rescale, "near", 0.0, 0)
        for f in (3, 5, 9, 20)
        for p in (0.3, 0.6, 0.9)
    ]
    table = pd.DataFrame(runs)
    q = table.keep_prob**2
    table["rate"] = 2 * (1 - q) / (table.width * q + 1 - q) * (1 if rescale else q)
    over_width, over_p = table[table.keep_prob == 0.6], table[table.width == 9]
    assert_allclose(fit_width_law(over_width, "rate").exponent, 1, rtol=1e-6)
    assert_allclose(fit_keep_prob_law(over_p, "rate").curve(over_p.keep_prob), over_p.rate, 1e-6)
    with pytest.raises(ValueError, match=r"several values of \['keep_prob"):
        fit_width_law(table, "rate")


def test_an_interrupted_sweep_resumes_and_a_different_one_is_refused(tmp_path):
    def interrupt(text):
        if text.startswith("3 of"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jd.sweep(TARGET, out=tmp_path, progress=interrupt, **GRID)
    assert len(load_sweep(tmp_path)) == 3
    reports = []
    resumed = jd.sweep(TARGET, out=tmp_path, progress=reports.append, **GRID)
    assert len(reports) == 2
    pd.testing.assert_frame_equal(resumed, jd.sweep(TARGET, **GRID), check_exact=True)
    pd.testing.assert_frame_equal(resumed, load_sweep(tmp_path), check_exact=True)
    assert resumed.attrs["environments"][0]["jax"] == jax.__version__

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(jd.sweep(TARGET * (1 + 1e-14), out=tmp_path, **GRID)) == 4
    for target, changes, message in [
        (TARGET, {"seeds": 3}, r"different sweep \(its seeds: \[0, 1\]"),
        (TARGET, {"rescale": False}, "its rescale"),
        (TARGET[:, ::-1], {}, "other data"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.sweep(target, out=tmp_path, **GRID | changes)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("results.csv", lambda text: text.replace("\n", ",note\n"), "did not write"),
        ("results.csv", lambda text: text.replace(",", ";"), "not as the sweep wrote it"),
        ("sweep.json", lambda text: text.replace('version": 1', 'version": 2'), "version 2"),
        ("sweep.json", lambda text: "[]", "not the record"),
        ("sweep.json", None, "no sweep's"),
    ],
)
def test_files_that_are_not_the_sweeps_are_left_alone(tmp_path, name, edit, message):
    jd.sweep(TARGET, out=tmp_path, **GRID)
    path = tmp_path / name
    path.write_text(edit(path.read_text())) if edit else path.unlink()
    before = (tmp_path / "results.csv").read_text()
    with pytest.raises(ValueError, match=message):
        jd.sweep(TARGET, out=tmp_path, **GRID)
    assert (tmp_path / "results.csv").read_text() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widths": []}, "widths is empty"),
        ({"keep_probs": [0.5, 1.5]}, "keep_prob must be in"),
        ({"filters": "cutout"}, "among dropout, dropconnect"),
        ({"seeds": 1000, "stds": list(range(1000))}, "2,000,000 runs"),
        ({"descent": DescentProtocol()}, "among the rates"),
    ],
)
def test_bad_grids(changes, message):
    with pytest.raises(ValueError, match=message):
        jd.sweep(TARGET, **GRID | changes)


def test_a_second_sweep_is_refused_while_the_first_runs(tmp_path):
    refusals = []

    def second(_):
        with pytest.raises(ValueError, match="another sweep is running") as refusal:
            jd.sweep(TARGET, out=tmp_path, **GRID)
        refusals.append(refusal)

    assert len(jd.sweep(TARGET, out=tmp_path, progress=second, **GRID)) == 4 < len(refusals)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results.csv", "sweep.json"]


def test_a_full_disk_leaves_no_file_and_many_seeds_are_not_listed(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(_):
        monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match=r"No space left.*results\.csv"):
        jd.sweep(TARGET, out=tmp_path, progress=fill, **GRID | {"seeds": 400})
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.json"]
    with pytest.raises(ValueError, match=r"its seeds: 400 values from 0 to 399\)"):
        jd.sweep(TARGET, out=tmp_path, **GRID)


def test_a_folder_of_format_version_1_opens_and_resumes(tmp_path):
    shutil.copytree(Path(__file__).parent / "sweep_format_1", tmp_path, dirs_exist_ok=True)
    stored, rates = load_sweep(tmp_path), ["eigenvalue", "simulated", "descent"]
    assert stored.status.tolist() == ["not_a_minimizer", "ok"] * 2
    again = jd.sweep(TARGET, **GRID | {"seeds": 1}, stds=[0, 0.1], rates=rates, out=tmp_path)
    pd.testing.assert_frame_equal(again, stored, check_exact=True)


def test_a_folder_of_format_version_1_resumes_from_its_middle(tmp_path):
    shutil.copytree(Path(__file__).parent / "sweep_format_1", tmp_path, dirs_exist_ok=True)
    stored, results = load_sweep(tmp_path), tmp_path / "results.csv"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:-1]))
    options = {"seeds": 1, "stds": [0, 0.1], "rates": ["eigenvalue", "simulated", "descent"]}
    again = jd.sweep(TARGET, **GRID | options, out=tmp_path)
    assert list(again) == list(stored)
    assert_allclose(again.eigenvalue, stored.eigenvalue, rtol=1e-5)


def test_a_sweep_on_raw_data_has_the_rates_of_verify_and_resumes(tmp_path):
    x, y = regression(3, 2)
    x = x * [1, 1e3, 1]
    options = {"widths": 3, "keep_probs": 0.7, "seeds": 1, "inputs": "raw", "bias": True}
    options |= {"weight_decays": [0, 1e-2], "out": tmp_path}
    table = jd.sweep((x, y), **options)
    assert table.agrees.all()
    assert table[["weight_decay", "depth", "start"]].values.tolist() == [
        [0, 2, "uniform"],
        [1e-2, 2, "uniform"],
    ]
    run, model = run_of(table.iloc[1].to_dict())
    _, w0, key = run.posed(None, Task.of(x, y, [model], center=False).moments, model)
    alone = jd.verify(key, jd.DeepLinear(x, y, jd.Dropout(keep_prob=0.7), weight_decay=1e-2), w0)
    assert_allclose(table.eigenvalue[1], alone.eigenvalue, rtol=1e-6)

    results = tmp_path / "results.csv"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:-1]))
    pd.testing.assert_frame_equal(jd.sweep((x, y), **options), table)
    with pytest.raises(ValueError, match="other data"):
        jd.sweep((x * [1, 1, 1.01], y), **options)
    with pytest.raises(ValueError, match="its depths"):
        jd.sweep((x, y), depths=3, **options)
    with pytest.raises(ValueError, match="need the samples"):
        jd.sweep(TARGET, **options)


def assert_same_table(found, expected):
    """XLA compiles otherwise for one device than for several, which changes the last digits."""
    pd.testing.assert_frame_equal(found, expected, rtol=1e-8, atol=1e-10)


def launch(folder, name, devices, *options):
    data = folder / "data.npz"
    if not data.exists():
        x = np.random.default_rng(0).normal(size=(40, 3))
        np.savez(data, x=x, y=x @ planted([0.8, 0.5], 2, 3).T)
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).parents[1] / ".jax_cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "jaxdrop", "sweep", data, "--out", folder / name]
    command += ["--width", "3", "--keep-prob", "0.5,0.7,0.9", "--seeds", "12", *options]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    process = launch(folder, "one", 1)
    assert "agree in 36 of the 36" in process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return folder, load_sweep(folder / "one")


def test_the_command_writes_its_record_and_figures(on_one_device):
    folder = on_one_device[0] / "one"
    assert json.loads((folder / "sweep.json").read_text())["settings"]["keep_probs"] == [
        0.5,
        0.7,
        0.9,
    ]
    assert [image.imread(path).std() > 0.05 for path in folder.glob("*.png")] == [True, True]


def test_four_devices_give_the_same_table_after_a_kill(on_one_device):
    folder, expected = on_one_device
    process, results = launch(folder, "four", 4), folder / "four" / "results.csv"
    while not results.exists() and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    process.communicate()
    assert 0 < len(load_sweep(results.parent)) < 36
    launch(folder, "four", 4).communicate(timeout=300)
    assert_same_table(load_sweep(results.parent), expected)
    assert load_sweep(results.parent).attrs["environments"][0]["devices"] == 4


def test_two_processes_give_the_same_table(on_one_device):
    folder, expected = on_one_device
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", "2"
    processes = [launch(folder, "two", 1, *cluster, "--process-id", index) for index in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert_same_table(load_sweep(folder / "two"), expected)
    assert load_sweep(folder / "two").attrs["environments"][0]["devices"] == 2

"""Compiled kernels, in memory and on disk."""

import itertools
import json
import os
import subprocess
import sys

import pytest


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | environment
    )


MANY_SHAPES = """
import numpy as np, jaxdrop as jd
from jaxdrop.numerics import memory_maps

memory_maps._MOST_MAPS, memory_maps._LEAST_ROOM = memory_maps._count() + 100, 50
counts = []
for width in range(1, 31):
    assert (jd.imbalance((np.ones((width, 2)), np.ones((3, width)))) == 1).all()
    jd.balance((np.ones((width, 2)), np.ones((3, width))))
    counts.append(memory_maps._count())
print(counts)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory maps")
def test_a_loop_over_widths_does_not_run_out_of_memory_maps():
    counts = json.loads(python(MANY_SHAPES).stdout)
    added = sum(max(b - a, 0) for a, b in itertools.pairwise(counts))
    assert max(counts) - counts[0] < 200 < added / 1.5


CACHED = """
import sys, jax, jax.numpy as jnp, platformdirs
from jaxdrop.cli import compilation

platformdirs.user_cache_dir = lambda name: sys.argv[1]
compilation._MOST_BYTES = int(sys.argv[2])
compilation.keep_compilations()
print([int(jax.jit(jnp.cumsum)(jnp.ones(size))[-1]) for size in range(1, int(sys.argv[3]) + 1)])
"""


def sizes(folder):
    return {entry.name: entry.stat().st_size for entry in folder.glob("*-cache")}


def test_a_truncated_entry_of_the_cache_is_replaced(tmp_path):
    python(CACHED, tmp_path, 10**8, 1)
    whole = sizes(tmp_path)
    for name in whole:
        os.truncate(tmp_path / name, 20)
    again = python(CACHED, tmp_path, 10**8, 1)
    assert (again.stdout, again.stderr) == ("[1]\n", "")
    assert whole
    assert sizes(tmp_path) == pytest.approx(whole, rel=0.1)


def test_the_cache_keeps_to_its_size(tmp_path):
    python(CACHED, tmp_path, 20_000, 20)
    assert 10_000 < sum(sizes(tmp_path).values()) <= 20_000

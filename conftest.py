"""Settings for the tests and for the examples in docstrings."""

import gc
import os
import time
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from tests.shapes import check_shapes_in

check_shapes_in("jaxdrop")

import jaxdrop as jd

# Most kernels run once on small arrays, so optimising them costs more than it saves. An accelerator
# is left alone, and `XLA_FLAGS= make test` compiles as users do.
_QUICK_FLAGS = (
    "--xla_backend_optimization_level=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    # A loop on small arrays becomes one kernel. Much more than this slows compilation.
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=8192,"
    "xla_cpu_optimize_for_size,xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer,"
    "xla_cpu_disable_platform_dependent_math",
)
_ON_CPU = os.environ.get("JAX_PLATFORMS") == "cpu" or not find_spec("jax_plugins")
if _ON_CPU and "XLA_FLAGS" not in os.environ:
    # Level 0, by the one setting that a test can undo. Workers and subprocesses inherit both.
    os.environ.update(XLA_FLAGS=" ".join(_QUICK_FLAGS), JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    jax.config.update("jax_disable_most_optimizations", True)

# Workers fill the cores, and idle BLAS threads would spin against them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Scanning JAX's long-lived objects, and writing tracebacks into kernels, slow a run by a tenth.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Compiling is most of the time; workers and later runs share it.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

_SLOWEST_FILES = (
    "no_wrong_rate",
    "raw_data",
    "general_rates",
    "sweeps",
    "real_data",
    "docs",
    "transforms",
    "training",
    "sgd_predictions",
)
_optimising = jax.make_user_context(False)
_maps_counted_at = 0.0


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _SLOWEST_FILES)


def pytest_unconfigure():
    gc.freeze()  # or Python takes seconds to free the kernels, one by one


@pytest.fixture
def optimised():
    """For a test that computes for longer than it compiles. It gets kernels of its own."""
    disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    with _optimising(disabled):
        yield
    jax.config.update("jax_disable_most_optimizations", disabled)


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """Between tests, before jaxdrop would do it within one that counts compilations."""
    global _maps_counted_at
    yield
    if time.monotonic() < _maps_counted_at + 2:  # counting takes longer than most tests
        return
    _maps_counted_at, maps = time.monotonic(), Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 32_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    key, target = jax.random.key(0), jnp.array([[0.8, 0.0, 0.0], [0.0, 0.6, 0.0]])
    problem = jd.ShallowLinear(target, width=4, filter=jd.Dropout(keep_prob=0.7))
    w = jd.sample_minimizer(key, problem)
    doctest_namespace.update(jax=jax, jnp=jnp, jd=jd, key=key, problem=problem, w=w)

"""Settings for the tests and for the examples in docstrings."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

# Most kernels run once on small arrays, so optimising them costs more than it saves. The level
# would slow an accelerator's kernels too. `XLA_FLAGS= make test` compiles as users do.
if os.environ.get("JAX_PLATFORMS") == "cpu" or not find_spec("jax_plugins"):
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # an unknown flag aborts the process
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Compiling is most of the time; workers and later runs share it.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """Each compiled kernel takes memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    import jaxdrop as jd  # after jaxtyping has hooked the import

    key, target = jax.random.key(0), jnp.array([[0.8, 0.0, 0.0], [0.0, 0.6, 0.0]])
    problem = jd.ShallowLinear(target, width=4, filter=jd.Dropout(keep_prob=0.7))
    w = jd.sample_minimizer(key, problem)
    doctest_namespace.update(jax=jax, jnp=jnp, jd=jd, key=key, problem=problem, w=w)

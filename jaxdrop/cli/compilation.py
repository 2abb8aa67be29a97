"""Compiling is most of a command's run, so it is made quicker and kept."""

import os
from importlib.util import find_spec

import jax
import platformdirs

# XLA ignores those that it does not know.
_LLVM_OPTIONS = (
    "xla_cpu_optimize_for_size",
    "xla_cpu_disable_loop_unrolling",
    "xla_cpu_disable_slp_vectorizer",
    "xla_cpu_disable_platform_dependent_math",
)


def quick_cpu_flags(*extra_options: str) -> list[str]:
    """XLA's flags for about half the compiling on a CPU, or none if the user has set any."""
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not find_spec("jax_plugins")
    if "XLA_FLAGS" in os.environ or not on_cpu:
        return []
    return [
        "--xla_backend_optimization_level=1",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",  # several kernels compile at once
        "--xla_backend_extra_options=" + ",".join(_LLVM_OPTIONS + extra_options),
    ]


def compile_quickly() -> None:
    """Call it before JAX's first array. It suits matrix products, and slows long scalar loops."""
    if flags := quick_cpu_flags():
        os.environ["XLA_FLAGS"] = " ".join(flags)


def keep_compilations() -> None:
    """A folder chosen through JAX takes precedence."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxdrop"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)

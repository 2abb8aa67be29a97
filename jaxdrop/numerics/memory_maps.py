"""Room for compiled kernels.

On a CPU each takes hundreds of memory maps, JAX keeps them all, and XLA crashes at Linux's limit.
"""

import gc
from pathlib import Path

import jax

_MAPS = Path("/proc/self/maps")
# Linux's default limit is 65,530. Where it is higher, this many kernels already hold gigabytes.
_MOST_MAPS = 40_000
# Enough for the kernels of a job, which must not drive one another out.
_LEAST_ROOM = 10_000
_maps_after_release = 0


def _count() -> int:
    return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


def release_kernels_if_crowded() -> None:
    """No result changes: a kernel that is needed again is compiled again."""
    global _maps_after_release
    if _count() > max(_MOST_MAPS, _maps_after_release + _LEAST_ROOM):
        jax.clear_caches()
        gc.collect()
        _maps_after_release = _count()

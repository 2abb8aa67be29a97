"""Several threads for large sparse work, and one for small dense work."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# A thread needs this many entries to repay its start. Memory holds back any more threads.
_LEAST_ENTRIES, _MOST_THREADS = 2**18, min(os.cpu_count() or 1, 4)
_LARGE = 10**7


def even_slices(entries: int) -> list[slice]:
    """One for each thread."""
    threads = max(min(entries // _LEAST_ENTRIES, _MOST_THREADS), 1)
    return [slice(entries * i // threads, entries * (i + 1) // threads) for i in range(threads)]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS)


def in_threads[Result](function: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    later = [_pool(os.getpid()).submit(function, item) for item in items[1:]]
    return [function(items[0]), *(each.result() for each in later)]


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (only loaded libraries can be controlled)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def threads_for(operations: int) -> contextlib.AbstractContextManager[Any]:
    """A context for dense calls of about so many `operations` each.

    k-means and ARPACK make thousands of tiny parallel calls. On a busy machine their threads wait
    for each other, and take a hundred times longer than one thread does.
    """
    return _blas().limit(limits=1) if operations < _LARGE else contextlib.nullcontext()

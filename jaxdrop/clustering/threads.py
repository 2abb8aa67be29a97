"""One thread for small dense work.

k-means and ARPACK make thousands of tiny parallel calls. On a busy machine their threads wait
for each other, and take a hundred times longer than one thread does.
"""

import contextlib
import functools
from typing import Any

_LARGE = 10**7


@functools.cache
def _pools() -> Any:
    import sklearn.cluster  # noqa: F401  (only loaded libraries can be controlled)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def threads_for(operations: int) -> contextlib.AbstractContextManager[Any]:
    """A context for calls of about so many `operations` each."""
    return _pools().limit(limits=1) if operations < _LARGE else contextlib.nullcontext()

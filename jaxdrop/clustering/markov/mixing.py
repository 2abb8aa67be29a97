"""How fast a chain forgets its start. From the first step on, `q` alone decides."""

import bisect

import numpy as np

from jaxdrop.clustering.markov.chain import BlockChain, stationary_law
from jaxdrop.numerics.checks import as_count, as_scalar

_MAX_DOUBLINGS = 40
_EVERY_POWER_UP_TO = 1000


def _distance(q: np.ndarray, law: np.ndarray, steps: int) -> float:
    return float(np.abs(np.linalg.matrix_power(q, steps) - law).sum(axis=1).max() / 2)


def distance_to_stationarity(chain: BlockChain, *, steps: int) -> float:
    """The largest total variation between a row of `P^steps` and the stationary law.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> chain = block_chain([[0.6, 0.4], [0.4, 0.6]], states=100)
    >>> round(distance_to_stationarity(chain, steps=2), 6)
    0.02
    """
    q = chain.first_order()[0]
    return _distance(q, stationary_law(q), as_count("steps", steps))


def mixing_time(chain: BlockChain, *, distance: int | float = 0.25) -> int:
    """The fewest steps, at least one, after which the chain is within `distance` of stationarity.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> mixing_time(block_chain([[0.6, 0.4], [0.4, 0.6]], states=100), distance=0.01)
    3
    """
    goal, q = float(as_scalar("distance", distance, 0, 1)), chain.first_order()[0]
    law = stationary_law(q)

    def mixed(steps: int) -> bool:
        return _distance(q, law, steps) <= goal

    enough = next((2**i for i in range(_MAX_DOUBLINGS) if mixed(2**i)), None)
    if enough is None:
        raise ValueError(
            f"the chain never comes within {distance} of stationarity; is it periodic?"
        )
    return 1 + bisect.bisect_left(range(1, enough), True, key=mixed)


def pseudo_spectral_gap(chain: BlockChain) -> float:
    """`max_i (1 - sigma_2(B^i)^2) / i` over `i >= 1`, for `B = diag(pi)^1/2 q diag(pi)^-1/2`.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> round(pseudo_spectral_gap(block_chain([[0.6, 0.4], [0.4, 0.6]], states=100)), 6)
    0.96
    """
    q = chain.first_order()[0]
    pi = stationary_law(q)
    reached = pi > 1e-14
    roots = np.sqrt(pi[reached])
    # Less its top singular pair, so that the norm of a power is the second singular value.
    rest = roots[:, None] * q[np.ix_(reached, reached)] / roots - np.outer(roots, roots)
    gap, power = 0.0, 1
    while power * max(gap, 1e-9) < 1:
        norm = np.linalg.norm(np.linalg.matrix_power(rest, power), 2)
        gap = max(gap, float(1 - norm**2) / power)
        power += 1 if power < _EVERY_POWER_UP_TO else power // 100
    return gap

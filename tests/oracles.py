"""Independent answers, and seeded problems. Tests share shapes, since each new one compiles."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxdrop as jd

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
KEY = jax.random.key(0)


def planted(singular, outputs, inputs, seed=0):
    """A random target with these singular values, and zeros for the rest."""
    generator = np.random.default_rng(seed)
    left = np.linalg.qr(generator.normal(size=(outputs, len(singular))))[0]
    right = np.linalg.qr(generator.normal(size=(inputs, len(singular))))[0]
    return (left * singular) @ right.T


def shallow(target, width, keep_prob=0.7, **options):
    return jd.ShallowLinear(target, width=width, filter=jd.Dropout(keep_prob=keep_prob, **options))


def small(keep_prob=0.7, singular=(0.7, 0.6, 0.1)):
    """Three outputs, nine inputs and width 4: it has a core, a tail and unused directions."""
    return shallow(planted(singular, 3, 9), 4, keep_prob)


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


def moved(w, direction, size):
    return jax.tree.map(lambda a, b: a + size * b, w, direction)


def plain_risk(problem, w):
    """The risk from its published formula, with none of jaxdrop's code."""
    survival = problem.filter.keep_prob ** (2 if isinstance(problem.filter, jd.DropConnect) else 1)
    w1, w2 = w[0] * (1 if problem.filter.rescale else survival), w[1]
    penalty = (1 - survival) / survival * jnp.sum(w1**2, 1) @ jnp.sum(w2**2, 0)
    return jnp.sum((problem.target - w2 @ w1) ** 2) + penalty


plain_gradient = jax.jit(jax.grad(plain_risk, argnums=1))


@jax.jit
def dense_hessian(problem, w):
    vector, unravel = ravel_pytree(w)
    return jax.hessian(lambda v: plain_risk(problem, unravel(v)))(vector)


def dense_eigenvalues(problem, w):
    return np.linalg.eigvalsh(dense_hessian(problem, w))


def assert_spectrum_is_the_hessians(problem, w):
    """The values match, those left out are zeros, and the rate and its mode are the smallest."""
    hessian = np.asarray(dense_hessian(problem, w))
    expected = np.linalg.eigvalsh(hessian)
    values, mode = jd.normal_spectrum(problem, w).expanded(), jd.slowest_mode(problem, w)
    padded = np.pad(values, (len(expected) - len(values), 0))
    np.testing.assert_allclose(padded, expected, rtol=1e-9, atol=1e-13 * expected[-1])
    assert values[0] > 1e-12 * expected[-1]
    np.testing.assert_allclose(mode.value, values[0], rtol=1e-9, atol=1e-13 * expected[-1])
    direction = flat(mode.direction)
    np.testing.assert_allclose(np.linalg.norm(direction), 1)
    np.testing.assert_allclose(hessian @ direction, values[0] * direction, atol=1e-6 * expected[-1])
    return len(expected) - len(values)

"""Small seeded networks, and their risks by brute force in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdrop as jd
from tests.oracles import flat


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def regression(inputs, outputs, samples=20):
    """Raw data: correlated, off centre and noisy."""
    x = normal(samples, inputs) @ (np.eye(inputs) + 0.3 * normal(inputs, inputs)) + 0.5
    return x, x @ normal(inputs, outputs, seed=1) + 0.3 * normal(samples, outputs, seed=2)


def layers(*widths, biases=False, scale=0.7):
    shapes = list(zip(widths[1:], widths, strict=False))
    matrices = [scale * normal(*shape, seed=3 + i) for i, shape in enumerate(shapes)]
    return tuple((m, normal(len(m), seed=9)) if biases else m for m in matrices)


def uniform_layers(*widths, seed=0):
    """As PyTorch draws them, with zero biases."""
    generator = np.random.default_rng(seed)
    shapes = zip(widths[1:], widths, strict=False)
    return tuple((generator.uniform(-1, 1, s) / s[1] ** 0.5, np.zeros(s[0])) for s in shapes)


class RiskOf(jd.AbstractProblem):
    """Another problem's risk, with nothing that is known of it."""

    problem: jd.AbstractProblem

    def risk(self, w):
        return self.problem.risk(w)


def coins(keep_probs, rescale=True):
    """Every mask of independent coins, with its probability."""
    keep_probs = np.asarray(keep_probs, float)
    for bits in map(np.array, itertools.product([0, 1], repeat=len(keep_probs))):
        chance = np.prod(np.where(bits, keep_probs, 1 - keep_probs))
        yield bits / (keep_probs if rescale else 1), chance


def expectation(function, keep_probs, rescale=True):
    return sum(chance * function(mask) for mask, chance in coins(keep_probs, rescale))


def tanh_loss(w, example):
    x, y = example
    return jnp.sum((w["out"] @ jnp.tanh(w["in"] @ x + w["bias"]) - y) ** 2)


def tanh_weights():
    return {"in": normal(3, 2), "bias": normal(3), "out": normal(2, 3)}


def tanh_network(filter, **options):
    return jd.Network(tanh_loss, regression(2, 2, 5), filter=filter, **options)


def tanh_features(body, x):
    return jnp.tanh(body[0] @ x + body[1])


def student(keep_prob=0.8):
    """Four tanh units on the noisy outputs of two, and a start."""
    x = normal(60, 2)
    y = np.tanh(x @ np.array([[1.0, -0.5], [0.4, 1.2]])) @ np.array([1.0, -0.8])
    problem = jd.LinearReadout(
        tanh_features, x, y + 0.1 * normal(60), jd.Dropout(keep_prob=keep_prob)
    )
    return problem, ((0.5 * normal(4, 2), 0.1 * normal(4)), 0.5 * normal(1, 4))


def deep():
    """A depth-3 linear network, and a start."""
    x, y = regression(3, 2)
    return jd.DeepLinear(x, y, filter=jd.DropConnect(keep_prob=0.8)), layers(3, 3, 3, 2)


def binary_tree(filter):
    return jd.Tree(
        normal(20),
        1 + np.outer(normal(20), [1.0, -0.6, 0.8, 1.5]),
        parents=jd.regular_tree([1, 2, 2]),
        filter=filter,
    )


@jax.jit
def hessian_of(problem, w):
    vector, unravel = jax.flatten_util.ravel_pytree(w)
    return jax.hessian(lambda v: problem.risk(unravel(v)))(vector)


def within_errors(estimate, exact, errors=4.5):
    return np.all(
        np.abs(flat(estimate.value) - flat(exact)) <= errors * flat(estimate.standard_error) + 1e-12
    )


class Planted(jd.AbstractProblem):
    """A quadratic with these eigenvalues, in a basis that is not the axes."""

    values: jax.Array

    def risk(self, w):
        mirror = jnp.cos(jnp.arange(len(w), dtype=w.dtype))
        turned = w - 1 - 2 * mirror * (mirror @ (w - 1)) / (mirror @ mirror)
        return self.values @ turned**2 / 2

"""Exponential families, each with its log partition Psi and that function's conjugate Phi.

Arguments are one example's outputs. The first four families sum over independent entries;
`Categorical` works along the last axis, and `Normal` and `Beta` have their two statistics there.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, logit, logsumexp
from jaxtyping import Array, Float

from jaxdrop.numerics.calls import compiled
from jaxdrop.numerics.convex import minimise_convex


def _x_log_x(x: Array) -> Array:
    """With a zero, not an infinite, slope at 0, so that one-hot targets give finite gradients."""
    return x * jnp.log(jnp.where(x == 0, 1, x))


class AbstractFamily(eqx.Module):
    """Densities proportional to `exp(theta . statistics - Psi(theta))`."""

    # Whether theta = 0 is a member.
    has_origin: ClassVar[bool] = True

    @abc.abstractmethod
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        """Psi(theta)."""

    @abc.abstractmethod
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        """Phi(m)."""

    @compiled
    def mean(self, natural: Array) -> Array:
        """`grad Psi(theta)`: the mean of the statistics."""
        return jax.grad(self.log_partition)(natural)

    @compiled
    def natural(self, mean: Array) -> Array:
        """`grad Phi(m)`: the natural parameters with this mean."""
        return jax.grad(self.conjugate)(mean)

    @compiled
    def fisher_times(self, natural: Array, direction: Array) -> Array:
        """`Hess Psi(theta)` times a direction."""
        return jax.jvp(self.mean, (natural,), (direction,))[1]

    @compiled
    def divergence(self, first: Any, second: Any) -> Float[Array, ""]:
        """`d_Phi(a, b)`: the KL divergence from the member with mean a to that with mean b."""
        first, second = jnp.asarray(first), jnp.asarray(second)
        slope = jnp.vdot(first - second, self.natural(second))
        return self.conjugate(first) - self.conjugate(second) - slope

    @compiled
    def loss(self, natural: Array, target: Any) -> Float[Array, ""]:
        """`d_Phi(target, mean(theta))`, stably. It is a negative log likelihood."""
        target = jnp.asarray(target, natural.dtype)
        if target.size != natural.size or target.squeeze().shape != natural.squeeze().shape:
            raise ValueError(
                f"the target has shape {target.shape}, but the output {natural.shape}; "
                "class labels must be one-hot"
            )
        target = target.reshape(natural.shape)
        return self.log_partition(natural) - jnp.vdot(natural, target) + self._least_loss(target)

    def _least_loss(self, target: Array) -> Array | int:
        return self.conjugate(target)


class UnitGaussian(AbstractFamily):
    """Half the squared error."""

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        return jnp.sum(natural**2) / 2

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        return self.log_partition(mean)


class Bernoulli(AbstractFamily):
    """Binary cross-entropy on logits."""

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        return jnp.sum(jax.nn.softplus(natural))

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        return jnp.sum(_x_log_x(mean) + _x_log_x(1 - mean))

    @compiled
    def natural(self, mean: Array) -> Array:
        return logit(mean)


class Poisson(AbstractFamily):
    """Counts, on log rates."""

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        return jnp.sum(jnp.exp(natural))

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        return jnp.sum(_x_log_x(mean) - mean)

    @compiled
    def natural(self, mean: Array) -> Array:
        return jnp.log(mean)


class Exponential(AbstractFamily):
    """Waiting times. theta is minus the rate."""

    has_origin: ClassVar[bool] = False

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        return -jnp.sum(jnp.log(-natural))

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        return -jnp.sum(1 + jnp.log(mean))


class Categorical(AbstractFamily):
    """Cross-entropy on logits."""

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        return jnp.sum(logsumexp(natural, axis=-1))

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        return jnp.sum(_x_log_x(mean))

    @compiled
    def natural(self, mean: Array) -> Array:
        return jnp.log(mean)


def _pair(array: Array) -> tuple[Array, Array]:
    if array.shape[-1:] != (2,):
        raise ValueError(f"this family has two statistics on the last axis, not {array.shape}")
    return array[..., 0], array[..., 1]


class Normal(AbstractFamily):
    """The statistics `(x, x^2)`. For one observation Phi is infinite, so `loss` leaves it out."""

    has_origin: ClassVar[bool] = False

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        linear, quadratic = _pair(natural)
        return jnp.sum(-(linear**2) / (4 * quadratic) - jnp.log(-2 * quadratic) / 2)

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        first, second = _pair(mean)
        return -jnp.sum(1 + jnp.log(second - first**2)) / 2

    def _least_loss(self, target: Array) -> int:
        return 0


class Beta(AbstractFamily):
    """The statistics `(log x, log(1 - x))`, for `theta = (a - 1, b - 1)`; else as `Normal`."""

    @compiled
    def log_partition(self, natural: Array) -> Float[Array, ""]:
        first, second = _pair(natural + 1)
        value = gammaln(first) + gammaln(second) - gammaln(first + second)
        return jnp.sum(jnp.where((first > 0) & (second > 0), value, jnp.nan))

    @compiled
    def natural(self, mean: Array) -> Array:
        def solve(mean: Array) -> Array:
            room = 1 - jnp.sum(jnp.exp(mean))
            guess = jnp.exp(mean) / (2 * room) - 0.5  # from digamma(x) = log(x - 1/2), nearly
            start = jax.lax.stop_gradient(jnp.where(room > 0, guess, jnp.nan))
            return minimise_convex(lambda x: self.log_partition(x) - x @ mean, start)

        return jax.vmap(solve)(jnp.stack(_pair(mean), axis=-1).reshape(-1, 2)).reshape(mean.shape)

    @compiled
    def conjugate(self, mean: Array) -> Float[Array, ""]:
        natural = self.natural(mean)
        return jnp.vdot(natural, mean) - self.log_partition(natural)

    def _least_loss(self, target: Array) -> int:
        return 0


def as_family(family: Any) -> AbstractFamily:
    if not isinstance(family, AbstractFamily):
        raise ValueError(f"family must be an instance such as families.Poisson(), not {family!r}")
    return family

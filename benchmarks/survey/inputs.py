"""The survey's arguments. The size fixes their shapes, and the seed their values."""

import itertools
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdrop as jd
from jaxdrop import approximation as ap
from jaxdrop import diagnostics as dg

SIZES = "small", "large"


def features(body: Any, x: Any) -> Any:
    return jnp.tanh(body @ x)


def predict(w: Any, x: Any) -> Any:
    return w[1] @ features(w[0], x)


def loss(w: Any, example: Any) -> Any:
    return jnp.sum((predict(w, example[0]) - example[1]) ** 2)


class Inputs:
    """Each argument is made on first use, so one entry does not pay for the others."""

    def __init__(self, size: str, seed: int) -> None:
        self.large, self.generator = size == "large", np.random.default_rng(seed)
        self.key, self.keep_prob = jax.random.key(seed), 0.7 + seed / 50
        self.step_size, self.number = 0.02 + seed / 500, 1.5 + seed / 8
        self.dropout = jd.Dropout(keep_prob=self.keep_prob)
        self.on_hidden = jd.Dropout(keep_prob=self.keep_prob, sites={"1": 1})
        self.dropconnect = jd.DropConnect(keep_prob=self.keep_prob)

    def pick(self, small: Any, large: Any) -> Any:
        return large if self.large else small

    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        return jax.device_put(scale * self.generator.normal(size=shape))

    def uniform(self, *shape: int) -> Any:
        return jax.device_put(self.generator.uniform(0.1, 0.9, shape))

    def layers(self, *units: int) -> tuple[Any, ...]:
        return tuple(self.normal(b, a, scale=a**-0.5) for a, b in itertools.pairwise(units))

    @cached_property
    def table(self) -> tuple[Any, Any]:
        """The large one gives a shallow problem ten times the weights of digits at width 40."""
        rows, inputs, outputs = self.pick((211, 13, 5), (5003, 277, 11))
        x = self.normal(rows, inputs)
        return x, jnp.tanh(x @ self.normal(inputs, outputs, scale=inputs**-0.5))

    @cached_property
    def whitening(self) -> jd.Whitening:
        return jd.whiten(*self.table)

    @cached_property
    def problem(self) -> jd.ShallowLinear:
        return jd.ShallowLinear(self.whitening.target, self.pick(11, 101), self.dropout)

    @cached_property
    def minimizer(self) -> jd.Weights:
        return jd.sample_minimizer(self.key, self.problem, scale_std=0.1)

    @cached_property
    def start(self) -> jd.Weights:
        return jax.tree.map(lambda w: w + self.normal(*w.shape, scale=1e-3), self.minimizer)

    @cached_property
    def geometry(self) -> jd.Geometry:
        return jd.geometry(self.problem, self.minimizer)

    @cached_property
    def run(self) -> jd.Trajectory:
        return jd.gradient_descent(self.problem, self.start, step_size=0.1, steps=100)

    @cached_property
    def curves(self) -> tuple[Any, Any]:
        runs, records = self.pick((7, 53), (31, 509))
        times = jnp.linspace(0, 9, records)
        return times, 2 + jnp.exp(-times / 2)[None] + self.normal(runs, records, scale=0.01)

    @cached_property
    def units(self) -> tuple[int, int, int]:
        return self.pick((5, 7, 3), (37, 61, 11))

    @cached_property
    def data(self) -> tuple[Any, Any]:
        rows = self.pick(29, 293)
        return self.normal(rows, self.units[0]), self.normal(rows, self.units[2])

    @cached_property
    def weights(self) -> tuple[Any, ...]:
        return self.layers(*self.units)

    @cached_property
    def network(self) -> jd.Network:
        return jd.Network(loss, self.data, filter=self.on_hidden)

    @cached_property
    def plain(self) -> jd.Network:
        return jd.Network(loss, self.data, filter=None)

    @cached_property
    def few_units(self) -> tuple[Any, ...]:
        """Weights with few enough masks to enumerate."""
        return self.layers(self.units[0], self.pick(5, 11), self.units[2])

    @cached_property
    def tree(self) -> jd.Tree:
        branching = self.pick((2, 3), (5, 7, 11))
        x = self.normal(41)
        y = x[:, None] * self.uniform(int(np.prod(branching)))[None]
        return jd.Tree(x, y, parents=jd.regular_tree(branching), filter=self.dropconnect)

    @cached_property
    def tree_start(self) -> Any:
        return jd.sample_tree_weights(self.key, self.tree)

    @cached_property
    def model(self) -> ap.DropoutModel:
        return ap.DropoutModel(predict, self.few_units, self.on_hidden)

    @cached_property
    def perceptron(self) -> ap.Perceptron:
        return ap.Perceptron(self.weights, jnp.tanh)

    @cached_property
    def first_layer(self) -> ap.FirstLayer:
        return ap.FirstLayer(keep_prob=self.keep_prob, copies=3, activation=jax.nn.relu)

    @cached_property
    def x(self) -> Any:
        return self.normal(self.units[0])

    @cached_property
    def grid(self) -> Any:
        return self.normal(self.pick(7, 67), self.units[0])

    def random_model(self, name: str) -> ap.AbstractRandomModel:
        if name == "DropoutTree":
            return ap.DropoutTree(self.perceptron, self.dropconnect, branching=self.pick(7, 71))
        if name == "UnitBlowUp":
            return ap.UnitBlowUp(self.perceptron, keep_prob=self.keep_prob, copies=7)
        return ap.BlowUp(self.model, copies=7) if name == "BlowUp" else self.model

    @cached_property
    def noise(self) -> dg.GradientNoise:
        return dg.example_noise(loss, self.weights, self.data)

    def means(self) -> Any:
        return self.uniform(self.pick(13, 131))

    @cached_property
    def keep_probs(self) -> Any:
        return self.uniform(self.pick(5, 17))

    @cached_property
    def law(self) -> Any:
        masses = self.uniform(2 ** self.pick(5, 17))
        return masses / masses.sum()

    @cached_property
    def gradient_and_noise(self) -> tuple[Any, Any]:
        return self.normal(self.pick(13, 131)), self.means()

    @cached_property
    def beta_mean(self) -> Any:
        share = self.means()
        return jnp.log(jnp.stack([share, 1 - share], axis=1)) - 0.1

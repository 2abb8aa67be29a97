"""Exponential families against SciPy's distributions, and the geometry of outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxdrop as jd
from jaxdrop.diagnostics import (
    accuracy_normal_split,
    bregman_loss,
    cumulant_gaps,
    families,
    feature_curve,
    fisher_rao_capacity,
    fit_and_regulariser,
    flatness,
    limod,
    variance_prior,
)
from tests.networks import expectation, layers, normal
from tests.oracles import KEY, flat

# A family, its member with given natural parameters, its statistics, the log of its base measure,
# and two members.
MEMBERS = {
    "unit": (
        families.UnitGaussian(),
        lambda t: stats.norm(t[0]),
        lambda x: [x],
        stats.norm.logpdf,
        [0.3],
        [-1.0],
    ),
    "bernoulli": (
        families.Bernoulli(),
        lambda t: stats.bernoulli(special.expit(t[0])),
        lambda x: [x],
        lambda x: 0,
        [0.3],
        [-1.0],
    ),
    "poisson": (
        families.Poisson(),
        lambda t: stats.poisson(np.exp(t[0])),
        lambda x: [x],
        lambda x: -special.gammaln(x + 1),
        [np.log(2)],
        [np.log(3.5)],
    ),
    "exponential": (
        families.Exponential(),
        lambda t: stats.expon(scale=-1 / t[0]),
        lambda x: [x],
        lambda x: 0,
        [-0.5],
        [-2.0],
    ),
    "normal": (
        families.Normal(),
        lambda t: stats.norm(-t[0] / 2 / t[1], (-2 * t[1]) ** -0.5),
        lambda x: [x, x**2],
        lambda x: -np.log(2 * np.pi) / 2,
        [0.4, -0.7],
        [-1.0, -2.0],
    ),
    "beta": (
        families.Beta(),
        lambda t: stats.beta(*(t + 1)),
        lambda x: [np.log(x), np.log1p(-x)],
        lambda x: 0,
        [1.5, 0.2],
        [-0.3, 25.0],
    ),
    "categorical": (
        families.Categorical(),
        lambda t: stats.rv_discrete(values=(range(3), special.softmax(t))),
        lambda x: [x == 0, x == 1, x == 2],
        lambda x: 0,
        [0.1, 1.0, -1.0],
        [0.5, 0.0, 2.0],
    ),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_a_family_is_its_distributions(name):
    family, member, statistics, log_base, *naturals = MEMBERS[name]
    first, second = naturals = [jnp.array(natural) for natural in naturals]
    laws = [member(np.asarray(natural)) for natural in naturals]
    densities = [law.logpmf if hasattr(law, "pmf") else law.logpdf for law in laws]
    x = laws[0].median()
    assert_allclose(
        family.log_partition(first),
        np.dot(first, np.array(statistics(x), float)) + log_base(x) - densities[0](x),
    )
    means = [family.mean(natural) for natural in naturals]
    assert_allclose(means[0][0], laws[0].expect(lambda x: statistics(x)[0]), rtol=1e-7)
    divergence = laws[0].expect(lambda x: densities[0](x) - densities[1](x))
    assert_allclose(jax.jit(family.divergence)(*means), divergence, rtol=1e-6)
    dual = family.log_partition(second) - family.log_partition(first) - (second - first) @ means[0]
    assert_allclose(family.divergence(*means), dual, rtol=1e-10)
    slope = jax.grad(family.divergence)(*means) - (
        family.natural(means[0]) - family.natural(means[1])
    )
    assert_allclose(
        slope, name == "categorical", atol=1e-9
    )  # a constant is no slope on the simplex
    assert_allclose(jax.grad(family.loss)(second, means[0]), means[1] - means[0], rtol=1e-10)


def test_a_mean_outside_the_beta_family_has_no_parameters():
    assert np.isnan(families.Beta().natural(jnp.log(jnp.array([0.7, 0.7])))).all()


def test_cross_entropy_plugs_into_a_network():
    x, labels, w = normal(6, 2), np.arange(6) % 3, normal(3, 2)
    loss = bregman_loss(families.Categorical(), jnp.dot)
    problem = jd.Network(loss, (x, np.eye(3)[labels]), filter=jd.DropConnect(keep_prob=0.7))

    def plain(mask):
        return -np.mean(
            special.log_softmax(x @ (w * mask.reshape(3, 2)).T, axis=1)[range(6), labels]
        )

    assert_allclose(jd.risk(problem, w), expectation(plain, [0.7] * 6), rtol=1e-12)
    with pytest.raises(ValueError, match="one-hot"):
        jd.risk(jd.Network(loss, (x, labels), filter=None), w)


@pytest.mark.parametrize(
    ("family", "output", "target", "regulariser"),
    [
        (families.Bernoulli(), 0.3, 0.8, 0.082282878505),
        (families.Poisson(), 2.0, 3.5, 0.386294361120),
    ],
)
def test_the_split_into_fit_and_regulariser(family, output, target, regulariser):
    split = fit_and_regulariser(family, [output] * 2, [target] * 2)
    assert_allclose(split.second, 2 * regulariser, rtol=1e-11)
    assert_allclose(split.total, 2 * family.divergence(output, target), rtol=1e-12)
    assert_allclose(
        jax.grad(lambda f: fit_and_regulariser(family, f, target).total)(target), 0, atol=1e-12
    )


def test_reference_values_and_conditions():
    assert_allclose(families.Poisson().divergence(2.0, 3.5), 0.380768424129, rtol=1e-11)
    assert_allclose(cumulant_gaps(families.Poisson(), 3.0), [2, 2])
    assert cumulant_gaps(families.Bernoulli(), 0.9)[1] < 0  # against the thesis's (3.53)
    assert_allclose(variance_prior(families.UnitGaussian(), 0.3, 2), 0.3 * np.eye(2))
    with pytest.raises(ValueError, match="not inside"):
        variance_prior(families.Poisson(), 0.3, 2)
    with pytest.raises(ValueError, match="not a member"):
        fit_and_regulariser(families.Exponential(), 1.0, 2.0)
    with pytest.raises(ValueError, match="strictly inside"):
        fit_and_regulariser(families.Bernoulli(), 0.5, 1.0)


def test_the_accuracy_normal_split():
    output, target = np.array([0.5, 1.2, 0.1]), np.array([0.2, 0.3, 0.5])
    split = accuracy_normal_split(families.Poisson(), output, target, normals=np.ones(3))
    assert_allclose([*split, split.total], [0.793359, 0.212213, 1.005573], atol=1e-6)
    normals, outputs = normal(2, 3), special.expit(normal(4, 3))
    splits = jax.vmap(
        lambda f: accuracy_normal_split(families.Bernoulli(), f, target, normals=normals)
    )(outputs)
    assert_allclose(
        splits.total, [families.Bernoulli().divergence(target, f) for f in outputs], 1e-10
    )


def test_limod_takes_the_path_of_sgd():
    problem = jd.DeepLinear(normal(9, 2), normal(9), jd.Dropout(keep_prob=0.7))
    ends = [
        jd.dropout_sgd(
            KEY, problem, layers(2, 3, 1), optimizer=optimizer, steps=20, batch_size=3
        ).weights
        for optimizer in (limod(0.05), optax.sgd(0.05))
    ]
    assert_allclose(*map(flat, ends), rtol=1e-12)
    normalised, gradient = limod(1.0, normalised=True), jnp.array([0.3, -2.0])
    assert_allclose(
        -normalised.update(gradient, normalised.init(gradient))[0], [0.148, -0.989], atol=5e-4
    )
    assert not normalised.update(0 * gradient, normalised.init(gradient))[0].any()


def relu_network(w, x):
    for matrix in w[:-1]:
        x = jax.nn.relu(matrix @ x)
    return w[-1] @ x


def test_the_capacity_of_a_relu_network_scales_with_its_depth():
    w, inputs = layers(2, 4, 4, 3), normal(7, 2)
    outputs = np.array([relu_network(w, x) for x in inputs])
    chances = special.softmax(outputs, axis=1)
    variances = np.sum(chances * outputs**2, axis=1) - np.sum(chances * outputs, axis=1) ** 2
    found = fisher_rao_capacity(families.Categorical(), w, inputs, predict=relu_network)
    assert_allclose(found, 9 * variances.mean(), rtol=1e-12)


def test_a_feature_curves_velocity_is_the_sum_over_paths():
    (first, last), z, times = layers(3, 4, 2), normal(3), np.linspace(-2, 2, 41)
    curves = jax.vmap(
        lambda unit: feature_curve(lambda z: last @ jnp.tanh(first @ z), z, unit, times=times)
    )(jnp.arange(3))
    slopes = 1 - np.tanh(first @ z) ** 2
    paths = sum(last[:, j] * slopes[j] * first[j, 1] for j in range(4))
    assert_allclose(curves.velocities[1, 20], paths, rtol=1e-12)
    (vx, vy), (ax, ay) = curves.velocities[1].T, curves.accelerations[1].T
    assert_allclose(curves.curvatures[1], abs(vx * ay - vy * ax) / np.hypot(vx, vy) ** 3, rtol=1e-9)
    assert not curves.kinks.any()

    line = feature_curve(lambda z: last @ first @ z, z, 1, times=times)
    assert not line.curvatures.any()
    assert_allclose(line.length, 4 * np.linalg.norm(last @ first[:, 1]), rtol=1e-12)
    bent = feature_curve(
        lambda z: relu_network((first, last), z), z, 1, times=np.linspace(-9, 9, 2001)
    )
    assert int(bent.kinks) == np.sum(np.abs(first @ z / first[:, 1]) < 9) > 1


def test_the_fisher_length_of_a_bernoulli_curve():
    times = np.linspace(*special.logit([0.2, 0.9]), 9)
    curve = feature_curve(lambda z: z, np.zeros(1), 0, times=times, family=families.Bernoulli())
    assert_allclose(
        curve.fisher_length, 2 * (np.arcsin(0.9**0.5) - np.arcsin(0.2**0.5)), rtol=1e-10
    )


def test_flatness():
    outputs = normal(50, 3) * [1, 2, 0.1] + 5
    values = np.linalg.eigvalsh(np.cov(outputs.T))
    assert_allclose(flatness(outputs), values[0] / values.sum(), rtol=1e-10)

"""Flax NNX models, as they are."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.approximation import DropoutTree
from jaxdrop.diagnostics import top_eigenvalues
from tests.networks import normal
from tests.oracles import KEY
from tests.test_filters import (
    SQUARE,
    X,
    Y,
    assert_drops_channels,
    assert_drops_the_activations,
    assert_trains_with_its_own_layers,
    model_loss,
)


def flax_layer(matrix, bias):
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0), param_dtype=jnp.float64)
    layer.kernel[...], layer.bias[...] = jnp.array(matrix.T), jnp.array(bias)
    return layer


class FlaxModel(nnx.Module):
    def __init__(self, rate=0.0):
        self.b, self.c, self.a = (flax_layer(*layer) for layer in SQUARE)
        self.dropout = nnx.Dropout(rate, rngs=nnx.Rngs(0))

    def __call__(self, x):
        for layer in (self.b, self.c):
            x = self.dropout(jax.nn.sigmoid(layer(x)))
        return self.a(x)


@pytest.mark.parametrize(("loss", "sites"), [(model_loss, None), (nnx.jit(model_loss), ["c", "a"])])
def test_unit_dropout_is_dropout_of_the_activations(loss, sites):
    assert_drops_the_activations(loss, FlaxModel, sites)


def test_a_model_with_its_own_dropout_layers():
    assert_trains_with_its_own_layers(model_loss, FlaxModel)


def test_a_flax_model_keeps_its_state_through_the_verbs():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(3, rngs=rngs, param_dtype=jnp.float64)
    norm.mean[...] = jnp.full(3, 0.25, jnp.float32)
    drop = nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(flax_layer(*SQUARE[0]), norm, jnp.tanh, drop, flax_layer(*SQUARE[1]))
    model.eval()
    problem = jd.Network(model_loss, (X, Y), filter=jd.Dropout(keep_prob=0.7))
    entries = jd.Network(model_loss, (X, Y), filter=jd.DropConnect(keep_prob=0.7))
    assert set(jd.sample_masks(KEY, entries, model).weights) == {
        "layers.0.kernel",
        "layers.4.kernel",
    }
    flow = jd.gradient_flow(problem, model, t1=0.1).weights
    descent = jd.gradient_descent(problem, model, step_size=1e-4, steps=1000).weights
    assert_allclose(flow(X), descent(X), atol=1e-3)
    assert jd.risk(problem, flow) < 0.8 * jd.risk(problem, model)
    assert (flow.layers[1].mean[...] == 0.25).all()
    assert (flow.layers[1].scale[...] != 1).all()


@pytest.mark.filterwarnings("ignore:scatter inputs")
def test_batch_normalisation_in_training_mode_needs_a_batch():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0), param_dtype=jnp.float64)
    body = nnx.Sequential(flax_layer(*SQUARE[0]), norm)
    model, filter = nnx.Sequential(body, flax_layer(*SQUARE[1])), jd.Dropout(keep_prob=1)
    readout = jd.LinearReadout(lambda body, x: body(x), X, Y, filter)
    with jax.numpy_dtype_promotion("standard"):  # Flax keeps its statistics in float32
        with pytest.raises(ValueError, match=r"layers\.0\.layers\.1\.mean is in training mode"):
            jd.estimate_risk(KEY, jd.Network(model_loss, (X, Y), filter=filter), model)
        with pytest.raises(ValueError, match="training mode"):
            jd.risk(readout, (body, SQUARE[1][0]))
        whole_batch = jd.Network(lambda model: model_loss(model, (X, Y)), filter=None)
        assert_allclose(jd.risk(whole_batch, model), model_loss(nnx.clone(model), (X, Y)))


def test_dropout_drops_a_convolutions_channels():
    options = {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64}
    model = [nnx.Conv(2, 2, (2, 2), **options) for _ in range(2)]
    assert_drops_channels(model, (1, 1, 2), jnp.asarray(normal(3, 2, 4, 2)))


def test_ambiguous_models_are_refused():
    layer, filter = flax_layer(*SQUARE[0]), jd.Dropout(keep_prob=0.5)
    twice = jd.Network(lambda f, x: f(jnp.tanh(f(x))).sum(), X, filter=filter)
    with pytest.raises(ValueError, match="exactly once"):
        jd.risk(twice, layer)
    with pytest.raises(ValueError, match="untie"):
        jd.risk(jd.Network(model_loss, (X, Y), filter=filter), nnx.Sequential(layer, layer))


def test_a_model_converts_to_a_dropout_tree():
    options = {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64}
    model = nnx.Sequential(
        nnx.Linear(3, 2, **options),
        nnx.Dropout(0.5),
        jnp.tanh,
        nnx.Linear(2, 2, use_bias=False, **options),
    )
    model.eval()
    tree = DropoutTree(model, jd.DropConnect(keep_prob=0.5), branching=2)
    assert_allclose(tree.replaced(X[0]), model(X[0]), rtol=1e-12)


class Scaled(nnx.Module):
    def __init__(self, units=1):
        self.weight, self.dropout = nnx.Param(jnp.ones(units)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x=None):
        return self.dropout(self.weight[...])


def test_a_model_in_training_mode_has_its_mean_curvature():
    def loss(model):
        return jnp.sum(model() ** 2)

    assert_allclose(top_eigenvalues(loss, Scaled(), count=1).values, [4])
    with pytest.raises(ValueError, match="evaluation mode"):
        top_eigenvalues(loss, Scaled(100), count=1)
    readout = jd.LinearReadout(lambda body, x: body(x), X, Y, jd.Dropout(keep_prob=0.5))
    with pytest.raises(ValueError, match="training mode"):
        jd.risk(readout, (Scaled(3), SQUARE[1][0]))


def test_a_filter_of_flax_selects_what_is_trained():
    options = {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64}
    model = nnx.LoRALinear(3, 3, lora_rank=1, lora_param_dtype=jnp.float64, **options)
    filter = jd.Dropout(keep_prob=0.7, sites={"lora.lora_a": 0})
    problem = jd.Network(model_loss, (X, Y), filter=filter, trainable=nnx.LoRAParam)
    trained = jd.gradient_descent(problem, model, step_size=0.01, steps=100).weights
    assert (trained.kernel[...] == model.kernel[...]).all()
    assert jd.risk(problem, trained) < 0.8 * jd.risk(problem, model)


def test_attention_is_refused_under_a_filter_and_exact_with_its_own_dropout():
    options = {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64, "decode": False}
    model, tokens = nnx.MultiHeadAttention(1, 2, dropout_rate=0.3, **options), normal(3, 2, 2)

    def loss(model, x, key):
        return jnp.sum(model(x, deterministic=False, rngs=nnx.Rngs(key)) ** 2)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        with pytest.raises(ValueError, match="sites="):
            jd.risk(jd.Network(loss, tokens, filter=jd.Dropout(keep_prob=0.7)), model)
        keys = jax.random.split(KEY, 20_000)
        draws = jax.vmap(lambda key: sum(loss(nnx.clone(model), x, key) for x in tokens) / 3)(keys)
        exact = jd.risk(jd.Network(loss, tokens, filter=None), model)
    assert abs(exact - draws.mean()) < 4 * draws.std() / len(keys) ** 0.5

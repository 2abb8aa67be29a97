"""Users' models as they are: the risk that the library's own Dropout gives, or a refusal."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.diagnostics import top_eigenvalues
from tests.networks import expectation, hessian_of, normal, regression, within_errors
from tests.oracles import KEY, flat

X, Y = regression(2, 2, 5)
TOKENS = jnp.asarray(normal(4, 2, 2))
HALF = jd.Dropout(keep_prob=0.5)


def linear(seed, size=2):
    return eqx.nn.Linear(size, size, key=jax.random.key(seed))


def stack(make):
    return eqx.filter_vmap(make)(jnp.arange(2))


# Each takes `drop(index, units)`, which is a Dropout layer, or the identity under a filter.
def stacked(model, x, drop):
    def layer(units, row):
        return jnp.tanh(row[0](drop(row[1], units))), None

    return jax.lax.scan(layer, model[0](x[0]), (model[1], jnp.arange(2)))[0]


def ensemble(model, x, drop):
    return jax.vmap(lambda a, b, i: b(drop(i, jnp.tanh(a(x[0])))))(*model, jnp.arange(2))


def tied(model, x, drop):
    embedded = model[0].weight[jnp.argmax(x[0])]
    return model[0](drop(0, jnp.tanh(model[1](drop(1, embedded)))))


def tokenwise(model, x, drop):
    return jax.vmap(model[1])(drop(0, jnp.tanh(jax.vmap(model[0])(x)))).sum()


def recurrent(model, x, drop):
    def cell(units, row):
        return model[0](row[0], drop(row[1], units)), None

    return model[1](drop(2, jax.lax.scan(cell, jnp.ones(2), (x, jnp.arange(2)))[0]))


def attention(model, x, drop):
    return model[1](*[drop(0, jax.vmap(model[0])(x))] * 3)


KINDS = {
    stacked: (lambda: [linear(0), stack(linear)], 4, "'1.weight'"),
    ensemble: (lambda: [stack(linear), stack(lambda i: linear(i + 2))], 4, "leading axis"),
    tied: (lambda: [linear(0), linear(1)], 4, "exactly once"),
    tokenwise: (lambda: [linear(0), linear(1)], 4, "along an axis"),
    recurrent: (lambda: [eqx.nn.GRUCell(2, 2, key=KEY), linear(1)], 6, "weight_hh"),
    attention: (lambda: [linear(0), eqx.nn.MultiheadAttention(1, 2, key=KEY)], 4, "along an axis"),
}


@pytest.mark.parametrize("forward", KINDS)
def test_a_filter_refuses_where_it_is_not_a_dropout_layer(forward):
    make, _, cause = KINDS[forward]

    def loss(model, x):
        return jnp.sum(forward(model, x, lambda _, units: units) ** 2)

    with pytest.raises(ValueError, match=f"{cause}.*sites=.*filter=None"):
        jd.risk(jd.Network(loss, TOKENS, filter=HALF), make())


@pytest.mark.parametrize("forward", KINDS)
def test_own_dropout_layers_give_the_exact_risk(forward):
    make, count, _ = KINDS[forward]
    model = make()

    def loss(model, x, key):
        def drop(index, units):
            return eqx.nn.Dropout(0.3)(units, key=jax.random.fold_in(key, index))

        return jnp.sum(forward(model, x, drop) ** 2)

    @jax.jit
    def under(mask):
        def drop(index, units):
            return units * mask.reshape(-1, *units.shape)[index]

        return jax.vmap(lambda x: jnp.sum(forward(model, x, drop) ** 2))(TOKENS).mean()

    found = jd.risk(jd.Network(loss, TOKENS, filter=None), model)
    assert_allclose(found, expectation(under, [0.7] * count), rtol=1e-12)


def test_a_shared_mask_is_an_explicit_choice():
    model = [linear(0), linear(1)]

    def loss(model, x, mask=1.0):
        return tokenwise(model, x, lambda _, units: units * mask) ** 2

    expected = expectation(lambda m: np.mean([loss(model, x, m[None]) for x in TOKENS]), [0.5] * 2)
    shared = jd.Dropout(keep_prob=0.5, sites={"1": 1})
    assert_allclose(jd.risk(jd.Network(loss, TOKENS, filter=shared), model), expected, rtol=1e-12)
    named = jd.Network(loss, TOKENS, filter=jd.Dropout(keep_prob=0.5, sites="1"))
    with pytest.raises(ValueError, match="along an axis"):
        jd.risk(named, model)


def test_calls_with_one_key_toss_the_same_coins():
    def loss(w, key):
        def step(units, _):
            return w * eqx.nn.Dropout(0.3)(units + 1, key=key), None

        return jnp.sum(jax.lax.scan(step, w, length=40)[0]) ** 2

    w = np.array([0.3, 0.5])
    expected = expectation(
        lambda m: np.sum((w * m) ** 40 * w + sum((w * m) ** i for i in range(1, 41))) ** 2,
        [0.7] * 2,
    )
    assert_allclose(jd.risk(jd.Network(loss, filter=None), w), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.normal(key),
        lambda key: jax.random.bernoulli(key, 0.3) & jax.random.bernoulli(key, 0.6),
        lambda key: jax.vmap(jax.random.bernoulli, (None, 0))(key, jnp.array([0.3, 0.6])).all(),
    ],
)
def test_other_draws_are_not_taken_for_independent_coins(draw):
    problem = jd.Network(lambda w, key: w * draw(key).astype(w.dtype), filter=None)
    with pytest.raises(ValueError, match="cannot be listed"):
        jd.risk(problem, 1.0)


def own_loss(w, example, key):
    units = eqx.nn.Dropout(0.3)(w[0] @ example[0], key=key)
    return jnp.sum((example[1] - w[1] @ units) ** 2) + 0.01 * optax.tree.vdot(w, w)


def test_own_layers_have_the_rate_of_the_closed_form():
    w0 = normal(3, 2), normal(2, 3)
    closed = jd.verify(KEY, jd.DeepLinear(X, Y, jd.Dropout(keep_prob=0.7), weight_decay=0.01), w0)
    own = jd.Network(own_loss, (X, Y), filter=None)
    assert_allclose(jd.sharp_rate(own, closed.weights).value, closed.value, rtol=1e-5)
    assert_allclose(jd.risk(jd.sampled(KEY, own), w0), jd.risk(own, w0), rtol=1e-13)
    wide, dropout = (normal(20, 2), normal(2, 20)), jd.Dropout(keep_prob=0.7)
    exact = jd.risk(jd.DeepLinear(X, Y, dropout, weight_decay=0.01), wide)
    assert_allclose(jd.risk(jd.sampled(KEY, own), wide), exact, rtol=0.02)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, mask=None):
        options = {"param_dtype": jnp.float64}
        x = nn.BatchNorm(use_running_average=True, **options)(nn.Dense(2, **options)(x))
        x = nn.Dropout(0.3, deterministic=False)(x) if mask is None else x * mask
        return nn.Dense(2, **options)(x)


def linen_loss(variables, example, key):
    return jnp.sum((Linen().apply(variables, example[0], rngs={"dropout": key}) - example[1]) ** 2)


def test_linen_has_the_exact_risk_and_keeps_its_statistics():
    with jax.numpy_dtype_promotion("standard"):  # Flax makes its statistics in float32
        variables = jax.tree.map(lambda x: x.astype(float) + 0.1, Linen().init(KEY, X[0], 1.0))
    problem = jd.Network(linen_loss, (X, Y), filter=None)
    expected = expectation(
        lambda m: np.sum((Linen().apply(variables, X, m[None]) - Y) ** 2) / len(X), [0.7] * 2
    )
    assert_allclose(jd.risk(problem, variables), expected, rtol=1e-12)
    trained = jd.dropout_sgd(KEY, problem, variables, step_size=0.01, steps=20).weights
    assert (flat(trained["batch_stats"]) == flat(variables["batch_stats"])).all()
    assert (flat(trained["params"]) != flat(variables["params"])).all()


def test_dropconnect_finds_norms_by_what_they_do():
    class Whiten(eqx.Module):
        gain: jax.Array
        offset: jax.Array

        def __call__(self, x):
            return self.gain * (x - x.mean()) / x.std() + self.offset

    class NormalisedLinear(eqx.Module):
        weight: jax.Array

    def loss(model, x):
        return jnp.sum(jnp.tanh(model[1].weight @ model[0](x)))

    model = Whiten(jnp.ones((2, 2)), jnp.zeros((2, 2))), NormalisedLinear(jnp.eye(2))
    problem = jd.Network(loss, TOKENS, filter=jd.DropConnect(keep_prob=0.5))
    assert set(jd.sample_masks(KEY, problem, model).weights) == {"1.weight"}


def lora_loss(w, example):
    return jnp.sum((example[1] - (w["base"] + w["b"] @ w["a"]) @ example[0]) ** 2)


@pytest.mark.parametrize("trainable", [["a", "b"], {"a": True, "b": True, "base": False}])
def test_a_frozen_base_leaves_the_problem_of_its_residuals(trainable):
    w0 = {"a": normal(1, 2), "b": normal(2, 1), "base": normal(2, 2)}
    filter = jd.Dropout(keep_prob=0.7, sites={"a": 1})
    problem = jd.Network(lora_loss, (X, Y), filter=filter, trainable=trainable)
    same = jd.DeepLinear(X, Y - X @ w0["base"].T, jd.Dropout(keep_prob=0.7, sites=[0]))
    expected, found = jd.verify(KEY, same, (w0["a"], w0["b"])), jd.verify(KEY, problem, w0)
    assert found.agrees
    assert_allclose(found.value, expected.value, rtol=1e-4)
    assert (found.weights["base"] == w0["base"]).all()
    assert not jd.slowest_mode(problem, found.weights).direction["base"].any()
    steps = jd.stable_step(KEY, problem, found.weights), jd.stable_step(KEY, same, expected.weights)
    assert_allclose(steps[0].value, steps[1].value, rtol=0.1)
    run = jd.dropout_sgd(KEY, problem, w0, optimizer=optax.add_decayed_weights(-0.1), steps=5)
    assert (run.weights["base"] == w0["base"]).all()
    assert jd.estimate_hvp(KEY, problem, w0, w0).value["base"] is None


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        ("c", "no leaf 'c'"),
        ({"a": False}, "selects none"),
        (len, "for a Flax NNX"),
        (0.5, "must be"),
    ],
)
def test_a_bad_selection_is_refused(trainable, message):
    w = {"a": normal(1, 2), "b": normal(2, 1), "base": normal(2, 2)}
    with pytest.raises(ValueError, match=message):
        jd.estimate_risk(KEY, jd.Network(lora_loss, (X, Y), filter=None, trainable=trainable), w)


def test_a_weight_under_stop_gradient_is_frozen():
    problem = jd.Network(lambda w: (w[0] + jax.lax.stop_gradient(w[1]) - 1) ** 2, filter=None)
    found = jd.verify(KEY, problem, jnp.array([0.2, 0.3]))
    assert_allclose([found.eigenvalue, found.simulated], 2, rtol=1e-4)
    assert_allclose(found.weights, [0.7, 0.3], rtol=1e-6)


def quartic(w):
    return jnp.sum(jnp.arange(1.0, 4.0) * (w - 1) ** 2 + 0.1 * w**4)


def _by_hand(optimizer, extra, w, steps):
    memory = optimizer.init(w)
    for _ in range(steps):
        value, gradient = jax.value_and_grad(quartic)(getattr(w, "fast", w))
        updates, memory = optimizer.update(gradient, memory, w, **extra(value, gradient))
        w = optax.apply_updates(w, updates)
    return getattr(w, "slow", w)


def _searching(value, gradient):
    return {"value": value, "grad": gradient, "value_fn": quartic}


_ASCENT = optax.chain(optax.contrib.normalize(), optax.sgd(0.01))
OPTIMIZERS = {
    "lbfgs": (optax.lbfgs(), _searching),
    "search": (optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)), _searching),
    "multi": (optax.MultiSteps(optax.polyak_sgd(0.1), 2), lambda value, _: {"value": value}),
    "lookahead": (optax.lookahead(optax.sgd(0.1), 2, 0.5), lambda *_: {}),
    "sam": (optax.contrib.sam(optax.sgd(0.1), _ASCENT), lambda *_: {}),
    "opaque sam": (
        optax.contrib.sam(optax.sgd(0.1), _ASCENT, opaque_mode=True),
        lambda *_: {"grad_fn": lambda w, _: jax.grad(quartic)(w)},
    ),
    "sophia": (optax.contrib.sophia(0.1), lambda *_: {"obj_fn": quartic}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gets_what_it_asks_for(name):
    (optimizer, extra), w0 = OPTIMIZERS[name], jnp.zeros(3)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes integers and floats
        run = jd.dropout_sgd(
            KEY, jd.Network(quartic, filter=None), w0, optimizer=optimizer, steps=4
        )
        start = optax.LookaheadParams.init_synced(w0) if name == "lookahead" else w0
        expected = jax.jit(lambda w: _by_hand(optimizer, extra, w, 4))(start)
    assert_allclose(run.weights, expected, rtol=1e-9)
    assert quartic(run.weights) < quartic(w0)


def test_an_optimizer_that_needs_more_is_refused_by_name():
    private = optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)
    with pytest.raises(ValueError, match="DifferentiallyPrivateAggregateState"):
        jd.dropout_sgd(
            KEY, jd.Network(quartic, filter=None), jnp.zeros(3), optimizer=private, steps=1
        )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_loss_gets_a_key_like_the_callers(impl):
    seen = []

    def loss(w, key):
        seen.append(jax.random.key_impl(key))
        return w * jax.random.uniform(key)

    estimate = jd.estimate_risk(jax.random.key(0, impl=impl), jd.Network(loss, filter=None), 2.0)
    assert seen[-1] == impl
    assert within_errors(estimate, 1.0)


def test_poisson_draws_work_in_a_loss_and_in_a_filter():
    def draw(key, *_):
        return jax.random.poisson(key, 3.0).astype(float)

    own = jd.Network(lambda w, key: w[0] * draw(key), filter=None)
    filtered = jd.Network(lambda w: w[0], filter=jd.Custom(lambda key, *_: {"0": draw(key)}))
    for problem in own, filtered:
        assert within_errors(jd.estimate_risk(KEY, problem, [1.0]), 3.0)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))


def test_a_custom_vjp_has_a_hessian_and_a_rate():
    def problem(activation):
        def loss(w, example):
            return jnp.sum((example[1] - activation(w @ example[0])) ** 2) + jnp.sum(w**2)

        return jd.Network(loss, (X, Y), filter=jd.DropConnect(keep_prob=0.9))

    found = jd.verify(KEY, problem(sine), 0.1 * normal(2, 2))
    values = np.linalg.eigvalsh(hessian_of(problem(jnp.sin), found.weights))
    assert found.agrees
    assert_allclose(found.value, values[0], rtol=1e-6)
    assert_allclose(top_eigenvalues(problem(sine), found.weights, count=1).values, values[-1:])
    for verb in jd.stable_step, lambda key, p, w: jd.sharp_rate(*limit(jd.sampled(key, p), w)):
        ours, plain = (verb(KEY, problem(f), found.weights) for f in (sine, jnp.sin))
        assert_allclose([ours.value, ours.error], [plain.value, plain.error], rtol=1e-4)


def limit(problem, w):
    return problem, jd.gradient_flow(problem, w).weights


def test_a_loss_that_solves_an_ode():
    def loss(adjoint):
        def of(w):
            term, solver = diffrax.ODETerm(lambda t, y, w: -w * y), diffrax.Tsit5()
            options = {"adjoint": adjoint, "max_steps": 16}
            return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, 1.0, w, **options).ys[0] ** 2

        return of

    with jax.numpy_dtype_promotion("standard"):
        found = top_eigenvalues(loss(diffrax.DirectAdjoint()), 1.0, count=1)
        assert_allclose(found.values, [4 * np.exp(-2)], rtol=1e-6)
        with pytest.raises(ValueError, match="DirectAdjoint"):
            top_eigenvalues(loss(diffrax.RecursiveCheckpointAdjoint()), 1.0, count=1)

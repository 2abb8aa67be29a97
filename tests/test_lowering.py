"""The programs that XLA is given: their size, their constants, and other devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop as jd
from jaxdrop.numerics.branches import either, rarely, replaced_if
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.stages import complete, usual_case_first
from jaxdrop.numerics.trees import generic_like

DROPOUT = jd.Dropout(keep_prob=0.7)


def shallow(target, w):
    return jd.ShallowLinear(target, len(w[0]), DROPOUT)


def deep(x, w):
    return jd.DeepLinear(x.T, x.T[:, : len(w[1])], DROPOUT, weight_decay=1e-3)


def biased(w):
    return (w[0][:, :4], w[0][:, 0]), (w[1], w[1][:, 0])


# Each takes a key, a target and weights, and may lower to this many operations: a tenth to spare.
KERNELS = {
    "rate": (lambda key, y, w: jd.sharp_rate(shallow(y, w), w), 3_600),
    "flow": (lambda key, y, w: jd.gradient_flow(shallow(y, w), w), 2_000),
    "flow to a time": (lambda key, y, w: jd.gradient_flow(shallow(y, w), w, t1=1.0), 1_900),
    "verify": (lambda key, y, w: jd.verify(key, shallow(y, w), w), 8_600),
    "raw verify": (lambda key, y, w: jd.verify(key, deep(y, w), biased(w)), 9_300),
    "monte carlo": (lambda key, y, w: jd.estimate_risk(key, shallow(y, w), w), 2_550),
}


def arguments(dtype, inputs, width):
    y, w1, w2 = (jax.ShapeDtypeStruct(s, dtype) for s in ((4, inputs), (width, inputs), (4, width)))
    return jax.random.key(0), y, jd.Weights(w1, w2)


def jitted(name):
    return jax.jit(lambda *given: jax.tree.leaves(KERNELS[name][0](*given)))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_main_kernel_lowers_for_accelerators(name, dtype):
    for platform in "cuda", "tpu":
        exported = jax.export.export(jitted(name), platforms=[platform])(*arguments(dtype, 16, 6))
        assert "lapack" not in exported.mlir_module()


@pytest.mark.parametrize("name", KERNELS)
def test_a_large_problem_has_few_operations_and_no_large_constant(name):
    text = jitted(name).lower(*arguments(np.float64, 2**16, 64)).as_text()
    operations = len(re.findall(r"= \"?(stablehlo|chlo)\.", text))
    assert 0 < operations <= KERNELS[name][1]
    hexadecimal = re.findall(r'dense<"0x(\w+)"', text)
    assert max(map(len, hexadecimal), default=0) / 2 <= 1e6


def test_a_large_generic_array_is_like_a_random_one():
    first, second = generic_like([jnp.zeros((300, 400))] * 2)
    values = np.linalg.svd(first, compute_uv=False)
    # The edges of the Marchenko-Pastur law.
    np.testing.assert_allclose(values[[0, -1]], [20 + 300**0.5, 20 - 300**0.5], atol=0.6)
    assert abs(np.mean(first * second)) < 0.02


def test_a_branch_runs_only_if_some_lane_needs_it():
    ran = []

    def noted(name, value):
        jax.debug.callback(lambda: ran.append(name))
        return value

    def both(x):
        other = replaced_if(x < 0, lambda: noted("other", -x), x)
        return other, either(x == 1, lambda: noted("special", x), lambda: noted("general", x * x))

    for lanes, expected in ([1.0, 1.0], {"special"}), ([1.0, -2.0], {"other", "general"}):
        ran.clear()
        found = jax.jit(jax.vmap(jax.vmap(both)))(jnp.array([lanes]))
        np.testing.assert_allclose(np.concatenate(found), [np.abs(lanes), np.square(lanes)])
        jax.effects_barrier()
        assert set(ran) == expected


def test_a_rare_branch_is_traced_only_when_a_call_needs_it():
    traced = []

    def kernel(x):
        return rarely(x < 0, lambda: traced.append(1) or -x, x)

    assert (complete(usual_case_first(kernel, jnp.array(2.0))), traced) == (2, [])
    assert (complete(usual_case_first(kernel, jnp.array(-3.0))), traced) == (3, [1])
    assert jax.jit(lambda x: complete(usual_case_first(kernel, x)))(-4.0) == 4


def test_a_kernel_within_another_keeps_its_rare_branch():
    def inner(x):
        return rarely(x < 0, lambda: -x, x)

    assert complete(usual_case_first(lambda x: call(inner, x), jnp.array(-3.0))) == 3

"""Every function of a problem takes every kind of problem, or says what to use instead."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import jaxdrop as jd
from tests.networks import RiskOf, binary_tree, deep, student
from tests.oracles import KEY, planted, shallow


def verbs():
    for name in jd.__all__:
        function = getattr(jd, name)
        if inspect.isfunction(function):
            parameters = inspect.signature(function).parameters
            if {"problem", "tree"} & set(parameters):
                yield function, parameters


def kinds():
    narrow, tree = shallow(planted([0.8], 1, 2), 2), binary_tree(jd.Dropout(keep_prob=0.7))
    w = jd.sample_minimizer(KEY, narrow)
    return {
        "shallow": (narrow, w),
        "deep": deep(),
        "readout": student(),
        "tree": (tree, jd.sample_tree_weights(KEY, tree)),
        "network": (narrow.network(w), w),
        "sampled": (jd.sampled(KEY, narrow, samples=64), w),
        "plain": (RiskOf(narrow), w),
    }


@pytest.mark.parametrize(
    "kind", ["shallow", "deep", "readout", "tree", "network", "sampled", "plain"]
)
def test_each_verb_works_or_names_an_alternative(kind):
    problem, w = kinds()[kind]
    given = {"key": KEY, "problem": problem, "tree": problem, "w": w, "w0": w, "direction": w}
    given |= {"std": 0.1, "step_size": 0.01, "steps": 2, "excess": 0.1}
    given["whitening"] = jd.whiten(jnp.eye(2), jnp.ones(2))
    refused = {}
    for function, parameters in verbs():
        needed = [name for name, each in parameters.items() if each.default is each.empty]
        needed += ["step_size"] * (function in (jd.dropout_sgd, jd.gradient_descent))
        arguments = {name: given[name] for name in needed}
        try:  # tracing finds what is missing, at a tenth of the cost of compiling
            jax.eval_shape(lambda f=function, a=arguments: jax.tree.leaves(f(**a))[:0])
        except ValueError as refusal:
            refused[function.__name__] = str(refusal)
    assert not {"verify", "sharp_rate", "time_to", "gradient_flow"} & set(refused)
    assert kind == "plain" or not {"stable_step", "noise_floor"} & set(refused)
    assert all(";" in text or ", as in" in text for text in refused.values()), refused

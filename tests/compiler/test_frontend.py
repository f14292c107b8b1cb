"""Idioms and placement, each alone, and the counts that keep compiling linear in depth."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ane as ane
from jax_ane.compiler.autodiff.kernel import Region, differentiate
from jax_ane.compiler.idioms.recognize import rewrite_idioms
from jax_ane.compiler.jaxpr.dependence import Dependence
from jax_ane.compiler.jaxpr.flatten import trace
from jax_ane.compiler.jaxpr.function import Function
from jax_ane.compiler.placement.partition import Dispatch, Request
from jax_ane.compiler.placement.place import offload_parts

X = np.random.default_rng(0).standard_normal((32, 32), np.float32)
WEIGHT, DATA = Dependence(on_weights=True, on_params=True), Dependence(on_inputs=True, on_floats=True)


def function_of(fn, *args):
    return trace(lambda *xs: [fn(*xs)], args)[0]


def mean_square(x, axis=-1):
    return jnp.mean(x * x, axis, keepdims=True)


IDIOMS = {
    "softmax": (jax.nn.softmax, ["ane_softmax"]),
    "unshifted softmax": (lambda x: (e := jnp.exp(x)) / e.sum(0, keepdims=True), ["ane_softmax"]),
    "softmax with two exponentials": (lambda x: jnp.exp(x / 2) / jnp.exp(x / 2).sum(0)[None], ["ane_softmax"]),
    "softmax by a reciprocal": (lambda x: 1 / jnp.exp(x).sum(1, keepdims=True) * jnp.exp(x), ["ane_softmax"]),
    "two temperatures": (lambda x: jnp.exp(x / 2) / jnp.exp(x / 3).sum(0, keepdims=True), []),
    "two halves": (lambda x: jnp.exp((y := jnp.split(x, 2))[0]) / jnp.exp(y[1]).sum(0, keepdims=True), []),
    "RMS norm": (lambda x: x / jnp.sqrt(mean_square(x) + 1e-5), ["ane_normalize"]),
    "RMS norm of magnitudes": (lambda x: (m := abs(x)) * jax.lax.rsqrt(mean_square(m)), ["ane_normalize"]),
    "layer norm of magnitudes": (lambda x: jax.nn.standardize(abs(x)), ["ane_normalize"]),
    "layer norm": (jax.nn.standardize, ["ane_normalize"]),
    "softplus": (lambda x: jnp.log(jnp.exp(x) + 1), ["ane_softplus"]),
    "log of a sigmoid": (lambda x: jnp.log(jax.nn.sigmoid(x)), ["ane_softplus"]),
    "Mish": (jax.nn.mish, []),  # Its softplus is gone.
    "Mish, written out": (lambda x: jnp.tanh(jnp.log(1 + jnp.exp(x))) * x, []),
    "tanh of twice a softplus": (lambda x: jnp.tanh(2 * jax.nn.softplus(x)), ["ane_softplus"]),
    "SiLU": (lambda x: jax.nn.sigmoid(x @ x) * (x @ x), ["ane_silu"]),
    "GELU": (lambda x: jax.nn.gelu(x @ x), ["ane_gelu"]),
    "mask": (lambda x: jax.nn.softmax(x @ x + jnp.where(x > 1, -1e9, 0)), ["ane_on_host", "ane_hide", "ane_softmax"]),
    "sum along the other axis": (lambda x: (e := jnp.exp(x)) / e.sum(1), []),
    "norm of another array": (lambda x: x * jax.lax.rsqrt(mean_square(x + 1)), []),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(name):
    fn, composites = IDIOMS[name]
    rewritten = rewrite_idioms(function_of(fn, X))
    assert [call.op for call in rewritten.calls if call.op.startswith("ane_")] == composites
    np.testing.assert_allclose(jax.jit(lambda x: rewritten(x)[0])(X), jax.jit(fn)(X), rtol=1e-4, atol=1e-6)
    gradient = lambda f: jax.jit(jax.grad(lambda x: jnp.sin(f(x)).sum()))(X)
    np.testing.assert_allclose(gradient(lambda x: rewritten(x)[0]), gradient(fn), rtol=1e-3, atol=1e-4)


# With the steps in order. A region is a list.
PLACEMENTS = {
    "ends": (lambda w, x: jnp.exp(jnp.tanh(-x @ w) @ w), ["neg", ["dot_general", "tanh", "dot_general"], "exp"]),
    "obstacle": (lambda w, x: jnp.sort(x @ w) @ w, [["dot_general"], "sort", ["dot_general"]]),
    "stream": (lambda w, x: (x + x @ w) @ w, [["dot_general"], "add", ["dot_general"]]),
    "small product of weights": (lambda w, x: x @ (w @ w), ["dot_general", ["dot_general"]]),
    "borrowed transpose": (lambda w, x: x @ w.T, [["transpose", "dot_general"]]),
}


@pytest.mark.parametrize("name", PLACEMENTS)
def test_placement(name):
    fn, expected = PLACEMENTS[name]
    steps = offload_parts(function_of(fn, X, X), [WEIGHT, DATA], Request(name, "cpu", lambda kernel: None)).steps
    assert [[c.op for c in s.region.function.calls] if isinstance(s, Dispatch) else s.op for s in steps] == expected


@pytest.mark.slow
def test_the_work_of_compiling_is_linear_in_depth():
    def counts(depth):
        def loss(weights, x):
            for w in weights:
                x = x + jax.nn.gelu(jax.nn.standardize(x) @ w) @ w
            return x.sum()

        gradient, args = jax.jit(jax.grad(ane.offload(loss))), ([X] * depth, X)
        return len(ane.explain(gradient, *args).programs), gradient.lower(*args).compile().as_text().count(" add(")

    (programs, additions), (deep_programs, deep_additions) = counts(6), counts(12)
    assert (programs, deep_programs) == (3, 2)  # Of many layers, the first shares the programs of the others.
    assert deep_additions <= 2.4 * additions  # After XLA's fusion. The first and last layers have fewer.


@pytest.mark.slow
def test_long_chains_need_no_recursion():
    def fn(w, x):
        total = mean_square(x)
        for _ in range(1100):
            x, total = jax.lax.dot(x, w), jax.lax.mul(total, 1.001)
        return x * jax.lax.rsqrt(total)

    region = Region("fn", rewrite_idioms(function_of(fn, X, X)), (True, False), "cpu")
    kernel, _ = differentiate(region, (True, False))
    assert sum(kernel.is_dw_operand) == 2 * 1100 - 1


@pytest.mark.slow
def test_what_is_kept_levels_off_over_many_shapes():
    def kept_after(sizes):
        for rows in sizes:
            gradient = jax.grad(ane.offload(lambda w, x: (jnp.tanh(x @ w) @ w).sum()))
            jax.eval_shape(gradient, X, jax.ShapeDtypeStruct((rows, 32), jnp.float32))
        gc.collect()
        return sum(type(x) is Function for x in gc.get_objects())

    assert kept_after(range(100, 200)) >= 0.95 * kept_after(range(200, 240))

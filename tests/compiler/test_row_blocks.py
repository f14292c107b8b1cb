"""Programs that run on one block of rows after another, against plain JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import assert_close, spending

import jax_ane as ane
from jax_ane.compiler.backend import split

D, WIDE, RANK = 64, 1024, 8


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5 if len(shape) == 2 else 1)


def weights(rng):
    shapes = {"gate": (D, WIDE), "up": (D, WIDE), "down": (WIDE, D), "a": (WIDE, RANK), "b": (RANK, D), "gain": (WIDE,)}
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def with_gradients(fn):
    """The large weights are frozen, since the host would need the wide tensors whole for their gradients."""

    def run(w, x):
        y, pull_back = jax.vjp(lambda adapter, x: fn(w | adapter, x), {name: w[name] for name in "ab"}, x)
        return y, pull_back(jnp.cos(jnp.arange(y.size) ** 2.0 % 7).reshape(y.shape))

    return jax.jit(run)


def heights(fn, w, x):
    """The numbers of rows in the products that give the wide tensors."""
    programs = ane.explain(with_gradients(ane.kernel(fn)), w, x).programs
    found = {int(n) for program in programs for n in re.findall(rf"f16\[(\d+),{WIDE}\] = matmul", program.ir)}
    return found - {32}  # The gradient of an adapter, whose rank is padded.


def check(fn, w, x):
    found, spent = spending(with_gradients(ane.kernel(fn)), w, x)
    assert_close(found, with_gradients(fn)(w, x), 1e-2)
    assert not spent.fallbacks and not spent.mended


def gated_with_adapter(w, x):
    h = jax.nn.silu(x @ w["gate"]) * (x @ w["up"])
    return h @ w["down"] + h @ w["a"] @ w["b"]


@pytest.mark.parametrize("batch", [(1, 1024), (8, 128), (2, 512), (1, 1120)])
def test_wide_tensors_are_made_a_block_at_a_time(batch):
    rng = np.random.default_rng(0)
    w, x = weights(rng), normal(rng, *batch, D)
    assert min(heights(gated_with_adapter, w, x)) <= 256
    check(gated_with_adapter, w, x)


def test_tensors_that_fit_on_chip_stay_whole():
    rng = np.random.default_rng(0)
    assert heights(gated_with_adapter, weights(rng), normal(rng, 1, 320, D)) == {320}


STEPS = [
    lambda w, a, b: a * b,
    lambda w, a, b: a + jnp.tanh(b),
    lambda w, a, b: jax.nn.silu(a) * w["gain"],
    lambda w, a, b: jax.nn.softmax(a) * 30 + b,
    lambda w, a, b: a * jax.lax.rsqrt(jnp.mean(b * b, -1, keepdims=True) + 1e-6),
    lambda w, a, b: a + jnp.mean(b * b, 1, keepdims=True),  # Needs all the blocks of an example.
    lambda w, a, b: a * jnp.mean(b * b),  # Needs all blocks.
    lambda w, a, b: a + b[:, ::-1],
    lambda w, a, b: a + b @ w["down"] @ w["up"],
    lambda w, a, b: a + b @ w["a"] @ w["a"].T,
    lambda w, a, b: a + jnp.concatenate([b[..., 512:], b[..., :512]], -1),
    lambda w, a, b: a + jax.nn.softmax(b.reshape(*b.shape[:2], -1, 64)).reshape(b.shape),
]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 16))])
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(split, "_LEAST_GAIN", -np.inf)
    rng = np.random.default_rng(seed)
    batch = [(1, 1024), (4, 256), (3, 352), (16, 64), (2, 544)][rng.integers(5)]
    steps = [(STEPS[rng.integers(len(STEPS))], *rng.integers(2 + i, size=2)) for i in range(5)]

    def fn(w, x):
        values = [x @ w["gate"], x @ w["up"]]
        for step, i, j in steps:
            values.append(step(w, values[i], values[j]))
        return (values[-1] + values[-2]) @ w["down"]

    check(fn, weights(rng), normal(rng, *batch, D))


def test_two_chains_that_each_need_all_of_the_other():
    def fn(w, x):
        a, b = jnp.tanh(x @ w["gate"]), jnp.tanh(x @ w["up"])
        return (a * a * jnp.mean(b * b)) @ w["down"] + (b * b * jnp.mean(a * a)) @ w["down"]

    rng = np.random.default_rng(0)
    check(fn, weights(rng), normal(rng, 1, 1024, D))


@pytest.mark.parametrize("classes", [4096, 4800])
def test_the_operand_of_a_deep_product_is_made_in_pieces(classes):
    rng = np.random.default_rng(0)
    table, x = normal(rng, D, classes).T, normal(rng, 1, 512, D)
    fn = lambda table, x: jax.nn.logsumexp(x @ table.T, -1)
    gradient = lambda fn: jax.jit(jax.grad(lambda table, x: jnp.sum(np.cos(np.arange(512)) * fn(table, x)), 1))
    _, backward = ane.explain(gradient(ane.kernel(fn)), table, x).programs
    products = {int(rows) for rows in re.findall(r"(\d+),\d{4}\] = mul", backward.ir)}
    assert products == {256} and f"{classes}] = mul" not in backward.ir
    found, spent = spending(gradient(ane.kernel(fn)), table, x)
    assert_close(found, gradient(fn)(table, x), 1e-2)
    assert not spent.fallbacks and not spent.mended

"""Low-rank adapters as a user writes them: they share products, and the device makes their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import assert_close, spending

import jax_ane as ane

RNG = np.random.default_rng(0)
normal = lambda *shape: RNG.standard_normal(shape, np.float32)
T, D, RANK = 256, 128, 4
BASE = {name: normal(D, D) / 11 for name in "qkv"}
X = normal(T, D)


def adapters(sizes=(1, 1, 1)):
    return {name: (normal(D, RANK) / 11, normal(RANK, D) * np.float32(size / 20)) for name, size in zip("qkv", sizes)}


def layer(params, x):
    q, k, v = (x @ BASE[name] + (x @ a) @ b for name, (a, b) in params.items())
    return (jnp.tanh(q) * k + v) @ BASE["q"]


def gradient(fn):
    return jax.jit(jax.grad(lambda params, x: jnp.sum(jnp.sin(fn(params, x)))))


def test_adapters_of_one_input_share_a_product_and_need_no_padding():
    forward, backward = ane.explain(gradient(ane.offload(layer)), adapters(), X).programs
    assert forward.ir.count("= matmul") == 4 + 1 + 3
    assert "zeros" not in forward.ir + backward.ir


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1e-3, 1, 0), (0, 0, 0)], ids=["alike", "far apart", "new"])
def test_the_device_makes_their_gradients(sizes):
    """One channel keeps its sign over all tokens, as in a trained model, so its sums are far larger than the others."""
    params, x = adapters(sizes), X + 30 * (np.arange(D) == 5)
    found, spent = spending(gradient(ane.offload(layer)), params, x.astype(np.float32) / 4)
    assert_close(found, gradient(layer)(params, x.astype(np.float32) / 4))
    assert (spent.dispatches, spent.weight_grad_calls) == (2, 0)


def test_a_gradient_over_thousands_of_tokens_loses_none_to_subnormals():
    """The first token's cotangent is by far the largest, as it is for the keys and values of an attention sink."""
    x, cotangent, fn = normal(4096, D), normal(4096, D), lambda params, x: x @ BASE["q"] + (x @ params[0]) @ params[1]
    cotangent[0, 0] = 100
    pulled_back = lambda fn: jax.jit(lambda params: jax.vjp(lambda params: fn(params, x), params)[1](cotangent))
    params = adapters()["q"]
    found, spent = spending(pulled_back(ane.kernel(fn)), params)
    assert_close(found, pulled_back(fn)(params), 5e-3)
    assert not spent.mended and not spent.weight_grad_calls


@pytest.mark.parametrize("scaled", [lambda u, b: 0.3 * u @ b, lambda u, b: u @ b * 0.3], ids=["before", "after"])
def test_a_constant_factor_goes_into_the_small_matrix(scaled):
    fn = lambda params, x: (
        jnp.tanh(sum(x @ BASE[name] + scaled(x @ a, b) for name, (a, b) in params.items())) @ BASE["q"]
    )
    assert ", 0.3)" not in "".join(p.ir for p in ane.explain(gradient(ane.offload(fn)), adapters(), X).programs)
    params = adapters()
    assert_close(gradient(ane.offload(fn))(params, X), gradient(fn)(params, X))


def test_a_share_of_zero_leaves_their_gradients_to_the_host():
    assert ane.explain(gradient(ane.offload(layer, weight_grads=0.0)), adapters(), X).weight_grad_flop > 0


def gated(base):
    def fn(params, x):
        adapted = lambda name, x: x @ base[name] + (x @ params[name][0]) @ params[name][1]
        return adapted("down", jax.nn.silu(adapted("gate", x)) * adapted("up", x))

    return fn


def with_adapters(shapes, size, adapter_size):
    base = {name: normal(*shape) * np.float32(size) for name, shape in shapes.items()}
    small = lambda *shape: normal(*shape) * np.float32(adapter_size)
    return base, {name: (small(rows, RANK), small(RANK, columns)) for name, (rows, columns) in shapes.items()}


def test_a_huge_activation_beside_a_small_adapter_needs_no_second_attempt():
    """As in one layer of SmolLM2, where a single unit fires for the first token and writes 20,000 to the stream."""
    base, params = with_adapters({"gate": (576, 1536), "up": (576, 1536), "down": (1536, 576)}, 0.2, 2**-7)
    x = normal(T, 576) * np.float32(0.15)
    base["gate"][:, 0] = base["up"][:, 0] = 55 * x[0] / (x[0] @ x[0])
    base["down"][0, 0] = 6
    found, spent = spending(jax.jit(ane.kernel(gated(base))), params, x)
    assert_close(found, gated(base)(params, x))
    assert not spent.retries and not spent.fallbacks


@pytest.mark.parametrize(("tokens", "untransposed"), [(128, 0), (136, 2)])
def test_wide_gradients_are_read_only_transposed(tokens, untransposed):
    """Large weights are not transposed for dx, so the gradients are. A dW reads the original if it must be padded."""
    base, params = with_adapters({"gate": (256, 4096), "up": (256, 4096), "down": (4096, 256)}, 1 / 16, 1 / 50)
    x, fn = normal(tokens, 256), gated(base)
    both = lambda fn: jax.jit(jax.grad(lambda params, x: jnp.sum(jnp.sin(fn(params, x) / 4)), (0, 1)))
    _, backward = ane.explain(both(ane.kernel(fn)), params, x).programs
    reads_original = backward.ir.count("f16[32,4096] = matmul") - 1  # One dW reads a value of the forward pass.
    assert (backward.ir.count(f"f16[4096,{tokens}] = transpose"), reads_original) == (2, untransposed)
    assert_close(both(ane.kernel(fn))(params, x), both(fn)(params, x))

"""Frozen weights in 16, 8 or 4 bits: `ane.resident(params, bits=...)`."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import assert_close, relative_error

import jax_ane as ane

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 64)).astype(np.float32)
W = {"up": RNG.normal(size=(64, 128)) / 8, "down": RNG.normal(size=(128, 64)) / 8, "gain": np.ones(64)}
W = jax.tree.map(np.float32, W)


def mlp(w, x):
    return jax.nn.silu((x * w["gain"]) @ w["up"]) @ w["down"]


def with_gradient(fn):
    return jax.jit(jax.value_and_grad(lambda w, x: jnp.sum(fn(w, x) ** 2), 1))


@pytest.mark.parametrize("place", [ane.kernel, ane.offload])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_kernels_compute_with_the_values_that_plain_jax_sees(bits, place):
    compressed = ane.resident(W, bits=bits).params
    widened = {name: np.asarray(w) for name, w in compressed.items()}
    step = with_gradient(place(mlp))
    assert_close(step(compressed, X), with_gradient(mlp)(widened, X), 5e-3)
    assert "f32[64,128]" in step.lower(widened, X).as_text("hlo")
    assert "f32[64,128]" not in step.lower(compressed, X).compile().as_text()


def test_at_16_bits_the_array_is_the_surface():
    w, product = ane.resident(W["up"], bits=16).params, jax.jit(lambda w, x: ane.kernel(lambda w, x: x @ w)(w, x))
    before = ane.stats()
    result = product(w, X).block_until_ready()
    assert (ane.stats() - before).weight_bytes_staged == 0
    np.testing.assert_array_equal(result, ane.matmul(X, W["up"]))
    np.testing.assert_array_equal(ane.matmul(X, w), result)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_at_16_bits_any_type_and_order_in_memory_is_rounded_as_numpy_does(dtype):
    whole = np.random.default_rng(1).normal(size=(2, 70, 45)).astype(np.float32).astype(dtype)
    for original in (whole, whole[0], whole[0].T, whole[0, ::2, 1:], whole.T, whole[0, :1], whole[0, :, :1]):
        np.testing.assert_array_equal(ane.resident(original, bits=16).params.data, original.astype(np.float16))


@pytest.mark.parametrize(("bits", "stored_bits", "error"), [(16, 16, 3e-4), (8, 8.5, 6e-3), (4, 4.5, 0.09)])
def test_size_and_rounding(bits, stored_bits, error):
    """A group of 64 normal values spans about 4.7 deviations, and a uniform grid errs by its step over sqrt(12)."""
    for original in (W["up"], W["down"].T):
        w = ane.resident(original, bits=bits).params
        assert sum(x.nbytes for x in jax.tree.leaves(w)) * 8 == stored_bits * original.size
        assert relative_error(w, original) < error
        np.testing.assert_allclose(w[np.array([3, 1])], np.asarray(w)[[3, 1]], atol=1e-6)


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("factor", [0, 1e-9, 1e9, np.nan])
def test_values_that_float16_would_lose_are_kept(bits, factor):
    original = W["up"] * np.float32(factor)
    np.testing.assert_array_equal(np.asarray(ane.resident([original], bits=bits).params[0]), original)


def test_a_new_matrix_at_an_old_address_has_its_own_values():
    product = jax.jit(ane.matmul)
    for scale in (1, 2, 4, -1):
        w = ane.resident(W["up"] * scale, bits=16).params
        np.testing.assert_allclose(product(X, w), X @ W["up"] * scale, atol=2e-2)
        del w
        gc.collect()


@pytest.mark.parametrize(("bits", "rows"), [(4, 1), (8, 3)])
def test_a_few_rows_are_multiplied_without_widening_the_matrix(bits, rows):
    def fn(w, x):
        return jnp.einsum("vd,btd->vbt", jnp.asarray(w), jnp.tanh(x @ w))

    w, x = ane.resident(RNG.normal(size=(300, 192)) / 16, bits=bits).params, RNG.normal(size=(1, rows, 300))
    step, before = with_gradient(ane.offload(fn)), ane.stats()
    assert_close(step(w, x), with_gradient(fn)(np.asarray(w), x), 1e-5)
    assert ane.stats() == before and "f32[300,192]" not in step.lower(w, x).compile().as_text()
    assert ane.explain(fn, w, x).cpu_flop == 4 * rows * 300 * 192
    assert ane.explain(jax.vmap(ane.offload(fn), (None, 0)), w, np.zeros((32, *x.shape))).cpu_flop == 0


@pytest.mark.parametrize("checkpoint", [lambda fn: fn, pytest.param(jax.checkpoint, marks=pytest.mark.slow)])
def test_a_schedule_widens_each_weight_once_a_pass_and_before_its_call(checkpoint):
    def network(layers, x):
        for w in layers:
            x += checkpoint(ane.kernel(mlp))(w, x)
        return jnp.sum(x**2)

    def run(fn):
        step, before = jax.jit(fn), ane.stats()
        results = jax.block_until_ready(step(layers, X))
        return results, (ane.stats() - before).weight_bytes_staged, step.lower(layers, X).as_text()

    layers = [ane.resident(jax.tree.map(lambda w, k=k: w / k, W), bits=4).params for k in (1, 2, 3)]
    expected, expected_bytes, _ = run(jax.value_and_grad(network, 1))
    results, staged_bytes, text = run(ane.schedule(ane.schedule(jax.value_and_grad(network, 1))))
    assert_close(results, expected, 1e-6)
    assert staged_bytes == expected_bytes
    widened_ahead = sum("jax_ane_stage" in line and "output_operand_alias" in line for line in text.splitlines())
    assert widened_ahead > 0


def test_refusals():
    with pytest.raises(ValueError, match="16, 8 or 4"):
        ane.resident(W, bits=3)
    with pytest.raises(ValueError, match="needs bits=16"):
        ane.resident(W, bits=4, bake=True)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: ane.resident(w, bits=16).params)(W)


@pytest.mark.parametrize("bits", [8, 4])
def test_tiny_rows_beside_ordinary_ones_are_as_accurate(bits):
    w = np.random.default_rng(0).standard_normal((4, 128), np.float32) * np.float32([[1], [1e-4], [1e-6], [1e-9]])
    held = ane.resident(w, bits=bits).params
    assert (np.linalg.norm(np.asarray(held) - w, axis=1) < 1.6 / 2**bits * np.linalg.norm(w, axis=1)).all()


@pytest.mark.parametrize("head", [np.float16, np.float32])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (8, 32), (8, 64)])
def test_quantized_codes_are_taken_as_they_are(bits, group, head):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(2**bits, size=(40, 256)), rng.standard_normal((8, 256), np.float32)
    scales, offsets = (rng.standard_normal((2, 40, 256 // group)) * [[[2.0**-bits]], [[1]]]).astype(head)
    values = scales.astype(np.float32).repeat(group, 1) * codes + offsets.repeat(group, 1)
    w = ane.quantized(codes, scales, offsets, bits, transposed=True)
    np.testing.assert_allclose(np.asarray(w), values.T, rtol=0, atol=1e-6)
    assert np.linalg.norm(ane.kernel(lambda w, x: x @ w)(w, x) - x @ values.T) < 1e-3 * np.linalg.norm(x @ values.T)


def test_codes_that_do_not_fit_are_refused():
    scales = np.ones((1, 1))
    with pytest.raises(ValueError, match="integers that fit"):
        ane.quantized(np.full((1, 32), 16), scales, scales, 4)
    with pytest.raises(ValueError, match="multiples of 32"):
        ane.quantized(np.zeros((1, 48), int), scales, scales, 4)

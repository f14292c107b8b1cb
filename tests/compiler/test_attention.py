"""Attention in blocks: in every layout that people write, with every kind of mask, against plain JAX."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import assert_close, spending

import jax_ane as ane
from jax_ane.compiler.backend import residuals
from jax_ane.compiler.ir.bands import Band
from jax_ane.compiler.jaxpr import triangles
from jax_ane.compiler.ops import attention_blocks

B, T, D, HEADS, KV_HEADS, E = 2, 160, 64, 4, 2, 32
RNG = np.random.default_rng(0)
WIDTHS = {"q": HEADS * E, "k": KV_HEADS * E, "v": KV_HEADS * E}
W = {name: RNG.standard_normal((D, width), np.float32) / 6 for name, width in WIDTHS.items()}
X = RNG.standard_normal((B, T, D), np.float32)
SEGMENTS = np.stack([np.arange(T) // 70, np.arange(T) // 45])
IS_TOKEN = np.arange(T) >= np.array([[0], [37]])  # The second example is padded on the left.


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "ROOM", 64 * 1024)
    monkeypatch.setattr(attention_blocks, "_MOST_QUERIES", 64)


def causal():
    return jnp.tril(jnp.ones((T, T), bool))


def repeated(q, k, v, mask):
    k, v = (jnp.repeat(x, HEADS // KV_HEADS, 2).transpose(0, 2, 1, 3) for x in (k, v))
    scores = q.transpose(0, 2, 1, 3) @ k.swapaxes(-1, -2) / np.sqrt(E)
    return (jax.nn.softmax(mask(scores)) @ v).transpose(0, 2, 1, 3)


def grouped(q, k, v, mask):
    scores = jnp.einsum("btkge,bske->bkgts", q.reshape(B, T, KV_HEADS, -1, E) * E**-0.5, k)
    weights = jax.nn.softmax(mask(scores.reshape(B, HEADS, T, T)))
    return jnp.einsum("bhts,bshe->bthe", weights, jnp.tile(v, (1, 1, 2, 1)))


def one_key_head(q, k, v, mask):
    weights = jax.nn.softmax(mask(jnp.einsum("bse,bthe->bhts", k[:, :, 0], q) * 0.2))
    return jnp.einsum("bse,bhts->bthe", v[:, :, 0], weights)


def capped(q, k, v, mask):
    return repeated(q, k, v, lambda scores: mask(3 * jnp.tanh(scores / 3)))


MASKS = {
    "none": lambda s, *_: s,
    "causal": lambda s, *_: jnp.where(causal(), s, -1e9),
    "added": lambda s, *_: s + jnp.where(causal(), 0, -1e30),
    "window": lambda s, *_: jnp.where(causal() & ~jnp.tri(T, k=-40, dtype=bool), s, -jnp.inf),
    "packed": lambda s, ids, _: jnp.where(causal() & (ids[:, None, :, None] == ids[:, None, None]), s, -jnp.inf),
    "hidden rows": lambda s, _, real: jnp.where(causal() & real[:, None, None], s, -1e9),
    "hidden rows, added": lambda s, _, real: s + jnp.where(causal() & real[:, None, None], 0, -1e9),
    "keys only": lambda s, _, real: jnp.where(real[:, None, None], s, -1e9),
}


def layer(attend, mask="causal"):
    def fn(w, x, *masks):
        q, k, v = ((x @ w[name]).reshape(B, T, -1, E) for name in "qkv")
        return attend(q, k, v, lambda scores: MASKS[mask](scores, *masks)).reshape(B, T, -1)

    return fn


def value_and_gradients(fn):
    def run(w, x):
        y, pull_back = jax.vjp(lambda w, x: fn(w, x, jnp.asarray(SEGMENTS), jnp.asarray(IS_TOKEN)), w, x)
        return y, pull_back(jnp.cos(jnp.arange(y.size) ** 2.0).reshape(y.shape))

    return jax.jit(run)


def products(fn):
    """The shapes of the forward program's products."""
    [program] = ane.explain(ane.kernel(fn), W, X, SEGMENTS, IS_TOKEN).programs
    assert "softmax" not in program.ir
    return [tuple(map(int, shape.split(","))) for shape in re.findall(r"f16\[([\d,]+)\] = matmul", program.ir)]


def check(fn, w=W, x=X):
    products(fn)
    found, spent = spending(value_and_gradients(ane.kernel(fn)), w, x)
    assert_close(found, value_and_gradients(fn)(w, x), 5e-3)
    assert spent.dispatches - spent.retries == 2 and not spent.fallbacks


def slow_but(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("mask", slow_but(MASKS, "packed", "hidden rows"))
def test_each_mask(mask):
    check(layer(repeated, mask))


@pytest.mark.parametrize("mask", slow_but(["none", "packed", "window", "hidden rows"], "window"))
def test_many_keys_are_taken_a_tile_at_a_time(mask, monkeypatch):
    monkeypatch.setattr(attention_blocks, "_MOST_UNTILED_KEYS", 64)
    monkeypatch.setattr(attention_blocks, "_KEYS_IN_A_TILE", 64)
    fn = layer(lambda q, k, v, hide: repeated(q * 0.75, k, v, hide), mask)  # Compiled kernels are remembered.
    check(fn)
    backward = ane.explain(value_and_gradients(ane.kernel(fn)), W, X).programs[-1]
    assert max(map(int, re.findall(r"(\d+)\] = exp", backward.ir))) == 64 < T


LAYOUTS = {
    "one key head": one_key_head,
    "capped": capped,
    "jax.nn": lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "mapped": lambda q, k, v, _: jax.vmap(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True))(q, k, v),
    "other keys": lambda q, k, v, _: jax.nn.dot_product_attention(q, k[:, :75], v[:, :75]),
}


@pytest.mark.parametrize("name", slow_but(LAYOUTS, "jax.nn"))
def test_each_layout(name):
    check(layer(LAYOUTS[name]))


def test_jax_nn_gives_all_heads_one_mask():
    [program] = ane.explain(ane.kernel(layer(LAYOUTS["jax.nn"])), W, X).programs
    assert re.findall(r"bool\[([\d,]+)\] = surface", program.ir) == [f"1,{T},{T}"]


@pytest.mark.slow
@pytest.mark.parametrize("room", [128 * 1024, 256 * 1024])
def test_several_heads_share_a_block(room, monkeypatch):
    monkeypatch.setattr(attention_blocks, "ROOM", room)
    check(layer(repeated, "packed"))


def test_small_residuals_share_surfaces_where_inputs_are_many(monkeypatch):
    def normalized(q, k, v, mask):
        return repeated(*(x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) for x in (q, k)), v, mask)

    def backward_inputs(mask):
        report = ane.explain(value_and_gradients(ane.kernel(layer(normalized, mask))), W, X)
        return report.programs[-1].ir.count("= surface(")

    apart = backward_inputs("causal")
    monkeypatch.setattr(residuals, "_MOST_INPUTS", 1)
    assert backward_inputs("window") <= apart - 5  # Another mask, since compiled kernels are remembered.
    check(layer(normalized, "window"))


def test_heads_that_the_two_products_group_differently_keep_their_softmax():
    [program] = ane.explain(ane.kernel(layer(grouped)), W, X).programs
    assert "softmax" in program.ir


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1e-6, 1, 1), (1e3, 1e-3, 1e6), (1e-3, 1e3, 1e-7), (4, 2, 1)])
def test_queries_keys_and_values_of_any_size(sizes):
    w = {name: W[name] * np.float32(size) for name, size in zip("qkv", sizes)}
    found, spent = spending(value_and_gradients(ane.kernel(layer(repeated))), w, X)
    assert_close(found, value_and_gradients(layer(repeated))(w, X))
    assert not spent.fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["causal", "hidden rows"])
def test_scores_beyond_float16_go_to_the_cpu(mask):
    fn, w = layer(repeated, mask), W | {"q": 1e5 * W["q"]}
    found, spent = spending(jax.jit(ane.kernel(fn)), w, X, SEGMENTS, IS_TOKEN)
    assert spent.fallbacks == 1
    assert_close(found, fn(w, X, SEGMENTS, IS_TOKEN), 5e-2)  # Float32's own rounding can tip such a softmax.


@pytest.mark.slow
def test_a_mask_spares_the_scores_that_it_is_sure_to_hide():
    def scores(mask):
        return sum(np.prod(shape) for shape in products(layer(repeated, mask))[3::2]) / (B * HEADS * T * T)

    assert scores("none") == scores("hidden rows") == 1
    assert scores("window") < scores("causal") == scores("added") == scores("packed") <= 0.7


@pytest.mark.parametrize("hidden", [False, -1e9])
def test_a_causal_mask_that_is_closed_over_counts_as_known(hidden, monkeypatch):
    monkeypatch.setattr(triangles, "_SHORTEST", T)
    mask = np.tri(T, dtype=bool) if hidden is False else np.where(np.tri(T), 0, hidden).astype(np.float32)
    monkeypatch.setitem(MASKS, "given", lambda s, *_: jnp.where(mask, s, -jnp.inf) if hidden is False else s + mask)
    assert products(layer(repeated, "given")) == products(layer(repeated, "causal"))
    mask[5, 3] = hidden  # No longer a triangle.
    assert triangles.as_iotas(mask) is None


@pytest.mark.parametrize("seed", range(30))
def test_strips_cover_the_band_within_their_room(seed):
    rng = np.random.default_rng(seed)
    queries, keys, group = (int(rng.integers(1, n)) for n in (900, 900, 6))
    lowest, highest = sorted(map(int, rng.integers(-queries, keys, 2)))
    size = lambda strip, _=None: group * len(strip.queries) * len(strip.keys)
    strips = attention_blocks.strips(queries, keys, group, Band(-2, lowest, highest), size, 200_000)
    assert [i for strip in strips for i in strip.queries] == list(range(queries))
    assert (strips[0].keys.start, strips[-1].keys.stop) == (0, keys)
    for earlier, later in itertools.pairwise(strips):
        assert earlier.keys.start <= later.keys.start <= earlier.keys.stop <= later.keys.stop
    for rows, columns in strips:
        assert group * len(rows) * len(columns) <= 200_000
        assert set(range(max(rows[0] + lowest, 0), min(rows[-1] + highest + 1, keys))) <= set(columns)

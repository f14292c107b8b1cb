"""Convolutions and pooling, against XLA's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import standin
from jax import lax
from support.cases import assert_close, spending

import jax_ane as ane


def with_gradients(fn, *args):
    def both(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return jax.jit(both)(*args)


def assert_matches(fn, *args, reference=None, weight_grads="cpu"):
    ours, spent = spending(with_gradients, ane.kernel(fn, weight_grads), *args)
    assert_close(ours, with_gradients(reference or fn, *args), 3e-3)
    assert (spent.dispatches - spent.retries, spent.fallbacks) == (2, 0)
    return spent


def random_convolution(seed):
    """A function of filters and an image, with every parameter and layout drawn at random, a twin, and arguments."""
    rng = np.random.default_rng(seed)
    rank, groups = rng.choice([1, 2, 2]), int(rng.choice([1, 1, 1, 2, 3]))
    draw = lambda *choices: [int(n) for n in rng.choice(choices, rank)]
    while True:
        space, window, strides = draw(1, 4, 7, 10), draw(1, 2, 3, 3, 5), draw(1, 1, 2, 3)
        lhs_dilation, rhs_dilation = draw(1, 1, 1, 2, 3), draw(1, 1, 1, 2)
        padding = list(zip(draw(-1, 0, 1, 1, 3), draw(-1, 0, 1, 1, 4)))
        dilated = (np.array(space) - 1) * lhs_dilation + 1 + np.sum(padding, 1)
        if np.all(dilated >= (np.array(window) - 1) * rhs_dilation + 1):
            break
    batch, inputs, outputs = (int(rng.choice(choices)) for choices in ([1, 2, 3], [1, 1, 3, 32, 35], [1, 2, 5, 32]))
    counts = {str(rng.choice(["feature_group_count"] * 3 + ["batch_group_count"])): groups}
    image = [batch * counts.get("batch_group_count", 1), inputs * counts.get("feature_group_count", 1), *space]
    specs = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    x, w = (
        rng.standard_normal(shape, np.float32).transpose(np.argsort(spec))
        for shape, spec in zip((image, [outputs * groups, inputs, *window]), specs)
    )
    numbers = lax.ConvDimensionNumbers(*specs)
    convolve = functools.partial(
        lax.conv_general_dilated, rhs_dilation=rhs_dilation, dimension_numbers=numbers, **counts
    )

    def padded_first(w, x):
        """With negative padding and groups, XLA's own convolution reads into the next image (jaxlib 0.10.2)."""
        amounts = [(0, 0, 0)] * 2 + [(*ends, n - 1) for ends, n in zip(padding, lhs_dilation)]
        return convolve(lax.pad(x, 0.0, [amounts[i] for i in np.argsort(specs[0])]), w, strides, "VALID")

    return lambda w, x: convolve(x, w, strides, padding, lhs_dilation), padded_first, (w, x)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(i, marks=pytest.mark.slow) for i in range(6, 30))])
def test_any_convolution_and_both_its_gradients(seed):
    fn, twin, args = random_convolution(seed)
    weight_grads = ("cpu", "ane")[seed % 2]
    spent = assert_matches(fn, *args, reference=twin, weight_grads=weight_grads)
    assert (spent.weight_grad_calls > 0) == (weight_grads == "cpu")


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(i, marks=pytest.mark.slow) for i in range(3, 16))])
def test_any_convolution_with_frozen_filters(seed):
    fn, twin, (w, x) = random_convolution(seed)
    w = jnp.asarray(w)
    with ane.resident(w, bake=True):
        ours, spent = spending(jax.jit(lambda w, x: with_gradients(functools.partial(ane.kernel(fn), w), x)), w, x)
    assert_close(ours, with_gradients(functools.partial(twin, w), x), 3e-3)
    assert (spent.dispatches - spent.retries, spent.fallbacks) == (2, 0)


WITHOUT_MATMUL = """
import jax, numpy as np
from support.cases import assert_close, squared
from support.networks import ResNet, nnx

import jax_ane as ane

model = ResNet(nnx.Rngs(0), (32, 64), 32)
model.eval()
graph, state = nnx.split(model)
fn, x = lambda state, x: nnx.merge(graph, state)(x), np.random.default_rng(0).standard_normal((2, 32, 32, 3), "f")
frozen = ane.freeze(fn, state)
assert_close(frozen(x), fn(state, x), 3e-3)
assert_close(jax.grad(squared(frozen))(x), jax.grad(squared(fn), 1)(state, x), 5e-2)
assert ane.stats().fallbacks == 0
"""


@pytest.mark.slow
def test_a_frozen_network_runs_on_an_engine_that_has_only_wide_conv(tmp_path):
    counts = standin.Mac(tmp_path).run(WITHOUT_MATMUL, refuse_compile="matmul,narrow_products")
    assert counts["evaluations"] > 0


def test_baked_filters_are_projected_to_save_passes_and_may_be_int8():
    fn = lambda w, x: jnp.tanh(lax.conv(jnp.tanh(lax.conv(x, w[0], (1, 1), "SAME")), w[1], (2, 2), "SAME"))
    rng = np.random.default_rng(0)
    w, x = list(rng.standard_normal((2, 64, 64, 3, 3), "f") / 24), rng.standard_normal((4, 64, 16, 16), "f")
    report = ane.explain(fn, w, x)
    assert report.programs[0].conv_work.pass_bytes < report.programs[0].work.pass_bytes / 2
    assert report.projected_ms_with_baked_filters["m4"] < report.projected_ms["m4"]
    assert "with baked filters" in str(report)
    y, spent = spending(ane.freeze(fn, w, int8="all", calibration=[(x,)]), x)
    assert_close(y, fn(w, x), 2e-2)
    assert 1 < spent.weight_bytes_baked / np.size(w) < 1.02


def random_pooling(seed):
    rng = np.random.default_rng(seed)
    operation, start = [(lax.max, -jnp.inf), (lax.add, 0.0), (lax.min, jnp.inf)][seed % 3]
    window, strides = ([1, *map(int, rng.integers(1, 5, 2)), 1] for _ in range(2))
    padding = [tuple(map(int, rng.integers(0, n, 2))) for n in window]
    order = rng.permutation(4)
    x = rng.integers(-3, 3, (2, 7, 9, 5)).astype(np.float32).transpose(order)  # With many ties.
    settings = ([values[axis] for axis in order] for values in (window, strides, padding))
    pool = functools.partial(lambda *settings, x: lax.reduce_window(x, start, operation, *settings), *settings)
    return lambda gain, x: pool(x=x * gain), (np.full_like(x, 0.5), x)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(i, marks=pytest.mark.slow) for i in range(3, 12))])
def test_any_pooling_and_its_gradient(seed):
    fn, args = random_pooling(seed)
    assert_matches(fn, *args)


def fast_variance(x, axes):
    return jnp.maximum(0, jnp.mean(x * x, axes) - jnp.square(jnp.mean(x, axes)))


def repeated_group_norm(x):
    groups = x.reshape(*x.shape[:3], 2, 4)
    spread = lambda statistic: jnp.repeat(statistic, 4, 1)[:, None, None]
    return (x - spread(groups.mean((1, 2, 4)))) * lax.rsqrt(spread(fast_variance(groups, (1, 2, 4))) + 1e-5)


NORMS = {
    "batch": lambda x: (x - x.mean((0, 1, 2))) * lax.rsqrt(fast_variance(x, (0, 1, 2)) + 1e-5),
    "instance": lambda x: (x - x.mean((1, 2), keepdims=True)) / jnp.sqrt(x.var((1, 2), keepdims=True) + 1e-5),
    "group": repeated_group_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_normalization_with_a_large_mean_and_dead_channels(name):
    """The squares of these would overflow or cancel in float16, and the dead channels' variance would underflow."""
    x = np.random.default_rng(0).integers(-8, 9, (2, 8, 8, 8)).astype(np.float32)
    x = (x - x[:, ::-1] + 300) * (np.arange(8, dtype=np.float32) < 4)
    fn = lambda gain, x: NORMS[name](x) * gain
    assert_matches(fn, np.linspace(1, 2, 8, dtype=np.float32), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_a_variance_sends_no_cotangent_through_its_mean(name):
    """It would be rounding alone, and the call would run again to keep its digits."""
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape, np.float32) for shape in ((2, 8, 8), (8, 32, 32, 8)))
    assert not assert_matches(lambda w, x: NORMS[name](x @ w[0]) @ w[1], w, x).retries


@pytest.mark.parametrize("statistics", ["stored", "of the batch"])
def test_the_huge_factors_of_dead_channels_cause_no_second_attempt(statistics):
    """As in a trained ResNet: a dead channel's variance is zero, so its factor is `1 / sqrt(eps)`."""
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape, np.float32) for shape in ((3, 32, 32), (4, 16, 16, 32)))
    is_alive = np.arange(32) % 4 > 0
    w, stored = w * is_alive, np.where(is_alive, 16, 0).astype(np.float32)

    def fn(w, x):
        for matrix in w:
            x = x @ matrix
            mean, variance = (0, stored) if statistics == "stored" else (x.mean((0, 1, 2)), x.var((0, 1, 2)))
            x = jax.nn.relu((x - mean) * jax.lax.rsqrt(variance + 1e-5) - 0.1)
        return x

    loss = lambda fn: jax.jit(jax.value_and_grad(lambda w: jnp.sum(fn(list(w), x) ** 2)))
    found, spent = spending(loss(ane.kernel(fn)), w)
    assert_close(found, loss(fn)(w), 1e-2)
    assert not spent.retries and not spent.fallbacks


IN_THREE_DIMENSIONS = {
    "plain": {"window_strides": (1, 2, 1), "padding": "SAME"},
    "strided groups": {"window_strides": (2, 1, 1), "padding": "VALID", "feature_group_count": 2},
    "transposed": {"window_strides": (1, 1, 1), "padding": [(2, 1), (0, 1), (1, 1)], "lhs_dilation": (2, 1, 1)},
    "dilated": {"window_strides": (1, 1, 1), "padding": "SAME", "rhs_dilation": (2, 1, 2), "batch_group_count": 2},
}


@pytest.mark.parametrize(
    "name", [name if name == "plain" else pytest.param(name, marks=pytest.mark.slow) for name in IN_THREE_DIMENSIONS]
)
def test_three_dimensions(name):
    options, rng = IN_THREE_DIMENSIONS[name], np.random.default_rng(0)
    numbers, inputs = ("NDHWC", "DHWIO", "NDHWC"), 8 // options.get("feature_group_count", 1)
    x, w = rng.standard_normal((2, 5, 4, 4, 8), np.float32), rng.standard_normal((3, 2, 2, inputs, 8), np.float32) / 9
    fn = lambda w, x: jnp.tanh(jax.lax.conv_general_dilated(x, w, dimension_numbers=numbers, **options))
    ane.testing.check_grads(ane.offload(fn), fn, (w, x))
    assert ane.explain(fn, w, x).device_flop_share == 1

"""ane.offload, ane.schedule and ane.explain."""

import dataclasses
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import CASES, Case, assert_close, normal, rms_norm, spending, squared
from support.random_functions import SUPPORTED, UNSUPPORTED, random_function

import jax_ane as ane
from jax_ane import models
from jax_ane.testing import check_grads


def mlp(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"]


def block(p, x):
    return x + mlp(p, rms_norm(p["gain"], x))


def stacked(p, x, body=block):
    return jax.lax.scan(lambda x, layer: (body(layer, x), x.sum()), x, p)


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-jnp.clip(cotangent, -0.5, 0.5),))


@jax.custom_jvp
def with_unsupported_rule(x):
    return 2 * x


with_unsupported_rule.defjvp(lambda xs, dxs: (2 * xs[0], jnp.cos(xs[0]) * dxs[0]))


def between(fn):
    return lambda p, x: fn(x @ p["up"]) @ p["down"]


def patches(p, x):
    y = jax.lax.conv_general_dilated(x, p, (4, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NCHW"))
    return jnp.sin(y)


BLOCK = {"gain": (32,), "up": (32, 48), "down": (48, 32)}
LAYERS = {"gain": normal((3, 32), 0.2, 1), "up": normal((3, 32, 48), 0.2), "down": normal((3, 48, 32), 0.1)}
X = ((5, 7, 32),)
KEY = jax.random.key(0)

# With the dispatches of one forward and one backward pass.
FUNCTIONS = {
    "scan": (Case(stacked, LAYERS, X), 6),
    "scan of checkpoint": (Case(functools.partial(stacked, body=jax.checkpoint(block)), LAYERS, X), 9),
    "jit": (Case(jax.jit(lambda p, x: jax.jit(block)(p, block(p, x))), BLOCK, X), 4),
    "cond": (Case(lambda p, x: jax.lax.cond(x.sum() > 1e9, lambda p, x: -x, block, p, x), BLOCK, X), 2),
    "user's rule": (Case(between(reverse_gradient), BLOCK, X), 2),
    "unsupported rule": (Case(between(with_unsupported_rule), BLOCK, X), 4),
    "unsupported operation": (Case(between(jnp.sin), BLOCK, X), 4),
    "dropout": (Case(between(lambda h: jnp.where(jax.random.bernoulli(KEY, 0.9, h.shape), h / 0.9, 0)), BLOCK, X), 2),
    "huge constant": (Case(between(lambda h: jnp.minimum(h, 1e30)), BLOCK, X), 4),
    "huge residual": (Case(lambda p, x: block(p, x)[..., 2:], BLOCK, (normal((7, 32), column=1e9),)), 2),
    "patches": (Case(patches, normal((4, 2, 3, 20), 0.2), ((2, 13, 8, 3),)), 2),
    "additive mask": (CASES["additive mask"], 2),
    "library attention": (CASES["library attention"], 2),
    "kernel inside": (Case(lambda p, x: ane.matmul(x, p["up"]) @ p["down"], BLOCK, X), 4),
    "too small": (Case(mlp, {"up": (3, 4), "down": (4, 2)}, ((2, 3),)), 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_gradients_and_dispatches(name):
    case, dispatches = FUNCTIONS[name]
    args = case.arguments()
    both = lambda fn: jax.jit(jax.value_and_grad(squared(fn), (0, 1)))
    ours, spent = spending(both(ane.offload(case.fn)), *args)
    assert_close(ours, both(case.fn)(*args))
    assert spent.dispatches - spent.retries == dispatches
    assert spent.fallbacks == spent.nonfinite_calls == spent.recomputes == 0


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 18), marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_functions_match_jax(seeds):
    idle = set()
    for seed in seeds:
        fn, args = random_function(seed, SUPPORTED + SUPPORTED[:2] + UNSUPPORTED, sizes=(1, 8, 17, 20, 33))
        _, spent = spending(check_grads, jax.jit(ane.offload(fn)), jax.jit(fn), args)
        if not spent.dispatches:
            idle.add(seed)
    assert idle <= {3}  # That function's products are too small to repay a dispatch.


def test_while_loops_and_effects():
    seen = []

    def fn(p, x):
        jax.debug.callback(lambda x: seen.append(x.shape), x @ p["up"], ordered=True)
        jax.debug.callback(lambda x: seen.append(x.shape), x, ordered=True)
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, block(p, c[1])), (0, x))

    args = Case(fn, BLOCK, X).arguments()
    ours, spent = spending(ane.offload(fn), *args)
    jax.effects_barrier()
    assert seen == [(5, 7, 48), (5, 7, 32)]
    assert_close(ours, fn(*args))
    assert spent.dispatches - spent.retries == 4


def test_a_function_that_closes_over_its_data():
    params, x = Case(mlp, BLOCK, X).arguments()
    loss = squared(lambda p: mlp(p, x))
    gradients, spent = spending(jax.jit(jax.grad(ane.offload(loss))), params)
    assert_close(gradients, jax.jit(jax.grad(loss))(params))
    assert spent.weight_grad_calls == 2


def test_a_compiled_function_outlives_its_wrappers():
    args = Case(block, BLOCK, X).arguments()
    executable = jax.jit(jax.grad(squared(ane.offload(lambda p, x: block(p, x))))).lower(*args).compile()
    gc.collect()
    assert_close(executable(*args), jax.jit(jax.grad(squared(block)))(*args))


def test_accumulation_stages_each_weight_once_and_changes_no_bit():
    params, xs = Case(mlp, BLOCK, X).arguments()
    gradient = jax.grad(squared(ane.kernel(mlp)))

    def accumulate(p, xs):
        step = lambda total, x: (jax.tree.map(jnp.add, total, gradient(p, x)), x.sum())
        return jax.lax.scan(step, jax.tree.map(jnp.zeros_like, p), xs)

    _, once = spending(jax.jit(gradient), params, xs[0])
    scheduled, spent = spending(jax.jit(ane.schedule(accumulate)), params, xs)
    assert spent.weight_bytes_staged == once.weight_bytes_staged
    assert ane.explain(ane.schedule(accumulate), params, xs).weight_bytes == once.weight_bytes_staged
    jax.tree.map(np.testing.assert_array_equal, scheduled, jax.jit(accumulate)(params, xs))


def test_weight_gradients_are_waited_for_once_and_unused_ones_dropped():
    args = Case(block, BLOCK, X).arguments()
    gradient = jax.grad(squared(ane.offload(lambda p, x: block(p, block(p, x)))))
    text = jax.jit(gradient).lower(*args).as_text()
    assert (text.count("@jax_ane_weight_grad"), text.count("@jax_ane_barrier")) == (4, 1)
    # The guard reads the last layer's gradient in any case, to see whether it cancels.
    assert spending(jax.jit(lambda p, x: gradient(p, x)["down"]), *args)[1].weight_grad_calls == 2


@pytest.mark.slow
def test_a_deep_stack_releases_old_operands_and_changes_no_bit():
    x, *weights = np.random.default_rng(0).standard_normal((36, 8, 8), np.float32) / 3

    def stack(weights, x):
        for w in weights:
            x = x + ane.matmul(x, w) / 4
        return x.sum()

    scheduled = jax.jit(jax.grad(ane.schedule(stack))).lower(weights, x)
    assert scheduled.as_text().count("@jax_ane_barrier") == 4  # Three early ones, and one for the last 32 products.
    np.testing.assert_array_equal(scheduled.compile()(weights, x), jax.jit(jax.grad(stack))(weights, x))


@pytest.mark.parametrize("between", [lambda x: x, jax.lax.stop_gradient], ids=["connected", "apart"])
def test_the_first_of_many_layers_shares_their_programs(between):
    """Its input needs no gradient. But where no layer's does, none computes one."""

    def loss(layers, x):
        total = 0
        for p in layers:
            x = block(p, between(x))
            total += jnp.mean(x**2)
        return total

    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.standard_normal(shape, np.float32) / 8
    layers = [{"up": draw(64, 128), "down": draw(128, 64)} for _ in range(8)]
    with_gains = lambda layers, x: loss([p | {"gain": 1.0} for p in layers], x)
    x, gradient = draw(64, 64), lambda fn: jax.jit(jax.grad(fn))
    forward, backward = ane.explain(gradient(ane.offload(with_gains)), layers, x).programs
    assert forward.dispatches == backward.dispatches == 8
    assert backward.ir.count("= matmul") == (1 if between is jax.lax.stop_gradient else 2)
    assert_close(gradient(ane.offload(with_gains))(layers, x), gradient(with_gains)(layers, x))


def test_explain_counts_what_a_call_does():
    fn = between(jnp.sin)
    args = Case(fn, BLOCK, X).arguments()
    gradient = jax.grad(squared(ane.offload(fn)), (0, 1))
    report, (_, spent) = ane.explain(gradient, *args), spending(jax.jit(gradient), *args)
    assert report.dispatches == spent.dispatches - spent.retries == 4
    assert report.weight_bytes == spent.weight_bytes_staged
    one_pass = 2 * 2 * 35 * 32 * 48
    assert (report.device_flop, report.weight_grad_flop, report.device_flop_share) == (2 * one_pass, one_pass, 1)
    assert all("matmul(" in program.mil for program in report.programs)
    [left] = ane.explain(fn, *args).left_behind
    assert left.operations == ["sin"]
    assert f"{__file__}:{fn.__code__.co_firstlineno}:" in left.source
    assert "the engine has no" in left.reason
    assert "not measured" in str(report)
    assert "&lt;lambda&gt;" in report._repr_html_()


def test_explain_counts_products_that_stay_behind():
    case, _ = FUNCTIONS["too small"]
    report = ane.explain(case.fn, *case.arguments())
    assert (report.dispatches, report.device_flop_share, report.cpu_flop) == (0, 0, 2 * 2 * (3 * 4 + 4 * 2))
    assert "too small" in report.left_behind[0].reason


def test_offloading_our_plain_model_matches_the_placed_kernels():
    def report(layers, offloaded):
        config = dataclasses.replace(models.preset("tiny"), n_layers=layers, n_kv_heads=1, qk_norm=True)
        loss = lambda p, tokens: models.loss(config, p, tokens, offload=not offloaded)
        params = jax.eval_shape(lambda: models.init(config, KEY))
        return ane.explain(jax.grad(ane.offload(loss) if offloaded else loss), params, np.zeros((2, 33), np.int32))

    placed, shallow, deep = report(2, False), report(2, True), report(5, True)
    assert shallow.dispatches == placed.dispatches == 4 * 2 + 2
    assert (deep.dispatches, len(deep.programs)) == (4 * 5 + 2, len(shallow.programs))
    assert min(deep.device_flop_share, placed.device_flop_share) >= 0.99

"""Calls are compared with float32 on their own operands, and one that is off gives the float32 result."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import standin
from support.cases import assert_close, relative_error, spending

import jax_ane as ane
from jax_ane.native import checks

RNG = np.random.default_rng(0)
X, DY = RNG.standard_normal((2, 64, 64), np.float32)
W = RNG.standard_normal((64, 64), np.float32) / 8
DECADES = np.geomspace(1e-5, 1e5, 64, dtype=np.float32)


@pytest.fixture(autouse=True)
def _fresh_schedule():
    checks.restore("")


def mlp(w, x):
    return jax.nn.relu(x @ w[0] + w[2]) @ w[1]


def with_gradients(fn):
    def both(w, x, dy):
        y, pull_back = jax.vjp(fn, w, x)
        return y, *pull_back(dy)

    return jax.jit(both)


def rows_times(x, count, factor):
    return x * np.where(np.arange(len(x)) < count, factor, 1).astype(np.float32)[:, None]


def test_every_site_is_checked_on_its_first_use_and_only_samples_later():
    layer = ane.kernel(lambda w, x: jnp.tanh(x @ w))
    step = jax.jit(jax.grad(lambda w, x: layer(w, layer(w, layer(w, x))).sum(), (0, 1)))
    _, first = spending(step, W, X)
    assert first.checks == 6 and not first.inexact
    assert spending(lambda: [step(W, X) for _ in range(200)])[1].checks == 2


def test_a_miss_is_mended_every_time_and_announced_once_with_its_line(capfd):
    product = lambda w, x: x @ w
    operands = W / DECADES[:, None], X * DECADES
    kernel = jax.jit(ane.kernel(product))
    results, spent = spending(lambda: [kernel(*operands) for _ in range(3)])
    assert spent.mended == spent.inexact == 3 and not spent.device_faults and not spent.fallbacks
    assert_close(results, [X @ W] * 3, 1e-5)

    [notice] = [line for line in capfd.readouterr().err.splitlines() if "off float32" in line]
    assert f"test_spot_checks.py:{product.__code__.co_firstlineno}:" in notice
    assert " ms more each time" in notice and "ane.audit" in notice and checks.misses()[-1] in notice


WEIGHTS = W, W.T, np.zeros(64, np.float32)
SPOILED = {
    "features": lambda: ((W / DECADES[:, None], *WEIGHTS[1:]), X * DECADES, DY),
    "hidden units": lambda: ((W * DECADES, W.T / DECADES[:, None], WEIGHTS[2]), X, DY),
    "outputs": lambda: ((W, W.T * DECADES, WEIGHTS[2]), X, DY / DECADES),
    "one large row": lambda: (WEIGHTS, rows_times(X, 1, 1e11), rows_times(DY, 1, 0)),
    "half the rows": lambda: (WEIGHTS, rows_times(X, 32, 1e11), rows_times(DY, 32, 1e-11)),
    "one small row": lambda: (WEIGHTS, rows_times(X, 1, 1e-9), rows_times(DY, 1, 1e9)),
    "cotangent": lambda: (WEIGHTS, X, rows_times(DY, 1, 1e11)),
}
STEPS = {"kernel": ane.kernel(mlp), "checkpoint": jax.checkpoint(ane.kernel(mlp))}
STEPS = {name: with_gradients(fn) for name, fn in STEPS.items()}


@pytest.mark.parametrize("name", SPOILED)
def test_operands_that_turn_bad_later_are_mended_at_once(name):
    for step in STEPS.values():
        assert spending(lambda step=step: [step(WEIGHTS, X, DY) for _ in range(3)])[1].mended == 0
    args = SPOILED[name]()
    (y, dw, dx), spent = spending(STEPS["kernel"], *args)
    true_y, true_dw, true_dx = with_gradients(mlp)(*args)
    assert spent.mended and not spent.fallbacks
    assert_close(dw, true_dw, 3e-2)
    assert relative_error(y, true_y, axis=0) < 1e-2 and relative_error(y, true_y, axis=1) < 1e-2
    assert relative_error(dx[32:], true_dx[32:]) < 1e-2
    jax.tree.map(np.testing.assert_array_equal, STEPS["checkpoint"](*args), (y, dw, dx))


@pytest.mark.parametrize("decades", [2, 3, 4, 5, 6, 7])
def test_no_spread_falls_between_harmless_and_noticed(decades):
    sizes, kernel = np.geomspace(1, 10.0**decades, 64, dtype=np.float32), jax.jit(ane.matmul)
    for x, w in ((X * sizes, W / sizes[:, None]), (X * sizes[:, None], W), (X, W * sizes)):
        checks.restore("")
        kernel(X, W).block_until_ready()
        y = kernel(x, w)
        assert max(relative_error(y, x @ w, axis) for axis in (0, 1)) < 0.05


@pytest.mark.parametrize("decades", np.arange(1, 5, 0.5))
def test_nor_does_one_that_leaves_only_the_smallest_columns_or_a_gated_row_wrong(decades):
    sizes = np.geomspace(1, 10.0**-decades, 64, dtype=np.float32)
    for w, x, axis in (((W, W, W * sizes), X, 0), ((W, W.T, W), rows_times(X, 1, sizes[-1]), 1)):
        checks.restore("")
        GATED((W, W.T, W), X).block_until_ready()
        y, exact = GATED(w, x), gated(w, x)
        assert np.max(np.linalg.norm(y - exact, axis=axis) / np.linalg.norm(exact, axis=axis)) < 0.07


def gated(w, x):
    return (x @ w[0]) * (x @ w[1]) @ w[2]


GATED = jax.jit(ane.kernel(gated))


def test_a_few_dead_channels_are_no_miss():
    """The uneven rows make the check look at rows and columns in their own terms."""
    dead = np.where(np.arange(64) < 4, 1e-7, 1).astype(np.float32)
    _, spent = spending(STEPS["kernel"], (W * dead, (W * dead).T, WEIGHTS[2]), rows_times(X, 1, 1e-3), DY)
    assert spent.checks and not spent.mended


WIDE, TALL = RNG.standard_normal((2, 512, 512), np.float32)
RETURNING = {
    "product": lambda w, x: x @ w,
    "transposed": lambda w, x: (w.T @ x.T).T,
    "activation": lambda w, x: jnp.tanh(jax.nn.silu(x @ (WIDE / 23)) @ w),
    "other units": lambda w, x: x @ w / jnp.abs(w).max(0),
    "checkpoint": jax.checkpoint(lambda w, x: x @ w),
}


@pytest.mark.parametrize("place", [ane.offload, ane.kernel])
@pytest.mark.parametrize("name", RETURNING)
def test_each_column_of_a_result_keeps_its_own_digits(name, place):
    fn = RETURNING[name]
    fast = jax.jit(place(fn))
    for factors in ([1, 1, 0.1, 1e-2, 1e-3, 1e-4], [1, 1, 1e-9]):  # One column fades, or vanishes at once.
        checks.restore("")
        for factor in factors:
            w = rows_times(WIDE / 23, 1, factor).T
            y, spent = spending(fast, w, TALL)
            exact = fn(w, TALL)
            assert np.max(np.linalg.norm(y - exact, axis=0) / np.linalg.norm(exact, axis=0)) < 0.06
            assert spent.dispatches and (factor < 0.1 or not spent.mended)


def test_dead_channels_between_regions_are_no_miss():
    def fn(w, x):
        return ane.on_cpu(jnp.sort)(x @ w[0]) @ w[1]

    _, spent = spending(jax.jit(ane.offload(fn)), (rows_times(WIDE / 23, 3, 1e-8).T, WIDE / 23), TALL)
    assert spent.dispatches - spent.retries == 2 and not spent.mended


def test_a_spread_that_arises_inside_a_kernel_is_caught_as_it_grows():
    def fn(w, x, rate):
        decay = jnp.exp(rate * jnp.linspace(-1, 1, 64) + 0.01 * (x @ w))
        return (x * decay) @ (x / decay).T

    kernel = jax.jit(ane.kernel(fn))
    for rate in np.linspace(0, 10, 21, dtype=np.float32):
        assert_close(kernel(W, X, rate), fn(W, X, rate), 3e-2)


def test_a_kernel_that_has_missed_stays_checked_and_the_schedule_can_be_restored():
    kernel = jax.jit(ane.matmul)
    count = lambda: spending(lambda: [kernel(X, W) for _ in range(20)])[1].checks
    assert count() == 1
    healthy = checks.save()
    kernel(X * DECADES, W / DECADES[:, None]).block_until_ready()
    missed = checks.save()
    for text, expected in ((missed, 20), (healthy, 0), (missed, 20), ("", 1)):
        checks.restore(text)
        assert count() == expected
    with pytest.raises(ValueError, match="damaged"):
        checks.restore(missed[:25] + "x")


def test_a_value_that_rounding_moves_across_a_corner_is_no_miss():
    """One hidden unit in twenty is so near zero that float16 has it on either side."""
    near_zero = RNG.random((64, 64)) < 0.05
    hidden = np.where(near_zero, 1e-5 * X, X)
    rotation = np.linalg.qr(W)[0]
    args = (rotation, *WEIGHTS[1:]), hidden @ rotation.T, DY
    (*_, dx), spent = spending(STEPS["kernel"], *args)
    assert relative_error(dx, with_gradients(mlp)(*args)[2]) > 0.1
    assert spent.checks == 2 and not spent.inexact


def test_a_gradient_that_is_a_hundred_times_too_large_is_no_noise():
    """The two products' gradients cancel but for three parts in a million."""
    fn = lambda w, x: jnp.concatenate([x @ w[0], x @ w[1]])
    weights, dy = (W, 3 * W), np.concatenate([-3 * DY, DY + 3e-6 * X])
    dx = lambda fn: jax.jit(lambda x: jax.vjp(lambda x: fn(weights, x), x)[1](dy)[0])
    ours, spent = spending(dx(ane.kernel(fn)), X)
    assert spent.mended == 1 and relative_error(ours, dx(fn)(X)) < 0.2


def test_zeros_that_are_right_raise_no_alarm():
    """With one key, attention's queries and keys have no gradient, and a second matrix of zeros gives no result."""
    fn = lambda p, x: jax.nn.softmax((x @ p[0]) @ (x[:1] @ p[0]).T) @ (x[:1] @ p[1])
    step = jax.jit(jax.value_and_grad(lambda p, x: jnp.sum(ane.kernel(fn)(p, x) * X), (0, 1)))
    _, spent = spending(lambda: [step([W, W], X), step([W, 0 * W], X)])
    assert spent.checks >= 3 and not spent.inexact


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "outcome"), [("warn", "3 0 0"), ("error", "3 0 3"), ("off", "0 0 0"), ("loud", "one of mend")]
)
def test_the_variable(setting, outcome, monkeypatch):
    script = """if True:
        import jax, numpy as np, jax_ane as ane
        sizes, errors = np.geomspace(1e-5, 1e5, 64, dtype=np.float32), 0
        for _ in range(3):
            try:
                ane.matmul(np.ones((8, 1)) * sizes, np.ones(8) / sizes[:, None]).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                errors += "% off float32" in str(error)
        print(ane.stats().inexact, ane.stats().mended, errors)
    """
    monkeypatch.setenv("JAX_ANE_CHECK", setting)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert outcome in (done.stderr if setting == "loud" else done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["spoil_row='1-'", "zeros='any'"])
def test_a_device_that_breaks_in_the_middle_of_a_run_is_caught(tmp_path, fault):
    mac = standin.Mac(tmp_path)
    mac.run(f"""
        import jax, numpy as np, standin, jax_ane as ane
        w, x = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
        step = jax.jit(ane.kernel(lambda w, x: jax.nn.silu(x @ w) @ w))
        for _ in range(20):
            step(w, x).block_until_ready()
        assert ane.stats().checks and not ane.stats().inexact
        standin.configure({fault})
        for _ in range(20_000):
            step(w, x).block_until_ready()
            if ane.stats().inexact:
                break
        assert ane.stats().device_faults == 1
    """)
    assert "the device is at fault" in mac.last.stderr


@pytest.mark.slow
def test_the_trainer_records_the_misses_of_a_broken_device_and_saves_and_stops(tmp_path):
    (tmp_path / "book.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    mac = standin.Mac(tmp_path)
    mac.run("""
        import standin
        from jax_ane import cli
        from jax_ane.training import run_folder

        append = run_folder.Writer.append
        def break_after_three(self, record):
            append(self, record)
            if record["step"] == 3:
                standin.configure(zeros="any")
        run_folder.Writer.append = break_after_three
        flags = "--model tiny --data book.txt --out run --steps 50 --batch 1 --seq-len 16"
        assert cli.main(["train", *flags.split(), "--eval-tokens", "0", "--sample-tokens", "0"]) == 1
    """)
    assert "The device gives wrong results" in mac.last.stderr and "Traceback" not in mac.last.stderr
    records = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [record["inexact"] > 0 for record in records] == [False, False, False, True]
    assert "attention.py" in records[-1]["misses"] and (tmp_path / "run" / "checkpoint.safetensors").exists()

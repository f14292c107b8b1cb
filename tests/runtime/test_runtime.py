"""The custom calls, driven by a plan written out here so that no compiler stands between them and the tests."""

import dataclasses
import functools
import hashlib
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ane import native
from jax_ane._native import mil, plan

native.register()

HANDLE = jax.ShapeDtypeStruct((2,), jnp.uint32)
NO_HANDLE = np.zeros(2, np.uint32)
PAD = 32  # Every matrix lies in a slot of this many rows and columns.


@functools.cache
def programs():
    """The forward and the backward MIL: a product, its peak, and the product times a scalar."""

    def program(transposed):
        b = mil.Builder()
        x, w = b.input("i0", (1, 1, PAD, PAD)), b.input("i1", (1, 1, PAD, PAD))
        product = b.op("matmul", x=x, y=w, transpose_x=False, transpose_y=transposed)
        b.output("o0", b.op("reduce_max", x=b.op("abs", x=product), axes=[2, 3], keep_dims=True))
        b.output("o1", b.op("mul", x=product, y=b.input("i2", (1, 1, 1, 1))))
        return b.text()

    return program(False), program(True)


@dataclasses.dataclass(frozen=True)
class HalfProduct:
    """y = (x[m, k] @ w[k, n]) / 2. Its backward call returns dy @ w.T / 2, and x and dy as float16 dW operands."""

    m: int = 5
    k: int = 7
    n: int = 3
    rescales: bool = True  # Whether the runtime may choose exponents.
    expected_length: int = 9  # The runtime expects the product to exceed its operands by the root of this.

    def description(self):
        def transfer(buffer, value, slot, rows, columns):
            window = plan.Window(slot=slot, offset=0, channel_stride=0, row_stride=columns, rows=rows, columns=columns)
            return plan.Transfer(buffer=buffer, value=value, windows=[window])

        def exponent(*variables):
            return plan.Exponent(constant=0, terms=[plan.Term(variable=variable, factor=1) for variable in variables])

        def value(rule, operands, variables, controller):
            fields = {"operands": operands, "exponent": exponent(*variables), "variable": controller}
            return plan.RangeValue(rule=rule, needs_proof=False, **fields)

        unknown = plan.Summed(stride=None, sum_is_bounded=False)
        contraction = plan.Contraction(length=self.expected_length, correlation=1, left=unknown, right=unknown)
        halved = plan.Scaled(factor=0.5, density=1)
        m, k, n = self.m, self.k, self.n
        # Slots : 0 x, 1 w, 2 y, 3 dy, 4 dx, and a scalar and a peak for each phase.
        slots = [plan.Slot(channels=1, rows=size, columns=size) for size in [PAD] * 5 + [1] * 4]
        values = [
            value(plan.Observed(), [], [0], 0),  # x
            value(plan.Observed(), [], [1], -1),  # w
            value(contraction, [0, 1], [0, 1], 0),  # x @ w
            value(halved, [2], [0, 1], 0),  # y
            value(plan.Observed(), [], [2], 2),  # dy
            value(contraction, [4, 1], [2, 1], 2),  # dy @ w.T
            value(halved, [5], [2, 1], 2),  # dx
        ]
        variables = [plan.RangeVariable(preferred=exponent(), is_cotangent=i == 2, is_centered=False) for i in range(3)]
        half = plan.Scalar(coefficient=0.5, exponent=exponent(), is_linear=False)
        phase = functools.partial(plan.Phase, zeros=[], scalars=[half], conv_mil="")
        forward = phase(
            inputs=[0, 1, 5],
            outputs=[6, 2],
            weights=[transfer(0, 1, 1, k, n)],
            operands=[transfer(0, 0, 0, m, k)],
            results=[transfer(0, 3, 2, m, n)],
            scalar_slot=5,
            peak_slot=6,
            checked=[2],
            variables=[0] * self.rescales,
            end_value=4,
        )
        backward = phase(
            inputs=[3, 1, 7],
            outputs=[8, 4],
            weights=[],
            operands=[transfer(0, 4, 3, m, n)],
            results=[transfer(0, 6, 4, m, k), transfer(1, 0, 0, m, k), transfer(2, 4, 3, m, n)],
            scalar_slot=7,
            peak_slot=8,
            checked=[5],
            variables=[2] * self.rescales,
            end_value=7,
        )
        return plan.Plan(slots=slots, values=values, variables=variables, phases=[forward, backward])

    def plan_text(self):
        return plan.encode(self.description())

    def call(self, target, results, texts, *operands, key=None):
        key = key or hashlib.sha256(self.plan_text().encode()).hexdigest()
        attributes = {"key": key, "name": "half_product", "source": "", "checked": True, "returned": False}
        constants = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return jax.ffi.ffi_call(target, results)(*constants, *operands, **attributes)

    def stage(self, w):
        whole = self.description()
        return jax.ffi.ffi_call("jax_ane_stage", HANDLE)(w, layout=plan.layout(whole, whole.phases[0].weights[0]))

    def forward(self, x, w, handle=NO_HANDLE, key=None, plan=None, forward_mil=None):
        results = (jax.ShapeDtypeStruct((self.m, self.n), jnp.float32), HANDLE)
        texts = plan or self.plan_text(), forward_mil or programs()[0]
        return self.call("jax_ane_forward", results, texts, x, w, handle, key=key)

    def backward(self, x, w, handle, residuals, dy):
        shapes = [(x.shape, jnp.float32), (x.shape, jnp.float16), (dy.shape, jnp.float16), ((3,), jnp.float32)]
        results, texts = [jax.ShapeDtypeStruct(*shape) for shape in shapes], (self.plan_text(), *programs())
        return self.call("jax_ane_backward", results, texts, x, w, handle, residuals, dy)

    def step(self, x, w, dy):
        """Returns y, dx and dw."""
        handle = self.stage(w)
        y, residuals = self.forward(x, w, handle)
        dx, x_half, dy_half, factors = self.backward(x, w, handle, residuals, dy)
        return y, dx, weight_grad(x_half[None], dy_half[None], factors[1] * factors[2] / 2, w.shape)[0]

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        shapes = [(self.m, self.k), (self.k, self.n), (self.m, self.n)]
        return [rng.standard_normal(shape, np.float32) for shape in shapes]


def weight_grad(a, b, scale, shape, a_is_km=True, b_is_kn=True):
    call = jax.ffi.ffi_call("jax_ane_weight_grad", jax.ShapeDtypeStruct((len(a), *shape), jnp.float32))
    return call(a, b, jnp.float32(scale), a_is_km=a_is_km, b_is_kn=b_is_kn)


def reference(x, w, dy):
    x, w, dy = (np.asarray(a).astype(np.float64) for a in (x, w, dy))
    with np.errstate(invalid="ignore"):
        return x @ w / 2, dy @ w.T / 2, x.T @ dy / 2


def assert_close(actual, expected):
    """Three float16 roundings of 2**-11 each stay well below this."""
    for a, e in zip(actual, expected, strict=True):
        assert np.linalg.norm(np.asarray(a, np.float64) - e) <= 2e-3 * np.linalg.norm(e)


def counted(function, *args):
    before = native.stats()
    results = jax.block_until_ready(function(*args))
    return results, native.stats() - before


def run_python(code, **environment):
    """Runs the code in a new process, after importing this module as `t`."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("JAX_ANE_")}
    prelude = f"import sys; sys.path.insert(0, {os.path.dirname(__file__)!r}); import jax, test_runtime as t\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.run(command, env=clean | environment, capture_output=True, text=True, timeout=120)


KERNEL = HalfProduct()
STEP = jax.jit(KERNEL.step)


def test_a_step_stages_its_weight_once_and_keeps_its_residuals(empty_pool):
    for seed in range(2):
        arguments = KERNEL.arguments(seed)
        results, spent = counted(STEP, *arguments)
        assert_close(results, reference(*arguments))
        assert (spent.dispatches, spent.recomputes, spent.weight_grad_calls) == (2, 0, 1)
        assert spent.weight_bytes_staged == 2 * PAD * PAD
    assert (spent.compiles, spent.live_surfaces) == (0, 0)


@pytest.mark.parametrize(
    "scales", [(1e6, 1, 1), (1e-9, 1, 1), (1, 1e-7, 1), (1, 1e6, 1), (1, 1, 1e-12), (1, 1, 0), (1e-33, 1, 1e33)]
)
def test_values_far_outside_float16_stay_on_the_device(scales):
    arguments = [a * np.float32(scale) for a, scale in zip(KERNEL.arguments(), scales)]
    results, spent = counted(STEP, *arguments)
    assert_close(results, reference(*arguments))
    assert spent.fallbacks == 0


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.bool_])
def test_other_dtypes(dtype):
    arguments = [np.maximum(a, 0).astype(dtype) for a in KERNEL.arguments()]
    assert_close(STEP(*arguments), reference(*arguments))


def test_an_overflow_is_retried():
    kernel = HalfProduct(k=32, expected_length=1)
    x, w, dy = kernel.arguments()
    x, w = np.full_like(x, 100), np.full_like(w, 30)
    (y, _), spent = counted(kernel.forward, x, w)
    assert_close([y], reference(x, w, dy)[:1])
    assert spent.retries >= 1 and spent.dispatches == 1 + spent.retries and spent.fallbacks == 0


def test_misses_cost_time_and_change_no_bit():
    x, w, dy = KERNEL.arguments()
    _, residuals = KERNEL.forward(x, w)
    other_residuals = HalfProduct(expected_length=4).forward(2 * x, w)[1]
    other_layout = HalfProduct(k=3, n=7).stage(w).block_until_ready()
    expected, spent = counted(KERNEL.backward, x, w, NO_HANDLE, residuals, dy)
    assert spent.recomputes == 0
    for handle, missing in [(NO_HANDLE, residuals), (NO_HANDLE, other_residuals), (other_layout, NO_HANDLE)]:
        results, spent = counted(KERNEL.backward, x, w, handle, missing, dy)
        assert spent.recomputes == 1
        jax.tree.map(np.testing.assert_array_equal, results, expected)


def test_unconsumed_residuals_are_bounded(empty_pool):
    forward = jax.jit(KERNEL.forward)
    x, w, _ = KERNEL.arguments()
    many = lambda: [forward(x, w) for _ in range(300)]
    counted(many)
    assert counted(many)[1].live_surfaces == 0


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_values_come_out_and_leave_the_rest_right(position, poison):
    arguments = KERNEL.arguments()
    arguments[2] *= 1e-9
    arguments[position][1, 2] = poison
    results, spent = counted(STEP, *arguments)
    assert (spent.nonfinite_calls, spent.fallbacks) == (1 if position == 2 else 2, 0)
    for actual, expected in zip(results, reference(*arguments)):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(actual), finite)
        assert_close([actual[finite]], [expected[finite]])


def test_what_no_scale_fits_falls_back():
    kernel = HalfProduct(rescales=False)
    x, w, dy = kernel.arguments()
    results, spent = counted(kernel.step, x * 1e6, w, dy)
    assert_close(results, reference(x * 1e6, w, dy))
    assert spent.fallbacks == 2


def test_threads_share_a_kernel():
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda seed: jax.block_until_ready(STEP(*KERNEL.arguments(seed))), range(64)))
    for seed, result in enumerate(results):
        assert_close(result, reference(*KERNEL.arguments(seed)))


def test_more_programs_than_a_chip_can_load():
    x, w, dy = KERNEL.arguments()
    texts = [programs()[0] + "\n" * (i + 1) for i in range(140)]
    results, spent = counted(jax.jit(lambda: [KERNEL.forward(x, w, forward_mil=text)[0] for text in texts]))
    assert spent.compiles == len(texts)
    assert_close(results, reference(x, w, dy)[:1] * len(texts))


@pytest.mark.parametrize("a_is_km", [False, True])
@pytest.mark.parametrize("b_is_kn", [False, True])
def test_weight_grad(a_is_km, b_is_kn):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 9, 5)).astype(np.float16), rng.standard_normal((2, 9, 4), np.float32)
    actual = weight_grad(a if a_is_km else a.mT, b if b_is_kn else b.mT, 0.25, (5, 4), a_is_km, b_is_kn)
    np.testing.assert_allclose(actual, a.mT.astype(np.float32) @ b / 4, atol=1e-5)


def test_the_barrier_passes_aliased_operands_through():
    x, w, _ = KERNEL.arguments()
    call = jax.ffi.ffi_call("jax_ane_barrier", jax.ShapeDtypeStruct(x.shape, x.dtype), input_output_aliases={0: 0})
    np.testing.assert_array_equal(jax.jit(call)(x, w), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: KERNEL.forward(x[1:], w), r"kernel half_product.*needs 35 elements, got f32\[4,7\]"),
        (lambda x, w: KERNEL.forward(x.astype(np.int32), w), "expected f32, f16, bf16 or pred"),
        (lambda x, w: KERNEL.forward(x, w, w), "expected a handle"),
        (lambda x, w: KERNEL.forward(x, w, key="short", plan=KERNEL.plan_text()[:40]), "malformed plan"),
        # As the first release wrote them : bare numbers.
        (lambda x, w: KERNEL.forward(x, w, key="old", plan="1 1 1 1 0 0 0"), "compiled by another release"),
        (
            lambda x, w: jax.ffi.ffi_call("jax_ane_stage", HANDLE)(w, layout=np.array([1, 32, 32, 0, 0, 3, 7, 3])),
            "compiled by another release",
        ),
        (lambda x, w: KERNEL.forward(x, w, forward_mil="nonsense"), "kernel half_product"),
        (lambda x, w: HalfProduct(m=PAD + 1).forward(x, w), "does not fit its slot"),
        (lambda x, w: KERNEL.stage(w[1:]), "needs 21 elements"),
        (lambda x, w: weight_grad(x[None], w[None], 1, (7, 3)), "do not multiply"),
    ],
)
def test_a_wrong_call_is_an_error_and_the_next_one_works(call, message):
    x, w, dy = KERNEL.arguments()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(x, w))
    assert_close(STEP(x, w, dy), reference(x, w, dy))


def test_what_a_cache_keeps_past_the_exit_is_not_reported():
    done = run_python("""
        import ctypes
        from jax_ane.compiler.ir.ranges import NATURAL
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(NATURAL.for_plan()))
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_process_announces_once_and_exits_with_work_in_flight():
    done = run_python("""
        x, w, dy = t.KERNEL.arguments()
        for _ in range(2):
            jax.block_until_ready(t.STEP(x * float("nan"), w, dy))
            jax.block_until_ready(t.HalfProduct(rescales=False).step(x * 1e6, w, dy))
        jax.jit(lambda x: jax.lax.fori_loop(0, 3000, lambda _, x: x + 1e-3 * t.STEP(x, w, x[:, :3])[1], x))(x)
    """)
    lines = [line for line in done.stderr.splitlines() if line.startswith("jax_ane: ")]
    assert done.returncode == 0, done.stderr
    assert len(lines) == 3 and "using" in lines[0] and "NaN" in lines[1] and "half_product" in lines[2]

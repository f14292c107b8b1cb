"""The cost model's rules, and guards on what it projects for real jobs."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_ane as ane
from jax_ane import models
from jax_ane.bench.jobs import JOBS
from jax_ane.compiler.ir.graph import Graph, Output, Phase, Port
from jax_ane.compiler.ir.rates import RATES
from jax_ane.compiler.ir.types import DType, Type
from jax_ane.compiler.ir.work import Work, product, work_of
from jax_ane.compiler.ops.leaves import SURFACE, Binding
from jax_ane.compiler.ops.moves import cut
from jax_ane.compiler.ops.products import MATMUL, Transposed
from jax_ane.inspection import measured_rates, projection

M4 = RATES["m4"]


def surface(*shape):
    return SURFACE(attribute=Binding(0, Type(DType.F16, shape), "input"))


def work(result):
    return work_of(Graph((Output(result, Port(Phase.FORWARD, 0)),)))


def test_the_counts_are_those_of_the_mil_text():
    def gated(w, x):
        h = x @ w
        return (h * jnp.exp(h)) @ w.T

    w, x = jax.ShapeDtypeStruct((64, 96), "float32"), jax.ShapeDtypeStruct((128, 64), "float32")
    report = ane.explain(jax.grad(lambda w, x: ane.kernel(gated)(w, x).sum(), (0, 1)), w, x)
    for program in report.programs:
        operations = re.findall(r"\w = (\w+)\(.*;", program.mil)
        assert sum(n for task, n in program.work.tasks.items() if task.flop) == operations.count("matmul")
    assert report.work.flop == report.device_flop and report.passes > 0
    assert f"{report.pass_bytes:,}" in str(report) and projection.ACCURACY in str(report)


@pytest.mark.parametrize(("depth", "tflops"), [(2048, 14.4), (4096, 7.9), (8192, 4.1), (16384, 2.1)])
def test_each_doubling_of_a_deep_contraction_halves_its_speed(depth, tflops):
    whole = work(MATMUL(surface(4096, depth), surface(depth, 4096), attribute=Transposed()))
    assert whole.flop / M4.engine_ms(whole) / 1e9 == pytest.approx(tflops, rel=0.1)
    assert whole.tasks == product(4096, depth, 4096, max_depth=depth).tasks
    assert product(4096, depth, 4096).flop == whole.flop
    assert whole.flop / M4.engine_ms(product(4096, depth, 4096)) / 1e9 > 11


@pytest.mark.parametrize(("rows", "readers", "trips"), [(512, 2, 2), (2048, 1, 2), (2048, 2, 5)])
def test_a_tensor_stays_on_chip_if_it_is_small_or_has_one_reader(rows, readers, trips):
    y = surface(rows, 1024).apply("sqrt")
    result = y.apply("rsqrt") if readers == 1 else y.apply("rsqrt") * y
    assert work(result).dram_bytes == trips * 2 * rows * 1024


def test_a_product_absorbs_a_constant_factor_but_not_one_from_the_host():
    y = MATMUL(surface(256, 256), surface(256, 256), attribute=Transposed())
    assert (work(y * 3).passes, work(y * surface(1, 1)).passes) == (0, 1)


def test_a_slice_is_free_and_a_transpose_flag_is_not():
    x, w = surface(512, 256), surface(256, 256)
    plain = work(MATMUL(surface(256, 256), w, attribute=Transposed()))
    assert work(MATMUL(cut(x, (256, 0), (256, 256)), w, attribute=Transposed())) == plain
    assert work(MATMUL(surface(256, 256), w, attribute=Transposed(right=True))).passes == plain.passes + 1


def test_measured_rates_replace_the_published_ones(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_ANE_CACHE_DIR", str(tmp_path))
    square = jax.ShapeDtypeStruct((256, 256), "float32")
    report = ane.explain(ane.matmul, square, square)
    published = report.projected_ms
    measured_rates.keep("m4", dispatch_ms=M4.dispatch_ms + 1)
    assert report.projected_ms == pytest.approx(published | {"m4": published["m4"] + 1})
    with pytest.raises(ValueError, match="positive"):
        measured_rates.keep("m4", engine_tflops=0)
    (tmp_path / "rates.json").write_text("{")
    with pytest.warns(UserWarning, match="Ignoring"):
        assert report.projected_ms == published


# The engine's time and the whole update's, in ms on an M4. docs/performance.md has today's figures.
LIMITS_MS = {
    "stories110m": (119, 182),
    "smollm2-135m": (190, 218),
    "qwen3-0.6b": (585, 633),
    "llama-1b": (708, 762),
    "llama-1b-long": (3865, 4180),
    "llama-3b": (1678, 1815),
    "llama-8b": (3420, 3635),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_jobs_stay_as_fast_as_they_are(name):
    report, (engine_ms, update_ms) = JOBS[name].explain(), LIMITS_MS[name]
    parts = JOBS[name].projected_ms(report, M4)
    assert parts["engine"] <= engine_ms and parts["update"] <= update_ms and report.device_flop_share > 0.99


def stories110m(length=256, through_offload=False):
    config = models.preset("stories110m")
    loss = lambda p, t: models.loss(config, p, t, offload=not through_offload)
    tokens = jax.ShapeDtypeStruct((1024 // length, length + 1), "int32")
    return ane.explain(jax.grad(ane.offload(loss) if through_offload else loss), models.param_shapes(config), tokens)


@pytest.mark.slow
def test_a_plain_model_through_offload_is_as_fast_as_ours():
    assert stories110m(through_offload=True).projected_ms["m4"] <= 1.1 * stories110m().projected_ms["m4"]


@pytest.mark.slow
def test_long_sequences_skip_most_products_above_the_diagonal():
    attention_flop = lambda length: 12 * 6 * 2 * 1024 * length * 768
    computed = lambda report: sum(program.dispatches * program.work.flop for program in report.programs)
    rest = computed(stories110m()) - attention_flop(256)
    assert computed(stories110m(1024)) - rest <= 0.63 * 7 / 6 * attention_flop(1024)  # The scores are computed twice.


def test_more_micro_batches_hide_the_cpu_behind_the_engine():
    def parts(n):
        engine_50_ms = Work(dispatches=50 * n)
        update = projection.Update(n, engine_50_ms, engine_50_ms, weight_grad_flop=n * 112 * 10**9)
        return update.parts_ms(M4._replace(dispatch_ms=1))

    assert parts(1) == pytest.approx({"engine": 100, "cpu": 80, "optimizer": 0, "update": 50 + 80})
    assert parts(8)["update"] == pytest.approx(50 + 7 * 100 + 80)

"""Types, the printer, the verifier and the dump."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support.graphs import given, graph, lines, product
from support.manual import PAGES, ROOT, blocks, fences

import jax_ane as ane
from jax_ane.compiler.ir.node import OPS
from jax_ane.compiler.ir.types import DType, IllTypedError, Type
from jax_ane.compiler.ir.verifier import verify
from jax_ane.compiler.ops import moves
from jax_ane.compiler.ops.leaves import Kind


def test_a_graph_prints_with_its_types():
    x, w = given(0, 2, 8), given(1, 4, 8, kind=Kind.WEIGHT)
    assert lines(graph(product(x, w, right=True).apply("greater", 0.5))) == [
        "%0: f16[2,8] = input(operand 0)",
        "%1: f16[4,8] = input(weight 1)",
        "%2: f16[2,4] = matmul(%0, %1, x @ y.T)",
        "%3: bool[2,4] = greater(%2, 0.5)",
        "forward result 0: %3",
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x + given(1, 3, 8), r"add\(f16\[2,8\], f16\[3,8\]\): the shapes do not broadcast"),
        (lambda x: product(x, x), "summed axes"),
        (lambda x: moves.reshape(x, (3, 5)), "another number of elements"),
        (lambda x: moves.cut(x, (1, 0), (2, 4)), "does not lie inside"),
        (lambda x: moves.concat([x, given(1, 2, 4)]), "differ beyond the first axis"),
    ],
)
def test_an_ill_typed_node_cannot_be_made(build, message):
    with pytest.raises(IllTypedError, match=message):
        build(given(0, 2, 8))


def test_the_verifier_names_what_is_wrong():
    y = given(0, 2, 8) * 2
    verify(graph(y))
    for wrong, message in [
        (replace(y, type=Type(DType.BOOL, y.shape)), r"should be f16\[2,8\]"),
        (replace(y, number=-1), "before one of its operands"),
        (y.described_by(3), "names no range value"),
        (y * given(1, 2, 8, kind=Kind.COTANGENT), "forward phase reads the cotangent"),
    ]:
        with pytest.raises(IllTypedError, match=message):
            verify(graph(wrong))


def test_every_operation_can_reach_mil():
    replaced_by_passes = {"either", "convolution", "input", "zeros", "scalar", "scaled_sum"}
    for name, op in OPS.items():
        assert op.expand or op.emit or op.keeps_order or name in replaced_by_passes, name


def test_the_manual_shows_the_stages_as_they_are_dumped(tmp_path, monkeypatch):
    page = ROOT / "docs/architecture.md"
    monkeypatch.setenv("JAX_ANE_DUMP", str(tmp_path))
    exec(blocks(page, "python").split("print(")[0] + "ane.explain(jax.grad(loss, (0, 1)), w, x)", {})
    folder = max(tmp_path.iterdir(), key=lambda folder: len(list(folder.iterdir())))
    shown = [text for language, text in fences(page) if language == "ir"]
    names = re.findall(r"`(\d\d-\w+\.ir)`[^`]*?:\n\n```ir", PAGES[page])
    assert len(shown) == len(names) >= 3
    assert shown == [(folder / name).read_text() for name in names]


def test_explain_gives_each_programs_graph():
    fn = ane.kernel(lambda w, x: jnp.exp(x @ w))
    report = ane.explain(jax.grad(lambda w, x: fn(w, x).sum(), 1), jnp.ones((32, 64)), jnp.ones((3, 32)))
    forward, backward = (program.ir for program in report.programs)
    assert re.search(r"f16\[3,64\] = exp\(", forward)
    assert re.search(r"f16\[3,32\] = matmul\(.*x @ y.T", backward)


def test_a_dump_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_ANE_DUMP", str(tmp_path / "file"))
    with pytest.raises(OSError, match="JAX_ANE_DUMP must name a folder"):
        ane.kernel(lambda w, x: x @ w * 0.123)(jnp.ones((5, 7)), jnp.ones((3, 5)))

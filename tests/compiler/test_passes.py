"""Each pass, on graphs of a few nodes."""

import itertools
from functools import partial

import numpy as np
import pytest
from support.graphs import find, given, graph, lines, product, through

from jax_ane.compiler.backend.residuals import choose_residuals
from jax_ane.compiler.backend.split import split
from jax_ane.compiler.ir.graph import OverflowCheck, Peaks, UnsupportedError
from jax_ane.compiler.ir.ranges import NATURAL
from jax_ane.compiler.ops import moves
from jax_ane.compiler.ops.leaves import Kind
from jax_ane.compiler.passes.boundaries import reshape_on_host
from jax_ane.compiler.passes.cse import cse
from jax_ane.compiler.passes.deep_products import cut_deep_products
from jax_ane.compiler.passes.expand import expand
from jax_ane.compiler.passes.gates import regroup_gates
from jax_ane.compiler.passes.overflow_checks import report_peaks
from jax_ane.compiler.passes.pad import pad
from jax_ane.compiler.passes.pipeline import pipeline
from jax_ane.compiler.passes.scale import scale
from jax_ane.compiler.passes.simplify import simplify
from jax_ane.compiler.passes.tile import tile
from jax_ane.compiler.passes.transposes import share_transposes, turn_products
from jax_ane.native import mil

CHIP = mil.chip("portable")
ADAPTED = (256, 256), (256, 8), (8, 256)


def roles(graph, kind):
    return [output for output in graph.outputs if isinstance(output.role, kind)]


def test_cse_computes_a_value_once():
    x = given(0, 4)
    assert lines(through(graph(x * 2 + x * 2, x * 3), cse)) == [
        "%0: f16[4] = input(operand 0)",
        "%1: f16[4] = mul(%0, 2)",
        "%2: f16[4] = add(%1, %1)",
        "%3: f16[4] = mul(%0, 3)",
        "forward result 0: %2",
        "forward result 1: %3",
    ]


def test_cse_sees_through_axes_of_size_one():
    x = given(0, 4, 6)
    once, again = moves.transpose(x, (1, 0)), moves.transpose(moves.reshape(x, (4, 1, 6)), (1, 2, 0))
    assert len(find(through(graph(once * 2, again * 3), cse), "transpose")) == 1


def test_simplify_joins_factors_and_moves_them_to_a_smaller_operand():
    assert lines(through(graph(product(given(0, 64, 8), given(1, 8, 128)) * 3 * 5), simplify))[:4] == [
        "%0: f16[64,8] = input(operand 0)",
        "%1: f16[8,128] = input(operand 1)",
        "%2: f16[64,8] = mul(%0, 15)",
        "%3: f16[64,128] = matmul(%2, %1, x @ y)",
    ]


def test_a_product_of_inputs_is_proved_and_a_chain_of_them_is_checked():
    h, w = given(0, 64, 512), given(1, 512, 512, kind=Kind.WEIGHT)
    assert not roles(through(graph(product(h, w) * 3), scale), OverflowCheck)
    assert roles(through(graph(product(product(product(h, w), w), w) * 3), scale), OverflowCheck)


def test_an_adapter_joins_its_base_without_a_pass_over_either():
    x, (w, a, b) = given(0, 64, 256), (given(i, *s, kind=Kind.WEIGHT) for i, s in enumerate(ADAPTED, 1))
    for terms in itertools.permutations([product(x, w), product(product(x, a), b)]):
        rescaled = find(through(graph(terms[0] + terms[1]), scale), "mul")
        assert [node.shape for node in rescaled] == [a.shape, (64, 8)]


def test_expand_leaves_only_what_the_engine_has():
    expanded = through(graph(given(0, 4).apply("sigmoid").apply("tanh")), expand)
    assert all(node.op.expand is None for node in expanded.nodes)
    assert find(expanded, "exp")


def test_exponents_add_up_through_a_product():
    scaled = through(graph(product(given(0, 2, 32), given(1, 32, 32, kind=Kind.WEIGHT))), scale)
    x, w, y = (scaled.ranges.exponents[node.range_value] for node in scaled.nodes)
    assert y == x + w != NATURAL


def test_a_nonlinear_function_reads_an_unscaled_operand():
    scaled = through(graph(product(given(0, 2, 32), given(1, 32, 32, kind=Kind.WEIGHT)).apply("tanh")), scale)
    [tanh] = find(scaled, "tanh")
    assert scaled.ranges.exponents[tanh.operands[0].range_value] == NATURAL


def test_a_divisor_is_checked_and_its_peak_reported():
    scaled = through(graph(given(0, 2, 32) / given(1, 2, 32)), scale)
    reported = through(scaled, report_peaks)
    [(peaks, _)] = roles(reported, Peaks)
    assert peaks.size == len(roles(scaled, OverflowCheck)) > 0
    assert not roles(reported, OverflowCheck)


def test_the_host_reshapes_at_the_edges():
    y = moves.reshape(moves.reshape(given(0, 6, 4), (3, 8)) * 2, (24,))
    assert lines(through(graph(y), reshape_on_host)) == [
        "%0: f16[3,8] = input(operand 0)",
        "%1: f16[3,8] = mul(%0, 2)",
        "forward result 0: %1",
    ]


def test_tile_cuts_long_axes_and_adds_up_a_long_contraction():
    tiled = through(graph(product(given(0, 2, 100), given(1, 100, 128))), partial(tile, max_extent=64))
    assert max(n for node in tiled.nodes for n in node.shape) == 64
    assert (len(find(tiled, "matmul")), len(find(tiled, "add"))) == (4, 2)
    assert [role.part.origin for _, role in tiled.outputs] == [(0, 0), (0, 64)]


def test_tile_refuses_a_reshape_of_too_many_pieces():
    with pytest.raises(UnsupportedError, match="longer than the limit of 64"):
        tile(graph(moves.reshape(given(0, 64 * 300) * 2, (300, 64))), 64)


def moved(node, x):
    """What a graph of moves makes of its one input."""
    operands, box = [moved(y, x) for y in node.operands], lambda *box: tuple(slice(i, i + n) for i, n in zip(*box))
    return {
        "input": lambda: x[box(node.attribute.part.origin if node.attribute.part else [0] * x.ndim, node.shape)],
        "slice": lambda: operands[0][box(*node.attribute)],
        "reshape": lambda: operands[0].reshape(node.shape),
        "transpose": lambda: operands[0].transpose(node.attribute),
        "concat": lambda: np.concatenate(operands),
    }[node.op.name]()


@pytest.mark.parametrize("seed", range(10))
def test_tiles_of_any_slice_join_or_reshape_hold_its_elements(seed):
    rng = np.random.default_rng(seed)
    factors = [70, *rng.choice([1, 2, 3, 5], 3)]
    grouped = lambda: [int(np.prod(x)) for x in np.split(rng.permutation(factors), sorted(rng.integers(5, size=2)))]
    for _ in range(4):
        shape = grouped()
        x, source = np.arange(np.prod(shape)).reshape(shape), given(0, *shape)
        ends = [sorted(map(int, rng.choice(n + 1, 2, replace=False))) for n in shape]
        part = moves.cut(source, [0, ends[1][0], 0], [shape[0], ends[1][1] - ends[1][0], ends[2][1]])
        results = [part, moves.join([source, source, source], int(rng.integers(3))), moves.reshape(source, grouped())]
        for result in results:
            pieces, found = through(graph(result), partial(tile, max_extent=64)), np.full(result.shape, -1)
            for node, role in pieces.outputs:
                found[tuple(slice(i, i + n) for i, n in zip(role.part.origin, node.shape))] = moved(node, x)
            np.testing.assert_array_equal(found, moved(result, x))
            assert max(n for node in pieces.nodes for n in node.shape) <= 64
            assert not any(node.attribute.origin[-1] for node in find(pieces, "slice"))  # C12


def test_pad_fills_up_a_contraction():
    padded = through(graph(product(given(0, 2, 33) * 2, given(1, 33, 5))), partial(pad, chip=CHIP, depth=2048))
    [matmul] = find(padded, "matmul")
    assert matmul.operands[0].shape[-1] % CHIP.contraction_multiple == 0
    assert padded.outputs[0].node.shape == (2, 5)


def test_a_deep_product_is_cut_without_a_slice_inside_the_last_axis():
    whole = graph(product(given(0, 256, 4800) * 2, given(1, 64, 4800), right=True))
    pieces = through(whole, partial(cut_deep_products, depth=2048))
    assert [node.operands[0].shape[-1] for node in find(pieces, "matmul")] == [1600] * 3
    assert not any(node.attribute.origin[-1] for node in find(pieces, "slice")) and not find(pieces, "transpose")


def test_a_deep_product_of_a_few_rows_stays_whole():
    whole = graph(product(given(0, 4, 8192), given(1, 8192, 64)))
    assert len(find(through(whole, partial(cut_deep_products, depth=2048)), "matmul")) == 1


def test_a_large_weight_is_not_transposed():
    dy, w = given(0, 128, 1024), given(1, 2048, 1024, kind=Kind.WEIGHT)
    assert lines(through(graph(product(dy, w, right=True)), turn_products))[2:5] == [
        "%2: f16[1024,128] = transpose(%0, (1, 0))",
        "%3: f16[2048,128] = matmul(%1, %2, x @ y)",
        "%4: f16[128,2048] = transpose(%3, (1, 0))",
    ]


def test_the_products_that_read_one_input_transposed_share_the_transpose():
    x = given(0, 64, 32)
    shared = through(graph(*(product(x, given(i, 64, 32), left=True) for i in (1, 2))), share_transposes, cse)
    assert len(find(shared, "transpose")) == 1 and not any(node.attribute.left for node in find(shared, "matmul"))


def test_a_gated_silu_saves_only_its_two_products():
    x, cotangent = given(0, 32, 32), given(3, 32, 32, kind=Kind.COTANGENT)
    gate, up = product(x, given(1, 32, 32)), product(x, given(2, 32, 32))
    silu = gate * gate.apply("silu_gate")
    both = graph(silu * up, backward=[cotangent * silu, cotangent * up * gate.apply("silu_slope")])
    residuals = choose_residuals(through(both, regroup_gates, expand, cse))
    assert [node.op.name for node in residuals] == ["matmul", "matmul"]


def test_one_product_is_kept_in_place_of_two_values_made_from_it():
    h = product(given(0, 32, 32), given(1, 32, 32))
    a, b, cotangent = h.apply("exp"), h * h, given(2, 32, 32, kind=Kind.COTANGENT)
    assert choose_residuals(graph(a + b, backward=[cotangent * a + cotangent * b])) == [h]


def test_the_backward_program_reads_the_forward_ones_surfaces():
    x, w, cotangent = given(0, 32, 32), given(1, 32, 64, kind=Kind.WEIGHT), given(2, 32, 64, kind=Kind.COTANGENT)
    whole = through(graph(product(x, w), backward=[product(cotangent, w, right=True)]), *pipeline(CHIP, 2048))
    (forward, backward), _ = split(whole, CHIP)
    assert (forward.weights, forward.operands, backward.weights, backward.operands) == ((1,), (0,), (), (2,))
    assert forward.describe(conv_mil="").weights[0].windows[0].slot in backward.describe(conv_mil="").inputs

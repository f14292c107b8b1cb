"""Lets the low-rank adapters that read one input share their first product.

    before: (x @ a1) @ b1                  (x @ a2) @ b2
    after:  u = x @ [a1, a2, 0]            u @ [b1; 0; 0]                u @ [0; b2; 0]

Then each pass reads `x` only once. The zeros fill the rank up to a multiple of 32, which the program would otherwise do
itself. They cost nothing, since the engine sums 32 terms at a time. XLA joins and pads the small matrices.
"""

from collections import defaultdict
from collections.abc import Iterator
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp

from jax_ane.compiler.jaxpr.adapters import Adapter, adapters, is_low_rank, max_rank
from jax_ane.compiler.jaxpr.flatten import build, build_all
from jax_ane.compiler.jaxpr.function import Call, Expr, Function
from jax_ane.compiler.jaxpr.rules import EXACT, apply_rules
from jax_ane.compiler.ops.tiling import round_up
from jax_ane.compiler.rewrite import Rules, constant, op, variable
from jax_ane.native import ROW_MULTIPLE


def join_adapters(function: Function) -> Function:
    function = apply_rules(function, _SCALES, users=function.users)
    by_input: dict[Expr, list[Adapter]] = defaultdict(list)
    for adapter in adapters(function):
        values = (adapter.x, *adapter.matrices, *adapter.down.results, *adapter.up.results)
        is_plain = all(x.aval.dtype == adapter.x.aval.dtype for x in values)
        if is_plain and function.readers(adapter.down) == [adapter.up]:
            by_input[adapter.x].append(adapter)

    replacements: dict[Call, list[Expr]] = {}
    for x, group in ((x, group) for x, found in by_input.items() for group in _groups(found)):
        if len(group) > 1 or group[0].rank % ROW_MULTIPLE:
            terms = build_all(_joined, x, *(matrix for adapter in group for matrix in adapter.matrices))
            replacements |= {adapter.up: [term] for adapter, term in zip(group, terms)}
    return function.rewrite(replacements.get)


_SCALES = Rules(EXACT)
u, b, c = op.dot_general(variable("x"), variable("a")).named("u"), variable("b"), constant("c")


@_SCALES.add(op.dot_general(u, b).named("up").named("inner") * c, op.dot_general((u * c).named("inner"), b).named("up"))
def _scale_b(up: Expr, u: Expr, b: Expr, c: float, inner: Expr, users: dict) -> Expr | None:
    """`(u @ b) * c` and `(u * c) @ b` become `u @ (b * c)`, if nothing else reads the `inner` value in brackets."""
    is_adapter = up.call and u.call and is_low_rank(u.call, up.call) and b.call is None and len(users[inner]) == 1
    return up.call.with_operands([u, build(mul, b, c)]).results[0] if up.call and is_adapter else None


def _groups(found: list[Adapter]) -> Iterator[list[Adapter]]:
    """Splits the adapters, in order, into groups whose ranks still add up to a low rank."""
    group: list[Adapter] = []
    for adapter in found:
        if sum(x.rank for x in (*group, adapter)) > max_rank(adapter.x.shape[-1]):
            yield group
            group = []
        group.append(adapter)
    yield group


@jax.jit  # Traced once for all layers.
def _joined(x: Any, *matrices: Any) -> list[Any]:
    """Takes `a1, b1, a2, b2` and so on, and gives each adapter's result."""
    a = jnp.concatenate(matrices[::2], 1)
    rank = min(round_up(a.shape[1], ROW_MULTIPLE), max(a.shape[1], x.shape[-1] // 4))
    u, terms, start = x @ jnp.pad(a, ((0, 0), (0, rank - a.shape[1]))), [], 0
    for b in matrices[1::2]:
        terms.append(u @ jnp.pad(b, ((start, rank - start - len(b)), (0, 0))))
        start += len(b)
    return terms

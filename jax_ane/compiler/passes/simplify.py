"""Algebra that saves passes, or digits."""

from collections.abc import Iterator

from jax_ane.compiler.ir.graph import Graph
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.arithmetic import ADD, DIV, MUL, SUB
from jax_ane.compiler.ops.functions import ERF, EXP, EXPM1, LOG, LOG1P, NORMAL_LOGIT, SIGMOID, TANH
from jax_ane.compiler.ops.leaves import CONSTANT, INPUT, SCALAR, Kind
from jax_ane.compiler.ops.logic import SELECT
from jax_ane.compiler.ops.moves import reshape, unmoved
from jax_ane.compiler.ops.products import MATMUL
from jax_ane.compiler.ops.reductions import REDUCE_SUM


def simplify(graph: Graph) -> Graph:
    """Joins constant factors, moves them to smaller tensors, and rewrites differences that would cancel."""

    def simpler(node: Node, *operands: Node) -> Node | None:
        # Nothing is saved by looking inside an operand that has to be computed anyway.
        private = [new for old, new in zip(node.operands, operands) if _has_one_user(graph, old)]
        if node.op is MUL:
            return _product(private, *operands)
        if node.op in (ADD, SUB):
            return _sum(node.op is SUB, *operands)
        if node.op is LOG and (total := operands[0].base).op is ADD:
            terms = [x for x, y in _both_orders(*total.operands) if _constant(y) == 1]
            return reshape(LOG1P(terms[0]), node.shape) if terms else None
        if node.op is REDUCE_SUM and private and (scaled := _scaled(operands[0])):
            return node.like(scaled[0]) * scaled[1]
        return None

    return graph.rewrite(simpler)


def fuse(graph: Graph) -> Graph:
    """Joins steps that range control and the expansions leave side by side."""

    quotients: dict[tuple[Node, ...], Node] = {}

    def fused(node: Node, *operands: Node) -> Node | None:
        # A pass with one whole operand takes half as long as one with two.
        if node.op is DIV and (x := operands[0]).op is MUL and x.operands[1].op is SCALAR:
            known = quotients.get((x.operands[0], operands[1]))
            return known and known * x.operands[1]
        if node.op is not MUL:
            return None
        for (x, y), (old, _) in zip(_both_orders(*operands), _both_orders(*node.operands)):
            if _constant(y) == -1 and x.op is MUL and (scalar := x.operands[1]).op is SCALAR:
                return x.operands[0] * SCALAR(attribute=scalar.attribute._replace(coefficient=-scalar.attribute[0]))
            if x.op is DIV and _constant(x.operands[0]) == 1 and x.shape == y.shape and _has_one_user(graph, old):
                return quotients.setdefault((y, x.operands[1]), y / x.operands[1])
        return None

    return graph.rewrite(fused)


def _has_one_user(graph: Graph, node: Node) -> bool:
    return len(graph.users[node]) == len(graph.users[node.base]) == 1


def _both_orders(a: Node, b: Node) -> Iterator[tuple[Node, Node]]:
    yield from ((a, b), (b, a))


def _constant(x: Node) -> float | None:
    return x.attribute if x.op is CONSTANT else None


def _scaled(x: Node) -> tuple[Node, float] | None:
    """If it is a tensor times a constant, the two."""
    pairs = _both_orders(*x.base.operands) if x.base.op is MUL else ()
    return next(((reshape(a, x.shape), b.attribute) for a, b in pairs if b.op is CONSTANT), None)


def _product(private: list[Node], a: Node, b: Node) -> Node | None:
    for x, y in _both_orders(a, b):
        factor, scaled = _constant(y), _scaled(x)
        if factor == 1:
            return x
        if scaled and factor is not None:
            return scaled[0] if scaled[1] * factor == 1 else scaled[0] * (scaled[1] * factor)
        if scaled and x in private and y.size < x.size:
            return scaled[0] * (y * scaled[1])
        if factor is not None and x in private and x.base.op is MATMUL and (product := _scaled_inside(x.base, factor)):
            return reshape(product, x.shape)
    return None


def _scaled_inside(product: Node, factor: float) -> Node | None:
    """With the factor on an operand that is computed and is smaller than the result."""
    is_weight = lambda x: x.op is INPUT and x.attribute.kind is Kind.WEIGHT
    candidates = [x for x in product.operands if 2 * x.size <= product.size and not is_weight(unmoved(x))]
    if not candidates or any(x.op.name == "to_int8" for x in product.operands):
        return None
    (a, b), smallest = product.operands, min(candidates, key=lambda x: x.size)
    inner, own = _scaled(smallest) or (smallest, 1)
    scaled = inner * (own * factor)
    return product.like(scaled, b) if smallest is a else product.like(a, scaled)


def _sum(subtracts: bool, a: Node, b: Node) -> Node | None:
    sign = -1 if subtracts else 1
    for x, y in _both_orders(a, b):
        if x.base.op is EXP and _constant(y) == -sign:
            growth = reshape(EXPM1(*x.base.operands), x.shape)
            return -growth if subtracts and x is b else growth
    for x, y in [(a, b)] if subtracts else _both_orders(a, b):
        if _constant(x) == 1 and (result := _one_plus(sign, y)):
            return result
        # JAX writes a factor of tanh's derivative as `x + x * tanh`.
        for factor, function in _both_orders(*y.operands) if y.op is MUL else ():
            if factor is x and (result := _one_plus(sign, function)):
                return x * result
        if (scaled := _scaled(y)) and scaled[1] == -1:
            return x + scaled[0] if subtracts else x - scaled[0]
    return None


def _one_plus(sign: int, function: Node) -> Node | None:
    """`1 + sign * function`, as a sigmoid or an exponential, which is accurate where that is small."""
    op, operands = function.base.op, function.base.operands
    signed = lambda x: x if sign > 0 else -x
    if op is TANH:
        result = SIGMOID(operands[0] * (2 * sign)) * 2
    elif op is ERF:
        result = SIGMOID(NORMAL_LOGIT(signed(operands[0]))) * 2
    elif op is SIGMOID and sign < 0:
        result = SIGMOID(-operands[0])
    elif op is EXPM1 and sign > 0:
        result = EXP(operands[0])
    elif op is SELECT and sign > 0 and any(x.base.op is EXPM1 for x in operands[1:]):  # As in ELU.
        result = SELECT(operands[0], *(_one_plus(sign, x) or x + 1 for x in operands[1:]))
    else:
        return None
    return reshape(result, function.shape)

"""Algebra that saves passes over large tensors, or keeps digits that a subtraction would cancel.

    before: matmul(q, k) * 3 * 5        1 - sigmoid(x)
    after:  matmul(q * 15, k)           sigmoid(-x)

A rule that takes `private` gets the operands of its root that nothing else reads. Nothing is saved by taking any other
operand apart, since it has to be computed anyway.
"""

from jax_ane.compiler.ir.graph import Graph, copy
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.arithmetic import DIV
from jax_ane.compiler.ops.functions import EXP, EXPM1, LOG1P, NORMAL_LOGIT, SIGMOID
from jax_ane.compiler.ops.leaves import CONSTANT, INPUT, SCALAR, Kind
from jax_ane.compiler.ops.logic import SELECT
from jax_ane.compiler.ops.moves import reshape, unmoved
from jax_ane.compiler.rewrite import Dialect, Rules, constant, op, variable

EXACT = Dialect(
    op=lambda node: "div" if node.op is DIV else node.op.name,
    constant=lambda node: node.attribute if node.op is CONSTANT else None,
    commutative={"add", "maximum", "minimum", "mul"},
)
IGNORING_RESHAPES = EXACT._replace(skip=lambda node: node.base)

_SIMPLIFY, _ONE_PLUS, _FUSE = Rules(IGNORING_RESHAPES), Rules(IGNORING_RESHAPES), Rules(EXACT)
x, y, f = map(variable, "xyf")
c, d = map(constant, "cd")
scaled, scalar = (x * c).named("scaled"), op.scalar().named("scalar")


def simplify(graph: Graph) -> Graph:
    """Joins constant factors, moves them to smaller tensors, and rewrites differences that would cancel."""
    return _rewrite(graph, _SIMPLIFY)


def fuse(graph: Graph) -> Graph:
    """Joins steps that range control and the expansions leave side by side."""
    return _rewrite(graph, _FUSE)


def _rewrite(graph: Graph, rules: Rules) -> Graph:
    def replacement(node: Node, *operands: Node) -> Node:
        is_private = lambda old: len(graph.users[old]) == len(graph.users[old.base]) == 1
        private, new = [new for old, new in zip(node.operands, operands) if is_private(old)], copy(node, *operands)
        return (new.op is node.op and rules.apply(new, private=private)) or new

    return graph.rewrite(replacement)


# Constant factors.


@_SIMPLIFY.add(x * 1)
@_FUSE.add(x * 1)
def _times_one(x: Node) -> Node:
    return x


@_SIMPLIFY.add(scaled * d)
def _join_factors(scaled: Node, x: Node, c: float, d: float) -> Node:
    return reshape(x, scaled.shape) if c * d == 1 else reshape(x, scaled.shape) * (c * d)


@_SIMPLIFY.add(scaled * y)
def _scale_the_smaller_factor(scaled: Node, x: Node, c: float, y: Node, private: list[Node]) -> Node | None:
    return reshape(x, scaled.shape) * (y * c) if scaled in private and y.size < x.size else None


@_SIMPLIFY.add(op.reduce_sum(scaled))
def _scale_after_summing(root: Node, scaled: Node, x: Node, c: float, private: list[Node]) -> Node | None:
    return root.like(reshape(x, scaled.shape)) * c if private else None


@_SIMPLIFY.add(op.matmul(x, y).named("product") * c)
def _scale_before_multiplying(product: Node, x: Node, y: Node, c: float, private: list[Node]) -> Node | None:
    """Moves the factor to an operand of at most half the result's size, unless that is a weight or is in int8."""
    is_weight = lambda node: node.op is INPUT and node.attribute.kind is Kind.WEIGHT
    candidates = [node for node in (x, y) if 2 * node.size <= product.size and not is_weight(unmoved(node))]
    if product not in private or not candidates or "to_int8" in (x.op.name, y.op.name):
        return None
    smallest = min(candidates, key=lambda node: node.size)
    moved = _SIMPLIFY.apply(smallest * c, private=[]) or smallest * c
    return reshape(product.base.like(*((moved, y) if smallest is x else (x, moved))), product.shape)


# Sums that cancel where a function is near 1 or -1.


@_SIMPLIFY.add(op.log(x + 1))
def _log1p(root: Node, x: Node) -> Node:
    return reshape(LOG1P(x), root.shape)


@_SIMPLIFY.add(op.exp(x) - 1, op.exp(x) + -1)
def _expm1(root: Node, x: Node) -> Node:
    return reshape(EXPM1(x), root.shape)


@_SIMPLIFY.add(1 - op.exp(x))
def _negated_expm1(root: Node, x: Node) -> Node:
    return -_expm1(root, x)


@_SIMPLIFY.add(1 + f, 1 - f, x + x * f, x - x * f)  # JAX writes a factor of tanh's derivative as `x + x * tanh`.
def _one_plus_or_minus(root: Node, f: Node, x: Node | None = None) -> Node | None:
    if x and not any(term.op.name == "mul" and {x, f} == set(term.operands) for term in root.operands):
        return None  # A reshape lies between the product and the sum, so `f` may not broadcast against `x`.
    result = _one_plus(1 if root.op.name == "add" else -1, f)
    return x * result if x and result else result


@_SIMPLIFY.add(y + (-x).named("negated"), y - (-x).named("negated"))
def _fold_negation(root: Node, y: Node, negated: Node, x: Node) -> Node:
    return y - reshape(x, negated.shape) if root.op.name == "add" else y + reshape(x, negated.shape)


def _one_plus(sign: int, function: Node) -> Node | None:
    """`1 + sign * function` as a sigmoid or an exponential, which is accurate where that is small."""
    result = _ONE_PLUS.apply(function.base, sign=sign)
    return result and reshape(result, function.shape)


_ONE_PLUS.add(op.tanh(x))(lambda x, sign: SIGMOID(x * (2 * sign)) * 2)
_ONE_PLUS.add(op.erf(x))(lambda x, sign: SIGMOID(NORMAL_LOGIT(x if sign > 0 else -x)) * 2)
_ONE_PLUS.add(op.sigmoid(x))(lambda x, sign: SIGMOID(-x) if sign < 0 else None)
_ONE_PLUS.add(op.expm1(x))(lambda x, sign: EXP(x) if sign > 0 else None)


@_ONE_PLUS.add(op.select(f, x, y))
def _one_plus_elu(f: Node, x: Node, y: Node, sign: int) -> Node | None:
    is_elu = sign > 0 and EXPM1 in (x.base.op, y.base.op)
    return SELECT(f, *(_one_plus(sign, branch) or branch + 1 for branch in (x, y))) if is_elu else None


# After range control, whose scalars the host works out in each call.


@_FUSE.add(-(x * scalar))
def _negate_the_scalar(x: Node, scalar: Node) -> Node:
    return x * SCALAR(attribute=scalar.attribute._replace(coefficient=-scalar.attribute.coefficient))


@_FUSE.add((1 / y).named("reciprocal") * x)
def _divide(x: Node, y: Node, reciprocal: Node, private: list[Node]) -> Node | None:
    return x / y if reciprocal in private and reciprocal.shape == x.shape else None

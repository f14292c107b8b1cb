"""Finds the terms of attention logits that may be far below float16's range, and that only an exponential sees."""

from jax_ane.compiler.frontend.composites import MASK_FLOOR
from jax_ane.compiler.frontend.function import LAYOUT, Call, Expr, Function

# A huge negative operand of these either stays huge and negative, or has no effect on the result.
_KEEP_TERMS = LAYOUT | {"add", "reduce_max", "select_n", "stop_gradient", "sub"}


def find_masks(function: Function) -> set[Expr]:
    logits, computed = _logits(function), _after_products(function)
    masks = set()
    for call in function.calls:
        if call.op not in ("add", "select_n"):
            continue
        for x in logits.intersection(call.operands):
            if x.constant is not None:
                if x.constant < MASK_FLOOR:
                    masks.add(x)
            elif x not in computed and call.results[0] in computed:
                while x.op in LAYOUT and x.operands[0] in logits:
                    x = x.operands[0]
                masks.add(x)
    return masks


def _after_products(function: Function) -> set[Expr]:
    found: set[Expr] = set()
    for call in function.calls:
        if call.op == "dot_general" or not found.isdisjoint(call.operands):
            found.update(call.results)
    return found


def _maxima(function: Function) -> set[Expr]:
    found: set[Expr] = set()
    for call in function.calls:
        if call.op == "reduce_max" or (call.op in LAYOUT | {"stop_gradient"} and call.operands[0] in found):
            found.update(call.results)
    return found


def _logits(function: Function) -> set[Expr]:
    """The values whose every use leads to an exponential."""
    maxima = _maxima(function)
    verdicts = dict.fromkeys(function.outputs, False)

    def leads_on(call: Call, x: Expr) -> bool:
        if call.op in ("ane_softmax", "exp"):
            return True
        is_negated = call.op == "sub" and call.operands[1] is x and x not in maxima
        return call.op in _KEEP_TERMS and not is_negated and verdicts.get(call.results[0], False)

    for call in reversed(function.calls):
        for x in call.operands:
            verdicts[x] = verdicts.get(x, True) and x.is_float and leads_on(call, x)
    return {x for x, is_logit in verdicts.items() if is_logit}

"""Divides a function into regions for the device and calls that stay with XLA."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_ane.compiler.frontend.function import LAYOUT, Call, Expr, Function, prune
from jax_ane.compiler.frontend.kernel import Region
from jax_ane.compiler.frontend.lowering import obstacle


class Dependence(NamedTuple):
    on_weights: bool = False
    on_inputs: bool = False
    on_floats: bool = False  # On floating inputs.

    @property
    def is_activation(self) -> bool:
        """Masks and tables, made from integer inputs alone, are no activations. An embedding is one."""
        return self.on_floats or (self.on_weights and self.on_inputs)


class Dependences(dict[Expr, Dependence]):
    """What each value of a function is computed from."""

    def __init__(self, function: Function, inputs: Sequence[Dependence]) -> None:
        super().__init__(zip(function.inputs, inputs))
        for call in function.calls:
            joined = Dependence(*map(any, zip(*(self[x] for x in call.operands))))
            self.update(dict.fromkeys(call.results, joined))

    def __missing__(self, constant: Expr) -> Dependence:
        return Dependence()

    def is_activation(self, call: Call) -> bool:
        return any(self[x].is_activation for x in call.results or call.operands)


@dataclass(eq=False)
class Dispatch:
    """A region in its place: it reads and writes values of the whole function, as a call does."""

    region: Region
    operands: list[Expr]
    results: list[Expr]
    has_effects: bool = False


def extract(
    function: Function,
    calls: Sequence[Call],
    device: Collection[Call],
    dependences: Dependences,
    name: str,
    weight_grads: str,
) -> Dispatch:
    """Makes a region of `calls`. It takes over transposes and broadcasts of its operands, to spare the host a copy."""
    inside = set(calls)
    borrowed = {c: None for call in calls for x in call.operands for c in _rearrangements(x, device)}
    every = [*borrowed, *calls]
    defined = {y for call in every for y in call.results}
    operands = list({x: None for call in every for x in call.operands if x not in defined and x.constant is None})
    results = [y for call in calls for y in call.results if not inside.issuperset(function.users.get(y, ()))]
    is_weight = tuple(not dependences[x].on_inputs for x in operands)
    return Dispatch(Region(name, Function(operands, every, results), is_weight, weight_grads), operands, results)


def _rearrangements(x: Expr, device: Collection[Call]) -> list[Call]:
    chain: list[Call] = []
    while x.call and x.op in LAYOUT and x.call not in device and not obstacle(x.call):
        chain.insert(0, x.call)
        [x] = x.operands
    while chain and chain[0].op in ("copy", "reshape", "squeeze"):  # These cost the host nothing.
        del chain[0]
    return chain


def mask_calls(function: Function) -> set[Call]:
    """The calls that make attention masks, which need float32's range."""
    masks = [call.results[0] for call in function.calls if call.op == "ane_floor_mask"]
    return set(prune((call for call in function.calls if not call.has_effects), masks))

"""Runs a placement: its regions as primitives, and its other calls as they were."""

from functools import partial
from typing import Any

import jax

from jax_ane.compiler import jax_internals
from jax_ane.compiler.frontend.function import Call, Values
from jax_ane.compiler.frontend.partition import Dispatch
from jax_ane.compiler.frontend.placement import Placement
from jax_ane.transforms.fences import fence, where_to_fence
from jax_ane.transforms.reasons import because
from jax_ane.transforms.region import region_p


def run_placed(placement: Placement, *arrays: Any) -> list[Any]:
    values, fenced = Values(zip(placement.function.inputs, arrays)), where_to_fence(placement)
    for step in placement.steps:
        operands = [values[x] for x in step.operands]
        if isinstance(step, Dispatch):
            results = region_p.bind(*operands, region=step.region)
        elif step in placement.bodies:
            results = step.bind(*operands, **_placed_bodies(step, *placement.bodies[step]))
        else:
            with because(placement.reasons.get(step)):
                results = step.bind(*operands)
        values.update({y: fence(result) if y in fenced else result for y, result in zip(step.results, results)})
    return [values[y] for y in placement.function.outputs]


def _placed_bodies(call: Call, parameter: str, bodies: list[Placement]) -> dict[str, Any]:
    jaxprs = tuple(jax.make_jaxpr(partial(run_placed, body))(*body.function.avals) for body in bodies)
    if call.op == "remat2":
        return {parameter: jax_internals.open_jaxpr(jaxprs[0])[0]}
    return {parameter: jaxprs if call.op == "cond" else jaxprs[0]}

"""The primitive behind `ane.offload`.

    y = offload(w, x)    --lowering or grad-->    h = region(w1, norm(x))
                                                  y = x + region(w2, sin(h))

Whether a region repays its dispatch depends on its size, and a `vmap` around the function may still multiply that. So
the function stays one primitive for as long as it can, and its regions are chosen when it is lowered or differentiated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jax_ane import native
from jax_ane.compiler import jax_internals
from jax_ane.compiler.autodiff.kernel import Region
from jax_ane.compiler.idioms.recognize import rewrite_idioms
from jax_ane.compiler.jaxpr.bodies import bodies
from jax_ane.compiler.jaxpr.cost import product_flop
from jax_ane.compiler.jaxpr.dependence import Dependence
from jax_ane.compiler.jaxpr.flatten import retrace
from jax_ane.compiler.jaxpr.function import Call, Function, remember
from jax_ane.compiler.jaxpr.mapping import map_function
from jax_ane.compiler.jaxpr.primitives import define
from jax_ane.compiler.placement.notices import FAULT, PlacementWarning, report_fault, warn_once
from jax_ane.compiler.placement.partition import Request
from jax_ane.compiler.placement.place import Placement, mark_carried, mark_returned, offload_parts
from jax_ane.transforms.calls.packed_product import packed_product_p, with_packed_products
from jax_ane.transforms.derivatives import plain_jvp, with_symbolic_zeros
from jax_ane.transforms.guard.guarded import with_guard
from jax_ane.transforms.guard.plain import DEVICE_CALLS
from jax_ane.transforms.placed import RunRegion, Site, on_device, run_placed, with_sites
from jax_ane.transforms.reasons import left_to_xla, reason_of
from jax_ane.transforms.schedule.overlap import evaluate
from jax_ane.transforms.schedule.scheduled import scheduled_jvp
from jax_ane.transforms.shortcuts import perturbed_among


@dataclass(frozen=True)
class Unplaced:
    """The parameter of `offload_p`: a function with its idioms rewritten, and what choosing its regions needs."""

    function: Function
    inputs: tuple[Dependence, ...]
    request: Request


@dataclass(frozen=True)
class Placed:
    function: Function  # With a `region_p` for each region, perhaps inside a `guarded_p`.
    why_idle: str | None  # Why nothing reaches the device, if nothing does.


def run_offloaded(function: Function, inputs: tuple[Dependence, ...], request: Request, args: Sequence[Any]) -> list:
    unplaced = Unplaced(_with_idioms(function, request.name), inputs, request)
    if any(call.has_effects for call in function.calls):  # A primitive would hide effects from JAX.
        return _run(*args, unplaced=_counting_outer_vmaps(unplaced, args))
    return offload_p.bind(*args, unplaced=unplaced)


def run_regions_with(
    function: Function, inputs: tuple[Dependence, ...], request: Request, run_region: RunRegion, *args: Any
) -> list[Any]:
    """Chooses the same regions as `run_offloaded`, and calls `run_region` for each."""
    placement = _placement(_with_idioms(function, request.name), inputs, request)
    return run_placed(placement, *args, run_region=run_region)


@remember
def _with_idioms(function: Function, name: str) -> Function:
    return _surviving_compiler_faults(name, lambda: rewrite_idioms(function), fallback=lambda: function)


def _placement(function: Function, inputs: tuple[Dependence, ...], request: Request) -> Placement:
    placement = offload_parts(with_packed_products(function) if request.copies == 1 else function, inputs, request)
    mark_carried(placement)
    mark_returned(placement)
    return placement


@remember
def place(unplaced: Unplaced) -> Placed:
    function, request = unplaced.function, unplaced.request
    native.device()  # If the device cannot be opened, that error must not be reported as a fault of the compiler.

    def run_region(site: Site, region: Region, operands: list[Any]) -> list[Any]:
        if site not in request.left_out:
            return on_device(region, operands)
        with left_to_xla("ane.audit found float16 too coarse for its region"):
            return region.function(*operands)

    def with_regions() -> Function:
        placement = _placement(function, unplaced.inputs, request)
        return retrace(partial(run_placed, placement, run_region=with_sites(run_region)), function.avals)

    def without_regions() -> Function:
        reasons = dict.fromkeys(function.calls, FAULT)
        return retrace(partial(run_placed, Placement(function, list(function.calls), reasons)), function.avals)

    placed = _surviving_compiler_faults(request.name, with_regions, fallback=without_regions)
    if why_idle := _why_idle(placed):
        return Placed(placed, why_idle)
    guarded = partial(with_guard, placed, function, unplaced.inputs, request, run_offloaded)
    return Placed(_surviving_compiler_faults(request.name, guarded, fallback=lambda: function), None)


def _surviving_compiler_faults(name: str, step: Callable[[], Function], fallback: Callable[[], Function]) -> Function:
    """What works in plain JAX must work through `offload`, so an exception of our own becomes a warning."""
    try:
        return step()
    except Exception as error:
        report_fault(name, error)
    return fallback()


def _why_idle(function: Function) -> str | None:
    left = list(_with_reasons(function))
    if any(call.op in DEVICE_CALLS for call, _ in left):
        return None
    if any(call.primitive is packed_product_p for call, _ in left):  # The CPU is the faster place for these.
        return None
    largest, reason = max(left, key=lambda pair: product_flop(pair[0]), default=(None, None))
    if not largest or not product_flop(largest):
        return "it has no matrix product"
    return f"its largest product, at {largest.location}, stays with XLA because {reason}"


def _with_reasons(function: Function, outer_reason: str | None = None) -> Iterator[tuple[Call, str | None]]:
    """Its calls, also those inside others, each with the reason why it stays with XLA."""
    for call in function.calls:
        reason = reason_of(call) or outer_reason
        yield call, reason
        for body in bodies(call):
            yield from _with_reasons(body, reason or f"it lies inside {call.op}, which offload does not open")


def _place_and_warn_if_idle(unplaced: Unplaced) -> Placed:
    """For the final placement. An earlier one may be idle only because a `vmap` has yet to multiply the sizes."""
    placed = place(unplaced)
    if placed.why_idle and not unplaced.request.left_out:
        message = f"ane.offload runs nothing of {unplaced.request.name!r} on the Neural Engine: {placed.why_idle}."
        warn_once(PlacementWarning(message))
    return placed


def _counting_outer_vmaps(unplaced: Unplaced, args: Sequence[Any]) -> Unplaced:
    """For a function that must be placed before the `vmap`s around it have reached it, as in `vmap(grad(fn))`."""
    copies = max(map(jax_internals.mapped_copies, args), default=1)
    return replace(unplaced, request=replace(unplaced.request, copies=copies))


def _run(*args: Any, unplaced: Unplaced) -> list[Any]:
    return evaluate(_place_and_warn_if_idle(unplaced).function, *args)


def _avals(*_: Any, unplaced: Unplaced) -> list[Any]:
    place(unplaced)  # So that a fault of the compiler is reported while tracing.
    return [y.aval for y in unplaced.function.outputs]


def _batch(size: int, args: list[Any], mapped: tuple[bool, ...], unplaced: Unplaced) -> tuple[list, list]:
    function, out_axes, captured = map_function(unplaced.function, mapped, size)
    inputs = unplaced.inputs + (Dependence(),) * len(captured)
    return offload_p.bind(*args, *captured, unplaced=Unplaced(function, inputs, unplaced.request)), out_axes


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], unplaced: Unplaced) -> tuple[list, list]:
    placed = _place_and_warn_if_idle(_counting_outer_vmaps(unplaced, primals))
    rule = plain_jvp if placed.why_idle else scheduled_jvp
    outputs, dots = rule(primals, tangents, placed.function)
    # Regions and guards hide their `stop_gradient`s.
    return outputs, with_symbolic_zeros(unplaced.function, perturbed_among(primals, tangents), outputs, dots)


# It lowers on any backend, since it may turn out to have no region.
offload_p: jax_internals.Primitive = define("ane_offload", _run, _avals, _batch, jvp=_jvp)

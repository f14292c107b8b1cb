"""Compares `offload` of a function with plain JAX on the user's own data, and finds the regions to blame."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ane.compiler.autodiff.kernel import Region
from jax_ane.compiler.jaxpr.bodies import nested_calls
from jax_ane.compiler.placement.partition import Request
from jax_ane.inspection.comparison import Comparison, Errors
from jax_ane.inspection.explain import explain
from jax_ane.tables import Report, Table
from jax_ane.transforms.api import offload_except, offload_request
from jax_ane.transforms.offloading import run_offloaded, run_regions_with
from jax_ane.transforms.placed import Site, on_device, with_sites
from jax_ane.transforms.tracing import Traced, trace_call

# The search stays this far inside the tolerance, since another batch or cotangent gives a somewhat different error.
_MARGIN = 0.8
_LEAVES_SHOWN = 5


class Culprit(NamedTuple):
    """A region that is to stay with XLA."""

    source: str  # The line of its first product.
    number: int  # Among the regions of that line, from 0. In a stack of layers it is the layer.
    error: float  # The function's error when this region and the earlier harmless ones are on the device.


@dataclass(frozen=True, repr=False)
class Audit(Report):
    """What `audit` found.

    Attributes:
      errors: the relative L2 error of each value and gradient on the device, by its path, without its `noise`.
      noise: the further error of a leaf that is no fault: values that rounding has moved across the corner of a ReLU or
        a maximum, a leaf that is truly zero, or a bfloat16 model's own rounding.
      not_compared: the gradients that plain JAX does not give, each with the reason.
      culprits: the regions to blame, each with the `source` line of its first product and its `number` among the
        regions of that line. There are none if the audit is `ok`.
      offloaded: `ane.offload(fn)` with just the culprits left on the CPU, or `fn` itself if that does not help.
      remaining_error: the worst error of `offloaded`.
      device_flop_share: the share of the forward FLOP that `offloaded` keeps on the device.
    """

    errors: dict[str, float]
    noise: dict[str, float]
    not_compared: dict[str, str]
    tolerance: float
    culprits: list[Culprit]
    offloaded: Callable[..., Any]
    remaining_error: float
    device_flop_share: float

    @property
    def error(self) -> float:
        """The worst of `errors`."""
        return max(self.errors.values())

    @property
    def ok(self) -> bool:
        """Whether every error is within the tolerance."""
        return self.error <= self.tolerance

    def __repr__(self) -> str:
        return str(self)

    def _tables(self) -> list[Table]:
        leaves = [(name, error, self.noise[name]) for name, error in self.errors.items()]
        leaves.sort(key=lambda leaf: (leaf[1] <= self.tolerance, -leaf[1] - leaf[2]))
        verdict = f"offload is {'within' if self.ok else 'NOT within'} {self.tolerance:g} of plain JAX"
        kept = [("share of the FLOP on the device", f"{self.device_flop_share:.0%}"), ("error", self.remaining_error)]
        return [
            Table(verdict, ("leaf", "error", "harmless noise"), leaves[:_LEAVES_SHOWN]),
            Table("Not compared", ("leaf", "reason"), list(self.not_compared.items())),
            Table("Regions to blame", ("source", "number", "error with it"), self.culprits),
            Table("`.offloaded`, which leaves any such regions to XLA", (), kept),
        ]


def audit(fn: Callable[..., Any], *args: Any, tolerance: float = 1e-2, **kwargs: Any) -> Audit:
    """Answers whether float16 is enough for `fn` on these arguments, and finds the regions to keep in float32 if not.

    `offload` would recompute inaccurate calls in float32 by itself, but that runs them twice. The audit sees the
    device's own results.

    It compares the floating results, and the gradients of all floating arguments for random cotangents, with plain
    JAX. If any is too far off, it finds the regions to blame by bisection, which takes two more compiles and a few runs
    for each of them. Nothing in the arguments is changed.

    Args:
      fn: the plain function of `(params, *inputs)`, as for `offload`.
      args: real weights and a real batch. Errors depend on the data.
      tolerance: the largest relative L2 error of any leaf.
    """
    if not tolerance > 0:
        raise ValueError(f"audit: tolerance must be above zero, not {tolerance!r}.")
    if not args:
        raise TypeError("audit: pass the weights by position, as in audit(fn, params, x).")
    request, traced = offload_request(fn), trace_call(fn, args, kwargs)
    request = replace(request, preferences=request.preferences._replace(checked=False))
    if any(call.op.startswith("ane_") for call in nested_calls(traced.function)):
        raise ValueError("audit: the function uses jax_ane already, so nothing plain is left to compare it with.")
    comparison = Comparison(traced, args, kwargs, _MARGIN * tolerance)
    for name, reason in comparison.not_compared.items():
        warnings.warn(f"ane.audit does not compare {name} of {request.name!r}, because {reason}.", stacklevel=2)

    def errors_without(sites: frozenset[Site]) -> Errors:
        without = replace(request, left_out=sites)
        return comparison.compile(lambda *arrays: run_offloaded(traced.function, traced.dependences, without, arrays))()

    errors = errors_without(frozenset())
    culprits = [] if errors.worst <= tolerance else _find_culprits(traced, request, comparison, _MARGIN * tolerance)
    blamed = frozenset(Site(culprit.source, culprit.number) for culprit in culprits)
    remaining = errors_without(blamed).worst if blamed else errors.worst
    report = partial(Audit, errors.harm, errors.noise, comparison.not_compared, tolerance, culprits)
    if remaining > tolerance:  # Even in float32, rewriting the idioms changes this function by that much.
        return report(fn, 0.0, 0.0)
    offloaded = offload_except(fn, blamed)
    return report(offloaded, remaining, explain(offloaded, *args, **kwargs).device_flop_share)


def _find_culprits(traced: Traced, request: Request, comparison: Comparison, limit: float) -> list[Culprit]:
    switches = _Switches()
    switchable = partial(run_regions_with, traced.function, traced.dependences, request, with_sites(switches.run))
    errors_now = comparison.compile(switchable)

    @cache
    def error_with(sites: frozenset[Site]) -> float:
        switches.on_device = sites
        return errors_now().worst

    error_with(frozenset())  # Tracing lists the sites.
    return list(_blame(switches.sites, set(), error_with, limit))


def _blame(
    suspects: Sequence[Site], cleared: set[Site], error_with: Callable[[frozenset[Site]], float], limit: float
) -> Iterator[Culprit]:
    """Bisects the suspects. Those that keep the error within `limit` are added to `cleared`, and the others yielded."""
    error = error_with(frozenset([*cleared, *suspects]))
    if error <= limit:
        cleared.update(suspects)
    elif len(suspects) == 1:
        yield Culprit(*suspects[0], error)
    elif suspects:
        middle = len(suspects) // 2
        yield from _blame(suspects[:middle], cleared, error_with, limit)
        yield from _blame(suspects[middle:], cleared, error_with, limit)


class _Switches:
    """Lets one executable run any choice of regions on the device."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.on_device = frozenset[Site]()

    def run(self, site: Site, region: Region, operands: list[Any]) -> list[Any]:
        self.sites.append(site)
        is_on = jax.pure_callback(lambda: np.bool_(site in self.on_device), jax.ShapeDtypeStruct((), bool))
        return jax.lax.cond(is_on, partial(on_device, region), lambda xs: region.function(*xs), operands)

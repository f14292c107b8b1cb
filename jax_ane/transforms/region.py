"""The primitive for a region: a part of a function that runs on the device, in one dispatch for each pass.

    y = region(w, x)    --vmap-->    y = region(w, xs), compiled for the whole batch
                        --grad-->    handle = stage(w)
                                     y, residuals = forward(w, x, handle)
                                     dx, a, b = backward(w, x, handle, residuals, dy)
                                     dw = weight_grad(a, b)

A region stays one primitive until it is differentiated, so that `vmap` reaches it first. Either transformation makes a
new kernel. If that does not compile, a region that `offload` chose goes back to XLA.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jax_ane import native
from jax_ane.compiler.autodiff.derived import CALL, PULL, PUSH, Derivative, derived_region
from jax_ane.compiler.autodiff.host_gradients import HostGradients
from jax_ane.compiler.autodiff.kernel import Kernel, Region, differentiate, primal
from jax_ane.compiler.ir.rates import rates_of
from jax_ane.compiler.jax_internals import ad, sharded_like
from jax_ane.compiler.jaxpr.bodies import nested_calls
from jax_ane.compiler.jaxpr.flatten import library_function
from jax_ane.compiler.jaxpr.function import Call, remember
from jax_ane.compiler.jaxpr.mapping import map_function
from jax_ane.compiler.jaxpr.traits import DERIVATIVE_RULES
from jax_ane.compiler.placement.balance import balanced
from jax_ane.transforms.calls.common import define_on_cpu
from jax_ane.transforms.calls.device import backward_p, forward_p, stage_weights
from jax_ane.transforms.calls.filter_grad import filter_grad
from jax_ane.transforms.calls.weight_grad import weight_grad
from jax_ane.transforms.compiling import compiled, why_not_compiled
from jax_ane.transforms.derivatives import Definitions, Passes, plain_jvp, two_pass_jvp
from jax_ane.transforms.reasons import left_to_xla
from jax_ane.transforms.shortcuts import perturbed_among


@remember
def _forward_pass(kernel: Kernel) -> Callable:
    """To JAX, its residuals are the arguments and the handles. `jit` lets layers with equal kernels share one trace."""

    def forward(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        weight_handles = stage_weights(kernel, args)
        *outputs, residuals_handle = forward_p.bind(*args, *weight_handles, kernel=kernel)
        return outputs, [*weight_handles, residuals_handle]

    traced_once = jax.jit(forward, inline=True)

    def with_residuals(args: Sequence[Any]) -> tuple[list[Any], Any]:
        outputs, handles = traced_once(args)
        return outputs, (args, handles)

    return with_residuals


def _host_product(a: Any, b: Any, factor: Any, call: Call) -> Any:
    a, b = sharded_like(a, None), sharded_like(b, None)
    if call.op == "conv_general_dilated":
        return filter_grad(a, b, factor, call)
    return weight_grad(a, b, factor, call.params["dimension_numbers"])


@remember
def _backward_pass(kernel: Kernel, host: HostGradients) -> Callable:
    def backward(residuals: tuple[list[Any], list[Any]], cotangents: list[Any]) -> list[Any]:
        (args, handles), count = residuals, len(kernel.is_dw_operand)
        # If the host has all the operands of the dW products already, and dx is not wanted, the device has no work.
        results = backward_p.bind(*args, *handles, *cotangents, kernel=kernel) if count else []
        factors = [factor if is_scaled else None for factor, is_scaled in zip(results[count:], kernel.is_dw_operand)]
        return host(args + cotangents, list(zip(results, factors)), _host_product)

    return jax.jit(backward, inline=True)


def _run(*args: Any, region: Region) -> list[Any]:
    return _forward_pass(primal(region))(args)[0]


def _avals(*_: Any, region: Region) -> list[Any]:
    return [y.aval for y in region.function.outputs]


def _why_back_to_xla(region: Region, make_kernel: Callable[[], Kernel], when: str) -> str | None:
    """None if the kernel compiles. Also None for a region of `ane.kernel`, whose call then raises the error."""
    return why_not_compiled(region.name, make_kernel, f"goes to XLA {when}") if region.is_optional else None


def _batch(size: int, args: list[Any], mapped: tuple[bool, ...], region: Region) -> tuple[list, list]:
    function, out_axes, _ = map_function(region.function, mapped, size)
    if size == 0:
        return function(*args), out_axes
    region = replace(region, function=function)
    if reason := _why_back_to_xla(region, lambda: primal(region), "under vmap"):
        with left_to_xla(reason):
            return function(*args), out_axes
    return region_p.bind(*args, region=region), out_axes


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], region: Region) -> tuple[list, list]:
    tangents = [ad.instantiate_zeros(dot) if i in region.carried else dot for i, dot in enumerate(tangents)]
    perturbed = perturbed_among(primals, tangents)
    if region.weight_grads == "auto":
        region = balanced(region, perturbed, compiled, rates_of(native.device().chip))
    if reason := _why_back_to_xla(region, lambda: differentiate(region, perturbed)[0], "when it is differentiated"):
        with left_to_xla(reason):
            return plain_jvp(primals, tangents, region.function)
    kernel, host = differentiate(region, perturbed)
    passes = Passes(_forward_pass(kernel), _backward_pass(kernel, host))
    call, push, pull = (partial(_run_derivative, region, perturbed, derivative) for derivative in (CALL, PUSH, PULL))
    if not any(map(_is_users_rule, nested_calls(region.function))):  # Then the region's own programs serve.
        call = partial(region_p.bind, region=region)
    return two_pass_jvp(primals, tangents, region.function, passes, Definitions(call, push, pull))


def _is_users_rule(call: Call) -> bool:
    return call.op in DERIVATIVE_RULES and not any(map(library_function, call.results))


def _run_derivative(region: Region, perturbed: tuple[bool, ...], derivative: Derivative, *args: Any) -> list[Any]:
    derived = lambda: derived_region(region, perturbed, derivative)
    if reason := why_not_compiled(region.name, lambda: primal(derived()), "goes to XLA for this derivative"):
        with left_to_xla(reason):
            return derivative.apply(region.function, perturbed, *args)
    return region_p.bind(*args, region=derived())


region_p = define_on_cpu("ane_kernel", _run, _avals, _batch, jvp=_jvp)

"""How a region behaves under JAX's transformations.

The region is one primitive until it is differentiated, so that `vmap` reaches it first and folds the mapped axis into
its tokens. Differentiation then replaces it by a `custom_vjp` over the device calls.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax

from jax_ane import _calls, _jax
from jax_ane.compiler.kernel import HostGradients, Kernel, Region, differentiate, map_function, primal


@partial(jax.jit, static_argnums=0, inline=True)
def _forward(kernel: Kernel, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the outputs, and the tickets of the weights and of the tape."""
    tickets = _calls.stage(kernel, args)
    *outputs, tape = _calls.forward_p.bind(*args, *tickets, kernel=kernel)
    return outputs, [*tickets, tape]


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _backward(kernel: Kernel, host: HostGradients, args: list[Any], tickets: list[Any], cotangents: list[Any]) -> list:
    count = len(kernel.is_tap)
    results = _calls.backward_p.bind(*args, *tickets, *cotangents, kernel=kernel) if count else []
    factors = [factor if is_tap else None for factor, is_tap in zip(results[count:], kernel.is_tap)]
    return host(args + cotangents, list(zip(results, factors)), _calls.weight_grad)


def _avals(*_: Any, region: Region) -> list[Any]:
    return [y.aval for y in region.function.outputs]


@lru_cache(maxsize=512)
def _map_region(region: Region, mapped: tuple[bool, ...], size: int) -> Region:
    return replace(region, function=map_function(region.function, mapped, size))


def _batch(size: int, args: list[Any], mapped: tuple[bool, ...], region: Region) -> tuple[list, list]:
    results = run_region(_map_region(region, mapped, size), args)
    return results, [0] * len(results)


region_p = _calls.define("ane_kernel", lambda *args, region: _forward(primal(region), args)[0], _avals, _batch)


def run_region(region: Region, args: Sequence[Any]) -> list[Any]:
    if any(0 in x.shape for x in region.function.outputs):
        return region.function(*args)
    _calls.compiled(primal(region))  # Whatever cannot be lowered is reported while tracing.
    return region_p.bind(*args, region=region)


# The identity on tangents. Reverse mode transposes it away, so only forward mode ever evaluates it.
tangent_p = _jax.Primitive("ane_tangent")
tangent_p.def_abstract_eval(lambda x: x)
tangent_p.def_impl(_calls.only_reverse_mode)
_jax.mlir.register_lowering(tangent_p, _calls.only_reverse_mode)
_jax.ad.deflinear2(tangent_p, lambda cotangent, _: [cotangent])
_jax.batching.fancy_primitive_batchers[tangent_p] = _calls.only_reverse_mode


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], region: Region) -> tuple[list[Any], list[Any]]:
    perturbed = tuple(x.is_float and type(t) is not _jax.ad.Zero for x, t in zip(region.function.inputs, tangents))
    kernel, host = differentiate(region, perturbed)
    floating = [y.is_float for y in region.function.outputs]

    def forward(changing: list[Any], fixed: list[Any]) -> tuple[list[Any], Any]:
        sources = iter(fixed), iter(changing)
        args = [next(sources[p]) for p in perturbed]
        outputs, tickets = _forward(kernel, args)
        return outputs, (args, tickets)

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[list[Any], None]:
        return _backward(kernel, host, *residuals, [c for c, f in zip(cotangents, floating) if f]), None

    call = jax.custom_vjp(lambda changing, fixed: forward(changing, fixed)[0])
    call.defvjp(forward, backward)
    changing, fixed = ([x for x, p in zip(primals, perturbed) if p == wanted] for wanted in (True, False))
    dots = [tangent_p.bind(t) for t, p in zip(tangents, perturbed) if p]
    outputs, dots = jax.jvp(lambda changing: call(changing, fixed), (changing,), (dots,))
    zero = lambda y: _jax.ad.Zero(jax.typeof(y).to_tangent_aval())
    return outputs, [dot if f else zero(y) for y, dot, f in zip(outputs, dots, floating)]


_jax.ad.primitive_jvps[region_p] = _jvp

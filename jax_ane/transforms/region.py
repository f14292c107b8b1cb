"""How a region behaves under JAX's transformations.

The region is one primitive until it is differentiated, so that `vmap` reaches it first and folds the mapped axis into
its tokens. Differentiation then replaces it by a `custom_vjp` over the device calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_ane.compiler import jax_internals
from jax_ane.compiler.frontend.kernel import HostGradients, Kernel, Region, differentiate, map_function, primal
from jax_ane.transforms import calls


@partial(jax.jit, static_argnums=0, inline=True)
def _forward(kernel: Kernel, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the outputs, and the tickets of the weights and of the tape."""
    tickets = calls.stage(kernel, args)
    *outputs, tape = calls.forward_p.bind(*args, *tickets, kernel=kernel)
    return outputs, [*tickets, tape]


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _backward(kernel: Kernel, host: HostGradients, args: list[Any], tickets: list[Any], cotangents: list[Any]) -> list:
    count = len(kernel.is_tap)
    results = calls.backward_p.bind(*args, *tickets, *cotangents, kernel=kernel) if count else []
    factors = [factor if is_tap else None for factor, is_tap in zip(results[count:], kernel.is_tap)]
    return host(args + cotangents, list(zip(results, factors)), calls.weight_grad)


def _avals(*_: Any, region: Region) -> list[Any]:
    return [y.aval for y in region.function.outputs]


def _batch(size: int, args: list[Any], mapped: tuple[bool, ...], region: Region) -> tuple[list, list]:
    region = replace(region, function=map_function(region.function, mapped, size))
    results = region_p.bind(*args, region=region) if size else region.function(*args)
    return results, [0] * len(results)


region_p = calls.define("ane_kernel", lambda *args, region: _forward(primal(region), args)[0], _avals, _batch)


# The identity on tangents. Reverse mode transposes it away, so only forward mode ever evaluates it.
tangent_p = jax_internals.Primitive("ane_tangent")
tangent_p.def_abstract_eval(lambda x: x)
tangent_p.def_impl(calls.only_reverse_mode)
jax_internals.mlir.register_lowering(tangent_p, calls.only_reverse_mode)
jax_internals.ad.deflinear2(tangent_p, lambda cotangent, _: [cotangent])
jax_internals.batching.fancy_primitive_batchers[tangent_p] = calls.only_reverse_mode


def reverse_mode_rule(passes: Callable[..., tuple[Callable, Callable]]) -> Callable:
    """Makes a primitive's JVP rule out of a `custom_vjp` over just the arguments that are being differentiated.

    `passes(perturbed, **params)` returns `forward(args) -> (outputs, residuals)` and
    `backward(residuals, cotangents of the floating outputs) -> gradients of the perturbed arguments`.
    """
    is_floating = lambda x: jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
        perturbed = tuple(is_floating(x) and type(t) is not jax_internals.ad.Zero for x, t in zip(primals, tangents))
        forward, backward = passes(perturbed, **params)

        def merged(changing: list[Any], fixed: list[Any]) -> tuple[list[Any], Any]:
            sources = iter(fixed), iter(changing)
            return forward([next(sources[p]) for p in perturbed])

        call = jax.custom_vjp(lambda changing, fixed: merged(changing, fixed)[0])
        call.defvjp(merged, lambda saved, cts: (list(backward(saved, list(filter(is_floating, cts)))), None))
        changing, fixed = ([x for x, p in zip(primals, perturbed) if p == wanted] for wanted in (True, False))
        dots = [tangent_p.bind(t) for t, p in zip(tangents, perturbed) if p]
        outputs, dots = jax.jvp(lambda changing: call(changing, fixed), (changing,), (dots,))
        zero = lambda y: jax_internals.ad.Zero(jax.typeof(y).to_tangent_aval())
        return outputs, [dot if is_floating(y) else zero(y) for y, dot in zip(outputs, dots)]

    return rule


def _region_passes(perturbed: tuple[bool, ...], region: Region) -> tuple[Callable, Callable]:
    kernel, host = differentiate(region, perturbed)

    def forward(args: list[Any]) -> tuple[list[Any], Any]:
        outputs, tickets = _forward(kernel, args)
        return outputs, (args, tickets)

    return forward, lambda saved, cotangents: _backward(kernel, host, *saved, cotangents)


jax_internals.ad.primitive_jvps[region_p] = reverse_mode_rule(_region_passes)

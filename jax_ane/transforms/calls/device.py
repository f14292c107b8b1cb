"""The three custom calls that run a kernel on the device.

    w_handle            = stage(w)                                   # converts w to float16, in a surface
    y, residuals_handle = forward(w, x, w_handle)
    dx, dw_operands     = backward(w, x, w_handle, residuals_handle, dy)

XLA cannot hold a surface. So the runtime keeps staged weights and residuals in a cache, and XLA passes around a
*handle*: two uint32 that name the entry. Every call also receives the arrays that its entries were made from. If an
entry has been evicted, the call makes it again, to the same bits, so the calls are pure.
"""

import enum
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane.compiler import jax_internals
from jax_ane.compiler.autodiff.kernel import Kernel
from jax_ane.compiler.jaxpr.function import remember
from jax_ane.compiler.jaxpr.mapping import map_function
from jax_ane.native import settings
from jax_ane.transforms.calls.common import aval_like, custom_call, define_on_cpu, map_in_loop, with_mapped_axis
from jax_ane.transforms.compiling import compiled, why_not_compiled

_HANDLE = jax.ShapeDtypeStruct((2,), jnp.uint32)
NULL_HANDLE = np.zeros(2, np.uint32)
# Like the null handle, but the backward call does not count making the residuals again as a cache miss.
_NOT_SAVED_HANDLE = np.array([1, 0], np.uint32)  # kResidualsNotSaved in cc/runtime/calls/calls.h.
_STAGED_DTYPES = (jnp.float32, jnp.float16, jnp.bfloat16, jnp.bool_, jnp.uint8)  # uint8 holds quantized weights.


class Residuals(enum.Enum):
    """Whether a forward call saves its residuals. If it does not, the backward call first runs the forward program."""

    SAVED = enum.auto()
    # The call belongs to the first evaluation of a `jax.checkpoint`.
    DISCARDED = enum.auto()
    # The call belongs to the rematerialization of a `jax.checkpoint`. XLA is free to run that long before the backward
    # calls, so it saves nothing either. schedule/remat.py moves it next to them, and changes this to SAVED.
    REMATERIALIZED = enum.auto()


class Operands(NamedTuple):
    """The flat operands of `forward_p` or `backward_p`, or anything that is given for each of them, in groups."""

    inputs: list[Any]  # The region's, weights among them.
    weight_handles: dict[int, Any]  # By the weight's index among the inputs.
    residuals_handle: list[Any]  # One for `backward_p`, and none for `forward_p`.
    cotangents: list[Any]

    @classmethod
    def of(cls, flat: Sequence[Any], kernel: Kernel) -> Self:
        inputs, rest = list(flat[: len(kernel.is_weight)]), list(flat[len(kernel.is_weight) :])
        weights = _weight_indices(kernel)
        backward_only = rest[len(weights) :]
        return cls(inputs, dict(zip(weights, rest)), backward_only[:1], backward_only[1:])

    def flat(self) -> list[Any]:
        return [*self.inputs, *self.weight_handles.values(), *self.residuals_handle, *self.cotangents]

    def with_handles(self, handle: Any) -> Self:
        """With `handle` in the place of every handle."""
        weight_handles = dict.fromkeys(self.weight_handles, handle)
        return self._replace(weight_handles=weight_handles, residuals_handle=[handle] * len(self.residuals_handle))


def _weight_indices(kernel: Kernel) -> list[int]:
    return [i for i, is_weight in enumerate(kernel.is_weight) if is_weight]


def _stageable(x: Any) -> Any:
    return x if x.dtype in _STAGED_DTYPES else x.astype(jnp.float32)


# Staging


def _stage(w: Any, layout: str | None) -> list[Any]:
    return [custom_call("jax_ane_stage", _HANDLE, [_stageable(w)], layout=layout) if layout else NULL_HANDLE]


# Operand: a weight. Result: its handle. With `layout=None` it stages nothing, and leaves that to the forward call.
stage_p = define_on_cpu(
    "ane_stage",
    _stage,
    lambda w, layout: [aval_like(w, _HANDLE.shape, _HANDLE.dtype)],
    # A weight that is mapped has another layout, so the forward call stages it.
    lambda size, args, mapped, layout: ([NULL_HANDLE], [None]),
)

# Under `jax.checkpoint` each call stages its own weights, so that their surfaces last no longer than the call.
jax_internals.register_checkpoint_rule(stage_p, lambda _: ({"layout": None},) * 2)


# `stage_p` leaves a quantized weight to its calls. This one stages it for a single call: see schedule/widening.py.
# Operands: the weight, and a handle whose buffer the result takes.
widen_p = define_on_cpu(
    "ane_widen",
    lambda w, room, layout: [custom_call("jax_ane_stage", _HANDLE, [w, room], {1: 0}, layout=layout)],
    lambda w, room, layout: [room],
    lambda size, args, mapped, layout: ([NULL_HANDLE], [None]),
)


def stage_weights(kernel: Kernel, inputs: Sequence[Any]) -> list[Any]:
    """Returns a handle for each weight among the inputs. It is null for one that the program does not read."""
    layouts = compiled(kernel).layouts
    return [
        stage_p.bind(inputs[i], layout=layouts[i])[0] if i in layouts else NULL_HANDLE for i in _weight_indices(kernel)
    ]


# vmap of the forward and backward calls


@remember
def _mapped_kernel(kernel: Kernel, mapped: tuple[bool, ...], size: int) -> Kernel:
    """The kernel with the mapped axis inside it. All cotangents count as mapped, so both calls get the same kernel."""
    num_inputs = len(kernel.is_weight)
    mapped = mapped[:num_inputs] + (True,) * (len(kernel.function.inputs) - num_inputs)
    return replace(kernel, function=map_function(kernel.function, mapped, size, every_output=True).function)


def _can_map(kernel: Kernel, mapped: tuple[bool, ...], size: int) -> bool:
    make_kernel = partial(_mapped_kernel, kernel, mapped, size)
    return not why_not_compiled(kernel.name, make_kernel, "goes through vmap one element at a time")


def _without_mapped_handles(
    args: list[Any], mapped: tuple[bool, ...], kernel: Kernel
) -> tuple[list[Any], tuple[bool, ...]]:
    """Replaces mapped handles by null ones, so that the call stages its weights and computes its residuals itself.

    They arise from `vmap` of a `cond`, which runs both branches and selects among their results, handles included.
    """
    is_handle = Operands.of([False] * len(args), kernel).with_handles(True).flat()
    args = [NULL_HANDLE if handle and is_mapped else x for x, handle, is_mapped in zip(args, is_handle, mapped)]
    return args, tuple(is_mapped and not handle for handle, is_mapped in zip(is_handle, mapped))


# The forward call


def _forward_operands(kernel: Kernel, operands: Operands) -> list[Any]:
    """In the order of the handlers. The backward call's operands begin with these too."""
    program = compiled(kernel).programs[0]
    arrays = [_stageable(operands.inputs[i]) for i in program.operands + program.weights]
    return arrays + [operands.weight_handles[i] for i in program.weights]


def _call_kernel(target: str, types: list[Any], operands: list[Any], kernel: Kernel, num_programs: int) -> list[Any]:
    """The plan and the MIL are constant operands, which XLA stores once. It would copy attributes for every call."""
    result = compiled(kernel)
    texts = result.plan, *(program.mil for program in result.programs[:num_programs])
    return custom_call(
        target,
        types,
        [*(np.frombuffer(text.encode(), np.uint8) for text in texts), *operands],
        key=result.key,
        name=kernel.name,
        source=kernel.function.source,
        checked=kernel.preferences.checked,
        returned=kernel.is_returned,
    )


def _forward(*args: Any, kernel: Kernel, residuals: Residuals = Residuals.SAVED) -> list[Any]:
    saves_residuals = bool(kernel.is_dw_operand) and residuals is Residuals.SAVED
    outputs = kernel.function.outputs[: kernel.num_outputs]
    types = [jax.ShapeDtypeStruct(y.shape, jnp.float32) for y in outputs] + [_HANDLE] * saves_residuals
    operands = _forward_operands(kernel, Operands.of(args, kernel))
    results = _call_kernel("jax_ane_forward", types, operands, kernel, num_programs=1)
    if saves_residuals:
        handle = results[-1]
    else:
        handle = jnp.asarray(NULL_HANDLE if residuals is Residuals.SAVED else _NOT_SAVED_HANDLE)
    return [x.astype(y.aval.dtype) for x, y in zip(results, outputs)] + [handle]


def _forward_avals(*_: Any, kernel: Kernel, **__: Any) -> list[Any]:
    compiled(kernel)  # So that a kernel which does not compile is reported while tracing.
    avals = [y.aval for y in kernel.function.outputs[: kernel.num_outputs]]
    return [*avals, aval_like(avals[0], _HANDLE.shape, _HANDLE.dtype)]


def _batch_forward(
    size: int, args: list[Any], mapped: tuple[bool, ...], kernel: Kernel, **params: Any
) -> tuple[list, list]:
    args, mapped = _without_mapped_handles(args, mapped, kernel)
    out_axes = [0] * kernel.num_outputs + [None]
    if _can_map(kernel, mapped, size):
        return forward_p.bind(*args, kernel=_mapped_kernel(kernel, mapped, size), **params), out_axes
    outputs_only = lambda *row: forward_p.bind(*row, kernel=kernel.forward_only())[:-1]
    return [*map_in_loop(outputs_only, args, mapped), NULL_HANDLE], out_axes


def _forward_dce(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    """If no backward call reads the residuals, the call switches to a program that computes none."""
    if not any(used):
        return [False] * len(eqn.invars), None
    # Both evaluations of a checkpoint keep the same program, so that they give the same bits.
    if used[-1] or "residuals" in eqn.params:
        return [True] * len(eqn.invars), eqn
    return [True] * len(eqn.invars), eqn.replace(params=eqn.params | {"kernel": eqn.params["kernel"].forward_only()})


def _forward_under_checkpoint(params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first evaluation of an inner checkpoint still discards its residuals when an outer one rematerializes it."""
    second = Residuals.DISCARDED if params.get("residuals") is Residuals.DISCARDED else Residuals.REMATERIALIZED
    return params | {"residuals": Residuals.DISCARDED}, params | {"residuals": second}


# Operands: see `Operands`. Results: the region's outputs, and the handle of the residuals.
forward_p = define_on_cpu("ane_forward", _forward, _forward_avals, _batch_forward)
jax_internals.register_dce_rule(forward_p, _forward_dce)
jax_internals.register_checkpoint_rule(forward_p, _forward_under_checkpoint)


# The backward call


def _backward(*args: Any, kernel: Kernel) -> list[Any]:
    given, program = Operands.of(args, kernel), compiled(kernel).programs[1]
    kernel_inputs = given.inputs + given.cotangents
    operands = _forward_operands(kernel, given) + given.residuals_handle
    operands += [_stageable(kernel_inputs[i]) for i in program.operands]
    count = len(kernel.is_dw_operand)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in _backward_avals(kernel=kernel)[:count]]
    types.append(jax.ShapeDtypeStruct((count,), jnp.float32))  # The factors.
    *results, factors = _call_kernel("jax_ane_backward", types, operands, kernel, num_programs=2)
    return [*results, *jnp.unstack(factors)]


def _backward_avals(*_: Any, kernel: Kernel) -> list[Any]:
    avals = [y.aval for y in kernel.function.outputs[kernel.num_outputs :]]
    dw_operand_dtype = jnp.float32 if settings.in_float32() else jnp.float16
    dtypes = [dw_operand_dtype if is_dw_operand else jnp.float32 for is_dw_operand in kernel.is_dw_operand]
    results = [aval_like(x, x.shape, dtype) for x, dtype in zip(avals, dtypes)]
    return results + [aval_like(x, (), jnp.float32) for x in avals]


def _batch_backward(size: int, args: list[Any], mapped: tuple[bool, ...], kernel: Kernel) -> tuple[list, list]:
    args, mapped = _without_mapped_handles(args, mapped, kernel)
    count = len(kernel.is_dw_operand)
    if not _can_map(kernel, mapped, size):
        return map_in_loop(partial(backward_p.bind, kernel=kernel), args, mapped), [0] * 2 * count
    given, is_mapped = Operands.of(args, kernel), Operands.of(mapped, kernel)
    cotangents = [with_mapped_axis(x, m, size) for x, m in zip(given.cotangents, is_mapped.cotangents)]
    operands = given._replace(cotangents=cotangents).flat()
    return backward_p.bind(*operands, kernel=_mapped_kernel(kernel, mapped, size)), [0] * count + [None] * count


# Operands: see `Operands`. Results: the kernel's backward results, and then a scalar factor for each. A gradient comes
# in float32. A dW operand stays in float16 as the device left it, and its value is the array times its factor.
# But see `host_gradients.in_float32` for a negative factor.
backward_p = define_on_cpu("ane_backward", _backward, _backward_avals, _batch_backward)

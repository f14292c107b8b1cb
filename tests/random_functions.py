"""Seeded random functions of (params, x), for property tests of the compiler."""

import math

import jax
import jax.numpy as jnp
import numpy as np

SIZES = (1, 2, 3, 5, 8, 17, 33)


def _product(rng, x, weight):
    axis, size = int(rng.integers(x.ndim)), int(rng.choice(SIZES[2:]))
    scale = x.shape[axis] ** -0.5
    if rng.random() < 0.5:
        return jnp.tensordot(x, weight((x.shape[axis], size), scale), (axis, 0))
    return jnp.tensordot(weight((size, x.shape[axis]), scale), x, (1, axis))


def _self_product(rng, x, weight):
    names = "abcdef"[: x.ndim]
    summed, free = rng.permutation(list(names))[:2]
    result = rng.permutation([*names.replace(summed, ""), "z"])
    return jnp.einsum(f"{names},{names.replace(free, 'z')}->{''.join(result)}", x, jnp.tanh(x))


def _regroup(rng, x, weight):
    divisors = [n for n in range(1, x.size + 1) if x.size % n == 0]
    first = int(rng.choice(divisors))
    second = math.gcd(int(rng.choice(divisors)), x.size // first)
    return x.reshape(first, second, -1)


def _slice(rng, x, weight):
    axis = int(rng.integers(x.ndim))
    return jax.lax.slice_in_dim(x, int(rng.integers(x.shape[axis] // 2 + 1)), None, int(rng.integers(1, 3)), axis)


def _broadcast_weight(rng, x, weight):
    w = weight(tuple(n if rng.random() < 0.5 else 1 for n in x.shape), 0.3)
    return x + w if rng.random() < 0.5 else x * (1 + w)


def _longest(x):
    return int(np.argmax(x.shape))


SUPPORTED = [
    _product,
    _product,
    _self_product,
    _regroup,
    _slice,
    _broadcast_weight,
    lambda rng, x, _: x.transpose(rng.permutation(x.ndim).tolist()),
    lambda rng, x, _: jnp.concatenate([x, 0.5 * x * x], int(rng.integers(x.ndim))),
    lambda rng, x, _: jnp.repeat(x, 2, int(rng.integers(x.ndim))),
    lambda rng, x, _: x + 0.5 * x.mean(int(rng.integers(x.ndim)), keepdims=True),
    lambda rng, x, _: jnp.where(rng.random(x.shape[-2:]) < 0.7, x, 0.25),
    lambda rng, x, _: x * jax.nn.softmax(x, int(rng.integers(x.ndim))),
    lambda rng, x, _: x * jax.lax.rsqrt(jnp.mean(x * x, _longest(x), keepdims=True) + 0.1),
    lambda rng, x, _: x + jax.nn.silu(x),
    lambda rng, x, _: x + jax.nn.gelu(x),
    lambda rng, x, _: x / jnp.sqrt(4 + x * x),
]

UNSUPPORTED = [
    lambda rng, x, _: x + 0.3 * jnp.sin(x),
    lambda rng, x, _: jnp.cumsum(x, int(rng.integers(x.ndim))) / 2,
    lambda rng, x, _: x[rng.integers(x.shape[0], size=4)],
    lambda rng, x, _: jnp.flip(x, -1),
    lambda rng, x, _: x * jax.random.bernoulli(jax.random.key(int(rng.integers(9))), 0.8, x.shape),
]


def random_function(seed, operations, length=7, sizes=SIZES):
    """Returns the function and its arguments."""
    setup = np.random.default_rng([seed, 0])
    x = setup.standard_normal([*setup.choice(sizes, setup.integers(1, 3)), setup.choice(sizes[2:])], np.float32)

    def build(weight, x):
        rng = np.random.default_rng([seed, 1])
        x = _product(rng, x, weight)
        for index in rng.integers(len(operations), size=length):
            if x.size < 5000 and (x.size < 500 or operations[index] is not _self_product):
                x = operations[index](rng, x, weight)
        return x

    params = []

    def create(shape, scale):
        params.append(setup.standard_normal(shape, np.float32) * np.float32(scale))
        return params[-1]

    jax.eval_shape(lambda x: build(create, x), x)

    def fn(params, x):
        remaining = iter(params)
        return build(lambda *_: next(remaining), x)

    return fn, (params, x)

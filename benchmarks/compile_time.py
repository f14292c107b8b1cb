"""How the cost of tracing and compiling grows, beside plain JAX's.

    python benchmarks/compile_time.py blocks 50 100
    python benchmarks/compile_time.py transformer 25 50
    python benchmarks/compile_time.py shapes 250

`blocks` and `transformer` compile the gradient of an unrolled model at each depth, each in a process of its own, and
print CPU-seconds and peak memory. `shapes` runs one small function at many shapes, and prints the memory in use.
"""

import argparse
import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from peak import peak_gb

import jax_ane as ane

TOKENS, WIDTH, HEADS = 128, 256, 4


def block(p, x):
    return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"]


def layer(p, x):
    q, k, v = ((jax.nn.standardize(x) @ p[name]).reshape(len(x), HEADS, -1) for name in "qkv")
    return block(p, x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["o"])


BLOCK = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
MODELS = {"blocks": (block, BLOCK), "transformer": (layer, BLOCK | dict.fromkeys("qkvo", (WIDTH, WIDTH)))}


def compile_gradient(model, depth, offloaded):
    """Returns the CPU-seconds of tracing and compiling, and the process's peak memory in GB."""
    step, shapes = MODELS[model]

    def loss(params, x):
        for p in params:
            x = step(p, x)
        return jnp.mean(x * x)

    array = lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    params = [{name: array(shape) for name, shape in shapes.items()}] * depth
    gradient = jax.jit(jax.grad(ane.offload(loss) if offloaded else loss))
    start = time.process_time()
    gradient.lower(params, array((TOKENS, WIDTH))).compile()
    return time.process_time() - start, peak_gb()


def compare(model, depths):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for depth in depths:
            plain, ours = (fresh.submit(compile_gradient, model, depth, way).result() for way in (False, True))
            print(
                f"{model} x {depth}: plain {plain[0]:.1f} s, {plain[1]:.2f} GB; "
                f"offloaded {ours[0]:.1f} s, {ours[1]:.2f} GB; {ours[0] / plain[0]:.2f} times as long",
                flush=True,
            )


def try_shapes(count):
    """As a notebook does, which keeps none of its jitted functions."""
    params = {"up": np.full((32, 64), 0.1, np.float32), "down": np.full((64, 32), 0.1, np.float32)}
    for tried in range(1, count + 1):
        gradient = jax.jit(jax.grad(ane.offload(lambda p, x: block(p, x).sum())))
        jax.block_until_ready(gradient(params, np.eye(tried + 8, 32, dtype=np.float32)))
        if tried % 25 == 0:
            gc.collect()
            print(f"{tried} shapes: {psutil.Process().memory_info().rss / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=[*MODELS, "shapes"])
    parser.add_argument("sizes", type=int, nargs="+")
    options = parser.parse_args()
    if options.what == "shapes":
        try_shapes(max(options.sizes))
    else:
        compare(options.what, options.sizes)

"""JAX's kernels through the runtime, the Apple driver and the stand-in for Apple's libraries."""

import numpy as np
import pytest
import standin

TRAIN = """
import os

import jax
import jax.numpy as jnp
import numpy as np
import standin

import jax_ane as ane

def block(params, x):
    return (jax.nn.silu(x @ params["up"]) * params["gain"]) @ params["down"]

def loss(params, x):
    return jnp.sum(ane.matmul(ane.kernel(block)(params, x), params["head"]) ** 2)

random = np.random.default_rng(0)
shapes = {"up": (33, 50), "gain": (50,), "down": (50, 31), "head": (31, 7)}
params = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
x = random.normal(size=(3, 5, 33)).astype(np.float32)

dx = jax.block_until_ready(jax.jit(jax.grad(loss, 1))(params, x))
assert standin.counts()["sgemm_calls"] == 0, "frozen weights need no dW"
value, grads = jax.jit(jax.value_and_grad(loss))(params, x)
np.savez(os.environ["JAX_ANE_DEVICE"], value=value, dx=dx, **grads)
print(ane.stats().dispatches + ane.stats().probes, ane.stats().fallbacks)
"""


@pytest.fixture
def mac(tmp_path):
    return standin.Mac(tmp_path)


def test_kernels_give_the_emulators_results_and_dw_reaches_accelerate(mac):
    counts = mac.run(TRAIN)
    assert mac.last.stdout.split() == [str(counts["evaluations"]), "0"]
    assert counts["evaluations"] >= 8 and counts["unloads"] == counts["compiles"] >= 4
    assert counts["sgemm_flops"] >= 2 * 15 * (33 * 50 + 50 * 31 + 31 * 7)

    emulator = {"JAX_ANE_DEVICE": "emulator", "JAX_ANE_CHIP": standin.CHIP}
    assert mac.run(TRAIN, env=emulator)["evaluations"] == 0
    found, expected = (np.load(mac.folder / f"{device}.npz") for device in ("ane", "emulator"))
    for name in expected:
        assert np.all(np.isfinite(expected[name])) and np.any(expected[name])
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def test_an_error_reaches_python_with_its_text_and_the_next_call_works(mac):
    mac.run(
        """
        import jax
        import numpy as np
        import pytest
        import standin

        import jax_ane as ane

        x, w = np.ones((4, 32), np.float32), np.ones((32, 8), np.float32)
        step = jax.jit(ane.matmul)
        for fault, text in [
            ("fail_compile", r"Apple M4 Pro.*compiler Code 1.*ANECCompile\\(\\) FAILED"),
            ("fail_evaluate", "status=0x9"),
            ("raise_evaluate", "NSInternalInconsistencyException"),
        ]:
            standin.configure(**{fault: "1-"})
            with pytest.raises(jax.errors.JaxRuntimeError, match=text):
                step(x, w).block_until_ready()
            standin.configure(**{fault: None})
            np.testing.assert_array_equal(step(x, w), x @ w)
        """
    )

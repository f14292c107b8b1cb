"""Random programs give what plain JAX gives, and the fuzzer notices when they do not."""

import os
import subprocess
import sys
import warnings

import jax
import pytest

import jax_ane as ane
from fuzz.generate import random_program
from fuzz.judge import judge, shrink
from jax_ane.native import settings

_RUN_SEEDS, _SLOW_SEEDS, _TRACED_SEEDS = range(8), range(8, 16), range(16, 40)

# The cause of each, by its seed and whether the device computes in float32.
_KNOWN_FAILURES = {
    (621, False): "A finite difference inside a kernel fits no scaling. It gets its right result from the CPU.",
    (699, False): "A finite difference's gradient is 1.2% off, which is too little to be recomputed.",
    (1168, False): "A finite difference's gradient is 1.3% off, which is too little to be recomputed.",
    (1398, False): "What follows a finite difference fits no scaling. It gets its right result from the CPU.",
}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        run = not metafunc.config.getoption("fuzz_trace_only", False)
        if wanted := metafunc.config.getoption("fuzz", None):
            cases = [_case(seed, run) for seed in range(*map(int, wanted.split(":")))]
        else:
            cases = [_case(seed, run) for seed in _RUN_SEEDS] + [_case(seed, False) for seed in _TRACED_SEEDS]
            cases += [_case(seed, run, pytest.mark.slow) for seed in _SLOW_SEEDS]
            cases += [_case(seed, run, pytest.mark.slow) for seed, in_float32 in _KNOWN_FAILURES if not in_float32]
        metafunc.parametrize(("seed", "run"), cases)


def _case(seed, run, *marks):
    """A known failure that passes is an error, so that the table stays true. A real engine rounds in its own way."""
    if reason := _KNOWN_FAILURES.get((seed, settings.in_float32())):
        marks += (pytest.mark.xfail(reason=reason, strict=run and sys.platform != "darwin"),)
    return pytest.param(seed, run, marks=marks)


def test_a_random_program_matches_jax(seed, run, pytestconfig):
    if seed % 100 == 99:
        jax.clear_caches()  # Thousands of executables would use up the process's memory maps.
    program = random_program(seed)
    if failure := judge(program, run):
        is_known = (seed, settings.in_float32()) in _KNOWN_FAILURES
        if not is_known and not pytestconfig.getoption("fuzz_no_shrink", False):
            program, failure = shrink(program, failure, run)
        message = f"{failure.kind}, with --fuzz {seed}:{seed + 1}\n{failure.details}\n\n{program.source}"
        pytest.fail(message, pytrace=False)


@pytest.mark.slow
def test_without_rounding_the_compiler_changes_nothing():
    command = [sys.executable, "-m", "pytest", "-qp", "no:cacheprovider", __file__, "-k", "matches_jax", "--fuzz", "12"]
    done = subprocess.run(command, env=os.environ | {"JAX_ANE_ARITHMETIC": "float32"}, capture_output=True, text=True)
    assert done.returncode == 0 and "12 passed" in done.stdout, done.stdout


def _break_transforms(monkeypatch, fault):
    """Replaces `offload` and `kernel` by plain JAX, with `fault` applied to the last result."""

    def transform(fn, weight_grads):
        def placed(*args, **kwargs):
            *others, last = fn(*args, **kwargs)
            return [*others, fault(last)]

        return placed

    monkeypatch.setattr(ane, "offload", transform)
    monkeypatch.setattr(ane, "kernel", transform)


def test_a_wrong_gradient_is_noticed(monkeypatch):
    _break_transforms(monkeypatch, lambda y: 1.05 * y - 0.05 * jax.lax.stop_gradient(y))
    failure = judge(random_program(0))
    assert failure.kind == "other values"
    assert "gradients" in failure.details and "values" not in failure.details


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda y: {}[0], "KeyError in <lambda>"),
        (lambda y: warnings.warn("a fault", stacklevel=1) or y, "UserWarning in <lambda>"),
        (lambda y: y[None], "other types"),
    ],
    ids=["crash", "warning", "shape"],
)
def test_a_fault_is_noticed_and_shrunk(monkeypatch, fault, kind):
    _break_transforms(monkeypatch, fault)
    program = random_program(0)
    simpler, failure = shrink(program, judge(program, run=False), run=False)
    assert failure.kind == kind
    assert len(simpler.statements) <= 1 < len(program.statements)

import importlib.metadata
import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Property tests draw the same cases on every run, and compiling makes their timing meaningless.
hypothesis.settings.register_profile("jax_ane", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("jax_ane")

# Verdicts and failed programs stay out of the user's own cache. Test modules read this as they are imported.
_CACHE = tempfile.TemporaryDirectory(prefix="jax_ane-tests-")
os.environ["JAX_ANE_CACHE_DIR"] = _CACHE.name

# Workers and subprocesses inherit one cache of XLA's executables, which halves the cost of a short `jax-ane train`.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(_CACHE.name, "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

# The tests' time goes into compiling small XLA programs, not into running them. Without optimization that takes a third
# as long. Later versions of XLA abort on the second flag.
_QUICK_COMPILES = ["--xla_backend_optimization_level=0"]
_QUICK_COMPILES += ["--xla_cpu_use_fusion_emitters=false"] * (importlib.metadata.version("jaxlib") == "0.10.2")
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_COMPILES))

# A fault of the compiler's own is an error in subprocesses too, as pyproject.toml makes it here.
os.environ["PYTHONWARNINGS"] = "error:jax_ane's compiler failed"

# A shell's background jobs ignore Ctrl-C, and would pass that on to the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Returns a function that finds a public data file kept beside the checkout, or skips the test."""

    def find(name):
        path = _SHARED_DATA / name
        if not path.exists():
            pytest.skip(f"needs ../shared/data/{name}, which is not part of the repository")
        return path

    return find


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every oracle, so a test that cannot import one has failed."""
    report = yield
    if os.environ.get("CI") and report.skipped and "could not import" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.fixture(scope="session")
def from_hub():
    """Returns a function that calls `load(name, ...)` for a model on the hub, or skips the test."""

    def fetch(load, name, *args):
        try:
            return load(name, *args)
        except FileNotFoundError as error:
            pytest.skip(f"the model hub cannot be reached: {error}")

    return fetch


@pytest.fixture(scope="session")
def smollm2(from_hub):
    """Returns the hub id of SmolLM2-135M once it is downloaded, or skips the test."""
    from jax_ane.models import hub  # JAX must not be imported before the variables above are set.

    name = "HuggingFaceTB/SmolLM2-135M"
    from_hub(hub.locate, name, ["*.json", "*.safetensors"])
    return name

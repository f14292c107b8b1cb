"""Run folders of earlier releases open whole. tests/stored/README.md says how they were made."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ane import cli, models

STORED = Path(__file__).parents[1] / "stored" / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def cases(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in EXPECTED]


@pytest.fixture(autouse=True)
def copies(in_an_empty_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def last_logits(source, prompt):
    config, params = models.load(source)
    return jax.jit(lambda p: models.forward(config, p, [prompt], offload=False))(params)[0, -1]


@pytest.mark.parametrize("run", cases("text", "chats-lora"))
def test_a_stored_run_and_its_export_compute_what_they_did(run):
    expected = EXPECTED[run]
    assert cli.main(["export", "--model", run, "--out", "exported"]) == 0
    for source in (run, "exported"):
        assert models.load_tokenizer(source).encode("The cat is in the") == expected["prompt"]
        np.testing.assert_allclose(last_logits(source, expected["prompt"]), expected["logits"], atol=2e-5)


@pytest.mark.parametrize("run", cases())
def test_a_stored_run_generates_what_it_did(run):
    tokens = models.generate(*models.load(run), EXPECTED[run]["prompt"], 8, temperature=0, offload=False)
    assert list(tokens) == EXPECTED[run]["continuation"]
    chat = ["--chat"] * (run == "chats-lora")
    assert (
        cli.main(["generate", "--model", run, "--prompt", "Where is the", "--max-tokens", "2", "--plain", *chat]) == 0
    )


@pytest.mark.parametrize("run", cases("pairs-lora"))
def test_a_stored_run_resumes(run, metrics):
    expected = EXPECTED[run]
    assert cli.main(["train", "--resume", "--out", run, "--stop-after", "4"]) == 0
    assert cli.main(["train", "--resume", "--out", run]) == 0
    assert metrics(run, "step") == [1, 2, 3, 4, 5, 6] and metrics(run, "skipped")[-1] == 0
    np.testing.assert_allclose(metrics(run, "loss"), expected["losses"], rtol=1e-5)
    assert np.abs(last_logits(run, expected["prompt"]) - np.array(expected["logits"])).max() > 1e-2

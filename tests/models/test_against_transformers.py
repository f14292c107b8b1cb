"""Imports, exports, tokenizers and generation against Hugging Face's transformers in float32."""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_ane as ane
from jax_ane import models
from jax_ane.models.params import named_leaves

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def their_model(transformers, source):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    return model


def their_logits(torch, model, tokens):
    return model(torch.tensor(tokens)).logits.detach().numpy()


def relative_error(actual, expected, axis=None):
    return np.linalg.norm(np.asarray(actual) - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def our_logits(config, params, tokens, offload):
    return jax.jit(lambda p: models.forward(config, p, tokens, offload))(params)


def test_transformers_reads_the_exported_bytes_tokenizer(transformers, tmp_path):
    config = models.preset("tiny")
    params = jax.tree.map(lambda x: np.zeros(x.shape, np.float32), models.param_shapes(config))
    models.save(tmp_path, config, params, models.byte_tokenizer())
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "".join(map(chr, range(300))) + " , 🙂"
    assert theirs.encode(text) == list(text.encode()) and theirs.decode(list(text.encode())) == text


def test_transformers_tells_llama2c_s_story_from_our_export(transformers, shared_data, tmp_path):
    data = shared_data("stories260K")
    models.save(tmp_path, *models.load(data / "stories260K.bin"), models.load_tokenizer(data / "tok512.bin"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer("Once upon a", return_tensors="pt")
    ids = their_model(transformers, tmp_path).generate(**prompt, max_new_tokens=60, do_sample=False)[0]
    story = tokenizer.decode(ids, skip_special_tokens=True)
    assert len(story) > 150 and (data / "greedy.txt").read_text().startswith(story)


@pytest.mark.hub
def test_a_published_tokenizer_and_its_chat_template_survive_saving(transformers, from_hub, tmp_path):
    ours = from_hub(models.load_tokenizer, f"{SMOL}-Instruct")
    ours.save(tmp_path)
    messages = [{"role": "user", "content": "Où est\r\n  東京? 🙂 12345"}, {"role": "assistant", "content": "Là."}]
    for source in (f"{SMOL}-Instruct", tmp_path):
        theirs = transformers.AutoTokenizer.from_pretrained(source)
        text = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert ours.render_chat(messages, add_generation_prompt=True) == text
        assert ours.encode(text) == theirs.encode(text) and ours.eos_id == theirs.eos_token_id


@pytest.mark.hub
def test_smollm2_generates_what_transformers_does(torch, transformers, from_hub):
    smol = from_hub(models.load, SMOL)
    prompt = models.load_tokenizer(SMOL).encode("The capital of France is")
    before = ane.stats()
    tokens = list(models.generate(*smol, prompt, 6, temperature=0))
    logits = their_logits(torch, their_model(transformers, SMOL), [prompt + tokens[:-1]])
    assert tokens == logits[0, len(prompt) - 1 :].argmax(-1).tolist()
    assert ane.stats().fallbacks == before.fallbacks


@pytest.mark.hub
def test_smollm2_logits_loss_and_gradients(torch, transformers, from_hub, shared_data, tmp_path):
    text = shared_data("tinyshakespeare.txt").read_text()[:3000]
    tokens = np.array([from_hub(models.load_tokenizer, SMOL).encode(text)[:257]])
    theirs = their_model(transformers, SMOL)
    logits = theirs(torch.tensor(tokens[:, :-1])).logits
    loss = torch.nn.functional.cross_entropy(logits[0], torch.tensor(tokens[0, 1:]))
    loss.backward()
    np.savez(tmp_path / "expected.npz", tokens=tokens, logits=logits.detach().numpy(), loss=loss.item())
    for w in theirs.parameters():
        w.data = w.grad
    theirs.save_pretrained(tmp_path / "grads")
    del theirs, logits, loss

    def run_on(chip):
        environment = os.environ | {"JAX_ANE_DEVICE": "emulator", "JAX_ANE_CHIP": chip}  # read once per process
        return subprocess.run([sys.executable, __file__, tmp_path], env=environment, capture_output=True, text=True)

    median_limits = {"portable": 2e-2, "m5": 1e-2}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        children = list(pool.map(run_on, median_limits))
    for (chip, median_limit), child in zip(median_limits.items(), children):
        assert child.returncode == 0, child.stderr
        print(chip, child.stdout)
        errors = json.loads(child.stdout)
        assert errors["fallbacks"] == 0 and errors["dispatches"] > 120
        assert errors["logits"] <= 5e-3 and errors["loss"] <= 1e-3
        assert errors["worst"] <= 1e-1 and errors["median"] <= median_limit
    shutil.rmtree(tmp_path)  # pytest would keep these 600 MB


def smollm2_errors(folder):
    expected, (config, params) = np.load(folder / "expected.npz"), models.load(SMOL)
    tokens = expected["tokens"]
    logits = our_logits(config, params, tokens[:, :-1], True)
    loss, grads = jax.jit(jax.value_and_grad(lambda p: models.loss(config, p, tokens)))(params)
    leaves = list(named_leaves(jax.tree.map(relative_error, grads, models.load(folder / "grads")[1])).values())
    stats = ane.stats()
    return {
        "logits": float(relative_error(logits, expected["logits"])),
        "loss": abs(float(loss) / float(expected["loss"]) - 1),
        "median": float(np.median(leaves)),
        "worst": float(np.max(leaves)),
        "dispatches": stats.dispatches,
        "retries": stats.retries,
        "fallbacks": stats.fallbacks + stats.nonfinite_calls,
    }


if __name__ == "__main__":
    print(json.dumps(smollm2_errors(Path(sys.argv[1]))))

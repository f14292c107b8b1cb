"""Attention in blocks, the classifier in chunks, and recomputation."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ane as ane
from jax_ane import models
from jax_ane.models import classifier, spans

CONFIG = models.Config(vocab_size=96, dim=64, hidden_dim=64, n_layers=2, n_heads=2, n_kv_heads=1, head_dim=32)


def case(config, batch, length):
    params = jax.tree.map(lambda w: w * 4 if w.ndim == 2 else w, models.init(config, jax.random.key(0)))
    return params, np.random.default_rng(0).integers(config.vocab_size, size=(batch, length + 1))


def unblocked_loss(config, params, tokens):
    """With all the scores of a layer, and all the logits, at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "spans", lambda _, length: [spans.Span(range(length), range(length))])
        logits = models.forward(config, params, tokens[:, :-1], offload=False)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()


@pytest.mark.parametrize("window", [None, 1, 300, 512, 513, 5000])
@pytest.mark.parametrize("length", [1, 256, 257, 1536, 1537, 4700, 8192, 40_000])
def test_spans_cover_what_each_query_sees_in_few_shapes(length, window):
    found = spans.spans(dataclasses.replace(CONFIG, sliding_window=window), length)
    assert [i for span in found for i in span.queries] == list(range(length))
    for queries, keys in found:
        assert 0 <= keys.start <= max(0, queries.start + 1 - (window or length))
        assert queries.stop <= keys.stop <= length
    assert len({len(keys) for _, keys in found}) <= 8
    if length > spans.LONGEST_IN_ONE_KERNEL:
        assert sum(len(q) * len(k) for q, k in found) <= 0.76 * length**2


@pytest.mark.parametrize(
    ("length", "window"),
    [(300, None), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(600, 100), (1600, 400)])],
)
def test_blocks_and_chunks_compute_the_whole(length, window, monkeypatch):
    monkeypatch.setattr(classifier, "_LOGITS_IN_A_CHUNK", 1)
    config = dataclasses.replace(CONFIG, sliding_window=window, n_layers=1)
    params, tokens = case(config, 1, length)
    ours, whole = (jax.jit(functools.partial(loss, config, tokens=tokens)) for loss in (models.loss, unblocked_loss))
    ane.testing.check_grads(ours, whole, (params,))


@pytest.mark.parametrize(("length", "recompute"), [(32, 1), pytest.param(1600, True, marks=pytest.mark.slow)])
def test_recomputing_changes_no_bit(length, recompute, monkeypatch):
    monkeypatch.setattr(classifier, "_LOGITS_IN_A_CHUNK", 1)
    params, tokens = case(CONFIG, 2, length)

    # XLA's own defaults, which conftest.py trades for quicker compiles. With those, its last bits depend on fusion.
    options = {"xla_backend_optimization_level": 3}
    if "xla_cpu_use_fusion_emitters" in os.environ["XLA_FLAGS"]:
        options["xla_cpu_use_fusion_emitters"] = True

    def step(recompute):
        loss = lambda w: models.loss(CONFIG, w, tokens, recompute=recompute)
        return jax.jit(jax.value_and_grad(loss), compiler_options=options)(params)

    jax.tree.map(np.testing.assert_array_equal, step(recompute), step(False))

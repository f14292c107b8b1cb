"""The sample that closes a run."""

import jax
import numpy as np

from jax_ane import models
from jax_ane.training.data import BYTE_VOCAB_SIZE, Corpus
from jax_ane.training.settings import Settings

_PROMPT_TOKENS = 16
_MAX_WINDOW = 64
_TEMPERATURE = 0.7


def sample(config: models.Config, params: models.Params, corpus: Corpus, settings: Settings) -> str:
    """Continues the opening of the corpus. Returns text, or, for a token file, the ids."""
    window = min(settings.seq_len, _MAX_WINDOW)
    choices = BYTE_VOCAB_SIZE if corpus.is_text else config.vocab_size

    # One shape, so one compile: attention is causal, and the padding after `last` changes nothing. It runs in plain
    # JAX, since the device would need new programs and every weight staged again for each token.
    @jax.jit
    def next_logits(params: models.Params, padded: np.ndarray, last: int) -> jax.Array:
        return models.forward(config, params, padded[None], offload=False)[0, last, :choices]

    rng = np.random.default_rng(settings.seed)
    ids = corpus.tokens[:_PROMPT_TOKENS].tolist()
    for _ in range(settings.sample_tokens):
        context = ids[-window:]
        logits = np.asarray(next_logits(params, np.pad(context, (0, window - len(context))), len(context) - 1))
        ids.append(int(np.argmax(logits / _TEMPERATURE + rng.gumbel(size=logits.shape))))
    return bytes(ids).decode(errors="replace") if corpus.is_text else " ".join(map(str, ids))

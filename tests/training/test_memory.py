import pytest

from jax_ane import models
from jax_ane.training import memory
from jax_ane.training.settings import Settings


def check(name, limit_gb, **chosen):
    config = models.preset(name)
    memory.check_fits(config, Settings.for_model(config, **chosen), int(limit_gb * 1e9))


@pytest.mark.parametrize(
    ("name", "fits_gb", "too_small_gb"), [("tiny", 1, 0.2), ("stories110m", 4, 1.8), ("qwen3-0.6b", 14, 8.6)]
)
def test_presets_fit_where_they_should(name, fits_gb, too_small_gb):
    check(name, fits_gb)
    with pytest.raises(MemoryError, match="choose a smaller --model"):
        check(name, too_small_gb)


@pytest.mark.parametrize("chosen", [{"batch": 512}, {"seq_len": 50_000}, {"batch": 8, "accum": 4, "seq_len": 4096}])
def test_the_advice_makes_the_run_fit(chosen):
    with pytest.raises(MemoryError, match="Reduce it") as refusal:
        check("stories110m", 8, **chosen)
    words = str(refusal.value).split("Reduce it: ")[1].split(" needs")[0].split()
    advised = {flag[2:].replace("-", "_"): int(value) for flag, value in zip(words[::2], words[1::2])}
    check("stories110m", 8, **chosen | advised)


def test_lora_fits_qwen3_into_8_gb_and_is_advised_there():
    check("qwen3-0.6b", 8, lora=8)
    with pytest.raises(MemoryError, match="use --lora"):
        check("qwen3-0.6b", 8)

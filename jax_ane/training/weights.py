"""The weights that a run starts from: those that it trains, and with LoRA the frozen base under them."""

from pathlib import Path
from typing import NamedTuple

import jax

from jax_ane import models
from jax_ane.models import Params, lora
from jax_ane.models.formats import sources
from jax_ane.models.frozen import as_frozen
from jax_ane.models.params import in_float32
from jax_ane.training import checkpoints
from jax_ane.training.checkpoints import Checkpoint
from jax_ane.training.plan import Plan
from jax_ane.training.run_folder import Frozen
from jax_ane.training.update import init_state


class Start(NamedTuple):
    """`base` is empty without LoRA. `frozen` is what a new run's folder has to keep of the untrained weights."""

    checkpoint: Checkpoint
    base: Params
    frozen: Frozen


def for_new_run(plan: Plan) -> Start:
    layout, key = plan.layout, jax.random.key(plan.settings.seed)
    originals = sources.originals(plan.model) if layout.lora_rank and not plan.is_random else None
    params = models.init(layout.config, key) if plan.is_random else sources.open_base(plan.model)[1]
    params = lora.base_for(layout.config, params)
    base = _base(plan, params)
    if layout.lora_rank:
        key = jax.random.fold_in(key, 1)
        trained = lora.init(layout.run_config, base, layout.lora_rank, key, **layout.lora_options)
        if plan.adapter:
            trained = lora.continuing(trained, layout.lora_scale, plan.adapter, base)
    else:
        if plan.adapter:
            params = lora.attach(params, plan.adapter.weights, plan.adapter.scale)
        params = in_float32(params)
        trained = layout.compact(params)
    checkpoint = Checkpoint(init_state(trained), position=0)
    return Start(checkpoint, base, originals or layout.frozen(params))


def for_resumed_run(plan: Plan, folder: Path) -> Start:
    checkpoint = checkpoints.read(folder, plan.layout)
    return Start(checkpoint, _base(plan, sources.open_frozen(folder, plan.layout)), {})


def _base(plan: Plan, params: Params) -> Params:
    layout, bits = plan.layout, plan.settings.frozen_bits
    if not layout.lora_rank:
        return {}
    # Quantize before --compact-vocab drops rows, so that the values are those of the model that the folder loads as.
    if layout.base_bits < 16:
        params = as_frozen(params, layout.base_bits)
    params = as_frozen(layout.compact(params), bits) if bits else in_float32(layout.compact(params))
    return lora.with_lengths(params, layout.trained_shapes())

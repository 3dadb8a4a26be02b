"""Qwen3's mixtures of experts: Qwen3, with experts in the MLP's place in some layers or in all."""

from typing import Any

from jgrpo.models.families import qwen3
from jgrpo.models.family import NO_BALANCING_LOSS, Experts, Family


def _switches(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = range(step - 1, config.num_hidden_layers, step)
    experts = Experts(
        total=config.num_experts,
        active=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        layers=tuple(i for i in layers if i not in config.mlp_only_layers),
        router="gate",
        normalises=config.norm_topk_prob,
    )
    return qwen3.FAMILY.switches(config) | {"experts": experts if experts.layers else None}


FAMILY = Family("Qwen3MoeForCausalLM", _switches, fixed=NO_BALANCING_LOSS | {"layer_types": ()})

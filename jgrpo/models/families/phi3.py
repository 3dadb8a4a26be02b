"""Phi-3 and Phi-4: Mistral with fused projections. RoPE may rotate only a part of each head."""

from typing import Any

from jgrpo.models.family import Family, windows


def _switches(config: Any) -> dict[str, Any]:
    return windows(config) | {"is_fused": True}


FAMILY = Family(
    "Phi3ForCausalLM",
    _switches,
    fixed={
        **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (False,)),
        **dict.fromkeys(("embd_pdrop", "resid_pdrop"), (0,)),
        "layer_types": (),
    },
    # The published checkpoints come with modelling code, which transformers has since taken in.
    free=("auto_map", "partial_rotary_factor"),
)

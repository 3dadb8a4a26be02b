"""Gemma 3: four norms in a layer, GELU, and a sliding window in five of six layers."""

from typing import Any

from jgrpo.models.family import Family, Norms, attention_biases, windows

_NORMS = Norms(
    before_attention="input_layernorm",
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def _switches(config: Any) -> dict[str, Any]:
    return {
        **attention_biases(config),
        **windows(config),
        "norms": _NORMS,
        "norm_offset": 1.0,
        "qk_norm": True,
        "activation": "gelu",
        "embedding_scale": config.hidden_size**0.5,
        "query_scale": (config.head_dim / config.query_pre_attn_scalar) ** 0.5,
    }


FAMILY = Family(
    "Gemma3ForCausalLM",
    _switches,
    fixed=dict.fromkeys(("hidden_act", "hidden_activation"), ("gelu_pytorch_tanh",)),
    with_vision=("gemma3", "Gemma3ForConditionalGeneration"),
    overflows_float16=True,
)

"""Dense Qwen3.5: Gated DeltaNet in three of four layers, and gated attention in the others.

Its multimodal RoPE gives a text token the same position on every axis, which makes it plain RoPE.
"""

from typing import Any

from jgrpo.models.family import DeltaNet, Family, attention_biases


def _switches(config: Any) -> dict[str, Any]:
    delta_net = DeltaNet(
        layers=tuple(i for i, kind in enumerate(config.layer_types) if kind == "linear_attention"),
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        width=config.linear_conv_kernel_dim,
    )
    return {
        **attention_biases(config),
        "delta_net": delta_net if delta_net.layers else None,
        "has_output_gate": True,
        "norm_offset": 1.0,
        "qk_norm": True,
    }


FAMILY = Family(
    "Qwen3_5ForCausalLM",
    _switches,
    fixed={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")},
    free=("partial_rotary_factor",),
    with_vision=("qwen3_5", "Qwen3_5ForConditionalGeneration"),
)

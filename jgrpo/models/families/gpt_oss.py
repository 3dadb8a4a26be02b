"""gpt-oss: experts with biases and a clamped SwiGLU, and attention with sinks and short windows."""

from typing import Any

from jgrpo.models.family import NO_BALANCING_LOSS, Clamp, Experts, Family, attention_biases, windows


def _switches(config: Any) -> dict[str, Any]:
    experts = Experts(
        total=config.num_local_experts,
        active=config.num_experts_per_tok,
        size=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
        router="router",
        has_bias=True,
        clamp=Clamp(getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)),
    )
    return attention_biases(config) | windows(config) | {"experts": experts, "has_sinks": True}


FAMILY = Family(
    "GptOssForCausalLM",
    _switches,
    fixed=NO_BALANCING_LOSS | {"quant_method": ("mxfp4",)},
    free=("quantization_config",),
    overflows_float16=True,
)

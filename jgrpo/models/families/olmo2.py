"""OLMo 2: norms come after attention and the MLP, and the query and key norms span all heads."""

from typing import Any

from jgrpo.models.family import Family, Norms, attention_biases

_NORMS = Norms(
    before_attention=None,
    after_attention="post_attention_layernorm",
    before_mlp=None,
    after_mlp="post_feedforward_layernorm",
)


def _switches(config: Any) -> dict[str, Any]:
    norms = {"norms": _NORMS, "qk_norm": True, "qk_norm_spans_heads": True}
    return attention_biases(config) | norms


FAMILY = Family("Olmo2ForCausalLM", _switches, fixed={"sliding_window": ()})

"""Mistral: Llama without biases, and in some versions with a sliding window."""

from jgrpo.models.family import Family, windows

FAMILY = Family(
    "MistralForCausalLM",
    windows,
    fixed={"attention_bias": (False,), "mlp_bias": (False,), "llama_4_scaling": ()},
    with_vision=("mistral3", "Mistral3ForConditionalGeneration"),
)

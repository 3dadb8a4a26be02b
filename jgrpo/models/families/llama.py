"""Llama and SmolLM2. `Architecture`'s defaults are this family's."""

from typing import Any

from jgrpo.models.family import Family, attention_biases


def _switches(config: Any) -> dict[str, Any]:
    return attention_biases(config) | {"mlp_bias": config.mlp_bias}


FAMILY = Family("LlamaForCausalLM", _switches, fixed={"sliding_window": ()})

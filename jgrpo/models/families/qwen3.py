"""Dense Qwen3: Llama with a norm on each head's query and key."""

from typing import Any

from jgrpo.models.family import Family, attention_biases, windows


def _switches(config: Any) -> dict[str, Any]:
    return attention_biases(config) | windows(config) | {"qk_norm": True}


FAMILY = Family("Qwen3ForCausalLM", _switches)

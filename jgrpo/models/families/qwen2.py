"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from jgrpo.models.family import Family, windows


def _switches(config: Any) -> dict[str, Any]:
    return windows(config) | {"qkv_bias": True}


FAMILY = Family("Qwen2ForCausalLM", _switches, overflows_float16=True)

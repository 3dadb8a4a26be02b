"""The model families that jgrpo loads, by `model_type`."""

from jgrpo.models.families import (
    gemma3,
    gpt_oss,
    llama,
    mistral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

FAMILIES = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "mistral": mistral.FAMILY,
    "smollm3": smollm3.FAMILY,
    "phi3": phi3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
}

# For each `model_type` that has a vision tower, that of its text model.
TEXT_TYPES = {
    family.with_vision[0]: kind for kind, family in FAMILIES.items() if family.with_vision
}

"""Reading a model's architecture from its `config.json`."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from jaxtyping import Float

from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json


class Family(NamedTuple):
    """What jgrpo must know about one `model_type`."""

    model_class: str  # The only entry allowed in the config's `architectures`.
    switches: Callable[[Any], dict[str, bool]]  # Maps the config to `Architecture`'s switches.
    unsupported: tuple[str, ...] = ()  # Fields that must be unset, besides `_FIXED_FIELDS`.
    overflows_float16: bool = False  # Whether some of the family's models are known to.


def _biases(config: Any) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM", lambda c: _biases(c) | {"mlp_bias": c.mlp_bias}, ("sliding_window",)
    ),
    "qwen2": Family("Qwen2ForCausalLM", lambda _: {"qkv_bias": True}, overflows_float16=True),
    "qwen3": Family("Qwen3ForCausalLM", lambda c: _biases(c) | {"qk_norm": True}),
}

# Config fields that change the computation, each with the values that the decoder implements.
_FIXED_FIELDS: dict[str, tuple[object, ...]] = {
    "attention_dropout": (0,),
    "auto_map": (),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes and switches in which the supported families differ."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    context_length: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    tied: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def read_architecture(folder: Path) -> Architecture:
    """Reads `config.json`, and refuses any setting that the decoder does not implement."""
    path = folder / "config.json"
    fields = read_json(path)
    family = _supported_family(fields, path)
    try:  # transformers supplies each family's defaults and knows the older spellings.
        config = transformers.AutoConfig.for_model(**fields)
    except Exception as error:
        raise InputError(f"{path} is not a valid {fields['model_type']} config: {error}") from error
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise InputError(f"{path}: use_sliding_window (sliding_attention) is not supported")

    if config.num_attention_heads % config.num_key_value_heads:
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads")

    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=head_size,
        context_length=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=tuple(_rope_frequencies(config.rope_parameters, head_size, path).tolist()),
        tied=config.tie_word_embeddings,
        **family.switches(config),
    )


def warn_of_overflow(folder: Path, key: str) -> None:
    """For a model that is to run in float16. `key` is the setting that names it."""
    if FAMILIES[kind := read_json(folder / "config.json")["model_type"]].overflows_float16:
        log.warning(
            "%s is a %s model, and some of those overflow in float16; if the logits or the loss "
            "are not finite, set model.dtype=float32",
            *(key, kind),
        )


def _supported_family(fields: dict[str, Any], path: Path) -> Family:
    if not (family := FAMILIES.get(kind := fields.get("model_type", ""))):
        raise InputError(
            f"{path}: model_type {kind!r} is not supported; jgrpo loads {', '.join(FAMILIES)}"
        )
    supported = _FIXED_FIELDS | dict.fromkeys(family.unsupported, ())
    supported["architectures"] = ([family.model_class],)
    for name, values in supported.items():
        if fields.get(name) not in (None, *values):
            raise InputError(f"{path}: {name}={fields[name]!r} is not supported")
    return family


def _rope_frequencies(
    rope: dict[str, Any], head_size: int, path: Path
) -> Float[np.ndarray, "half"]:
    kind = rope.get("rope_type", "default")
    if kind not in ("default", "llama3"):
        raise InputError(f"{path}: rope_scaling (rope_type={kind!r}) is not supported")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise InputError(f"{path}: partial_rotary_factor is not supported")
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return frequencies
    # Llama 3 lowers only the frequencies that make few turns within its original context.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / rope["factor"])

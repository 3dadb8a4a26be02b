"""Reading a `config.json`, and refusing the fields that the decoder does not implement."""

from pathlib import Path
from typing import Any

import transformers

from jgrpo.models.families import FAMILIES, TEXT_TYPES
from jgrpo.models.family import Family
from jgrpo.models.hf.rope import SCALINGS, Rope, rope_of
from jgrpo.system import InputError
from jgrpo.system.userfiles import read_json

# The entries of `layer_types`.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "query_pre_attn_scalar"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("decoder_sparse_step", "swiglu_limit", "full_attention_interval", "linear_conv_kernel_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)


def read_config(path: Path) -> tuple[Family, Any]:
    """Returns the text model's family, and its config with transformers' defaults filled in."""
    fields = read_json(path)
    if (kind := str(fields.get("model_type", ""))) in TEXT_TYPES:
        fields = _text_fields(fields, path)
        kind = str(fields["model_type"])
    if not (family := FAMILIES.get(kind)):
        raise InputError(
            f"{path}: model_type {kind!r} is not supported; jgrpo loads {', '.join(FAMILIES)}, "
            f"and the text models of {', '.join(TEXT_TYPES)}"
        )
    _check_fields(fields, family.allowed_values, path)
    if scheme := fields.get("quantization_config"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        _check_fields({"quant_method": method or scheme}, family.allowed_values, path)
    for name in _SIZES:
        if isinstance(size := fields.get(name), int | float) and size <= 0:
            raise InputError(f"{path}: {name} must be above 0, not {size}")
    try:  # transformers also knows the older spellings.
        return family, transformers.AutoConfig.for_model(**fields)
    except Exception as error:
        raise InputError(f"{path} is not a valid {kind} config: {error}") from error


def _text_fields(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """The text model's part of a config that also describes a vision tower."""
    kind = TEXT_TYPES[fields["model_type"]]
    family = FAMILIES[kind]
    assert family.with_vision
    _check_fields(
        fields, family.allowed_values | {"architectures": ([family.with_vision[1]],)}, path
    )
    if not isinstance(text := fields.get("text_config"), dict):
        raise InputError(f"{path} has no text_config")
    tying = {name: fields[name] for name in ["tie_word_embeddings"] if fields.get(name) is not None}
    return {"model_type": kind} | text | tying


def _check_fields(fields: dict[str, Any], allowed: dict[str, tuple], path: Path) -> None:
    for name, values in allowed.items():
        if fields.get(name) not in (None, *values):
            raise InputError(f"{path}: {name}={fields[name]!r} is not supported")


def check_layer_types(config: Any, switches: dict[str, Any], path: Path) -> None:
    needs = {SLIDING: "window", LINEAR: "delta_net"}
    known = {FULL, *(kind for kind, switch in needs.items() if switch in switches)}
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        raise InputError(f"{path}: {min(others)!r} in layer_types is not supported")
    if not (type(window := switches.get("window", 1)) is int and window > 0):
        raise InputError(f"{path}: sliding_window must be an integer above 0, not {window!r}")


def _rope_parameters(config: Any) -> dict[str, dict[str, Any]]:
    """The RoPE parameters of each type of layer. Those that all types share come as `FULL`."""
    rope, types = config.rope_parameters, getattr(config, "layer_types", None) or ()
    return {kind: rope[kind] for kind in types if kind in rope} or {FULL: rope}


def read_ropes(config: Any, family: Family, head_size: int, path: Path) -> dict[str, Rope]:
    ropes, context = {}, config.max_position_embeddings
    for layer_type, rope in _rope_parameters(config).items():
        if (kind := str(rope.get("rope_type"))) not in SCALINGS:
            raise InputError(f"{path}: rope_scaling (rope_type={kind!r}) is not supported")
        _check_fields(rope, family.allowed_values | {"llama_4_scaling_beta": (0,)}, path)
        try:
            ropes[layer_type] = rope_of(rope, head_size=head_size, context=context)
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: the RoPE parameters are not valid: {error!r}") from error
    return ropes


def context_length(config: Any) -> int:
    """LongRoPE's context ends at the original one.

    Past it, every position gets other frequencies, so a token's logprob would depend on how long
    its response becomes.
    """
    ropes = [rope for rope in _rope_parameters(config).values() if rope["rope_type"] == "longrope"]
    limits = [rope["original_max_position_embeddings"] for rope in ropes]
    return min([config.max_position_embeddings, *limits])

"""Reading a model's architecture from its `config.json`."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal

import transformers

from jgrpo.models.families import FAMILIES, TEXT_TYPES
from jgrpo.models.family import DeltaNet, Experts, Family, Norms
from jgrpo.models.hf.rope import SCALINGS, Rope, rope_of
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json

# The entries of `layer_types`.
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "query_pre_attn_scalar"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("decoder_sparse_step", "swiglu_limit", "full_attention_interval", "linear_conv_kernel_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes and switches in which the families differ. A resume compares them by name."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    context_length: int
    tied: bool
    embedding_scale: float = 1.0
    has_vision_tower: bool = False  # The checkpoint has one. The decoder is only its text model.

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    is_fused: bool = False  # One matrix gives queries, keys and values, and one gate and up.
    activation: Literal["silu", "gelu"] = "silu"
    query_scale: float = 1.0  # On top of attention's usual `head_size**-0.5`.
    has_sinks: bool = False  # Each head has a learned score that joins its softmax, with no value.
    has_output_gate: bool = False  # `q_proj` also gives a gate for each head's output.
    experts: Experts | None = None
    delta_net: DeltaNet | None = None

    norm_epsilon: float
    norms: Norms = dataclasses.field(default_factory=Norms)
    norm_offset: float = 0.0  # Added to every norm's weight.
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # Otherwise each head is normalised on its own.

    rope_frequencies: tuple[float, ...]
    rope_scale: float = 1.0
    layers_without_rope: tuple[int, ...] = ()

    window: int | None = None  # The positions that a windowed layer sees, the query's own included.
    windowed_layers: tuple[int, ...] = ()
    windowed_rope: Rope | None = None  # If the windowed layers have RoPE settings of their own.

    def rope_in(self, layer: int) -> Rope | None:
        if layer in self.layers_without_rope:
            return None
        own = self.windowed_rope if layer in self.windowed_layers else None
        return own or Rope(self.rope_frequencies, self.rope_scale)

    @property
    def linear_layers(self) -> tuple[int, ...]:
        return self.delta_net.layers if self.delta_net else ()

    @property
    def attention_layers(self) -> int:
        """The number of layers that have softmax attention, and so cache keys and values."""
        return self.layers - len(self.linear_layers)

    @property
    def windows(self) -> dict[float, int]:
        """The number of layers that have each size of window. Full attention's is infinite."""
        windowed = len(self.windowed_layers)
        counts = {math.inf: self.attention_layers - windowed}
        return counts | {float(self.window): windowed} if self.window else counts

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        return self.experts.layers if self.experts else ()

    @property
    def mean_mlp_size(self) -> float:
        """Over all the layers, of which those with experts count as 0."""
        return self.mlp_size * (1 - len(self.sparse_layers) / self.layers)

    def windowed_within(self, length: int) -> tuple[int, ...]:
        """The layers whose window hides a part of a sequence of this many tokens."""
        return self.windowed_layers if self.window and self.window < length else ()


def read_architecture(folder: Path) -> Architecture:
    """Reads `config.json`, and refuses any setting that the decoder does not implement."""
    path = folder / "config.json"
    family, config = _read_config(path)
    if config.num_attention_heads % config.num_key_value_heads:
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads")
    switches = family.switches(config)
    _check_layer_types(config, switches, path)
    if (delta_net := switches.get("delta_net")) and delta_net.heads % delta_net.key_heads:
        raise InputError(f"{path}: linear_num_key_heads must divide linear_num_value_heads")
    if (experts := switches.get("experts")) and not experts.active <= experts.total < 2**15:
        raise InputError(
            f"{path}: the number of experts ({experts.total}) must be at least "
            f"num_experts_per_tok ({experts.active}), and below {2**15:,}"
        )

    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    ropes = _ropes(config, family, head_size, path)
    full = ropes.get(_FULL) or ropes[_SLIDING]
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=head_size,
        context_length=_context_length(config),
        tied=config.tie_word_embeddings,
        has_vision_tower=has_vision_tower(folder),
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=full.frequencies,
        rope_scale=full.scale,
        windowed_rope=ropes.get(_SLIDING),
        **switches,
    )


def has_vision_tower(folder: Path) -> bool:
    return str(read_json(folder / "config.json").get("model_type")) in TEXT_TYPES


def is_quantised(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("quantization_config"))


def log_caveats(folder: Path, key: str, *, is_float16: bool) -> None:
    """Says how the model's use will differ from its card's. `key` is the setting that names it."""
    family, config = _read_config(folder / "config.json")
    if is_float16 and family.overflows_float16:
        log.warning(
            "%s is a %s model, and some of those overflow in float16; if the logits or the loss "
            "are not finite, set model.dtype=float32",
            *(key, config.model_type),
        )
    if (context := _context_length(config)) < config.max_position_embeddings:
        log.info("%s uses LongRoPE, so its context is limited to %d tokens", key, context)
    if has_vision_tower(folder):
        log.info("%s has a vision tower; only its text model is used", key)
    if is_quantised(folder):
        log.info("%s has experts in MXFP4; they are expanded, as those of any export will be", key)


def _read_config(path: Path) -> tuple[Family, Any]:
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


def _check_layer_types(config: Any, switches: dict[str, Any], path: Path) -> None:
    needs = {_SLIDING: "window", _LINEAR: "delta_net"}
    known = {_FULL, *(kind for kind, switch in needs.items() if switch in switches)}
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        raise InputError(f"{path}: {min(others)!r} in layer_types is not supported")
    if not (type(window := switches.get("window", 1)) is int and window > 0):
        raise InputError(f"{path}: sliding_window must be an integer above 0, not {window!r}")


def _rope_parameters(config: Any) -> dict[str, dict[str, Any]]:
    """The RoPE parameters of each type of layer. Those that all types share come as `_FULL`."""
    rope, types = config.rope_parameters, getattr(config, "layer_types", None) or ()
    return {kind: rope[kind] for kind in types if kind in rope} or {_FULL: rope}


def _ropes(config: Any, family: Family, head_size: int, path: Path) -> dict[str, Rope]:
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


def _context_length(config: Any) -> int:
    """LongRoPE's context ends at the original one.

    Past it, every position gets other frequencies, so a token's logprob would depend on how long
    its response becomes.
    """
    ropes = [rope for rope in _rope_parameters(config).values() if rope["rope_type"] == "longrope"]
    limits = [rope["original_max_position_embeddings"] for rope in ropes]
    return min([config.max_position_embeddings, *limits])

"""A model's architecture: the sizes and switches that its `config.json` gives the decoder."""

import dataclasses
import math
from pathlib import Path
from typing import Literal

from jgrpo.models.families import TEXT_TYPES
from jgrpo.models.family import DeltaNet, Experts, Norms
from jgrpo.models.hf.config import (
    FULL,
    SLIDING,
    check_layer_types,
    context_length,
    read_config,
    read_ropes,
)
from jgrpo.models.hf.rope import Rope
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json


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
    family, config = read_config(path)
    if config.num_attention_heads % config.num_key_value_heads:
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads")
    switches = family.switches(config)
    check_layer_types(config, switches, path)
    if (delta_net := switches.get("delta_net")) and delta_net.heads % delta_net.key_heads:
        raise InputError(f"{path}: linear_num_key_heads must divide linear_num_value_heads")
    if (experts := switches.get("experts")) and not experts.active <= experts.total < 2**15:
        raise InputError(
            f"{path}: the number of experts ({experts.total}) must be at least "
            f"num_experts_per_tok ({experts.active}), and below {2**15:,}"
        )

    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    ropes = read_ropes(config, family, head_size, path)
    full = ropes.get(FULL) or ropes[SLIDING]
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=head_size,
        context_length=context_length(config),
        tied=config.tie_word_embeddings,
        has_vision_tower=has_vision_tower(folder),
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=full.frequencies,
        rope_scale=full.scale,
        windowed_rope=ropes.get(SLIDING),
        **switches,
    )


def has_vision_tower(folder: Path) -> bool:
    return str(read_json(folder / "config.json").get("model_type")) in TEXT_TYPES


def is_quantised(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("quantization_config"))


def log_caveats(folder: Path, key: str, *, is_float16: bool) -> None:
    """Says how the model's use will differ from its card's. `key` is the setting that names it."""
    family, config = read_config(folder / "config.json")
    if is_float16 and family.overflows_float16:
        log.warning(
            "%s is a %s model, and some of those overflow in float16; if the logits or the loss "
            "are not finite, set model.dtype=float32",
            *(key, config.model_type),
        )
    if (context := context_length(config)) < config.max_position_embeddings:
        log.info("%s uses LongRoPE, so its context is limited to %d tokens", key, context)
    if has_vision_tower(folder):
        log.info("%s has a vision tower; only its text model is used", key)
    if is_quantised(folder):
        log.info("%s has experts in MXFP4; they are expanded, as those of any export will be", key)

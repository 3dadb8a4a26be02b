"""What a file in `families/` says about one `model_type`, and the readings that several share."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

# Config fields that change the computation, each with the values that the decoder implements.
# A field may always be absent or null.
_FIXED_FIELDS: dict[str, tuple[object, ...]] = {
    "attention_dropout": (0,),
    "attn_logit_softcapping": (),
    "auto_map": (),
    "clip_qkv": (),
    "final_logit_softcapping": (),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
}
# For families with experts. This field adds a load-balancing term to transformers' loss.
NO_BALANCING_LOSS: dict[str, tuple[object, ...]] = {"output_router_logits": (False,)}


class Norms(NamedTuple):
    """The names of a layer's RMS norms, by their place. None means that the place has no norm.

    A norm after attention or the MLP applies before their output is added to the residual stream.
    """

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


class Clamp(NamedTuple):
    """gpt-oss's SwiGLU: `gate * sigmoid(slope * gate) * (up + 1)`, of inputs cut off at `limit`."""

    limit: float
    slope: float


class Experts(NamedTuple):
    """A mixture of experts, which takes the MLP's place in some `layers`."""

    total: int
    active: int  # How many of them each token goes to.
    size: int  # An expert's MLP size.
    layers: tuple[int, ...]
    router: Literal["gate", "router"]  # The router's name.
    normalises: bool = True  # Whether the active experts' weights are scaled to sum to 1.
    has_bias: bool = False  # In the router and in the experts.
    clamp: Clamp | None = None

    @property
    def choices(self) -> tuple[int, int]:
        """The shape of one token's choices."""
        return len(self.layers), self.active


class DeltaNet(NamedTuple):
    """Gated DeltaNet, the linear attention that takes attention's place in some `layers`."""

    layers: tuple[int, ...]
    heads: int  # Of values. Each has a state of `key_size x value_size`.
    key_heads: int
    key_size: int
    value_size: int
    width: int  # The tokens that the short convolution sees.

    @property
    def values(self) -> int:
        """The size of a token's values, over all heads."""
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """The size of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.values


class Family(NamedTuple):
    model_class: str  # The only entry allowed in the config's `architectures`.
    switches: Callable[[Any], dict[str, Any]]  # Maps transformers' config to `Architecture` fields.
    # More fields with fixed values, or other values for the usual ones.
    fixed: Mapping[str, tuple[object, ...]] = MappingProxyType({})
    free: tuple[str, ...] = ()  # Fields that are usually fixed, and may have any value here.
    # The `model_type` and class of the checkpoints that join this text model to a vision tower.
    with_vision: tuple[str, str] | None = None
    overflows_float16: bool = False  # Whether some of the family's models are known to.

    @property
    def allowed_values(self) -> dict[str, tuple[object, ...]]:
        fixed = _FIXED_FIELDS | {"architectures": ([self.model_class],), **self.fixed}
        return {name: values for name, values in fixed.items() if name not in self.free}


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def windows(config: Any) -> dict[str, Any]:
    """A sliding window in the layers that `layer_types` marks, or without that list in all."""
    every = ["sliding_attention"] * config.num_hidden_layers * (config.sliding_window is not None)
    types = getattr(config, "layer_types", None) or every
    layers = tuple(i for i, kind in enumerate(types) if kind == "sliding_attention")
    return {"window": config.sliding_window, "windowed_layers": layers} if layers else {}

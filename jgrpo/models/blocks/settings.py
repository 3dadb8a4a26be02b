"""What the decoder hands to its blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgrpo.models.architecture import Architecture
from jgrpo.models.layout import Layout
from jgrpo.ops.attention import KeyValues
from jgrpo.ops.linear_attention import Projected

Hidden: TypeAlias = Float[Array, "B T hidden"]
# An attention function. It takes a layer's queries [B, K, R, T, D], its new keys and values, its
# sinks [K, R] if it has any, and its context (a mask or a KV cache). It returns the output, and a
# value for the decoder to collect.
Attend: TypeAlias = Callable[[Array, KeyValues, Array | None, Any], tuple[Array, Any]]
# A linear layer's context: a `jax.tree_util.Partial` that holds a pack's tree, or cached states. It
# takes the layer's projections and its filters [W, K, channels], and returns a pair like `Attend`.
Recur: TypeAlias = Callable[[Projected, Array], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that all of a `Decoder`'s layers share."""

    architecture: Architecture
    dtype: DTypeLike
    attention_dtype: DTypeLike
    layout: Layout
    lora_scale: float
    attend: Attend

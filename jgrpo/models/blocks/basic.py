"""The blocks that treat each token on its own: linear layers, norms, tables and the MLP."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgrpo.models.architecture import Architecture
from jgrpo.models.blocks.settings import Hidden, Settings
from jgrpo.ops.matmul import linear
from jgrpo.ops.remat import geglu, swiglu


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


class Linear(nn.Module):
    """A linear layer, which also applies a LoRA adapter if the parameters hold one."""

    settings: Settings
    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "B T I"]) -> Float[Array, "B T O"]:
        settings, shape = self.settings, (self.features, x.shape[-1])
        y = linear(x, self.param("weight", nn.initializers.normal(0.02), shape), settings.dtype)
        if self.has_variable("params", "lora_A"):
            narrow = linear(x, self.get_variable("params", "lora_A"), settings.dtype)
            narrow = settings.layout.place(narrow * settings.lora_scale, "rows")
            y += linear(narrow, self.get_variable("params", "lora_B"), settings.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return settings.layout.place_output(y, str(self.name))


class RMSNorm(nn.Module):
    architecture: Architecture
    has_offset: bool = True  # Whether the family's `norm_offset` applies to this norm.

    @nn.compact
    def __call__(self, x: Float[Array, "*batch D"]) -> Float[Array, "*batch D"]:
        epsilon = self.architecture.norm_epsilon
        offset = self.architecture.norm_offset if self.has_offset else 0.0
        scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
        weight = self.param("weight", nn.initializers.constant(1 - offset), (x.shape[-1],))
        return x * scale * (weight + offset if offset else weight)


class Table(nn.Module):
    """A vector for each token of the vocabulary: the embedding, or the output head."""

    architecture: Architecture

    @nn.compact
    def __call__(self) -> Float[Array, "V hidden"]:
        shape = (self.architecture.vocab_size, self.architecture.hidden_size)
        return self.param("weight", nn.initializers.normal(0.02), shape)


class MLP(nn.Module):
    settings: Settings

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        arch = self.settings.architecture
        layer = functools.partial(Linear, self.settings, use_bias=arch.mlp_bias)
        if arch.is_fused:
            halves = jnp.split(layer(2 * arch.mlp_size, name="gate_up_proj")(x), 2, axis=-1)
            gate, up = self.settings.layout.place(halves, "rows", None, "mlp")
        else:
            gate, up = (layer(arch.mlp_size, name=name)(x) for name in ("gate_proj", "up_proj"))
        gated = {"silu": swiglu, "gelu": geglu}[arch.activation]
        return layer(arch.hidden_size, name="down_proj")(gated(gate, up))

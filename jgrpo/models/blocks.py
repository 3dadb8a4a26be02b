"""The blocks that every family's decoder is built from. `Architecture` has their switches."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgrpo.models.architecture import Architecture
from jgrpo.models.experts import SparseMLP
from jgrpo.models.settings import Hidden, Settings
from jgrpo.ops.attention import KeyValues
from jgrpo.ops.experts.routing import NO_EXPERT, Routes, Routing
from jgrpo.ops.masks import Selection
from jgrpo.ops.matmul import linear
from jgrpo.ops.remat import geglu, swiglu
from jgrpo.ops.rope import Rotation, rotate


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

    @nn.compact
    def __call__(self, x: Float[Array, "*batch D"]) -> Float[Array, "*batch D"]:
        epsilon, offset = self.architecture.norm_epsilon, self.architecture.norm_offset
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


class Attention(nn.Module):
    settings: Settings

    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation | None, context: Any, outputs: Selection | None
    ) -> tuple[Hidden, Any]:
        settings, arch, (rows, length, _) = self.settings, self.settings.architecture, x.shape

        def by_head(y: Float[Array, "B T heads*D"]) -> Float[Array, "B T heads D"]:
            return y.reshape(rows, length, -1, arch.head_size)

        def prepared(y: Float[Array, "B T heads*D"], norm: str) -> Float[Array, "B T heads D"]:
            if arch.qk_norm:
                y = RMSNorm(arch, name=norm)(y if arch.qk_norm_spans_heads else by_head(y))
            return rotate(by_head(y), rotation) if rotation else by_head(y)

        queries, keys, values = self._project(x, outputs)
        queries = scaled(prepared(queries, "q_norm"), arch.query_scale).swapaxes(1, 2)
        queries = queries.reshape(rows, arch.key_heads, -1, length, arch.head_size)
        memory = KeyValues(prepared(keys, "k_norm"), by_head(values))
        memory = jax.tree.map(lambda y: y.swapaxes(1, 2).astype(settings.attention_dtype), memory)

        sinks = None
        if arch.has_sinks:
            sinks = self.param("sinks", nn.initializers.zeros, (arch.heads,))
            # The update's kernels round them along with the queries, so the sampler must too.
            bits = jnp.finfo(settings.attention_dtype)
            rounded = jax.lax.reduce_precision(sinks, bits.nexp, bits.nmant)
            sinks = (sinks + jax.lax.stop_gradient(rounded - sinks)).reshape(arch.key_heads, -1)
        mixed, kept = settings.attend(queries, memory, sinks, context)
        mixed = mixed.transpose(0, 3, 1, 2, 4).reshape(rows, length, -1)
        mixed = settings.layout.place(
            outputs.pick(mixed) if outputs else mixed, "rows", None, "heads"
        )
        return Linear(settings, arch.hidden_size, arch.output_bias, name="o_proj")(mixed), kept

    @nn.nowrap
    def _project(self, x: Hidden, outputs: Selection | None) -> list[Float[Array, "B T _"]]:
        """Returns the queries, keys and values. Only the `outputs` need a query."""
        arch = self.settings.architecture
        layer = functools.partial(Linear, self.settings, use_bias=arch.qkv_bias)
        wide, narrow = arch.heads * arch.head_size, arch.key_heads * arch.head_size
        if arch.is_fused:
            whole = layer(wide + 2 * narrow, name="qkv_proj")(x)
            parts = jnp.split(whole, [wide, wide + narrow], axis=-1)
            return self.settings.layout.place(parts, "rows", None, "heads")
        query = layer(wide, name="q_proj")
        queries = outputs.spread(query(outputs.pick(x))) if outputs else query(x)
        return [queries, layer(narrow, name="k_proj")(x), layer(narrow, name="v_proj")(x)]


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


class Block(nn.Module):
    """A layer. If it is given a `routing`, it has experts in the MLP's place."""

    settings: Settings

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        rotation: Rotation | None,
        context: Any,
        routing: Routing | None,
        outputs: Selection | None = None,
    ) -> tuple[Hidden, tuple[Any, Routes | None]]:
        """With `outputs`, the other tokens only give keys and values, and their results are 0."""
        arch, layout = self.settings.architecture, self.settings.layout

        def norm(x: Hidden, name: str | None) -> Hidden:
            return layout.place(RMSNorm(arch, name=name)(x), "rows", None, "stream") if name else x

        attention = Attention(self.settings, name="self_attn")
        update, kept = attention(norm(x, arch.norms.before_attention), rotation, context, outputs)
        x = (outputs.pick(x) if outputs else x) + norm(update, arch.norms.after_attention)
        update, routes = self._mlp(norm(x, arch.norms.before_mlp), routing, outputs)
        x += norm(update, arch.norms.after_mlp)
        return outputs.spread(x) if outputs else x, (kept, routes)

    @nn.nowrap
    def _mlp(
        self, x: Hidden, routing: Routing | None, outputs: Selection | None
    ) -> tuple[Hidden, Routes | None]:
        if not (routing and (experts := self.settings.architecture.experts)):
            return MLP(self.settings, name="mlp")(x), None
        mlp = SparseMLP(self.settings, experts, name="mlp")
        if not outputs:
            return mlp(x, routing)
        update, (chosen, overruled) = mlp(x, jax.tree.map(outputs.pick, routing))
        return update, Routes(outputs.spread(chosen, NO_EXPERT), outputs.spread(overruled))

"""One decoder for Llama, Qwen2 and Qwen3. Parameters have Hugging Face's names and layouts."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgrpo.models.architecture import Architecture
from jgrpo.ops.attention import KeyValues, pack_attention
from jgrpo.ops.matmul import linear
from jgrpo.ops.rope import Rotation, rotate, rotation_at

Params: TypeAlias = dict[str, Any]
Hidden: TypeAlias = Float[Array, "B T hidden"]
# Takes a layer's queries [B, K, R, T, D], its new keys and values, and its part of the context.
# Returns the attention's output and whatever the caller wants back from that layer.
Attend: TypeAlias = Callable[[Array, KeyValues, Any], tuple[Array, Any]]


class Linear(nn.Module):
    features: int
    use_bias: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        shape = (self.features, x.shape[-1])
        y = linear(x, self.param("weight", nn.initializers.normal(0.02), shape), self.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch D"]) -> Float[Array, "*batch D"]:
        scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return x * scale * self.param("weight", nn.initializers.ones, (x.shape[-1],))


class Table(nn.Module):
    """A vector for each token of the vocabulary."""

    architecture: Architecture

    @nn.compact
    def __call__(self) -> Float[Array, "V hidden"]:
        shape = (self.architecture.vocab_size, self.architecture.hidden_size)
        return self.param("weight", nn.initializers.normal(0.02), shape)


class Attention(nn.Module):
    architecture: Architecture
    dtype: DTypeLike
    attention_dtype: DTypeLike
    attend: Attend

    @nn.compact
    def __call__(self, x: Hidden, rotation: Rotation, context: Any) -> tuple[Hidden, Any]:
        arch, (rows, length, _) = self.architecture, x.shape

        def project(name: str, heads: int) -> Float[Array, "B T H D"]:
            layer = Linear(heads * arch.head_size, arch.qkv_bias, self.dtype, name=name)
            return layer(x).reshape(rows, length, heads, arch.head_size)

        queries = project("q_proj", arch.heads)
        keys, values = project("k_proj", arch.key_heads), project("v_proj", arch.key_heads)
        if arch.qk_norm:
            queries = RMSNorm(arch.norm_epsilon, name="q_norm")(queries)
            keys = RMSNorm(arch.norm_epsilon, name="k_norm")(keys)
        queries = rotate(queries, rotation).swapaxes(1, 2)
        queries = queries.reshape(rows, arch.key_heads, -1, length, arch.head_size)
        memory = KeyValues(rotate(keys, rotation), values)
        memory = jax.tree.map(lambda y: y.swapaxes(1, 2).astype(self.attention_dtype), memory)

        mixed, kept = self.attend(queries, memory, context)
        mixed = mixed.transpose(0, 3, 1, 2, 4).reshape(rows, length, -1)
        return Linear(arch.hidden_size, arch.output_bias, self.dtype, name="o_proj")(mixed), kept


class MLP(nn.Module):
    architecture: Architecture
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        arch = self.architecture
        layer = functools.partial(Linear, use_bias=arch.mlp_bias, dtype=self.dtype)
        gate = layer(arch.mlp_size, name="gate_proj")(x)
        up = layer(arch.mlp_size, name="up_proj")(x)
        return layer(arch.hidden_size, name="down_proj")(nn.silu(gate) * up)


class Block(nn.Module):
    architecture: Architecture
    dtype: DTypeLike
    attention_dtype: DTypeLike
    attend: Attend

    @nn.compact
    def __call__(self, x: Hidden, rotation: Rotation, context: Any) -> tuple[Hidden, Any]:
        arch = self.architecture
        attention = Attention(arch, self.dtype, self.attention_dtype, self.attend, name="self_attn")
        mlp = MLP(arch, self.dtype, name="mlp")
        norm = functools.partial(RMSNorm, arch.norm_epsilon)
        update, kept = attention(norm(name="input_layernorm")(x), rotation, context)
        x += update
        return x + mlp(norm(name="post_attention_layernorm")(x)), kept


def _attend_in_pack(
    queries: Float[Array, "B K R T D"], memory: KeyValues, visible_until: Int[Array, "B T"]
) -> tuple[Float[Array, "B K R T D"], KeyValues]:
    return pack_attention(queries, memory, visible_until), memory


class Decoder(nn.Module):
    """Tokens to final hidden states. Products take `dtype` inputs; activations are float32."""

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    attention_dtype: DTypeLike = jnp.float32  # Also that of the KV cache.
    remat: bool = False

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        attend: Attend,
        contexts: list[Any],
    ) -> tuple[Hidden, list[Any]]:
        """Runs the layers, giving `attend` each layer's context, and collects what it keeps."""
        arch = self.architecture
        rotation = rotation_at(positions, frequencies=arch.rope_frequencies)
        x = Table(arch, name="embed_tokens")()[tokens].astype(jnp.float32)
        if not arch.tied:
            Table(arch, name="lm_head")()

        # The layers are unrolled, since a scan copies each one's weights out of their stack, but
        # they share one jitted function, so that only the first is traced.
        block = Block(arch, self.dtype, self.attention_dtype, attend, parent=None)
        run = jax.jit(jax.checkpoint(block.apply) if self.remat else block.apply)
        init, kept = jax.jit(block.init), []
        for i, context in enumerate(contexts):
            name = f"layers.{i}"
            if self.is_initializing():
                fresh = init(self.make_rng("params"), x, rotation, context)
                self.put_variable("params", name, fresh["params"])
            x, result = run({"params": self.get_variable("params", name)}, x, rotation, context)
            kept.append(result)
        return RMSNorm(arch.norm_epsilon, name="norm")(x), kept


def apply(model: Decoder, params: Params, *inputs: Any) -> tuple[Hidden, list[Any]]:
    """`Decoder.__call__` with these parameters."""
    return cast(tuple, model.apply({"params": params}, *inputs))


def forward(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
) -> tuple[Hidden, list[KeyValues]]:
    """The hidden states of packs, and each layer's keys and values."""
    contexts = [visible_until] * model.architecture.layers
    return apply(model, params, tokens, positions, _attend_in_pack, contexts)


def output_head(params: Params) -> Float[Array, "V hidden"]:
    """The matrix that turns hidden states into logits."""
    return params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]


def init_params(model: Decoder, key: Array) -> Params:
    """Random parameters."""
    one = jnp.ones((1, 1), jnp.int32)
    return model.init(key, one, one, _attend_in_pack, [one] * model.architecture.layers)["params"]

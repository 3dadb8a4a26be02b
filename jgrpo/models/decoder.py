"""One decoder for Llama, Qwen2 and Qwen3. Parameters have Hugging Face's names and layouts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jgrpo.models.architecture import Architecture
from jgrpo.models.layout import Layout
from jgrpo.ops.attention import Kernel, KeyValues, Paging, pack_attention
from jgrpo.ops.masks import Selection
from jgrpo.ops.matmul import linear
from jgrpo.ops.remat import rematerialised, swiglu, weights_first
from jgrpo.ops.rope import Rotation, rotate, rotation_at

Params: TypeAlias = dict[str, Any]
Hidden: TypeAlias = Float[Array, "B T hidden"]
# An attention function. It takes a layer's queries [B, K, R, T, D], its new keys and values, and
# its context (a mask or a KV cache). It returns the output, and a value for the decoder to collect.
Attend: TypeAlias = Callable[[Array, KeyValues, Any], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The settings that a `Decoder` passes to its layers."""

    architecture: Architecture
    dtype: DTypeLike
    attention_dtype: DTypeLike
    layout: Layout
    lora_scale: float
    attend: Attend


class Linear(nn.Module):
    """A linear layer, which also applies a LoRA adapter if the parameters hold one."""

    settings: _Settings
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
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch D"]) -> Float[Array, "*batch D"]:
        scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return x * scale * self.param("weight", nn.initializers.ones, (x.shape[-1],))


class Table(nn.Module):
    """A vector for each token of the vocabulary: the embedding, or the output head."""

    architecture: Architecture

    @nn.compact
    def __call__(self) -> Float[Array, "V hidden"]:
        shape = (self.architecture.vocab_size, self.architecture.hidden_size)
        return self.param("weight", nn.initializers.normal(0.02), shape)


class Attention(nn.Module):
    settings: _Settings

    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, context: Any, outputs: Selection | None
    ) -> tuple[Hidden, Any]:
        settings, arch, (rows, length, _) = self.settings, self.settings.architecture, x.shape

        def project(name: str, heads: int, only: Selection | None = None) -> Array:
            layer = Linear(settings, heads * arch.head_size, arch.qkv_bias, name=name)
            y = only.spread(layer(only.pick(x))) if only else layer(x)
            return y.reshape(rows, length, heads, arch.head_size)

        queries = project("q_proj", arch.heads, outputs)
        keys, values = project("k_proj", arch.key_heads), project("v_proj", arch.key_heads)
        if arch.qk_norm:
            queries = RMSNorm(arch.norm_epsilon, name="q_norm")(queries)
            keys = RMSNorm(arch.norm_epsilon, name="k_norm")(keys)
        queries = rotate(queries, rotation).swapaxes(1, 2)
        queries = queries.reshape(rows, arch.key_heads, -1, length, arch.head_size)
        memory = KeyValues(rotate(keys, rotation), values)
        memory = jax.tree.map(lambda y: y.swapaxes(1, 2).astype(settings.attention_dtype), memory)

        mixed, kept = settings.attend(queries, memory, context)
        mixed = mixed.transpose(0, 3, 1, 2, 4).reshape(rows, length, -1)
        mixed = settings.layout.place(
            outputs.pick(mixed) if outputs else mixed, "rows", None, "heads"
        )
        return Linear(settings, arch.hidden_size, arch.output_bias, name="o_proj")(mixed), kept


class MLP(nn.Module):
    settings: _Settings

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        arch = self.settings.architecture
        layer = functools.partial(Linear, self.settings, use_bias=arch.mlp_bias)
        gate = layer(arch.mlp_size, name="gate_proj")(x)
        up = layer(arch.mlp_size, name="up_proj")(x)
        return layer(arch.hidden_size, name="down_proj")(swiglu(gate, up))


class Block(nn.Module):
    settings: _Settings

    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, context: Any, outputs: Selection | None = None
    ) -> tuple[Hidden, Any]:
        """With `outputs`, the other tokens only give keys and values, and their results are 0."""

        def norm(x: Hidden, name: str) -> Hidden:
            normed = RMSNorm(self.settings.architecture.norm_epsilon, name=name)(x)
            return self.settings.layout.place(normed, "rows", None, "stream")

        attention = Attention(self.settings, name="self_attn")
        update, kept = attention(norm(x, "input_layernorm"), rotation, context, outputs)
        x = (outputs.pick(x) if outputs else x) + update
        x += MLP(self.settings, name="mlp")(norm(x, "post_attention_layernorm"))
        return outputs.spread(x) if outputs else x, kept


class Decoder(nn.Module):
    """Maps tokens to final hidden states. Matmuls take `dtype` inputs; activations are float32."""

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    attention_dtype: DTypeLike = jnp.float32
    remat: bool = False
    layout: Layout = dataclasses.field(default_factory=Layout)
    kernel: Kernel = dataclasses.field(default_factory=Kernel)
    paging: Paging = dataclasses.field(default_factory=Paging)  # For the sampler's KV cache.
    lora_scale: float = 0.0  # Above 0, only adapters are trained.

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        attend: Attend,
        contexts: list[Any],
        wanted: Bool[Array, "B T"] | None = None,
    ) -> tuple[Hidden, list[Any]]:
        """Returns the hidden states, and the second result of `attend` on each layer's context.

        If only some tokens' states are `wanted`, those of the others may be junk.
        """
        arch, layout = self.architecture, self.layout
        rotation = rotation_at(positions, frequencies=arch.rope_frequencies)
        x = Table(arch, name="embed_tokens")()[layout.place(tokens, "logit_rows")]
        x = layout.place(x.astype(jnp.float32), "logit_rows", None, "table")
        x = layout.place(layout.place(x, "logit_rows", None, "halfway"), "rows", None, "stream")
        if not arch.tied:
            Table(arch, name="lm_head")()

        # The layers are unrolled, since a scan would copy each layer's weights out of a stacked
        # array. They share one jitted function, so only the first is traced.
        settings = _Settings(
            arch, self.dtype, self.attention_dtype, layout, self.lora_scale, attend
        )
        block = Block(settings, parent=None)
        run = jax.jit(rematerialised(block.apply) if self.remat else block.apply)
        init, kept = jax.jit(block.init), []
        for i, context in enumerate(contexts):
            name = f"layers.{i}"
            if self.is_initializing():
                fresh = init(self.make_rng("params"), x, rotation, context)
                self.put_variable("params", name, fresh["params"])
            params: Params = self.get_variable("params", name)
            if self.remat:
                params, x = self._with_gradient_barrier(params, x)
            layer = functools.partial(run, {"params": params}, x, rotation, context)
            is_last = i == len(contexts) - 1
            x, result = _only_for(wanted, layer) if is_last and wanted is not None else layer()
            kept.append(result)
            self.sow("intermediates", "layers", x)
        return RMSNorm(arch.norm_epsilon, name="norm")(x), kept

    @nn.nowrap
    def _with_gradient_barrier(self, params: Params, x: Hidden) -> tuple[Params, Hidden]:
        """Makes the backward pass finish a layer's weight gradients before it starts the next.

        On a mesh, the TPU's scheduler would delay them and so keep every layer's activations.
        """
        leaves = flatten_dict(params)
        trained = {at: y for at, y in leaves.items() if not self.lora_scale or "lora" in at[-1]}
        trained, x = weights_first(trained, x)
        return self.layout.place_params(unflatten_dict(leaves | trained)), x


def _only_for(wanted: Bool[Array, "B T"], layer: Callable[..., tuple]) -> tuple[Hidden, Any]:
    """Runs `layer` for half of the tokens, if the `wanted` ones of every row fit in that."""
    outputs = Selection.where(wanted, count=(half := wanted.shape[1] // 2))
    return jax.lax.cond(wanted.sum(axis=1).max() <= half, lambda: layer(outputs), layer)


def apply(model: Decoder, params: Params, *inputs: Any) -> tuple[Hidden, list[Any]]:
    return cast(tuple, model.apply({"params": params}, *inputs))


def _attend_in_pack(
    layout: Layout,
    kernel: Kernel,
    queries: Float[Array, "B K R T D"],
    memory: KeyValues,
    visible_until: Int[Array, "B T"],
) -> tuple[Float[Array, "B K R T D"], KeyValues]:
    """Runs `pack_attention` on each device's shard, so each skips the tiles its packs mask out."""
    # An axis of size 1, such as a single pack's, stays unsharded.
    rows = "rows" if len(queries) > 1 else None
    heads = rows, "heads"
    attend = layout.on_each_device(
        lambda *inputs: (pack_attention(*inputs, kernel=kernel),), (heads, heads, (rows,)), (heads,)
    )
    return attend(queries, memory, visible_until)[0], memory


def forward(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
    wanted: Bool[Array, "B T"] | None = None,
) -> tuple[Hidden, list[KeyValues]]:
    """Returns the final hidden states of packs, and each layer's keys and values."""
    return apply(model, params, tokens, positions, *_in_pack(model, visible_until), wanted)


def layer_outputs(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
) -> list[Hidden]:
    """Each layer's hidden states. As in transformers, the last has passed the final norm."""
    inputs = tokens, positions, *_in_pack(model, visible_until)
    (hidden, _), sown = cast(
        tuple, model.apply({"params": params}, *inputs, mutable="intermediates")
    )
    return [*sown["intermediates"]["layers"][:-1], hidden]


def _in_pack(model: Decoder, visible_until: Int[Array, "B T"]) -> tuple[Attend, list[Any]]:
    attend = functools.partial(_attend_in_pack, model.layout, model.kernel)
    return attend, [visible_until] * model.architecture.layers


def output_head(model: Decoder, params: Params) -> Float[Array, "V hidden"]:
    """The matrix that turns hidden states into logits, sharded along the vocabulary."""
    head = params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]
    return model.layout.place(head, "vocabulary")


def init_params(architecture: Architecture, key: Array) -> Params:
    one, contexts = jnp.ones((1, 1), jnp.int32), [None] * architecture.layers
    variables = Decoder(architecture).init(key, one, one, lambda x, *_: (x, None), contexts)
    return variables["params"]

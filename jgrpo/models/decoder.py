"""One decoder for every family. Parameters have Hugging Face's names and layouts."""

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
from jgrpo.models.blocks import Attend, Block, Hidden, RMSNorm, Settings, Table, scaled
from jgrpo.models.layout import Layout
from jgrpo.ops.attention import Kernel, KeyValues, Paging, Window, pack_attention
from jgrpo.ops.masks import Selection
from jgrpo.ops.remat import rematerialised, weights_first
from jgrpo.ops.rope import rotation_at

Params: TypeAlias = dict[str, Any]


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
        rotations = {
            rope: rope and rotation_at(positions, frequencies=rope.frequencies, scale=rope.scale)
            for rope in dict.fromkeys(map(arch.rope_in, range(arch.layers)))
        }
        x = Table(arch, name="embed_tokens")()[layout.place(tokens, "logit_rows")]
        x = scaled(x.astype(jnp.float32), arch.embedding_scale)
        x = layout.place(x, "logit_rows", None, "table")
        x = layout.place(layout.place(x, "logit_rows", None, "halfway"), "rows", None, "stream")
        if not arch.tied:
            Table(arch, name="lm_head")()

        # The layers are unrolled, since a scan would copy each layer's weights out of a stacked
        # array. They share one jitted function, so only the first of each kind is traced.
        settings = Settings(arch, self.dtype, self.attention_dtype, layout, self.lora_scale, attend)
        block = Block(settings, parent=None)
        run = jax.jit(rematerialised(block.apply) if self.remat else block.apply)
        init, kept = jax.jit(block.init), []
        for i, context in enumerate(contexts):
            name, rotation = f"layers.{i}", rotations[arch.rope_in(i)]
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
        return RMSNorm(arch, name="norm")(x), kept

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
    mask: tuple[Int[Array, "B T"], Window | None],
) -> tuple[Float[Array, "B K R T D"], KeyValues]:
    """Runs `pack_attention` on each device's shard, so each skips the tiles its packs mask out."""
    # An axis of size 1, such as a single pack's, stays unsharded.
    rows = "rows" if len(queries) > 1 else None
    heads = rows, "heads"
    attend = layout.on_each_device(
        lambda queries, memory, mask: (pack_attention(queries, memory, *mask, kernel=kernel),),
        (heads, heads, (rows,)),
        (heads,),
    )
    return attend(queries, memory, mask)[0], memory


def forward(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
    wanted: Bool[Array, "B T"] | None = None,
) -> tuple[Hidden, list[KeyValues]]:
    """Returns the final hidden states of packs, and each layer's keys and values."""
    attend, masks = _in_pack(model, positions, visible_until)
    return apply(model, params, tokens, positions, attend, masks, wanted)


def layer_outputs(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
) -> list[Hidden]:
    """Each layer's hidden states. As in transformers, the last has passed the final norm."""
    inputs = tokens, positions, *_in_pack(model, positions, visible_until)
    (hidden, _), sown = cast(
        tuple, model.apply({"params": params}, *inputs, mutable="intermediates")
    )
    return [*sown["intermediates"]["layers"][:-1], hidden]


def _in_pack(
    model: Decoder, positions: Int[Array, "B T"], visible_until: Int[Array, "B T"]
) -> tuple[Attend, list[Any]]:
    arch = model.architecture
    attend = functools.partial(_attend_in_pack, model.layout, model.kernel)
    windowed = arch.windowed_within(positions.shape[1])
    window = Window.of(positions, arch.window) if arch.window and windowed else None
    return attend, [(visible_until, window if i in windowed else None) for i in range(arch.layers)]


def output_head(model: Decoder, params: Params) -> Float[Array, "V hidden"]:
    """The matrix that turns hidden states into logits, sharded along the vocabulary."""
    head = params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]
    return model.layout.place(head, "vocabulary")


def init_params(architecture: Architecture, key: Array) -> Params:
    one, contexts = jnp.ones((1, 1), jnp.int32), [None] * architecture.layers
    variables = Decoder(architecture).init(key, one, one, lambda x, *_: (x, None), contexts)
    return variables["params"]

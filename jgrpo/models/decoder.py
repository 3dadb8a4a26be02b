"""One decoder for every family. Parameters have Hugging Face's names and layouts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jgrpo.models.architecture import Architecture
from jgrpo.models.blocks.basic import RMSNorm, Table, scaled
from jgrpo.models.blocks.layer import Block
from jgrpo.models.blocks.settings import Attend, Hidden, Settings
from jgrpo.models.layout import Layout
from jgrpo.ops.attention import Kernel, KeyValues, Paging, Window, pack_attention
from jgrpo.ops.experts.routing import Routes, Routing
from jgrpo.ops.linear_attention import Projected, Tree, pack_delta_net
from jgrpo.ops.masks import Selection
from jgrpo.ops.remat import rematerialised, weights_first
from jgrpo.ops.rope import rotation_at

Params: TypeAlias = dict[str, Any]


class Outputs(NamedTuple):
    hidden: Hidden
    kept: list[Any]  # The second result of each layer's `Attend` or `Recur`.
    routes: Routes | None  # None without experts.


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
        routing: Routing | None = None,
    ) -> Outputs:
        """If only some tokens' states are `wanted`, those of the others may be junk."""
        arch, layout = self.architecture, self.layout
        routings = _by_layer(routing or Routing(jnp.ones(tokens.shape, bool)), arch.sparse_layers)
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
        # array. They share jitted functions, so only the first of each kind is traced.
        settings = Settings(arch, self.dtype, self.attention_dtype, layout, self.lora_scale, attend)
        kinds, results = [self._jitted(settings, is_linear) for is_linear in (False, True)], []
        for i, context in enumerate(contexts):
            init, run = kinds[i in arch.linear_layers]
            name, constants = f"layers.{i}", (rotations[arch.rope_in(i)], context, routings.get(i))
            if self.is_initializing():
                fresh = init(self.make_rng("params"), x, *constants)
                self.put_variable("params", name, fresh["params"])
            params: Params = self.get_variable("params", name)
            if self.remat:
                params, x = self._with_gradient_barrier(params, x)
            layer = functools.partial(run, {"params": params}, x, *constants)
            is_last = i == len(contexts) - 1
            x, result = _only_for(wanted, layer) if is_last and wanted is not None else layer()
            results.append(result)
            self.sow("intermediates", "layers", x)
        routes = [results[i][1] for i in arch.sparse_layers]
        stacked = jax.tree.map(lambda *each: jnp.stack(each, axis=2), *routes) if routes else None
        return Outputs(RMSNorm(arch, name="norm")(x), [kept for kept, _ in results], stacked)

    @nn.nowrap
    def _jitted(self, settings: Settings, is_linear: bool) -> tuple[Callable, Callable]:
        """The functions that initialise and apply one kind of layer."""
        block = Block(settings, is_linear, parent=None)
        run = rematerialised(block.apply) if self.remat else block.apply
        return jax.jit(block.init), jax.jit(run)

    @nn.nowrap
    def _with_gradient_barrier(self, params: Params, x: Hidden) -> tuple[Params, Hidden]:
        """Makes the backward pass finish a layer's weight gradients before it starts the next.

        On a mesh, the TPU's scheduler would delay them and so keep every layer's activations.
        """
        leaves = flatten_dict(params)
        trained = {at: y for at, y in leaves.items() if not self.lora_scale or "lora" in at[-1]}
        trained, x = weights_first(trained, x)
        return self.layout.place_params(unflatten_dict(leaves | trained)), x


def _by_layer(routing: Routing, layers: tuple[int, ...]) -> dict[int, Routing]:
    is_used, replayed = routing
    own = (None if replayed is None else replayed[:, :, i] for i in range(len(layers)))
    return {layer: Routing(is_used, x) for layer, x in zip(layers, own, strict=True)}


def _only_for(wanted: Bool[Array, "B T"], layer: Callable[..., tuple]) -> tuple[Hidden, Any]:
    """Runs `layer` for half of the tokens, if the `wanted` ones of every row fit in that."""
    outputs = Selection.where(wanted, count=(half := wanted.shape[1] // 2))
    return jax.lax.cond(wanted.sum(axis=1).max() <= half, lambda: layer(outputs), layer)


def apply(model: Decoder, params: Params, *inputs: Any) -> Outputs:
    return cast(Outputs, model.apply({"params": params}, *inputs))


def _attend_in_pack(
    layout: Layout,
    kernel: Kernel,
    queries: Float[Array, "B K R T D"],
    memory: KeyValues,
    sinks: Float[Array, "K R"] | None,
    mask: tuple[Int[Array, "B T"], Window | None],
) -> tuple[Float[Array, "B K R T D"], None]:
    """Runs `pack_attention` on each device's shard, so each skips the tiles its packs mask out."""
    # An axis of size 1, such as a single pack's, stays unsharded.
    rows = "rows" if len(queries) > 1 else None
    heads = rows, "heads"

    def locally(queries: Array, memory: KeyValues, sinks: Array, mask: tuple) -> tuple[Array]:
        return (pack_attention(queries, memory, *mask, sinks=sinks, kernel=kernel),)

    attend = layout.on_each_device(locally, (heads, heads, ("heads",), (rows,)), (heads,))
    return attend(queries, memory, sinks, mask)[0], None


def _recur_in_pack(
    model: Decoder, tree: Tree, given: Projected, filters: Float[Array, "W K channels"]
) -> tuple[Float[Array, "B T H Dv"], None]:
    """Runs `pack_delta_net` on each device's shard. Only its inputs are kept for the gradient."""
    sizes = model.architecture.delta_net
    assert sizes
    rows = "rows" if len(given.rates) > 1 else None
    heads = rows, None, "heads"

    @rematerialised
    def mix(filters: Array, given: Projected, tree: Tree) -> tuple[Array, None]:
        return pack_delta_net(
            given, filters, tree, key_size=sizes.key_size, dtype=model.dtype
        ), None

    inputs = (None, "heads"), heads, (rows,)
    return model.layout.on_each_device(mix, inputs, (heads, ()))(filters, given, tree)


def forward(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
    wanted: Bool[Array, "B T"] | None = None,
    routing: Routing | None = None,
) -> tuple[Hidden, Routes | None]:
    """Returns the final hidden states of packs, and the experts that their tokens went to."""
    attend, masks = _in_pack(model, positions, visible_until)
    hidden, _, routes = apply(model, params, tokens, positions, attend, masks, wanted, routing)
    return hidden, routes


def layer_outputs(
    model: Decoder,
    params: Params,
    tokens: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    visible_until: Int[Array, "B T"],
) -> list[Hidden]:
    """Each layer's hidden states. As in transformers, the last has passed the final norm."""
    inputs = tokens, positions, *_in_pack(model, positions, visible_until)
    (hidden, *_), sown = cast(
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
    masks = [(visible_until, window if i in windowed else None) for i in range(arch.layers)]
    if not arch.delta_net:
        return attend, masks
    recur = Partial(functools.partial(_recur_in_pack, model), Tree.of(visible_until))
    return attend, [recur if i in arch.linear_layers else mask for i, mask in enumerate(masks)]


def output_head(model: Decoder, params: Params) -> Float[Array, "V hidden"]:
    """The matrix that turns hidden states into logits, sharded along the vocabulary."""
    head = params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]
    return model.layout.place(head, "vocabulary")


def init_params(architecture: Architecture, key: Array) -> Params:
    model, one = Decoder(architecture), jnp.ones((1, 1), jnp.int32)
    _, contexts = _in_pack(model, one, one)
    return model.init(key, one, one, lambda x, *_: (x, None), contexts)["params"]

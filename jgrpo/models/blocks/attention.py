"""The block of softmax attention. The caller's `attend` does the attending."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgrpo.models.blocks.basic import Linear, RMSNorm, scaled
from jgrpo.models.blocks.settings import Hidden, Settings
from jgrpo.ops.attention import KeyValues
from jgrpo.ops.masks import Selection
from jgrpo.ops.rope import Rotation, rotate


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
        gates = None
        if arch.has_output_gate:  # Each head's query is followed by its gate.
            both = queries.reshape(rows, length, arch.heads, 2, arch.head_size)
            queries, gates = (y.reshape(rows, length, -1) for y in jnp.unstack(both, axis=3))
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
        mixed = mixed if gates is None else mixed * jax.nn.sigmoid(gates)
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
        query = layer(2 * wide if arch.has_output_gate else wide, name="q_proj")
        queries = outputs.spread(query(outputs.pick(x))) if outputs else query(x)
        return [queries, layer(narrow, name="k_proj")(x), layer(narrow, name="v_proj")(x)]

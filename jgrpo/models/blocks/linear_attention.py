"""The block that takes attention's place in a hybrid's linear layers: Gated DeltaNet."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgrpo.models.blocks.basic import Linear, RMSNorm
from jgrpo.models.blocks.settings import Hidden, Recur, Settings
from jgrpo.models.family import DeltaNet
from jgrpo.ops.linear_attention import Projected
from jgrpo.ops.masks import Selection


class Filters(nn.Module):
    """The weights of the short convolution, in which each channel has a filter of its own."""

    width: int

    @nn.compact
    def __call__(self, channels: int) -> Float[Array, "W channels"]:
        return self.param("weight", nn.initializers.normal(0.02), (channels, 1, self.width))[:, 0].T


class LinearAttention(nn.Module):
    settings: Settings
    sizes: DeltaNet

    @nn.compact
    def __call__(self, x: Hidden, recur: Recur, outputs: Selection | None) -> tuple[Hidden, Any]:
        arch, layout, sizes = self.settings.architecture, self.settings.layout, self.sizes
        layer = functools.partial(Linear, self.settings, use_bias=False)
        channels = self._by_key_head(layer(sizes.channels, name="in_proj_qkv")(x))
        filters = self._by_key_head(Filters(sizes.width, name="conv1d")(sizes.channels))
        # Each head forgets at a speed of its own, over a time step that the token chooses.
        speeds = jnp.exp(self.param("A_log", nn.initializers.zeros, (sizes.heads,)))
        bias = self.param("dt_bias", nn.initializers.constant(-3), (sizes.heads,))
        log_decays = -speeds * jax.nn.softplus(layer(sizes.heads, name="in_proj_a")(x) + bias)
        rates = jax.nn.sigmoid(layer(sizes.heads, name="in_proj_b")(x))
        mixed, kept = recur(Projected(channels, log_decays, rates), filters)

        x, mixed = jax.tree.map(outputs.pick, (x, mixed)) if outputs else (x, mixed)
        gates = jax.nn.silu(layer(sizes.values, name="in_proj_z")(x))
        mixed = RMSNorm(arch, has_offset=False, name="norm")(mixed).reshape(gates.shape)
        mixed = layout.place(mixed, "rows", None, "heads")
        return layer(arch.hidden_size, name="out_proj")(mixed * gates), kept

    @nn.nowrap
    def _by_key_head(self, x: Float[Array, "*batch all"]) -> Float[Array, "*batch K channels"]:
        """Regroups the channels, which are stored as all the queries, all keys and all values."""
        heads, keys = self.sizes.key_heads, self.sizes.key_heads * self.sizes.key_size
        parts = jnp.split(x, [keys, 2 * keys], axis=-1)
        return jnp.concatenate([y.reshape(*x.shape[:-1], heads, -1) for y in parts], axis=-1)

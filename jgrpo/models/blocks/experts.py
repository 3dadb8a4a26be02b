"""The block that takes the MLP's place in a mixture of experts: a router, and many small MLPs."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgrpo.models.blocks.settings import Hidden, Settings
from jgrpo.models.family import Experts
from jgrpo.models.layout import EXPERT_MATRICES
from jgrpo.ops.experts.mixture import Tiling, mix
from jgrpo.ops.experts.routing import Routes, Routing, route
from jgrpo.ops.matmul import linear
from jgrpo.ops.remat import swiglu


class Affine(nn.Module):
    """A weight, or a stack of them, and any bias.

    A stack of biases is stored flat, since only vectors escape weight decay and rounding.
    """

    shape: tuple[int, ...]
    has_bias: bool

    @nn.compact
    def __call__(self) -> dict[str, Array]:
        leaves = {"weight": self.param("weight", nn.initializers.normal(0.02), self.shape)}
        if self.has_bias:
            size = leaves["weight"].size // self.shape[-1]
            bias = self.param("bias", nn.initializers.zeros, (size,))
            leaves["bias"] = bias.reshape(self.shape[:-1])
        return leaves


class Stacks(nn.Module):
    """The weights of a layer's experts, with the experts along the first axis."""

    experts: Experts

    @nn.compact
    def __call__(self, hidden: int) -> dict[str, dict[str, Array]]:
        count, size = self.experts.total, self.experts.size
        shapes = dict.fromkeys(("gate_proj", "up_proj"), (count, size, hidden))
        shapes["down_proj"] = count, hidden, size
        return {
            name: Affine(shape, self.experts.has_bias, name=name)()
            for name, shape in shapes.items()
        }


def _expert(
    experts: Experts, dtype: DTypeLike, weights: dict[str, Any], x: Float[Array, "rows hidden"]
) -> Float[Array, "rows hidden"]:
    def project(name: str, x: Array) -> Array:
        return linear(x, weights[name]["weight"], dtype) + weights[name].get("bias", 0)

    gate, up = project("gate_proj", x), project("up_proj", x)
    if not experts.clamp:
        return project("down_proj", swiglu(gate, up))
    limit, slope = experts.clamp
    gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return project("down_proj", gate * jax.nn.sigmoid(slope * gate) * (up + 1))


class SparseMLP(nn.Module):
    """Each device runs the experts that it holds, on the tokens of its whole fsdp group."""

    settings: Settings
    experts: Experts

    @nn.compact
    def __call__(self, x: Hidden, routing: Routing) -> tuple[Hidden, Routes]:
        experts, layout = self.experts, self.settings.layout
        router = Affine((experts.total, x.shape[-1]), experts.has_bias, name=experts.router)()
        # In 16 bits, rounding would decide between experts whose scores are close.
        logits = linear(x, router["weight"], jnp.float32) + router.get("bias", 0)
        gates, routes = route(logits, routing, active=experts.active, normalises=experts.normalises)

        stacks = Stacks(experts, name="experts")(x.shape[-1])
        if experts.has_bias:  # Every tensor shard adds it to its part of the sum.
            stacks["down_proj"]["bias"] /= layout.mesh.shape["tensor"]
        weights = flatten_dict(stacks)
        axes = [EXPERT_MATRICES[name][: y.ndim] for (name, _), y in weights.items()]
        rows = "logit_rows" if len(x) > 1 else None
        on_each_device = layout.on_each_device(
            functools.partial(self._own_part, list(weights)),
            (*[(rows,)] * 3, ("experts",), *axes),
            (("expert_shards", rows),),
        )
        numbers = jnp.arange(experts.total)
        (parts,) = on_each_device(x, gates, routes.chosen, numbers, *weights.values())
        return layout.place(parts.sum(axis=0), "rows", None, "stream"), layout.place(routes, "rows")

    @nn.nowrap
    def _own_part(
        self,
        paths: list[tuple[str, str]],
        x: Hidden,
        gates: Float[Array, "B T k"],
        chosen: Int[Array, "B T k"],
        held: Int[Array, "local"],
        *weights: Array,
    ) -> tuple[Float[Array, "1 B T hidden"]]:
        """One device's part of the output. `held` has the numbers of its experts."""
        settings, experts = self.settings, self.experts
        tokens = [y.reshape(-1, y.shape[-1]) for y in (x, gates, chosen - held[0])]
        on_cpu = settings.layout.device.platform == "cpu"
        tiling = Tiling.of(queue=gates.size / experts.total, held=len(held), on_cpu=on_cpu)
        expert = functools.partial(_expert, experts, settings.dtype)
        stacks = unflatten_dict(dict(zip(paths, weights, strict=True)))
        mixed = mix(expert, tiling, bool(settings.lora_scale), stacks, *tokens)
        return (mixed.reshape(1, *x.shape),)

"""One layer of the decoder: attention and an MLP, each with its norms and its residual."""

from typing import Any

import flax.linen as nn
import jax

from jgrpo.models.blocks.attention import Attention
from jgrpo.models.blocks.basic import MLP, RMSNorm
from jgrpo.models.blocks.experts import SparseMLP
from jgrpo.models.blocks.linear_attention import LinearAttention
from jgrpo.models.blocks.settings import Hidden, Settings
from jgrpo.ops.experts.routing import NO_EXPERT, Routes, Routing
from jgrpo.ops.masks import Selection
from jgrpo.ops.rope import Rotation


class Block(nn.Module):
    """A layer. If it is given a `routing`, it has experts in the MLP's place."""

    settings: Settings
    is_linear: bool  # Whether it has linear attention.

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

        update, kept = self._attention(
            norm(x, arch.norms.before_attention), rotation, context, outputs
        )
        x = (outputs.pick(x) if outputs else x) + norm(update, arch.norms.after_attention)
        update, routes = self._mlp(norm(x, arch.norms.before_mlp), routing, outputs)
        x += norm(update, arch.norms.after_mlp)
        return outputs.spread(x) if outputs else x, (kept, routes)

    @nn.nowrap
    def _attention(
        self, x: Hidden, rotation: Rotation | None, context: Any, outputs: Selection | None
    ) -> tuple[Hidden, Any]:
        if self.is_linear and (sizes := self.settings.architecture.delta_net):
            return LinearAttention(self.settings, sizes, name="linear_attn")(x, context, outputs)
        return Attention(self.settings, name="self_attn")(x, rotation, context, outputs)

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

"""Choosing each token's experts, or replaying the sampler's choice, and counting their load."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

NO_EXPERT = -1
EXPERT_DTYPE = np.dtype("<i2")  # Of an expert's number, wherever choices are stored.


class Routing(NamedTuple):
    """What the routers are told. `L` counts the layers that have experts; one layer's lacks it."""

    is_used: Bool[Array, "B T"]  # Padding goes to no expert.
    replayed: Int[Array, "B T *L k"] | None = None  # With `NO_EXPERT`, the router chooses.


class Routes(NamedTuple):
    """What the routers did."""

    chosen: Int[Array, "B T *L k"]  # `NO_EXPERT` for padding.
    overruled: Int[Array, "B T *L"]  # How many of them the router would not have chosen itself.


def route(
    logits: Float[Array, "B T E"], routing: Routing, *, active: int, normalises: bool
) -> tuple[Float[Array, "B T k"], Routes]:
    """Returns the chosen experts' weights: their softmax among themselves, or else among all.

    Replay (Ma et al. 2025) fixes only the choice, so the router still learns through the weights.
    """
    chosen = own = jax.lax.top_k(jax.lax.stop_gradient(logits), active)[1]
    if routing.replayed is not None:
        chosen = jnp.where(routing.replayed == NO_EXPERT, own, routing.replayed)
    picked = jnp.take_along_axis(logits, chosen, axis=-1)
    total = jax.nn.logsumexp(picked if normalises else logits, axis=-1, keepdims=True)
    overruled = (chosen[..., None] != own[..., None, :]).all(axis=-1).sum(axis=-1)
    chosen = jnp.where(routing.is_used[..., None], chosen, NO_EXPERT).astype(EXPERT_DTYPE)
    return jnp.exp(picked - total), Routes(chosen, overruled * routing.is_used)


class Load(NamedTuple):
    """Counts of routed tokens, which add up over micro-batches."""

    tokens: Float[Array, "L E"]
    overruled: Float[Array, ""]

    @classmethod
    def of(cls, routes: Routes, *, count: int) -> "Load":
        tokens = (routes.chosen[..., None] == jnp.arange(count)).sum(axis=(0, 1, 3))
        return cls(tokens.astype(jnp.float32), routes.overruled.sum().astype(jnp.float32))

    def metrics(self) -> dict[str, float]:
        tokens = np.asarray(self.tokens)
        busiest = tokens.max(axis=1) / np.maximum(tokens.sum(axis=1), 1) * tokens.shape[1]
        return {
            "experts/max_load": float(busiest.max()),
            "experts/mean_max_load": float(busiest.mean()),
            "experts/idle": float((tokens == 0).mean()),
            "experts/overruled": float(self.overruled) / max(float(tokens.sum()), 1),
        }

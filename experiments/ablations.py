"""Four ablations of the quickstart, each a few lines. `docs/comparing.md` has their comparison."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

PerResponse = Float[np.ndarray, " G"]
PerToken = Float[Array, "packs tokens"]


def positive_only(rewards: PerResponse, **more: Any) -> PerResponse:
    """An advantage: reinforce the responses above the group's mean, and leave the others alone."""
    return np.maximum(rewards - rewards.mean(), 0) / (rewards.std() + 1e-8)


def negative_only(rewards: PerResponse, **more: Any) -> PerResponse:
    """An advantage: the other half, which only pushes the worse responses down."""
    return np.minimum(rewards - rewards.mean(), 0) / (rewards.std() + 1e-8)


def unsure_tokens(logprobs: PerToken, advantages: PerToken, below: float = 0.9) -> tuple:
    """A loss: REINFORCE on the tokens that the model was not already sure of."""
    is_unsure = jnp.exp(logprobs) < below
    return jnp.where(is_unsure, -advantages * logprobs, 0), {"unsure": is_unsure}


def lion(learning_rate: float) -> optax.GradientTransformation:
    """An optimizer: Lion's steps are larger than Adam's, so it gets a third of the rate."""
    return optax.lion(learning_rate / 3, weight_decay=0)

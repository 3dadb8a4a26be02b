"""The built-in optimizers. Like a user's `optimizer.kind`, each returns an Optax transformation.

`learner/optimizer.py` adds gradient clipping, weight decay and the schedule.
"""

from typing import Any

import jax
import optax
from optax import GradientTransformation
from optax.contrib import MuonDimensionNumbers

# Muon's updates are scaled to the RMS that AdamW's have in a long run (arXiv 2502.16982).
_ADAM_RMS = 0.2


def adamw(learning_rate: float, b1: float, b2: float, eps: float) -> GradientTransformation:
    """Its state is Adam's moments alone, as every checkpoint since format 1 holds them."""
    adam = optax.scale_by_adam(b1, b2, eps)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        direction, state = adam.update(gradient, state)
        return optax.tree.scale(-learning_rate, direction), state

    return GradientTransformation(adam.init, update)


def sgd(learning_rate: float, momentum: float = 0.0) -> GradientTransformation:
    return optax.sgd(learning_rate, _checked(momentum) or None)


def muon(
    learning_rate: float, b1: float, b2: float, eps: float, momentum: float = 0.95
) -> GradientTransformation:
    def axes_of(path: tuple, x: Any) -> MuonDimensionNumbers | None:
        # Each expert in a stack is a matrix of its own. A convolution's filters are not matrices.
        if x.ndim == 3 and path[-2].key != "conv1d":
            return MuonDimensionNumbers(1, 2)
        is_hidden_matrix = x.ndim == 2 and path[0].key not in ("embed_tokens", "lm_head")
        return MuonDimensionNumbers() if is_hidden_matrix else None  # None chooses Adam.

    return optax.contrib.muon(
        learning_rate,
        beta=_checked(momentum),
        eps=eps,
        adam_b1=b1,
        adam_b2=b2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes_of, params),
        consistent_rms=_ADAM_RMS,
    )


def adafactor(learning_rate: float) -> GradientTransformation:
    # Unscaled, a learning rate means what it does for Adam, and LoRA's zero matrices can grow.
    return optax.adafactor(learning_rate, multiply_by_parameter_scale=False)


def _checked(momentum: float) -> float:
    if not 0 <= momentum < 1:
        raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}")
    return momentum

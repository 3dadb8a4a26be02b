"""PODS (arXiv 2504.13818) as an advantage: `loss.advantages=experiments/pods.py:pods:keep=4`."""

from typing import Any

import numpy as np
from jaxtyping import Float

PerResponse = Float[np.ndarray, " G"]


def pods(rewards: PerResponse, eps: float, keep: int = 4, **more: Any) -> PerResponse:
    """Standardises the `keep` rewards of greatest variance. The others' 0 spares their update."""
    order, size = np.argsort(rewards, kind="stable"), min(int(keep), len(rewards))
    # Such a subset always consists of some of the lowest rewards and some of the highest.
    subsets = [np.r_[order[:low], order[len(order) - size + low :]] for low in range(size + 1)]
    chosen = max(subsets, key=lambda subset: rewards[subset].var())
    advantages = np.zeros_like(rewards)
    advantages[chosen] = (rewards[chosen] - rewards[chosen].mean()) / (rewards[chosen].std() + eps)
    return advantages

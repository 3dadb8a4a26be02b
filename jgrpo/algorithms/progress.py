"""Advantages for single tokens, from a verifier's scores of each response's beginnings.

A response's one advantage reaches all its tokens alike, so the few that earned it are lost in the
noise of the others. Here a change of score goes to the token that caused it and those just before.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float


def token_advantages(
    progress: Sequence[Float[np.ndarray, "tokens goals"]], *, discount: float
) -> list[Float[np.ndarray, " tokens"]]:
    """Returns each token's discounted return, less the group's mean return at that position.

    `progress` has each response's scores, from 0 to 1, after each of its tokens. A token's reward
    is the change in those, each weighted by how far the group ends from that goal. Without that
    weight, a goal that is always met would be met ever sooner, at the cost of all the others.
    """
    shortfall = 1 - np.mean([scores[-1] for scores in progress], axis=0)
    returns = np.zeros((len(progress), max(map(len, progress)) + 1))
    for row, scores in zip(returns, progress, strict=True):
        row[: len(scores)] = np.diff(scores @ shortfall, prepend=0.0)
    for t in reversed(range(returns.shape[1] - 1)):
        returns[:, t] += discount * returns[:, t + 1]
    returns -= returns.mean(axis=0)
    return [row[: len(scores)] for row, scores in zip(returns, progress, strict=True)]

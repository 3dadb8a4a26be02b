"""Statistics of held-out accuracy: pass@k and a confidence interval."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def pass_at(k: int, solved: Sequence[int], samples: int) -> float:
    """Returns the unbiased estimate of pass@k (arXiv 2107.03374).

    `solved` has, for each problem, how many of its `samples` responses were right.
    """
    ways = math.comb(samples, k)
    return statistics.fmean(1 - math.comb(samples - count, k) / ways for count in solved)


def interval(solved: Sequence[int], tries: Sequence[int]) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the accuracy, from each problem's successes and tries.

    A problem's tries are correlated, so the interval uses an effective sample size: the number of
    independent tries whose mean would vary as much.
    """
    right, total = sum(solved), sum(tries)
    p = right / total
    residuals = (s * total - right * t for s, t in zip(solved, tries, strict=True))
    variance = sum(residual**2 for residual in residuals) / total**4
    n = min(p * (1 - p) / variance, total) if variance else len(tries)
    middle = p + _Z**2 / (2 * n)
    half = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    return max(min((middle - half) / scale, p), 0.0), min(max((middle + half) / scale, p), 1.0)


def reported_ks(samples: int) -> list[int]:
    """Returns the values of k for pass@k: the powers of two up to `samples`, and `samples`."""
    return sorted({samples, *(2**i for i in range(samples.bit_length()))})

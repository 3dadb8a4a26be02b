"""The names that `loss.kind`, `loss.advantages` and `optimizer.kind` take, for their help and docs.

Flag parsing imports this file and must not load JAX, so the functions themselves are elsewhere.
"""

from typing import Any, Literal, NamedTuple

Denominator = Literal["token", "sequence", "constant"]


class Method(NamedTuple):
    """The last four fields are the defaults of the `loss` keys of the same names."""

    summary: str
    surrogate: str  # The loss at each token: a function of `ops/surrogates.py`.
    # A method with the same gradient when every ratio is 1. The run warns if that is all it sees.
    on_policy_twin: str = ""
    clip_low: float | None = 0.2  # None if the surrogate does not use this bound.
    clip_high: float | None = 0.2
    denominator: Denominator = "token"
    advantages: Any = "standard"


DEFAULT_METHOD = "dapo"
METHODS = {
    "grpo": Method(
        "PPO's clipped loss, averaged within each response (arXiv 2402.03300)",
        "ppo",
        denominator="sequence",
    ),
    "dapo": Method(
        "a wider upper clip, averaged over all tokens (arXiv 2503.14476)", "ppo", clip_high=0.28
    ),
    "dr_grpo": Method(
        "no division by a response's length or a group's deviation (arXiv 2503.20783)",
        "ppo",
        denominator="constant",
        advantages="centered",
    ),
    "gspo": Method(
        "one ratio for a whole response, the geometric mean of its tokens' (arXiv 2507.18071)",
        "gspo",
        on_policy_twin="grpo",
        clip_low=3e-4,
        clip_high=4e-4,
        denominator="sequence",
    ),
    "cispo": Method(
        "the ratio is a clipped weight, so every token keeps its gradient (arXiv 2506.13585)",
        "cispo",
        on_policy_twin="dapo",
        clip_low=1.0,
        clip_high=0.28,
    ),
    "sapo": Method(
        "a smooth gate on the ratio in place of clipping (arXiv 2511.20347)",
        "sapo",
        on_policy_twin="grpo",
        clip_low=None,
        clip_high=None,
        denominator="sequence",
    ),
    "rloo": Method(
        "a whole response is one action, with a leave-one-out baseline (arXiv 2402.14740)",
        "rloo",
        denominator="sequence",
        advantages="rloo",
    ),
}

# Each name is a function of `algorithms/advantages.py`.
ADVANTAGES = {
    "standard": "the reward minus its group's mean, over the group's deviation",
    "centered": "the reward minus its group's mean",
    "rloo": "the reward minus the mean of the group's other rewards (arXiv 2402.14740)",
    "batch": "the reward minus its group's mean, over the batch's deviation (arXiv 2508.08221)",
    "per_reward": "each reward function's scores are standardised before they are added up "
    "(GDPO, arXiv 2601.05242)",
    "pass_at_k": "what a response adds to the best of k, as in pass_at_k:k=4 (arXiv 2508.10751)",
}

# Each name is a function of `algorithms/optimizers.py`.
OPTIMIZERS = {
    "adamw": "Adam with decoupled weight decay",
    "sgd": "plain gradient descent, or with momentum as in sgd:momentum=0.9",
    "muon": "orthogonalised momentum for the layers' matrices, and Adam for the other weights",
    "adafactor": "keeps only a row and a column of second moments for each matrix",
}

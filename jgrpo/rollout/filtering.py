"""Computing groups' advantages, and deciding whether each group is worth training on."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jgrpo.algorithms.estimator import Estimator, Scores, are_equal
from jgrpo.algorithms.progress import token_advantages
from jgrpo.batching.packing import Sample
from jgrpo.config.functions import free_name
from jgrpo.data.iterator import Draw
from jgrpo.engines.protocol import Response
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import hosts

# Why a group is dropped: its rewards all equal 0, the maximum or some other value; or nothing is
# left to learn once its truncated responses are masked.
FilterReason = Literal["zero", "solved", "other", "truncated"]
Outcome = Literal["trained", FilterReason, "failed"]
Advantage = float | Sequence[float]  # One for a response, or one for each of its tokens.


class Verdict(NamedTuple):
    """A scored group with its advantages, and whether it is trained on."""

    draw: Draw
    scored: ScoredGroup
    advantages: Sequence[float]
    outcome: Outcome
    samples: Sequence[Sample]  # Empty unless the outcome is "trained".


class Filter(NamedTuple):
    estimator: Estimator
    drop_equal_rewards: bool
    mask_truncated: bool
    mask_tools: bool = True
    format_weight: float = 0.0  # What the format adds to a reward.
    needs_reward: bool = True  # False if a teacher gives every response something to learn.
    progress_weight: float = 0.0
    progress_discount: float = 0.0

    def advantages(
        self, batch: Sequence[ScoredGroup], step: int, start: int = 0
    ) -> list[list[float]]:
        """Only the leader runs the estimator, so the hosts agree even if it is random."""
        return hosts.from_leader(
            lambda: self.estimator.advantages(list(map(self._scores, batch)), step, start)
        )

    def _scores(self, group: ScoredGroup) -> Scores:
        parts = [(term.name, term.weight, term.scores) for term in group.terms]
        if self.format_weight and group.formats:
            parts.append(("format", self.format_weight, group.formats))
        by_name: dict[str, list[float]] = {}
        weights = {}
        for name, weight, scores in parts:
            name = free_name(name, by_name)  # A row may name one verifier twice.
            by_name[name] = [x if isinstance(x, float | int) else math.nan for x in scores]
            weights[name] = weight
        lengths = [len(response.tokens) for response in group.responses]
        truncated = [response.finish_reason == "length" for response in group.responses]
        return Scores(group.rewards, lengths, truncated, by_name, weights)

    def judge(self, draw: Draw, scored: ScoredGroup, advantages: Sequence[float]) -> Verdict:
        """Returns a group's verdict. The baseline includes masked responses, not unscored ones."""
        samples = [
            self._sample(response, advantage)
            for response, reward, advantage in zip(
                scored.responses, scored.rewards, self._by_token(scored, advantages), strict=True
            )
            if response.tokens and not (self.needs_reward and math.isnan(reward))
            if not (self.mask_truncated and response.finish_reason == "length")
        ]
        outcome = self.outcome(scored, advantages, samples)
        if samples and not (any(advantages) or are_equal(scored.rewards)):
            outcome = "trained"  # The estimator chose zeros, and the loss may have other terms.
        return Verdict(draw, scored, advantages, outcome, samples if outcome == "trained" else [])

    def _by_token(self, scored: ScoredGroup, advantages: Sequence[float]) -> Sequence[Advantage]:
        """Adds each token's credit for progress, unless the rewards show nothing to learn."""
        totals: list[Any] = list(advantages)
        for term in (term for term in scored.terms if term.progress and any(advantages)):
            credits = token_advantages(term.progress, discount=self.progress_discount)
            weight = self.progress_weight * term.weight
            totals = [x + weight * credit for x, credit in zip(totals, credits, strict=True)]
        return totals

    def _sample(self, response: Response, advantage: Advantage) -> Sample:
        if not response.replies:
            return Sample(response.tokens, response.logprobs, advantage, experts=response.experts)
        logprobs = np.where(response.mask, response.logprobs, math.nan).tolist()
        mask = response.mask if self.mask_tools else None
        return Sample(response.tokens, logprobs, advantage, mask, experts=response.experts)

    def outcome(
        self, scored: ScoredGroup, advantages: Sequence[float], samples: Sequence[Sample]
    ) -> Outcome:
        if not scored.known_rewards and (self.needs_reward or not samples):
            return "failed"
        has_signal = any(sample.advantages.any() for sample in samples)
        if self.drop_equal_rewards and not (any(advantages) or has_signal):
            reward = scored.known_rewards[0]
            return "solved" if scored.is_solved(reward) else "other" if reward else "zero"
        if not samples or (self.drop_equal_rewards and not has_signal):
            return "truncated"
        return "trained"

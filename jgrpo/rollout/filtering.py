"""From a group's rewards to its advantages, and to whether it is worth training on."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jgrpo.data.iterator import Draw
from jgrpo.data.packing import Sample
from jgrpo.ops.advantages import group_advantages
from jgrpo.rollout.scoring import ScoredGroup

# Equal rewards of 0, of the maximum or of something else; or nothing to learn once the group's
# truncated responses are masked.
FilterReason = Literal["zero", "solved", "other", "truncated"]
Outcome = Literal["trained", FilterReason, "failed"]

_advantages = jax.jit(group_advantages, static_argnames="kind")


class Verdict(NamedTuple):
    draw: Draw
    scored: ScoredGroup
    advantages: Sequence[float]
    outcome: Outcome
    samples: Sequence[Sample]  # What to train on.


class Filter(NamedTuple):
    advantages: Literal["standard", "centered"]
    drop_equal_rewards: bool
    mask_truncated: bool

    def judge(self, draw: Draw, scored: ScoredGroup) -> Verdict:
        """A masked response stays in its group's baseline. One without a reward does not."""
        rewards = np.array(scored.rewards, np.float32)
        if len(rewards) == 1:  # REINFORCE: there is no group to take a baseline from.
            advantages = np.nan_to_num(rewards).tolist()
        else:
            advantages = _advantages(rewards, kind=self.advantages).tolist()
        samples = [
            Sample(response.tokens, response.logprobs, advantage)
            for response, reward, advantage in zip(
                scored.responses, rewards, advantages, strict=True
            )
            if not math.isnan(reward) and response.tokens
            if not (self.mask_truncated and response.finish_reason == "length")
        ]
        outcome = self._outcome(scored, advantages, samples)
        return Verdict(draw, scored, advantages, outcome, samples if outcome == "trained" else [])

    def _outcome(
        self, scored: ScoredGroup, advantages: Sequence[float], samples: Sequence[Sample]
    ) -> Outcome:
        if not scored.known_rewards:
            return "failed"
        if self.drop_equal_rewards and not any(advantages):
            reward = scored.known_rewards[0]
            return "solved" if scored.is_solved(reward) else "other" if reward else "zero"
        if not samples or (self.drop_equal_rewards and not any(s.advantage for s in samples)):
            return "truncated"
        return "trained"

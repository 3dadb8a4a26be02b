"""The stream: prompts in, scored groups with their advantages out."""

import collections
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jgrpo.data.iterator import PromptIterator
from jgrpo.data.packing import Group, Sample
from jgrpo.ops.advantages import group_advantages
from jgrpo.rollout.engine import Engine, Request
from jgrpo.rollout.scoring import ScoredGroup, Scorer, by_source, count_failures

_advantages = jax.jit(group_advantages, static_argnames="kind")
_SOURCE_METRICS = ("prompts", "reward/mean", "response/mean_length")


class Rollouts(NamedTuple):
    """One step's responses."""

    scored: list[ScoredGroup]  # Every group, before filtering.
    advantages: list[list[float]]  # Of each group in `scored`.
    groups: list[Group]  # What is left to train on.
    metrics: dict[str, float]


class Stream:
    """Synchronous: a batch is sampled from the newest weights, and scored, when it is asked for."""

    def __init__(
        self,
        prompts: PromptIterator,
        engine: Engine,
        scorer: Scorer,
        *,
        prompts_per_step: int,
        advantages: Literal["standard", "centered"],
        filter_equal_rewards: bool,
    ) -> None:
        self.engine = engine
        self.prompts, self._scorer = prompts, scorer
        self._size, self._kind, self._filter = prompts_per_step, advantages, filter_equal_rewards

    def get_state(self) -> dict[str, Any]:
        return {"prompts": self.prompts.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        if "drawn" in state:  # Format 1, which had the same order and saved only this count.
            collections.deque(itertools.islice(self.prompts, state["drawn"]), maxlen=0)
        else:
            self.prompts.set_state(state["prompts"])

    def next_batch(self) -> Rollouts:
        started = time.perf_counter()
        # One by one, so that a step can span the end of an epoch and needs no padding.
        draws = [d for batch in itertools.islice(self.prompts, self._size) for d in batch.draws]
        problems = [draw.row for draw in draws]
        responses = self.engine.generate([Request(d.group_id, d.row.tokens) for d in draws])
        sampled = time.perf_counter()

        scored = list(map(self._scorer.score, problems, responses))
        advantages = [
            _advantages(np.array(group.rewards, np.float32), kind=self._kind).tolist()
            for group in scored
        ]
        trainable = map(_trainable, scored, advantages)
        groups = [
            group
            for group in trainable
            if group.samples and (not self._filter or any(s.advantage for s in group.samples))
        ]
        metrics = _summarise(scored) | {
            "groups/trained": len(groups),
            "groups/filtered": len(scored) - len(groups),
            "time/sample": sampled - started,
            "time/score": time.perf_counter() - sampled,
        }
        for name, own in by_source(scored).items():
            summary = _summarise(own) | {"prompts": len(own)}
            metrics |= {f"source/{name}/{key}": summary[key] for key in _SOURCE_METRICS}
        return Rollouts(scored, advantages, groups, metrics)


def _trainable(group: ScoredGroup, advantages: Sequence[float]) -> Group:
    """The responses that have a reward."""
    rows = zip(group.responses, group.rewards, advantages, strict=True)
    samples = [Sample(r.tokens, r.logprobs, a) for r, reward, a in rows if not math.isnan(reward)]
    return Group(group.problem.tokens, samples)


def _summarise(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    responses = [response for group in groups for response in group.responses]
    rewards = [reward for group in groups for reward in group.rewards if not math.isnan(reward)]
    tokens = sum(len(response.tokens) for response in responses)
    return {
        "reward/mean": float(np.mean(rewards or math.nan)),
        "reward/std": float(np.std(rewards or math.nan)),
        **{f"reward/{name}": count for name, count in count_failures(groups).items()},
        "tokens/generated": tokens,
        "response/mean_length": tokens / len(responses),
        "response/truncated": sum(r.finish_reason == "length" for r in responses) / len(responses),
    }

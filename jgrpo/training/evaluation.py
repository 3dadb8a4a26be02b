"""Greedy accuracy on the held-out problems."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jgrpo.data.problem import Problem
from jgrpo.models.decoder import Params
from jgrpo.rollout.engine import Engine, Request
from jgrpo.rollout.scoring import ScoredGroup, Scorer, by_source, count_failures

_SOURCE_METRICS = ("prompts", "accuracy", "reward")


class Evaluation(NamedTuple):
    problems: Sequence[Problem]
    engine: Engine
    scorer: Scorer

    def run(self, params: Params) -> tuple[dict[str, float], list[ScoredGroup]]:
        """The metrics and the responses. A response without a reward counts as not solved."""
        started = time.perf_counter()
        self.engine.set_weights(params)
        problems = list(self.problems)
        groups = self.engine.generate([Request(i, p.tokens) for i, p in enumerate(problems)])
        scored = list(map(self.scorer.score, problems, groups))
        metrics = {f"eval/{key}": value for key, value in self._summarise(scored).items()}
        for name, own in by_source(scored).items():
            summary = self._summarise(own) | {"prompts": len(own)}
            metrics |= {f"eval/source/{name}/{key}": summary[key] for key in _SOURCE_METRICS}
        return metrics | {"time/eval": time.perf_counter() - started}, scored

    def _summarise(self, groups: Sequence[ScoredGroup]) -> dict[str, float]:
        rewards = np.array([group.rewards[0] for group in groups])
        best = np.array([self.scorer.max_score(group.problem) for group in groups])
        known, responses = rewards[~np.isnan(rewards)], [group.responses[0] for group in groups]
        metrics = {
            "accuracy": np.mean(rewards >= best - 1e-9),
            "reward": known.mean() if len(known) else np.nan,
            "mean_length": np.mean([len(response.tokens) for response in responses]),
            "truncated": np.mean([response.finish_reason == "length" for response in responses]),
            "unscored": count_failures(groups)["unscored"],
        }
        return {name: float(value) for name, value in metrics.items()}

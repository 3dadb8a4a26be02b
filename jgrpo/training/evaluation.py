"""Greedy accuracy on the held-out problems."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jgrpo.data.problem import Problem
from jgrpo.models.decoder import Params
from jgrpo.rollout.engine import Engine, Request
from jgrpo.rollout.scoring import ScoredGroup, Scorer, count_failures


class Evaluation(NamedTuple):
    problems: Sequence[Problem]
    engine: Engine
    scorer: Scorer

    def run(self, params: Params) -> tuple[dict[str, float], list[ScoredGroup]]:
        """The metrics and the responses. A response without a reward counts as not solved."""
        started = time.perf_counter()
        self.engine.set_weights(params)
        groups = self.engine.generate([Request(i, p.tokens) for i, p in enumerate(self.problems)])
        scored = list(map(self.scorer.score, self.problems, groups))
        rewards = np.array([group.rewards[0] for group in scored])
        known = rewards[~np.isnan(rewards)]
        metrics = {
            "eval/accuracy": np.mean(rewards >= self.scorer.max_score - 1e-9),
            "eval/reward": known.mean() if len(known) else np.nan,
            "eval/mean_length": np.mean([len(group[0].tokens) for group in groups]),
            "eval/truncated": np.mean([group[0].finish_reason == "length" for group in groups]),
            "eval/unscored": count_failures(scored)["unscored"],
            "time/eval": time.perf_counter() - started,
        }
        return {name: float(value) for name, value in metrics.items()}, scored

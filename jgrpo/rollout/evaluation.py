"""Accuracy on the held-out problems."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jgrpo.data.iterator import Draw
from jgrpo.data.problem import Problem
from jgrpo.rollout.buffer import Status
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.scored import ScoredGroup, by_source, count_failures, term_metrics

_WITHOUT_REWARD = "mean_length", "truncated"


class Evaluation(NamedTuple):
    """Evaluates with a separate buffer and seed, so that training is not affected."""

    problems: Sequence[Problem]
    collector: Collector
    samples: int
    shuffle_seed: int | None
    has_reward: bool

    def run(
        self, step: int, on_progress: Callable[[int], None] | None = None
    ) -> tuple[dict[str, float], list[ScoredGroup]]:
        """Returns the metrics and scored groups. The engine must hold the weights of `step`."""
        buffer = self.collector.buffer
        order = np.arange(len(self.problems))
        if self.shuffle_seed is not None:
            np.random.default_rng([self.shuffle_seed, step]).shuffle(order)
        self.collector.begin(step)
        for place, i in enumerate(order.tolist()):
            buffer.add(Draw(self.problems[i], i, 0, place, range(self.samples), is_padding=False))
        scored = []
        for entry, group in self.collector.take(len(order), on_progress):
            buffer.retire(entry, Status.FILTERED)
            scored.append(group)
        self.collector.end()

        metrics = {f"eval/{key}": value for key, value in self._metrics(scored).items()}
        for name, groups in by_source(scored).items():
            own = self._metrics(groups) | {"prompts": len(groups)}
            metrics |= {f"eval/source/{name}/{key}": value for key, value in own.items()}
        return metrics, scored

    def _metrics(self, groups: Sequence[ScoredGroup]) -> dict[str, float]:
        metrics = summarise(groups) | term_metrics(groups)
        return metrics if self.has_reward else {key: metrics[key] for key in _WITHOUT_REWARD}


def summarise(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    """Returns the groups' accuracy and other metrics. A response without a reward is unsolved."""
    responses = [response for group in groups for response in group.responses]
    metrics: dict[str, Any] = {
        "accuracy": np.mean([group.is_solved(r) for group in groups for r in group.rewards]),
        "reward": np.mean([r for group in groups for r in group.known_rewards] or np.nan),
        "mean_length": np.mean([len(response.tokens) for response in responses]),
        "truncated": np.mean([response.finish_reason == "length" for response in responses]),
        "unscored": count_failures(groups)["unscored"],
    }
    return {name: float(value) for name, value in metrics.items()}

"""One step's updates: groups are packed, fed to the mesh, and turned into optimizer steps."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packs
from jgrpo.config.sections.update import TrainerConfig
from jgrpo.learner.descent import Descent
from jgrpo.learner.gradient import Lesson, PolicyModel, accumulator, score
from jgrpo.learner.optimizer import Optimizer, TrainState
from jgrpo.learner.teacher import Teacher
from jgrpo.models.decoder import Params
from jgrpo.ops.losses import Objective, Totals
from jgrpo.system import hosts

# Tokens that share an entropy, such as a group's first, must not be split by a rounding error.
_TIE = 1e-6


class _Microbatch(NamedTuple):
    packs: Packs
    old: Float[Array, "B T"] | None
    reference: Float[Array, "B T"] | None
    totals: Totals  # The size of its whole mini-batch.
    selected: Bool[Array, "B T"] | None = None  # The tokens of highest entropy, if only they count.
    lesson: Lesson | None = None


class Updater:
    """Runs a step's updates. It holds the settings and frozen weights, but not the train state."""

    def __init__(
        self,
        policy: PolicyModel,
        objective: Objective,
        optimizer: Optimizer,
        config: TrainerConfig,
        *,
        pack_length: int,
        frozen: Params | None = None,
        reference: Params | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self._policy, self._reference, layout = policy, reference, policy.model.layout
        self.descent = Descent(
            policy.model, optimizer, accumulator(policy, objective), frozen or {}
        )
        self._config, self._pack_length, self._teacher = config, pack_length, teacher
        self._top_fraction = objective.top_entropy_fraction
        self._rows = config.microbatch_rows(layout.replicas)
        self._feed = PackFeed(layout, length=pack_length, rows=self._rows)

    def update(
        self, state: TrainState, groups: Sequence[Group], rate: float, rng: np.random.Generator
    ) -> tuple[TrainState, dict[str, float]]:
        """Trains on a step's groups, and returns the means of its updates' metrics.

        A signal stops it only before the first update is applied, since that overwrites `state`.
        """
        if not groups:
            idle = ["loss", "grad_norm", "updates/applied", "updates/skipped", "tokens/trained"]
            return state, dict.fromkeys(idle, 0) | {"mismatch/mean_abs": 0}
        count = min(self._config.minibatches, len(groups))
        params = self.descent.weights(state)
        minibatches = [self._prepare(params, groups[i::count]) for i in range(count)]
        results: list[dict[str, float]] = []
        skipped = 0
        for _ in range(self._config.epochs):
            for i in rng.permutation(count):
                state, metrics, applied = self.descent.step(
                    state, minibatches[i], rate, may_stop=not results
                )
                results.append(metrics)
                skipped += not applied
        packs = self._rows * sum(map(len, minibatches))
        places = sum(len(g.prompt) + sum(sample.size for sample in g.samples) for g in groups)
        means = jax.tree.map(lambda *values: float(np.mean(values)), *results)
        if self.descent.scale:
            means["updates/overflows"] = sum(result["updates/overflows"] for result in results)
        return state, means | {
            "updates/applied": len(results) - skipped,
            "updates/skipped": skipped,
            "tokens/trained": int(sum(minibatch[0].totals.tokens for minibatch in minibatches)),
            "packs": packs,
            "packing/efficiency": places / (packs * self._pack_length),
            "packing/packs_per_response": packs / sum(len(group.samples) for group in groups),
        }

    def _prepare(self, params: Params, groups: Sequence[Group]) -> list[_Microbatch]:
        """Packs a mini-batch, and computes the logprobs that stay fixed over its updates."""
        whole = self._policy.untruncated
        lengths = [len(sample.trained) for group in groups for sample in group.samples]
        totals = Totals(float(sum(lengths)), float(len(lengths)))
        has_old, selects = not self._config.is_on_policy, self._top_fraction < 1
        microbatches, entropies = [], []
        for packs in self._feed.microbatches(groups):
            hosts.check()
            old = None
            if has_old or selects:
                scores = score(self._policy, params, packs)
                old = scores.logprobs if has_old else None
                entropies += [scores.entropy] * selects
            reference = score(whole, self._reference, packs).logprobs if self._reference else None
            lesson = self._teacher.lesson(packs) if self._teacher else None
            microbatches.append(_Microbatch(packs, old, reference, totals, lesson=lesson))
        return _select(microbatches, entropies, self._top_fraction) if selects else microbatches


def _select(
    microbatches: list[_Microbatch], entropies: list[Float[Array, "B T"]], fraction: float
) -> list[_Microbatch]:
    """Marks the tokens of highest entropy in the whole mini-batch, however it is packed."""
    values, sequences = hosts.to_leader((entropies, [m.packs.sequences for m in microbatches]))
    threshold = hosts.from_leader(
        lambda: float(np.quantile(np.array(values)[np.array(sequences) >= 0], 1 - fraction))
    )
    return [
        microbatch._replace(selected=entropy >= threshold * (1 - _TIE))
        for microbatch, entropy in zip(microbatches, entropies, strict=True)
    ]

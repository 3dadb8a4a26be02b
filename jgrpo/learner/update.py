"""One step's updates: groups are packed, fed to the mesh, and turned into optimizer steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packer, Packs, tree_of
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
    old: Float[Array, "B N"] | None
    reference: Float[Array, "B N"] | None
    totals: Totals  # The size of its whole mini-batch.
    selected: Bool[Array, "B N"] | None = None  # The tokens of highest entropy, if only they count.
    lesson: Lesson | None = None
    coverage: float = 1.0  # The share of the mini-batch's tokens that is in its packs.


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
            policy.model, optimizer, accumulator(policy, objective), frozen or {}, config.lanes or 1
        )
        self._config, self._teacher = config, teacher
        self._skips_zeros = objective.is_zero_without_advantage and not teacher
        self._top_fraction = objective.top_entropy_fraction
        rows = config.microbatch_rows(layout.replicas)
        packer = Packer.for_updates(length=pack_length, rows=rows, choices=policy.replayed)
        self._feed = PackFeed(layout, packer)

    def computed(self, groups: Sequence[Group]) -> Sequence[Group]:
        """The responses that can reach the loss. If none can, one is kept for the metrics."""
        if not self._skips_zeros or not groups:
            return groups
        kept = [Group(p, [s for s in samples if s.advantages.any()]) for p, samples in groups]
        return [g for g in kept if g.samples] or [Group(groups[0].prompt, groups[0].samples[:1])]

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
        parts = [groups[i::count] for i in range(count)]
        minibatches = [self._prepare(params, part) for part in parts]
        results: list[dict[str, float]] = []
        skipped = 0
        for _ in range(self._config.epochs):
            for i in rng.permutation(count):
                state, metrics, applied = self.descent.step(
                    state, minibatches[i], rate, may_stop=not results
                )
                results.append(metrics)
                skipped += not applied
        shapes = [microbatch.packs.tokens.shape for own in minibatches for microbatch in own]
        packs, places = sum(rows for rows, _ in shapes), sum(map(math.prod, shapes))
        needed = sum(added.tokens for part in parts for _, added in tree_of(self.computed(part)))
        means = jax.tree.map(lambda *values: float(np.mean(values)), *results)
        if self.descent.scale:
            means["updates/overflows"] = sum(result["updates/overflows"] for result in results)
        return state, means | {
            "updates/applied": len(results) - skipped,
            "updates/skipped": skipped,
            "tokens/trained": int(sum(minibatch[0].totals.tokens for minibatch in minibatches)),
            "packs": packs,
            "packing/efficiency": needed / places,
            "packing/packs_per_response": packs / sum(len(group.samples) for group in groups),
        }

    def _prepare(self, params: Params, groups: Sequence[Group]) -> list[_Microbatch]:
        """Packs a mini-batch, and computes the logprobs that stay fixed over its updates."""
        whole, totals = self._policy.untruncated, _totals(groups)
        groups = self.computed(groups)
        coverage = float(max(_totals(groups).tokens, 1) / max(totals.tokens, 1))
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
            microbatches.append(_Microbatch(packs, old, reference, totals, None, lesson, coverage))
        return _select(microbatches, entropies, self._top_fraction) if selects else microbatches


def _totals(groups: Sequence[Group]) -> Totals:
    lengths = [len(sample.trained) for group in groups for sample in group.samples]
    return Totals(float(sum(lengths)), float(len(lengths)))


def _select(
    microbatches: list[_Microbatch], entropies: list[Float[Array, "B N"]], fraction: float
) -> list[_Microbatch]:
    """Marks the tokens of highest entropy in the whole mini-batch, however it is packed."""
    values, sequences = hosts.to_leader((entropies, [m.packs.sequences for m in microbatches]))

    def quantile() -> float:
        used = [
            np.asarray(x)[np.asarray(ids) >= 0] for x, ids in zip(values, sequences, strict=True)
        ]
        return float(np.quantile(np.concatenate(used), 1 - fraction))

    threshold = hosts.from_leader(quantile)
    return [
        microbatch._replace(selected=entropy >= threshold * (1 - _TIE))
        for microbatch, entropy in zip(microbatches, entropies, strict=True)
    ]

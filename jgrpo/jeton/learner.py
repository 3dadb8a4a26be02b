"""A step of jeton training: the teachers' pass, and then the students' update."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jgrpo.batching.feed import Feed
from jgrpo.jeton.encoding import Example
from jgrpo.jeton.loss import Distillation, accumulator, teacher_states
from jgrpo.jeton.packing import Packer, Packs, student_of, teacher_of
from jgrpo.jeton.stream import REASONS, Batch
from jgrpo.learner.descent import Descent
from jgrpo.learner.optimizer import Optimizer, TrainState
from jgrpo.models.decoder import Params
from jgrpo.ops.losses import Totals
from jgrpo.rollout.metrics import Metrics
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import hosts


class Learner:
    def __init__(
        self,
        settings: Distillation,
        optimizer: Optimizer,
        packer: Packer,
        frozen: Params,
        lanes: int = 1,
    ) -> None:
        self._settings, self._packer, self._mode = settings, packer, settings.config.mode
        layout, self._size = settings.model.layout, settings.model.architecture.hidden_size
        self.descent = Descent(settings.model, optimizer, accumulator(settings), frozen, lanes)

        def feed(example: Any) -> Feed:
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)
            return Feed(layout, shapes)

        self._teachers = feed(packer.empty())
        self._students = feed(self._with_targets(packer.empty(), self._no_states(1)))

    def learn(
        self, state: TrainState, batch: Batch, step: int, rate: float
    ) -> tuple[TrainState, Metrics]:
        examples, started = batch.examples, time.perf_counter()
        counts = {f"rows/skipped_{reason}": batch.skipped[reason] for reason in REASONS}
        counts |= {"rows/skipped": batch.skipped.total(), "rows/trained": len(examples)}
        if not examples:  # The last rows of the data were all skipped.
            return state, counts | dict.fromkeys(["loss", "grad_norm", "updates/applied"], 0)

        states = self._teach(self.descent.weights(state), examples)
        taught = time.perf_counter()
        students = [student_of(example, self._mode) for example in examples]
        labels = sum(label >= 0 for student in students for label in student.labels)
        totals = Totals(float(labels), float(len(examples)))
        packs = self._students.transfer(
            lambda: [self._with_targets(micro, states) for micro in self._packer.pack(students)]
        )
        batches = [(*pair, totals) for pair in packs]
        state, metrics, is_applied = self.descent.step(state, batches, rate)
        return state, metrics | counts | {
            "updates/applied": int(is_applied),
            "updates/skipped": int(not is_applied),
            "jetons/mean": float(np.mean([example.num_jetons for example in examples])),
            "tokens/trained": labels,
            "packs": len(batches) * self._packer.rows,
            "time/teacher": taught - started,
            "time/update": time.perf_counter() - taught,
        }

    def evaluate(self, params: Params, groups: Sequence[ScoredGroup]) -> Metrics:
        return {}

    def summary(self, metrics: Metrics) -> str:
        names = {"loss": "loss", "loss/alignment": "alignment", "grad_norm": "grad norm"}
        shown = [f"{name} {metrics[key]:.3f}" for key, name in names.items() if key in metrics]
        skipped = metrics["rows/skipped"]
        return ", ".join(shown) + f", {skipped} rows skipped" * bool(skipped)

    def _no_states(self, count: int) -> Float[np.ndarray, "count layers hidden"]:
        return np.zeros((count, len(self._settings.layers), self._size), np.float32)

    def _teach(
        self, params: Params, examples: Sequence[Example]
    ) -> Float[np.ndarray, "examples layers hidden"]:
        states = self._no_states(len(examples))
        if not self._settings.layers:
            return states
        batches = self._packer.pack(list(map(teacher_of, examples)))
        for on_host, packs in zip(batches, self._teachers.transfer(lambda: batches), strict=True):
            hosts.check()
            found, is_used = teacher_states(self._settings, params, packs), on_host.pieces >= 0
            states[on_host.pieces[is_used]] = np.asarray(found)[is_used]
        return states

    def _with_targets(
        self, packs: Packs, states: Float[np.ndarray, "examples layers hidden"]
    ) -> tuple[Packs, Float[np.ndarray, "B K layers hidden"] | None]:
        return packs, states[packs.pieces] if self._settings.layers else None

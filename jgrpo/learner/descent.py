"""One optimizer step, over any number of micro-batches and for any loss."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from jgrpo.batching.lanes import Lanes
from jgrpo.learner import loss_scale
from jgrpo.learner.optimizer import Optimizer, TrainState, apply_gradient
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.lora import overlay
from jgrpo.ops.checksums import is_finite
from jgrpo.system import RunError, hosts, log, runtime

_norm = jax.jit(optax.tree.norm)
_MAX_SKIPS = 3  # This many skipped updates in a row count as divergence.


class DivergedError(RunError):
    """Training has diverged, and the weights must not be saved."""


class Descent:
    """Takes optimizer steps. It skips non-finite gradients, and raises if training diverges."""

    def __init__(
        self,
        model: Decoder,
        optimizer: Optimizer,
        accumulate: jax.stages.Wrapped,  # From `gradient.accumulator_of`.
        frozen: Params,
        lanes: int = 1,
    ) -> None:
        self._layout, self._optimizer = model.layout, optimizer
        self._lanes = Lanes(model.layout, lanes)
        # None unless the model is in float16. A resume replaces it.
        self.scale = loss_scale.LossScale() if jnp.dtype(model.dtype) == jnp.float16 else None
        self._accumulate, self._frozen = accumulate, frozen
        self._skips = 0  # The updates skipped since the last one that was applied.
        self._check_batch: Sequence[tuple] = ()  # The last micro-batch trained on, for `check`.

    def weights(self, state: TrainState) -> Params:
        """All of the model's weights: the trained ones, and any that are frozen."""
        return overlay(self._frozen, state.params)

    def step(
        self, state: TrainState, batches: Sequence[tuple], rate: float, *, may_stop: bool = True
    ) -> tuple[TrainState, dict[str, float], bool]:
        """Returns the new state, the metrics, and whether the update was applied or skipped."""
        between = functools.partial(hosts.check, may_stop=may_stop)
        gradient, metrics = self._gradient_in_range(state, batches, between)
        if not _has_finite_gradient(metrics):
            log.warning("skipped an update: loss %(loss)s, gradient norm %(grad_norm)s", metrics)
            self._skips += 1
            if self._skips == _MAX_SKIPS:
                raise self._diverged(f"{_MAX_SKIPS} updates in a row had no finite gradient")
            return state, metrics, False
        state = apply_gradient(self._optimizer, self._layout, state, gradient, rate)
        if not is_finite(state.params):
            raise self._diverged(f"an update at the rate {rate:g} left weights that are not finite")
        self._skips, self._check_batch = 0, batches[-1:]
        self.scale = self.scale and self.scale.after_update()
        return state, metrics, True

    def check(self, state: TrainState) -> None:
        """Raises unless the weights still give a finite gradient. Call it before saving them.

        Finite weights can be so large that the forward pass overflows. The next update would show
        that, but by then their checkpoint could have replaced the last good one.
        """
        if not self._check_batch:
            return
        try:
            scale = self.scale and loss_scale.LossScale(loss_scale.LOWEST)
            _, metrics = self._gradient(state, self._check_batch, lambda: None, scale)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # After a stop during sampling, the KV cache still takes up its memory.
            if runtime.is_out_of_memory(error):
                return
            raise
        if not _has_finite_gradient(metrics):
            raise self._diverged("the weights no longer give a finite gradient")
        self._check_batch = ()

    def _diverged(self, symptom: str) -> DivergedError:
        other = ". If the model overflows in float16, set model.dtype=float32" * bool(self.scale)
        return DivergedError(
            f"training has diverged: {symptom}. These weights were not saved. Run again with a "
            "lower optimizer.learning_rate, which resumes from the last checkpoint if there is "
            f"one{other}"
        )

    def _gradient_in_range(
        self, state: TrainState, batches: Sequence[tuple], before_each: Callable[[], None]
    ) -> tuple[Params, dict[str, float]]:
        """In float16, repeats a gradient that overflows at lower scales, so no batch is lost."""
        scale, overflows = self.scale, 0
        gradient, metrics = self._gradient(state, batches, before_each, scale)
        if not scale:
            return gradient, metrics
        # The scale does not reach the forward pass, so it cannot mend the loss.
        while math.isfinite(metrics["loss"]) and not _has_finite_gradient(metrics):
            if scale.value == loss_scale.LOWEST:
                break
            del gradient  # There may be no room for two.
            scale, overflows = scale.after_overflow(), overflows + 1
            log.info("the gradient overflowed float16; repeating it at a scale of %d", scale.value)
            gradient, metrics = self._gradient(state, batches, before_each, scale)
        if _has_finite_gradient(metrics):  # Otherwise the scale was not the cause.
            self.scale = scale
        return gradient, metrics | {"loss_scale": scale.value, "updates/overflows": overflows}

    def _gradient(
        self,
        state: TrainState,
        batches: Sequence[tuple],
        before_each: Callable[[], None],
        scale: loss_scale.LossScale | None,
    ) -> tuple[Params, dict[str, float]]:
        options = {"scale": scale.value} if scale else {}
        accumulate = functools.partial(self._accumulate, self.weights(state), **options)
        gradient, shares = self._lanes.add_up(accumulate, state.params, batches, before_each)
        sums = jax.tree.map(lambda *values: sum(values), *shares)
        metrics = sums.pop("experts").metrics() if "experts" in sums else {}
        metrics |= {name: float(total) for name, total in sums.items()}
        return gradient, metrics | {"grad_norm": float(_norm(gradient))}


def _has_finite_gradient(metrics: dict[str, float]) -> bool:
    return math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])

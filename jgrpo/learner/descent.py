"""One optimizer step, over any number of micro-batches and for any loss."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import optax

from jgrpo.learner.optimizer import Optimizer, TrainState, apply_gradient
from jgrpo.models.decoder import Params
from jgrpo.models.layout import Layout, zeros
from jgrpo.models.lora import overlay
from jgrpo.ops.checksums import is_finite
from jgrpo.system import RunError, hosts, log, runtime

_norm = jax.jit(optax.tree.norm)
_MAX_SKIPS = 3  # This many skipped updates in a row count as divergence.


class DivergedError(RunError):
    """Training has diverged, and the weights must not be saved."""


def _diverged(symptom: str) -> DivergedError:
    return DivergedError(
        f"training has diverged: {symptom}. These weights were not saved. Run again with a lower "
        "optimizer.learning_rate, which resumes from the last checkpoint if there is one"
    )


class Descent:
    """Takes optimizer steps. It skips non-finite gradients, and raises if training diverges."""

    def __init__(
        self,
        layout: Layout,
        optimizer: Optimizer,
        accumulate: jax.stages.Wrapped,  # From `gradient.accumulator_of`.
        frozen: Params,
    ) -> None:
        self._layout, self._optimizer = layout, optimizer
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
        gradient, metrics = self._gradient(state, batches, between)
        if not _has_finite_gradient(metrics):
            log.warning("skipped an update: loss %(loss)s, gradient norm %(grad_norm)s", metrics)
            self._skips += 1
            if self._skips == _MAX_SKIPS:
                raise _diverged(f"{_MAX_SKIPS} updates in a row had no finite gradient")
            return state, metrics, False
        state = apply_gradient(self._optimizer, self._layout, state, gradient, rate)
        if not is_finite(state.params):
            raise _diverged(f"an update at the rate {rate:g} left weights that are not finite")
        self._skips, self._check_batch = 0, batches[-1:]
        return state, metrics, True

    def check(self, state: TrainState) -> None:
        """Raises unless the weights still give a finite gradient. Call it before saving them.

        Finite weights can be so large that the forward pass overflows. The next update would show
        that, but by then their checkpoint could have replaced the last good one.
        """
        if not self._check_batch:
            return
        try:
            _, metrics = self._gradient(state, self._check_batch, lambda: None)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # After a stop during sampling, the KV cache still takes up its memory.
            if runtime.is_out_of_memory(error):
                return
            raise
        if not _has_finite_gradient(metrics):
            raise _diverged("the weights no longer give a finite gradient")
        self._check_batch = ()

    def _gradient(
        self, state: TrainState, batches: Sequence[tuple], before_each: Callable[[], None]
    ) -> tuple[Params, dict[str, float]]:
        params, shares = self.weights(state), []
        gradient = zeros(self._layout.describe_params(state.params))
        for batch in batches:
            before_each()
            gradient, share = self._accumulate(params, gradient, *batch)
            # Waiting here keeps the next micro-batch from allocating its buffers too soon.
            shares.append(jax.device_get(share))
            runtime.await_release(self._layout.device)
        metrics = jax.tree.map(lambda *values: float(sum(values)), *shares)
        return gradient, metrics | {"grad_norm": float(_norm(gradient))}


def _has_finite_gradient(metrics: dict[str, float]) -> bool:
    return math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])

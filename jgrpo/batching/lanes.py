"""Adding up the micro-batches' gradients: in turn, or on a CPU in several threads at once.

Parts of a program, such as attention's loops, use one core. Another lane's work fills the others.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from jgrpo.models.decoder import Params
from jgrpo.models.layout import Layout, zeros
from jgrpo.system import heap, runtime

_add = jax.jit(optax.tree.add, donate_argnums=0)
_cleared = jax.jit(optax.tree.zeros_like, donate_argnums=0, keep_unused=True)


class Lanes:
    """A micro-batch's index decides its lane, so the sum rounds alike however the threads run."""

    def __init__(self, layout: Layout, count: int) -> None:
        self._layout, self._count = layout, count
        # Several lanes reuse their sums. New ones would split the heap's gaps that programs need.
        self._spare: list[Params] = []

    def add_up(
        self,
        accumulate: Callable[..., tuple[Params, Any]],
        params: Params,
        batches: Sequence[tuple],
        before_each: Callable[[], None],
    ) -> tuple[Params, list[Any]]:
        """Returns a sum shaped like `params`, valid until the next call, and each batch's metrics.

        `accumulate(sum, *batch)` returns the new sum and the batch's metrics.
        """
        count, shapes = min(self._count, len(batches)), self._layout.describe_params(params)
        sums = [_cleared(self._spare.pop()) if self._spare else zeros(shapes) for _ in range(count)]

        def add(lane: int, batch: tuple) -> Any:
            sums[lane], metrics = accumulate(sums[lane], *batch)
            # Waiting here keeps the next micro-batch from allocating its buffers too soon.
            return jax.device_get(metrics)

        metrics, is_cpu = [], self._layout.device.platform == "cpu"
        for first in range(0, len(batches), count):
            before_each()
            with heap.recycling() if is_cpu else contextlib.nullcontext():
                metrics += _at_once(add, batches[first : first + count])
            runtime.await_release(self._layout.device)
        total = functools.reduce(_add, sums)
        if self._count > 1:
            self._spare += [total, *sums[1:]]
        return total, metrics


def _at_once(add: Callable[[int, tuple], Any], batches: Sequence[tuple]) -> list[Any]:
    if len(batches) == 1:
        return [add(0, *batches)]
    with concurrent.futures.ThreadPoolExecutor(len(batches), "lane") as pool:
        return list(pool.map(add, range(len(batches)), batches))

"""The update's throughput, in tokens per second and as model FLOPs utilisation (MFU)."""

import functools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jgrpo.batching.packing import Group, tree_of
from jgrpo.models.chips import chip_of
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.weights import param_shapes
from jgrpo.models.lora import projections
from jgrpo.ops.matmul import product


@functools.cache
def measured_peak(dtype: np.dtype, size: int) -> float:
    square = jnp.ones((size, size), dtype)
    multiply = jax.jit(functools.partial(product, "ij,kj->ik", dtype=dtype))
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        multiply(square, square).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def _peak(model: Decoder) -> tuple[float, str]:
    """Returns the peak FLOP/s of the whole mesh, and where that figure comes from."""
    device, count = model.layout.device, model.layout.mesh.size
    dtype = jnp.dtype(model.dtype)
    if chip := chip_of(device):
        return chip.peak(dtype) * count, "the maker's figure"
    if device.platform == "cpu":  # A host's CPU devices share its cores.
        return measured_peak(dtype, 1536) * jax.process_count(), "measured"
    return measured_peak(dtype, 4096) * count, "measured"


def _pairs(length: int, window: float) -> float:
    """The pairs of a query and a key that it sees, in a sequence of `length` tokens."""
    past = max(0, length - window)
    return (length * (length + 1) - past * (past + 1)) / 2


class FlopCounter:
    """Counts an update's useful FLOPs: no padding, repeated start, remat or reference pass."""

    def __init__(self, model: Decoder, trained: Params) -> None:
        arch = model.architecture
        layers = sum(rows * columns for *_, (rows, columns) in projections(param_shapes(model)))
        if experts := arch.experts:
            routed = experts.total + 3 * experts.active * experts.size
            layers += len(experts.layers) * routed * arch.hidden_size
        head, is_lora = arch.vocab_size * arch.hidden_size, "embed_tokens" not in trained
        # A weight costs 2 FLOPs each for the forward pass, the input gradient and its own gradient.
        adapters = sum(x.size for x in jax.tree.leaves(trained)) * is_lora
        self._per_token = (4 if is_lora else 6) * layers + 6 * adapters
        if net := arch.delta_net:  # The recurrent rule reads a state twice, and adds to it once.
            self._per_token += 3 * 6 * len(net.layers) * net.key_size * net.values
        self._per_target = (4 if is_lora else 6) * head
        self._per_pair, self._windows = 12 * arch.heads * arch.head_size, arch.windows

    def flops(self, groups: Sequence[Group]) -> float:
        total = 0.0
        for path, added in tree_of(groups):
            inputs = len(path.tokens) - 1
            pairs = sum(
                layers * (_pairs(inputs, window) - _pairs(inputs - added.tokens, window))
                for window, layers in self._windows.items()
            )
            total += self._per_token * added.tokens + self._per_pair * pairs
            total += self._per_target * added.distinct
        return total


class Meter(FlopCounter):
    def __init__(self, model: Decoder, trained: Params) -> None:
        super().__init__(model, trained)
        self.peak, self.origin = _peak(model)

    def rates(self, groups: Sequence[Group], seconds: float) -> dict[str, float]:
        """The throughput metrics of one pass over `groups` that took `seconds`."""
        tokens = sum(len(g.prompt) + sum(len(s.tokens) for s in g.samples) for g in groups)
        return {
            "time/update_tokens_per_second": tokens / seconds,
            "time/mfu": self.flops(groups) / seconds / self.peak,
        }

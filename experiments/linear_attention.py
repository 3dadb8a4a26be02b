"""Times a Gated DeltaNet layer's mixing on packs of growing length, beside full attention's."""

import argparse
import functools
import statistics
import timeit
from collections.abc import Callable

import jax
import numpy as np

from jgrpo.batching.packing import Group, Sample, pack
from jgrpo.ops.attention import KeyValues, pack_attention
from jgrpo.ops.linear_attention import Projected, Tree, pack_delta_net
from jgrpo.system import runtime

# The sizes of Qwen3.5-0.8B.
_HEADS, _SIZE, _WIDTH = 16, 128, 4
_FULL_KEY_HEADS, _FULL_REPEATS, _FULL_SIZE = 2, 4, 256


def microseconds(layer: Callable, inputs: object, until: np.ndarray) -> float:
    """For each token, in the forward and the backward pass."""
    both_passes = jax.value_and_grad(lambda *inputs: (layer(*inputs) ** 2).sum())
    options = runtime.compiler_options(jax.devices()[0], saves_memory=False)
    run = functools.partial(jax.jit(both_passes, compiler_options=options), inputs, until)
    times = timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=4)
    return 1e6 * statistics.median(times[1:]) / until.size


def mask(length: int, responses: int) -> np.ndarray:
    """Of a pack in which a prompt takes a quarter, and its responses the rest."""
    size = 3 * length // 4 // responses + 1
    samples = [Sample([i] * size, [0.0] * size, 1.0) for i in range(responses)]
    (packs,) = pack([Group(range(length // 4), samples)], length=length, rows=1)
    return packs.visible_until


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192, 16384])
    lengths = parser.parse_args().lengths
    runtime.configure_process()
    device, key = jax.devices()[0], jax.random.key(0)
    dtype = (
        np.dtype("float32") if device.platform == "cpu" else runtime.compute_dtype("auto", device)
    )
    kernel = runtime.attention_kernel("auto", dtype, device)

    def linear(inputs: tuple, until: jax.Array) -> jax.Array:
        return pack_delta_net(*inputs, Tree.of(until), key_size=_SIZE, dtype=dtype)

    def full(inputs: tuple, until: jax.Array) -> jax.Array:
        return pack_attention(*inputs, until, kernel=kernel)

    print("Microseconds a token. Linear: 1 response, 8, and one for every 32 tokens. Full: 1.")
    for length in lengths:
        gates = jax.random.uniform(key, (1, length, _HEADS))
        channels = jax.random.normal(key, (1, length, _HEADS, 3 * _SIZE))
        inputs = Projected(channels, -0.1 * gates, gates), channels[0, :_WIDTH]
        times = [microseconds(linear, inputs, mask(length, n)) for n in (1, 8, length // 32)]
        queries = jax.random.normal(key, (1, _FULL_KEY_HEADS, _FULL_REPEATS, length, _FULL_SIZE))
        memory = KeyValues(*[queries[:, :, 0].astype(dtype)] * 2)
        times.append(microseconds(full, (queries, memory), mask(length, 1)))
        print(f"{length:6}:", *(f"{time:7.0f}" for time in times), flush=True)


if __name__ == "__main__":
    main()

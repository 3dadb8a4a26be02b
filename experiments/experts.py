"""Times one layer's experts, beside a dense MLP that has the active experts' FLOPs."""

import argparse
import functools
import statistics
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jgrpo.ops.experts.mixture import Tiling, mix
from jgrpo.ops.matmul import linear
from jgrpo.ops.remat import swiglu
from jgrpo.system import runtime

_SKEW = 0.8  # The deviation of the experts' log-popularity, for the uneven routing.


def mlp(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    gate, up, down = (functools.partial(linear, weight=w, dtype=jnp.bfloat16) for w in weights)
    return down(swiglu(gate(x), up(x)))


def milliseconds(layer: Callable, *inputs: object, trains: bool) -> float:
    both_passes = jax.value_and_grad(lambda *inputs: (layer(*inputs) ** 2).sum(), (0, 1))
    options = runtime.compiler_options(jax.devices()[0], saves_memory=False)
    program = jax.jit(both_passes if trains else layer, compiler_options=options)
    times = timeit.repeat(lambda: jax.block_until_ready(program(*inputs)), number=1, repeat=4)
    return 1e3 * statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 2048, "size": 768, "experts": 128, "active": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)  # Those of Qwen3-30B-A3B.
    hidden, size, count, active = vars(parser.parse_args()).values()
    runtime.configure_process()
    rng, key, on_cpu = np.random.default_rng(0), jax.random.key(0), jax.default_backend() == "cpu"

    def drawn(*stack: int, size: int, dtype: type) -> list[jax.Array]:
        shapes = (size, hidden), (size, hidden), (hidden, size)
        return [0.02 * jax.random.normal(key, (*stack, *shape), dtype) for shape in shapes]

    for tokens, trains, dtype in (256, False, jnp.bfloat16), (8192, True, jnp.float32):
        x, gates = jax.random.normal(key, (tokens, hidden)), jnp.full((tokens, active), 1 / active)
        dense = milliseconds(mlp, drawn(size=active * size, dtype=dtype), x, trains=trains)
        print(f"{tokens} tokens, {'both passes' if trains else 'forward'}: dense {dense:.1f} ms")
        tiling = Tiling.of(queue=gates.size / count, held=count, on_cpu=on_cpu)
        layer, stacks = (
            functools.partial(mix, mlp, tiling, False),
            drawn(count, size=size, dtype=dtype),
        )
        for skew in 0, _SKEW:
            scores = rng.gumbel(size=(tokens, count)) + skew * rng.normal(size=count)
            chosen = np.argsort(-scores)[:, :active]
            load = np.bincount(chosen.ravel()).max() * count / chosen.size
            taken = milliseconds(layer, stacks, x, gates, jnp.asarray(chosen), trains=trains)
            print(f"  highest load {load:.1f}: {taken:.1f} ms, {taken / dense:.1f} times as long")


if __name__ == "__main__":
    main()

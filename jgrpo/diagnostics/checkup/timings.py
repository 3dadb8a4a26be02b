"""The parts of the check that use the devices: the kernels' agreement, decoding and the update.

`runner` starts this module once for each part, and reads the rows that it writes into a folder.
"""

import dataclasses
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jgrpo.batching.packing import Group, Sample
from jgrpo.config.schema import make_config
from jgrpo.config.sections.model import MeshConfig, ModelConfig
from jgrpo.config.sections.update import OptimizerConfig, TrainerConfig
from jgrpo.diagnostics.checkup.runner import Options
from jgrpo.diagnostics.checkup.table import Row
from jgrpo.diagnostics.least_time import decoding_bytes
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.native.inputs import idle_slots
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.footprint import Sizes
from jgrpo.learner.gradient import PolicyModel
from jgrpo.learner.optimizer import Optimizer, init_state
from jgrpo.learner.sizing import fastest_sizes, usable
from jgrpo.learner.throughput import Meter
from jgrpo.learner.update import Updater
from jgrpo.models import kernel_check
from jgrpo.models.architecture import Architecture
from jgrpo.models.chips import chip_of
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.devices import describe_devices, make_model
from jgrpo.models.hf.weights import narrow_params, param_shapes
from jgrpo.models.layout import device_bytes, zeros
from jgrpo.ops.losses import Objective
from jgrpo.ops.sampling import Distribution
from jgrpo.system import RunError, hosts, runtime
from jgrpo.system.durable import write_record
from jgrpo.system.errors import exit_on_error
from jgrpo.training.process import prepared

QWEN3_06B = Architecture(
    vocab_size=151_936,
    hidden_size=1024,
    mlp_size=3072,
    layers=28,
    heads=16,
    key_heads=8,
    head_size=128,
    context_length=40_960,
    norm_epsilon=1e-6,
    rope_frequencies=tuple((1e6 ** (-np.arange(0, 128, 2) / 128)).tolist()),
    tied=True,
    qk_norm=True,
)
_GROUP_SIZE = 8
_REPEATS, _PATIENCE = 3, 10.0  # A timing is repeated this often, or for this many seconds.


def main(part: str, folder: Path, options: Options) -> None:
    with exit_on_error(), prepared(make_config({})):
        model = _model(options.layers)
        sender = {"hosts": jax.process_count(), "is_leader": hosts.is_leader()}
        with runtime.explaining_memory("Try fewer --layers, --tokens or --slots."):
            for number, row in enumerate(_rows(part, model, options)):
                write_record(folder / f"{number}.json", sender | {"row": row})


def _model(layers: int | None) -> Decoder:
    """Unless `layers` is given, it has all of them, or as many as leave room for an update."""
    for count in [layers] if layers else range(QWEN3_06B.layers, 0, -7):
        architecture = dataclasses.replace(QWEN3_06B, layers=count)
        model = make_model(architecture, ModelConfig(), MeshConfig(), jax.devices())
        if _update_sizes(model, None)[2]:
            break
    return model


def _rows(part: str, model: Decoder, options: Options) -> Iterator[Row]:
    """A kernel that fails is timed as a run would use it: with XLA's attention in its place."""
    size = f"a random Qwen3-0.6B with {model.architecture.layers} layers"
    yield Row("model", f"{size}, {describe_devices(model)}; JAX {jax.__version__}")
    if part == "decode":
        verdict = kernel_check.check_paging(model)
        yield Row("sampling attention", str(verdict), verdict.agrees)
        is_cpu = model.layout.device.platform == "cpu"
        count = (options.slots or (16 if is_cpu else 128)) * model.layout.replicas
        length = (options.tokens or (256 if is_cpu else 4096)) // 16
        yield _time_decode(verdict.model, count, length)
    else:
        tokens, sizes, _ = _update_sizes(model, options.tokens)
        verdict = kernel_check.check_kernel(model, tokens)
        yield Row("attention", str(verdict), verdict.agrees)
        yield _time_update(verdict.model.clone(remat=sizes.remat), tokens, sizes)


def _random_params(model: Decoder) -> Params:
    """Layers share their values, so that each shape's draw is compiled and computed once."""

    @functools.cache
    def drawn(like: jax.ShapeDtypeStruct) -> jax.Array:
        def draw() -> jax.Array:
            return (like.ndim == 1) + 0.02 * jax.random.normal(jax.random.key(0), like.shape)

        return jax.jit(draw, out_shardings=like.sharding)()

    return jax.tree.map(lambda like: jnp.copy(drawn(like)), param_shapes(model))


def _seconds(work: Callable[[], object]) -> float:
    """Returns the median time of `work`, not counting the first call, which compiles."""
    jax.block_until_ready(work())
    times: list[float] = []
    while len(times) < _REPEATS and hosts.from_leader(lambda: sum(times) < _PATIENCE):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _bandwidth(model: Decoder) -> tuple[float, str]:
    """Returns a device's bytes per second, and where that figure comes from."""
    if chip := chip_of(model.layout.device):
        return chip.bandwidth, "the maker's figure"
    matrix, vector = jnp.ones((2**16, 2**12)), jnp.ones(2**12)  # Larger than any cache.
    return matrix.nbytes / _seconds(lambda: matrix @ vector), "measured"


def _time_decode(model: Decoder, count: int, length: int) -> Row:
    bandwidth, origin = _bandwidth(model)
    params = narrow_params(_random_params(model), model.dtype)
    model = decoding.sampling_model(model)
    sampling = Sampling(
        distribution=Distribution(),
        group_size=_GROUP_SIZE,
        max_new_tokens=length + decoding.BURST,
        eos_ids=(),
        slots=count,
        max_prompts=-(-count // _GROUP_SIZE),
        max_prompt_tokens=length,
    )
    pools, slots = zeros(cache.shapes(model, sampling)), idle_slots(model, sampling, count)
    rows, slots.limit[:] = slots.rows, sampling.max_new_tokens
    rows.active[:], rows.prompt_length[:], rows.start[:] = True, length, 2 * length - 1
    # On each replica, the groups' prompts come first, and then each response's own pages.
    slot = np.arange(count)[:, None] % (count // model.layout.replicas)
    shared = (length - 1) // model.paging.page
    own, groups = rows.table.shape[1] - shared, slot.max() // _GROUP_SIZE + 1
    rows.table[:, :shared] = slot // _GROUP_SIZE * shared + np.arange(shared)
    rows.table[:, shared:] = groups * shared + slot * own + np.arange(own)

    def burst() -> object:
        nonlocal pools
        inputs = jax.random.key(0), pools, slots, np.int32(1)
        pools, drawn = decoding.decode(model, sampling, params, *inputs)
        return drawn

    step = _seconds(burst) / decoding.BURST
    # Each slot reads its own tokens, and each group its prompt.
    read = decoding_bytes(model, 1, length * (count + sampling.max_prompts))
    return Row(
        "decode",
        f"{step * 1e3:.1f} ms a token in each of {count} slots, after {2 * length} tokens: "
        f"{count / step:.0f} tokens/s, {read / step / bandwidth:.1%} of {bandwidth / 1e9:.0f} GB/s "
        f"({origin})",
    )


def _update_sizes(model: Decoder, wanted: int | None) -> tuple[int, Sizes, bool]:
    """A pack's length (`wanted`, or the longest that fits), its sizes, and whether they fit."""
    shapes, config = param_shapes(model), TrainerConfig(microbatch_size=1)
    # The weights, their gradient and Adam's two moments.
    room = usable(model, runtime.least_capacity(model.layout.mesh)) - 4 * device_bytes(shapes)
    lengths = [256] if model.layout.device.platform == "cpu" else [16_384, 8192, 4096, 2048]
    for tokens in [wanted] if wanted else lengths:
        sizes, fits = fastest_sizes(model, shapes, config, length=tokens, packs=1, room=room)
        if fits:
            break
    return tokens, sizes, fits


def _time_update(model: Decoder, tokens: int, sizes: Sizes) -> Row:
    rng, params = np.random.default_rng(0), _random_params(model)
    shape, prompt = (model.layout.replicas, tokens + 1), tokens // 16
    groups = [
        Group(ids[:prompt], [Sample(ids[prompt:], [0.0] * len(ids[prompt:]), 1.0)])
        for ids in rng.integers(model.architecture.vocab_size, size=shape).tolist()
    ]
    policy, meter = PolicyModel(model, Distribution(), sizes.logit_chunk), Meter(model, params)
    optimizer = Optimizer.of(OptimizerConfig())
    updater = Updater(policy, Objective(), optimizer, TrainerConfig(), pack_length=tokens)
    state = init_state(optimizer, params, model.layout)

    def update() -> None:
        nonlocal state
        state, metrics = updater.update(state, groups, 1e-6, rng)
        if not metrics["updates/applied"]:
            raise RunError("the update is not finite")

    seconds = _seconds(update)
    speed, share = meter.rates(groups, seconds).values()
    return Row(
        "update",
        f"{seconds:.2f} s for {len(groups)} x one sequence of {tokens} tokens, with "
        f"{'remat and ' * sizes.remat}AdamW: {speed:.0f} tokens/s, {share:.1%} of "
        f"{meter.peak / 1e12:.3g} TFLOP/s ({meter.origin})",
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Options(*json.loads(sys.argv[3])))

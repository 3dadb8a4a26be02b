"""What `python -m jgrpo.check` does. It uses a random model, so it needs no files or network."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

from jgrpo.batching.packing import Group, Sample
from jgrpo.config.sections.model import MeshConfig, ModelConfig
from jgrpo.config.sections.update import OptimizerConfig, TrainerConfig
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.gradient import PolicyModel
from jgrpo.learner.optimizer import Optimizer, init_state
from jgrpo.learner.throughput import Meter
from jgrpo.learner.update import Updater
from jgrpo.models.architecture import Architecture
from jgrpo.models.decoder import Decoder, Params, init_params
from jgrpo.models.devices import describe_devices, make_model
from jgrpo.models.hf.weights import narrow_params, param_shapes
from jgrpo.models.kernel_check import with_checked_kernel, with_checked_paging
from jgrpo.models.layout import zeros
from jgrpo.ops.losses import Objective
from jgrpo.ops.sampling import Distribution
from jgrpo.system import RunError, log, runtime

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
_GROUP_SIZE, _REPEATS = 8, 3


@runtime.explaining_memory("Try fewer --layers, --tokens or --slots.")
def check_devices(tokens: int | None, slots: int | None, layers: int | None) -> bool:
    """Logs the timings. If a fused kernel fails, uses XLA's attention and returns False."""
    architecture = dataclasses.replace(QWEN3_06B, layers=layers or QWEN3_06B.layers)
    chosen = make_model(architecture, ModelConfig(), MeshConfig(), jax.devices()).clone(remat=True)
    is_cpu, replicas = chosen.layout.device.platform == "cpu", chosen.layout.replicas
    tokens, slots = tokens or (256 if is_cpu else 4096), slots or (16 if is_cpu else 64)
    log.info("model: a random Qwen3-0.6B with %d layers", architecture.layers)
    log.info("%s; JAX %s", describe_devices(chosen), jax.__version__)
    model = with_checked_paging(with_checked_kernel(chosen, tokens))

    shardings = jax.tree.map(lambda x: x.sharding, param_shapes(model))
    params = jax.jit(
        lambda: init_params(architecture, jax.random.key(0)), out_shardings=shardings
    )()
    _time_decode(model, params, slots * replicas, tokens // 16)
    _time_update(model, params, tokens)
    return model == chosen


def _seconds(work: Callable[[], object]) -> float:
    """Returns the median time of `work`, not counting the first call, which compiles."""
    times = []
    for _ in range(1 + _REPEATS):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _time_decode(model: Decoder, params: Params, count: int, length: int) -> None:
    model, params = decoding.sampling_model(model), narrow_params(params, model.dtype)
    sampling = Sampling(
        distribution=Distribution(),
        group_size=_GROUP_SIZE,
        max_new_tokens=length + decoding.BURST,
        eos_ids=(),
        slots=count,
        max_prompts=-(-count // _GROUP_SIZE),
        max_prompt_tokens=length,
    )
    pools, slots = zeros(cache.shapes(model, sampling)), decoding.idle_slots(model, sampling, count)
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
    log.info(
        "decode: %.1f ms a token in each of %d slots, after %d tokens: %.0f tokens/s",
        *(step * 1e3, count, 2 * length, count / step),
    )


def _time_update(model: Decoder, params: Params, tokens: int) -> None:
    rng, length = np.random.default_rng(0), tokens // (_GROUP_SIZE + 1)

    def random_tokens() -> list[int]:
        return rng.integers(model.architecture.vocab_size, size=length).tolist()

    samples = [Sample(random_tokens(), [0.0] * length, rng.normal()) for _ in range(_GROUP_SIZE)]
    groups = [Group(random_tokens(), samples)] * model.layout.replicas
    policy, meter = PolicyModel(model, Distribution()), Meter(model, params)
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
    log.info(
        "update: %.2f s for %d x %d tokens, with remat and AdamW: %.0f tokens/s, "
        "%.1f%% of %.3g TFLOP/s (%s)",
        *(seconds, len(groups), tokens, speed, 100 * share, meter.peak / 1e12, meter.origin),
    )

"""Choosing the fastest sizes for the update among those that fit in memory."""

import itertools
import math
import os

import jax

from jgrpo.batching.packing import LONG_PACK
from jgrpo.config.sections.update import TrainerConfig
from jgrpo.learner.footprint import Footprint, Sizes
from jgrpo.models.chips import CHIPS, chip_of
from jgrpo.models.decoder import Decoder, Params
from jgrpo.system import InputError

# Larger ones gain nothing on a CPU, whose products are as fast with one pack as with several.
_ON_A_CPU = [1], [False, True], [256, 128, 64]
_ON_AN_ACCELERATOR = [1, 2, 4, 8, 16, 32], [False, True], [2048, 1024, 512, 256, 128, 64]
_CPU_FLOPS_PER_BYTE = 10
_IN_LANES = 0.85  # The time of a micro-batch, relative to that of one that runs alone.


def usable(model: Decoder, capacity: int) -> int:
    """The part of a device's memory to plan with, given fragmentation and a CPU's other users."""
    return int(capacity * (0.75 if model.layout.device.platform == "cpu" else 0.85))


def fastest_sizes(
    model: Decoder, params: Params, config: TrainerConfig, *, length: int, packs: float, room: int
) -> tuple[Sizes, bool]:
    """Returns sizes, and whether they fit in `room` bytes. If none do, it returns the smallest.

    Those that `config` sets are kept. An update has about `packs` packs of `length` tokens on each
    replica. The choice comes from formulas and not from timing, so the same run gets the same one.
    """
    footprint = Footprint(model, params)
    is_cpu = model.layout.device.platform == "cpu"
    options: tuple[list, ...] = _ON_A_CPU if is_cpu else _ON_AN_ACCELERATOR
    is_one_cpu = is_cpu and model.layout.mesh.size == 1
    if (config.lanes or 1) > 1 and not is_one_cpu:
        raise InputError("trainer.lanes above 1 needs a mesh of one CPU device")
    options += ([1, 2] if is_one_cpu and length >= LONG_PACK and os.cpu_count() != 1 else [1],)
    given = config.microbatch_size, config.remat, config.logit_chunk, config.lanes
    each = (several if one is None else [one] for one, several in zip(given, options, strict=True))
    candidates = list(map(Sizes._make, itertools.product(*each)))
    gradient = 4 * sum(x.size for x in jax.tree.leaves(params)) * (not model.lora_scale)

    def memory(sizes: Sizes) -> int:
        return sizes.lanes * footprint.gradient(sizes, length) + (sizes.lanes - 1) * gradient

    if not (fitting := [sizes for sizes in candidates if memory(sizes) <= room]):
        return min(candidates, key=memory), False
    return min(fitting, key=lambda sizes: _cost(model, footprint, sizes, length, packs)), True


def _cost(model: Decoder, footprint: Footprint, sizes: Sizes, length: int, packs: float) -> float:
    """An update's FLOPs, with each byte that it moves counted as the FLOPs that take as long."""
    layers, head = model.architecture.layers * footprint.layer_weights, footprint.head_weights
    size, stacks, active = sizes.microbatch_size, 0.0, 0.0
    if experts := model.architecture.experts:
        stacks = model.architecture.layers * footprint.expert_weights
        active = stacks * model.layout.mesh.shape["fsdp"] * experts.active / experts.total
    flops = size * length * ((8 if sizes.remat else 6) * (layers + active) + 8 * head)
    # Each micro-batch rounds the weights and adds to their gradient, as each chunk does the head's.
    moved = 20 * (layers + stacks) + 16 * head * math.ceil(length / sizes.logit_chunk)
    microbatches = max(1, (packs + (size - 1) / 2) / size)  # The last is half empty on average.
    microbatches *= _IN_LANES if sizes.lanes > 1 else 1
    return microbatches * (flops + moved * _flops_per_byte(model))


def _flops_per_byte(model: Decoder) -> float:
    if model.layout.device.platform == "cpu":
        return _CPU_FLOPS_PER_BYTE
    chip = chip_of(model.layout.device) or CHIPS["a100"]
    return chip.peak(model.dtype) / chip.bandwidth

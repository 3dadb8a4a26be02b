"""The least time that a run's phases could take, at the makers' bandwidth and FLOP/s."""

import math

import numpy as np

from jgrpo.batching.packing import Group, Sample
from jgrpo.engines.native import cache, states
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.throughput import FlopCounter
from jgrpo.models.chips import Chip
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.weights import param_shapes
from jgrpo.models.layout import device_bytes


def _group(prompt: int, sampling: Sampling) -> list[Group]:
    """A prompt with responses of full length, which share nothing else."""
    new = sampling.max_new_tokens
    responses = [Sample([i] * new, [0.0] * new, 1.0) for i in range(sampling.group_size)]
    return [Group(range(prompt), responses)]


def update_seconds(
    chip: Chip, model: Decoder, trained: Params, sampling: Sampling, *, prompts: int, length: int
) -> float:
    """For one pass over the responses to `prompts` prompts of `length` tokens."""
    flops = prompts * FlopCounter(model, trained).flops(_group(length, sampling))
    return flops / chip.peak(model.dtype) / model.layout.mesh.size


def sampling_seconds(
    chip: Chip, model: Decoder, sampling: Sampling, *, prompts: int, length: int
) -> float:
    """For sampling those responses: the longer of the arithmetic and of reading the memory."""
    new, responses = sampling.max_new_tokens, prompts * sampling.group_size
    steps = math.ceil(responses / sampling.slots) * new
    arch, generated, attended = model.architecture, np.arange(new) + 0.5, 0.0
    for window, layers in arch.windows.items():
        own, shared = np.minimum(generated, window), np.clip(window - generated, 0, length)
        attended += (
            layers / (arch.attention_layers or 1) * (prompts * shared + responses * own).sum()
        )
    # Each token of a hybrid reads its state, and writes it again.
    recurred = 2 * responses * new * states.state_bytes(model) / model.layout.replicas
    reading = (decoding_bytes(model, steps, attended) + recurred) / chip.bandwidth
    both_passes = update_seconds(
        chip, model, param_shapes(model), sampling, prompts=prompts, length=length
    )
    return max(reading, both_passes / 3)


def decoding_bytes(model: Decoder, steps: int, attended: float) -> float:
    """What each device reads for `steps` steps that attend to `attended` cached tokens a layer.

    A step reads every matrix once, and of an embedding that is not the head only a few rows.
    """
    weights = param_shapes(model, model.dtype)
    if "lm_head" in weights:
        del weights["embed_tokens"]
    cached = attended * cache.token_bytes(model) / model.layout.replicas
    return steps * device_bytes(weights) + cached

"""The engine of a GRPO run that samples with vLLM."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packer
from jgrpo.config.schema import Config
from jgrpo.engines.vllm.engine import VllmEngine
from jgrpo.engines.vllm.launch import find_executable
from jgrpo.engines.vllm.logprob_check import LogprobCheck
from jgrpo.engines.vllm.requirements import Requirements
from jgrpo.learner.gradient import score
from jgrpo.models.architecture import is_quantised
from jgrpo.models.decoder import Params
from jgrpo.system import InputError
from jgrpo.training.setup.grpo import GrpoSetup

_CHECK_PROMPTS = 4


def engine_for(
    config: Config,
    setup: GrpoSetup,
    workdir: Path,
    stop: list[str],
    resources: contextlib.ExitStack,
) -> VllmEngine:
    if is_quantised(setup.folder):
        raise InputError(
            "vLLM would keep this model's experts in MXFP4, and could not take the trainer's. "
            f"In Python, run jgrpo.load({config.model.name!r}).export('expanded', dtype="
            "'bfloat16'), and then set model.name to that folder. With JAX_PLATFORMS=cpu, that "
            "takes about 8 bytes of the host's memory for each parameter"
        )
    if config.starts_vllm:
        if jax.process_count() > 1 or setup.model.layout.device.platform == "tpu":
            raise InputError("on a TPU or on several hosts, start vLLM yourself and set vllm.urls")
        find_executable(config.vllm.executable)

    def mismatch(params: Params, groups: Sequence[Group]) -> float:
        packer = Packer.plain(
            length=setup.pack_length, rows=setup.microbatch_rows, choices=setup.policy.replayed
        )
        total = 0.0
        for packs in PackFeed(setup.model.layout, packer).microbatches(groups):
            logprobs = score(setup.policy, params, packs).logprobs
            total += float(jnp.abs(logprobs - packs.sampler_logprobs).sum())
        return total / sum(len(sample.tokens) for group in groups for sample in group.samples)

    required = Requirements(
        model=config.model.name,
        revision=config.model.revision,
        architecture=setup.model.architecture,
        tokenizer=setup.tokenizer,
        context=setup.longest_sequence,
        distribution=setup.sampling.distribution,
        dtype=jnp.dtype(setup.model.dtype).name,
        trust_remote_code=config.model.trust_remote_code,
        takes_options=setup.sampling.takes_options,
        records_experts=setup.sampling.records_experts,
    )
    prompts = [problem.tokens for problem in setup.train[:_CHECK_PROMPTS]]
    prompts = prompts or setup.tokenizer.encode(["1 + 2 ="], add_special_tokens=True)
    logprob_check = LogprobCheck(
        required=required,
        prompts=[prompts[i % len(prompts)] for i in range(_CHECK_PROMPTS)],
        max_new_tokens=config.rollout.max_new_tokens,
        max_mismatch=config.vllm.max_mismatch,
        mismatch=mismatch,
    )
    return VllmEngine(
        config=config.vllm,
        drains=not config.stream.inflight_updates,
        required=required,
        workdir=workdir,
        lora_scale=setup.model.lora_scale,
        stop=stop,
        logprob_check=logprob_check,
        resources=resources,
    )

"""Builds the rollout engine that `rollout.engine` names, the tools, and samplers that use both."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packer
from jgrpo.config.schema import Config
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Engine, Sampler
from jgrpo.engines.sampling import Sampling
from jgrpo.engines.tool_sampler import Tools, ToolSampler
from jgrpo.engines.vllm.engine import VllmEngine
from jgrpo.engines.vllm.launch import find_executable
from jgrpo.engines.vllm.logprob_check import LogprobCheck
from jgrpo.engines.vllm.requirements import Requirements
from jgrpo.learner.gradient import score
from jgrpo.models.decoder import Params
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.system import InputError
from jgrpo.system.hosts import hold
from jgrpo.tools.syntax import Syntax
from jgrpo.tools.toolbox import Toolbox
from jgrpo.training.setup.grpo import GrpoSetup, RunSetup

_CHECK_PROMPTS = 4


def stop_strings(config: Config, syntax: Syntax | None) -> list[str]:
    return [*(syntax.stop if syntax else ()), *config.rollout.stop]


def make_engine(
    config: Config, setup: RunSetup, workdir: Path, resources: contextlib.ExitStack
) -> Engine:
    stop = stop_strings(config, setup.tool_syntax)
    if config.rollout.engine == "native":
        return NativeEngine(setup.model, setup.tokenizer, stop=stop)
    assert isinstance(setup, GrpoSetup)  # Jeton training refuses any other engine.
    if config.starts_vllm:
        if jax.process_count() > 1 or setup.model.layout.device.platform == "tpu":
            raise InputError("on a TPU or on several hosts, start vLLM yourself and set vllm.urls")
        find_executable(config.vllm.executable)

    def mismatch(params: Params, groups: Sequence[Group]) -> float:
        packer = Packer.plain(length=setup.pack_length, rows=setup.microbatch_rows)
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


def make_tools(
    config: Config, syntax: Syntax | None, tokenizer: Tokenizer, resources: contextlib.ExitStack
) -> Tools | None:
    if not syntax:
        return None
    longest = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
    box = Toolbox(config.tools, config.sandbox, longest)
    hold(resources, box.opened)
    limit, stop = config.tools.max_calls, config.rollout.stop
    return Tools(box, syntax, tokenizer, limit, stop, waits=config.deterministic)


def make_sampler(engine: Engine, tools: Tools | None, sampling: Sampling, seed: int) -> Sampler:
    sampler = engine.sampler(sampling, seed)
    return ToolSampler(sampler, tools, sampling.max_new_tokens) if tools else sampler

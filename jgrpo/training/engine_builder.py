"""Builds the rollout engine that `rollout.engine` names, the tools, and samplers that use both."""

import contextlib
from pathlib import Path

from jgrpo.config.schema import Config
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Engine, Sampler
from jgrpo.engines.sampling import Sampling
from jgrpo.engines.tool_sampler import Tools, ToolSampler
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.system.hosts import hold
from jgrpo.tools.syntax import Syntax
from jgrpo.tools.toolbox import Toolbox
from jgrpo.training.setup.grpo import GrpoSetup, RunSetup


def stop_strings(config: Config, syntax: Syntax | None) -> list[str]:
    return [*(syntax.stop if syntax else ()), *config.rollout.stop]


def make_engine(
    config: Config, setup: RunSetup, workdir: Path, resources: contextlib.ExitStack
) -> Engine:
    stop = stop_strings(config, setup.tool_syntax)
    if config.rollout.engine == "native":
        return NativeEngine(setup.model, setup.tokenizer, stop=stop)
    assert isinstance(setup, GrpoSetup)  # Jeton training refuses any other engine.
    from jgrpo.training.kinds import vllm  # Other runs need not import its HTTP libraries.

    return vllm.engine_for(config, setup, workdir, stop, resources)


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

"""The keys for how responses are generated, and which of them are trained on."""

from dataclasses import dataclass
from typing import Literal

from jgrpo.config.functions import Function, parse_functions
from jgrpo.config.keys import key

MAX_RESPONSES = 2**19  # In one step or evaluation, since host memory holds them all.
PYTHON_TOOL = "python"


@dataclass(frozen=True)
class RolloutConfig:
    engine: Literal["native", "vllm"] = key(
        "native", "What samples the responses: jgrpo itself on the trainer's devices, or vLLM."
    )
    prompts_per_step: int = key(8, "Prompts in one step.", at_least=1)
    group_size: int = key(8, "Responses to each prompt; 1 is REINFORCE.", at_least=1, at_most=2**14)
    max_new_tokens: int = key(256, "The longest response, its EOS included.", at_least=1)
    temperature: float = key(1.0, "Divides the logits in both sampler and trainer.", above=0)
    top_p: float = key(1.0, "Keep the likeliest tokens up to this mass.", above=0, at_most=1)
    top_k: int = key(0, "Keep this many of the likeliest tokens; 0 keeps all.", at_least=0)
    stop: tuple = key((), "Strings that end a response and are kept in it. Repeat for several.")
    keep_special_tokens: bool = key(
        False, "Leave special tokens in a response's text, apart from the one that ends it."
    )
    replay_experts: bool = key(
        True, "In a mixture of experts, the update gives each token the experts that sampling did."
    )
    slots: int | None = key(
        None,
        "The most responses sampled at once, over all devices. If unset, 64 on a CPU and otherwise "
        "256 on each replica, or fewer if the KV cache is small. A resume keeps that choice.",
        at_least=1,
    )
    cache_gib: float | None = key(
        None,
        "The most GiB for the KV cache on each device. If unset, 80% of the memory that the "
        "weights and the optimizer leave free, or 50% on a CPU.",
        above=0,
        at_most=2**20,
    )


@dataclass(frozen=True)
class VllmConfig:
    urls: tuple = key(
        (), "http://HOST:PORT of a vLLM server. Repeat for several. If unset, jgrpo starts vLLM."
    )
    sync_dir: str = key(
        "", "A folder for weights, which the servers see at the same path. If unset, WORKDIR/vllm."
    )
    sync_every: int = key(1, "Steps between weight syncs to vLLM.", at_least=1)
    slots: int = key(512, "Responses in flight on each server.", at_least=1)
    timeout: float = key(
        1800.0, "Seconds allowed for a group, for loading weights, or for starting.", above=0
    )
    retries: int = key(8, "Retries of a failed request before the run stops.", at_least=0)
    patience: float = key(300.0, "Seconds to wait while no server is reachable.", at_least=0)
    max_mismatch: float | None = key(
        None,
        "The largest mean difference between vLLM's and the trainer's logprobs at start-up. If "
        "unset, 0.002 in float32 and otherwise 0.1, divided by the temperature if that is below "
        "1.",
        above=0,
    )
    executable: str = key("", "Path of vllm. If unset, found beside this Python or on the PATH.")
    engines: int = key(1, "Engines to start.", at_least=1, at_most=2**8)
    tensor_parallel_size: int = key(1, "GPUs of each engine.", at_least=1)
    devices: str = key(
        "",
        "The engines' GPUs among the visible ones, such as 2,3. If unset, the last ones. The "
        "trainer gets the others, or shares these if none are left.",
    )
    gpu_memory_utilization: float | None = key(
        None,
        "An engine's share of its GPUs' memory. If unset, 0.9, or 0.3 beside the trainer.",
        above=0,
        at_most=1,
    )
    enforce_eager: bool = key(False, "No compiling or CUDA graphs: a quicker start, slower steps.")
    enable_prefix_caching: bool = key(True, "Prefill a prompt once for its whole group.")
    args: str = key("", "More arguments for vllm serve, as a shell would split them.")


@dataclass(frozen=True)
class StreamConfig:
    async_steps: int = key(
        0, "How many steps ahead prompts may be sampled; 0 is synchronous.", at_least=0
    )
    inflight_updates: bool = key(
        False, "Let unfinished responses continue under new weights instead of waiting for them."
    )
    max_staleness: int | None = key(
        None,
        "Restart a response that has a token more than this many steps old. If unset, no limit.",
        at_least=0,
    )
    filter_equal_rewards: bool = key(
        True, "Leave out the groups whose rewards are all equal: their advantages are zero."
    )
    active_sampling: bool = key(False, "Draw more prompts to replace filtered-out groups.")
    max_refills: int = key(
        9, "Active sampling gives up after this many extra batches of prompts.", at_least=1
    )
    no_resampling_pass_rate: float | None = key(
        None,
        "Leave a prompt out of later epochs once its mean reward is this share of the maximum.",
        above=0,
        at_most=1,
    )
    mask_truncated_completions: bool = key(
        False, "Do not train on truncated responses. They still count in the group's baseline."
    )


@dataclass(frozen=True)
class ToolsConfig:
    functions: object = key(
        "", "The model's tools: python (sandboxed) or file.py:name. Join several with ' + '."
    )
    syntax: Literal["template", "tags"] = key(
        "template", "How calls are written: as in the chat template, or <name>argument</name>."
    )
    max_calls: int = key(5, "Calls per response; one more truncates the response.", at_least=1)
    timeout: float = key(10.0, "Seconds allowed for a call.", above=0)
    workers: int = key(8, "Worker processes for your tool functions.", at_least=1, at_most=2**10)
    mask_output: bool = key(True, "Do not train on tool output. The model still attends to it.")

    @property
    def parsed(self) -> list[Function]:
        return parse_functions(self.functions, "tools.functions", built_in=(PYTHON_TOOL,))


@dataclass(frozen=True)
class EvalConfig:
    every: int = key(
        50, "Steps between evaluations; 0 evaluates only at the start and the end.", at_least=0
    )
    max_new_tokens: int | None = key(
        None, "The longest response. If unset, rollout.max_new_tokens.", at_least=1
    )
    temperature: float = key(0.0, "The sampling temperature; 0 is greedy.", at_least=0)
    top_p: float = key(1.0, "Like rollout.top_p, for evaluation.", above=0, at_most=1)
    top_k: int = key(0, "Like rollout.top_k, for evaluation.", at_least=0)
    samples: int = key(
        1, "Responses to each problem; the accuracy is their mean.", at_least=1, at_most=2**14
    )
    shuffle: bool = key(False, "Reshuffle for each evaluation, so that other responses are shown.")

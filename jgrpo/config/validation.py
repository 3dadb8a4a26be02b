"""Checks that span several keys or that need more than a type and bounds."""

import itertools
import re
import shlex
import sys
from collections.abc import Iterator
from os import PathLike

from jgrpo.config.schema import Config
from jgrpo.config.sections.model import LORA_TARGETS
from jgrpo.config.sections.rollout import MAX_RESPONSES
from jgrpo.system import InputError

_RESERVED_TOOL_NAMES = "lambda", "output", "aggregate", "unknown"
_REFUSED_VLLM_FLAGS = {
    flag: reason
    for reason, flags in {
        "the engines listen on loopback": "--host --port --uds",
        "keys come from the environment": "--api-key --hf-token",
        "set vllm.gpu_memory_utilization": "--gpu-memory-utilization",
        "set vllm.engines or vllm.tensor_parallel_size": "--tensor-parallel-size -tp "
        "--pipeline-parallel-size -pp --data-parallel-size -dp",
    }.items()
    for flag in flags.split()
}


def is_dataset(source: object) -> bool:
    """Whether `source` is a Hugging Face dataset. Avoids the slow import of `datasets`."""
    datasets = sys.modules.get("datasets")
    return bool(datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset))


def validate(config: Config, *, trainer: str | None = "train") -> None:
    """Raises `InputError` for the first setting that is invalid or contradicts another.

    `trainer` is the command that will train with `config`, or None if nothing is trained.
    """
    for name, source in (("train", config.data.train), ("eval", config.data.eval)):
        if not (isinstance(source, str | PathLike | list | tuple) or is_dataset(source)):
            raise InputError(
                f"data.{name} must be text, a list of dicts, a datasets.Dataset or a list of "
                f"these, not a {type(source).__name__}"
            )
    checks = [_reward_mistakes(config, trainer), _mistakes(config, trainer), _host_mistakes(config)]
    checks += [_method_mistakes(config), _checkpoint_mistakes(config)]
    if message := next(itertools.chain(*checks), None):
        raise InputError(message)
    validate_sampling(config)
    validate_services(config)
    if config.atropos.url:
        _validate_atropos(config)


def _mistakes(config: Config, command: str | None) -> Iterator[str]:
    data, rollout, trainer = config.data, config.rollout, config.trainer
    in_flight = rollout.prompts_per_step * rollout.group_size * (1 + config.stream.async_steps)
    if not config.model.name:
        yield "set --config.model.name, or try --config=quickstart"
    needs_rows = not config.atropos.url if command == "train" else config.num_steps != 0
    if command and needs_rows and not data.train:
        yield "data.train is empty; set it to a file, hf:OWNER/NAME or gym:TASK"
    if data.system_prompt and data.system_prompt_file:
        yield "data.system_prompt and data.system_prompt_file are both set; choose one"
    if config.num_steps is not None and config.num_epochs is not None:
        yield "num_steps and num_epochs are both set; choose one"
    if config.num_steps == 0 and not config.data.eval:
        yield "num_steps=0 only evaluates, but data.eval is empty"
    if in_flight > MAX_RESPONSES:
        yield (
            "rollout.prompts_per_step x rollout.group_size x (1 + stream.async_steps) is "
            f"{in_flight:,} responses at once, and must be at most {MAX_RESPONSES:,}"
        )
    if config.curriculum.fall_below >= config.curriculum.rise_at:
        yield "curriculum.fall_below must be lower than curriculum.rise_at"
    if trainer.minibatches > rollout.prompts_per_step:
        yield (
            f"trainer.minibatches ({trainer.minibatches}) exceeds rollout.prompts_per_step "
            f"({rollout.prompts_per_step}); each mini-batch needs a whole group"
        )
    if command == "train" and trainer.pack_length and trainer.pack_length < rollout.max_new_tokens:
        yield (
            f"trainer.pack_length ({trainer.pack_length}) cannot hold a response of "
            f"rollout.max_new_tokens ({rollout.max_new_tokens})"
        )
    if rollout.group_size == 1 and config.drops_equal_rewards and not config.atropos.url:
        yield (
            "with rollout.group_size=1, every group's rewards are equal; for REINFORCE, set "
            "stream.filter_equal_rewards=false"
        )
    if config.stream.active_sampling and not config.stream.filter_equal_rewards:
        yield (
            "stream.active_sampling replaces the groups that stream.filter_equal_rewards leaves "
            "out, so it needs that on"
        )
    if config.stream.active_sampling and config.teacher.name:
        yield "with a teacher no group is filtered, so stream.active_sampling has none to replace"
    if config.eval.samples > 1 and not config.eval.temperature:
        yield (
            "eval.samples above 1 needs an eval.temperature above 0, or the samples are all equal"
        )
    if rollout.top_k == 1:
        yield "rollout.top_k=1 makes a group's responses equal, so nothing can be learnt"
    if config.stream.max_staleness in range(config.sync_every - 1):
        yield (
            f"with vllm.sync_every={config.sync_every}, stream.max_staleness must be at least "
            f"{config.sync_every - 1}"
        )
    if not all(target in LORA_TARGETS for target in config.lora.targets):
        yield (
            f"each of lora.targets must be one of {', '.join(LORA_TARGETS)}, unlike "
            f"{config.lora.targets!r}; repeat the flag for several"
        )
    if config.export.format == "adapter" and not (config.lora.rank or config.lora.adapter):
        yield "export.format=adapter needs lora.rank or lora.adapter"


def _checkpoint_mistakes(config: Config) -> Iterator[str]:
    folder, best, branch = config.checkpoint.dir, config.best, config.branch
    if "://" in folder.removeprefix("gs://"):
        yield f"checkpoint.dir must be a folder or start with gs://, unlike {folder}"
    if best.metric and not best.metric.startswith("eval/"):
        yield f"best.metric must start with eval/, as eval/accuracy does, unlike {best.metric!r}"
    if best.metric and not config.data.eval:
        yield "best.metric comes from evaluations, but data.eval is empty"
    if best.patience and not best.metric:
        yield "best.patience needs best.metric, such as eval/accuracy"
    if not branch.workdir and (branch.step or branch.optimizer or branch.data):
        yield "the other keys of branch need branch.workdir, the run to start from"
    if branch.data and config.atropos.url:
        yield "batches from Atropos have no place that branch.data could take"


def _reward_mistakes(config: Config, command: str | None) -> Iterator[str]:
    reward, tools = config.reward, config.tools.parsed
    is_rewarded = reward.functions or reward.weight_of_verifiers
    if reward.is_absent and not (config.teacher.name or command == "sft"):
        yield "with reward.verifier_weight=0 there is no reward; raise it, or set reward.function"
    if reward.is_absent and config.stream.no_resampling_pass_rate:
        yield "stream.no_resampling_pass_rate needs a reward"
    if not is_rewarded and reward.format == "gate":
        yield "reward.format=gate has no reward to let through; try add"
    if not re.fullmatch(r"(\s*[^=,\s]+\s*=\s*[^=,\s]+\s*(,|$))*", reward.remap_verifier):
        yield f"write reward.remap_verifier as old=new, not {reward.remap_verifier!r}"
    if not all(
        tool.name.isidentifier() and tool.name not in _RESERVED_TOOL_NAMES for tool in tools
    ):
        yield (
            f"each of tools.functions needs a name, other than {', '.join(_RESERVED_TOOL_NAMES)}"
        )


def _method_mistakes(config: Config) -> Iterator[str]:
    reward, rollout, estimator = config.reward, config.rollout, config.loss.estimator
    _ = config.optimizer.function, config.callback_functions  # Parsing them checks their form.
    k = estimator.options.get("k", 1)
    if estimator.target == "pass_at_k" and k not in range(1, max(rollout.group_size, 2)):
        yield f"pass_at_k needs a whole k from 1 to {rollout.group_size - 1} (group_size - 1)"
    is_reshaped = reward.format == "gate" or reward.non_stop_penalty is not None
    if estimator.target == "per_reward" and is_reshaped:
        yield (
            "loss.advantages=per_reward reads each function's scores, so it would miss "
            "reward.format=gate and reward.non_stop_penalty, which act on their sum"
        )
    if reward.overlong_buffer > rollout.max_new_tokens:
        yield f"reward.overlong_buffer exceeds rollout.max_new_tokens ({rollout.max_new_tokens})"
    if reward.progress_weight and (config.tools.parsed or rollout.max_new_tokens > 1024):
        yield "reward.progress_weight cannot be used with tools, or with over 1,024 new tokens"


def _host_mistakes(config: Config) -> Iterator[str]:
    hosts = config.hosts
    has_address = hosts.coordinator not in ("", "auto")
    address = re.fullmatch(r"[^\s/]+:(\d+)", hosts.coordinator)
    if has_address and not (address and 0 < int(address[1]) < 2**16):
        yield f"hosts.coordinator must be HOST:PORT or auto, not {hosts.coordinator!r}"
    if has_address and (hosts.index is None or hosts.index >= (hosts.count or 0)):
        yield "hosts.coordinator needs hosts.count, and a hosts.index below that"
    if not has_address and (hosts.index or hosts.count not in (None, 1)):
        yield "hosts.count and hosts.index need hosts.coordinator=HOST:PORT"


def _validate_atropos(config: Config) -> None:
    if not is_url(config.atropos.url):
        raise InputError("atropos.url must be http(s)://HOST[:PORT], with no password or query")
    if not config.atropos.host.strip():
        raise InputError("atropos.host is empty; 127.0.0.1 is this machine, and 0.0.0.0 any")
    if config.data.train:
        raise InputError(
            "data.train and atropos.url are both set; choose one (a preset may have set the first)"
        )
    if config.num_steps is None:
        raise InputError("batches from Atropos have no epochs; set num_steps")
    if config.rollout.engine == "vllm" and not (config.serves or config.data.eval):
        raise InputError("with atropos.serve off and data.eval empty, nothing would use vLLM")
    if config.rubrics.evolve:
        raise InputError("rubrics.evolve needs data.train, since Atropos scores its own groups")


def validate_services(config: Config) -> None:
    """Checks the judge's and code service's settings. No message echoes a possible API key."""
    judge = config.judge
    for key, url in {"judge.url": judge.url, "code.url": config.code.url}.items():
        if url and not is_url(url):
            raise InputError(
                f"{key} must be http(s)://HOST[:PORT][/PATH], with no password or query; a "
                "judge's key goes in the variable that judge.key_variable names"
            )
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.key_variable):
        raise InputError(
            "judge.key_variable must be a variable's name in capitals, and not the key"
        )
    if judge.max_context_length < judge.max_tokens + 512:
        raise InputError("judge.max_context_length must exceed judge.max_tokens by 512 or more")


def is_url(url: object) -> bool:
    match = re.fullmatch(r"https?://(?:[\w.-]+|\[[\w:]+\])(?::(\d+))?(?:/[\w./-]*)?", str(url))
    return bool(match and int(match[1] or 0) < 2**16)


def validate_sampling(config: Config) -> None:
    """Checks the stop strings and the vLLM settings, which needs no data."""
    if not all(isinstance(text, str) and text for text in config.rollout.stop):
        raise InputError(
            f"rollout.stop must hold strings that are not empty, not {config.rollout.stop!r}"
        )
    vllm = config.vllm
    for url in vllm.urls:
        if "@" in str(url):
            raise InputError("vllm.urls must hold no password; put the key in VLLM_API_KEY")
        if not is_url(url):
            raise InputError(
                f"each of vllm.urls must be http://HOST:PORT, unlike {url!r}; repeat the flag for "
                "several"
            )
    if len(set(map(server_root, vllm.urls))) < len(vllm.urls):
        raise InputError("vllm.urls names a server twice")
    if "://" in vllm.sync_dir:
        raise InputError(f"vllm.sync_dir must be a folder, unlike {vllm.sync_dir}; mount it")
    try:
        given = {word.partition("=")[0].replace("_", "-") for word in shlex.split(vllm.args)}
    except ValueError as error:
        raise InputError(f"cannot split vllm.args: {error}") from error
    if flag := min(given & _REFUSED_VLLM_FLAGS.keys(), default=None):
        raise InputError(f"vllm.args must not hold {flag}: {_REFUSED_VLLM_FLAGS[flag]}")


def server_root(url: str) -> str:
    """Strips the `/v1` that users often copy from an OpenAI client's base URL."""
    return url.rstrip("/").removesuffix("/v1")

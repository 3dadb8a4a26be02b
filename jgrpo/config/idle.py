"""Finds idle settings: keys that the user has set, but that have no effect on the run."""

import operator
from collections.abc import Iterator, Sequence, Set

from jgrpo.algorithms.methods import METHODS
from jgrpo.config.keys import replace_keys
from jgrpo.config.misleading import ONE_UPDATE, has_ratios_of_one, misleading_values
from jgrpo.config.schema import KEYS, Config
from jgrpo.config.sections.rollout import PYTHON_TOOL
from jgrpo.system import log

_Disabled = tuple[str, list[str]]  # A reason, and the keys that have no effect because of it.

_PROGRESS = ["reward.progress_weight", "reward.progress_discount"]
_TRAINING_REWARD = ["reward.overlong_buffer", "reward.overlong_penalty", *_PROGRESS]


def _keys_in(section: str, but: Sequence[str] = ()) -> list[str]:
    excluded = {f"{section}.{name}" for name in but}
    return [path for path in KEYS if path.startswith(f"{section}.") and path not in excluded]


def warn_of_idle_settings(config: Config, trainer: str = "train") -> None:
    for line in idle_settings(config, trainer):
        log.warning("%s", line)


def idle_settings(config: Config, trainer: str = "train") -> list[str]:
    """Returns a warning for each key that differs from its default but has no effect."""
    is_jeton = trainer == "jeton.train"
    disabled = [*_by_jeton(config, is_jeton), *_by_atropos(config), *_by_others(config, is_jeton)]
    disabled += _by_method(config)
    if trainer != "sft":
        disabled.append(("it is for python -m jgrpo.sft", _keys_in("sft")))
    return [*_idle(config, disabled), *misleading_values(config, trainer)]


def _by_method(config: Config) -> Iterator[_Disabled]:
    """For built-in functions. Which keys a user's function reads is found by rehearsing it."""
    loss, estimator, optimizer = config.loss, config.loss.estimator, config.optimizer.function
    if not loss.kl_coef:
        yield "loss.kl_coef is 0", ["loss.kl_estimator"]
    if loss.importance_cap == 0:
        yield "loss.importance_cap is 0", ["loss.importance_mode"]
    if loss.function.is_built_in:
        if has_ratios_of_one(config):
            yield ONE_UPDATE, ["loss.clip_low", "loss.clip_high"]
        unused = [key for key, x in METHODS[loss.function.name]._asdict().items() if x is None]
        yield f"loss.kind={loss.kind} does not use it", [f"loss.{key}" for key in unused]
    if estimator.is_built_in and config.rollout.group_size == 1 and not config.atropos.url:
        yield "a group of one has no baseline", ["loss.advantages", "loss.advantage_eps"]
    if estimator.target in ("centered", "rloo"):
        yield f"{estimator} advantages are not divided by a deviation", ["loss.advantage_eps"]
    if optimizer.target not in ("adamw", "muon"):
        yield "it is for adamw and muon", ["optimizer.b1", "optimizer.b2", "optimizer.eps"]
    if not config.teacher.name:
        yield "teacher.name is empty", _keys_in("teacher")
    elif config.reward.is_absent or not config.teacher.reward_weight:
        yield "only the teacher gives advantages", ["loss.advantages", "loss.advantage_eps"]
    if not config.reward.overlong_buffer:
        yield "reward.overlong_buffer is 0", ["reward.overlong_penalty"]
    if not config.reward.progress_weight:
        yield "reward.progress_weight is 0", _PROGRESS
    if config.rollout.group_size == 1:
        yield "a group of one has nothing to compare with", _PROGRESS


def _by_others(config: Config, is_jeton: bool) -> Iterator[_Disabled]:
    uses_vllm = config.rollout.engine == "vllm"
    states_effort = is_jeton and config.jeton.reasoning == "jetons"
    vllm_keys = _keys_in("vllm")
    if not uses_vllm:
        yield "rollout.engine is native", vllm_keys
    else:
        yield "rollout.engine is vllm (see vllm.slots)", ["rollout.slots", "rollout.cache_gib"]
    if uses_vllm and config.vllm.urls:
        launching = vllm_keys[vllm_keys.index("vllm.executable") :]
        yield "the servers of vllm.urls have their own settings", launching
    if not config.data.eval:
        yield "data.eval is empty", _keys_in("eval")
    if not config.eval.temperature:
        yield "eval.temperature is 0", ["eval.top_p", "eval.top_k"]
    if not (config.stream.async_steps or config.serves):
        yield "stream.async_steps is 0", ["stream.inflight_updates", "stream.max_staleness"]
    if not config.stream.active_sampling:
        yield "stream.active_sampling is off", ["stream.max_refills"]
    if not config.best.metric:
        yield "best.metric is empty", _keys_in("best")
    if not config.best.patience:
        yield "best.patience is unset", ["best.min_gain"]
    if not config.checkpoint.dir:
        yield "checkpoint.dir is empty", ["checkpoint.take_over"]
    if not (config.data.system_prompt or config.data.system_prompt_file or states_effort):
        yield "there is no system prompt", ["data.system_role", "data.replace_system_prompt"]
    if not (config.lora.rank or config.lora.adapter):
        yield "lora.rank is 0", ["lora.alpha", "lora.targets", "lora.base_dtype"]
    if config.hosts.count == 1:
        yield "hosts.count is 1", ["hosts.coordinator", "hosts.timeout"]
    if not config.wandb.project:
        yield "wandb.project is empty", _keys_in("wandb")
    if not config.data.cache:
        yield "data.cache is off", ["data.cache_dir"]
    if not config.reward.weight_of_verifiers:
        yield (
            "no verifier runs (see reward.verifier_weight)",
            ["reward.verifier", "reward.remap_verifier"],
        )
    if config.reward.format != "add":
        yield "reward.format is not add", ["reward.format_weight"]
    if not config.code.url:
        yield "code.url is empty", ["code.concurrency"]
    if not config.rubrics.evolve:
        yield "rubrics.evolve is off", _keys_in("rubrics")
    if not config.tools.parsed:
        yield "tools.functions is empty", _keys_in("tools", but=["functions"])
    if config.sandbox.kind != "bubblewrap":
        yield "there is no sandbox", ["sandbox.processes"]
    if not config.reward.function:
        yield "reward.function is empty", ["reward.completions"]
    if not (config.reward.function or config.atropos.url):
        yield "reward.function is empty", ["reward.max_score"]


def _keys_of_grpo() -> list[str]:
    """The keys that only training on sampled responses reads."""
    sections = "vllm", "stream", "curriculum", "atropos", "rubrics", "loss", "teacher", "traces"
    paths = [path for section in sections for path in _keys_in(section)]
    sampled = ["max_new_tokens", "stop", "keep_special_tokens", "slots", "cache_gib"]
    paths += _keys_in("rollout", but=sampled)
    return [*paths, "trainer.minibatches", "trainer.epochs", *_TRAINING_REWARD]


def only_for_grpo(config: Config) -> list[str]:
    """Returns a message for each key that is set although jeton training does not support it."""
    paths = [*_keys_of_grpo(), *_keys_in("tools"), "data.replace_system_prompt"]
    return _idle(config, [("this is jeton training", paths)])


def for_supervised_training(config: Config) -> Config:
    """Warns of the keys that it does not read, and resets them. So a GRPO run's flags also work."""
    paths = [*_keys_of_grpo(), "tools.mask_output", "data.max_prompt_tokens"]
    for line in _idle(config, [("this is supervised training", paths)]):
        log.warning("%s", line)
    return replace_keys(config, {path: KEYS[path].default for path in paths})


def idle_without_sampling(config: Config) -> list[str]:
    """Returns warnings for supervised training whose evaluations sample no response."""
    paths = [*_keys_in("eval", but=["every"]), *_keys_in("rollout")]
    paths += _keys_in("reward", but=["verifier_weight"])
    return _idle(config, [("no held-out row has an answer to check", paths)])


def _by_jeton(config: Config, is_jeton: bool) -> Iterator[_Disabled]:
    if not is_jeton:
        yield "it is for python -m jgrpo.jeton.train", _keys_in("jeton")
        return
    jeton, aligning = config.jeton, ["jeton.layers", "jeton.distance", "jeton.normalize"]
    plain = "reasoning", "solution_column", "prompt_template", "max_seq_len", "batch_size"
    evaluating = ["jeton.effort", "data.answer_column", "data.max_prompt_tokens", "data.overlong"]
    if jeton.reasoning != "jetons":
        yield (
            f"jeton.reasoning is {jeton.reasoning}",
            _keys_in("jeton", but=[*plain, "shuffle_buffer", "workers"]),
        )
    if not jeton.alignment_weight:
        yield "jeton.alignment_weight is 0", aligning
    if jeton.distance == "cosine":
        yield "a cosine has no scale", ["jeton.normalize"]
    if not config.data.eval:
        yield (
            "data.eval is empty",
            [*evaluating, *_keys_in("rollout"), *_keys_in("reward"), "console.samples"],
        )


def _by_atropos(config: Config) -> Iterator[_Disabled]:
    if not config.atropos.url:
        yield "atropos.url is empty", _keys_in("atropos")
        return

    served = "max_prompt_tokens", "chat_template", "chat_template_kwargs", "date"
    scoring = _keys_in("reward", but=["max_score"])
    serving = _keys_in("atropos", but=["url", "timeout", "serve"])
    yield (
        "the environments decide what is sampled",
        _keys_in("stream", but=["filter_equal_rewards", "inflight_updates"]),
    )
    yield (
        "the sampler's logprobs are the old policy",
        ["loss.importance_cap", "loss.importance_mode"],
    )
    yield "the environments score the training responses", _TRAINING_REWARD
    if not config.data.eval:
        yield (
            "the environments prompt and score, and data.eval is empty",
            _keys_in("data", but=served) + scoring + _keys_in("tools"),
        )
    if not config.serves:
        yield "atropos.serve is off", serving
    if not (config.serves or config.data.eval):
        yield (
            "nothing is sampled here",
            ["rollout.stop", "rollout.slots", "rollout.cache_gib", "data.chat_template_kwargs"],
        )


def idle_with_rows(config: Config, names: Set[str], needs: Set[str], has_levels: bool) -> list[str]:
    """Returns warnings for keys that no row uses, given the rows' verifiers and their needs."""
    has_python = any(tool.target == PYTHON_TOOL for tool in config.tools.parsed)
    runs_code = has_python or "sandbox" in needs or ("runner" in needs and not config.code.url)
    has_lengths = names & {"max_length", "up_to_max_length"}
    conditions = [
        ("judge" not in needs, "no row has a judge as its verifier", _keys_in("judge")),
        ("runner" not in needs, "no row has a verifier of code", _keys_in("code")),
        (not runs_code, "no code runs here", _keys_in("sandbox")),
        (not has_lengths, "no row has a verifier of lengths", ["reward.length_scale"]),
        (not has_levels, "no source has a curriculum", _keys_in("curriculum")),
    ]
    return _idle(config, [(reason, paths) for holds, reason, paths in conditions if holds])


def idle_with_functions(config: Config, ignored: list[str]) -> list[str]:
    """Returns warnings for those of the `ignored` keys that are set."""
    return _idle(config, [("your function does not use it", ignored)])


def _idle(config: Config, disabled: Sequence[_Disabled]) -> list[str]:
    reasons: dict[str, str] = {}
    for reason, paths in disabled:
        for path in paths:
            if operator.attrgetter(path)(config) != KEYS[path].default:
                reasons.setdefault(path, reason)
    return [f"{path} has no effect, because {reason}" for path, reason in reasons.items()]

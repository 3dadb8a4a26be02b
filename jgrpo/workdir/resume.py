"""Comparing a run with its checkpoint: which changes a resume refuses, and which it reports."""

import re
from collections.abc import Iterator
from typing import Any

from jgrpo.config.keys import flatten
from jgrpo.config.recorded import Settings, settings_in
from jgrpo.config.sections.model import BranchConfig
from jgrpo.ops.checksums import differ
from jgrpo.system import InputError, log
from jgrpo.workdir.checkpoints import Progress

# Prefixes of the keys that may change when a run moves to another machine: its length, paths,
# hardware and reporting. A resume compares the model and the prompts by content instead.
_PORTABLE = (
    *("num_", "deterministic", "model.", "mesh.", "hosts.", "vllm.", "sandbox.", "eval."),
    *("data.train", "data.eval", "data.cache", "data.date", "rollout.engine", "rollout.slots"),
    "rollout.cache_gib",
    *("trainer.pack_length", "trainer.microbatch_size", "trainer.logit_chunk", "trainer.remat"),
    "trainer.lanes",
    *("reward.workers", "reward.timeout", "atropos.", "code.url", "judge.url"),
    *("checkpoint.dir", "checkpoint.every", "checkpoint.take_over", "best.export", "branch."),
    *("traces.", "tensorboard.", "wandb.", "console.", "export.", "profile.", "callbacks"),
)

# Changing one of these keys invalidates the responses that a checkpoint holds in its buffer.
_SAMPLING_KEYS = (
    *(f"rollout.{key}" for key in ("temperature", "top_p", "top_k", "max_new_tokens", "stop")),
    *("rollout.keep_special_tokens", "rollout.replay_experts"),
    *(f"tools.{key}" for key in ("functions", "syntax", "max_calls")),
)

# Prefixes of the keys that decide an evaluation's responses, and of those that decide its rewards.
_RESPONSE_KEYS = (
    *("eval.max_new_tokens", "eval.temperature", "eval.top_", "eval.samples", "tools."),
    *("rollout.max_new_tokens", "rollout.stop", "rollout.keep_special_tokens"),
)
_REWARD_KEYS = "reward.", "code.", "judge."
_OF_NO_SCORE = "workers", "timeout", "url", "concurrency", "retries", "key_variable"  # Endings.


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    before = flatten(before)
    return {
        path: f"{path} was {before[path]!r} and is now {value!r}"
        for path, value in flatten(after).items()
        if before.get(path, value) != value
    }


def changed_settings(saved: Progress, settings: Settings) -> dict[str, str]:
    """Maps each key that differs from the checkpoint's settings to a description of the change."""
    return _differences(settings_in(saved), settings)


def training_changes(saved: Progress, settings: Settings) -> dict[str, str]:
    """Returns `changed_settings` without the keys that may change on a move to another machine."""
    changes = changed_settings(saved, settings)
    return {key: text for key, text in changes.items() if not key.startswith(_PORTABLE)}


def changed_code(saved: Progress, current: Progress) -> list[str]:
    """Returns the keys that name a user's function, then and now, whose code has changed."""
    before, after = (progress.get("code_sha256") or {} for progress in (saved, current))
    return [key for key, hashes in after.items() if before.get(key, hashes) != hashes]


def stop_holds(saved: Progress, current: Progress) -> bool:
    """Whether a run that a callback stopped stays stopped: its callbacks and length are as then."""
    changes = {*changed_settings(saved, current["config"]), *changed_code(saved, current)}
    return not changes & {"callbacks", "num_steps", "num_epochs"}


def ranks_alike(saved: Progress, current: Progress) -> bool:
    return not changed_settings(saved, current["config"]).keys() & {"best.metric", "best.goal"}


def evaluates_alike(saved: Progress, current: Progress) -> bool:
    """Whether nothing has changed that the value of `best.metric` depends on."""
    metric, hashes = current["config"]["best"]["metric"], ["held_out_sha256"]
    keys: tuple[str, ...]
    if re.fullmatch(r"eval/(source/(?!.*/logged/).+/)?(loss|token_accuracy)", metric):
        keys = ()
    elif metric.endswith("/teacher_kl"):
        keys, hashes = (*_RESPONSE_KEYS, "rollout.temperature"), [*hashes, "teacher"]
    else:
        keys = *_RESPONSE_KEYS, *_REWARD_KEYS
        hashes += "held_out_answers_sha256", "reward_sha256"
    changes = changed_settings(saved, current["config"])
    return not (
        any(key.startswith(keys) and not key.endswith(_OF_NO_SCORE) for key in changes)
        or any(saved.get(name) != current.get(name) for name in hashes)
        or (metric.startswith("eval/callback/") and "callbacks" in changed_code(saved, current))
    )


def check_resume(saved: Progress, current: Progress, holder: str) -> None:
    """Raises if `saved` is from a different run. The message names `holder` as its folder."""
    changes = changed_settings(saved, current["config"])
    refused = list(_weight_conflicts(saved, current, changes))
    if not refused and differ("reference", saved, current):
        key = "lora.adapter" if current["lora"] else "model.name"
        refused += [f"the weights of {key}, which are the KL term's reference, differ"]
    refused = refused or list(_optimizer_conflicts(saved, current, changes))
    refused += _data_conflicts(saved, current, changes)
    if current["config"]["branch"]["workdir"]:  # A branch also resumes with these keys unset.
        refused += [change for path, change in changes.items() if path.startswith("branch.")]
    if refused:
        flags = "--workdir" + " and checkpoint.dir" * (holder != current["workdir"])
        raise InputError(
            f"{holder} holds a different run: {'; '.join(refused)}. Choose a new {flags}"
        )


def check_branch(parent: Progress, current: Progress, config: BranchConfig) -> None:
    """Raises unless this run can take what `config` asks for from the checkpoint `parent`."""
    changes = changed_settings(parent, current["config"])
    parts = [
        ("weights", True, _weight_conflicts, "use its export as model.name"),
        ("optimizer's state", config.optimizer, _optimizer_conflicts, "unset branch.optimizer"),
        ("place in the data", config.data, _data_conflicts, "unset branch.data"),
    ]
    for name, is_taken, conflicts, remedy in parts:
        if is_taken and (causes := "; ".join(conflicts(parent, current, changes))):
            raise InputError(
                f"this run cannot take the {name} of {config.workdir}: {causes}. Give it that "
                f"run's settings, or {remedy}"
            )


def _weight_conflicts(saved: Progress, current: Progress, changes: dict[str, str]) -> Iterator[str]:
    if saved["model"] != current["model"] and "model.name" in changes:
        yield changes["model.name"]
    if saved.get("lora") != current["lora"]:
        yield "its LoRA settings differ"
        yield from (change for path, change in changes.items() if path.startswith("lora."))
    elif differ("frozen", saved, current):
        yield "the weights of model.name, which the adapter was trained on, differ"
    if saved.get("added_tokens", current["added_tokens"]) != current["added_tokens"]:
        yield "jeton training has added other tokens to one of the two"
    model = _differences(saved.get("architecture", {}), current["architecture"])
    yield from (f"the model's {change}" for change in model.values())


def _optimizer_conflicts(
    saved: Progress, current: Progress, changes: dict[str, str]
) -> Iterator[str]:
    if saved.get("optimizer_state") != current["optimizer_state"]:
        yield "its optimizer's state has other arrays, or holds another learning rate"
        yield from filter(None, map(changes.get, ["optimizer.kind", "optimizer.learning_rate"]))


def _data_conflicts(saved: Progress, current: Progress, changes: dict[str, str]) -> Iterator[str]:
    fixed = ["seed"] + ["rollout.group_size"] * bool(saved["stream"].get("buffer"))
    yield from filter(None, map(changes.get, fixed))
    if saved["prompts_sha256"] != current["prompts_sha256"]:
        yield "the training prompts differ"
        sections = "data.", "sft.", "jeton."
        yield from (change for path, change in changes.items() if path.startswith(sections))


def report_changes(saved: Progress, current: Progress) -> bool:
    """Logs what changed since the checkpoint. Returns whether to drop the buffered responses."""
    changes = changed_settings(saved, current["config"])
    for change in changes.values():
        log.info("changed since the checkpoint: %s", change)
    if saved.get("answers_sha256", current["answers_sha256"]) != current["answers_sha256"]:
        log.warning("the training prompts are those of the checkpoint, but their answers are not")
    if saved.get("reward_sha256", current["reward_sha256"]) != current["reward_sha256"]:
        log.warning("the code of reward.function has changed since the checkpoint")
    if differ("teacher", saved, current):
        log.warning("the teacher's weights are not those of the checkpoint")
    for key in changed_code(saved, current):
        log.warning("the code of %s has changed since the checkpoint", key)
    if saved.get("workdir", current["workdir"]) != current["workdir"]:
        log.warning("this continues from a checkpoint that the run in %s wrote", saved["workdir"])
    return any(key in changes for key in _SAMPLING_KEYS)

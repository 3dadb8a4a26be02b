"""Comparing a run with its checkpoint: which changes a resume refuses, and which it reports."""

from typing import Any

from jgrpo.config.keys import flatten
from jgrpo.config.recorded import Settings, settings_in
from jgrpo.ops.checksums import differ
from jgrpo.system import InputError, log
from jgrpo.workdir.checkpoints import Progress

# Prefixes of the keys that may change when a run moves to another machine: its length, paths,
# hardware and reporting. A resume compares the model and the prompts by content instead.
_PORTABLE = (
    *("num_", "deterministic", "model.", "mesh.", "hosts.", "vllm.", "sandbox.", "eval."),
    *("data.train", "data.eval", "data.cache", "data.date", "rollout.engine", "rollout.slots"),
    *("trainer.pack_length", "trainer.microbatch_size", "trainer.logit_chunk", "trainer.remat"),
    *("reward.workers", "reward.timeout", "atropos.", "code.url", "judge.url"),
    *("checkpoint.dir", "checkpoint.every", "checkpoint.take_over"),
    *("traces.", "tensorboard.", "wandb.", "console.", "export.", "profile.", "callbacks"),
)

# Changing one of these keys invalidates the responses that a checkpoint holds in its buffer.
_SAMPLING_KEYS = (
    *(f"rollout.{key}" for key in ("temperature", "top_p", "top_k", "max_new_tokens", "stop")),
    "rollout.keep_special_tokens",
    *(f"tools.{key}" for key in ("functions", "syntax", "max_calls")),
)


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


def check_resume(saved: Progress, current: Progress, holder: str) -> None:
    """Raises if `saved` is from a different run. The message names `holder` as its folder."""
    changes = changed_settings(saved, current["config"])
    fixed = {
        "seed": True,
        "model.name": saved["model"] != current["model"],
        "rollout.group_size": saved["stream"].get("buffer"),
    }
    refused = [changes[path] for path, matters in fixed.items() if matters and path in changes]
    if saved.get("lora") != current["lora"]:
        causes = [change for path, change in changes.items() if path.startswith("lora.")]
        refused += ["its LoRA settings differ", *causes]
    elif differ("frozen", saved, current):
        refused += ["the weights of model.name, which the adapter was trained on, differ"]
    elif differ("reference", saved, current):
        key = "lora.adapter" if current["lora"] else "model.name"
        refused += [f"the weights of {key}, which are the KL term's reference, differ"]
    elif saved.get("optimizer_state") != current["optimizer_state"]:
        refused += ["its optimizer's state has other arrays, or holds another learning rate"]
        refused += filter(None, map(changes.get, ["optimizer.kind", "optimizer.learning_rate"]))
    model = _differences(saved.get("architecture", {}), current["architecture"])
    refused += [f"the model's {change}" for change in model.values()]
    if saved["prompts_sha256"] != current["prompts_sha256"]:
        causes = [
            change for path, change in changes.items() if path.startswith(("data.", "jeton."))
        ]
        refused += ["the training prompts differ", *causes]
    if refused:
        flags = "--workdir" + " and checkpoint.dir" * (holder != current["workdir"])
        raise InputError(
            f"{holder} holds a different run: {'; '.join(refused)}. Choose a new {flags}"
        )


def report_changes(saved: Progress, current: Progress) -> bool:
    """Logs what changed since the checkpoint. Returns whether to drop the buffered responses."""
    changes = changed_settings(saved, current["config"])
    for change in changes.values():
        log.info("changed since the checkpoint: %s", change)
    if saved.get("answers_sha256", current["answers_sha256"]) != current["answers_sha256"]:
        log.warning("the training prompts are those of the checkpoint, but their answers are not")
    if saved.get("reward_sha256", current["reward_sha256"]) != current["reward_sha256"]:
        log.warning("the code of reward.function has changed since the checkpoint")
    for key in changed_code(saved, current):
        log.warning("the code of %s has changed since the checkpoint", key)
    if saved.get("workdir", current["workdir"]) != current["workdir"]:
        log.warning("this continues from a checkpoint that the run in %s wrote", saved["workdir"])
    return any(key in changes for key in _SAMPLING_KEYS)

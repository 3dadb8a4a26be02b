"""Trains TRL on the responses of a finished jgrpo run, and compares how the weights moved.

    python experiments/trl_replay.py WORKDIR

It needs the `parity` extra. The run must have a constant rate, one mini-batch, no LoRA, and
`stream.filter_equal_rewards=false`, since TRL keeps such groups in its denominators.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import datasets
import torch
import transformers
import trl
from trl.rewards import get_soft_overlong_punishment

from jgrpo.config.schema import Config, make_config
from jgrpo.workdir.lines import read_lines

Step = list[dict[str, Any]]  # The traces of one step.

_ADVANTAGES = {
    "standard": {"scale_rewards": "group"},
    "centered": {"scale_rewards": "none"},
    "batch": {"scale_rewards": "batch"},
    "per_reward": {"multi_objective_aggregation": "normalize_then_sum"},
}


def method_arguments(config: Config) -> dict[str, Any]:
    """TRL's arguments for the run's method."""
    loss, (kind, _, options) = config.loss, config.loss.function
    low, high = loss.method.clip_low, loss.method.clip_high
    if kind == "rloo":
        return {"epsilon": low, "epsilon_high": high}
    arguments = {
        "loss_type": kind,
        "delta": options.get("dual_clip"),
        "entropy_coef": loss.entropy_coef,
        "top_entropy_quantile": loss.top_entropy_fraction,
        "off_policy_mask_threshold": loss.off_policy_threshold,
        "use_bias_correction_kl": False,
        "vllm_importance_sampling_mode": loss.importance_mode,
        "vllm_importance_sampling_clip_max": loss.importance_cap or 2.0,
        **_ADVANTAGES[loss.estimator.name],
    }
    if kind == "sapo":
        return arguments | {
            "sapo_temperature_pos": options.get("tau_positive", 1.0),
            "sapo_temperature_neg": options.get("tau_negative", 1.05),
        }
    if kind == "gspo":
        arguments |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    return arguments | {"epsilon": low, "epsilon_high": high + (kind == "cispo")}


def reward_functions(config: Config) -> tuple[list[Callable], list[float]]:
    """The run's functions, for TRL to combine. They get the responses as text, and no columns."""
    functions = [function.load()[1] for function in config.reward.functions]
    weights = [float(function.options.get("weight", 1)) for function in config.reward.functions]
    if buffer := config.reward.overlong_buffer:
        functions += [get_soft_overlong_punishment(config.rollout.max_new_tokens, buffer)]
        weights += [config.reward.overlong_penalty]
    return functions, weights


def load(name: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def shared_arguments(config: Config, folder: str) -> dict[str, Any]:
    """The arguments of any TRL trainer: the run's optimizer, on a CPU, with no output."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "optim": {"adamw": "adamw_torch", "sgd": "sgd"}[config.optimizer.kind],
        "learning_rate": config.optimizer.learning_rate,
        "lr_scheduler_type": "constant",
        "max_grad_norm": config.optimizer.max_grad_norm,
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }


def trainer_of(config: Config, steps: list[Step], folder: str, **changes: Any) -> Any:
    rollout, epochs = config.rollout, config.trainer.epochs
    is_rloo = config.loss.kind == "rloo"
    cap = config.loss.importance_cap
    has_weights = bool(config.lag or config.loss.importance_mode != "token_truncate")

    def current(state: Any, field: str) -> list:
        return [trace[field] for trace in steps[state.global_step // epochs]]

    functions, weights = [lambda trainer_state, **_: current(trainer_state, "reward")], [1.0]
    if config.loss.estimator.name == "per_reward" or config.reward.overlong_buffer:
        functions, weights = reward_functions(config)

    class Grpo(trl.GRPOTrainer):
        def _compute_loss(self, *arguments: Any) -> Any:
            self.use_vllm = has_weights if cap is None else bool(cap)  # TRL corrects only for vLLM.
            loss = super()._compute_loss(*arguments)
            self.use_vllm = False
            return loss

    class Rloo(trl.RLOOTrainer):
        def _generate(self, prompts: list) -> tuple:
            fields = "prompt_tokens", "response_tokens", "response"
            return tuple(current(self.state, field) for field in fields)

    def replay(prompts: list, trainer: Any) -> dict[str, list]:
        names = {"prompt_ids": "prompt_tokens", "completion_ids": "response_tokens"}
        names |= {"logprobs": "logprobs"}
        return {theirs: current(trainer.state, ours) for theirs, ours in names.items()}

    arguments = (trl.RLOOConfig if is_rloo else trl.GRPOConfig)(
        per_device_train_batch_size=len(steps[0]),
        num_generations=rollout.group_size,
        num_iterations=epochs,
        max_steps=len(steps) * epochs,
        max_completion_length=rollout.max_new_tokens,
        temperature=rollout.temperature,
        reward_weights=weights,
        **shared_arguments(config, folder),
        **{"beta": config.loss.kl_coef} | method_arguments(config) | changes,
    )
    count = len(steps) * rollout.prompts_per_step
    data = datasets.Dataset.from_list([{"prompt": str(i)} for i in range(count)])
    shared = {"reward_funcs": functions, "args": arguments, "train_dataset": data}
    shared["model"] = load(config.model.name)
    return Rloo(**shared) if is_rloo else Grpo(rollout_func=replay, **shared)


def compare(workdir: Path, **changes: Any) -> dict[str, float]:
    """`changes` override TRL's arguments, to see how far another method would be."""
    config = make_config(json.loads((workdir / "config.json").read_text()))
    files = sorted(workdir.glob("traces/run_rollouts_*.jsonl"))
    traces = [trace for file in files for _, trace in read_lines(file)]
    steps = [[t for t in traces if t["step"] == n] for n in range(1, traces[-1]["step"] + 1)]
    with tempfile.TemporaryDirectory() as folder:
        return agreement(trainer_of(config, steps, folder, **changes), workdir)


def agreement(trainer: Any, workdir: Path) -> dict[str, float]:
    """Trains, and returns the cosine of the two changes of the weights, and their sizes' ratio."""

    def flat(model: Any) -> torch.Tensor:
        return torch.cat([p.detach().flatten() for _, p in sorted(model.named_parameters())])

    start = flat(trainer.model)
    trainer.train()
    export = load(workdir / "export")
    ours, theirs = ((flat(model) - start).double() for model in (export, trainer.model))
    cosine = ours @ theirs / ours.norm() / theirs.norm()
    return {"cosine": float(cosine), "size": float(ours.norm() / theirs.norm())}


if __name__ == "__main__":
    print(json.dumps(compare(Path(sys.argv[1]))))

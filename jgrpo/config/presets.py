"""Presets: named configurations to start from."""

from typing import Any

from ml_collections import ConfigDict

from jgrpo.config.keys import to_config_dict
from jgrpo.config.schema import Config
from jgrpo.system import InputError

_SUMS = "gym:chain_sum:min_terms=2,max_terms=2,max_digits=2"
# The rate that brought SmolLM2-135M to a held-out accuracy soonest. No batch beat the default one.
_FAST = {"optimizer.learning_rate": 2e-5}

PRESETS: dict[str, dict[str, Any]] = {
    "base": {},
    "fast": _FAST,
    "quickstart": {
        **_FAST,
        "num_steps": 12,
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        # One-digit problems can be guessed, so training on them rewards a bare guess.
        "data.train": f"{_SUMS},min_digits=2,size=2000",
        "data.eval": f"{_SUMS},min_digits=1,size=256",
        # At first few groups have a right response, and with 8 a step may have none to learn from.
        "rollout.prompts_per_step": 16,
        "rollout.max_new_tokens": 20,
        "reward.verifier": "gsm8k",
        "optimizer.schedule": "linear",
        "eval.every": 4,
    },
    "instructions": {
        "num_steps": 240,
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": "generated:instructions:verifier=ifeval_guarded",
        "data.eval": "generated:instructions",
        "rollout.max_new_tokens": 64,
        "rollout.temperature": 0.8,
        "reward.overlong_buffer": 16,
        "reward.overlong_penalty": 0.25,
        "reward.progress_weight": 2.0,
        "loss.kind": "dr_grpo",
        "optimizer.learning_rate": 5e-5,
        "optimizer.schedule": "linear",
        "optimizer.warmup_steps": 5,
        "eval.every": 40,
        "eval.max_new_tokens": 256,
        "checkpoint.every": 20,
    },
    "gsm8k": {
        "model.name": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "data.train": "hf:openai/gsm8k:subset=main",
        "data.eval": "hf:openai/gsm8k:subset=main",
        "reward.verifier": "gsm8k",
        "optimizer.learning_rate": 5e-6,
        "eval.every": 100,
    },
}


def preset(name: str = "base") -> ConfigDict:
    """Returns a new `ConfigDict` that has every key, with the named preset's values."""
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; give {', '.join(PRESETS)} or a .py file")
    return to_config_dict(Config, PRESETS[name])

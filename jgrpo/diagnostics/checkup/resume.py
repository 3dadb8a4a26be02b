"""Killing a tiny model's run, and comparing the resumed run with one that was never interrupted."""

import json
import os
import re
import signal
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jgrpo.diagnostics.checkup.child import run_module
from jgrpo.diagnostics.checkup.table import Row

_STEPS, _LAST_BEFORE_THE_KILL = 5, 3
_TOKENS = ["</s>", *"0123456789+=abc"]
_HIDDEN, _HEAD_SIZE = 128, 64


def _write_model(folder: Path) -> None:
    """A Llama of one layer, whose heads are large enough for the fused kernels."""
    config = {
        "model_type": "llama",
        "vocab_size": len(_TOKENS),
        "hidden_size": _HIDDEN,
        "intermediate_size": _HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": _HIDDEN // _HEAD_SIZE,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    vocabulary = {token: i for i, token in enumerate(_TOKENS)}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "added_tokens": []}
    settings = {"eos_token": _TOKENS[0], "chat_template": "{{ messages[0].content }}"}
    files = {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

    matrices = [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"layers.0.{name}_proj": (_HIDDEN, _HIDDEN) for name in matrices}
    shapes["embed_tokens"] = len(_TOKENS), _HIDDEN
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.02, shape) for name, shape in shapes.items()}
    norms = "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"
    weights |= dict.fromkeys(norms, np.ones(_HIDDEN))
    tensors = {f"model.{name}.weight": x.astype(np.float32) for name, x in weights.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def sevens(completions: list[str], **_: Any) -> list[int]:
    """The runs' reward."""
    return [text.count("7") for text in completions]


def kill(step: int, **_: Any) -> None:
    """A callback that ends its run as a preemption does, with no time to save."""
    if step > _LAST_BEFORE_THE_KILL:
        os.kill(os.getpid(), signal.SIGKILL)


def check_resume(folder: Path, deadline: float) -> Row:
    _write_model(folder / "model")
    rows = (json.dumps({"prompt": f"{n}+1=", "answer": n + 1}) for n in range(20))
    (folder / "data.jsonl").write_text("\n".join(rows))
    settings = {
        "model.name": folder / "model",
        "data.train": folder / "data.jsonl",
        "data.cache": False,
        "reward.function": f"{__file__}:sevens",
        "reward.workers": 1,
        "rollout.max_new_tokens": 16,
        "optimizer.learning_rate": 1e-3,
        "num_steps": _STEPS,
        "checkpoint.every": 1,
        "deterministic": True,
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    runs = [
        ("uninterrupted", "whole", [], 0),
        ("killed", "resumed", [f"--config.callbacks={__file__}:kill"], -signal.SIGKILL),
        ("resumed", "resumed", [], 0),
    ]
    for name, workdir, more, status in runs:
        ending = run_module(
            ["jgrpo.train", f"--workdir={folder / workdir}", *flags, *more], deadline
        )
        if ending.status != status:
            return Row("resume", f"the {name} run: {ending.cause}", is_sound=False)
    if not (resumed := re.search(r"resuming after step (\d+)", ending.output)):
        return Row("resume", "the killed run left no checkpoint", is_sound=False)
    exports = (folder / workdir / "export" for workdir in ("whole", "resumed"))
    whole, other = (next(path.glob("*.safetensors")).read_bytes() for path in exports)
    return Row(
        "resume",
        f"killed in step {_LAST_BEFORE_THE_KILL + 1} and resumed after step {resumed[1]}; the "
        f"weights after step {_STEPS} {'are' if whole == other else 'are not'} an uninterrupted "
        "run's, bit for bit",
        whole == other,
    )

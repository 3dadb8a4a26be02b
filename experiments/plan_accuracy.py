"""`python -m experiments.plan_accuracy [MODEL ...]`: the plan's formulas against the CPU compiler.

It compiles each model's programs, and needs no weights or network.
"""

import json
import sys
import tempfile
from pathlib import Path

import jax

from experiments.tpu_plans import LLAMA31_8B, QWEN3_06B
from jgrpo.config.schema import make_config
from jgrpo.diagnostics.memory_plan import phases
from jgrpo.system import runtime
from jgrpo.training.setup.grpo import make_setup
from tests import tiny

SMOLLM2_135M = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}
OLMO2_1B = {
    "model_type": "olmo2",
    "vocab_size": 100_352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
GEMMA3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32_768,
    "sliding_window": 512,
}
QWEN35_08B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
}
MODELS = {"135M": SMOLLM2_135M, "0.6B": QWEN3_06B, "8B": LLAMA31_8B}
MODELS |= {"olmo": OLMO2_1B, "gemma": GEMMA3_1B, "hybrid": QWEN35_08B}
SHARED = {"model.dtype": "bfloat16", "trainer.pack_length": 4096, "rollout.max_new_tokens": 512}
CASES = {
    "plain": {},
    "remat": {"trainer.remat": True, "trainer.microbatch_size": 2, "trainer.logit_chunk": 1024},
    "float32": {"model.dtype": "float32"},
    "LoRA": {"trainer.remat": True, "lora.rank": 16},
}


def compare(name: str, folder: Path) -> None:
    model = tiny.write_config(folder / "model", **MODELS[name])
    (data := folder / "data.jsonl").write_text(json.dumps({"prompt": "1" * 500, "answer": 1}))
    files = {"model.name": model, "data.train": str(data), "data.cache": False}
    for case, settings in CASES.items():
        config = make_config(files | SHARED | settings)
        setup = make_setup(config, jax.devices())
        for ours, theirs in zip(*(phases(config, setup, compiles=x) for x in (0, 1)), strict=True):
            programs = (max(x.extra for x in phase.programs) / 2**30 for phase in (ours, theirs))
            print(
                f"{name}, {case}, {ours.name}: {ours.peak / 2**30:.2f} GiB by formula and "
                f"{theirs.peak / 2**30:.2f} compiled, {ours.peak / theirs.peak - 1:+.1%}; the "
                "largest program alone, {:.2f} and {:.2f}".format(*programs),
                flush=True,
            )
            if case != "plain":  # The other cases differ in the update.
                break


if __name__ == "__main__":
    runtime.configure_process()
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))

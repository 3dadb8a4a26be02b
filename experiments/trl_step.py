"""Trains TRL on the workload, and writes the time of each step in jgrpo's `metrics.jsonl` form.

`benchmark.py` runs this in an environment of its own.
"""

import argparse
import collections
import json
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
import workload

MICROBATCH = 8
measured: collections.Counter[str] = collections.Counter()


class TimedTrainer(trl.GRPOTrainer):
    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = super()._generate(*args, **kwargs)
        measured["time/sample"] += time.perf_counter() - started
        return result


class StepLog(transformers.TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path, self.started = path, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        measured.clear()
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        measured["time/step"] = time.perf_counter() - self.started
        with self.path.open("a") as file:
            file.write(json.dumps(measured) + "\n")


def counting_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    measured["tokens/generated"] += sum(map(len, completion_ids))
    return workload.reward(**columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--attention", required=True)
    arguments = parser.parse_args()

    rows = [json.loads(line) for line in arguments.data.read_text().splitlines()]
    config = trl.GRPOConfig(
        output_dir=str(arguments.workdir),
        use_cpu=True,
        bf16=arguments.dtype == "bfloat16",  # Autocast: the weights stay in float32.
        model_init_kwargs={"dtype": torch.float32, "attn_implementation": arguments.attention},
        activation_checkpointing=False,
        per_device_train_batch_size=MICROBATCH,
        gradient_accumulation_steps=workload.PROMPTS_PER_STEP * workload.GROUP_SIZE // MICROBATCH,
        num_generations=workload.GROUP_SIZE,
        max_completion_length=workload.NEW_TOKENS,
        temperature=1.0,
        beta=0.0,
        learning_rate=workload.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=len(rows) // workload.PROMPTS_PER_STEP,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    TimedTrainer(
        model=workload.MODEL,
        reward_funcs=counting_reward,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[StepLog(arguments.workdir / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()

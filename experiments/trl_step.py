"""Trains with TRL on a job. `trainers.py` runs this script in a separate virtual environment."""

import pkgutil
import time
from typing import Any

import datasets
import peer
import torch
import transformers
import trl
import workload

job, log = peer.read_arguments()
functions = {pkgutil.resolve_name(name): weight for name, weight in job.rewards.items()}


class TimedTrainer(trl.GRPOTrainer):
    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with log.timing("time/sample"):
            return super()._generate(*args, **kwargs)


class Recorder(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **parts: Any) -> None:
        if job.held_out:
            self._record(0, parts)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, __: Any, **parts: Any) -> None:
        log.line["time/step"] = time.perf_counter() - self.started
        self._record(state.global_step, parts)

    def _record(self, step: int, parts: dict[str, Any]) -> None:
        if job.held_out and step % job.eval_every == 0:
            with log.timing("time/eval"):
                log.line["eval/accuracy"] = accuracy(parts["model"], parts["processing_class"])
        log.write(step)


def accuracy(model: Any, tokenizer: Any, batch_size: int = 128) -> float:
    """Returns the accuracy of greedy responses to the held-out rows."""
    rewards = []
    for start in range(0, len(job.held_out), batch_size):
        rows = job.held_out[start : start + batch_size]
        inputs = tokenizer.apply_chat_template(
            [row["prompt"] for row in rows],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        )
        tokens = model.generate(
            **inputs, max_new_tokens=job.new_tokens, do_sample=False, use_cache=True
        )
        responses = tokens[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        rewards += score(completions=[[{"content": text}] for text in texts], **columns)
    return rewards.count(sum(functions.values())) / len(rewards)


def score(**columns: Any) -> list[float]:
    terms = [[weight * x for x in function(**columns)] for function, weight in functions.items()]
    return list(map(sum, zip(*terms, strict=True)))


def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    log.line["tokens/generated"] += sum(map(len, completion_ids))
    return score(**columns)


config = trl.GRPOConfig(
    output_dir=str(log.workdir),
    use_cpu=True,
    bf16=job.dtype == "bfloat16",  # Autocast: the weights stay in float32.
    model_init_kwargs={"dtype": torch.float32, "attn_implementation": "eager"},
    activation_checkpointing=False,
    per_device_train_batch_size=job.microbatch,
    gradient_accumulation_steps=job.prompts * workload.GROUP_SIZE // job.microbatch,
    num_generations=workload.GROUP_SIZE,
    max_completion_length=job.new_tokens,
    temperature=1.0,
    beta=0.0,
    learning_rate=job.learning_rate,
    lr_scheduler_type=job.schedule,
    max_steps=job.steps,
    seed=job.seed,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
)
TimedTrainer(
    model=workload.MODEL,
    reward_funcs=reward,
    args=config,
    train_dataset=datasets.Dataset.from_list(job.rows),
    callbacks=[Recorder()],
).train()

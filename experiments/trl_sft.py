"""Trains TRL's `SFTTrainer` as a finished `jgrpo.sft` run was trained, and compares the weights.

    python experiments/trl_sft.py WORKDIR

It needs the `parity` extra. TRL reads the run's JSONL file, and does its own templating and
masking. The run must have a constant rate, no LoRA and whole batches. For `messages`, TRL needs a
chat template that marks the assistant's turns with `{% generation %}`.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from jgrpo.config.schema import make_config
from jgrpo.data import PromptIterator
from jgrpo.workdir.lines import read_metrics

_REPLAY = runpy.run_path(str(Path(__file__).with_name("trl_replay.py")))


def compare(workdir: Path, **changes: Any) -> dict[str, float]:
    """Compares as `trl_replay.py` does. `changes` override TRL's arguments."""
    config = make_config(json.loads((workdir / "config.json").read_text()))
    *_, last = read_metrics(workdir)
    rows = list(map(json.loads, Path(str(config.data.train)).read_text().splitlines()))
    order, size = PromptIterator(rows, seed=config.seed), config.sft.batch_size
    drawn = [next(order).draws[0].row for _ in range(last["step"] * size)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
    if config.data.chat_template.endswith(".jinja"):
        tokenizer.chat_template = Path(config.data.chat_template).read_text()
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            per_device_train_batch_size=size,
            max_steps=last["step"],
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            **_REPLAY["shared_arguments"](config, folder),
            **{"assistant_only_loss": "messages" in rows[0]} | changes,
        )
        model, data = _REPLAY["load"](config.model.name), datasets.Dataset.from_list(drawn)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        return _REPLAY["agreement"](trainer, workdir)


if __name__ == "__main__":
    print(json.dumps(compare(Path(sys.argv[1]))))

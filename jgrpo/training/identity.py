"""What identifies a run, so that a resume or another host can tell whether it has the same one."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from jgrpo.config.keys import flatten
from jgrpo.config.recorded import settings_of
from jgrpo.config.schema import Config
from jgrpo.data.readers.files import file_hash
from jgrpo.models.hf.hub import lasting_name
from jgrpo.ops.checksums import json_checksum
from jgrpo.system import hosts, runtime
from jgrpo.system.userfiles import split_function
from jgrpo.training.setup.grpo import RunSetup


def identity_of(config: Config, setup: RunSetup, workdir: Path) -> dict[str, Any]:
    """Describes the run for its checkpoints. The caller adds `Pretrained.checksums`."""
    structure = setup.algorithm.optimizer.structure(setup.trained_shapes)
    return {
        "config": settings_of(config),
        "prompts_sha256": setup.prompts_sha256,
        "held_out_sha256": setup.held_out.sha256,
        "held_out_answers_sha256": [p.store.report.answers_sha256 for p in setup.held_out.parts],
        "model": lasting_name(config.model.name),
        "answers_sha256": setup.answers_sha256,
        "reward_sha256": _reward_hashes(config),
        "code_sha256": setup.algorithm.code_sha256 or None,
        "optimizer_state": structure and json_checksum(structure),
        "workdir": str(workdir.resolve()),
        "devices": runtime.devices_at_hand(),
        "lora": setup.lora and dataclasses.asdict(setup.lora),
        "architecture": json.loads(json.dumps(dataclasses.asdict(setup.model.architecture))),
        "chat_template": setup.style.own_template,
        "system_prompt": setup.style.system_prompt,
        "added_tokens": list(setup.tokenizer.added),
        "export_fields": setup.export_fields,
        "schedule": list(setup.schedule),
    }


def _reward_hashes(config: Config) -> list[str]:
    """Hashes the reward functions' source files on process 0, the only one that runs them."""
    specs = [fn.target for fn in config.reward.functions if isinstance(fn.target, str)]
    paths = [split_function(spec, "reward.function")[0] for spec in specs]
    return hosts.from_leader(lambda: [file_hash(path) for path in paths if path.exists()])


def check_hosts_agree(config: Config, setup: RunSetup) -> None:
    """Raises if the processes differ in settings, model or data, since they would then diverge."""
    model = setup.model
    facts: dict[str, Any] = {
        "JAX's version": jax.__version__,
        "the model's config": (model.architecture, setup.tokenizer.eos_ids),
        "what their devices support": (str(model.dtype), model.kernel),
        "the adapter's settings": setup.lora,
        "the prompts": (setup.prompts_sha256, setup.held_out.sha256),
        "the answers": setup.answers_sha256,
    }
    for key in ("loss.kind", "optimizer.kind"):  # Each host compiles these from its own copy.
        facts[f"the code of {key}"] = setup.algorithm.code_sha256.get(key)
    hosts.check_equal(flatten(settings_of(config) | {"hosts": None}) | facts)

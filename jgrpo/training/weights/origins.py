"""Where `load`, `evaluate` and `export` get a model: from its files, or from a run's checkpoint."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jgrpo.config.inference import inference_config
from jgrpo.config.recorded import settings_in
from jgrpo.models.hf.hub import ADAPTER_CONFIG, lasting_name
from jgrpo.models.lora import Lora
from jgrpo.ops.checksums import differ
from jgrpo.rewards.arguments import Schedule
from jgrpo.system import InputError, log
from jgrpo.training.setup.model import AnySetup, ModelSetup, make_loader, setup_model
from jgrpo.training.weights.pretrained import Pretrained
from jgrpo.training.weights.snapshot import Snapshot
from jgrpo.workdir.folder import is_workdir
from jgrpo.workdir.kept import Step, kept_step


class Files:
    """A model that is loaded from the files of `model.name` and `lora.adapter`."""

    step, schedule = 0, Schedule()
    added_tokens: Sequence[str] = ()

    def __init__(self, given: Mapping[str, Any], keys: frozenset[str]) -> None:
        self.config = inference_config(given, keys)
        folder = Path(self.config.model.name).expanduser()
        if is_workdir(folder):
            raise InputError(f"{folder} is a workdir; give it as --workdir, or name its export")
        if os.path.exists(folder / "progress"):
            raise InputError(f"{folder} is a checkpoint; give its run's workdir, and the step")
        if os.path.exists(folder / ADAPTER_CONFIG) and not os.path.exists(folder / "config.json"):
            raise InputError(f"{folder} is an adapter; name its base, and set lora.adapter to it")

    def adapted(self, setup: AnySetup) -> AnySetup:
        """Returns `setup` unchanged. `Checkpoint` adds its LoRA settings and export fields."""
        return setup

    def setup(self, devices: Sequence[jax.Device]) -> ModelSetup:
        loader = make_loader(self.config)
        if self.added_tokens:
            loader.tokenizer.add(self.added_tokens)
        return self.adapted(setup_model(self.config, loader, devices))

    def load(self, setup: ModelSetup) -> Snapshot:
        pretrained, name = Pretrained(self.config, setup), lasting_name(self.config.model.name)
        return Snapshot(setup, name, pretrained.trained(), pretrained.frozen)


class Checkpoint(Files):
    """A run's checkpoint, by default the newest. Reading it is safe while the run is training."""

    def __init__(
        self, given: Mapping[str, Any], keys: frozenset[str], workdir: Path, step: Step
    ) -> None:
        self._kept = kept_step(workdir, step)
        self.step, progress = self._kept.step, self._kept.progress
        self.added_tokens = progress.get("added_tokens", ())
        self.schedule = Schedule(*progress.get("schedule", [max(self.step, 1)]))

        # Use the model, template and system prompt as recorded, since the files may have changed.
        recorded = settings_in(progress)
        if name := given.get("model.name"):
            is_same = name == recorded["model.name"]
            given = {**given, "model.name": progress["model"] if is_same else lasting_name(name)}
        recorded["model.name"] = progress["model"]
        if progress.get("chat_template"):
            recorded["data.chat_template"] = progress["chat_template"]
        if "system_prompt" in progress:
            recorded |= {
                "data.system_prompt": progress["system_prompt"],
                "data.system_prompt_file": "",
            }
        elif (file := recorded["data.system_prompt_file"]) and not Path(file).expanduser().exists():
            log.warning("the run's system prompt was in %s, which is gone, and is left out", file)
            recorded["data.system_prompt_file"] = ""
        self.config = inference_config(given, keys, recorded)

    def adapted(self, setup: AnySetup) -> AnySetup:
        progress = self._kept.progress
        lora = Lora(**progress["lora"]) if progress.get("lora") else None
        return dataclasses.replace(
            setup,
            model=setup.model.clone(lora_scale=lora.scale if lora else 0.0),
            lora=lora,
            export_fields=progress.get("export_fields", {}),
        )

    def load_trained(self, setup: ModelSetup) -> Snapshot:
        """Loads only the trained weights: with LoRA, the adapter without its base model."""
        trained = self._kept.arrays("params", setup.trained_shapes)
        return Snapshot(setup, self.config.model.name, trained, {})

    def load(self, setup: ModelSetup) -> Snapshot:
        snapshot, pretrained = self.load_trained(setup), Pretrained(self.config, setup)
        if differ("frozen", self._kept.progress, pretrained.checksums):
            raise InputError(
                f"the weights of {snapshot.name} are not those that the adapter was trained on"
            )
        return snapshot._replace(frozen=pretrained.frozen)


def origin_of(
    given: Mapping[str, Any], keys: frozenset[str], workdir: Path | None, step: Step
) -> Files:
    """Returns the model's origin. Its `config` takes `keys` from `given`, or else from the run."""
    if workdir:
        return Checkpoint(given, keys, workdir, step)
    if step is not None:
        raise InputError("a step chooses among the checkpoints of a workdir, and none is given")
    return Files(given, keys)

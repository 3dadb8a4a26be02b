"""A model with its weights at one step, and its export as a Hugging Face folder."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from jgrpo.config.sections.outputs import ExportConfig
from jgrpo.models.decoder import Params
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.hub import is_folder, model_folder
from jgrpo.models.hf.peft import export_adapter
from jgrpo.models.lora import merged, overlay
from jgrpo.system import InputError, RunError, hosts
from jgrpo.training.setup.model import ModelSetup


class Snapshot(NamedTuple):
    setup: ModelSetup
    name: str  # The name of the model that training started from.
    trained: Params
    frozen: Params

    @property
    def weights(self) -> Params:
        return overlay(self.frozen, self.trained)

    def export(self, settings: ExportConfig, target: Path) -> None:
        """Writes the export, replacing any model at `target`. Every host must call this."""
        trained = hosts.to_leader(self.trained)
        frozen = hosts.to_leader(self.frozen if settings.format == "model" else {})

        def write() -> None:
            try:
                self._replace(trained=trained, frozen=frozen)._write(settings, target)
            except (OSError, safetensors.SafetensorError) as error:
                raise RunError(f"cannot write {target}: {error}") from error

        hosts.from_leader(write)

    def _write(self, settings: ExportConfig, target: Path) -> None:
        setup, dtype, params = self.setup, settings.dtype, self.trained
        is_adapter = settings.format == "adapter"
        if setup.lora and not is_adapter:
            params = unflatten_dict(dict(merged(jax.device_get(self.weights), setup.lora.scale)))
        _check_range(params, dtype)
        if setup.lora and is_adapter:
            export_adapter(params, setup.lora, self.name, target, dtype, tokenizer=setup.tokenizer)
            return
        if setup.model.architecture.has_vision_tower and not is_folder(self.name):
            # The tower is in no checkpoint, and after a resume this host may not have fetched it.
            model_folder(self.name, revision=setup.folder.name, weights=True)
        fields = setup.export_fields
        export_model(params, setup.folder, target, dtype, tokenizer=setup.tokenizer, fields=fields)


def check_export(setup: ModelSetup, settings: ExportConfig, target: Path) -> None:
    """Checks that a requested export overwrites nothing, and that its format suits the model."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} is in use; remove it, or choose another folder")
    if settings.format == "adapter" and not setup.lora:
        raise InputError("without LoRA all the weights are trained, so it has no adapter")
    if settings.format == "adapter" and setup.export_fields:
        raise InputError("an adapter cannot hold jeton's settings; use --format=model")


def _check_range(params: Params, dtype: str) -> None:
    """Raises if a weight is too large for `dtype`, and would be written as an infinity."""
    for name, array in flatten_dict(params, sep=".").items():
        if not (largest := float(np.abs(array).max())) <= float(jnp.finfo(dtype).max):
            raise RunError(
                f"nothing was exported, because {name} reaches {largest:.3g}, which {dtype} cannot "
                "hold; choose another export.dtype, or train at a lower optimizer.learning_rate"
            )

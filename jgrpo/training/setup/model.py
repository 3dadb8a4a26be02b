"""A model's architecture, mesh, tokenizer and LoRA settings, set up before the weights load."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jgrpo.config.schema import Config
from jgrpo.config.sections.data import SftConfig
from jgrpo.data.loading import Loader
from jgrpo.data.rows.checks import Choice
from jgrpo.data.rows.style import Style
from jgrpo.learner.gradient import LOGIT_CHUNK
from jgrpo.models.architecture import log_caveats, read_architecture
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.devices import describe_devices, make_model
from jgrpo.models.hf.hub import JETON_FIELD
from jgrpo.models.hf.peft import lora_of, warn_of_another_base
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import param_shapes
from jgrpo.models.kernel_check import with_checked_kernel
from jgrpo.models.lora import Lora, adapter_shapes
from jgrpo.models.vocabulary import grown
from jgrpo.system import InputError, cluster, log
from jgrpo.system.userfiles import read_json
from jgrpo.tools.catalogue import Catalogue


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSetup:
    folder: Path  # Holds the model's config and tokenizer.
    model: Decoder
    lora: Lora | None
    tokenizer: Tokenizer
    style: Style
    microbatch_size: int
    logit_chunk: int
    export_fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # For config.json.

    @property
    def microbatch_rows(self) -> int:
        return self.microbatch_size * self.model.layout.replicas

    @property
    def trained_shapes(self) -> Params:
        return adapter_shapes(self.model, self.lora) if self.lora else param_shapes(self.model)

    @property
    def frozen_shapes(self) -> Params:
        return param_shapes(self.model, self.lora.base_dtype) if self.lora else {}

    @property
    def has_jetons(self) -> bool:
        return JETON_FIELD in self.export_fields | read_json(self.folder / "config.json")

    def refuse_jetons(self) -> None:
        if self.has_jetons:
            raise InputError(
                "this model comes from jeton training, which has a mask and prompts of its own; "
                "use jgrpo.jeton.generate, or python -m jgrpo.jeton.train --config.num_steps=0"
            )


AnySetup = TypeVar("AnySetup", bound=ModelSetup)


def make_loader(config: Config, sft: SftConfig | None = None) -> Loader:
    settings = config.data, config.model, Choice.of(config.reward), Catalogue.of(config.tools)
    return Loader(*settings, keeps_special_tokens=config.rollout.keep_special_tokens, sft=sft)


def setup_model(config: Config, loader: Loader, devices: Sequence[jax.Device]) -> ModelSetup:
    architecture = read_architecture(loader.folder)
    model = make_model(grown(architecture, loader.tokenizer), config.model, config.mesh, devices)
    log_caveats(loader.folder, "model.name", is_float16=model.dtype == jnp.float16)
    lora = lora_of(config.lora, model)
    if config.lora.adapter:
        warn_of_another_base(config.lora.adapter, config.model.name)
    return ModelSetup(
        folder=loader.folder,
        model=model.clone(remat=bool(config.trainer.remat), lora_scale=lora.scale if lora else 0.0),
        lora=lora,
        tokenizer=loader.tokenizer,
        style=loader.style,
        microbatch_size=config.trainer.microbatch_size or 1,
        logit_chunk=config.trainer.logit_chunk or LOGIT_CHUNK,
    )


def describe_model(config: Config, setup: ModelSetup) -> str:
    text = f"model: {config.model.name}, {describe_devices(setup.model)}"
    if lora := setup.lora:
        size = sum(x.size for x in jax.tree.leaves(setup.trained_shapes))
        text += f"\nLoRA: rank {lora.rank}, alpha {lora.alpha:g}, {size:,} parameters"
        text += f" on {len(lora.modules)} matrices"
        text += "; the experts and routers are frozen" * bool(setup.model.architecture.experts)
    return text


def on_devices(config: Config, setup: AnySetup, pack_length: int) -> AnySetup:
    """Opens the connections between hosts, logs the layout, and checks the attention kernel."""
    cluster.open_links(setup.model.layout.mesh)
    log.info("%s", describe_model(config, setup))
    if jax.device_count() > (used := setup.model.layout.mesh.size):
        log.warning("using %d of the %d devices", used, jax.device_count())
    return dataclasses.replace(setup, model=with_checked_kernel(setup.model, pack_length))

"""The weights that a run takes from models' files: frozen, trained, reference and teacher."""

from collections.abc import Callable
from pathlib import Path

import jax
from jax.typing import DTypeLike

from jgrpo.config.schema import Config
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.hub import ADAPTER_TENSORS, WEIGHT_FILES, adapter_folder, folder_of
from jgrpo.models.hf.peft import load_adapter
from jgrpo.models.hf.weights import fingerprint, load_params, narrow_params, param_shapes
from jgrpo.models.lora import init_adapter, overlay
from jgrpo.models.vocabulary import with_new_rows
from jgrpo.ops.checksums import checksums_of, is_finite
from jgrpo.system import InputError, hosts
from jgrpo.training.setup.model import ModelSetup
from jgrpo.training.setup.teacher import teacher_folder


class Pretrained:
    """Loads the frozen weights and the KL reference. A resume compares their `checksums`."""

    def __init__(self, config: Config, setup: ModelSetup, *, needs_reference: bool = False) -> None:
        self._config, self._setup = config, setup
        self.frozen: Params = self._load(setup.frozen_shapes) if setup.lora else {}
        self.checksums: dict[str, str | None] = {"frozen": None, "reference": None}
        self.checksums |= checksums_of("frozen", self.frozen) if setup.lora else {}
        self.teacher: Params = {}
        self.reference = None
        if needs_reference:
            # A new adapter has no effect yet, so the frozen model alone is the reference.
            start = {} if setup.lora and not config.lora.adapter else self.trained()
            whole = overlay(self.frozen, start)
            self.checksums |= checksums_of("reference", whole)
            self.reference = whole if setup.lora else _narrowest(whole, setup.model.dtype)

    def load_teacher(self, model: Decoder) -> None:
        """Loads `teacher` in the type of its products, which would round its matrices anyway."""
        folder = hosts.together(lambda: teacher_folder(self._config, weights=True))
        shapes = param_shapes(model, model.dtype)
        self.teacher = _read(
            folder, WEIGHT_FILES, lambda: load_params(folder, shapes, may_round=True)
        )
        self.checksums |= checksums_of("teacher", self.teacher)

    def trained(self) -> Params:
        """Returns the initial trainable weights in new buffers, which the update may donate."""
        config, shapes = self._config, self._setup.trained_shapes
        if config.lora.adapter:
            folder = hosts.together(lambda: adapter_folder(config.lora.adapter))
            model = self._setup.model
            return _read(folder, ADAPTER_TENSORS, lambda: load_adapter(folder, shapes, model))
        return init_adapter(shapes, config.seed) if self._setup.lora else self._load(shapes)

    def _load(self, shapes: Params) -> Params:
        folder = hosts.together(lambda: folder_of(self._config.model, weights=True))
        if not (tokenizer := self._setup.tokenizer).added:
            return _read(folder, WEIGHT_FILES, lambda: load_params(folder, shapes))
        before = param_shapes(self._setup.model.clone(architecture=read_architecture(folder)))
        params = _read(folder, WEIGHT_FILES, lambda: load_params(folder, before))
        return with_new_rows(params, shapes, tokenizer)


def _narrowest(params: Params, dtype: DTypeLike) -> Params:
    """Like `narrow_params`, but also rounds the embedding if that leaves its values as they are.

    A tied head then needs no copy of its own.
    """
    narrow, table = narrow_params(params, dtype), params["embed_tokens"]["weight"]
    if not ((rounded := table.astype(dtype)) == table).all():
        return narrow
    return {name: narrow[name] for name in params} | {"embed_tokens": {"weight": rounded}}


def _read(folder: Path, pattern: str, load: Callable[[], Params]) -> Params:
    """Loads weights that must be finite, from files that must be the same on every host."""
    if jax.process_count() > 1:  # Each host reads its shards, so differing copies would be mixed.
        digest = hosts.together(lambda: fingerprint(folder, pattern))
        hosts.check_equal({f"their {pattern}": digest})
    params = hosts.together(load)
    if not is_finite(params):
        raise InputError(f"the weights in {folder} hold an infinity or a NaN")
    return params

"""Loading and exporting LoRA adapters in PEFT's format."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jgrpo.config.sections.model import LoraConfig
from jgrpo.models.architecture import has_vision_tower
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.export import save_tensors, whole_folder
from jgrpo.models.hf.hub import ADAPTER_CONFIG, ADAPTER_TENSORS, adapter_folder
from jgrpo.models.hf.names import TEXT_ONLY, Naming, module_naming
from jgrpo.models.hf.text_files import differences_from_source, write_json, write_text_files
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import check_tensor, open_file, param_shapes, read_tensor
from jgrpo.models.lora import Lora, adapter_shapes, projections
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json

_PREFIX = "base_model.model."

# Config fields that are read below, follow from the tensors, or do not affect the computation.
_KNOWN_FIELDS = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_version", "inference_mode", "auto_mapping", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# Other fields must be empty or have one of these values. Other inits alter the base model.
_ALLOWED: dict[str, list] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def _tensor_name(naming: Naming, path: tuple[str, ...]) -> str:
    return f"{_PREFIX}{naming.of(path)}.weight"


def _kind(module: str) -> str:
    return module.rpartition(".")[2]


def lora_of(config: LoraConfig, model: Decoder) -> Lora | None:
    """Resolves the `lora` config; None without LoRA. With `lora.adapter`, other keys must match."""
    names = sorted(name for name, *_ in projections(param_shapes(model)))
    kinds = sorted(set(map(_kind, names)))
    if absent := [target for target in config.targets if target not in kinds]:
        where = " outside its experts, which take no adapters" * bool(model.architecture.experts)
        cause = f"this model has no {absent[0]}{where}, but {', '.join(kinds)}"
        raise InputError(f"lora.targets: {cause}")
    chosen = [name for name in names if _kind(name) in (config.targets or kinds)]
    if not config.adapter:
        alpha = config.alpha or 2.0 * config.rank
        lora = Lora(rank=config.rank, alpha=alpha, modules=chosen, base_dtype=config.base_dtype)
        return lora if config.rank else None

    lora = _read_settings(adapter_folder(config.adapter), model, config.base_dtype)
    for key, differs in [
        ("rank", config.rank and config.rank != lora.rank),
        ("alpha", config.alpha and config.alpha != lora.alpha),
        ("targets", config.targets and chosen != lora.modules),
    ]:
        if differs:
            raise InputError(
                f"lora.{key} differs from that of {config.adapter}, which has rank {lora.rank}, "
                f"alpha {lora.alpha:g} and {', '.join(targets_of(lora))}; leave it unset"
            )
    return lora


def warn_of_another_base(adapter: str, name: str) -> None:
    """Warns if the adapter names another base. Models move, so only basenames are compared."""
    base = read_json(adapter_folder(adapter) / ADAPTER_CONFIG).get("base_model_name_or_path")
    if base and Path(str(base)).name.lower() != Path(name).name.lower():
        log.warning("%s was made for %s, and model.name is %s", adapter, base, name)


def targets_of(lora: Lora) -> list[str]:
    return sorted(set(map(_kind, lora.modules)))


def _read_settings(folder: Path, model: Decoder, base_dtype: str) -> Lora:
    path = folder / ADAPTER_CONFIG
    fields = read_json(path)
    for name, value in fields.items():
        if value and name not in _KNOWN_FIELDS and value not in _ALLOWED.get(name, ()):
            raise InputError(f"{path}: {name}={value!r} is not supported")
    rank: Any = fields.get("r")
    alpha: Any = fields.get("lora_alpha")
    if not (
        type(rank) is int and rank > 0 and type(alpha) in (int, float) and 0 < alpha < math.inf
    ):
        raise InputError(
            f"{path}: r and lora_alpha must be an integer and a number above 0, "
            f"not {rank!r} and {alpha!r}"
        )
    if not isinstance(stabilised := fields.get("use_rslora") or False, bool):
        raise InputError(f"{path}: use_rslora must be true or false, not {stabilised!r}")
    if fields.get("lora_dropout"):
        log.warning(
            "%s: lora_dropout is not applied, as a policy must be the one that sampled", path
        )

    file = open_file(folder / ADAPTER_TENSORS)
    present, naming = set(file.keys()), module_naming(model.architecture.has_vision_tower)
    modules = sorted(
        name
        for name, at, _ in projections(param_shapes(model))
        if {_tensor_name(naming, (*at, half)) for half in ("lora_A", "lora_B")} <= present
    )
    lora = Lora(
        rank=rank,
        alpha=float(alpha),
        modules=modules,
        base_dtype=base_dtype,
        is_stabilised=stabilised,
    )
    shapes = flatten_dict(adapter_shapes(model, lora))
    wanted = {_tensor_name(naming, at): x for at, x in shapes.items()}
    if (extra := sorted(present - wanted.keys())) or not modules:
        cause = f"{extra[0]} is not half of a pair for a projection" if extra else "it is empty"
        raise InputError(f"{folder / ADAPTER_TENSORS} does not suit this model: {cause}")
    for name, like in wanted.items():
        check_tensor(file, name, like, folder)
    return lora


def load_adapter(folder: Path, shapes: Params, model: Decoder) -> Params:
    """Loads the tensors of an adapter that `lora_of` has checked."""
    file, flat = open_file(folder / ADAPTER_TENSORS), flatten_dict(shapes)
    naming = module_naming(model.architecture.has_vision_tower)
    arrays = {at: read_tensor(file, _tensor_name(naming, at), x) for at, x in flat.items()}
    return unflatten_dict(arrays)


def export_adapter(
    adapter: Params, lora: Lora, base: str, target: Path, dtype: str, *, tokenizer: Tokenizer
) -> None:
    """Writes a folder for `PeftModel.from_pretrained`. `base` is the frozen model's name."""
    layers = {name.split(".")[1] for name in lora.modules}
    is_regular = len(layers) * len(targets_of(lora)) == len(lora.modules)
    naming, modules = module_naming(has_vision_tower(tokenizer.folder)), list(lora.modules)
    if naming != TEXT_ONLY:  # A short name would also match the vision tower's modules.
        is_regular, modules = False, [naming.of((name,)) for name in modules]
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": None if Path(base).is_dir() else tokenizer.folder.name,  # The hub's commit.
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "use_rslora": lora.is_stabilised,
        "target_modules": targets_of(lora) if is_regular else modules,
        "layers_to_transform": sorted(map(int, layers)) if is_regular else None,
    }
    with whole_folder(target) as folder:
        write_json(folder / ADAPTER_CONFIG, fields)
        tensors = {_tensor_name(naming, at): x for at, x in flatten_dict(adapter).items()}
        save_tensors(tensors, folder / ADAPTER_TENSORS, np.dtype(dtype))
        write_text_files(tokenizer, folder)
    if names := differences_from_source(tokenizer):
        log.warning(
            "transformers gives an adapter its base's %s, which the run did not use; pass "
            "generation_config=GenerationConfig.from_pretrained(%r) when you load it",
            " and ".join(names),
            str(target),
        )

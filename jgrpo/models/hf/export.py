"""Exporting parameters as a Hugging Face folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from jgrpo.models.architecture import has_vision_tower
from jgrpo.models.decoder import Params
from jgrpo.models.hf.experts import as_published
from jgrpo.models.hf.hub import JETON_FIELD
from jgrpo.models.hf.names import file_naming
from jgrpo.models.hf.text_files import write_json, write_text_files
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import INDEX, open_tensors
from jgrpo.system.userfiles import read_json

_MODEL_FILES = (
    *(".safetensors", ".safetensors.index.json", "config.json"),
    *("chat_template.jinja", "chat_template.json"),
)


@contextlib.contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a scratch folder to fill, and renames it to `target` once it is complete.

    Any model at `target` is replaced. Other files there, such as a model card, are kept.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        folder = Path(scratch) / "new"
        folder.mkdir()
        yield folder
        if target.exists():
            target.rename(Path(scratch) / "old")
        folder.rename(target)
        for path in list((Path(scratch) / "old").glob("*")):
            if not ((target / path.name).exists() or path.name.endswith(_MODEL_FILES)):
                path.rename(target / path.name)


def stored_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """`A_log` stays in float32, as published and as in vLLM, since it is an exponent."""
    return np.dtype(np.float32) if name.endswith("A_log") else dtype


def save_tensors(tensors: dict[str, Any], path: Path, dtype: np.dtype | None) -> None:
    """Writes one file. Without a `dtype`, each tensor keeps its own."""
    arrays = {
        name: np.asarray(x, None if dtype is None else stored_dtype(name, dtype), order="C")
        for name, x in tensors.items()
    }
    safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file owner-only.


def export_model(
    params: Params,
    source: Path,
    target: Path,
    dtype: str,
    max_shard_size: int = 5 * 10**9,
    *,
    tokenizer: Tokenizer | None = None,
    fields: dict[str, Any] | None = None,
) -> None:
    """Writes a Hugging Face folder, with `source`'s config plus `fields`.

    The tokenizer is `source`'s too, unless another is given. So is any vision tower.
    """
    stored = open_tensors(source) if has_vision_tower(source) else {}
    naming = file_naming(bool(stored), stored)
    leaves = as_published(traverse_util.flatten_dict(params), jnp.dtype(dtype))
    text = {naming.of(path): x for path, x in leaves}
    others = {name: f.get_tensor(name) for name, f in stored.items() if not naming.is_text(name)}
    config = _config(params, source, dtype) | (fields or {})
    with whole_folder(target) as folder:
        _write_tensors(text, jnp.dtype(dtype), others, folder, max_shard_size)
        write_json(folder / "config.json", config)
        # A jeton model keeps its system prompt in its config, as each prompt adds an effort to it.
        has_jetons = JETON_FIELD in config
        write_text_files(tokenizer or Tokenizer(source), folder, with_defaults=not has_jetons)


def _config(params: Params, source: Path, dtype: str) -> dict[str, Any]:
    config = read_json(source / "config.json")
    # An export holds no modelling code, and no quantised tensor.
    for name in (JETON_FIELD, "auto_map", "quantization_config"):
        config.pop(name, None)
    shared = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": "lm_head" not in params}
    config |= shared
    text = config["text_config"] if has_vision_tower(source) else config
    text |= shared | {"vocab_size": len(params["embed_tokens"]["weight"])}
    return config


def _write_tensors(
    text: dict[str, Any], dtype: np.dtype, others: dict[str, Any], folder: Path, max_shard_size: int
) -> None:
    """Writes the `text` model's tensors in `dtype`, and the `others` as they are."""
    tensors = text | others
    dtypes = {
        name: stored_dtype(name, dtype) if name in text else x.dtype for name, x in tensors.items()
    }
    split = huggingface_hub.split_state_dict_into_shards_factory(
        {name: x.size * dtypes[name].itemsize for name, x in tensors.items()},
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for filename, names in split.filename_to_tensors.items():
        shard = {name: np.asarray(tensors[name], dtypes[name]) for name in names}
        save_tensors(shard, folder / filename, None)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / INDEX, index)

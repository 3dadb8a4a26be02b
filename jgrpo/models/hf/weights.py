"""Loading parameters from Hugging Face folders, and exporting them as such folders."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util
from jax.typing import DTypeLike

from jgrpo.models.architecture import Architecture
from jgrpo.models.decoder import Decoder, Params, init_params
from jgrpo.models.hf.hub import JETON_FIELD
from jgrpo.models.hf.text_files import write_json, write_text_files
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.layout import device_bytes
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json

_INDEX = "model.safetensors.index.json"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_MODEL_FILES = ".safetensors", ".safetensors.index.json", "config.json", "chat_template.jinja"


def tensor_name(path: tuple[str, ...]) -> str:
    return ".".join(path if path[0] == "lm_head" else ("model", *path))


@functools.cache
def float32_shapes(architecture: Architecture) -> Params:
    return jax.eval_shape(lambda: init_params(architecture, jax.random.key(0)))


def param_shapes(model: Decoder, matrix_dtype: DTypeLike = jnp.float32) -> Params:
    """The parameter tree, with shapes and shardings in place of arrays. Vectors are float32."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, matrix_dtype if x.ndim == 2 else x.dtype),
        float32_shapes(model.architecture),
    )
    return model.layout.describe_params(shapes)


def open_file(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read the weights in {path}: {error}") from error


def _open_tensors(folder: Path) -> dict[str, safetensors.safe_open]:
    """Maps each tensor's name to the open file that holds it."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists() and (folder / _INDEX).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    tensors: dict[str, safetensors.safe_open] = {}
    for file in (open_file(folder / name) for name in names):
        tensors |= dict.fromkeys(file.keys(), file)
    return tensors


def check_tensor(
    file: safetensors.safe_open, name: str, like: jax.ShapeDtypeStruct, folder: Path
) -> None:
    stored = file.get_slice(name)
    shape, kind = tuple(stored.get_shape()), stored.get_dtype()
    if shape != like.shape or kind not in ("F64", "F32", "F16", "BF16"):
        raise InputError(
            f"{folder}: {name} is {kind} {shape}, but the config needs floats of {like.shape}"
        )


def to_mesh(source: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Builds a sharded array from any sliceable source, reading only this host's shards."""

    def part(index: Any) -> np.ndarray:
        bounds = (slice(*s.indices(n)[:2]) for s, n in zip(index, like.shape, strict=True))
        return np.asarray(source[tuple(bounds)], like.dtype)

    return jax.make_array_from_callback(like.shape, like.sharding, part)


def read_tensor(file: safetensors.safe_open, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    return to_mesh(file.get_slice(name), like)


def fingerprint(folder: Path, pattern: str) -> str:
    """A hash of each tensor's first row, which is enough to tell two fine-tunes apart."""
    digest = hashlib.sha256()
    for file in map(open_file, sorted(folder.glob(pattern))):
        for name in sorted(file.keys()):
            digest.update(file.get_slice(name)[:1].tobytes())
    return digest.hexdigest()


def _is_rounded(file: safetensors.safe_open, name: str, like: jax.ShapeDtypeStruct) -> bool:
    """Whether casting the tensor to `like.dtype` changes it, judging by its first row."""
    if like.dtype == jnp.float32:
        return False
    row = file.get_slice(name)[:1].astype(np.float32)
    return bool((row.astype(like.dtype) != row).any())


def load_params(folder: Path, shapes: Params, *, may_round: bool = False) -> Params:
    """Loads the tree that `param_shapes` describes. Missing, extra or misshapen tensors raise."""
    files, flat = _open_tensors(folder), traverse_util.flatten_dict(shapes)
    wanted = {tensor_name(path): like for path, like in flat.items()}
    if missing := sorted(wanted.keys() - files.keys()):
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors: {missing[0]}, ...")
    if _HEAD not in wanted and _HEAD in files:
        head = files.pop(_HEAD).get_tensor(_HEAD)
        if not np.array_equal(head, files[_EMBEDDING].get_tensor(_EMBEDDING)):
            raise InputError(f"{folder}: tie_word_embeddings is set, but {_HEAD} differs")
    # Old Llama files store the RoPE frequencies, which the config implies.
    if extra := sorted(n for n in files.keys() - wanted if not n.endswith("rotary_emb.inv_freq")):
        raise InputError(f"{folder} has tensors that its config.json does not use: {extra[0]}, ...")
    for name, like in wanted.items():
        check_tensor(files[name], name, like, folder)
    if not may_round and any(_is_rounded(files[name], name, like) for name, like in wanted.items()):
        log.warning("the weights in %s are rounded to bfloat16; see lora.base_dtype", folder)

    arrays = (read_tensor(files[name], name, like) for name, like in wanted.items())
    return traverse_util.unflatten_dict(dict(zip(flat, arrays, strict=True)))


def narrow_params(params: Params, dtype: DTypeLike) -> Params:
    """Rounds the matrices to `dtype` once, for inference, as each matmul would otherwise do.

    The embedding is left as it is, because look-ups do not round. A tied head gets a rounded copy.
    """
    if jnp.dtype(dtype) == jnp.float32:
        return params
    tree = {"lm_head": params["embed_tokens"]} | params
    narrow = jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, tree)
    return narrow | {"embed_tokens": params["embed_tokens"]}


def narrow_shapes(model: Decoder, params: Params) -> Params:
    narrow = jax.eval_shape(lambda params: narrow_params(params, model.dtype), params)
    return model.layout.describe_params(narrow)


def narrowed_bytes(model: Decoder, params: Params) -> int:
    """The bytes that `narrow_params` adds on each device."""
    before = traverse_util.flatten_dict({"lm_head": params["embed_tokens"]} | params)
    after = traverse_util.flatten_dict(narrow_shapes(model, params))
    return device_bytes([x for path, x in after.items() if x.dtype != before[path].dtype])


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


def save_tensors(tensors: dict[str, Any], path: Path, dtype: np.dtype) -> None:
    arrays = {name: np.ascontiguousarray(x, dtype) for name, x in tensors.items()}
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

    The tokenizer is `source`'s too, unless another is given.
    """
    with whole_folder(target) as folder:
        _write_tensors(params, folder, jnp.dtype(dtype), max_shard_size)
        config = read_json(source / "config.json")
        config.pop(JETON_FIELD, None)
        config |= {
            "dtype": dtype,
            "torch_dtype": dtype,
            "tie_word_embeddings": "lm_head" not in params,
            "vocab_size": len(params["embed_tokens"]["weight"]),
            **(fields or {}),
        }
        write_json(folder / "config.json", config)
        # A jeton model keeps its system prompt in its config, as each prompt adds an effort to it.
        has_jetons = JETON_FIELD in config
        write_text_files(tokenizer or Tokenizer(source), folder, with_defaults=not has_jetons)


def _write_tensors(params: Params, folder: Path, dtype: np.dtype, max_shard_size: int) -> None:
    tensors = {tensor_name(path): x for path, x in traverse_util.flatten_dict(params).items()}
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda x: x.size * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for filename, names in split.filename_to_tensors.items():
        save_tensors({name: tensors[name] for name in names}, folder / filename, dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / _INDEX, index)

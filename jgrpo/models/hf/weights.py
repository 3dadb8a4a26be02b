"""Loading parameters from Hugging Face folders."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util
from jax.typing import DTypeLike

from jgrpo.models.architecture import Architecture, has_vision_tower
from jgrpo.models.decoder import Decoder, Params, init_params
from jgrpo.models.hf.experts import is_stack, stored_stack
from jgrpo.models.hf.names import file_naming
from jgrpo.models.layout import device_bytes
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import read_json

INDEX = "model.safetensors.index.json"
_KINDS = {"floats": ("F64", "F32", "F16", "BF16"), "bytes": ("U8",)}


@functools.cache
def float32_shapes(architecture: Architecture) -> Params:
    return jax.eval_shape(lambda: init_params(architecture, jax.random.key(0)))


def _is_matrix(path: tuple, x: Any) -> bool:
    """Whether a parameter may be held in 16 bits. Routers and convolutions work in float32."""
    return x.ndim > 1 and path[-2].key not in ("gate", "router", "conv1d")


def param_shapes(model: Decoder, matrix_dtype: DTypeLike = jnp.float32) -> Params:
    """The parameter tree, with shapes and shardings in place of arrays. Vectors are float32."""
    shapes = jax.tree.map_with_path(
        lambda at, x: jax.ShapeDtypeStruct(x.shape, matrix_dtype if _is_matrix(at, x) else x.dtype),
        float32_shapes(model.architecture),
    )
    return model.layout.describe_params(shapes)


def open_file(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read the weights in {path}: {error}") from error


def open_tensors(folder: Path) -> dict[str, safetensors.safe_open]:
    """Maps each tensor's name to the open file that holds it."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists() and (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    tensors: dict[str, safetensors.safe_open] = {}
    for file in (open_file(folder / name) for name in names):
        tensors |= dict.fromkeys(file.keys(), file)
    return tensors


def check_tensor(
    file: safetensors.safe_open, name: str, like: jax.ShapeDtypeStruct, folder: Path
) -> None:
    stored = file.get_slice(name)
    shape, kind = tuple(stored.get_shape()), stored.get_dtype()
    needed = "bytes" if like.dtype == np.uint8 else "floats"
    if shape != like.shape or kind not in _KINDS[needed]:
        raise InputError(
            f"{folder}: {name} is {kind} {shape}, but the config needs {needed} of {like.shape}"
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
            stored = file.get_slice(name)  # A vision tower may have scalars.
            digest.update((stored[:1] if stored.get_shape() else file.get_tensor(name)).tobytes())
    return digest.hexdigest()


def _is_rounded(source: Any, like: jax.ShapeDtypeStruct) -> bool:
    """Whether casting the tensor to `like.dtype` changes it, judging by its first row."""
    if like.dtype == jnp.float32:
        return False
    row = source[:1].astype(np.float32)
    return bool((row.astype(like.dtype) != row).any())


def load_params(folder: Path, shapes: Params, *, may_round: bool = False) -> Params:
    """Loads the tree that `param_shapes` describes. Missing, extra or misshapen tensors raise."""
    files, flat = open_tensors(folder), traverse_util.flatten_dict(shapes)
    naming = file_naming(has_vision_tower(folder), files)
    files = {name: file for name, file in files.items() if naming.is_text(name)}
    wanted = {naming.of(path): like for path, like in flat.items() if not is_stack(path)}
    if missing := sorted(wanted.keys() - files.keys()):
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors: {missing[0]}, ...")
    head, table = (naming.of((name, "weight")) for name in ("lm_head", "embed_tokens"))
    if head not in wanted and head in files:
        copy = files.pop(head).get_tensor(head)
        if not np.array_equal(copy, files[table].get_tensor(table)):
            raise InputError(f"{folder}: tie_word_embeddings is set, but {head} differs")
    unused = set(files)

    def claim(name: str, shape: tuple[int, ...], is_bytes: bool = False) -> Any:
        if name not in files:
            raise InputError(f"{folder} lacks some of the model's tensors: {name}, ...")
        like = jax.ShapeDtypeStruct(shape, np.uint8 if is_bytes else np.float32)
        check_tensor(files[name], name, like, folder)
        unused.discard(name)
        return files[name].get_slice(name)

    def source_of(path: tuple[str, ...]) -> Any:
        if not is_stack(path):
            return claim(naming.of(path), flat[path].shape)
        shape, has_bias = flat[*path[:-1], "weight"].shape, (*path[:-1], "bias") in flat
        return stored_stack(naming.of(path), shape, files, claim, has_bias=has_bias)

    sources = {path: source_of(path) for path in flat}
    # Old Llama files store the RoPE frequencies, which the config implies.
    if extra := sorted(name for name in unused if not name.endswith("rotary_emb.inv_freq")):
        raise InputError(f"{folder} has tensors that its config.json does not use: {extra[0]}, ...")
    if not may_round and any(_is_rounded(sources[path], like) for path, like in flat.items()):
        log.warning("the weights in %s are rounded to bfloat16; see lora.base_dtype", folder)
    return traverse_util.unflatten_dict({at: to_mesh(sources[at], x) for at, x in flat.items()})


def narrow_params(params: Params, dtype: DTypeLike) -> Params:
    """Rounds the matrices to `dtype` once, for inference, as each matmul would otherwise do.

    The embedding is left as it is, because look-ups do not round. A tied head gets a rounded copy.
    """
    if jnp.dtype(dtype) == jnp.float32:
        return params
    tree = {"lm_head": params["embed_tokens"]} | params
    narrow = jax.tree.map_with_path(lambda at, x: x.astype(dtype) if _is_matrix(at, x) else x, tree)
    return narrow | {"embed_tokens": params["embed_tokens"]}


def narrow_shapes(model: Decoder, params: Params) -> Params:
    narrow = jax.eval_shape(lambda params: narrow_params(params, model.dtype), params)
    return model.layout.describe_params(narrow)


def narrowed_bytes(model: Decoder, params: Params) -> int:
    """The bytes that `narrow_params` adds on each device."""
    before = traverse_util.flatten_dict({"lm_head": params["embed_tokens"]} | params)
    after = traverse_util.flatten_dict(narrow_shapes(model, params))
    return device_bytes([x for path, x in after.items() if x.dtype != before[path].dtype])

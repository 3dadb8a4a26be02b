"""Parameters from and to Hugging Face folders."""

import json
import shutil
import tempfile
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jgrpo.errors import InputError
from jgrpo.models.decoder import Decoder, Params, init_params
from jgrpo.models.tokenizer import Tokenizer
from jgrpo.userfiles import read_json

_INDEX = "model.safetensors.index.json"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def _tensor_name(path: tuple[str, ...]) -> str:
    return ".".join(path if path[0] == "lm_head" else ("model", *path))


def param_shapes(model: Decoder) -> Params:
    """The parameter tree, with shapes in place of arrays."""
    return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))


def _open_tensors(folder: Path) -> dict[str, safetensors.safe_open]:
    """Each tensor's name, with the open file that holds it."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists() and (folder / _INDEX).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    tensors: dict[str, safetensors.safe_open] = {}
    for name in names:
        try:
            file = safetensors.safe_open(folder / name, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read the weights in {folder / name}: {error}") from error
        tensors |= dict.fromkeys(file.keys(), file)
    return tensors


def load_params(folder: Path, model: Decoder, sharding: Sharding) -> Params:
    """Reads float32 parameters. A tensor that is missing, left over or misshapen is an error."""
    files = _open_tensors(folder)
    shapes = traverse_util.flatten_dict(param_shapes(model))
    wanted = {_tensor_name(path) for path in shapes}
    if missing := sorted(wanted - files.keys()):
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors: {missing[0]}, ...")
    if model.architecture.tied and _HEAD in files:
        head = files.pop(_HEAD).get_tensor(_HEAD)
        if not np.array_equal(head, files[_EMBEDDING].get_tensor(_EMBEDDING)):
            raise InputError(f"{folder}: tie_word_embeddings is set, but {_HEAD} differs")
    # Old Llama files store the RoPE frequencies, which the config implies.
    if extra := sorted(n for n in files.keys() - wanted if not n.endswith("rotary_emb.inv_freq")):
        raise InputError(f"{folder} has tensors that its config.json does not use: {extra[0]}, ...")

    params = {}
    for path, expected in shapes.items():
        name = _tensor_name(path)
        tensor = files[name].get_tensor(name)
        if tensor.shape != expected.shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise InputError(
                f"{folder}: {name} is {tensor.dtype} {tensor.shape}, "
                f"but config.json implies floats of shape {expected.shape}"
            )
        params[path] = jax.device_put(tensor.astype(np.float32), sharding)
    return traverse_util.unflatten_dict(params)


def narrow_params(params: Params, dtype: DTypeLike) -> Params:
    """For inference: the matrices that products would round to `dtype` anyway, rounded once.

    The embedding is also read by look-up, so it stays as it is; a tied head gets its own copy.
    """
    if jnp.dtype(dtype) == jnp.float32:
        return params
    tree = {"lm_head": params["embed_tokens"]} | params
    narrow = jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, tree)
    return narrow | {"embed_tokens": params["embed_tokens"]}


def export_model(
    params: Params,
    source: Path,
    target: Path,
    dtype: str,
    max_shard_size: int = 5 * 10**9,
    *,
    tokenizer: Tokenizer | None = None,
) -> None:
    """Writes a Hugging Face folder, with the config of the model in `source`, and its tokenizer
    unless another is given.

    The folder appears only once it is whole, and then replaces whatever is at `target`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        folder = Path(scratch) / "new"
        folder.mkdir()
        _write_tensors(params, folder, jnp.dtype(dtype), max_shard_size)
        config = read_json(source / "config.json") | {
            "dtype": dtype,
            "torch_dtype": dtype,
            "tie_word_embeddings": "lm_head" not in params,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for file in folder.glob("*.safetensors"):  # safetensors lets only their owner read them.
            shutil.copymode(folder / "config.json", file)
        if (source / "generation_config.json").exists():
            shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
        (tokenizer or Tokenizer(source)).save(folder)
        if target.exists():
            target.rename(Path(scratch) / "old")
        folder.rename(target)


def _write_tensors(params: Params, folder: Path, dtype: np.dtype, max_shard_size: int) -> None:
    tensors = {_tensor_name(path): x for path, x in traverse_util.flatten_dict(params).items()}
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda x: x.size * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for filename, names in split.filename_to_tensors.items():
        shard = {name: np.ascontiguousarray(tensors[name], dtype) for name in names}
        safetensors.numpy.save_file(shard, folder / filename, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")

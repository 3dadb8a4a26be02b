"""LoRA (Hu et al. 2021): a trained `lora_B @ lora_A` is added to each adapted, frozen `weight`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.weights import param_shapes, to_mesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int
    alpha: float
    modules: Sequence[str]  # Such as "layers.0.self_attn.q_proj".
    base_dtype: str  # The dtype of the frozen matrices.
    is_stabilised: bool = False  # rsLoRA (Kalajdzievski 2023).

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.is_stabilised else self.rank)


def projections(params: Params) -> Iterator[tuple[str, tuple[str, ...], tuple[int, int]]]:
    """The name, path and shape of each matrix that can have an adapter. Experts cannot."""
    for (*path, leaf), x in flatten_dict(params).items():
        if "_proj" in path[-1] and leaf == "weight" and x.ndim == 2:
            yield ".".join(path), tuple(path), x.shape


def adapter_shapes(model: Decoder, lora: Lora) -> Params:
    shapes = {}
    for name, path, (outputs, inputs) in projections(param_shapes(model)):
        if name in lora.modules:
            shapes[*path, "lora_A"] = jax.ShapeDtypeStruct((lora.rank, inputs), np.float32)
            shapes[*path, "lora_B"] = jax.ShapeDtypeStruct((outputs, lora.rank), np.float32)
    return model.layout.describe_params(unflatten_dict(shapes))


def init_adapter(shapes: Params, seed: int) -> Params:
    """Initialises an adapter as PEFT does, with `lora_B` zero, and identically on any mesh."""
    rng = np.random.default_rng(seed)

    def draw(path: tuple, like: jax.ShapeDtypeStruct) -> jax.Array:
        bound = like.shape[1] ** -0.5 * (path[-1].key == "lora_A")
        return to_mesh(rng.uniform(-bound, bound, like.shape), like)

    return jax.tree.map_with_path(draw, shapes)


def overlay(frozen: Params, trained: Params) -> Params:
    """Merges two parameter trees. Where both have a leaf, `trained` wins."""
    return unflatten_dict(flatten_dict(frozen) | flatten_dict(trained))


def merged(params: Params, scale: float) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields the path and value of each parameter, with the adapters merged into the weights.

    The merge is done in float32, on the host or on the mesh: wherever `params` are.
    """
    leaves = flatten_dict(params)
    for (*module, name), x in leaves.items():
        if name == "weight" and (*module, "lora_A") in leaves:
            x = x.astype("float32") + scale * (
                leaves[*module, "lora_B"] @ leaves[*module, "lora_A"]
            )
        if not name.startswith("lora_"):
            yield (*module, name), x

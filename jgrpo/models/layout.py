"""How arrays are sharded over the mesh: one table maps logical axes to mesh axes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jgrpo.models.chips import Chip

Tree = TypeVar("Tree")

MESH_AXES = ("data", "fsdp", "tensor")

_AXES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "rows": ("data", "fsdp"),  # The batch axis of packs and activations.
    "slots": ("data", "fsdp"),  # The batch axis of the sampler's KV caches.
    "hidden": ("fsdp",),  # The hidden size, in a weight.
    "stream": (),  # The hidden size, in an activation.
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "experts": ("fsdp",),
    "expert_shards": ("fsdp", "tensor"),  # The parts of the experts' output that are to be summed.
    "logit_rows": ("data",),  # The batch axis, in logits, the embedding look-up and the experts.
    "table": ("fsdp", "tensor"),  # The hidden size, in the embedding and the head as stored.
    "vocabulary": ("fsdp", "tensor"),  # In logits and the head as used. Shards may be uneven.
    # An intermediate sharding: XLA cannot go from `table` or `vocabulary` to `rows` in one
    # collective.
    "halfway": ("fsdp",),
}
# Decoding handles few tokens at a time, so it moves activations and leaves the weights sharded.
_WHILE_SAMPLING = _AXES | {"rows": ("data",), "stream": ("fsdp",)}

# The logical (output, input) axes of each matrix. Other parameters are replicated.
_MATRICES: dict[str, tuple[str | None, str | None]] = {
    "q_proj": ("heads", "hidden"),
    "k_proj": ("heads", "hidden"),
    "v_proj": ("heads", "hidden"),
    "qkv_proj": ("heads", "hidden"),
    "o_proj": ("hidden", "heads"),
    "in_proj_qkv": ("heads", "hidden"),
    "in_proj_z": ("heads", "hidden"),
    "in_proj_a": ("heads", "hidden"),
    "in_proj_b": ("heads", "hidden"),
    "out_proj": ("hidden", "heads"),
    "gate_proj": ("mlp", "hidden"),
    "up_proj": ("mlp", "hidden"),
    "gate_up_proj": ("mlp", "hidden"),
    "down_proj": ("hidden", "mlp"),
    "embed_tokens": (None, "table"),
    "lm_head": (None, "table"),
}
# The same for the stacks of experts, which are never gathered. A router is replicated.
EXPERT_MATRICES: dict[str, tuple[str | None, ...]] = {
    "gate_proj": ("experts", "mlp", None),
    "up_proj": ("experts", "mlp", None),
    "down_proj": ("experts", None, "mlp"),
}


def _one_device() -> Mesh:
    return Mesh(np.reshape(jax.local_devices()[:1], (1, 1, 1)), MESH_AXES)


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Mesh = dataclasses.field(default_factory=_one_device)
    is_sampling: bool = False
    absent: Chip | None = None  # In a plan, the kind of device that an abstract `mesh` stands for.

    @property
    def device(self) -> jax.Device:
        """The mesh's first device, whose kind and platform stand for all of them."""
        return cast("jax.Device", self.absent) or self.mesh.devices.flat[0]

    @property
    def replicas(self) -> int:
        """The number of shards that packs and slots are split into."""
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    def sharding(self, *axes: str | None) -> NamedSharding:
        """The sharding of an array with these leading logical axes. With none, it is replicated."""
        # Use the shortest spec, as JAX does for its results. An equivalent one would recompile.
        table = _WHILE_SAMPLING if self.is_sampling else _AXES
        parts = [tuple(n for n in table[axis] if self.mesh.shape[n] > 1) or None for axis in axes]
        while parts and parts[-1] is None:
            parts.pop()
        return NamedSharding(self.mesh, PartitionSpec(*parts))

    def sharding_of(self, x: Any, *axes: str | None) -> NamedSharding:
        """Like `sharding`, but leaves any axis of size 1 unsharded, such as a prefill's one row."""
        return self.sharding(*(a if n > 1 else None for a, n in zip(axes, x.shape, strict=False)))

    def place(self, tree: Tree, *axes: str | None) -> Tree:
        """Under `jit`, constrains each array to be sharded along these logical axes."""
        if self.mesh.size == 1:
            return tree
        constrain = jax.lax.with_sharding_constraint
        return jax.tree.map(lambda x: constrain(x, self.sharding_of(x, *axes)), tree)

    def on_each_device(self, function: Callable, inputs: tuple, outputs: tuple) -> Callable:
        """Makes `function` run on a device's own shards, given the logical axes of its arrays.

        `function` returns a tuple. An argument or a result may be a tree of arrays with one layout.
        """
        if self.mesh.size == 1:
            return function
        given, returned = (
            tuple(self.sharding(*axes).spec for axes in side) for side in (inputs, outputs)
        )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=returned, check_vma=False
        )

    def place_output(self, y: Array, module: str) -> Array:
        """Constrains the `[B, T, features]` output of the named linear layer to its sharding."""
        axis = _MATRICES[module][0]
        return self.place(y, "rows", None, "stream" if axis == "hidden" else axis)

    def place_params(self, tree: Tree) -> Tree:
        """Under `jit`, constrains parameters, or a tree shaped like them, to their shardings."""
        return jax.tree.map_with_path(lambda path, x: self.place(x, *_axes_of(path)), tree)

    def describe_params(self, tree: Tree) -> Tree:
        """The shape, dtype and sharding of each parameter, or of a tree shaped like them."""
        return jax.tree.map_with_path(lambda path, x: self.describe(x, *_axes_of(path)), tree)

    def describe(self, tree: Tree, *axes: str | None) -> Tree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding_of(x, *axes)),
            tree,
        )


def _axes_of(path: tuple) -> tuple[str | None, ...]:
    parent, module, leaf = [None, None, None, *(getattr(key, "key", None) for key in path)][-3:]
    if parent == "experts" and leaf == "weight":
        return EXPERT_MATRICES[str(module)]
    if module not in _MATRICES:
        return ()
    rows, columns = _MATRICES[module]
    axes = {"weight": (rows, columns), "lora_A": (None, columns), "lora_B": (rows,), "bias": ()}
    return axes[str(leaf)]


def zeros(shapes: Tree) -> Tree:
    """Creates zeros for the shapes from `Layout.describe`, each shard directly on its device."""
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, _zeros_program(tuple(leaves))())


@functools.cache
def _zeros_program(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> jax.stages.Wrapped:
    def make_zeros() -> list[Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in shapes]

    return jax.jit(make_zeros, out_shardings=[x.sharding for x in shapes])


def device_bytes(tree: Any) -> int:
    """The bytes that a pytree of arrays, or of their shapes, takes on one device."""
    sizes = (
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree)
    )
    return sum(sizes)

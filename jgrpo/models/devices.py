"""Fitting a model to the devices: the mesh, the dtypes and the attention kernel."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from jgrpo.config.sections.model import MeshConfig, ModelConfig
from jgrpo.models.architecture import Architecture
from jgrpo.models.chips import Chip
from jgrpo.models.decoder import Decoder
from jgrpo.models.layout import MESH_AXES, Layout
from jgrpo.system import InputError, runtime


class Shape(NamedTuple):
    data: int
    fsdp: int
    tensor: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


def misfit(shape: Shape, architecture: Architecture) -> str | None:
    """Says which of the model's sizes this mesh shape does not divide, or None if it fits."""
    sizes = [
        ("mesh.tensor", shape.tensor, "num_key_value_heads", architecture.key_heads),
        (
            "mesh.fsdp x mesh.tensor",
            shape.fsdp * shape.tensor,
            "hidden_size",
            architecture.hidden_size,
        ),
    ]
    if len(architecture.sparse_layers) < architecture.layers:
        sizes.insert(1, ("mesh.tensor", shape.tensor, "intermediate_size", architecture.mlp_size))
    if experts := architecture.experts:
        sizes.append(("mesh.fsdp", shape.fsdp, "number of experts", experts.total))
        sizes.append(("mesh.tensor", shape.tensor, "experts' MLP size", experts.size))
    if delta_net := architecture.delta_net:
        sizes.append(("mesh.tensor", shape.tensor, "linear_num_key_heads", delta_net.key_heads))
    for axis, parts, name, size in sizes:
        if size % parts:
            return f"{axis} ({parts}) does not divide the model's {name} ({size})"
    return None


def _shapes(devices: int) -> list[Shape]:
    """All mesh shapes for this many devices, best first.

    The best has a small tensor axis, which needs fast links, and a large fsdp axis, to save memory.
    """
    return [
        Shape(devices // (fsdp * tensor), fsdp, tensor)
        for tensor in range(1, devices + 1)
        for fsdp in range(devices // tensor, 0, -1)
        if devices % (fsdp * tensor) == 0
    ]


def possible_shapes(devices: int, architecture: Architecture) -> list[Shape]:
    return [shape for shape in _shapes(devices) if not misfit(shape, architecture)]


def make_mesh(
    config: MeshConfig, architecture: Architecture, devices: Sequence[jax.Device]
) -> Mesh:
    """Builds the best mesh that has the sizes set in `config` and fits the model.

    If all three sizes are set and there is one host, the mesh may leave some devices unused.
    """
    if len({getattr(d, "slice_index", 0) for d in devices if d.platform == "tpu"}) > 1:
        raise InputError("these TPUs span several slices, and jgrpo runs on one")
    given = {axis: size for axis, size in dataclasses.asdict(config).items() if size}
    count = len(devices)
    if len(given) == len(MESH_AXES) and len({d.process_index for d in devices}) == 1:
        count = min(count, math.prod(given.values()))
    matching = [shape for shape in _shapes(count) if given.items() <= shape._asdict().items()]
    for shape in matching:
        if not misfit(shape, architecture):
            if isinstance(devices[0], Chip):
                return cast(Mesh, AbstractMesh(tuple(shape), MESH_AXES))
            if count < len(devices):  # Part of a TPU slice has no topology to follow.
                return Mesh(np.reshape(devices[:count], shape), MESH_AXES)
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
            return Mesh(grid, MESH_AXES)

    asked = ", ".join(f"mesh.{axis}={size}" for axis, size in given.items())
    cause = misfit(matching[0], architecture) if matching else f"there are {count} devices"
    others = ", ".join(map(str, possible_shapes(len(devices), architecture)))
    raise InputError(f"no mesh has {asked}: {cause}. As data x fsdp x tensor, these work: {others}")


def make_model(
    architecture: Architecture, config: ModelConfig, mesh: MeshConfig, devices: Sequence[jax.Device]
) -> Decoder:
    """Builds the decoder with the mesh, dtypes and attention kernel that suit these devices."""
    absent = devices[0] if isinstance(devices[0], Chip) else None
    layout = Layout(make_mesh(mesh, architecture, devices), absent=absent)
    dtype = runtime.compute_dtype(config.dtype, layout.device)
    paging = runtime.paging(config.attention, dtype, layout.device)
    if architecture.has_sinks and paging.kernel == "tpu":  # That kernel takes no sinks.
        paging = paging._replace(kernel="xla")
    return Decoder(
        architecture,
        dtype,
        runtime.attention_dtype(dtype, layout.device),
        layout=layout,
        kernel=runtime.attention_kernel(config.attention, dtype, layout.device),
        paging=paging,
    )


def describe_devices(model: Decoder) -> str:
    mesh = model.layout.mesh
    text = f"in {jnp.dtype(model.dtype)} on {mesh.size} x {model.layout.device.device_kind}"
    devices = () if model.layout.absent else mesh.devices.flat
    if (hosts := len({device.process_index for device in devices})) > 1:
        text += f" of {hosts} hosts"
    return text + f", as data x fsdp x tensor = {Shape(*mesh.axis_sizes)}" * (mesh.size > 1)

"""Settings of the process and of its hardware."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jgrpo import heap
from jgrpo.userfiles import cache_home

_BATCH_AXES = ("data", "fsdp")


def configure_process(*, deterministic: bool = False) -> None:
    """Call once, before JAX starts its threads and before transformers is imported."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would miss torch.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "jax"))
    if deterministic:  # Autotuning picks kernels by their time, so it may pick others on a resume.
        flags = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    heap.keep_freed_memory()


def compute_dtype(name: str) -> np.dtype:
    """Resolves `model.dtype`. An emulated bfloat16 is slower than float32, so `auto` avoids it."""
    if name == "auto":
        name = "bfloat16" if _has_bfloat16(jax.devices()[0]) else "float32"
    return jnp.dtype(name)


def attention_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of keys and values. On a CPU, attention's small products stay in float32."""
    return jnp.dtype("float32") if jax.default_backend() == "cpu" else dtype


def _has_bfloat16(device: jax.Device) -> bool:
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        return info.exists() and bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))
    capability = str(getattr(device, "compute_capability", ""))  # NVIDIA has it from 8.0 on.
    return not capability.startswith(("5.", "6.", "7."))


def make_mesh(data: int = 1) -> Mesh:
    """A mesh of the first `data` devices."""
    return Mesh(np.reshape(jax.devices()[:data], (data, 1, 1)), (*_BATCH_AXES, "tensor"))


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def split_rows(mesh: Mesh) -> NamedSharding:
    """The leading axis, divided between the mesh's replicas."""
    return NamedSharding(mesh, PartitionSpec(_BATCH_AXES))


def replicas(mesh: Mesh) -> int:
    """The number of parts that `split_rows` makes."""
    return int(np.prod([mesh.shape[axis] for axis in _BATCH_AXES]))

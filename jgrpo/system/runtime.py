"""Process-wide JAX settings, and the choices that depend on the hardware."""

import contextlib
import functools
import gc
import importlib.util
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jgrpo.ops.attention import Kernel, Paging
from jgrpo.system import heap, hosts
from jgrpo.system.errors import InputError, first_line
from jgrpo.system.userfiles import cache_home

_LEAST_TIME = "jax_persistent_cache_min_compile_time_secs"
_MAPS, _MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def has_started() -> bool:
    """Whether JAX has set up its devices, after which it reads no flags and joins no cluster."""
    # The only public sign is that JAX refuses to change the number of CPU devices.
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def configure_process(*, deterministic: bool = False) -> None:
    """Sets up JAX, XLA and malloc. Call it before JAX starts its threads; repeats are harmless."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "jax"))
    # A run has a dozen programs that each compile in less than JAX's default of a second.
    if jax.config.values[_LEAST_TIME] == 1 and _LEAST_TIME.upper() not in os.environ:
        jax.config.update(_LEAST_TIME, 0.1)
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # Host callbacks need it.
    # Tuning XLA's own matrix kernels takes as long as all other compiling, and cuBLAS is as fast.
    flag, given = "--xla_gpu_enable_triton_gemm", os.environ.get("XLA_FLAGS", "")
    if importlib.util.find_spec("jax_plugins") and flag not in given:  # JAX's GPU back end.
        os.environ["XLA_FLAGS"] = f"{given} {flag}=false".strip()
    if deterministic:  # Autotuning picks kernels by timing, so a resume might get others.
        flags = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
        if flags not in (others := os.environ.get("XLA_FLAGS", "")):
            os.environ["XLA_FLAGS"] = f"{others} {flags}".strip()
    heap.keep_freed_memory()


def make_room_for_programs() -> None:
    """Drops JAX's compiled programs once the process has used half of its memory maps.

    Linux allows a process 65,530 maps by default, and XLA crashes at that limit. On a CPU each
    compiled kernel takes three, which adds up to thousands for a run with new shapes.
    """
    if _MAP_LIMIT.exists() and _MAPS.read_bytes().count(b"\n") > int(_MAP_LIMIT.read_text()) // 2:
        jax.clear_caches()
        gc.collect()


def compiler_options(device: jax.Device, *, saves_memory: bool) -> dict[str, str]:
    """XLA options for the gradient's program. Only the CPU has any."""
    if device.platform != "cpu":
        return {}
    # The CPU's kernel library is fast at matmuls, but slower than XLA's own code at reductions.
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    if saves_memory:  # The usual schedule recomputes each layer early, which saves nothing.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {name: value for name, value in options.items() if _is_known(name, value, device)}


@functools.cache
def _is_known(name: str, value: str, device: jax.Device) -> bool:
    """Whether XLA accepts this compiler option. Its options change between releases."""
    nothing = jax.ShapeDtypeStruct((), jnp.float32)
    with jax.default_device(jax.local_devices(backend=device.platform)[0]):
        try:
            jax.jit(jnp.negative).lower(nothing).compile({name: value})
        except (jax.errors.JaxRuntimeError, ValueError):
            return False
    return True


def await_release(device: jax.Device) -> None:
    """Waits for a finished program to free its buffers, so that the next call can reuse them.

    A CPU worker thread frees them last, and the caller that it has just woken may take its core.
    """
    if device.platform == "cpu":
        time.sleep(0.002)


def compute_dtype(name: str, device: jax.Device) -> np.dtype:
    """Resolves `model.dtype`. An emulated bfloat16 is slower than float32, so `auto` avoids it."""
    if name == "float16" and device.platform == "tpu":
        raise InputError("a TPU does not multiply in float16; set model.dtype to bfloat16")
    if name == "auto":
        other = "float32" if device.platform == "cpu" else "float16"
        name = "bfloat16" if _has_bfloat16(device) else other
    return jnp.dtype(name)


def attention_dtype(dtype: np.dtype, device: jax.Device) -> np.dtype:
    """The dtype of attention's products. On a CPU, these small products stay in float32."""
    return jnp.dtype("float32") if device.platform == "cpu" else dtype


def attention_kernel(setting: str, dtype: np.dtype, device: jax.Device) -> Kernel:
    """Picks the update's attention kernel for the `model.attention` setting on this device."""
    if setting == "auto" and device.platform == "tpu":
        return Kernel("tpu")
    if device.platform == "cpu":  # Small tiles stay in its cache, and skip more of a tree's mask.
        return Kernel("xla", block=64)
    suits_cudnn = _nvidia_generation(device) >= 8 and dtype != jnp.float32
    return Kernel("cudnn" if setting == "auto" and suits_cudnn else "xla")


def paging(setting: str, dtype: np.dtype, device: jax.Device) -> Paging:
    """Like `attention_kernel`, for the sampler's KV cache. It also picks the cache's sizes."""
    if device.platform == "cpu":
        return Paging()
    kernel = attention_kernel(setting, dtype, device).name
    return Paging(kernel, page=64, tile=8, chunk=32, wide=(8, 32), prefill=32, on_cpu=False)


def devices_at_hand() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def capacity() -> int:
    """The bytes of memory that each of this host's devices offers."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()


def least_capacity(mesh: jax.sharding.Mesh) -> int:
    """The lowest `capacity` among the mesh's hosts, all of which must call this."""
    return min(hosts.gather_over(mesh, capacity()))


def narrower_widths(slots: int, max_new_tokens: int, mesh: jax.sharding.Mesh) -> list[int]:
    """Smaller slot counts to compile decoding for, to finish a batch's last responses faster.

    An idle slot costs a CPU as much as a busy one. Short responses would not repay the compiling.
    """
    if mesh.size > 1 or mesh.devices.flat[0].platform != "cpu" or max_new_tokens <= 64:
        return []
    return [width for width in (slots // 2, slots // 4, slots // 8) if width >= 8]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether XLA ran out of memory. The error's type varies, and a full disk shares its status."""
    return bool(re.search(r"Out of memory|RESOURCE_EXHAUSTED.*(?i:memory|hbm|allocat)", str(error)))


@contextlib.contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turns XLA's out-of-memory error into a `MemoryError` that includes `remedy`.

    It is not a `RunError`, because all hosts must raise those together.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        cause = first_line(error)
        if jax.default_backend() == "gpu":
            remedy += "\nJAX takes 75% of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION is higher."
        raise MemoryError(f"a device is out of memory: {cause}\n{remedy}") from error


def _nvidia_generation(device: jax.Device) -> int:
    """The major compute capability: 7 for a T4, 8 for Ampere, 0 for a device not by NVIDIA."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def _has_bfloat16(device: jax.Device) -> bool:
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        return info.exists() and bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))
    return not 0 < _nvidia_generation(device) < 8

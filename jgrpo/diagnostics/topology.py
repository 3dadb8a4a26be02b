"""The devices that `plan` is for: accelerators that need not exist, or the local devices."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jgrpo.models.chips import CHIPS
from jgrpo.system import InputError, runtime

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# Cloud TPU names 3D slices by their number of cores, and each chip has two cores.
_CUBES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
_SLICES = {"v4": _CUBES, "v5e": _FLAT, "v5p": _CUBES, "v6e": _FLAT}
_MOST_DEVICES = 2**14
_GPU_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # Of a GPU's memory that JAX takes.


class Hardware(NamedTuple):
    devices: list[Any]  # JAX's, or a `Chip` for each.
    capacity: int  # Bytes of memory on each device.
    is_real: bool = True


def named_hardware(name: str) -> Hardware:
    """Describes `t4`, `h100:8`, `v6e-16` or `v6e:4x4`. Call it before JAX starts on a real TPU."""
    pattern = rf"({'|'.join(CHIPS)})(?:([-:x])([1-9]\d{{0,5}}(?:x[1-9]\d{{0,5}}){{0,2}}))?"
    if not (match := re.fullmatch(pattern, name.lower().replace("v5litepod", "v5e"))):
        raise InputError(
            f"--topology must be like t4, h100:8, v6e-16 or v6e:4x4, with one of "
            f"{', '.join(CHIPS)}, not {name!r}"
        )
    kind, separator, shape = match[1], match[2], match[3] or "1"
    chip, share = CHIPS[kind], 1.0
    if chip.platform == "gpu":
        if separator == "-" and shape in ("40", "80"):
            raise InputError(
                f"{name} could be a count or a size: write {kind}:{shape} for that many GPUs; "
                "a100 has 40 GB, and a100-80gb and h100 have 80"
            )
        share = float(os.environ.get(_GPU_SHARE, 0.75))
    elif "x" not in shape and not (shape := _SLICES[kind].get(int(shape), "")):
        sizes = ", ".join(f"{kind}-{n}" for n in _SLICES[kind])
        raise InputError(f"there is no {name}, but {sizes}")
    if (count := math.prod(map(int, shape.split("x")))) > _MOST_DEVICES:
        raise InputError(f"{name} is {count:,} devices, and a plan takes at most {_MOST_DEVICES:,}")
    compiles = chip.platform == "tpu" and importlib.util.find_spec("libtpu")
    devices = _for_the_compiler(kind, shape, count) if compiles else [chip] * count
    return Hardware(devices, int(share * chip.gibibytes * 2**30), is_real=False)


def _for_the_compiler(kind: str, shape: str, count: int) -> list[jax.Device]:
    """The devices of a TPU slice, as libtpu describes them to its compiler."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Reading the cache needs a TPU.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Keeps libtpu from querying the metadata server.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    options = {"chips_per_host_bounds": (1, 1, 1)} if count == 1 else {}
    try:
        return list(topologies.get_topology_desc(f"{kind}:{shape}", "tpu", **options).devices)
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"the TPU compiler does not know {kind}:{shape}: {error}") from error


def local_hardware() -> Hardware:
    return Hardware(jax.devices(), runtime.capacity())

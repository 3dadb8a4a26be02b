"""The devices that `plan` compiles for: a TPU slice that need not exist, or the local devices."""

import math
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jgrpo.system import InputError, runtime
from jgrpo.system.errors import require_extra

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# Cloud TPU names 3D slices by their number of cores, and each chip has two cores.
_CUBES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
# For each chip: its slice shapes by size, and the GiB that the compiler lets a program use.
_CHIPS = {
    "v4": (_CUBES, 30.75),
    "v5e": (_FLAT, 15.75),
    "v5p": (_CUBES, 95.74),
    "v6e": (_FLAT, 31.25),
}


class Hardware(NamedTuple):
    devices: list[jax.Device]
    capacity: int  # Bytes of memory on each device.
    is_real: bool = True


def tpu_slice(name: str) -> Hardware:
    """Describes a slice like `v6e-16` or `v6e:4x4`. Call it before JAX starts on a real TPU."""
    match = re.fullmatch(r"(\w+)(?:-(\d+)|:(\d+(?:x\d+){1,2}))", name.replace("v5litepod", "v5e"))
    if not match or match[1] not in _CHIPS:
        raise InputError(
            f"--topology must be like v6e-16 or v6e:4x4, with one of {', '.join(_CHIPS)}, "
            f"not {name!r}"
        )
    slices, gibibytes = _CHIPS[chip := match[1]]
    if not (shape := match[3] or slices.get(int(match[2]))):
        raise InputError(f"there is no {name}, but {', '.join(f'{chip}-{n}' for n in slices)}")
    require_extra("tpu", "libtpu", "--topology, which compiles for a TPU without one,")

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Reading the cache needs a TPU.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Keeps libtpu from querying the metadata server.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    is_one_chip = math.prod(map(int, shape.split("x"))) == 1
    options = {"chips_per_host_bounds": (1, 1, 1)} if is_one_chip else {}
    try:
        devices = topologies.get_topology_desc(f"{chip}:{shape}", "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"the TPU compiler does not know {name}: {error}") from error
    return Hardware(list(devices), int(gibibytes * 2**30), is_real=False)


def local_hardware() -> Hardware:
    return Hardware(jax.devices(), runtime.capacity())

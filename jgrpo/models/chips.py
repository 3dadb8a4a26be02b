"""The accelerators whose makers' figures jgrpo knows, for plans and as the yardsticks of speed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Chip(NamedTuple):
    """A kind of accelerator. In a plan, it stands in for a `jax.Device` that is not there."""

    platform: str
    device_kind: str  # As JAX names it.
    gibibytes: float  # What a GPU's driver reports, or what a TPU's compiler lets a program use.
    gigabytes_per_second: int
    teraflops: float  # Of dense 16-bit products.
    float32_teraflops: float  # A TPU takes six bfloat16 products for each.
    compute_capability: str = ""
    process_index: int = 0

    @property
    def bandwidth(self) -> float:
        return self.gigabytes_per_second * 1e9

    def peak(self, dtype: DTypeLike) -> float:
        """FLOP/s. Before Ampere, a GPU multiplies bfloat16 numbers as float32 ones."""
        is_emulated = dtype == jnp.bfloat16 and self.compute_capability.startswith("7.")
        is_wide = dtype == jnp.float32 or is_emulated
        return 1e12 * (self.float32_teraflops if is_wide else self.teraflops)


CHIPS = {
    "t4": Chip("gpu", "Tesla T4", 15.0, 320, 65, 8.1, "7.5"),
    "l4": Chip("gpu", "NVIDIA L4", 22.5, 300, 121, 30.3, "8.9"),
    "l40s": Chip("gpu", "NVIDIA L40S", 45.0, 864, 362, 91.6, "8.9"),
    "a100": Chip("gpu", "NVIDIA A100-SXM4-40GB", 40.0, 1555, 312, 19.5, "8.0"),
    "a100-80gb": Chip("gpu", "NVIDIA A100-SXM4-80GB", 80.0, 2039, 312, 19.5, "8.0"),
    "h100": Chip("gpu", "NVIDIA H100 80GB HBM3", 79.6, 3350, 989, 67, "9.0"),
    "h200": Chip("gpu", "NVIDIA H200", 140.4, 4800, 989, 67, "9.0"),
    "v4": Chip("tpu", "TPU v4", 30.75, 1200, 275, 275 / 6),
    "v5e": Chip("tpu", "TPU v5 lite", 15.75, 819, 197, 197 / 6),
    "v5p": Chip("tpu", "TPU v5", 95.74, 2765, 459, 459 / 6),
    "v6e": Chip("tpu", "TPU v6 lite", 31.25, 1640, 918, 918 / 6),
}


def chip_of(device: jax.Device) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.device_kind == device.device_kind), None)

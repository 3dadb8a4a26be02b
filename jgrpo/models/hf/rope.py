"""RoPE's frequencies, from the `rope_parameters` of a config."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

_Frequencies = Float[np.ndarray, " pairs"]
_Parameters = dict[str, Any]


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # In radians per position, for each pair that is rotated.
    scale: float = 1.0  # Multiplies the rotated part of the queries and of the keys.


def _linear(frequencies: _Frequencies, rope: _Parameters) -> tuple[_Frequencies, float]:
    return frequencies / rope["factor"], 1.0


def _llama3(frequencies: _Frequencies, rope: _Parameters) -> tuple[_Frequencies, float]:
    """Lowers only the frequencies that make few turns within the original context."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / rope["factor"]), 1.0


def _yarn(frequencies: _Frequencies, rope: _Parameters) -> tuple[_Frequencies, float]:
    """YaRN (Peng et al. 2023). Like Llama 3's, but its ramp is linear in the pair's index."""
    pairs, factor = len(frequencies), rope["factor"]
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    wavelengths = rope["original_max_position_embeddings"] / turns
    first, last = pairs * np.log(wavelengths / (2 * math.pi)) / math.log(rope["rope_theta"])
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    lowered = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = rope.get("mscale"), rope.get("mscale_all_dim")
    scale = sharpening(rope["mscale"]) / sharpening(weights[1] or 0) if all(weights) else None
    scale = rope.get("attention_factor") or scale or sharpening(1)
    return frequencies * (1 - lowered + lowered / factor), scale


def _longrope(frequencies: _Frequencies, rope: _Parameters) -> tuple[_Frequencies, float]:
    """LongRoPE (Ding et al. 2024), for sequences that stay within the original context."""
    growth = math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"])
    scale = rope.get("attention_factor") or math.sqrt(1 + growth)
    return frequencies / np.array(rope["short_factor"]), scale


SCALINGS: dict[str, Callable[[_Frequencies, _Parameters], tuple[_Frequencies, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


@np.errstate(all="ignore")
def rope_of(parameters: _Parameters, *, head_size: int, context: int) -> Rope:
    """`context` is the config's `max_position_embeddings`, from which a missing factor follows."""
    share = parameters.get("partial_rotary_factor")
    if not 0 < (size := head_size if share is None else int(head_size * share)) <= head_size:
        raise ValueError(f"partial_rotary_factor must rotate a part of a head, unlike {share}")
    frequencies = float(parameters["rope_theta"]) ** (-np.arange(0, size, 2) / size)
    if not parameters.get("factor"):
        original = parameters.get("original_max_position_embeddings", context)
        parameters = parameters | {"factor": context / original}
    frequencies, scale = SCALINGS[parameters["rope_type"]](frequencies, parameters)
    if not np.all((frequencies > 0) & np.isfinite(frequencies)):
        raise ValueError("they give frequencies that are not finite and above 0")
    return Rope(tuple(frequencies.tolist()), float(scale))

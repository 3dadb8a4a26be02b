"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from typing import Any

from jgrpo.models.families import llama
from jgrpo.models.family import Family, windows


def _switches(config: Any) -> dict[str, Any]:
    # Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE.
    unrotated = tuple(i for i, has_rope in enumerate(config.no_rope_layers) if not has_rope)
    return llama.FAMILY.switches(config) | windows(config) | {"layers_without_rope": unrotated}


FAMILY = Family("SmolLM3ForCausalLM", _switches)

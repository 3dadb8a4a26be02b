"""Olmo 3: OLMo 2 with a sliding window in three of four layers. YaRN applies to the fourth."""

from typing import Any

from jgrpo.models.families import olmo2
from jgrpo.models.family import Family, windows


def _switches(config: Any) -> dict[str, Any]:
    return olmo2.FAMILY.switches(config) | windows(config)


FAMILY = Family("Olmo3ForCausalLM", _switches)

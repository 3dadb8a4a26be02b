"""Gated DeltaNet (Yang et al. 2024): linear attention, over a pack and over the sampler's states.

There are `K` key heads of size `Dk`, and each serves `R` of the `H` value heads of size `Dv`. A key
head has `channels`: its query, its key and its `R` values. A chunk has `C` tokens.
"""

from jgrpo.ops.linear_attention.cached import StateAccess, States, cached_delta_net, copy_states
from jgrpo.ops.linear_attention.delta_rule import Projected
from jgrpo.ops.linear_attention.pack import pack_delta_net
from jgrpo.ops.linear_attention.tree import Tree

__all__ = [
    "Projected",
    "StateAccess",
    "States",
    "Tree",
    "cached_delta_net",
    "copy_states",
    "pack_delta_net",
]

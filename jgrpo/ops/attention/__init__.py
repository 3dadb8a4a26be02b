"""Grouped-query attention, over a pack and over the sampler's KV cache.

There are `K` key heads of size `D`, and each serves `R` query heads. Matrix products round their
inputs to the keys' dtype. `memory` is the keys and values, and `mixed` is attention's output.
"""

from jgrpo.ops.attention.pack import Kernel, pack_attention
from jgrpo.ops.attention.paged import paged_attention
from jgrpo.ops.attention.pages import Lookup, Paging, Pool, copy_pages, pool_shapes, write_tokens
from jgrpo.ops.attention.tiles import KeyValues, Window

__all__ = [
    "Kernel",
    "KeyValues",
    "Lookup",
    "Paging",
    "Pool",
    "Window",
    "copy_pages",
    "pack_attention",
    "paged_attention",
    "pool_shapes",
    "write_tokens",
]

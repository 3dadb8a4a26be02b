"""The sizes of the states that a hybrid's linear layers cache in place of keys and values."""

import jax
import jax.numpy as jnp

from jgrpo.engines.native.page_table import HybridPageTable
from jgrpo.engines.sampling import Sampling
from jgrpo.models.decoder import Decoder
from jgrpo.ops.linear_attention import States

# The pool has room for one prompt's states for each group of slots, counting a group as at least
# this many. With smaller groups, it takes a few bursts to start a response in every slot.
_SLOTS_PER_PROMPT = 4


def local_pool(model: Decoder, count: int) -> States:
    """The shapes of one layer's pool on a device. Rounding would add up, so it is float32."""
    sizes, shards = model.architecture.delta_net, model.layout.mesh.shape["tensor"]
    assert sizes
    recent = count, sizes.width - 1, sizes.key_heads // shards, sizes.channels // sizes.key_heads
    matrices = count, 1, sizes.heads // shards, sizes.key_size, sizes.value_size
    return States._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (recent, matrices))


def state_bytes(model: Decoder) -> int:
    """What one sequence's state takes on each device of its replica, in all layers."""
    layers = len(model.architecture.linear_layers)
    return layers and layers * sum(x.size * x.dtype.itemsize for x in local_pool(model, 1))


def fewest(model: Decoder) -> int:
    return HybridPageTable.MOST_TO_START if model.architecture.delta_net else 0


def most(model: Decoder, sampling: Sampling) -> int:
    """One for each of a replica's slots, and two for each prompt that they start from."""
    slots = sampling.slots // model.layout.replicas
    prompts = slots // max(sampling.group_size, _SLOTS_PER_PROMPT) + 1
    return slots + 2 * min(prompts, sampling.max_prompts) if model.architecture.delta_net else 0

"""The sampler's KV cache on the devices: how many pages it has, and its arrays.

Each replica has pages of its own, which only its slots use, so no page crosses devices.
"""

import dataclasses
import functools
import math
from typing import Any, TypeAlias

import jax
from jax.experimental.buffer_callback import buffer_callback

from jgrpo.engines.sampling import Sampling
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.weights import narrowed_bytes
from jgrpo.models.layout import device_bytes, zeros
from jgrpo.ops.attention import Pool, pool_shapes
from jgrpo.system import InputError, runtime

Cache: TypeAlias = list[Pool]  # A pool for each layer.

AXES = "slots", None, "heads"
# The share of a device's free memory that the cache may take. A CPU's memory has other users.
_SHARE, _CPU_SHARE = 0.8, 0.5
_LOGIT_COPIES = 4  # About as many float32 copies of the logits are alive while a token is drawn.
_SHORT_RESPONSE = 256  # In tokens.


def _local_pool(model: Decoder, pages: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    arch = model.architecture
    heads = arch.key_heads // model.layout.mesh.shape["tensor"]
    sizes = {"pages": pages, "heads": heads, "size": arch.head_size}
    return pool_shapes(model.paging, **sizes, dtype=model.dtype)


def _page_bytes(model: Decoder) -> int:
    """What a page of every layer takes on one device."""
    return model.architecture.layers * sum(x.size * x.dtype.itemsize for x in _local_pool(model, 1))


def table_width(model: Decoder, sampling: Sampling) -> int:
    """The pages of the longest sequence. Its last token is never an input, and is not cached."""
    return math.ceil((sampling.max_prompt_tokens + sampling.max_new_tokens - 1) / model.paging.page)


def _fewest_pages(model: Decoder, sampling: Sampling) -> int:
    """Enough for the longest sequence, and for the original of the page that it copies."""
    return table_width(model, sampling) + 1


def logit_bytes(model: Decoder, sampling: Sampling) -> int:
    """What drawing a token for every slot takes on one device."""
    slots = sampling.slots // model.layout.replicas
    return _LOGIT_COPIES * 4 * slots * model.architecture.vocab_size


def token_bytes(model: Decoder) -> int:
    """What a token's keys and values take on each device of its replica."""
    return _page_bytes(model) // model.paging.page


def with_budget(
    model: Decoder,
    sampling: Sampling,
    gibibytes: float | None,
    params: Params,
    others: int = 0,
    capacity: int | None = None,
) -> Sampling:
    """Sets `cache_bytes` from `rollout.cache_gib`, or else from the memory that a device has free.

    That is its `capacity`, less `params` and `others` more bytes. It follows from sizes and not
    from a reading, so that a resume finds the same budget.
    """
    least = _fewest_pages(model, sampling) * _page_bytes(model)
    if gibibytes is None:
        layout = model.layout
        params = layout.describe_params(params)  # A caller's weights may be NumPy arrays.
        taken = device_bytes(params) + narrowed_bytes(model, params) + logit_bytes(model, sampling)
        capacity = capacity or runtime.least_capacity(layout.mesh)
        share = _CPU_SHARE if layout.device.platform == "cpu" else _SHARE
        budget = max(least, share * (capacity - taken - others))
    elif (budget := gibibytes * 2**30) < least:
        raise InputError(
            f"rollout.cache_gib ({gibibytes:g}) cannot hold one prompt of "
            f"{sampling.max_prompt_tokens:,} tokens with a response of "
            f"{sampling.max_new_tokens:,}; set it to {math.ceil(least / 2**30 * 1000) / 1000:g} "
            "or more"
        )
    return dataclasses.replace(sampling, cache_bytes=int(budget))


def page_count(model: Decoder, sampling: Sampling) -> int:
    """The pages of each replica: those in the budget, or fewer if it could never fill them."""
    page = model.paging.page
    slots = sampling.slots // model.layout.replicas
    prompts = min(sampling.max_prompts, 2 * slots)  # Some are prefilled before a slot is free.
    pages = prompts * math.ceil(sampling.max_prompt_tokens / page)
    pages += slots * math.ceil((page - 1 + sampling.max_new_tokens) / page)
    pages = max(pages, _fewest_pages(model, sampling))
    if sampling.cache_bytes is None:
        return pages
    return min(pages, sampling.cache_bytes // _page_bytes(model))


def serves_every_slot(model: Decoder, sampling: Sampling) -> bool:
    """Whether the budget holds a short response in each slot. With less, slots would stay idle."""
    tokens = min(sampling.max_new_tokens, _SHORT_RESPONSE)
    tokens += sampling.max_prompt_tokens // sampling.group_size
    needed = sampling.slots // model.layout.replicas * tokens * token_bytes(model)
    return sampling.cache_bytes is None or needed <= sampling.cache_bytes


def shapes(model: Decoder, sampling: Sampling) -> Cache:
    layout = model.layout
    pool: list[Any] = []
    for local in _local_pool(model, page_count(model, sampling)):
        pages, page, heads, size = local.shape
        shape = pages * layout.replicas, page, heads * layout.mesh.shape["tensor"], size
        pool.append(jax.ShapeDtypeStruct(shape, local.dtype, sharding=layout.sharding(*AXES)))
    return [tuple(pool)] * model.architecture.layers


def describe(model: Decoder, sampling: Sampling) -> str:
    pages = page_count(model, sampling)
    tokens = pages * model.paging.page * model.layout.replicas
    return f"{tokens:,} tokens in {pages * _page_bytes(model) / 2**30:.2f} GiB on each device"


def allocate(model: Decoder, sampling: Sampling) -> Cache:
    """Returns an empty cache. On a CPU, a page takes no memory until it is first written."""
    layout = model.layout
    if layout.mesh.size > 1 or layout.device.platform != "cpu" or model.paging.kernel != "xla":
        return zeros(shapes(model, sampling))
    return jax.tree.map(lambda x: _untouched(x)(), shapes(model, sampling))


@functools.cache
def _untouched(like: jax.ShapeDtypeStruct) -> jax.stages.Wrapped:
    """A program whose result is never written. On a CPU, even `jnp.empty` fills in zeros."""
    plain = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return jax.jit(buffer_callback(lambda *_: None, plain), out_shardings=like.sharding)

"""The sampler's KV cache on the devices: how many pages it has, and its arrays.

Each replica has pages of its own, which only its slots use, so no page crosses devices. Layers
with a sliding window have pools with fewer pages than the others'. A hybrid's linear layers have
pools of states.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.experimental.buffer_callback import buffer_callback

from jgrpo.engines.native import states
from jgrpo.engines.native.page_table import HybridPageTable, PageTable, WindowedPageTable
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
_SPARE_TOKENS = 64  # Beyond its window, a slot has room for what the scheduler reserves ahead.


class _Pages(NamedTuple):
    """The pages in a layer's pool on each replica."""

    full: int
    windowed: int


def _local_pool(model: Decoder, pages: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    arch = model.architecture
    heads = arch.key_heads // model.layout.mesh.shape["tensor"]
    sizes = {"pages": pages, "heads": heads, "size": arch.head_size}
    return pool_shapes(model.paging, **sizes, dtype=model.dtype)


def _page_bytes(model: Decoder, layers: int | None = None) -> int:
    """What a page takes on one device, in this many layers or else in all."""
    in_one = sum(x.size * x.dtype.itemsize for x in _local_pool(model, 1))
    return in_one * (model.architecture.attention_layers if layers is None else layers)


def windowed_layers(model: Decoder, sampling: Sampling) -> tuple[int, ...]:
    """The layers whose window is shorter than the longest sequence."""
    return model.architecture.windowed_within(sampling.max_prompt_tokens + sampling.max_new_tokens)


def twinned_layers(model: Decoder, sampling: Sampling) -> tuple[int, ...]:
    """The layers whose pools hold the pages' twins. No family has both kinds."""
    return windowed_layers(model, sampling) or model.architecture.linear_layers


def _reach(model: Decoder) -> int:
    """How many pages before a token's own its window can touch."""
    assert model.architecture.window
    return math.ceil((model.architecture.window - 1) / model.paging.page)


def table_width(model: Decoder, sampling: Sampling) -> int:
    """The pages of the longest sequence. Its last token is never an input, and is not cached."""
    return math.ceil((sampling.max_prompt_tokens + sampling.max_new_tokens - 1) / model.paging.page)


def _fewest_pages(model: Decoder, sampling: Sampling) -> int:
    """Enough for the longest sequence, and for the original of the page that it copies."""
    return table_width(model, sampling) + 1


def _least_bytes(model: Decoder, sampling: Sampling) -> int:
    """The smallest cache in which the longest sequence can be sampled."""
    pages = _fewest_pages(model, sampling) * _page_bytes(model)
    return pages + states.fewest(model) * states.state_bytes(model)


def _ample_bytes(model: Decoder, sampling: Sampling) -> int:
    """The pages of a short response in each slot, and all the states that a hybrid could use."""
    tokens = min(sampling.max_new_tokens, _SHORT_RESPONSE)
    tokens += sampling.max_prompt_tokens // sampling.group_size
    pages = sampling.slots // model.layout.replicas * tokens * token_bytes(model)
    return pages + states.most(model, sampling) * states.state_bytes(model)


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
    least = _least_bytes(model, sampling)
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


def _most_pages(model: Decoder, sampling: Sampling) -> _Pages:
    """The pages that the slots could fill."""
    page, fewest = model.paging.page, _fewest_pages(model, sampling)
    slots = sampling.slots // model.layout.replicas
    prompts = min(sampling.max_prompts, 2 * slots)  # Some are prefilled before a slot is free.
    prompt = math.ceil(sampling.max_prompt_tokens / page)
    response = math.ceil((page - 1 + sampling.max_new_tokens) / page)
    full = max(prompts * prompt + slots * response, fewest)
    if not windowed_layers(model, sampling):
        return _Pages(full, 0)
    window, spare = _reach(model) + 1, math.ceil(_SPARE_TOKENS / page)
    windowed = prompts * min(prompt, window) + slots * min(response, window + spare)
    return _Pages(full, min(full, windowed + fewest))  # A sequence is whole while it is prefilled.


def _state_count(model: Decoder, sampling: Sampling) -> int:
    """A budget that is not ample shrinks the states in proportion, and leaves the fewest pages."""
    most, fewest, budget = states.most(model, sampling), states.fewest(model), sampling.cache_bytes
    if budget is None or not most:
        return most
    spare = (budget - _least_bytes(model, sampling)) // states.state_bytes(model)
    return max(fewest, min(most, most * budget // _ample_bytes(model, sampling), fewest + spare))


def page_counts(model: Decoder, sampling: Sampling) -> _Pages:
    """The pages in the budget, or fewer if the slots could never fill them."""
    most, budget = _most_pages(model, sampling), sampling.cache_bytes
    if budget is None:
        return most
    budget -= _state_count(model, sampling) * states.state_bytes(model)
    in_windowed = _page_bytes(model, len(windowed_layers(model, sampling)))
    in_full = _page_bytes(model) - in_windowed
    # The budget is divided so that both pools fill up when sequences have half of their limit.
    ratio = min(1, 2 * most.windowed / most.full)
    share = in_windowed and int(budget * ratio / (in_full + ratio * in_windowed))
    windowed = min(most.windowed, max(share, _fewest_pages(model, sampling)))
    full = (budget - windowed * in_windowed) // in_full if in_full else most.full
    return _Pages(min(most.full, full), windowed)


def page_table(model: Decoder, sampling: Sampling) -> PageTable:
    """An empty page table for one replica."""
    (full, windowed), page = page_counts(model, sampling), model.paging.page
    if count := _state_count(model, sampling):
        return HybridPageTable(full, page, twins=count)
    if not windowed:
        return PageTable(full, page)
    return WindowedPageTable(full, page, twins=windowed, reach=_reach(model))


def serves_every_slot(model: Decoder, sampling: Sampling) -> bool:
    """Whether the budget holds a short response in each slot. With less, slots would stay idle."""
    return sampling.cache_bytes is None or _ample_bytes(model, sampling) <= sampling.cache_bytes


def shapes(model: Decoder, sampling: Sampling) -> Cache:
    layout, counts = model.layout, page_counts(model, sampling)

    def whole(local: jax.ShapeDtypeStruct) -> Any:
        pages, page, heads, *sizes = local.shape
        shape = pages * layout.replicas, page, heads * layout.mesh.shape["tensor"], *sizes
        return jax.ShapeDtypeStruct(shape, local.dtype, sharding=layout.sharding(*AXES))

    def local_pool(layer: int) -> tuple:
        if layer in model.architecture.linear_layers:
            return states.local_pool(model, _state_count(model, sampling))
        is_windowed = layer in windowed_layers(model, sampling)
        return _local_pool(model, counts.windowed if is_windowed else counts.full)

    return jax.tree.map(whole, list(map(local_pool, range(model.architecture.layers))))


def describe(model: Decoder, sampling: Sampling) -> str:
    page, counts = model.paging.page * model.layout.replicas, page_counts(model, sampling)
    tokens = f"{counts.full * page:,} tokens"
    tokens += f", or {counts.windowed * page:,} in windowed layers," * bool(counts.windowed)
    if count := _state_count(model, sampling) * model.layout.replicas:
        tokens += f" and {count:,} states"
    return f"{tokens} in {device_bytes(shapes(model, sampling)) / 2**30:.2f} GiB on each device"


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

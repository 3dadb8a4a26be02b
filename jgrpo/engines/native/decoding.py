"""The native sampler's jitted programs: prefill, copy and decode, over the paged KV cache."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jgrpo.engines.native.cache import AXES, Cache, windowed_layers
from jgrpo.engines.native.inputs import NO_PAGE, Rows, Slots
from jgrpo.engines.sampling import Sampling, recorded_choices
from jgrpo.models.blocks.settings import Hidden
from jgrpo.models.decoder import Decoder, Params, apply, output_head
from jgrpo.ops.attention import KeyValues, Lookup, Pool, copy_pages, paged_attention, write_tokens
from jgrpo.ops.experts.routing import EXPERT_DTYPE, Routing
from jgrpo.ops.linear_attention import Projected, StateAccess, States, cached_delta_net, copy_states
from jgrpo.ops.matmul import linear
from jgrpo.ops.sampling import Distributions, sample, sample_each

# The most tokens that one call decodes. The host looks for stop strings between calls.
BURST = 16
_BUNDLES = range(3, 9)  # Smaller ones would not repay compiling a second loop for each layer.


class Burst(NamedTuple):
    """The output of one `decode`. The first `counts[s]` entries of slot `s` are valid."""

    tokens: Int[Array, "S burst"]
    logprobs: Float[Array, "S burst"]
    counts: Int[Array, "S"]
    experts: Int[Array, "S burst L k"] | None  # Of each input, if the sampler records them.


def sampling_model(model: Decoder) -> Decoder:
    """Returns the model with the sampling layout and no remat, for `prefill` and `decode`."""
    return model.clone(layout=dataclasses.replace(model.layout, is_sampling=True), remat=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Access:
    """Where a layer writes the rows' keys and values in its pool, and which ones it reads."""

    page: Int[Array, "B"]
    offset: Int[Array, "B"]
    lookup: Lookup
    is_causal: bool = dataclasses.field(metadata={"static": True})  # It sees all earlier tokens.


def _access(
    rows: Rows, positions: Int[Array, "B Q"], sampling: Sampling, page: int, window: int | None
) -> _Access:
    since, until, prompt = jnp.zeros_like(positions), positions + 1, rows.prompt_length[:, None]
    if span := sampling.span:
        since = jnp.where(positions >= prompt, jnp.maximum(prompt - span.length, 0), 0)
        until = until if span.sees_response else jnp.minimum(until, prompt)
    table, shared = rows.table, jnp.maximum(rows.prompt_length - 1, 0) // page
    if window and rows.twins is not None:
        table, since = rows.twins, jnp.maximum(since, positions + 1 - window)
        # Shared pages that the window has passed may be another prompt's by now.
        shared = jnp.where(since[:, 0] < shared * page, shared, 0)
    own = jnp.where(rows.active, table[jnp.arange(len(table)), rows.start // page], NO_PAGE)
    lookup = Lookup(table, since, until * rows.active[:, None], shared)
    return _Access(own, rows.start % page, lookup, is_causal=not (span or window))


def _state_access(rows: Rows, page: int) -> StateAccess:
    """A row continues the twin of the page with the token before it, and writes its own page's."""
    twins, each = jnp.asarray(rows.twins), jnp.arange(len(rows.start))
    before, own = (twins[each, position // page] for position in (rows.start - 1, rows.start))
    source = jnp.where(rows.active & (rows.start > 0), before, NO_PAGE)
    return StateAccess(source, jnp.where(rows.active, own, NO_PAGE), rows.length)


def _recur(
    model: Decoder, states: States, access: StateAccess, given: Projected, filters: Array
) -> tuple[Float[Array, "B Q H Dv"], States]:
    """A linear layer's `Recur`, which each device runs on its own slots and heads."""
    locally = functools.partial(cached_delta_net, dtype=model.dtype)
    inputs = AXES, (None, "heads"), AXES, ("slots",)
    sharded = model.layout.on_each_device(locally, inputs, (AXES, AXES))
    return sharded(given, filters, states, access)


def _bundle(sampling: Sampling, rows: Rows) -> int:
    """How many responses read their prompt's pages together. Fewer slots hold less of a group."""
    count, length = rows.tokens.shape
    together = min(sampling.group_size * count // sampling.slots, _BUNDLES[-1])
    return together if length == 1 and together in _BUNDLES else 1


def _feed(
    model: Decoder, sampling: Sampling, params: Params, cache: Cache, rows: Rows
) -> tuple[Hidden, Cache, Int[Array, "B Q L k"] | None]:
    """Runs the decoder on the rows' tokens, and writes their keys and values to the cache.

    It also returns the tokens' experts, if the sampler records them.
    """
    positions = rows.start[:, None] + jnp.arange(rows.tokens.shape[1])
    bundle = _bundle(sampling, rows)

    def locally(queries: Array, new: KeyValues, sinks: Array, pool: Pool, access: _Access) -> tuple:
        # The fused kernels take only causal masks.
        paging = model.paging if access.is_causal else model.paging._replace(kernel="xla")
        # Writing comes first, so a page may attend to another that the same call fills.
        pool = write_tokens(pool, new, access.page, access.offset)
        attend = functools.partial(paged_attention, paging=paging, bundle=bundle, sinks=sinks)
        return attend(queries, pool, access.lookup), pool

    def attend(queries: Array, new: KeyValues, sinks: Array | None, context: tuple) -> tuple:
        heads = "slots", "heads"
        inputs = heads, heads, ("heads",), AXES, ("slots",)
        sharded = model.layout.on_each_device(locally, inputs, (heads, AXES))
        return sharded(queries, new, sinks, *context)

    access = functools.partial(_access, rows, positions, sampling, model.paging.page)
    full, within = access(None), access(model.architecture.window)
    windowed = windowed_layers(model, sampling)
    contexts: list[Any] = [
        (pool, within if i in windowed else full) for i, pool in enumerate(cache)
    ]
    if delta_net := model.architecture.delta_net:
        recur, to_states = functools.partial(_recur, model), _state_access(rows, model.paging.page)
        for i in delta_net.layers:
            contexts[i] = Partial(recur, cache[i], to_states)
    routing = Routing(jnp.broadcast_to(rows.active[:, None], positions.shape))
    inputs = rows.tokens, positions, attend, contexts, None, routing
    hidden, cache, routes = apply(model, params, *inputs)
    experts = routes.chosen if routes and sampling.records_experts else None
    return hidden, cache, model.layout.place(experts)


@functools.partial(jax.jit, static_argnames=("model", "sampling"), donate_argnames="cache")
def prefill(
    model: Decoder, sampling: Sampling, params: Params, cache: Cache, rows: Rows
) -> tuple[Cache, Int[Array, "B Q L k"] | None]:
    """Fills a page for each active row. A page's tokens past the sequence's end are junk."""
    return _feed(model, sampling, params, cache, rows)[1:]


@functools.partial(jax.jit, static_argnames=("model", "twinned"), donate_argnames="cache")
def copy(
    model: Decoder,
    twinned: tuple[int, ...],
    cache: Cache,
    pages: Int[Array, "S 2"],
    twins: Int[Array, "S 2"],
) -> Cache:
    """Copies each source page to its target, and in the `twinned` layers each of their `twins`."""

    def locally(cache: Cache, pages: Array, twins: Array) -> tuple[Cache]:
        def copied(layer: int, pool: Pool) -> Pool:
            if isinstance(pool, States):
                return copy_states(pool, *twins.T)
            return copy_pages(pool, *(twins if layer in twinned else pages).T)

        return ([copied(layer, pool) for layer, pool in enumerate(cache)],)

    sharded = model.layout.on_each_device(locally, (AXES, ("slots",), ("slots",)), (AXES,))
    return sharded(cache, pages, twins)[0]


def _token_keys(key: Array, slots: Slots) -> Array:
    """Returns a key for each (request, sample, position), so that no draw depends on its slot."""

    def one(*path: Array) -> Array:
        return functools.reduce(jax.random.fold_in, path, key)

    return jax.vmap(one)(slots.noise, slots.member, slots.generated)


def _draw(
    key: Array, logits: Float[Array, "S V"], slots: Slots, sampling: Sampling
) -> tuple[Int[Array, "S"], Float[Array, "S"]]:
    keys = _token_keys(key, slots)
    if not sampling.takes_options:
        return sample(keys, logits, distribution=sampling.distribution)
    active = slots.rows.active
    top_p, top_k = jnp.where(active, slots.top_p, 1), slots.top_k * active
    return sample_each(keys, logits, Distributions(slots.temperature, top_p, top_k))


@functools.partial(jax.jit, static_argnames=("model", "sampling"), donate_argnames="cache")
def decode(
    model: Decoder,
    sampling: Sampling,
    params: Params,
    key: Array,
    cache: Cache,
    slots: Slots,
    min_active: Int[Array, ""],
) -> tuple[Cache, Burst]:
    """Samples up to `BURST` tokens, or until fewer than `min_active` slots are active."""
    layout, head = model.layout, output_head(model, params)

    def proceed(state: tuple) -> Array:
        step, _, rows, _ = state
        return (step < BURST) & (rows.active.sum() >= min_active)

    def advance(state: tuple) -> tuple:
        step, cache, rows, burst = state
        hidden, cache, experts = _feed(model, sampling, params, cache, rows)
        logits = linear(layout.place(hidden[:, 0], "logit_rows"), head, model.dtype)
        logits = layout.place(logits, "logit_rows", "vocabulary")
        logits = layout.place(layout.place(logits, "logit_rows", "halfway"), "slots")
        now = slots._replace(rows=rows)
        tokens, logprobs = layout.place(_draw(key, logits, now, sampling))
        burst = Burst(
            burst.tokens.at[:, step].set(tokens),
            burst.logprobs.at[:, step].set(logprobs),
            burst.counts + rows.active,
            jax.tree.map(lambda so_far, x: so_far.at[:, step].set(x[:, 0]), burst.experts, experts),
        )
        ended = jnp.isin(tokens, jnp.asarray(sampling.eos_ids, jnp.int32))
        active = rows.active & ~ended & (now.generated + 1 < slots.limit)
        rows = rows._replace(active=active, tokens=tokens[:, None], start=rows.start + active)
        return step + 1, cache, rows, burst

    shape, recorded = (len(slots.limit), BURST), recorded_choices(model, sampling)
    chosen = jnp.zeros((*shape, *recorded), EXPERT_DTYPE) if recorded else None
    burst = Burst(
        jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros_like(slots.limit), chosen
    )
    _, cache, _, burst = jax.lax.while_loop(proceed, advance, (0, cache, slots.rows, burst))
    return layout.place(cache, *AXES), layout.place(burst)

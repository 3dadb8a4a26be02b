"""Gated DeltaNet over packs of prefix trees, in time and memory that are linear in their length.

A token continues from its parent, so no state passes between a tree's branches, and a shared prompt
is computed once. One state is kept for each chunk: the one that its last token starts from. Every
entry into that chunk is an ancestor of its last token, so the state at any entry follows from that
state and the chunk's corrections.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgrpo.ops.linear_attention.delta_rule import Chunk, Projected, convolved, masked_exp, matmul
from jgrpo.ops.linear_attention.tree import Tree
from jgrpo.ops.masks import take_in_rows


class _Inherited(NamedTuple):
    """What a chunk takes from the chunks before it."""

    reads: Float[Array, "*batch 2C Dv"]  # As in `Chunk`.
    state: Float[Array, "*batch Dk Dv"]  # The one that its last token starts from.


def pack_delta_net(
    given: Projected,
    filters: Float[Array, "W K channels"],
    tree: Tree,
    *,
    key_size: int,
    dtype: DTypeLike,
) -> Float[Array, "B T H Dv"]:
    rows, length, heads = given.rates.shape
    _, count, size = tree.sources.shape

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))

    given = jax.tree.map(padded, given)
    taps = [given.channels]
    while len(taps) < len(filters):
        taps.insert(0, take_in_rows(taps[0], tree.parents))
    tokens = convolved(given, taps, filters, key_size=key_size)
    tokens = jax.tree.map(
        lambda x: x.reshape(rows, count, size, *x.shape[2:]).swapaxes(2, 3), tokens
    )
    chunks = Chunk.of(tokens, tree.ancestors[:, :, None], dtype)
    outputs = chunks.outputs(_inherit(dtype, chunks, tree).reads, dtype)
    return outputs.swapaxes(2, 3).reshape(rows, count * size, heads, -1)[:, :length]


def _at(arrays: Any, chunk: Int[Array, "B"]) -> Any:
    """One chunk of each pack. For no chunk it gives the last, whose results are then unused."""
    rows = jnp.arange(len(chunk))
    return jax.tree.map(lambda x: x.at[rows, chunk].get(mode="clip"), arrays)


def _add_at(arrays: Any, chunk: Int[Array, "B"], parts: Any) -> Any:
    at = jnp.arange(len(chunk)), chunk
    return jax.tree.map(
        lambda x, y: x.at[at].add(y, mode="drop", unique_indices=True), arrays, parts
    )


class _Link(NamedTuple):
    """One link of each pack."""

    tree: Tree
    chunk: Int[Array, "B"]
    source: Int[Array, "B"]

    @classmethod
    def number(cls, n: Int[Array, ""] | int, tree: Tree) -> "_Link":
        return cls(tree, *tree.links.at[:, n].get(mode="clip").T)

    def inputs(self, chunks: Chunk) -> tuple[Array, Chunk]:
        return _at(chunks.probes, self.chunk), _at(chunks, self.source)

    def hand_on(
        self, dtype: DTypeLike, probes: Float[Array, "B H 2C Dk"], source: Chunk, its: _Inherited
    ) -> _Inherited:
        """What the chunk inherits through this source. Tokens with another source get zeros."""
        sources, entries = _at((self.tree.sources, self.tree.entries), self.chunk)
        is_linked = (sources == self.source[:, None])[:, None, :, None]
        index, entries = jnp.arange(entries.shape[1]), entries[:, None, :, None]
        # An entry's ancestors in the source are the last token's, as far as the entry.
        ancestors = _at(self.tree.ancestors, self.source)[:, None, -1:] & (index <= entries)
        logs = source.log_decays[:, :, None]
        at_entries = (logs * (index == entries)).sum(axis=-1, keepdims=True)
        # The state at an entry is `kept * its.state + (weights * keys.T) @ corrections`.
        kept = masked_exp(at_entries, is_linked)
        weights = masked_exp(at_entries - logs, is_linked & ancestors)
        keys, corrections = source.keys.mT, source.corrections(its.reads)

        product = functools.partial(matmul, dtype=dtype)
        reads = jnp.tile(kept, (2, 1)) * product(probes, its.state)
        reads += product(jnp.tile(weights, (2, 1)) * product(probes, keys), corrections)
        state = kept[:, :, -1:] * its.state + product(weights[:, :, -1:] * keys, corrections)
        return _Inherited(reads, state)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _inherit(dtype: DTypeLike, chunks: Chunk, tree: Tree) -> _Inherited:
    """Follows the links in order.

    Two things keep a step from touching every chunk, which would take quadratic time. One is the
    custom VJP. The other is that each step reads the next one's input after its own write: if it
    read before writing, XLA would copy the whole arrays.
    """

    def follow(n: Array, carry: tuple[_Inherited, _Inherited]) -> tuple[_Inherited, _Inherited]:
        link, (inherited, its) = _Link.number(n, tree), carry
        inherited = _add_at(inherited, link.chunk, link.hand_on(dtype, *link.inputs(chunks), its))
        return inherited, _at(inherited, _Link.number(n + 1, tree).source)

    # Depending on an input keeps the compiler from setting out every layer's zeros at once.
    zero = 0 * chunks.blind[..., :1, :]
    nothing = _Inherited(*(jnp.repeat(zero, n, axis=-2) for n in chunks.probes.shape[-2:]))
    start = nothing, _at(nothing, _Link.number(0, tree).source)
    return jax.lax.fori_loop(0, tree.most_links, follow, start)[0]


def _forward(dtype: DTypeLike, chunks: Chunk, tree: Tree) -> tuple[_Inherited, tuple]:
    inherited = _inherit(dtype, chunks, tree)
    return inherited, (chunks, tree, inherited)


def _backward(dtype: DTypeLike, saved: tuple, cotangent: _Inherited) -> tuple[Chunk, None]:
    chunks, tree, inherited = saved  # Each link read its source as it is now, complete.
    last = tree.most_links - 1

    def follow_back(n: Array, carry: tuple) -> tuple[Chunk, _Inherited, _Inherited]:
        link, (d_chunks, d_inherited, d_own) = _Link.number(last - n, tree), carry
        inputs = *link.inputs(chunks), _at(inherited, link.source)
        _, pull_back = jax.vjp(functools.partial(link.hand_on, dtype), *inputs)
        d_probes, d_source, d_its = pull_back(d_own)
        d_probes = _add_at(d_chunks.probes, link.chunk, d_probes)
        d_chunks = _add_at(d_chunks, link.source, d_source)._replace(probes=d_probes)
        d_inherited = _add_at(d_inherited, link.source, d_its)
        return d_chunks, d_inherited, _at(d_inherited, _Link.number(last - n - 1, tree).chunk)

    zeros = jax.tree.map(jnp.zeros_like, chunks)
    start = zeros, cotangent, _at(cotangent, _Link.number(last, tree).chunk)
    return jax.lax.fori_loop(0, last + 1, follow_back, start)[0], None


_inherit.defvjp(_forward, _backward)

"""The ancestry of a pack's tokens, and a plan for running a recurrence along it in chunks.

A token's *entry* is its last ancestor before its own chunk, and its *source* is the chunk that
holds the entry. In a single sequence, that is always the previous chunk. In a prefix tree, the
tokens of one chunk may have several sources, and a *link* is a chunk with one of its sources.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jgrpo.ops.masks import is_visible
from jgrpo.ops.padding import pad_to_multiple


class Tree(NamedTuple):
    """For `B` packs of `N` chunks. Where there is no token or chunk, the index is past the end."""

    ancestors: Bool[Array, "B N C C"]  # Within the chunk, of each row's token and including it.
    parents: Int[Array, "B N*C"]
    sources: Int[Array, "B N C"]
    entries: Int[Array, "B N C"]  # Within the source.
    # In the order of the chunks. There are fewer than `2N`: each chunk has one earliest source,
    # and it leaves its other sources for good, which can happen to a source only once.
    links: Int[Array, "B 2N 2"]

    @classmethod
    def of(cls, visible_until: Int[Array, "B T"], *, chunk: int = 64) -> "Tree":
        """The mask must be that of prefix trees, laid out depth first."""
        until = pad_to_multiple(visible_until, multiple=chunk)
        until = jnp.maximum(until, jnp.arange(until.shape[1]) + 1)  # Padding sees only itself.
        return jax.vmap(_tree)(until.reshape(len(until), -1, chunk))

    @property
    def most_links(self) -> Int[Array, ""]:
        """The number of links in the pack that has the most."""
        return (self.links[..., 0] < self.sources.shape[1]).sum(axis=1).max()


def _last(mask: Bool[Array, "*batch n"]) -> Int[Array, "*batch"]:
    """The index of each row's last mark, or `n` if it has none."""
    size = mask.shape[-1]
    return jnp.where(mask, jnp.arange(size), -1).max(axis=-1) % (size + 1)


def _tree(until: Int[Array, "N C"]) -> Tree:
    count, size = until.shape
    chunks, index = jnp.arange(count), jnp.arange(until.size).reshape(until.shape)
    ancestors = is_visible(index[:, :, None], index[:, None], until[:, None])
    sources = _last((chunks < chunks[:, None, None]) & (until.max(axis=1) > index[..., None]))
    entries = _last(until.at[sources].get(mode="fill", fill_value=0) > index[..., None])
    inside = _last(jnp.tril(ancestors, -1))
    parents = jnp.where(inside < size, index[:, :1] + inside, sources * size + entries)

    is_new = (sources < count) & (jnp.diff(sources, prepend=count) != 0)
    (firsts,) = jnp.nonzero(is_new.ravel(), size=2 * count, fill_value=until.size)
    linked = sources.ravel().at[firsts].get(mode="fill", fill_value=count)
    return Tree(
        ancestors, parents.ravel(), sources, entries, jnp.stack([firsts // size, linked], 1)
    )

"""Token masks from lengths, a pack's attention mask, and selecting the tokens that matter."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


def length_mask(lengths: Int[Array, "*batch"], *, length: int) -> Bool[Array, "*batch length"]:
    """True on the first `lengths` positions of each row."""
    return jnp.arange(length) < lengths[..., None]


def response_mask(
    prompt_lengths: Int[Array, "B"], response_lengths: Int[Array, "B"], *, length: int
) -> Bool[Array, "B length"]:
    """True on the response, its EOS included, in rows of `[prompt | response | padding]`."""
    content = length_mask(prompt_lengths + response_lengths, length=length)
    return content & ~length_mask(prompt_lengths, length=length)


def is_visible(
    query: Int[Array, "*#tile"], key: Int[Array, "*#tile"], until: Int[Array, "*#tile"]
) -> Bool[Array, "*tile"]:
    """Whether the query at one index may attend to the key at another, visible up to `until`."""
    return (key <= query) & (query < until)


def attention_mask(visible_until: Int[Array, "*batch T"]) -> Bool[Array, "*batch T T"]:
    """Query `q` (a row) sees key `k` (a column) when `k <= q < visible_until[k]`."""
    index = jnp.arange(visible_until.shape[-1])
    return is_visible(index[:, None], index, visible_until[..., None, :])


class Selection(NamedTuple):
    """`P` of each row's `N` entries, so that a costly function need only be computed for those."""

    chosen: Int[Array, "B P"]
    places: Int[Array, "B N"]  # The chosen entry that stands for each, or at least `P` for none.

    @classmethod
    def where(cls, mask: Bool[Array, "B N"], *, count: int) -> "Selection":
        """The first `count` entries that are marked, in their order."""
        return cls._at(jnp.where(mask, mask.cumsum(axis=1) - 1, count), count)

    @classmethod
    def distinct(
        cls, mask: Bool[Array, "B N"], keys: Sequence[Shaped[Array, "B N"]], *, count: int
    ) -> "Selection":
        """One of each set of marked entries whose `keys` are all equal. These come first."""
        order = jnp.lexsort([*keys, ~mask])
        ordered = [jnp.take_along_axis(key, order, axis=1) for key in keys]
        differs = jnp.stack([key[:, 1:] != key[:, :-1] for key in ordered]).any(axis=0)
        ranks = jnp.pad(differs.cumsum(axis=1), [(0, 0), (1, 0)])
        places = jax.vmap(lambda ranks, order: ranks.at[order].set(ranks))(ranks, order)
        return cls._at(jnp.where(mask, places, count), count)

    @classmethod
    def _at(cls, places: Int[Array, "B N"], count: int) -> "Selection":
        def first_of_each(places: Int[Array, "N"]) -> Int[Array, "P"]:
            return jnp.full(count, len(places)).at[places].min(jnp.arange(len(places)), mode="drop")

        return cls(jax.vmap(first_of_each)(places), places)

    @property
    def is_used(self) -> Bool[Array, "B P"]:
        return self.chosen < self.places.shape[1]

    def pick(self, x: Shaped[Array, "B N ..."]) -> Shaped[Array, "B P ..."]:
        """The chosen entries, followed by zeros."""
        return take_in_rows(x, self.chosen)

    def spread(self, y: Shaped[Array, "B P ..."], fill: int = 0) -> Shaped[Array, "B N ..."]:
        """Gives each entry the result of the one that stands for it, or else `fill`."""
        return take_in_rows(y, self.places, fill)


def take_in_rows(
    x: Shaped[Array, "B N ..."], index: Int[Array, "B M"], fill: int = 0
) -> Shaped[Array, "B M ..."]:
    """Each row's entries at that row's indices. An index past the end gives `fill`."""
    return jax.vmap(lambda x, index: x.at[index].get(mode="fill", fill_value=fill))(x, index)

"""The arrays that the sampler's programs take, filled in from the scheduler's decisions.

Their rows are split evenly among the replicas, and a row's page numbers are its replica's.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from jgrpo.batching.packing import Arrays
from jgrpo.engines.native.cache import table_width, twinned_layers
from jgrpo.engines.native.page_table import PageTable
from jgrpo.engines.native.scheduler import Draft, Replica
from jgrpo.engines.sampling import Sampling
from jgrpo.models.decoder import Decoder

NO_PAGE = 2**30  # A write to this page is skipped.


class Rows(NamedTuple, Generic[Arrays]):
    """`B` sequences, each with `Q` tokens to feed to the decoder, all within one page."""

    active: Bool[Arrays, "B"]
    tokens: Int[Arrays, "B Q"]
    start: Int[Arrays, "B"]  # The position of the first of the tokens.
    prompt_length: Int[Arrays, "B"]
    table: Int[Arrays, "B W"]
    twins: Int[Arrays, "B W"] | None  # The same pages in any windowed layers, or their states.
    length: Int[Arrays, "B"]  # The tokens after this many are padding.


class Slots(NamedTuple, Generic[Arrays]):
    """The responses in the `S` decoding slots. The host fills them in anew for each burst."""

    rows: Rows[Arrays]  # A response's next input is its last token, or at first the prompt's.
    noise: UInt32[Arrays, "S"]  # Folded into the random key: the request's id, or `Options.seed`.
    member: Int[Arrays, "S"]  # The response's index in its group.
    limit: Int[Arrays, "S"]

    # Read only if the sampler `takes_options`.
    temperature: Float[Arrays, "S"]
    top_p: Float[Arrays, "S"]
    top_k: Int[Arrays, "S"]

    @property
    def generated(self) -> Int[Arrays, "S"]:
        return self.rows.start + 1 - self.rows.prompt_length


def prefill_chunk(model: Decoder) -> int:
    """The pages that a replica fills in one call. An fsdp group's devices all see its tokens."""
    return max(1, model.paging.prefill // model.layout.mesh.shape["fsdp"])


def _idle_rows(model: Decoder, sampling: Sampling, count: int, tokens: int) -> Rows[np.ndarray]:
    shapes = (count, tokens), count, count, count, (count, table_width(model, sampling))
    inputs, length, start, prompt_length, table = (np.zeros(shape, np.int32) for shape in shapes)
    twins = table.copy() if twinned_layers(model, sampling) else None
    return Rows(np.zeros(count, bool), inputs, start, prompt_length, table, twins, length)


def idle_chunk(model: Decoder, sampling: Sampling) -> Rows[np.ndarray]:
    """The input of a `prefill` that has nothing to do."""
    count = prefill_chunk(model) * model.layout.replicas
    return _idle_rows(model, sampling, count, model.paging.page)


def idle_slots(model: Decoder, sampling: Sampling, count: int) -> Slots[np.ndarray]:
    kinds = np.uint32, np.int32, np.int32, np.float32, np.float32, np.int32
    return Slots(_idle_rows(model, sampling, count, 1), *(np.zeros(count, kind) for kind in kinds))


def _set_pages(rows: Rows, row: int, pages: Sequence[int], table: PageTable) -> None:
    rows.table[row, : len(pages)] = pages
    if rows.twins is not None:
        rows.twins[row] = table.twins[rows.table[row]]


def prefill_chunks(
    model: Decoder, sampling: Sampling, replicas: Sequence[Replica]
) -> Iterator[Rows]:
    """The inputs of the `prefill` calls that fill each replica's pages, in order."""
    chunk = prefill_chunk(model)
    for first in range(0, max(len(replica.work.fills) for replica in replicas), chunk):
        rows = idle_chunk(model, sampling)
        for number, replica in enumerate(replicas):
            for row, fill in enumerate(replica.work.fills[first : first + chunk], number * chunk):
                rows.active[row], rows.prompt_length[row] = True, fill.prompt_length
                rows.start[row] = (len(fill.pages) - 1) * model.paging.page
                rows.tokens[row, : len(fill.tokens)] = fill.tokens
                rows.length[row] = len(fill.tokens)
                _set_pages(rows, row, fill.pages, replica.table)
        yield rows


def page_copies(sampling: Sampling, replicas: Sequence[Replica]) -> Int[np.ndarray, "2 S 2"]:
    """The pairs of pages for `copy`, and those of their twins."""
    pairs = np.full((2, sampling.slots, 2), NO_PAGE, np.int32)
    for share, replica in zip(np.split(pairs, len(replicas), axis=1), replicas, strict=True):
        pages = np.array(replica.work.copies, np.int32).reshape(-1, 2)
        share[:, : len(pages)] = pages, replica.table.twins[pages]
    return pairs


def seat(slots: Slots, slot: int, draft: Draft, table: PageTable, sampling: Sampling) -> None:
    """Puts a response into a decoding slot."""
    rows, prompt = slots.rows, draft.request.prompt
    rows.active[slot], rows.length[slot] = True, 1
    rows.tokens[slot] = (draft.tokens or prompt)[-1]
    rows.start[slot], rows.prompt_length[slot] = draft.position, len(prompt)
    _set_pages(rows, slot, draft.chain.pages, table)
    options = draft.request.options_or(sampling.distribution, sampling.max_new_tokens)
    distribution, *_, slots.noise[slot] = options
    slots.member[slot], slots.limit[slot] = draft.index, draft.limit
    slots.temperature[slot] = distribution.temperature
    slots.top_p[slot], slots.top_k[slot] = distribution.top_p, distribution.top_k

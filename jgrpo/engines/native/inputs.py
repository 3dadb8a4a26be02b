"""Writing the scheduler's decisions into the arrays that the sampler's programs take."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from jgrpo.engines.native import decoding
from jgrpo.engines.native.page_table import PageTable
from jgrpo.engines.native.scheduler import Draft, Replica
from jgrpo.engines.sampling import Sampling
from jgrpo.models.decoder import Decoder


def _set_pages(rows: decoding.Rows, row: int, pages: Sequence[int], table: PageTable) -> None:
    rows.table[row, : len(pages)] = pages
    if rows.twins is not None:
        rows.twins[row] = table.twins[rows.table[row]]


def prefill_chunks(
    model: Decoder, sampling: Sampling, replicas: Sequence[Replica]
) -> Iterator[decoding.Rows]:
    """The inputs of the `prefill` calls that fill each replica's pages, in order."""
    chunk = decoding.prefill_chunk(model)
    for first in range(0, max(len(replica.work.fills) for replica in replicas), chunk):
        rows = decoding.idle_chunk(model, sampling)
        for number, replica in enumerate(replicas):
            for row, fill in enumerate(replica.work.fills[first : first + chunk], number * chunk):
                rows.active[row], rows.prompt_length[row] = True, fill.prompt_length
                rows.start[row] = (len(fill.pages) - 1) * model.paging.page
                rows.tokens[row, : len(fill.tokens)] = fill.tokens
                _set_pages(rows, row, fill.pages, replica.table)
        yield rows


def page_copies(sampling: Sampling, replicas: Sequence[Replica]) -> Int[np.ndarray, "2 S 2"]:
    """The pairs of pages for `copy`, and those of their twins."""
    pairs = np.full((2, sampling.slots, 2), decoding.NO_PAGE, np.int32)
    for share, replica in zip(np.split(pairs, len(replicas), axis=1), replicas, strict=True):
        pages = np.array(replica.work.copies, np.int32).reshape(-1, 2)
        share[:, : len(pages)] = pages, replica.table.twins[pages]
    return pairs


def seat(
    slots: decoding.Slots, slot: int, draft: Draft, table: PageTable, sampling: Sampling
) -> None:
    """Puts a response into a decoding slot."""
    rows, prompt = slots.rows, draft.request.prompt
    rows.active[slot], rows.tokens[slot] = True, (draft.tokens or prompt)[-1]
    rows.start[slot], rows.prompt_length[slot] = draft.position, len(prompt)
    _set_pages(rows, slot, draft.chain.pages, table)
    options = draft.request.options_or(sampling.distribution, sampling.max_new_tokens)
    distribution, *_, slots.noise[slot] = options
    slots.member[slot], slots.limit[slot] = draft.index, draft.limit
    slots.temperature[slot] = distribution.temperature
    slots.top_p[slot], slots.top_k[slot] = distribution.top_p, distribution.top_k

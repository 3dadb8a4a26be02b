"""Writing the scheduler's decisions into the arrays that the sampler's programs take."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from jgrpo.engines.native import decoding
from jgrpo.engines.native.scheduler import Draft, Work
from jgrpo.engines.sampling import Sampling
from jgrpo.models.decoder import Decoder


def prefill_chunks(
    model: Decoder, sampling: Sampling, work: Sequence[Work]
) -> Iterator[decoding.Rows]:
    """The inputs of the `prefill` calls that fill each replica's pages, in order."""
    chunk = decoding.prefill_chunk(model)
    for first in range(0, max(len(fills) for fills, _ in work), chunk):
        rows = decoding.idle_chunk(model, sampling)
        for number, (fills, _) in enumerate(work):
            for row, fill in enumerate(fills[first : first + chunk], number * chunk):
                rows.active[row], rows.prompt_length[row] = True, fill.prompt_length
                rows.start[row] = (len(fill.pages) - 1) * model.paging.page
                rows.tokens[row, : len(fill.tokens)] = fill.tokens
                rows.table[row, : len(fill.pages)] = fill.pages
        yield rows


def page_copies(sampling: Sampling, work: Sequence[Work]) -> Int[np.ndarray, "2 S"]:
    """The sources and the targets for `copy`."""
    pairs = np.full((sampling.slots, 2), decoding.NO_PAGE, np.int32)
    for share, (_, copies) in zip(np.split(pairs, len(work)), work, strict=True):
        share[: len(copies)] = np.reshape(copies, (-1, 2))
    return pairs.T


def seat(slots: decoding.Slots, slot: int, draft: Draft, sampling: Sampling) -> None:
    """Puts a response into a decoding slot."""
    rows, prompt = slots.rows, draft.request.prompt
    rows.active[slot], rows.tokens[slot] = True, (draft.tokens or prompt)[-1]
    rows.start[slot], rows.prompt_length[slot] = len(prompt) - 1 + len(draft.tokens), len(prompt)
    rows.table[slot, : len(draft.pages)] = draft.pages
    options = draft.request.options_or(sampling.distribution, sampling.max_new_tokens)
    distribution, *_, slots.noise[slot] = options
    slots.member[slot], slots.limit[slot] = draft.index, draft.limit
    slots.temperature[slot] = distribution.temperature
    slots.top_p[slot], slots.top_k[slot] = distribution.top_p, distribution.top_k

"""Remembering the experts that prefilled tokens went to, for the update to replay."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Int

from jgrpo.engines.native.scheduler import Draft, Replica
from jgrpo.ops.experts.routing import EXPERT_DTYPE


class RoutePages:
    """The host's record for each page of the KV cache, so responses share it as they do pages."""

    def __init__(self, replicas: int, pages: int, page: tuple[int, int, int]) -> None:
        """`page` counts a page's tokens, the layers that have experts, and the active experts."""
        self._pages = np.empty((replicas, pages, *page), EXPERT_DTYPE)

    def follow(
        self, replicas: Sequence[Replica], prefilled: Sequence[Int[Array, "rows page L k"]]
    ) -> None:
        """Records what the replicas' work did, given the result of each `prefill` call for it."""
        calls = [np.split(np.asarray(call), len(replicas)) for call in prefilled]
        for number, (own, replica) in enumerate(zip(self._pages, replicas, strict=True)):
            rows = (row for call in calls for row in call[number])
            for fill, row in zip(replica.work.fills, rows, strict=False):
                own[fill.pages[-1]] = row
            for source, target in replica.work.copies:
                own[target] = own[source]
            for draft in replica.running:
                _catch_up(draft, own)


def _catch_up(draft: Draft, pages: Int[np.ndarray, "N page L k"]) -> None:
    """Adds the routes of the inputs that the draft did not decode: its prompt, or tool output."""
    wanted = draft.position * pages[0, 0].nbytes
    if len(draft.experts) < wanted:
        draft.experts += pages[draft.chain.pages].tobytes()[len(draft.experts) : wanted]

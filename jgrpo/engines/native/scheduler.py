"""Decides which responses are decoded next, and in which pages of the KV cache. It runs no model.

A prompt is cached without its last token, which is each response's first input. The responses
share the prompt's full pages. Each copies its last, partly filled page, and goes on writing there.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jgrpo.engines.native.page_table import Chain, PageTable
from jgrpo.engines.protocol import Request

# A response starts only if all that are running could then grow by this many bursts. Otherwise it
# would be prefilled only to be preempted.
_HEADROOM = 4


@dataclasses.dataclass(eq=False)
class Draft:
    """An unfinished response."""

    request: Request
    index: int  # In its group.
    limit: int  # The most tokens that it may have.
    tokens: list[int]
    logprobs: list[float]
    experts: bytearray = dataclasses.field(default_factory=bytearray)  # As in `Response`.
    chain: Chain = dataclasses.field(default_factory=Chain)  # Empty unless it is running.

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest starts first, and the highest is preempted first."""
        return self.request.id, self.index

    @property
    def position(self) -> int:
        """The position of its next input: its last token, or at first the prompt's."""
        return len(self.request.prompt) - 1 + len(self.tokens)

    @property
    def has_grown(self) -> bool:
        return len(self.tokens) > len(self.request.responses[self.index].tokens)


class Fill(NamedTuple):
    """A page to prefill: the last of `pages`, whose tokens attend to the others."""

    tokens: Sequence[int]
    pages: Sequence[int]
    prompt_length: int


class Work(NamedTuple):
    """What a replica must run before it decodes: the fills in their order, and then the copies."""

    fills: list[Fill]
    copies: list[tuple[int, int]]  # From which page, and to which.


class Replica:
    """One replica's pages, and the responses that are running in them."""

    def __init__(self, table: PageTable, burst: int) -> None:
        self.table, self._burst = table, burst
        self.running: list[Draft] = []  # By rank, so a group's responses are neighbours.
        self.prompts: dict[int, Chain] = {}  # Pages held for waiting responses, by request id.
        self.work = Work([], [])

    def missing(self, request: Request) -> int:
        """The number of the prompt's pages that are not cached."""
        return math.ceil((len(request.prompt) - 1) / self.table.size) - len(self._cached(request))

    def has_room(self, draft: Draft) -> bool:
        cached, prompt = self._cached(draft.request), len(draft.request.prompt) - 1
        partial = bool(prompt % self.table.size)  # The prompt's last page, which the draft copies.
        needed = self._pages_after(draft, _HEADROOM) + partial - len(cached)
        return needed + self._growth(_HEADROOM) <= self.table.free_beside(cached)

    def cache_prompt(self, request: Request) -> Chain:
        if request.id not in self.prompts:
            tokens = request.prompt[:-1]
            chain = self.prompts[request.id] = self.table.find(tokens)
            self.table.hold(chain)
            while len(chain) * self.table.size < len(tokens):
                self.table.extend_for(chain, tokens)
                self._fill(chain, tokens, request)
        return self.prompts[request.id]

    def drop_prompts(self, is_kept: Callable[[int], bool] = lambda _: False) -> None:
        for number in list(itertools.filterfalse(is_kept, self.prompts)):
            self.table.release(self.prompts.pop(number))

    def start(self, draft: Draft) -> None:
        request, table = draft.request, self.table
        prompt, full = self.cache_prompt(request), (len(request.prompt) - 1) // table.size
        chain = draft.chain = prompt.first(full)
        table.hold(chain)
        if draft.tokens:
            inputs = [*request.prompt, *draft.tokens[:-1]]
            while len(chain) * table.size < len(inputs):
                table.extend(chain)
                self._fill(chain, inputs, request)
        elif len(prompt) > full:
            table.extend(chain)
            self.work.copies.append((prompt.pages[-1], chain.pages[-1]))
        self._extend(draft)
        bisect.insort(self.running, draft, key=lambda draft: draft.rank)

    def stop(self, draft: Draft) -> None:
        self.running.remove(draft)
        self.table.release(draft.chain)
        draft.chain = Chain()

    def slide(self) -> None:
        """Frees the pages that have left the windowed layers' sight."""
        for draft in self.running:
            self.table.slide(draft.chain, draft.position)
        for chain in self.prompts.values():  # A response starts in its prompt's last page.
            self.table.slide(chain, (len(chain) - 1) * self.table.size)

    def grow(self) -> list[Draft]:
        """Gives each response the pages for a burst. Returns those that had to give theirs back."""
        preempted = []
        while self._growth(1) > self.table.free:
            if self.prompts:
                self.drop_prompts()
            else:
                preempted.append(self.running[-1])
                self.stop(self.running[-1])
        for draft in self.running:
            self._extend(draft)
        return preempted

    def _pages_after(self, draft: Draft, bursts: int) -> int:
        generated = min(len(draft.tokens) + bursts * self._burst, draft.limit)
        return math.ceil((len(draft.request.prompt) - 1 + generated) / self.table.size)

    def _growth(self, bursts: int) -> int:
        """The pages that the running responses still lack for this many bursts."""
        return sum(self._pages_after(draft, bursts) - len(draft.chain) for draft in self.running)

    def _cached(self, request: Request) -> Chain:
        return self.prompts.get(request.id) or self.table.find(request.prompt[:-1])

    def _extend(self, draft: Draft) -> None:
        while len(draft.chain) < self._pages_after(draft, 1):
            self.table.extend(draft.chain)

    def _fill(self, chain: Chain, tokens: Sequence[int], request: Request) -> None:
        """Plans to prefill the chain's last page with its part of `tokens`."""
        own = tokens[(len(chain) - 1) * self.table.size :][: self.table.size]
        self.work.fills.append(Fill(own, chain.pages.copy(), len(request.prompt)))


class Scheduler:
    """Starts responses in the order of their rank, as slots and pages allow."""

    def __init__(self, tables: Sequence[PageTable], *, slots: int, burst: int, chunk: int) -> None:
        """Each replica has a table and `slots`, and fills `chunk` pages in one prefill call."""
        self.replicas = [Replica(table, burst) for table in tables]
        self.waiting: list[Draft] = []
        self.preemptions = 0
        self._slots, self._chunk = slots, chunk

    @property
    def running(self) -> list[Draft]:
        return [draft for replica in self.replicas for draft in replica.running]

    def add(self, draft: Draft) -> None:
        bisect.insort(self.waiting, draft, key=lambda draft: draft.rank)

    def keep_only_begun(self) -> None:
        """Forgets the waiting responses, but for those that were preempted."""
        self.waiting = [draft for draft in self.waiting if draft.has_grown]

    def schedule(self) -> list[Work]:
        """Prepares a burst. The work that it returns must be run before the next call.

        Pages are freed only before any work is planned or after all of it, so none is outdated.
        """
        for replica in self.replicas:
            replica.work = Work([], [])
            replica.slide()
            for draft in replica.grow():
                self.preemptions += 1
                self.add(draft)
            if self.waiting and not replica.running and not replica.has_room(self.waiting[0]):
                replica.drop_prompts()
        while self.waiting and (home := self._home_of(self.waiting[0])):
            home.start(self.waiting.pop(0))
        if len(self.running) == self._slots * len(self.replicas):
            self._prefill_ahead()
        for replica in self.replicas:
            replica.drop_prompts(is_kept=self._is_awaited)
        return [replica.work for replica in self.replicas]

    def _is_awaited(self, number: int) -> bool:
        first = bisect.bisect_left(self.waiting, number, key=lambda draft: draft.request.id)
        return first < len(self.waiting) and self.waiting[first].request.id == number

    def _home_of(self, draft: Draft) -> Replica | None:
        """A replica with room: one that has the prompt if possible, or else the least busy."""
        idle = [replica for replica in self.replicas if len(replica.running) < self._slots]
        idle.sort(key=lambda r: (draft.request.id not in r.prompts, len(r.running)))
        return next((replica for replica in idle if replica.has_room(draft)), None)

    def _prefill_ahead(self) -> None:
        """Caches the next prompts in the part of the prefill calls that would be padding."""
        calls = math.ceil(max(len(replica.work.fills) for replica in self.replicas) / self._chunk)
        for draft in self.waiting if calls else ():
            if any(draft.request.id in replica.prompts for replica in self.replicas):
                continue
            home = min(self.replicas, key=lambda replica: len(replica.work.fills))
            is_free = len(home.work.fills) + home.missing(draft.request) <= calls * self._chunk
            held = sum(len(replica.prompts) for replica in self.replicas)
            if not is_free or held >= 2 * len(self.running) or not home.has_room(draft):
                return
            home.cache_prompt(draft.request)

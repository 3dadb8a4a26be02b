"""Who holds each page of one replica's KV cache, and which prompt tokens a shared page caches."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

# What decides a page's keys and values: the page before it, if any, and its own tokens.
_Content: TypeAlias = tuple[int | None, tuple[int, ...]]


@dataclasses.dataclass
class Chain:
    """The pages that cache a sequence, in its order."""

    pages: list[int] = dataclasses.field(default_factory=list)
    passed: int = 0  # How many of the first of them a sliding window has left behind.
    states: list[int] = dataclasses.field(default_factory=list)  # In a hybrid, those that it owns.

    def __len__(self) -> int:
        return len(self.pages)

    def first(self, count: int) -> "Chain":
        return Chain(self.pages[:count], self.passed)


class PageTable:
    """Counts each page's holders, and frees the page when the last one lets go.

    Prompts' pages form a prefix tree. Whoever holds one of them also holds those before it.
    """

    def __init__(self, count: int, size: int) -> None:
        self.size = size  # Tokens in a page.
        self.twins = np.zeros(count, np.int32)  # Only the subclasses have any.
        # Freed pages are reused first, so on a CPU the pool's far end is never touched.
        self._free = list(reversed(range(count)))
        self._holders: collections.Counter[int] = collections.Counter()
        self._page_of: dict[_Content, int] = {}
        self._content_of: dict[int, _Content] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def free_beside(self, chain: Chain) -> int:
        """The pages that would be `free` if `chain` were held."""
        return self.free

    def find(self, tokens: Sequence[int]) -> Chain:
        """Returns the pages that already cache a start of `tokens`."""
        pages: list[int] = []
        while (page := self._page_of.get(self._next_content(pages, tokens))) is not None:
            pages.append(page)
        return Chain(pages)

    def extend(self, chain: Chain) -> None:
        """Adds a free page, which the chain then holds alone."""
        chain.pages.append(page := self._free.pop())
        self._holders[page] = 1

    def extend_for(self, chain: Chain, tokens: Sequence[int]) -> None:
        """Adds the page that comes next in caching `tokens`, and lets others `find` it."""
        content = self._next_content(chain.pages, tokens)
        self.extend(chain)
        self._page_of[content], self._content_of[chain.pages[-1]] = chain.pages[-1], content

    def hold(self, chain: Chain) -> None:
        self._holders.update(chain.pages)

    def slide(self, chain: Chain, position: int) -> None:
        """Lets go of what no token from this position on can see. Without a window, nothing."""

    def release(self, chain: Chain) -> None:
        for page in reversed(chain.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._forget(page)

    def _forget(self, page: int) -> None:
        self._free.append(page)
        content = self._content_of.pop(page, None)
        if content and self._page_of.get(content) == page:  # A newer page may cache it too.
            del self._page_of[content]

    def _next_content(self, pages: Sequence[int], tokens: Sequence[int]) -> _Content:
        start = len(pages) * self.size
        return pages[-1] if pages else None, tuple(tokens[start : start + self.size])


class WindowedPageTable(PageTable):
    """A page table for a model with windowed layers, whose pools are smaller than the others.

    A page has a twin in those pools, which is held only while a window covers it. After that the
    twin is free. It is reused last, since a later prompt with the same start could still read it.
    `twins` gives each page's twin, and keeps the entry of a freed one, which attention masks out.
    """

    def __init__(self, count: int, size: int, *, twins: int, reach: int) -> None:
        """A token sees its own page, and at most `reach` pages before it."""
        super().__init__(count, size)
        self._reach = reach
        self._free_twins = list(reversed(range(twins)))
        self._viewers: dict[int, int] = {}  # For each page that has a twin, the twin's holders.
        self._unseen: collections.OrderedDict[int, None] = (
            collections.OrderedDict()
        )  # Oldest first.

    @property
    def free(self) -> int:
        return self.free_beside(Chain())

    def free_beside(self, chain: Chain) -> int:
        revived = sum(page in self._unseen for page in chain.pages[chain.passed :])
        return min(super().free, len(self._free_twins) + len(self._unseen) - revived)

    def find(self, tokens: Sequence[int]) -> Chain:
        """Returns the longest cached start of `tokens` whose last window still has its twins."""
        pages, best, run_start = super().find(tokens).pages, (0, 0), 0
        for end, page in enumerate(pages, 1):
            if page not in self._viewers:
                run_start = end
            elif run_start <= (passed := max(0, end - 1 - self._reach)):
                best = end, passed
        return Chain(pages[: best[0]], best[1])

    def extend(self, chain: Chain) -> None:
        if not self._free_twins:
            self._free_twin(next(iter(self._unseen)))
        super().extend(chain)
        self.twins[chain.pages[-1]], self._viewers[chain.pages[-1]] = self._free_twins.pop(), 1

    def hold(self, chain: Chain) -> None:
        super().hold(chain)
        for page in chain.pages[chain.passed :]:
            self._viewers[page] += 1
            self._unseen.pop(page, None)

    def slide(self, chain: Chain, position: int) -> None:
        self._pass(chain, position // self.size - self._reach)

    def release(self, chain: Chain) -> None:
        self._pass(chain, len(chain))
        super().release(chain)

    def _pass(self, chain: Chain, count: int) -> None:
        while chain.passed < count:
            page = chain.pages[chain.passed]
            chain.passed += 1
            self._viewers[page] -= 1
            if not self._viewers[page]:
                self._unseen[page] = None

    def _forget(self, page: int) -> None:
        super()._forget(page)
        if page in self._viewers:
            self._free_twin(page)

    def _free_twin(self, page: int) -> None:
        del self._viewers[page], self._unseen[page]
        self._free_twins.append(int(self.twins[page]))


class HybridPageTable(PageTable):
    """A page table for a model with linear layers, which cache a state in place of pages.

    A page's twin is the state that its tokens advance, so a token continues the twin of the page
    that holds the token before it. A response has one state for all of its own pages. A prompt has
    one for its full pages, from which a response is prefilled again, and one for a partial last
    page, which a new response copies. Earlier states are overwritten, so prompts share no start.
    """

    MOST_TO_START = 3  # A prompt's two states, and a response's one.

    def __init__(self, count: int, size: int, *, twins: int) -> None:
        super().__init__(count, size)
        self._free_states = list(reversed(range(twins)))

    def free_beside(self, chain: Chain) -> int:
        """There is no room for a response to this cached prompt without the states to start it."""
        return self.free if len(self._free_states) >= (1 if chain else self.MOST_TO_START) else 0

    def extend(self, chain: Chain) -> None:
        self._extend(chain, is_new=not chain.states)

    def extend_for(self, chain: Chain, tokens: Sequence[int]) -> None:
        """Like `extend`, for a prompt. Others cannot `find` the page."""
        self._extend(chain, is_new=not chain.states or len(tokens) < (len(chain) + 1) * self.size)

    def release(self, chain: Chain) -> None:
        super().release(chain)
        self._free_states += chain.states

    def _extend(self, chain: Chain, *, is_new: bool) -> None:
        super().extend(chain)
        if is_new:
            chain.states.append(self._free_states.pop())
        self.twins[chain.pages[-1]] = chain.states[-1]

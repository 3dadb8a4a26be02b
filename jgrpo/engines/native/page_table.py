"""Who holds each page of one replica's KV cache, and which prompt tokens a shared page caches."""

import collections
from collections.abc import Iterable, Sequence
from typing import TypeAlias

# What decides a page's keys and values: the page before it, if any, and its own tokens.
_Content: TypeAlias = tuple[int | None, tuple[int, ...]]


class PageTable:
    """Counts each page's holders, and frees the page when the last one lets go.

    Prompts' pages form a prefix tree. Whoever holds one of them also holds those before it.
    """

    def __init__(self, count: int, size: int) -> None:
        self.size = size  # Tokens in a page.
        # Freed pages are reused first, so on a CPU the pool's far end is never touched.
        self._free = list(reversed(range(count)))
        self._holders: collections.Counter[int] = collections.Counter()
        self._page_of: dict[_Content, int] = {}
        self._content_of: dict[int, _Content] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, tokens: Sequence[int]) -> list[int]:
        """Returns the pages that already cache a start of `tokens`."""
        pages: list[int] = []
        while (page := self._page_of.get(self._next_content(pages, tokens))) is not None:
            pages.append(page)
        return pages

    def take(self) -> int:
        """Returns a free page, which the caller then holds alone."""
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def take_for(self, pages: Sequence[int], tokens: Sequence[int]) -> int:
        """Takes the page that follows `pages` in caching `tokens`, and lets others `find` it."""
        page, content = self.take(), self._next_content(pages, tokens)
        self._page_of[content], self._content_of[page] = page, content
        return page

    def hold(self, pages: Iterable[int]) -> None:
        self._holders.update(pages)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
                if content := self._content_of.pop(page, None):
                    del self._page_of[content]

    def _next_content(self, pages: Sequence[int], tokens: Sequence[int]) -> _Content:
        start = len(pages) * self.size
        return pages[-1] if pages else None, tuple(tokens[start : start + self.size])

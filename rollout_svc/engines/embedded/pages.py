"""Keeps track of which pages of the KV cache are in use, and which prefix each holds."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Iterator


class PageAllocator:
    """Hands out shared, counted pages. A free page keeps its prefix until its room is needed."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._users = [0] * num_pages
        self._empty = list(range(num_pages - 1, 0, -1))  # Page 0 is padding.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._prefix_of.pop(page)]
        self._users[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        """Adds a user to each of the pages, and returns that user's own list of them."""
        for page in pages:
            self._users[page] += 1
            self._evictable.pop(page, None)
        return list(pages)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # The end of a prefix is evicted before its start.
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._prefix_of:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def find_prefix(self, tokens: list[int]) -> list[int]:
        """Returns the cached pages that hold the longest run of whole pages of these tokens."""
        pages = []
        for prefix in self._prefixes(tokens):
            if prefix not in self._page_of:
                break
            pages.append(self._page_of[prefix])
        return pages

    def cache_prefix(self, tokens: list[int], pages: list[int]) -> None:
        """Records that the pages hold these tokens, as far as they fill whole pages."""
        for prefix, page in zip(self._prefixes(tokens), pages, strict=False):
            if self._page_of.setdefault(prefix, page) == page:
                self._prefix_of[page] = prefix

    def forget_prefixes(self) -> None:
        """Hides all that is cached from later lookups. Pages in use stay as they are."""
        self._empty += self._evictable
        for table in self._evictable, self._page_of, self._prefix_of:
            table.clear()

    def _prefixes(self, tokens: list[int]) -> Iterator[bytes]:
        """Yields a digest of all the tokens up to the end of each whole page."""
        digest, packed = hashlib.blake2b(), array.array("i", tokens)
        for end in range(self.page_size, len(tokens) + 1, self.page_size):
            digest.update(packed[end - self.page_size : end])
            yield digest.digest()

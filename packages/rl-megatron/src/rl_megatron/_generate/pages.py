"""Who holds which page of the KV cache, and which prefixes are stored there."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

PAGE = 16  # tokens

# All that comes before a page, as a digest, and some of the page's own first tokens.
Key = tuple[bytes, tuple[int, ...]]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass
class PageTable:
    """One sequence's pages, of which the first `stored` positions hold keys and values."""

    pages: list[int] = field(default_factory=list)
    stored: int = 0
    digest: bytes = b""  # of the tokens in the full pages among those

    def next_key(self, tokens: Sequence[int]) -> Key:
        """Names the page that is being filled."""
        start = self.stored - self.stored % PAGE
        return self.digest, tuple(tokens[start : start + PAGE])


class PagePool:
    """A page that nobody holds keeps its prefix until its room is needed, oldest first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # the pages from this one on have never been used
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._index: dict[Key, int] = {}
        self._keys: dict[int, list[Key]] = {}

    def find(self, tokens: Sequence[int]) -> tuple[PageTable, int | None]:
        """The longest stored prefix, short of the last token, whose output is wanted.

        The table has its full pages. If it ends inside a page, that one comes beside it: others
        go on differently there, so it must be copied.
        """
        table = PageTable()
        most = len(tokens) - 1
        while True:
            run = tuple(tokens[table.stored : min(most, table.stored + PAGE)])
            while run and (table.digest, run) not in self._index:
                run = run[:-1]
            page = self._index.get((table.digest, run))
            table.stored += len(run)
            if page is None or len(run) < PAGE:
                return table, page
            table.pages.append(page)
            table.digest = _chained(table.digest, run)

    def hold(self, table: PageTable, tokens: int) -> bool:
        """Hold the pages that `find` gave and new ones up to `tokens`, if there is room."""
        revived = sum(page in self._idle for page in table.pages)
        if pages_for(tokens) - len(table.pages) + revived > self._available:
            return False
        for page in table.pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return self.grow(table, tokens)

    def grow(self, table: PageTable, tokens: int) -> bool:
        """Add pages until the table has room for `tokens`, if there are that many."""
        missing = pages_for(tokens) - len(table.pages)
        if missing > self._available:
            return False
        table.pages += [self._take() for _ in range(missing)]
        return True

    def record(self, table: PageTable, tokens: Sequence[int], count: int) -> None:
        """Note that the next `count` positions have been stored."""
        for position in range(table.stored, table.stored + count):
            page = table.pages[position // PAGE]
            run = tokens[position // PAGE * PAGE : position + 1]
            # Every prefix of a page is indexed, so that a prompt that ends inside one is found.
            key = table.digest, tuple(run)
            self._index[key] = page
            self._keys[page].append(key)
            if len(run) == PAGE:
                table.digest = _chained(*key)
        table.stored += count

    def release(self, table: PageTable) -> None:
        for page in reversed(table.pages):  # so a prefix is forgotten from its end
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._idle[page] = None

    @property
    def _available(self) -> int:
        return self.size - len(self._holders)

    def _take(self) -> int:
        if self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            for key in self._keys[page]:
                if self._index.get(key) == page:
                    del self._index[key]
        self._holders[page] = 1
        self._keys[page] = []
        return page


def _chained(digest: bytes, run: tuple[int, ...]) -> bytes:
    return hashlib.blake2b(digest + repr(run).encode(), digest_size=16).digest()

"""Who holds which page or state of the cache, and which prefixes are stored there."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from rl_megatron._generate.step import NO_STATE, CacheSize, Ints

PAGE = 16  # tokens

# Runs of keys are handled as bytes, which Python slices, hashes and orders fast.
_KEY_BYTES = 8
_PAGE_BYTES = PAGE * _KEY_BYTES
_ROOT = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class SlotPool:
    """Numbered slots with a count of their holders. One that nobody holds keeps its contents.

    Args:
        contents: Has an entry for each slot whose contents can be found again.
        forget: Removes that entry, when the slot is needed. The longest unused goes first.
    """

    def __init__(self, size: int, contents: Container[int], forget: Callable[[int], None]) -> None:
        self._size = size
        self._contents = contents
        self._forget = forget
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._untouched = 0  # the slots from this one on have never been used
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self._size - len(self._holders)

    def has_room(self, found: Sequence[int], new: int) -> bool:
        """Whether the slots that were `found` can be held, and `new` ones taken."""
        if new + len(found) <= self.available:
            return True
        return new + sum(slot in self._idle for slot in found) <= self.available

    def take(self) -> int:
        if self._empty:
            slot = self._empty.pop()
        elif self._untouched < self._size:
            slot = self._untouched
            self._untouched += 1
        else:
            slot, _ = self._idle.popitem(last=False)
            if slot in self._contents:
                self._forget(slot)
        self._holders[slot] = 1
        return slot

    def hold(self, slots: Iterable[int]) -> None:
        holders = self._holders
        for slot in slots:
            if slot in holders:
                holders[slot] += 1
            else:
                holders[slot] = 1
                del self._idle[slot]

    def release(self, slots: Iterable[int]) -> None:
        holders = self._holders
        for slot in slots:
            if holders[slot] > 1:
                holders[slot] -= 1
                continue
            del holders[slot]
            if slot in self._contents:
                self._idle[slot] = None
            else:
                self._empty.append(slot)


# Stored pages form a tree of numbered nodes, in which only a full page has children. A place in it
# is the node of the last full page before it, and the keys that follow that page.
Place = tuple[int, bytes]


class Prefix(NamedTuple):
    """What the cache has of a sequence.

    Attributes:
        length: The tokens that need not be computed again.
        pages: The full pages among them.
        partial: The page with the rest. Others go on differently there, so it must be copied.
        state: The slot of the recurrent state after `length` tokens.
        matched: The tokens whose keys and values are stored. Without a state they are of no use.
        end: The place where those end.
        next_page: The page in which they end, as this sequence will fill it.
    """

    length: int
    pages: list[int]
    partial: int | None
    state: int
    matched: int
    end: Place
    next_page: Place


class PrefixCache:
    """Finds stored pages and snapshots of recurrent states by the keys of the tokens before.

    The tree is dicts of numbers and bytes. An object for each page would soon set off the garbage
    collector's full passes, which take as long as a thousand steps' work here.
    """

    def __init__(self, size: CacheSize) -> None:
        self.has_states = size.states > 0
        self._numbers = itertools.count(_ROOT + 1)
        self._nodes: dict[Place, int] = {}  # by the place where the page's tokens end
        self._runs: dict[int, tuple[bytes, ...]] = {}  # the keys of a node's children, sorted
        self._node_pages: dict[int, int] = {}
        self._page_places: dict[int, Place] = {}
        self._snapshots: dict[int, dict[bytes, int]] = {}  # the slot at each place
        self._snapshot_places: dict[int, Place] = {}
        self.pages = SlotPool(size.pages, self._page_places, self._forget_page)
        self.states = SlotPool(size.states, self._snapshot_places, self._forget_snapshot)

    def find(self, keys: Ints) -> Prefix:
        """The longest stored prefix, short of the last token, whose output is wanted."""
        text = keys[:-1].tobytes()
        path = self._path(text)
        at = (len(path) - 1) * _PAGE_BYTES
        last, equal = self._nearest(path[-1], text[at : at + _PAGE_BYTES])
        text = text[: at + equal * _KEY_BYTES]
        matched = len(text) // _KEY_BYTES
        end = path[-1], text[at:]
        next_page = path[-1], keys[matched - equal :][:PAGE].tobytes()
        length, state = self._last_snapshot(path, text) if self.has_states else (matched, NO_STATE)
        pages = [self._node_pages[node] for node in path[1:] + [last] * bool(equal)]
        partial = pages[length // PAGE] if length % PAGE else None
        return Prefix(length, pages[: length // PAGE], partial, state, matched, end, next_page)

    def record(self, keys: Ints, pages: Sequence[int]) -> int:
        """Note that `pages` hold these tokens. Returns the node of the last full page."""
        text = keys.tobytes()
        node = _ROOT
        for at, page in zip(range(0, len(text), _PAGE_BYTES), pages, strict=False):
            place = node, text[at : at + _PAGE_BYTES]
            if self._page_places.get(page) != place:
                self._link(place, page)
            if len(place[1]) == _PAGE_BYTES:
                node = self._nodes[place]
        return node

    def record_state(self, keys: Ints, slot: int) -> None:
        """Note that a slot has the state after these tokens, whose pages have been recorded."""
        text = keys.tobytes()
        path = self._path(text)
        run = text[(len(path) - 1) * _PAGE_BYTES :]
        if run not in self._snapshots.get(path[-1], ()) and slot not in self._snapshot_places:
            self._snapshots.setdefault(path[-1], {})[run] = slot
            self._snapshot_places[slot] = path[-1], run

    def _path(self, text: bytes) -> list[int]:
        """The root, and the full pages with which the text begins."""
        path = [_ROOT]
        for at in range(0, len(text) - _PAGE_BYTES + 1, _PAGE_BYTES):
            if (node := self._nodes.get((path[-1], text[at : at + _PAGE_BYTES]))) is None:
                break
            path.append(node)
        return path

    def _nearest(self, parent: int, run: bytes) -> tuple[int, int]:
        """The child that begins most like `run`, and with how many equal keys."""
        best = _ROOT, 0
        runs = self._runs.get(parent, ())
        at = bisect.bisect(runs, run)
        for other in runs[max(0, at - 1) : at + 1]:  # in sorted order it is a neighbour
            size = min(len(run), len(other))
            difference = int.from_bytes(run[:size]) ^ int.from_bytes(other[:size])
            equal = (8 * size - difference.bit_length()) // (8 * _KEY_BYTES)
            if equal > best[1]:
                best = self._nodes[parent, other], equal
        return best

    def _last_snapshot(self, path: list[int], text: bytes) -> tuple[int, int]:
        for depth in reversed(range(len(path))):
            if snapshots := self._snapshots.get(path[depth]):
                run = text[depth * _PAGE_BYTES : (depth + 1) * _PAGE_BYTES]
                for count in range(len(run) // _KEY_BYTES, -1, -1):
                    if (slot := snapshots.get(run[: count * _KEY_BYTES])) is not None:
                        return depth * PAGE + count, slot
        return 0, NO_STATE

    def _link(self, place: Place, page: int) -> None:
        if page in self._page_places:  # as it was when it held fewer tokens
            self._forget_page(page)
        if (node := self._nodes.get(place)) is None:
            node = self._nodes[place] = next(self._numbers)
            parent, run = place
            runs = self._runs.get(parent, ())
            at = bisect.bisect(runs, run)
            self._runs[parent] = (*runs[:at], run, *runs[at:])
        else:  # of two equal pages, the newer will be kept longer
            del self._page_places[self._node_pages[node]]
        self._node_pages[node] = page
        self._page_places[page] = place

    def _forget_page(self, page: int) -> None:
        parent, run = place = self._page_places.pop(page)
        del self._node_pages[self._nodes.pop(place)]
        runs = self._runs.pop(parent)
        if len(runs) > 1:
            at = bisect.bisect_left(runs, run)
            self._runs[parent] = runs[:at] + runs[at + 1 :]

    def _forget_snapshot(self, slot: int) -> None:
        node, run = self._snapshot_places.pop(slot)
        del self._snapshots[node][run]
        if not self._snapshots[node]:
            del self._snapshots[node]

"""Data for the page: lines of JSON, compressed, up to a limit."""

import base64
import json
import math
import zlib
from typing import Any, NamedTuple

_RAW_DEFLATE = -zlib.MAX_WBITS  # with no checksum at the end, so a stream can stop at any flush
_END = zlib.compressobj(wbits=_RAW_DEFLATE).flush()


class Room(NamedTuple):
    """A limit in bytes, on the compressed data and on the text that it unpacks to."""

    packed: float
    text: float

    def times(self, share: float) -> "Room":
        return Room(self.packed * share, self.text * share)

    def less(self, pack: "Pack") -> "Room":
        return Room(self.packed - pack.packed_bytes, self.text - pack.text_bytes)


class Pack:
    """Takes records while they fit.

    Attributes:
        images: The digests of those that its records have brought.
    """

    def __init__(self, room: Room) -> None:
        self.room = room
        self.text_bytes = 0
        self.images: set[str] = set()
        self._compressor = zlib.compressobj(wbits=_RAW_DEFLATE)
        self._data = bytearray()

    @classmethod
    def of(cls, record: Any) -> "Pack":
        pack = cls(Room(math.inf, math.inf))
        pack.add(record)
        return pack

    @property
    def packed_bytes(self) -> int:
        return len(self._data)

    def add(self, record: Any) -> bool:
        """Returns whether it fitted."""
        line = json.dumps(record, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        # Half a character, which a tokenizer can leave, becomes JSON's own escape for it.
        text = f"{line}\n".encode(errors="backslashreplace")
        if self.text_bytes + len(text) > self.room.text:
            return False
        packed = self._compressor.compress(text) + self._compressor.flush(zlib.Z_SYNC_FLUSH)
        if self.packed_bytes + len(packed) > self.room.packed:
            # This one would refer back to text that the page does not get.
            self._compressor = zlib.compressobj(wbits=_RAW_DEFLATE)
            return False
        self._data += packed
        self.text_bytes += len(text)
        return True

    def as_base64(self) -> str:
        """It has no character that means anything to HTML, whatever the records hold."""
        return base64.b64encode(self._data + _END).decode()

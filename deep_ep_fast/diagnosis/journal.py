"""A rank's last calls: what they were, from which line, and how far they came. Never any data."""

import contextlib
import os
import sys
import time
from threading import get_ident
from types import CodeType, FrameType

from deep_ep_reference import Cast, Signature

from . import dumps
from .records import Entry, Site, State

SITE_BITS = 20  # A call's *tag* is its number << SITE_BITS | its site's. Kernels hand it back.

_MAX_SITES = 1 << 16
_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_UNKNOWN = Site("a call", "an unknown place")


class KnownSite:
    __slots__ = ("code", "index", "packed", "site")

    def __init__(self, index: int, site: Site, code: CodeType) -> None:
        self.index, self.site, self.packed = index, site, dumps.pack_site(site)
        self.code = code  # Its id is a key, and so must not be reused.


class Journal:
    """Only calls write it, and they take turns. Any thread may read."""

    def __init__(self, file: dumps.DumpFile) -> None:
        self.count = 0
        self.thread = get_ident()  # Of the last call.
        self._memory = file.memory
        self._known: dict[object, KnownSite] = {}
        self._sites: list[Site] = [_UNKNOWN]

    def site(self, signature: Signature) -> KnownSite:
        """Of the call into this library that is now being made."""
        frame = _first_frame_outside()
        key = (id(frame.f_code), frame.f_lasti, signature)
        if (known := self._known.get(key)) is None:
            if len(self._sites) == _MAX_SITES:
                self._known, self._sites = {}, [_UNKNOWN]
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            site = Site(signature.operation, place, _shape_of(signature))
            known = self._known[key] = KnownSite(len(self._sites), site, frame.f_code)
            self._sites.append(site)
        return known

    def write(self, number: int, site: KnownSite, tokens: int, state: int) -> None:
        """Of the last call, or of the next."""
        self.count, self.thread = number, get_ident()
        offset = dumps.RING_OFFSET + number % dumps.NUM_ENTRIES * dumps.ENTRY.size
        dumps.ENTRY.pack_into(self._memory, offset, number, time.time(), tokens, state, site.packed)

    def set_state(self, number: int, state: State) -> None:
        offset = dumps.RING_OFFSET + number % dumps.NUM_ENTRIES * dumps.ENTRY.size
        self._memory[offset + dumps.STATE_OFFSET] = state

    def entries(self, states: dict[int, State]) -> list[Entry]:
        return dumps.entries_in(self._memory, states)

    def look_up(self, tag: int) -> tuple[Site, int]:
        """Its site and its number."""
        sites, (number, index) = self._sites, divmod(tag, 1 << SITE_BITS)
        return sites[index] if index < len(sites) else _UNKNOWN, number


def _first_frame_outside() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame = frame.f_back
    return frame


def _shape_of(call: Signature) -> str:
    sizes = {"hidden": call.hidden, "top-k": call.topk, "experts": call.num_experts}
    sizes["max tokens"] = call.max_tokens
    parts = [f"{name} {size}" for name, size in sizes.items() if size]
    if call.row_type is not None:
        parts.append(str(call.row_type).removeprefix("torch."))
    if call.cast is not Cast.NONE:
        parts.append(str(call.cast))
    return ", ".join(parts)

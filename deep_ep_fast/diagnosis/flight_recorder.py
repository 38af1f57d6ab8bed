"""A rank's last calls: what they were, from which line, and how far they came. Never any data."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from threading import get_ident
from types import CodeType, FrameType

from deep_ep_reference import Cast, Signature

from .dump_format import ENTRY, NUM_ENTRIES, RING_OFFSET, STATE_OFFSET, entries_in, pack_site
from .dumps import ASLEEP_OFFSET, DumpFile
from .records import Entry, Site, State

# A call passes its kernels a *tag*, `number << SITE_BITS | site index`. They report it with their
# waits and their progress, which tells the host what call they belong to.
SITE_BITS = 20

_MAX_SITES = 1 << 16
_OFFSETS = [RING_OFFSET + index * ENTRY.size for index in range(NUM_ENTRIES)]
_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_UNKNOWN = Site("a call", "an unknown place")


class KnownSite:
    __slots__ = ("code", "index", "packed")

    def __init__(self, index: int, site: Site, code: CodeType) -> None:
        self.index, self.packed = index, pack_site(site)
        self.code = code  # Keeps the object alive, since its id is part of a cache key.


class FlightRecorder:
    """A ring of the last calls. One call at a time writes to it, and any thread may read."""

    def __init__(self, file: DumpFile) -> None:
        self.count = 0
        self.thread = get_ident()  # The thread that made the last call.
        self._memory, self._wake = file.memory, file.wake
        self._known: dict[object, KnownSite] = {}
        self._sites: list[Site] = [_UNKNOWN]

    def site(self, signature: Signature, place: str = "") -> KnownSite:
        """`place`, or else the line that is now calling this library, with the call's shapes."""
        frame = _first_frame_outside()
        key = (place or (id(frame.f_code), frame.f_lasti), signature)
        if (known := self._known.get(key)) is None:
            if len(self._sites) == _MAX_SITES:
                self._known, self._sites = {}, [_UNKNOWN]
            place = place or f"{frame.f_code.co_filename}:{frame.f_lineno}"
            site = Site(signature.title, place, _shape_of(signature))
            known = self._known[key] = KnownSite(len(self._sites), site, frame.f_code)
            self._sites.append(site)
        return known

    def write(self, number: int, site: KnownSite, tokens: int, state: int) -> None:
        """Adds the entry of the next call, or rewrites that of the last."""
        self.count, self.thread = number, get_ident()
        offset = _OFFSETS[number % NUM_ENTRIES]
        ENTRY.pack_into(self._memory, offset, number, time.time(), tokens, state, site.packed)
        if self._memory[ASLEEP_OFFSET]:
            self._wake()

    def set_state(self, number: int, state: int) -> None:
        self._memory[_OFFSETS[number % NUM_ENTRIES] + STATE_OFFSET] = state
        if self._memory[ASLEEP_OFFSET]:
            self._wake()

    @contextlib.contextmanager
    def recording(self, operation: str) -> Iterator[None]:
        """For a call without tokens, such as start-up. Dispatch and combine use `write`."""
        number, state = self.count + 1, State.RAISED
        self.write(number, self.site(Signature(operation, "")), -1, State.ENTERED)
        try:
            yield
            state = State.FINISHED
        finally:
            self.set_state(number, state)

    def entries(self, states: dict[int, State]) -> list[Entry]:
        return entries_in(self._memory, states)

    def look_up(self, tag: int) -> tuple[Site, int]:
        """The site and the number of the call with that tag."""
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

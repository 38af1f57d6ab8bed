"""Plays the network card of all ranks: it maps their heaps, and does what plugin.cpp asks.

It is a process of its own, since the driver may hold up a rank's copies behind that rank's other
calls, and those may wait for a kernel that waits for the copy. All bytes pass through pinned host
memory, so that no copy needs an SM. One request runs at a time, which makes adds atomic.
"""

import ctypes
import json
import os
import select
import socket
import struct
import sys
from collections import Counter
from ctypes import byref, c_uint64, c_void_p

PAYLOAD = b"row!"  # Bytes of this pattern are counted apart.
_REQUEST = struct.Struct("6Q64s")
_KINDS = "map", "unmap", "quiet", "put", "set", "add"
_STAGING_BYTES, _ENABLE_PEER_ACCESS = 1 << 20, 1
_TRACES = "PROXY_TRANSPORT_TRACE" in os.environ


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 64),)


class Card:
    def __init__(self):
        self._driver, self._heaps, self.counts = ctypes.CDLL("libcuda.so.1"), {}, Counter()
        context, self._staging = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemHostAlloc", byref(self._staging), c_uint64(_STAGING_BYTES), 0)
        self._word = c_uint64.from_address(self._staging.value)

    def serve(self, rank, message):
        number, sender, pe, target, value, source, handle = _REQUEST.unpack(message)
        kind = _KINDS[number]
        if _TRACES:
            print(f"card: {kind} {sender}>{pe} at {target:#x}: {value}", file=sys.stderr)
        self.counts[f"{kind} {sender} {pe}"] += 1
        if kind == "put":
            for done in range(0, value, _STAGING_BYTES):
                size = min(_STAGING_BYTES, value - done)
                self._read(sender, source + done, size)
                self._write(pe, target + done, size)
                found = ctypes.string_at(self._staging, size).count(PAYLOAD)
                self.counts[f"payload {sender} {pe}"] += found * len(PAYLOAD)
        elif kind in ("set", "add"):
            self._word.value = 0
            if kind == "add":
                self._read(pe, target, 8)
            self._word.value += value
            self._write(pe, target, 8)
        else:
            if kind != "quiet" and pe in self._heaps:  # A rank that has died leaves its own mapped.
                self._call("cuIpcCloseMemHandle", self._heaps.pop(pe)[0])
            if kind == "map":
                mapped, handle = c_uint64(), _IpcHandle.from_buffer_copy(handle)
                self._call("cuIpcOpenMemHandle_v2", byref(mapped), handle, _ENABLE_PEER_ACCESS)
                self._heaps[pe] = mapped, target, value
            rank.send(b"\0")

    def _read(self, pe, address, size):
        self._call("cuMemcpyDtoH_v2", self._staging, self._find(pe, address, size), c_uint64(size))

    def _write(self, pe, address, size):
        self._call("cuMemcpyHtoD_v2", self._find(pe, address, size), self._staging, c_uint64(size))

    def _find(self, pe, address, size):
        mapped, start, num_bytes = self._heaps[pe]
        if not start <= address <= start + num_bytes - size:
            sys.exit(f"card: {size} bytes at {address:#x} are outside {pe}'s heap, at {start:#x}")
        return c_uint64(mapped.value + address - start)

    def _call(self, name, *arguments):
        if status := getattr(self._driver, name)(*arguments):
            sys.exit(f"card: {name} failed with status {status}, after {dict(self.counts)}")


def main(listener, owner):
    """Each byte from the owner asks for the counts since the last. It ends this by leaving."""
    card, ranks = Card(), []
    while True:
        for ready in select.select([listener, owner, *ranks], [], [])[0]:
            if ready is listener:
                ranks.append(listener.accept()[0])
            elif ready is owner:
                if not owner.recv(1):
                    return
                owner.sendall(json.dumps(card.counts).encode() + b"\n")
                card.counts.clear()
            else:
                try:
                    card.serve(ready, _receive(ready))
                except ConnectionError:
                    ranks.remove(ready)


def _receive(rank):
    message = rank.recv(_REQUEST.size, socket.MSG_WAITALL)
    if len(message) < _REQUEST.size:
        raise ConnectionError
    return message


if __name__ == "__main__":
    main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))

"""Observes the TCP sockets on which processes listen."""

import ipaddress
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

_LISTEN = "0A"


def own_listeners():
    """The address of each socket on which this process listens."""
    sockets = dict(_sockets())
    return {one: sockets[one] for one in _open(os.getpid()) if one in sockets}


class Listeners:
    """Collects the addresses of the child processes that start inside it, and of theirs."""

    def __init__(self, but_not=None):
        """It leaves out a process that has `but_not` among its arguments."""
        self.addresses, self._but_not = set(), but_not
        self._done, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def __enter__(self):
        self._earlier = set(_family(os.getpid()))
        self._inherited = own_listeners()  # A child holds these between fork and exec.
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(0.05):
            sockets = {one: at for one, at in _sockets() if one not in self._inherited}
            for pid in set(_family(os.getpid())) - self._earlier:
                with suppress(OSError):
                    command = Path(f"/proc/{pid}/cmdline").read_text()  # Empty while it exits.
                    if command and self._but_not not in command.split("\0"):
                        self.addresses |= {sockets[one] for one in _open(pid) if one in sockets}


def _open(pid):
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


def _sockets():
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == _LISTEN:
                digits = local.partition(":")[0]  # 32-bit words in the machine's byte order.
                words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
                address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                yield f"socket:[{inode}]", str(address)


def _family(root):
    children = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    family = [root]
    for pid in family:
        family += children.get(pid, [])
    return family

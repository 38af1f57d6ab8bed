"""Winds the monitors up when the process ends, or the store that it hosts."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from . import mailbox, processes

if TYPE_CHECKING:
    from .monitor import Monitor

_JOIN_SECONDS = 1.0

monitors: set["Monitor"] = set()  # Until their threads have ended.
_hosted: "weakref.WeakKeyDictionary[dist.ProcessGroup, weakref.finalize[Any, Any]]"
_hosted = weakref.WeakKeyDictionary()
_hooked_pid = 0


def enlist(monitor: "Monitor") -> None:
    global _hooked_pid
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        monitors.clear()  # Those of a process that this one was forked from.
        atexit.register(_at_exit)
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)  # Its children skip atexit.
    monitors.add(monitor)


def mind_store(group: dist.ProcessGroup) -> None:
    """If this process hosts the group's store, it dismisses all listeners before that ends."""
    root, owner = mailbox.root_of(group.get_group_store()), group
    if not isinstance(root, dist.TCPStore):
        return
    world = dist.group.WORLD if dist.is_initialized() else None
    if (
        world is not None
        and getattr(mailbox.root_of(world.get_group_store()), "port", 0) == root.port
    ):
        owner = world
    if owner.rank() == 0 and owner not in _hosted and processes.listens_on(root.port):
        _hosted[owner] = weakref.finalize(owner, _end_store, root, os.getpid())
        _hosted[owner].atexit = False


def exception_in_flight() -> BaseException | None:
    """One that is unwinding the stack, or that has ended the program."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) and not error.code else error


def _end_store(root: Any, pid: int) -> None:
    if pid == os.getpid():
        mailbox.dismiss_listeners(root)
        _join_closed()  # They hold the store, whose port the next process group may want.


def _at_exit() -> None:
    if _hooked_pid != os.getpid():
        return
    for monitor in list(monitors):
        monitor.close("has exited", is_exit=True)
    _join_closed()  # A thread that is inside torch while Python finalizes can crash the process.
    for finalizer in list(_hosted.values()):
        finalizer()


def _join_closed() -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    for monitor in list(monitors):
        if monitor.is_closed and monitor.watcher is not threading.current_thread():
            monitor.watcher.join(max(deadline - time.monotonic(), 0))

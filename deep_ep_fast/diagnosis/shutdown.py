"""Stops the monitors' threads before the process ends, or the store that it hosts."""

import atexit
import multiprocessing.util
import os
import threading
import time
import weakref
from typing import Any

import torch.distributed as dist

from . import processes
from .monitor import monitors
from .store_rpc import root_of, stop_listeners

_JOIN_SECONDS = 1.0
_KERNEL_SECONDS = 2.0

_hosted = weakref.WeakKeyDictionary[dist.ProcessGroup, "weakref.finalize[Any, Any]"]()
_hooked_pid = 0


def install_exit_hooks() -> None:
    """Call this before building a `Monitor`. It acts once in each process."""
    global _hooked_pid
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        monitors.clear()  # After a fork, these are the parent's.
        atexit.register(_at_exit)
        # The processes that multiprocessing starts skip atexit.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def install_store_hook(group: dist.ProcessGroup, store: dist.Store) -> None:
    """If this process hosts the store, it will stop all ranks' listeners before the store ends."""
    root = root_of(store)
    if not isinstance(root, dist.TCPStore):
        return
    owner, world = group, dist.group.WORLD if dist.is_initialized() else None
    if world is not None and getattr(root_of(world.get_group_store()), "port", 0) == root.port:
        owner = world
    if owner.rank() == 0 and owner not in _hosted and processes.listens_on(root.port):
        _hosted[owner] = weakref.finalize(owner, _before_store_ends, root, os.getpid())
        _hosted[owner].atexit = False


def _before_store_ends(root: Any, pid: int) -> None:
    if pid == os.getpid():
        stop_listeners(root)
        _join_closed()  # Their threads hold the store, whose port the next process group may want.


def _at_exit() -> None:
    if _hooked_pid != os.getpid():
        return
    deadline = time.monotonic() + _KERNEL_SECONDS
    for monitor in list(monitors):
        # A call returns before its kernel has run, and peers that come a moment later need it.
        kernels = None if monitor.is_closed else monitor.rank_state.kernel_status
        is_idle = kernels is None or kernels.await_idle(max(deadline - time.monotonic(), 0))
        monitor.close("has exited", is_exit=True)
        # Ending the wait tells the peers at once, unless they would rather mask this rank. Under
        # MPS, a process that ends in mid-kernel would also break the contexts of all others.
        if kernels is not None and not is_idle and not monitor.masks:
            kernels.end_waits()
            kernels.await_idle(_JOIN_SECONDS)
    _join_closed()  # A thread that is inside torch while Python finalizes can crash the process.
    for finalizer in list(_hosted.values()):
        finalizer()


def _join_closed() -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    for monitor in list(monitors):
        if monitor.is_closed and monitor.watcher is not threading.current_thread():
            monitor.watcher.join(max(deadline - time.monotonic(), 0))

"""Who this process is, what its threads are doing, and how its neighbours on the host are."""

import gc
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from ..cuda import _native
from .records import Identity

_STACK_FRAMES = 10
_STATE_FIELD, _START_FIELD = 0, 19  # In /proc/PID/stat, after the command.
_LISTENING = "0A"  # In /proc/net/tcp.

_collector_lock = threading.RLock()


class Condition(Enum):
    """The state of a rank's process, as far as another process can tell, in a report's words."""

    RESPONSIVE = "answers"
    DEAD = "is dead"
    STOPPED = "is stopped, by a signal or a debugger"
    UNRESPONSIVE = "is alive, but does not answer: it may be in native code that holds the GIL"
    ENDED_FIRST = "had died or stopped while the others still waited"
    UNKNOWN = "does not answer: it is dead, stopped or out of reach"

    @property
    def is_gone(self) -> bool:
        return self in (Condition.DEAD, Condition.STOPPED)


def host_identity() -> str:
    """Equal for processes that share a loopback interface. A container may have its own."""
    return _namespace("net")


def gpu_uuid() -> str:
    """The UUID of the current GPU, or "" if that cannot be had."""
    with suppress(RuntimeError):  # Start-up or doctor will say what is wrong with it.
        if torch.cuda.is_available():
            return _native.device_uuid(torch.cuda.current_device())
    return ""


def identify(rank: int, uses_gpu: bool) -> Identity:
    stat = _stat(os.getpid())
    return Identity(
        rank,
        _global_rank(),
        socket.gethostname(),
        _gpu() if uses_gpu or torch.cuda.is_initialized() else None,
        os.getpid(),
        _namespace("pid"),
        stat[_START_FIELD] if stat else "",
    )


def is_neighbour(other: Identity) -> bool:
    """Whether that process can be seen in this one's /proc."""
    return bool(other.started) and other.pid_space == _namespace("pid")


def condition_of(silent: Identity) -> Condition:
    """Looks up a rank that has not answered, so a running process counts as unresponsive."""
    if not is_neighbour(silent):
        return Condition.UNKNOWN
    stat = _stat(silent.pid)
    if not stat or stat[_START_FIELD] != silent.started or stat[_STATE_FIELD] in "ZX":
        return Condition.DEAD
    return Condition.STOPPED if stat[_STATE_FIELD] in "Tt" else Condition.UNRESPONSIVE


def listens_on(port: int) -> bool:
    sockets = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, address, _, state, *_, inode = line.split()[:10]
                if state == _LISTENING and address.endswith(f":{port:04X}"):
                    sockets.add(f"socket:[{inode}]")
    for descriptor in Path("/proc/self/fd").glob("*") if sockets else ():
        with suppress(OSError):
            if os.readlink(descriptor) in sockets:
                return True
    return False


def stack_at(error: BaseException) -> list[str]:
    """The innermost frames of the place that raised the error, outermost first."""
    frames = list(traceback.walk_tb(error.__traceback__))[-_STACK_FRAMES:]
    return [_name_frame(frame, line) for frame, line in frames]


@contextmanager
def innermost_frame(thread: int) -> Iterator[FrameType | None]:
    """The thread's current frame, or the main thread's if `thread` has ended."""
    with ExitStack() as on_leaving:
        # Python 3.11 may collect garbage while it makes a frame object for another thread. It can
        # then deadlock (CPython gh-106883). A finalizer could also let that thread end the frame.
        if sys.version_info[:2] == (3, 11):
            on_leaving.enter_context(_collector_lock)
            if gc.isenabled():
                on_leaving.callback(gc.enable)
                gc.disable()
        frames = sys._current_frames()
        # The dict holds this very frame. That cycle would keep other threads' tensors alive.
        on_leaving.callback(frames.clear)
        yield frames.get(thread) or frames.get(threading.main_thread().ident or 0)


def stack_of(thread: int) -> list[str]:
    """The thread's innermost frames, outermost first. The caller's omit this library's own."""
    lines: list[str] = []
    with innermost_frame(thread) as frame:
        if thread == threading.get_ident():  # That frame is a paused generator's, with no caller.
            frame = sys._getframe()
            while frame is not None and str(frame.f_globals.get("__name__")).startswith("deep_ep_"):
                frame = frame.f_back
        while frame is not None and len(lines) < _STACK_FRAMES:
            lines.insert(0, _name_frame(frame, frame.f_lineno))
            frame = frame.f_back
    return lines


def _name_frame(frame: FrameType, line: int) -> str:
    return f'File "{frame.f_code.co_filename[-200:]}", line {line}, in {frame.f_code.co_name}'


def _stat(pid: int) -> list[str]:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return []


def _namespace(kind: str) -> str:
    """The boot id tells apart machines that bear one name, as cloned images do."""
    boot_id = namespace = ""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError):
        namespace = os.readlink(f"/proc/self/ns/{kind}")
    return f"{socket.gethostname()} {boot_id} {namespace}"


def _global_rank() -> int | None:
    if dist.is_initialized():
        return dist.get_rank()
    named = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "")
    return int(named) if named.isdecimal() else None


def _gpu() -> str | None:
    """Names the current GPU by index and by UUID, since indices differ between processes."""
    with suppress(RuntimeError, AssertionError):  # Start-up will say what is wrong with it.
        if torch.cuda.is_available():
            index = torch.cuda.current_device()
            return f"cuda:{index} GPU-{str(torch.cuda.get_device_properties(index).uuid)[:8]}"
    return None

"""Moves rows between ranks through the process group's own all-to-all."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import EPError
from .rollcall import STORE_SECONDS
from .tensors import as_bytes
from .waiting import Overdue, wait_until, within

# When gloo's own deadline passes, it closes the caller's group.
_GROUP_GRACE = timedelta(days=1)
_STORE_VALUE_BYTES = 4 << 20  # TCPStore takes up to 8 MiB.

Transfer = tuple[Tensor, Tensor]  # The rows that leave, and the tensor whose front they fill.


class WireBroken(Exception):
    """A transfer that all ranks had agreed on did not finish."""


class Wire:
    """A rank that has agreed to a step issues all of its transfers before it waits for any.

    So the caller's group stays in step after a timeout: they end when the late rank gets to them.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)  # Our resources end with the group, not the reverse.
        self._device = _wire_device(group)

    def all_to_all(
        self,
        transfers: Sequence[Transfer],
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        timeout: float,
        meanwhile: Callable[[float], None],
    ) -> None:
        group = self._group()
        if group is None:
            raise EPError("the buffer's process group was destroyed.")
        legs = []
        for sent, into in transfers:
            source, target = as_bytes(sent).to(self._device), as_bytes(into)[: sum(recv_counts)]
            is_direct = target.device == self._device
            landing = target if is_direct else torch.empty_like(target, device=self._device)
            if source.shape[1] > 0:
                legs.append((source, landing, target))
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=timeout) + _GROUP_GRACE
        try:
            works = [
                group.alltoall_base(landing, source, list(recv_counts), list(send_counts), options)
                for source, landing, _ in legs
            ]
            if not wait_until(lambda: _have_ended(works), timeout, meanwhile):
                raise WireBroken(f"no end after {timeout:g} s")
        except (RuntimeError, WireBroken) as error:
            # A group's destructor waits for its transfers, and nothing may block at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group._get_backend(self._device)))
            raise WireBroken(str(error)) from error
        for _, landing, target in legs:
            if landing is not target:
                target.copy_(landing)


class StoreWire:
    """The same through the group's store, for calls that not all of its ranks make. Slow."""

    def __init__(self, store: dist.Store, name: str, rank: int) -> None:
        self._store, self._name, self._rank = store, name, rank
        self._steps = 0

    def all_to_all(
        self,
        transfers: Sequence[Transfer],
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        timeout: float,
        meanwhile: Callable[[float], None],
    ) -> None:
        self._steps += 1
        store, cancel = self._store, threading.Event()
        leaving: dict[str, Tensor] = {}
        arriving: dict[str, Tensor] = {}
        for field, (sent, into) in enumerate(transfers):
            for peer, rows in enumerate(as_bytes(sent).cpu().split(list(send_counts))):
                leaving.update(self._pieces(field, self._rank, peer, rows))
            for peer, rows in enumerate(as_bytes(into).split(list(recv_counts))):
                arriving.update(self._pieces(field, peer, self._rank, rows))

        def take(key: str) -> bytes:
            if not wait_until(lambda: cancel.is_set() or store.check([key]), timeout, meanwhile):
                raise WireBroken(f"no end after {timeout:g} s")
            data = b"" if cancel.is_set() else store.get(key)
            store.delete_key(key)
            return data

        bounded = partial(within, timeout + STORE_SECONDS, cancel=cancel)
        try:
            for key, piece in leaving.items():
                value: Any = piece.numpy().tobytes()
                bounded(partial(store.set, key, value))
            for key, piece in arriving.items():
                data = bytearray(bounded(partial(take, key)))
                piece.copy_(torch.frombuffer(data, dtype=torch.uint8))
        except (dist.DistError, Overdue) as error:
            raise WireBroken(str(error)) from error

    def _pieces(
        self, field: int, source: int, target: int, rows: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        for start in range(0, rows.numel(), _STORE_VALUE_BYTES):
            key = f"{self._name}/rows/{self._steps}/{field}/{source}/{target}/{start}"
            yield key, rows.view(-1)[start : start + _STORE_VALUE_BYTES]


def _have_ended(works: list[dist.Work]) -> bool:
    """Takes the ended ones out, and raises what they failed with."""
    while works and works[0].is_completed():
        works.pop(0).wait()
    return not works


def _wire_device(group: dist.ProcessGroup) -> torch.device:
    """Chosen by the group and not by the tensors, so that all ranks use the same transport."""
    gpu = torch.device("cuda")
    has_gpu = gpu in group._device_types and torch.cuda.is_available()
    if has_gpu and not isinstance(group._get_backend(gpu), dist.ProcessGroupGloo):
        return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")

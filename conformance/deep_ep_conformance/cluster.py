"""A pool whose ranks are started by the processes of a launcher, such as torchrun or srun.

A launcher ends the job when one of its processes dies. So each only supervises a rank process of
its own, which it replaces when the pool starts anew. The launcher's rank 0 also runs the pool.
"""

import json
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener
from typing import Any

import torch.distributed as dist

from deep_ep_reference import loopback
from deep_ep_reference.waiting import Overdue, wait_until, within

from .messages import JsonChannel
from .pool import START_SECONDS, RankFailure, RankPool, Seat, end_processes, process_context, serve

_LEAVING_SECONDS = 30
_RANK_DIGITS = 10


class LaunchedPool(RankPool):
    """A pool that reaches its ranks through sockets. It runs only the functions in `messages`."""

    def __init__(self, size: int, device: str, launcher_store: dist.Store, host: str) -> None:
        super().__init__(size, device)
        self._orders, self._host, self._generation = launcher_store, host, 0

    def close(self) -> None:
        super().close()
        self._orders.set(f"{self._generation}/end", "")

    def dismiss(self) -> None:
        """Tell the supervisors to exit, and wait, since this process may host their store."""
        self.close()
        self._order(None)
        wait_until(lambda: self._orders.add("left", 0) == self.size, _LEAVING_SECONDS)

    def _launch(self) -> None:
        if self._host == loopback.ADDRESS:
            self._store, address = loopback.start_store(), loopback.ADDRESS
        else:  # On its own host, rank 0's name may resolve to loopback.
            self._store = dist.TCPStore(self._host, 0, is_master=True, wait_for_workers=False)
            address = ""
        with Listener((address, 0), backlog=self.size) as listener:
            self._order([listener.address[1], self._store.port])

            def accept_all() -> list[JsonChannel]:
                connections = [listener.accept() for _ in range(self.size)]
                by_rank = {int(one.recv_bytes(_RANK_DIGITS)): one for one in connections}
                return [JsonChannel(by_rank[rank]) for rank in range(self.size)]

            try:
                self._channels = [*within(START_SECONDS, accept_all)]
            except (Overdue, OSError, EOFError, ValueError, KeyError) as error:
                raise RankFailure(f"not all ranks have reached {self._host}: {error!r}") from None

    def _order(self, order: list[Any] | None) -> None:
        self._generation += 1
        self._orders.set(str(self._generation), json.dumps(order))


@contextmanager
def launched_pool(
    store: dist.Store, seat: Seat, module: str | None = None
) -> Iterator[RankPool | None]:
    """All of the launcher's processes call this. Rank 0 gets the pool; the rest wait and get None.

    With `module`, this process's rank refuses to import any other.
    """
    store = dist.PrefixStore("deep_ep_conformance", store)
    if seat.process != 0:
        _supervise(store, seat, module)
        yield None
        return
    threading.Thread(target=_supervise, args=(store, seat, module), daemon=True).start()
    pool = LaunchedPool(seat.size, seat.device_type, store, seat.host)
    try:
        yield pool
    finally:
        pool.dismiss()


def _supervise(store: dist.Store, seat: Seat, module: str | None) -> None:
    def await_key(key: str) -> str:
        wait_until(lambda: store.check([key]), math.inf)  # It raises once the store is gone.
        return store.get(key).decode()

    generation = 1
    while order := json.loads(await_key(str(generation))):
        port, store_port = map(int, order)
        own_seat = seat._replace(port=store_port, environment=dict(os.environ))
        process = process_context().Process(
            target=_connect_and_serve, args=(port, own_seat, module), daemon=True
        )
        process.start()
        try:
            await_key(f"{generation}/end")
        finally:
            end_processes([process])
        generation += 1
    store.add("left", 1)


def _connect_and_serve(port: int, seat: Seat, module: str | None) -> None:
    connection = Client((seat.host, port))
    connection.send_bytes(str(seat.process).encode())
    serve(JsonChannel(connection, module), seat)

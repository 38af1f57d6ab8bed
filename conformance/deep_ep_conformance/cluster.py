"""A pool whose ranks are started by the processes of a launcher, such as torchrun or srun.

A launcher ends the job when one of its processes dies. So each only supervises a rank process of
its own, which it replaces when the pool starts anew. The launcher's rank 0 also runs the pool.
"""

import json
import math
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch.distributed as dist

from deep_ep_reference.waiting import Overdue, wait_until, within

from .pool import START_SECONDS, RankFailure, RankPool, Seat, end_processes, process_context, serve

_LEAVING_SECONDS = 30


class LaunchedPool(RankPool):
    def __init__(self, size: int, device: str, launcher_store: dist.Store, host: str) -> None:
        super().__init__(size, device)
        self._orders, self._host, self._generation = launcher_store, host, 0

    def close(self) -> None:
        super().close()
        self._orders.set(f"{self._generation}/end", "")

    def dismiss(self) -> None:
        """The supervisors leave. The store may be this process's, so it waits for them."""
        self.close()
        self._order(None)
        wait_until(lambda: self._orders.add("left", 0) == self.size, _LEAVING_SECONDS)

    def _launch(self) -> None:
        self._store = dist.TCPStore(self._host, 0, is_master=True, wait_for_workers=False)
        key = secrets.token_hex()
        with Listener(("", 0), backlog=self.size, authkey=key.encode()) as listener:
            self._order([listener.address[1], self._store.port, key])

            def accept_all() -> dict[int, Any]:
                connections = [listener.accept() for _ in range(self.size)]
                return {connection.recv(): connection for connection in connections}

            try:
                by_rank = within(START_SECONDS, accept_all)
            except (Overdue, OSError, EOFError) as error:
                raise RankFailure(f"not all ranks have reached {self._host}: {error}") from None
        self._connections = [by_rank[rank] for rank in range(self.size)]

    def _order(self, order: list[Any] | None) -> None:
        self._generation += 1
        self._orders.set(str(self._generation), json.dumps(order))


@contextmanager
def launched_pool(store: dist.Store, seat: Seat) -> Iterator[RankPool | None]:
    """On each of the launcher's processes. All but rank 0 get None, once rank 0 has finished."""
    store = dist.PrefixStore("deep_ep_conformance", store)
    if seat.process != 0:
        _supervise(store, seat)
        yield None
        return
    threading.Thread(target=_supervise, args=(store, seat), daemon=True).start()
    pool = LaunchedPool(seat.size, seat.device_type, store, seat.host)
    try:
        yield pool
    finally:
        pool.dismiss()


def _supervise(store: dist.Store, seat: Seat) -> None:
    def await_key(key: str) -> str:
        wait_until(lambda: store.check([key]), math.inf)  # It raises once the store is gone.
        return store.get(key).decode()

    generation = 1
    while order := json.loads(await_key(str(generation))):
        port, store_port, key = order
        own_seat = seat._replace(port=store_port, environment=dict(os.environ))
        process = process_context().Process(target=_report, args=(port, key, own_seat), daemon=True)
        process.start()
        try:
            await_key(f"{generation}/end")
        finally:
            end_processes([process])
        generation += 1
    store.add("left", 1)


def _report(port: int, key: str, seat: Seat) -> None:
    connection: Connection = Client((seat.host, port), authkey=key.encode())
    connection.send(seat.process)
    serve(connection, seat)

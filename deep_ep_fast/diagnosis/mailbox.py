"""How ranks question each other through the group's store, which works when collectives do not.

While all is well nothing is sent: each rank's listener sleeps on a key of its own, its *bell*.
"""

import json
import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from deep_ep_reference.waiting import wait_until

from .records import Testimony

_ASK, _GOODBYE = "ask", "goodbye"
_FOREVER = timedelta(days=20)  # Torch counts milliseconds in 32 bits.
_POLL_SECONDS = 0.25
_FAREWELL_SECONDS = 0.5
_LAST_WORD = 1 << 62


class Mailbox:
    """Its methods may block for as long as the store does, and raise its errors."""

    def __init__(
        self, store: dist.Store, name: str, rank: int, size: int, testify: Callable[[], Testimony]
    ) -> None:
        self._shared, self._name, self._rank, self._size = store, name, rank, size
        self._testify = testify
        self._can_block = isinstance(_root_of(store), dist.TCPStore)
        self._closing = threading.Event()
        self._turn = threading.Lock()
        self._is_listening = True
        self.is_lost = False
        self.listener = threading.Thread(
            target=self._listen, name="deep-ep-fast listener", daemon=True
        )
        self.listener.start()

    def connect(self) -> Any:
        """A connection of its own, since a thread that waits in the store blocks all its others."""
        shared: Any = self._shared
        return shared.clone() if self._can_block else shared

    def inquire(
        self, store: Any, seconds: float, is_hopeless: Callable[[int], bool]
    ) -> dict[int, Testimony]:
        """The answers that come in time. It does not wait for ranks that cannot give one."""
        inquiry = store.add(self._key("inquiries"), 1)
        pending = set(range(self._size)) - {self._rank}
        self._ring(store, pending, _ASK)
        answers: dict[int, Testimony] = {}

        def collect() -> bool:
            for rank in sorted(pending):
                hopeless, key = is_hopeless(rank), self._key("answer", rank)
                if store.check([key]):
                    answered, told = json.loads(store.get(key))
                    if answered >= inquiry:
                        answers[rank] = Testimony.from_json(told)
                if hopeless or rank in answers:
                    pending.remove(rank)
            return not pending

        wait_until(collect, seconds)
        return answers

    def agree_on(self, store: Any, incident: str, write: Callable[[], str], seconds: float) -> str:
        """The first rank to get here writes for all. Empty if that takes too long."""
        key = self._key("report", incident)
        if store.add(self._key("reporters", incident), 1) == 1:
            return str(store.compare_set(key, "", write()).decode())
        return (
            str(store.get(key).decode()) if wait_until(lambda: store.check([key]), seconds) else ""
        )

    def leave(self, farewell: Testimony) -> None:
        """Ends the listener, and leaves an answer to all later questions."""
        store = self._shared
        with self._turn, suppress(RuntimeError):
            self._closing.set()
            if not self._is_listening:
                return
            store.set(self._key("answer", self._rank), json.dumps([_LAST_WORD, vars(farewell)]))
            if not self._can_block:
                return
            # Torch prints a backtrace for each listener that outlives the store.
            may_host = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            self._ring(store, range(self._size) if may_host else [self._rank], _GOODBYE)
            if may_host:
                gone = self._key("gone")
                wait_until(lambda: store.add(gone, 0) >= self._size - 1, _FAREWELL_SECONDS)

    def _listen(self) -> None:
        try:
            store, bell = self.connect(), self._key("bell", self._rank)
            while self._await_bell(store, bell) and store.get(bell).decode() == _ASK:
                store.delete_key(bell)
                inquiry = store.add(self._key("inquiries"), 0)
                answer = json.dumps([inquiry, vars(self._testify())])
                with self._turn:
                    if self._closing.is_set():
                        break
                    store.set(self._key("answer", self._rank), answer)
            with self._turn:
                self._is_listening = False
                if self._can_block and self._rank != 0:
                    store.add(self._key("gone"), 1)
        except RuntimeError:
            self._is_listening, self.is_lost = False, True

    def _await_bell(self, store: Any, bell: str) -> bool:
        if not self._can_block:
            while not self._closing.wait(_POLL_SECONDS):
                if store.check([bell]):
                    return True
            return False
        while True:
            with suppress(dist.DistStoreError):  # The wait ran out.
                store.wait([bell], _FOREVER)
                return True

    def _ring(self, store: Any, ranks: Collection[int], word: str) -> None:
        if ranks:
            store.multi_set([self._key("bell", rank) for rank in ranks], [word] * len(ranks))

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, (self._name, *parts)))


def _root_of(store: Any) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    root: dist.Store = store
    return root

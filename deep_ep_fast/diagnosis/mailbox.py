"""How ranks question each other through the group's store, which works when collectives do not.

While all is well nothing is sent: each rank's listener sleeps on a key of its own, its *bell*.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from deep_ep_reference.waiting import wait_until

from .records import Testimony

_ASK, _GOODBYE = "ask", "goodbye"
_BELLS, _GONE = "deep_ep_fast/bells", "deep_ep_fast/listeners gone"  # Of all groups.
_FOREVER = timedelta(days=20)  # Torch counts milliseconds in 32 bits.
_POLL_SECONDS = 0.25
_GOODBYE_SECONDS = 0.5
_LAST_WORD = 1 << 62


def root_of(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def dismiss_listeners(root: Any) -> None:
    """For the host of a store, before it ends. Torch prints a backtrace for each that stays."""
    with suppress(RuntimeError):
        bells = root.get(_BELLS).decode().split() if root.check([_BELLS]) else []
        _ring(root, bells, _GOODBYE)
        wait_until(lambda: root.add(_GONE, 0) >= len(bells), _GOODBYE_SECONDS)


class Mailbox:
    """Its methods may block for as long as the store does, and raise its errors."""

    def __init__(
        self, store: dist.Store, token: str, rank: int, size: int, testify: Callable[[], Testimony]
    ) -> None:
        self._shared, self._token, self._rank, self._size = root_of(store), token, rank, size
        self._can_block = isinstance(self._shared, dist.TCPStore)
        self._closing = threading.Event()
        self._turn = threading.Lock()
        self._is_listening = True
        self.is_lost = False
        self.listener = threading.Thread(
            target=self._listen, args=(testify,), name="deep-ep-fast listener", daemon=True
        )
        self.listener.start()

    def connect(self) -> Any:
        """A connection of its own, since a thread that waits in the store blocks all its others."""
        return self._shared.clone() if self._can_block else self._shared

    def inquire(
        self, store: Any, seconds: float, is_hopeless: Callable[[int], bool]
    ) -> dict[int, Testimony]:
        """The answers that come in time. It does not wait for ranks that cannot give one."""
        inquiry = store.add(self._key("inquiries"), 1)
        pending = set(range(self._size)) - {self._rank}
        _ring(store, [self._key("bell", rank) for rank in pending], _ASK)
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
        is_written = wait_until(lambda: store.check([key]), seconds)
        return str(store.get(key).decode()) if is_written else ""

    def leave(self, farewell: Testimony) -> None:
        """Ends the listener, and leaves an answer to all later questions."""
        with self._turn, suppress(RuntimeError):
            self._closing.set()
            if self._is_listening:
                answer = json.dumps([_LAST_WORD, vars(farewell)])
                self._shared.set(self._key("answer", self._rank), answer)
                self._shared.set(self._key("bell", self._rank), _GOODBYE)

    def _listen(self, testify: Callable[[], Testimony]) -> None:
        try:
            store, bell = self.connect(), self._key("bell", self._rank)
            if self._can_block:
                store.append(_BELLS, f"{bell} ")
            while self._await_bell(store, bell) and store.get(bell).decode() == _ASK:
                store.delete_key(bell)
                inquiry = store.add(self._key("inquiries"), 0)
                answer = json.dumps([inquiry, vars(testify())])
                with self._turn:
                    if self._closing.is_set():
                        break
                    store.set(self._key("answer", self._rank), answer)
            with self._turn:
                self._is_listening = False
                if self._can_block:
                    store.add(_GONE, 1)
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

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("deep_ep_fast", self._token, *parts)))


def _ring(store: Any, bells: list[str], word: str) -> None:
    if bells:
        store.multi_set(bells, [word] * len(bells))

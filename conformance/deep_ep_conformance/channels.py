"""The link between a pool and one of its rank processes."""

import io
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch


class BadMessage(Exception):
    """A message that the receiver refuses."""


class Channel(Protocol):
    def send(self, message: Any) -> None: ...

    def receive(self) -> Any:
        """Raises `EOFError` or `OSError` if the other end is gone."""

    def fileno(self) -> int:
        """Becomes readable when a message arrives."""

    def close(self) -> None: ...


class PipeChannel:
    """Carries pickles. That is safe since only a parent and its child hold the pipes."""

    def __init__(self, reader: Connection, writer: Connection) -> None:
        self._reader, self._writer = reader, writer

    @staticmethod
    def pair() -> tuple["PipeChannel", "PipeChannel"]:
        # A duplex `Pipe` would be a pair of sockets.
        (our_reader, their_writer), (their_reader, our_writer) = (
            multiprocessing.Pipe(duplex=False) for _ in range(2)
        )
        return PipeChannel(our_reader, our_writer), PipeChannel(their_reader, their_writer)

    def send(self, message: Any) -> None:
        # `Connection.send` would hand tensors over through a listening socket.
        saved = io.BytesIO()
        torch.save(message, saved)
        self._writer.send_bytes(saved.getvalue())

    def receive(self) -> Any:
        return torch.load(io.BytesIO(self._reader.recv_bytes()), weights_only=False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

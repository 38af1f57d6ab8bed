"""Jobs and replies as JSON, for ranks that a pool reaches through a socket.

A message can name only the functions and types that are listed here.
"""

import base64
import json
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from .buffers import Target
from .cases import Case
from .channels import BadMessage
from .pool import DestroyGroups, Job
from .properties import compare_on_rank, play_on_rank
from .results import bits_of
from .suite.mistakes import make_mistake
from .suite.survey import look_around

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (look_around, play_on_rank, compare_on_rank, make_mistake)
}
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}


class JsonChannel:
    def __init__(self, connection: Connection, module: str | None = None) -> None:
        """With `module`, jobs for any other module are refused, since a job imports its module."""
        self._connection, self._module = connection, module

    def send(self, message: Any) -> None:
        self._connection.send_bytes(json.dumps(_encode(message)).encode())

    def receive(self) -> Any:
        data = self._connection.recv_bytes()
        try:
            message = json.loads(data, object_hook=_decode)
            if isinstance(message, Job):
                self._check(message)
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise BadMessage(f"a message is refused: {type(error).__name__}: {error}") from None
        return message

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def _check(self, job: Job) -> None:
        subject = job.arguments[0]
        target = subject if isinstance(subject, Target) else Target(subject)
        if self._module not in (None, target.module):
            raise ValueError(f"this rank tests {self._module}, not {target.module}")
        if target.variables:
            raise ValueError("a job may not set environment variables")


def _encode(value: Any) -> Any:
    """What JSON lacks becomes `{kind: content}`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return value.item()
        case list():
            return [_encode(item) for item in value]
        case Job() if value.function in _FUNCTIONS.values():
            return {"job": [value.function.__name__, *map(_encode, value[1:])]}
        case DestroyGroups():
            return {"destroy_groups": _encode(value.keep)}
        case tuple():
            return {"tuple": _encode(list(value))}
        case set():
            return {"set": _encode(list(value))}
        case dict():
            return {"dict": [_encode(list(item)) for item in value.items()]}
        case Target():
            return {"target": value.to_json()}
        case Case():
            return {"case": value.to_json()}
        case torch.Tensor():
            bits = bits_of(value).cpu().numpy().tobytes()
            return {"tensor": [str(value.dtype), value.shape, base64.b64encode(bits).decode()]}
    raise TypeError(f"{value!r} cannot be sent between the ranks of a launcher.")


def _decode(encoded: dict[str, Any]) -> Any:
    ((kind, content),) = encoded.items()
    return _DECODERS[kind](content)


def _tensor(dtype: str, shape: list[int], text: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=_DTYPES[dtype])
    bits = bits_of(tensor).numpy()
    bits[...] = np.frombuffer(base64.b64decode(text), bits.dtype).reshape(shape)
    return tensor


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "job": lambda content: Job(_FUNCTIONS[content[0]], *content[1:]),
    "destroy_groups": DestroyGroups,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "target": lambda text: Target(**json.loads(text)),
    "case": Case.from_json,
    "tensor": lambda content: _tensor(*content),
}

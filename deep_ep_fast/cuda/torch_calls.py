"""Torch's own bindings for streams, pools and new tensors, in one place.

Their public wrappers take microseconds each, which is more than a call has. A torch without
CUDA lacks most of them, and never gets to use them.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference.tensors import Fields

StreamId = tuple[int, int, int]  # As torch names a stream: its id, its device, the device's type.
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
RowShape = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # A row's shape; strides; the type.

_bindings: Any = torch._C


def _binding(name: str) -> Any:
    return getattr(_bindings, name, None)


current_device = _binding("_cuda_getDevice")
exchange_device = _binding("_cuda_exchangeDevice")
restore_device = _binding("_cuda_maybeExchangeDevice")  # It makes no context there.
is_capturing = _binding("_cuda_isCurrentStreamCapturing")
current_raw_stream = _binding("_cuda_getCurrentRawStream")
current_stream = _binding("_cuda_getCurrentStream")
set_stream = _binding("_cuda_setStream")
begin_pool = _binding("_cuda_beginAllocateCurrentThreadToPool")
end_pool = _binding("_cuda_endAllocateToPool")
release_pool = _binding("_cuda_releasePool")
use_count = _bindings._storage_Use_Count
is_deterministic = _bindings._get_deterministic_algorithms
# Hides what depends on earlier calls from dispatch modes. Selective recompute demands the same ops.
unseen = _bindings._DisableTorchDispatch
# How torch.compile allocates: on the current device, unseen, and not filled in deterministic mode.
empty: Empty = _bindings._dynamo.guards._empty_strided_cuda


def id_of(stream: torch.cuda.Stream) -> StreamId:
    return stream.stream_id, stream.device_index, stream.device_type


@lru_cache(256)
def stream_of(stream: StreamId) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])


def record_stream(tensors: Iterable[object], stream: StreamId) -> None:
    """Passes over whatever is no CUDA tensor."""
    user = stream_of(stream)
    with unseen():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.is_cuda and tensor.layout is torch.strided:
                tensor.record_stream(user)


def fill(tensor: Tensor) -> Tensor:
    """As `torch.empty` does in deterministic mode, which it cannot for every one-byte type."""
    with unseen():
        is_byte = tensor.element_size() == 1 and tensor.dtype is not torch.bool
        values = tensor.view(torch.uint8) if is_byte else tensor
        values.copy_(values.new_empty(()))
    return tensor


def allocator() -> Empty:
    return _filled_empty if is_deterministic() else empty


def _filled_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return fill(empty(shape, strides, dtype))


def row_shapes(types: Fields) -> list[RowShape | None]:
    """For `allocate`."""
    return [
        kind and (tuple(kind.shape), (*(max(size, 1) for size in kind.shape), 1), kind.dtype)
        for kind in types
    ]


def allocate(new: Empty, num_rows: int, shapes: Iterable[RowShape | None]) -> list[Any]:
    """A contiguous tensor for each shape, and None for None."""
    return [shape and new((num_rows, *shape[0]), shape[1], shape[2]) for shape in shapes]

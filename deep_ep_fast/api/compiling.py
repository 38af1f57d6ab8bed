"""Keeps `torch.compile` out of the library, whose frames it would trace for each batch size."""

import inspect
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def outside_compiled_code(cls: _Class) -> _Class:
    """As `torch.compiler.disable` on each method, but without its import and its microseconds."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for member in vars(cls).values():
        if inspect.isfunction(method := getattr(member, "__func__", member)):
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
            vars(method).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="deep-ep-fast")
    return cls

"""Repeats of a low-latency call on the fast path, in less host time than the full path takes.

For anything new, unusual or wrong these return None, having done nothing. The call then takes the
full path, which converts what it can and tells the peers of what it cannot.
"""

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from deep_ep_reference import Call

from ..cuda.base import KernelBackend
from ..cuda.prepared import Prepared
from ..diagnosis.journal import SITE_BITS, KnownSite
from ..diagnosis.records import State
from ..policy import Policy
from ..runtime.session import Session
from . import low_latency_checks as checks
from .events import EventOverlap
from .handle import LowLatencyHandle
from .low_latency_operation import Hook, LowLatencyOperation, defer

_UNUSUAL = (AttributeError, TypeError, RuntimeError)  # No tensor, a sparse one, or a failed check.
_MAX_REPEATS = 8192
_LAUNCHED = int(State.LAUNCHED)


def dispatch(
    session: Session,
    x: Tensor,
    topk_idx: Tensor,
    max_tokens: int,
    num_experts: int,
    cast_flags: tuple[bool, bool, bool],
    defers: bool,
    policy: Policy,
) -> tuple[Any, Tensor, LowLatencyHandle, EventOverlap, Hook | None] | None:
    with session:
        fast = session.fast
        if fast is None or not session.is_ready():
            return None
        try:
            size, index_type = x.shape, topk_idx.dtype
            kinds = (size, x.dtype), (topk_idx.shape, index_type)
            key = (kinds, x.device, topk_idx.device, max_tokens, num_experts, cast_flags, policy)
            if type(max_tokens) is not int or type(num_experts) is not int:
                return None
            prepared = fast.low_latency.repeats.get(key)
            if prepared is None and x.device == topk_idx.device == fast.device:
                num_ranks = session.topology.num_ranks
                call = checks.dispatch_call(
                    *kinds, max_tokens, num_experts, cast_flags, num_ranks, fast.name, policy
                )
                prepared = _remember(fast, key, call)
            tokens, ids = _address(x), _address(topk_idx)
        except _UNUSUAL:
            return None
        if prepared is None or (tokens | ids) % 16:
            return None

        stream, hook, pending = fast.launcher.current_stream(), None, None
        site, number = _site(session, prepared), session.journal.count + 1
        try:
            rows, scales, counts, plan, receive = prepared.dispatch(
                stream,
                number << SITE_BITS | site.index,
                tokens,
                ids,
                size[0],
                index_type.itemsize,
                None,
                defers,
            )
        except BaseException as error:
            _tell_peers(session, prepared.call, policy, error)
        if not prepared.was_captured:
            session.journal.write(number, site, size[0], _LAUNCHED)
        if receive is None:
            session.hooks.append(None)
        else:
            results = (rows, scales, counts, plan.words)
            hook = defer(session, prepared.call, receive, results, fast.device, stream)
            pending = hook.pending
    handle = LowLatencyHandle(plan, session.topology, stream, pending)
    return rows if scales is None else (rows, scales), counts, handle, EventOverlap(), hook


def combine(
    session: Session,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    handle: LowLatencyHandle,
    out: Tensor | None,
    defers: bool,
    policy: Policy,
) -> tuple[Tensor, EventOverlap, Hook | None] | None:
    with session:
        fast = session.fast
        if fast is None or not session.is_ready():
            return None
        stream, device = fast.launcher.current_stream(), fast.device
        try:
            plan, pending, index_type = handle.plan, handle.pending, topk_idx.dtype
            if not (
                handle.topology is session.topology
                and handle.stream == stream
                and (pending is None or pending.receive is None)
                and device
                == x.device
                == topk_idx.device
                == topk_weights.device
                == plan.words.device
                and (out is None or out.device == device)
                and topk_weights.dtype is torch.float32
            ):
                return None
            key = (
                plan.shape,
                plan.num_tokens,
                (x.shape, x.dtype),
                (topk_idx.shape, index_type),
                (topk_weights.shape, torch.float32),
                None if out is None else (out.shape, out.dtype),
                fast.name,
                policy,
            )
            prepared = fast.low_latency.repeats.get(key) or _remember(
                fast, key, checks.combine_call(*key)
            )
            rows, ids, weights = _address(x), _address(topk_idx), _address(topk_weights)
            if (
                prepared is None
                or (rows | ids | weights | (0 if out is None else _address(out))) % 16
            ):
                return None
        except _UNUSUAL:
            return None

        site, number = _site(session, prepared), session.journal.count + 1
        try:
            sums = prepared.new_sums(plan.num_tokens) if out is None else out
            receive = prepared.combine(
                stream,
                number << SITE_BITS | site.index,
                rows,
                ids,
                weights,
                plan,
                sums.data_ptr(),
                index_type.itemsize,
                None,
                defers,
            )
        except BaseException as error:
            _tell_peers(session, prepared.call, policy, error)
        if not prepared.was_captured:
            session.journal.write(number, site, plan.num_tokens, _LAUNCHED)
        if receive is None:
            session.hooks.append(None)
            return sums, EventOverlap(), None
        return sums, EventOverlap(), defer(session, prepared.call, receive, (sums,), device, stream)


def _address(tensor: Tensor) -> int:
    """Misaligned, if the tensor's values do not lie there in order."""
    return tensor.data_ptr() if tensor.is_contiguous() and not tensor.is_neg() else 1


def _site(session: Session, prepared: Prepared) -> KnownSite:
    caller = sys._getframe(3)  # Past the shortcut and the buffer's method.
    key = id(caller.f_code), caller.f_lasti
    site = prepared.sites.get(key)
    if site is None:
        site = prepared.sites[key] = session.journal.site(prepared.call.signature)
    return site


def _remember(fast: KernelBackend, key: object, call: Call) -> Prepared | None:
    repeats, prepared = fast.low_latency.repeats, fast.low_latency.prepared.get(call)
    if len(repeats) == _MAX_REPEATS:
        repeats.clear()
    if prepared is not None:
        repeats[key] = prepared
    return prepared


def _tell_peers(session: Session, call: Call, policy: Policy, error: BaseException) -> NoReturn:
    with LowLatencyOperation(session, call.signature.operation, policy) as operation:
        operation.commit(call, -1)
        raise error

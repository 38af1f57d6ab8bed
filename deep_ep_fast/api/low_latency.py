"""`Buffer`'s low-latency mode. docs/low-latency.md is its manual."""

from collections.abc import Collection

import torch
from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_BARRIER,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    ArgumentError,
    Receive,
    Tallies,
)

from ..cuda.inbox import size_hint
from ..runtime.session import Session
from . import arguments
from . import low_latency_checks as checks
from . import low_latency_shortcut as shortcut
from .arguments import dense, tensor_on, whole_number
from .events import EventOverlap
from .handle import LowLatencyHandle
from .low_latency_operation import Hook, LowLatencyOperation
from .member import Member
from .streams import is_capturing

_USUAL_TOPK = 8


class LowLatencyMode(Member):
    """Calls that never wait on the host, and so can be captured in CUDA graphs."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **unknown: object,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Give each token to each of its experts.

        Returns rows `[local experts, ranks * max tokens, hidden]` (with `use_fp8`, also scales),
        the number at the front of each expert's rows, a handle, an event and a hook.
        """
        session, max_tokens = self._session, num_max_dispatch_tokens_per_rank
        cast_flags = use_fp8, round_scale, use_ue8m0
        counted, waited = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        if (
            counted is None
            and waited is None
            and not (async_finish or unknown)
            and self._takes_shortcuts
        ):
            returned = shortcut.dispatch(
                session,
                x,
                topk_idx,
                max_tokens,
                num_experts,
                cast_flags,
                return_recv_hook,
                self._policy,
            )
            if returned is not None:
                self._backend = "fast"
                return returned

        with LowLatencyOperation(session, LOW_LATENCY_DISPATCH, self._policy) as operation:
            _refuse(unknown)
            device = operation.begin("x", x, async_finish)
            backend = operation.backend
            tensor_on(device, "x", x)
            tensor_on(device, "topk_idx", topk_idx)
            if type(max_tokens) is not int or type(num_experts) is not int:
                max_tokens = whole_number("num_max_dispatch_tokens_per_rank", max_tokens, 1)
                num_experts = whole_number("num_experts", num_experts, 1)
            call = checks.dispatch_call(
                (x.shape, x.dtype),
                (topk_idx.shape, topk_idx.dtype),
                max_tokens,
                num_experts,
                (bool(use_fp8), bool(round_scale), bool(use_ue8m0)),
                self.group_size,
                backend.name,
                self._policy,
            )
            tallies = checks.NO_TALLIES
            if counted is not None or waited is not None:
                name = "dispatch_wait_recv_cost_stats"
                tallies = Tallies(
                    checks.received_tally(device, counted, num_experts // self.group_size),
                    checks.waited_tally(device, name, waited, session.topology),
                )
            tokens, ids = dense(x), dense(topk_idx)

            operation.commit(call, len(tokens))
            (rows, scales, counts, plan), receive = backend.dispatch_to_experts(
                call, tokens, ids, tallies, return_recv_hook
            )
            results = (rows, scales, counts, plan.words, *tallies)
            hook = operation.conclude((x, topk_idx), results, receive)
        self._backend = operation.ran_on
        pending = None if hook is None else hook.pending
        handle = LowLatencyHandle(plan, session.topology, operation.stream, pending)
        return rows if scales is None else (rows, scales), counts, handle, operation.event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **unknown: object,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sum for each token, in slot order, its weights times the rows of its experts.

        `use_logfmt` has no effect: rows always travel exactly.
        """
        session, waited = self._session, combine_wait_recv_cost_stats
        if waited is None and not (async_finish or zero_copy or unknown) and self._takes_shortcuts:
            returned = shortcut.combine(
                session, x, topk_idx, topk_weights, handle, out, return_recv_hook, self._policy
            )
            if returned is not None:
                self._backend = "fast"
                return returned

        with LowLatencyOperation(session, LOW_LATENCY_COMBINE, self._policy) as operation:
            _refuse(unknown)
            _check_handle(handle, session)
            if handle.pending is not None and handle.pending.receive is not None:
                raise ArgumentError("the handle's dispatch has not received. Call its hook first.")
            if zero_copy:
                x = _combine_buffer_of(handle)
            device = operation.begin("x", x, async_finish)
            backend, plan = operation.backend, operation.adopt_routes(handle, device)
            tensor_on(device, "x", x)
            tensor_on(device, "topk_idx", topk_idx)
            tensor_on(device, "topk_weights", topk_weights)
            call = checks.combine_call(
                plan.shape,
                plan.num_tokens,
                (x.shape, x.dtype),
                (topk_idx.shape, topk_idx.dtype),
                (topk_weights.shape, topk_weights.dtype),
                None if out is None else (tensor_on(device, "out", out).shape, out.dtype),
                backend.name,
                self._policy,
            )
            tallies = checks.NO_TALLIES
            if waited is not None:
                name = "combine_wait_recv_cost_stats"
                tallies = Tallies(None, checks.waited_tally(device, name, waited, session.topology))
            if out is not None and arguments.is_dense(out):
                sums = out
            else:
                sums = torch.empty(plan.num_tokens, plan.shape.hidden, dtype=x.dtype, device=device)
                if out is None:
                    out = sums
                else:
                    checks.check_writable("out", out)
            rows, ids, weights = dense(x), dense(topk_idx), dense(topk_weights, torch.float32)

            operation.commit(call, plan.num_tokens)
            receive = backend.combine_from_experts(
                call, plan, rows, ids, weights, sums, tallies, return_recv_hook
            )
            if sums is not out:
                receive = _then_copy(receive, sums, out)
            inputs = (x, topk_idx, topk_weights, plan.words)
            hook = operation.conclude(inputs, (sums, out, tallies.waited), receive)
        self._backend = operation.ran_on
        return out, operation.event, hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The BF16 rows that a `zero_copy` combine of this handle reads. Made on first use."""
        _check_handle(handle, self._session)
        if handle.combine_buffer is None:
            plan = handle.plan
            handle.combine_buffer = plan.words.new_empty(plan.shape.rows, dtype=torch.bfloat16)
        return handle.combine_buffer

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning. Where timeouts mask, this is a barrier that does so too."""
        if self._policy.masks and not is_capturing():
            with LowLatencyOperation(self._session, LOW_LATENCY_BARRIER, self._policy) as operation:
                operation.meet()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The GPU memory that a rank takes beyond its results, for BF16 and up to top-8."""
        num_ranks = whole_number("num_ranks", num_ranks, 1)
        arguments.within_limit("the number of ranks", num_ranks, arguments.MAX_RANKS)
        topk = min(arguments.expert_count(num_experts, num_ranks), _USUAL_TOPK)
        return size_hint(
            checks.checked_shape(
                num_ranks, num_max_dispatch_tokens_per_rank, hidden, num_experts, topk
            )
        )

    # ---- Masks. They are local to this rank, and shared by the group's buffers.

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """A masked rank is not sent to or waited for, and its experts add nothing."""
        rank = whole_number("rank_to_mask", rank_to_mask, 0)
        if rank >= self.group_size:
            raise ArgumentError(f"rank_to_mask is {rank}, but there are {self.group_size} ranks.")
        session = self._session_for_masks()
        with session:
            session.set_masked(rank, bool(mask))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask all ranks, and clear any failure. The ranks that call this fall into step."""
        self._session_for_masks().restart()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fill `mask_status` with 1 for each masked rank, and 0 for the others."""
        session, name = self._session, "mask_status"
        device = tensor_on(arguments.device_of(mask_status), name, mask_status).device
        arguments.check_shape(name, mask_status.shape, (self.group_size,))
        checks.check_writable(name, mask_status)
        with session:
            # Each backend knows whom its own timeouts have masked.
            fast = None if self._backend == "reference" else session.fast_for(self._policy)
            device = device if fast is None else fast.device
            status = mask_status
            if (status.dtype, status.device) != (torch.int32, device) or not status.is_contiguous():
                status = torch.empty(self.group_size, dtype=torch.int32, device=device)
            (fast or session.reference).query_masked(status)
            if status is not mask_status:
                mask_status.copy_(status)
            session.monitor.log_masked_ranks()

    def _session_for_masks(self) -> Session:
        if is_capturing():
            raise ArgumentError(
                "a change of masks cannot be captured in a CUDA graph. Make it between replays, "
                "which then follow it."
            )
        return self._session


def _refuse(unknown: Collection[str]) -> None:
    """Forks of DeepEP have added arguments, and ignoring one could give wrong results."""
    if unknown:
        raise ArgumentError(
            f"there is no argument {', '.join(map(repr, unknown))}. Only forks of DeepEP have it: "
            "turn off the framework's option that passes it."
        )


def _check_handle(handle: object, session: Session) -> None:
    if not isinstance(handle, LowLatencyHandle):
        raise ArgumentError(
            f"handle must be what low_latency_dispatch returned, not {type(handle).__name__}."
        )
    arguments.check_group(handle.topology, session.topology)


def _combine_buffer_of(handle: LowLatencyHandle) -> Tensor:
    if handle.combine_buffer is None:
        raise ArgumentError(
            "zero_copy reads get_next_low_latency_combine_buffer(handle), which has not been "
            "called with this handle. Write the experts' rows there first."
        )
    return handle.combine_buffer


def _then_copy(receive: Receive | None, sums: Tensor, out: Tensor) -> Receive | None:
    def copy() -> None:
        if receive is not None:
            receive()
        out.detach().copy_(sums)

    if receive is not None:
        return copy
    copy()
    return None

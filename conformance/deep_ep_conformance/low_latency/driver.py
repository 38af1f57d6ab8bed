"""Plays low-latency steps on one rank's buffer: plainly, with hooks, or as replays of a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import graphs
from ..cases import CAST_ALREADY, LOW_LATENCY_DISPATCH, Case, Step
from ..placement import in_form
from ..results import Results
from ..values import EARLIER_STATISTICS, Inputs
from .inputs import CaseInputs
from .received import Received

_MAX_OUTSTANDING = 4
_SIGNAL = 7


class _Hook(NamedTuple):
    step: int
    due: int  # The step before which it is called, at the latest.
    call_number: int
    receive: Callable[[], None]


class Driver:
    def __init__(self, buffer: Any, case: Case, rank: int, device: torch.device) -> None:
        self._buffer, self._case, self._rank, self._device = buffer, case, rank, device
        self._captures = graphs.can_capture(buffer, device)
        self._handles: dict[int, Any] = {}
        self._results: dict[int, Any] = {}
        self._hooks: list[_Hook] = []
        self._graphs: dict[int, tuple[graphs.RoundTrip, Received, Tensor]] = {}
        self._num_calls = 0
        self._last_was_replay = False
        self.inputs = CaseInputs(case)

    def call(self, index: int, given: list[Inputs]) -> None:
        """`given` has the inputs of all steps."""
        step = self._case.steps[index]
        if step.graph is None or not self._captures:
            self._call(index, given[index])
        elif step.operation == LOW_LATENCY_DISPATCH:
            self._replay(index, step.graph, (given[index], given[index + 1]))

    def call_hooks_due(self, index: int) -> None:
        self._call_hooks(lambda hook: hook.due <= index)

    def call_all_hooks(self) -> None:
        self._call_hooks(lambda _: True)

    def make_room(self, num_calls: int, is_replay: bool) -> None:
        """Before `num_calls` more calls, run the hooks that would be older than the last four."""
        self._num_calls += num_calls
        self._call_hooks(lambda hook: hook.call_number + _MAX_OUTSTANDING <= self._num_calls)
        self._last_was_replay = is_replay

    def read(self, index: int) -> Results:
        result = self._results[index]
        if isinstance(result, Received):
            return (result.in_order() if self._case.ignores_row_order else result).without_padding()
        return {"combined_x": result.cpu()}

    def _call(self, index: int, given: Inputs) -> None:
        step = self._case.steps[index]
        self.make_room(1, is_replay=False)
        call = self._dispatch if step.operation == LOW_LATENCY_DISPATCH else self._combine
        has_hook = step.hook_delays is not None
        event, hook = call(
            index, step, given, async_finish=step.async_finish, return_recv_hook=has_hook
        )
        assert (hook is not None) == has_hook, f"the hook is {hook}"
        assert (event.event is not None) == step.async_finish, f"event.event is {event.event}"
        if step.async_finish:
            event.current_stream_wait()
        if step.hook_delays is not None:
            due = index + 1 + step.hook_delays[self._rank]
            self._hooks.append(_Hook(index, due, self._num_calls, hook))

    def _dispatch(self, index: int, step: Step, given: Inputs, **options: Any) -> tuple[Any, Any]:
        statistics = None
        if step.has_statistics:
            statistics = given.x.new_full(
                (step.experts_per_rank,), EARLIER_STATISTICS, dtype=torch.int32
            )
        routing = given.topk_idx, step.max_tokens, self._case.num_ranks * step.experts_per_rank
        floats = None if given.weights is None else given.weights[:, 0]
        if step.cast in CAST_ALREADY:
            options |= {"per_token_scale": floats, "swizzle_scales": step.cast != "fp4"}
            got = self._buffer.low_latency_dispatch_fp4(given.x, given.scales, *routing, **options)
        else:
            if step.cast == "nvfp4":
                options |= {"use_nvfp4": True, "x_global_scale": floats}
            got = self._buffer.low_latency_dispatch(
                given.x,
                *routing,
                statistics,
                use_fp8=step.cast not in ("none", "nvfp4"),
                round_scale=step.cast in ("power of two", "ue8m0"),
                use_ue8m0=step.cast == "ue8m0",
                **options,
            )
        received, counts, handle, event, hook = got
        rows, scales, *others = (received, None) if step.cast == "none" else received
        if step.cast == "nvfp4":
            rows = rows.permute(2, 0, 1)
            assert rows.is_contiguous(), f"recv_x has the strides {received[0].stride()}"
        self._handles[index] = handle
        self._results[index] = Received(
            rows, scales, counts, handle[0], handle[1], statistics, *others
        )
        return event, hook

    def _combine(self, index: int, step: Step, given: Inputs, **options: Any) -> tuple[Any, Any]:
        self._call_hooks(lambda hook: hook.step == step.source)
        x, handle, out = given.x, self._handles[step.source], None
        if self._case.ignores_row_order:
            order = self._results[step.source].order()[:, :, None].expand_as(x)
            x = torch.empty_like(x).scatter_(1, order, x)
        if step.zero_copy:
            self._buffer.get_next_low_latency_combine_buffer(handle).copy_(x)
            x = torch.full_like(x, torch.nan)
        if step.out_form is not None:
            num_tokens = self._case.steps[step.source].num_tokens[self._rank]
            out = in_form(x.new_full((num_tokens, step.hidden), torch.nan), step.out_form)
        if step.signal_rows is not None:
            options |= _overlap(x, self._results[step.source].counts, step.signal_rows)
        sums, event, hook = self._buffer.low_latency_combine(
            x, given.topk_idx, given.weights, handle, zero_copy=step.zero_copy, out=out, **options
        )
        assert out is None or sums is out, "combine did not return `out`"
        self._results[index] = sums
        return event, hook

    def _replay(self, index: int, first: int, given: tuple[Inputs, Inputs]) -> None:
        def call(number: int, inputs: Inputs) -> None:
            self._call(index + number, inputs)
            if number == 1:
                self.call_all_hooks()

        if first == index:
            graph = graphs.RoundTrip(given, call)
            self._graphs[first] = graph, self._results[index], self._results[index + 1]
        graph, received, sums = self._graphs[first]
        self.make_room(2, is_replay=True)
        graph.replay(given)
        self._results[index], self._results[index + 1] = graphs.copy_of(received), sums.clone()

    def _call_hooks(self, is_needed: Callable[[_Hook], bool]) -> None:
        needed = sorted(filter(is_needed, self._hooks), key=lambda hook: (hook.due, -hook.step))
        for hook in needed:
            self._hooks.remove(hook)
            if self._device.type != "cuda" or not self._case.steps[hook.step].hook_on_other_stream:
                hook.receive()
                continue
            current, other = torch.cuda.current_stream(), graphs.stream_for(self._device, "hooks")
            # A hook orders itself behind eager calls, but can know nothing of a replay.
            if self._last_was_replay or torch.cuda.is_current_stream_capturing():
                other.wait_stream(current)
            with torch.cuda.stream(other):
                hook.receive()
            current.wait_stream(other)


def _overlap(x: Tensor, counts: Tensor, block_rows: int) -> dict[str, Any]:
    """The signals of a GEMM that has ended. It has left out the blocks that hold no row."""
    firsts = torch.arange(0, x.shape[1], block_rows or x.shape[1], device=x.device)
    signals = (firsts < counts[:, None]).flatten().int() * _SIGNAL
    if block_rows == 0:
        return {"overlap": True, "src_signals": signals, "src_signal_expect_value": _SIGNAL}
    by_block = {"comp_signal": signals, "block_m": block_rows, "threshold": _SIGNAL}
    return {"overlap": True, "packed_recv_count": counts, **by_block}

"""Plays steps that go by expert ids on one rank: plainly, deferred, or as replays of a graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import graphs
from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case, Step
from ..low_latency.driver import Driver as LowLatencyDriver
from ..results import Results, on_cpu
from ..values import EARLIER_STATISTICS, Inputs
from . import hybrid
from .inputs import CaseInputs
from .received import HandleAttributes, Received

_Made = tuple[Any, Callable[..., None]]  # What a call has returned, and what keeps its results.


class _Sums(NamedTuple):
    combined_x: Tensor
    combined_topk_weights: Tensor | None


class Driver:
    def __init__(
        self,
        buffer_for: Callable[[Step], Any],
        low_latency: LowLatencyDriver,
        case: Case,
        rank: int,
        device: torch.device,
    ) -> None:
        """`low_latency` is told of calls without a host sync, which also limit its open hooks."""
        self._buffer_for, self._low_latency = buffer_for, low_latency
        self._case, self._rank, self._device = case, rank, device
        self._handles: dict[int, Any] = {}
        self._results: dict[int, tuple[Any, ...]] = {}
        self._graphs: dict[int, tuple[graphs.RoundTrip, list[tuple[Any, ...]]]] = {}
        self._ids: dict[int, Tensor] = {}
        self._waits: dict[int, tuple[int, Callable[[], None]]] = {}  # And before which step.
        self.inputs = CaseInputs(case)

    def call(self, index: int, given: list[Inputs]) -> None:
        """`given` has the inputs of all steps."""
        step = self._case.steps[index]
        if step.graph is None or not graphs.can_capture(self._buffer(index), self._device):
            self._call(index, given[index])
        elif step.operation == ELASTIC_DISPATCH:
            self._replay(index, step.graph, (given[index], given[index + 1]))

    def wait_for_those_due(self, index: int) -> None:
        """Before that step, which may need a handle. The latest comes first."""
        step = self._case.steps[index]
        for made, (due, _) in reversed(list(self._waits.items())):
            if due <= index or made == step.source or step.graph is not None:
                self._waits.pop(made)[1]()

    def wait_for_all(self) -> None:
        while self._waits:
            self._waits.popitem()[1][1]()

    def read(self, index: int) -> Results:
        step, extent = self._case.steps[index], self.inputs.extent(index, self._rank)
        results: Results = {}
        for part in self._results[index]:
            if isinstance(part, _Sums):
                return {k: None if v is None else on_cpu(v) for k, v in part._asdict().items()}
            results |= part.without_padding(step, extent)
        return results

    def _buffer(self, index: int) -> Any:
        return self._buffer_for(self._case.steps[self.inputs.source(index)])

    def _call(self, index: int, given: Inputs) -> None:
        step, buffer = self._case.steps[index], self._buffer(index)
        if not self._case.steps[self.inputs.source(index)].syncs:
            self._low_latency.make_room(1, is_replay=False)
        if step.front == "HybridEPBuffer":
            return self._call_hybrid(buffer, index, step, given)
        options = {
            "num_sms": 0 if step.num_sms is None else step.num_sms[self._rank],
            "previous_event": buffer.capture() if step.previous_event else None,
            "async_with_compute_stream": step.async_finish,
            "allocate_on_comm_stream": step.allocate_on_comm_stream,
        }
        call = self._combine if step.operation == ELASTIC_COMBINE else self._dispatch
        if step.wait_delays is None:
            (*results, event), keep = call(buffer, index, step, given, options)
            keep(*results)
            assert (event.event is not None) == step.async_finish, f"event.event is {event.event}"
            if step.async_finish:
                event.current_stream_wait()
            return
        options |= {"async_with_compute_stream": True, "defer_epilogue": True}
        late = [torch.full_like(bias, torch.nan) for bias in given.biases]
        event, keep = call(buffer, index, step, replace(given, biases=late), options)

        def wait() -> None:
            for target, bias in zip(late, given.biases, strict=True):
                target.copy_(bias)
            keep(*event.wait())

        if (delay := step.wait_delays[self._rank]) and step.graph is None:
            self._waits[index] = index + 1 + delay, wait
        else:
            wait()

    def _call_hybrid(self, buffer: Any, index: int, step: Step, given: Inputs) -> None:
        source = self.inputs.source(index)
        if step.operation == ELASTIC_COMBINE:
            self._results[index] = (hybrid.combine(buffer, given, self._handles[source]),)
            return
        if given.topk_idx is not None:
            self._ids[index], self._handles[index] = given.topk_idx, None
        made = self._case.steps[source], given, self._ids[source], self._handles[source]
        self._results[index], self._handles[index] = hybrid.dispatch(buffer, step, *made)

    def _dispatch(
        self, buffer: Any, index: int, step: Step, given: Inputs, options: dict[str, Any]
    ) -> _Made:
        statistics, is_first = None, step.operation == ELASTIC_DISPATCH
        if step.has_statistics:
            size = (step.experts_per_rank,)
            statistics = torch.full(
                size, EARLIER_STATISTICS, dtype=torch.int32, device=self._device
            )
            if options["previous_event"] is not None:
                options["previous_event"] = buffer.capture()
        routing, zeroes_gaps = {"handle": self._handles.get(step.source)}, step.zeroes_gaps
        if self._case.is_plain:
            # DeepEP takes neither of these from a handle, and refuses to zero a compact layout.
            source = self._case.steps[self.inputs.source(index)]
            routing["num_experts"] = self._case.num_ranks * source.experts_per_rank
            routing["do_expand"], zeroes_gaps = source.expands, zeroes_gaps and source.expands
        if is_first:
            routing = {
                "topk_idx": given.topk_idx,
                "cumulative_local_expert_recv_stats": statistics,
                "num_experts": self._case.num_ranks * step.experts_per_rank,
                "num_max_tokens_per_rank": step.token_limits[self._rank],
                "expert_alignment": step.expert_alignment,
                "do_cpu_sync": step.syncs,
                "do_expand": step.expands,
            }
            if step.max_rows:
                routing["max_rows"] = step.max_rows
        returned = buffer.dispatch(
            given.x if given.scales is None else (given.x, given.scales),
            topk_weights=given.weights,
            do_zero_padding=zeroes_gaps,
            use_tma_aligned_col_major_sf=step.has_column_major_scales,
            **routing,
            **options,
        )

        def keep(x: Any, ids: Tensor | None, weights: Tensor | None, handle: Any) -> None:
            rows, scales = x if isinstance(x, tuple) else (x, None)
            self._results[index] = (Received(rows, scales, ids, weights),)
            if is_first:
                self._handles[index] = handle
                attributes = [getattr(handle, name) for name in HandleAttributes._fields[:-2]]
                attributes += handle.overflowed if step.max_rows else None, statistics
                self._results[index] += (HandleAttributes._make(attributes),)

        return returned, keep

    def _combine(
        self, buffer: Any, index: int, step: Step, given: Inputs, options: dict[str, Any]
    ) -> _Made:
        x, weights = given.x, given.weights
        if step.places[self._rank] == "buffer.memory()" and hasattr(buffer, "memory"):
            with buffer.memory():
                x = x.clone()
            if options["previous_event"] is not None:
                options["previous_event"] = buffer.capture()
        if weights is not None and self._case.steps[step.source].expands:
            weights = weights[:, 0]
        bias = given.biases[0] if len(given.biases) == 1 else tuple(given.biases) or None
        returned = buffer.combine(x, self._handles[step.source], weights, bias, **options)
        return returned, lambda *sums: self._results.update({index: (_Sums(*sums),)})

    def _replay(self, index: int, first: int, given: tuple[Inputs, Inputs]) -> None:
        if first == index:
            self._low_latency.call_all_hooks()
            graph = graphs.RoundTrip(
                given, lambda number, inputs: self._call(index + number, inputs)
            )
            self._graphs[first] = graph, [self._results[index], self._results[index + 1]]
        graph, results = self._graphs[first]
        self._low_latency.make_room(2, is_replay=True)
        graph.replay(given)
        for number, parts in enumerate(results):
            self._results[index + number] = tuple(map(graphs.copy_of, parts))

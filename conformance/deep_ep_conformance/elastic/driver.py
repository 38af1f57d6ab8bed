"""Plays `ElasticBuffer` steps on one rank: plainly, or as replays of a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import graphs
from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case, Step
from ..low_latency.driver import Driver as LowLatencyDriver
from ..results import Results, on_cpu
from ..values import EARLIER_STATISTICS, Inputs
from .inputs import CaseInputs
from .received import HandleAttributes, Received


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
        self.inputs = CaseInputs(case)

    def call(self, index: int, given: list[Inputs]) -> None:
        """`given` has the inputs of all steps."""
        step = self._case.steps[index]
        if step.graph is None or not graphs.can_capture(self._buffer(index), self._device):
            self._call(index, given[index])
        elif step.operation == ELASTIC_DISPATCH:
            self._replay(index, step.graph, (given[index], given[index + 1]))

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
        options = {
            "num_sms": 0 if step.num_sms is None else step.num_sms[self._rank],
            "previous_event": buffer.capture() if step.previous_event else None,
            "async_with_compute_stream": step.async_finish,
            "allocate_on_comm_stream": step.allocate_on_comm_stream,
        }
        call = self._combine if step.operation == ELASTIC_COMBINE else self._dispatch
        event = call(buffer, index, step, given, options)
        assert (event.event is not None) == step.async_finish, f"event.event is {event.event}"
        if step.async_finish:
            event.current_stream_wait()

    def _dispatch(
        self, buffer: Any, index: int, step: Step, given: Inputs, options: dict[str, Any]
    ) -> Any:
        statistics, is_first = None, step.operation == ELASTIC_DISPATCH
        if step.has_statistics:
            size = (step.experts_per_rank,)
            statistics = torch.full(
                size, EARLIER_STATISTICS, dtype=torch.int32, device=self._device
            )
            if options["previous_event"] is not None:
                options["previous_event"] = buffer.capture()
        routing = {"handle": self._handles.get(step.source)}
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
        x, ids, weights, handle, event = buffer.dispatch(
            given.x if given.scales is None else (given.x, given.scales),
            topk_weights=given.weights,
            do_zero_padding=step.zeroes_gaps,
            use_tma_aligned_col_major_sf=step.has_column_major_scales,
            **routing,
            **options,
        )
        rows, scales = x if isinstance(x, tuple) else (x, None)
        self._results[index] = (Received(rows, scales, ids, weights),)
        if is_first:
            self._handles[index] = handle
            attributes = [getattr(handle, name) for name in HandleAttributes._fields[:-2]]
            attributes += handle.overflowed if step.max_rows else None, statistics
            self._results[index] += (HandleAttributes._make(attributes),)
        return event

    def _combine(
        self, buffer: Any, index: int, step: Step, given: Inputs, options: dict[str, Any]
    ) -> Any:
        x, weights = given.x, given.weights
        if step.places[self._rank] == "buffer.memory()" and hasattr(buffer, "memory"):
            with buffer.memory():
                x = x.clone()
            if options["previous_event"] is not None:
                options["previous_event"] = buffer.capture()
        if weights is not None and self._case.steps[step.source].expands:
            weights = weights[:, 0]
        bias = given.biases[0] if len(given.biases) == 1 else tuple(given.biases) or None
        rows, weights, event = buffer.combine(
            x, self._handles[step.source], weights, bias, **options
        )
        self._results[index] = (_Sums(rows, weights),)
        return event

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

"""Plays throughput steps on one rank's buffer, through DeepEP's API."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..cases import Case, Step
from ..results import Results, on_cpu
from ..values import Inputs
from .inputs import CaseInputs


class Driver:
    def __init__(
        self, module: ModuleType, buffer: Any, case: Case, rank: int, device: torch.device
    ) -> None:
        self._module, self._buffer, self._case = module, buffer, case
        self._rank, self._device = rank, device
        self._handles: dict[int, Any] = {}
        self._results: dict[int, Results] = {}
        self.inputs = CaseInputs(case)

    def call(self, index: int, inputs: list[Inputs]) -> None:
        step, given = self._case.steps[index], inputs[index]
        if step.operation == "dispatch":
            self._results[index] = self._dispatch(index, step, given)
        elif step.operation == "cached dispatch":
            self._results[index] = self._cached_dispatch(step, given)
        else:
            self._results[index] = self._combine(step, given)

    def _dispatch(self, index: int, step: Step, given: Inputs) -> Results:
        per_rank, per_node, per_expert, in_rank, event = self._buffer.get_dispatch_layout(
            given.topk_idx, self._case.num_ranks * step.experts_per_rank, **self._overlap(step)
        )
        self._await(event, step)
        own_in_rank = in_rank & given.kept
        rows, ids, weights, counts, handle, event = self._buffer.dispatch(
            given.x if given.scales is None else (given.x, given.scales),
            num_tokens_per_rank=own_in_rank.sum(0, dtype=torch.int32),
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=own_in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=given.topk_idx if step.has_ids else None,
            topk_weights=given.weights,
            expert_alignment=step.expert_alignment,
            num_worst_tokens=given.num_worst_tokens,
            config=self._config(step),
            **self._overlap(step),
        )
        self._await(event, step)
        if not self._case.is_plain:  # DeepEP's handle holds this very tensor.
            own_in_rank.logical_not_()  # Ours must not depend on it.
        self._handles[index] = handle
        return _rows(rows) | {
            "num_tokens_per_rank": per_rank,
            "num_tokens_per_rdma_rank": per_node,
            "num_tokens_per_expert": per_expert,
            "is_token_in_rank": in_rank,
            "recv_topk_idx": ids,
            "recv_topk_weights": weights,
            "num_recv_tokens_per_expert_list": counts,
            "rank_prefix": handle[0][:, self._rank] if per_node is None else handle[-4],
        }

    def _cached_dispatch(self, step: Step, given: Inputs) -> Results:
        rows, *middle, event = self._buffer.dispatch(
            given.x if given.scales is None else (given.x, given.scales),
            self._handles[step.source],
            config=self._config(step),
            **self._overlap(step),
        )
        self._await(event, step)
        assert middle == [None] * 4, f"a cached dispatch returned {middle}"
        return _rows(rows)

    def _combine(self, step: Step, given: Inputs) -> Results:
        x, place = given.x, step.places[self._rank]
        if place == "received":
            source = self._results[step.source]
            received: Any = source.setdefault("_overwritten", source["recv_x"])
            source["recv_x"] = source["recv_x"].clone()
            x = received.copy_(x)
        elif place == "buffer.memory()" and hasattr(self._buffer, "memory"):
            with self._buffer.memory():
                x = x.clone()
        bias = given.biases[0] if len(given.biases) == 1 else tuple(given.biases) or None
        rows, weights, event = self._buffer.combine(
            x,
            self._handles[step.source],
            given.weights,
            bias,
            self._config(step),
            **self._overlap(step),
        )
        self._await(event, step)
        return {"combined_x": rows, "combined_topk_weights": weights}

    def _config(self, step: Step) -> Any:
        if step.num_sms is None:
            return None
        return self._module.Config(step.num_sms[self._rank], 6, step.chunk_rows)

    def _overlap(self, step: Step) -> dict[str, Any]:
        return {
            "previous_event": self._buffer.capture() if step.previous_event else None,
            "async_finish": step.async_finish,
            "allocate_on_comm_stream": step.allocate_on_comm_stream,
        }

    def _await(self, event: Any, step: Step) -> None:
        assert (event.event is not None) == step.async_finish, f"event.event is {event.event}"
        if step.async_finish:
            event.current_stream_wait()

    def read(self, index: int) -> Results:
        """On the CPU, and without the padding of rows and scales, which may hold anything."""
        read, num_arriving = {}, self.inputs.num_arriving(index, self._rank)
        for name, value in self._results[index].items():
            if isinstance(value, Tensor):
                assert value.device == self._device, f"{name} is on {value.device}"
                rows = value[:num_arriving] if name in ("recv_x", "recv_scales") else value
                value = on_cpu(rows)
            if not name.startswith("_"):
                read[name] = value
        return read


def _rows(received: Tensor | tuple[Tensor, Tensor]) -> Results:
    rows, scales = received if isinstance(received, tuple) else (received, None)
    return {"num_rows": len(rows), "recv_x": rows, "recv_scales": scales}

"""The reference as a `Backend`. Its own methods are one for each layout."""

from functools import partial

import torch
from torch import Tensor

from deep_ep_reference import BARRIER, Call, EPError, Payload, ReferenceBackend
from deep_ep_reference.validation import TOO_MANY_EXPERTS

from ..interface import COMBINES, Arrival, Demand, Form, Request, Result, RoutingMaps, Step
from ..routes import Routes
from . import reference_balancing


def current_device() -> torch.device:
    """The GPU, if this process has used one. Asking does not start CUDA."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Reference(ReferenceBackend):
    def announce(self, call: Call, refusal: EPError | None) -> None:
        """A barrier orders the ranks' streams, and the headers order only their hosts."""
        if refusal is None and call.signature.operation == BARRIER:
            self._await_stream(call, current_device())
        super().announce(call, refusal)

    def slots(self, maps: RoutingMaps) -> tuple[Tensor, Tensor | None]:
        routing_map, ids, probs, topk = maps
        if routing_map is not None:
            ids = _ids_of(routing_map, ids, topk)
        assert ids is not None
        if probs is None:
            return ids, None
        columns = ids.long().clamp(0, probs.shape[1] - 1)
        return ids, probs.detach().gather(1, columns).masked_fill(columns != ids, 0)

    def lend(self, demand: Demand) -> tuple[Tensor, Tensor]:
        return reference_balancing.lend(self._topology, demand)

    def place(self, arrival: Arrival, target: Tensor, num_sms: int) -> None:
        reference_balancing.place(self._topology.rank, arrival, target)

    def prepare(self, call: Call, form: Form) -> Step:
        step = self._combine if call.kind in COMBINES else self._dispatch
        return partial(step, call, form)

    def _dispatch(self, call: Call, form: Form, request: Request) -> Result:
        payload, routes, stats = _detached(request), request.routes, request.stats
        if call.signature.cast.is_fp4:
            got, floats, receive = self.dispatch_fp4(call, payload, stats, request.defers)
            return Result(got.rows, got.scales, None, floats, got.plan, got.counts, receive)
        if call.is_low_latency:
            assert payload.topk_idx is not None
            (rows, scales, counts, plan), receive = self.dispatch_to_experts(
                call, payload.rows, payload.topk_idx, stats, request.defers
            )
            return Result(rows, scales, routes=plan, counts=counts, receive=receive)
        if isinstance(routes, Routes):
            if form.elastic is None:
                return Result(*self.scatter(call, routes.compact, payload))
            return Result(*self.scatter_slots(call, routes.elastic, payload, form.style))
        if form.elastic is None:
            compact, slots, received = self.dispatch(call, routes, payload)
            return Result(*received, Routes.of(compact), slots)
        elastic = form.elastic._replace(max_tokens=request.max_tokens)
        delivery = self.dispatch_slots(call, elastic, payload, form.style, stats.received)
        planned = Routes.of(delivery.routes, delivery.summary)
        return Result(*delivery.received, planned, delivery.slots_per_local_expert)

    def _combine(self, call: Call, form: Form, request: Request) -> Result:
        payload, routes = _detached(request), request.routes
        if not call.is_low_latency:
            biases = [bias.detach() for bias in request.biases]
            if form.elastic is None:
                return Result(*self.gather(call, routes.compact, payload, biases))
            returned = self.return_slots(call, routes.elastic, payload)
            if call.defers_biases:
                return Result(*returned, finish=lambda biases: Result(*returned.summed(biases)))
            return Result(*returned.summed(biases))
        (x, _, ids, weights), out = payload, request.out
        assert ids is not None and weights is not None
        if request.signals is not None:
            self.await_signals(call, routes, request.signals)
        if out is None:
            out = torch.empty(routes.num_tokens, x.shape[-1], dtype=x.dtype, device=x.device)
        tensors = x, ids, weights, out.detach()
        receive = self.combine_from_experts(call, routes, *tensors, request.stats, request.defers)
        return Result(out, receive=receive)


def _ids_of(routing_map: Tensor, made_from: Tensor | None, topk: int) -> Tensor:
    num_tokens, num_experts = routing_map.shape
    counts, numbers = routing_map.cumsum(1), torch.arange(1, topk + 1, device=routing_map.device)
    ids = torch.searchsorted(counts, numbers.expand(num_tokens, -1).contiguous())
    ids.masked_fill_(ids == num_experts, -1)
    ids[:, -1].masked_fill_(counts[:, -1] > topk, TOO_MANY_EXPERTS)
    if made_from is None:
        return ids
    return ids.where(made_from.clamp(-1, num_experts - 1) == made_from, made_from)


def _detached(request: Request) -> Payload:
    fields: tuple[Tensor | None, ...] = request[:4]
    return Payload.of([None if tensor is None else tensor.detach() for tensor in fields])

"""The reference as a `Backend`. Its own methods are one for each layout."""

from functools import partial

import torch
from torch import Tensor

from deep_ep_reference import Call, Payload, ReferenceBackend

from ..interface import COMBINES, Form, Request, Result, Step
from ..routes import Routes


class Reference(ReferenceBackend):
    def prepare(self, call: Call, form: Form) -> Step:
        step = self._combine if call.kind in COMBINES else self._dispatch
        return partial(step, call, form)

    def _dispatch(self, call: Call, form: Form, request: Request) -> Result:
        payload, routes, stats = _detached(request), request.routes, request.stats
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
        if out is None:
            out = torch.empty(routes.num_tokens, x.shape[-1], dtype=x.dtype, device=x.device)
        tensors = x, ids, weights, out.detach()
        receive = self.combine_from_experts(call, routes, *tensors, request.stats, request.defers)
        return Result(out, receive=receive)


def _detached(request: Request) -> Payload:
    fields: tuple[Tensor | None, ...] = request[:4]
    return Payload.of([None if tensor is None else tensor.detach() for tensor in fields])

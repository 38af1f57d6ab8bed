"""How the reference backend runs low-latency mode. `spec.low_latency` defines the results."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import fp4, fp8, validation
from .exchange import Exchange, retried
from .expert_plan import ExpertPlan, ExpertShape, num_words
from .interface import Call, CallerStats, Cast, ExpertRows, Payload, Receive, RowSignals
from .progress import HostWait
from .tensors import RowType, as_bytes, empty_like_rows, is_repeated
from .waiting import wait_until


class LowLatencyCalls(Exchange):
    """The calls of a `Buffer` in low-latency mode."""

    @retried
    def dispatch_to_experts(
        self,
        call: Call,
        x: Tensor,
        topk_idx: Tensor,
        tallies: CallerStats,
        defers: bool,
        x_scales: Tensor | None = None,
    ) -> tuple[ExpertRows, Receive | None]:
        """Low-latency dispatch, as `spec.low_latency.dispatch` says. Masked ranks are left out.

        Args:
            call: Its signature gives H, K, E, M and the cast.
            x: BF16, FP16 or FP32 [T, H], with T at most M.
            topk_idx: int64 or int32 [T, K].
            tallies: The caller's statistics, which the call adds to.
            defers: Whether to return a receive hook.
            x_scales: [T, S], if the rows are cast already. They may then be of any type and width.

        Returns:
            The rows by expert, and the hook or None. The rows have already arrived, so the hook
            only makes the current stream wait for them.

        Raises:
            ArgumentError: Some rank has an id outside -1..E-1.
        """
        rank, device, cast = self._topology.rank, x.device, call.signature.cast
        self._await_stream(call, device)
        shape = expert_shape(call, self._topology.num_ranks)
        num_ranks, _, _, num_local, topk = shape
        capacity = shape.rows[1]
        fields = [x] if x_scales is None else [x, x_scales]
        if x_scales is None and cast is not Cast.NONE:
            fields = list(fp8.cast_to_fp8(x, cast))
        rows = RowType((capacity, x.shape[1]), fields[0].dtype).allocate(num_local, device)
        plan = ExpertPlan(shape, len(x), x.new_empty(num_words(shape), dtype=torch.int32))

        # A token travels once to each rank that holds one of its experts, with its number and ids,
        # and where that rank's rows will begin when they come back.
        owners = topk_idx.long() // num_local
        is_sent = (owners == torch.arange(num_ranks, device=device)[:, None, None]).any(2)
        is_sent[sorted(self._masked)] = False
        (targets, tokens), sent = is_sent.nonzero().unbind(1), is_sent.sum(1).tolist()
        outgoing = [as_bytes(field).index_select(0, tokens) for field in fields]
        starts = self._number_routes(plan, topk_idx)[targets]
        fields.append(torch.cat([tokens[:, None], topk_idx[tokens], starts[:, None]], 1))
        outgoing.append(as_bytes(fields[-1]))
        error = validation.find_bad_id(topk_idx, call.signature.num_experts)
        received = self._arrivals(call, self._exchange_headers(call, 0, error, sent), tallies)
        incoming = [empty_like_rows(field, sum(received)) for field in fields]
        self._move(call, list(zip(outgoing, incoming, strict=True)), sent, received)
        self._count(call, sent, sum(RowType.of(field).num_bytes for field in fields[:-1]))

        # Arrivals are ordered by source rank, then token. So is each expert's share of them.
        source_tokens, ids = incoming[-1][:, 0], incoming[-1][:, 1:-1] - rank * num_local
        sources = torch.repeat_interleave(torch.tensor(received, device=device))
        arrival, k = (self._has_route(ids) & (ids < num_local)).nonzero().unbind(1)
        pairs, pair_of_slot = (ids[arrival, k] * capacity + arrival).unique(return_inverse=True)
        experts, arrivals = pairs // capacity, pairs % capacity
        links = experts * num_ranks + sources[arrivals]
        counts = torch.bincount(links, minlength=num_local * num_ranks).view(num_local, num_ranks)
        totals = counts.sum(1)
        places = torch.arange(len(pairs), device=device) - (totals.cumsum(0) - totals)[experts]
        row_numbers = experts * capacity + places

        as_bytes(rows.flatten(0, 1))[row_numbers] = as_bytes(incoming[0])[arrivals]
        scales = None
        if cast is not Cast.NONE:
            scales = incoming[1].new_empty(num_local, incoming[1].shape[1], capacity).mT
            scales[experts, places] = incoming[1][arrivals]

        plan.part("stamp")[0] = self._new_plan_id(call)
        plan.part("ranges").copy_((counts.cumsum(1) - counts) << 32 | counts)
        plan.part("source_tokens")[experts, places] = source_tokens[arrivals].int()
        plan.part("return_starts")[sources] = incoming[-1][:, -1].int()
        plan.part("sent_ids")[: topk_idx.numel()] = topk_idx.flatten()
        routes = torch.stack([source_tokens[arrival] * topk + k, row_numbers[pair_of_slot]], 1)
        num_routes = torch.bincount(sources[arrival], minlength=num_ranks).tolist()
        for source, theirs in enumerate(routes.int().split(num_routes)):
            plan.part("routes")[source, : len(theirs)] = theirs
            plan.part("num_routes")[source] = -1 if source in self._masked else len(theirs)
            if source == rank:
                plan.part("own_rows")[theirs[:, 0]] = theirs[:, 1]
        if tallies.received is not None:
            tallies.received.add_(totals.to(tallies.received.dtype))
        return ExpertRows(rows, scales, totals.int(), plan), finished(device) if defers else None

    def dispatch_fp4(
        self, call: Call, payload: Payload, tallies: CallerStats, defers: bool
    ) -> tuple[ExpertRows, Tensor | None, Receive | None]:
        """`dispatch_to_experts` for the casts to FP4, as `spec.low_latency.dispatch_fp4` says.

        Args:
            call, tallies, defers: As there.
            payload: With `Cast.NVFP4`: rows [T, H], ids, and the global scale in place of weights.
                Otherwise: one-byte rows [T, H / 2], one-byte scales [T, ceil(H / 16)], ids, and
                float32 [T] or None.

        Returns:
            The rows by expert, uint8 or of the given type, with scales in the cast's layout; each
            row's float32 [L, R * M], if the tokens had one; and the hook or None.
        """
        (x, scales, ids, floats), cast = payload, call.signature.cast
        scale_type = torch.float8_e4m3fn if scales is None else scales.dtype
        if cast is Cast.NVFP4:
            assert floats is not None
            (x, scales), floats = fp4.cast_to_nvfp4(x, floats), None
        assert scales is not None and ids is not None
        num_groups, width = scales.shape[1], 4 * fp4.scale_words(call.signature.hidden)
        parts = [pad(scales.view(torch.uint8), (0, width - num_groups))]
        parts += [] if floats is None else [as_bytes(floats)]
        got, _ = self.dispatch_to_experts(call, x, ids, tallies, False, torch.cat(parts, 1))
        assert got.scales is not None
        scales = got.scales[:, :, :width].contiguous()
        if floats is not None:
            floats = got.scales[:, :, width:].flatten().clone().view(torch.float32)
            floats = floats.view(scales.shape[:2])
        scales = scales[:, :, :num_groups] if cast is Cast.FP4 else fp4.swizzled(scales)
        hook = finished(x.device) if defers else None
        return got._replace(scales=scales.view(scale_type)), floats, hook

    def await_signals(self, call: Call, plan: ExpertPlan, signals: RowSignals) -> None:
        """Before an overlapped combine: waits until the GEMM has signalled all rows to be sent.

        Raises:
            PeerTimeout: Some signal has not got its value in time.
        """
        words, value, block_rows, _ = signals
        self._await_stream(call, words.device)
        rank, capacity = self._topology.rank, plan.shape.rows[1]
        rows = self._routes_back(plan)[1][:, 1].long()
        blocks = rows // capacity * -(-capacity // block_rows) + rows % capacity // block_rows
        bits, needed = words.view(torch.int32).flatten(), blocks.cpu()
        # The hosts of ranks that mask give up on this one first, and go on.
        seconds = call.timeout * (4 if call.masks else 1)

        def show(waited: float) -> None:
            self._progress.wait = HostWait(call.signature.operation, [rank], waited, True)

        if not wait_until(lambda: bool((bits.cpu()[needed] == value).all()), seconds, show):
            show(seconds)
            raise self._fail(validation.timed_out(call.signature.operation, [rank], seconds, rank))
        self._progress.wait = None

    @retried
    def combine_from_experts(
        self,
        call: Call,
        plan: ExpertPlan,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        out: Tensor,
        tallies: CallerStats,
        defers: bool,
    ) -> Receive | None:
        """Low-latency combine, as `spec.low_latency.combine` says. Masked ranks are left out.

        Args:
            call: Its signature gives E.
            plan: From `dispatch_to_experts`.
            x: BF16, FP16 or FP32 [L, R * M, H], the experts' outputs.
            topk_idx: [T, K], the dispatched ids, or -1 in slots that are to add nothing.
            topk_weights: float32 [T, K].
            out: [T, H], which is filled with each token's weighted sum.
            tallies: The caller's statistics. Only `waited` is added to.
            defers: Whether to return a receive hook.

        Returns:
            The hook, or None.

        Raises:
            ArgumentError: Some rank names an expert that the dispatch did not send that token to,
                or the plan is of a dispatch that failed or has not run.
        """
        self._await_stream(call, x.device)
        topk, plan_id = topk_idx.shape[1], int(plan.part("stamp"))
        sent, routes = self._routes_back(plan)
        outgoing = [x.flatten(0, 1).index_select(0, routes[:, 1]), routes[:, 0].contiguous()]

        # The caller may have cleared or moved ids since the dispatch. So each slot looks for the
        # first dispatched slot of its token with the same expert, and takes that slot's row.
        sent_ids = plan.part("sent_ids")[: topk_idx.numel()].view_as(topk_idx)
        sent_slot = torch.full_like(topk_idx, -1, dtype=torch.int64)
        for k in reversed(range(topk)):
            sent_slot.masked_fill_((topk_idx == sent_ids[:, k, None]) & (topk_idx >= 0), k)
        unknown = (sent_slot < 0) & (topk_idx != -1)
        error = validation.find_bad_id(topk_idx, call.signature.num_experts, unknown)
        error = error if plan_id != 0 else validation.empty_plan()
        received = self._arrivals(call, self._exchange_headers(call, plan_id, error, sent), tallies)
        rows, slots = (empty_like_rows(field, sum(received)) for field in outgoing)
        self._move(call, list(zip(outgoing, (rows, slots), strict=True)), sent, received)
        self._count(call, sent, RowType.of(rows).num_bytes)

        row_of_slot = slots.new_full(topk_idx.shape, -1)
        row_of_slot.view(-1)[slots] = torch.arange(len(slots), dtype=slots.dtype, device=x.device)
        row_of_slot = row_of_slot.gather(1, sent_slot.clamp(min=0)).masked_fill(sent_slot < 0, -1)
        total = torch.zeros_like(out, dtype=torch.float32)
        for k in range(topk):
            tokens = (row_of_slot[:, k] >= 0).nonzero()[:, 0]
            total[tokens] += rows[row_of_slot[tokens, k]].float() * topk_weights[tokens, k, None]
        out.copy_(total)
        return finished(x.device) if defers else None

    def _routes_back(self, plan: ExpertPlan) -> tuple[list[int], Tensor]:
        """How many rows go back to each rank, and the slot and the row of each."""
        has_failed, routes = int(plan.part("stamp")) == 0, plan.part("routes")
        sent = [
            0 if rank in self._masked or has_failed else max(count, 0)
            for rank, count in enumerate(plan.part("num_routes").tolist())
        ]
        return sent, torch.cat([routes[rank, :count] for rank, count in enumerate(sent)])

    def _has_route(self, ids: Tensor) -> Tensor:
        """Of [T, K] ids. `expert_plan.parts` says which slots have none."""
        if len(self._topology.nodes) == 1:
            return ids >= 0
        return (ids >= 0) & ~is_repeated(ids, later=False)

    def _number_routes(self, plan: ExpertPlan, topk_idx: Tensor) -> Tensor:
        """Writes "sent_routes" and "sent_starts", and returns the second as int64 [R]."""
        num_ranks, _, _, num_local, _ = plan.shape
        ids = topk_idx.long()
        owners = (ids // num_local).where(self._has_route(ids), num_ranks).clamp(max=num_ranks)
        counts = torch.bincount(owners.flatten(), minlength=num_ranks + 1)
        starts, (owners, slots) = counts.cumsum(0) - counts, owners.flatten().sort(stable=True)
        routes = torch.arange(len(slots), device=ids.device) - starts[owners]
        plan.part("sent_routes")[slots] = routes.int()
        plan.part("sent_starts").copy_(starts[:-1])
        return starts[:-1]

    def _arrivals(self, call: Call, sent_by: dict[int, list[int]], stats: CallerStats) -> list[int]:
        """The rows that come from each rank, by the headers. Adds the wait for them to `stats`."""
        rank, peers = self._topology.rank, range(self._topology.num_ranks)
        last, waited_ns = self._participants(call).last_wait
        if stats.waited is not None and last != rank:
            stats.waited[last] += waited_ns
        return [0 if peer in self._masked else sent_by[peer][rank] for peer in peers]


def expert_shape(call: Call, num_ranks: int) -> ExpertShape:
    signature = call.signature
    num_local = signature.num_experts // num_ranks
    return ExpertShape(num_ranks, signature.max_tokens, signature.hidden, num_local, signature.topk)


def finished(device: torch.device) -> Receive:
    """The receive hook of a finished call. It only makes the current stream wait."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.current_stream(device).record_event()
    return lambda: torch.cuda.current_stream(device).wait_event(event)

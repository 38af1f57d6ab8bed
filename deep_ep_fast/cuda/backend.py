"""The fast backend, on one node or several."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import BARRIER, CACHED_ELASTIC_DISPATCH, Call, EPError, Layout, StoreGroup
from deep_ep_reference.low_latency import expert_shape
from deep_ep_reference.tensors import Fields

from .. import settings
from ..interface import COMBINES, Arrival, Demand, Form, RoutingMaps, Step
from ..rdma.geometry import RdmaGeometry, chunk_grid
from ..rdma.network import Network, needs_all_links
from . import _native, decode_steps, throughput, torch_calls
from .arena import Arena
from .decode import Decode
from .geometry import Geometry, warp_buffer_bytes
from .launcher import Launcher, describe, element_of

_FEW_SMS = 8  # With more, the rings are as fast as a local copy and a pull.


def first_handshake_epoch(rendezvous_id: int) -> int:
    """Epochs are the plans' ids, so each start has its own."""
    return rendezvous_id << 40


class FastBackend:
    """A `Backend`. Only a call that syncs waits on the host."""

    name = "fast"

    def __init__(
        self,
        launcher: Launcher,
        geometry: Geometry,
        device: torch.device,
        arena: Arena | None,
        network: Network | None,
        is_rail_only: bool,
    ) -> None:
        """It has an arena on one node, and a network between nodes."""
        self.launcher, self.topology, self.device = launcher, launcher.topology, device
        self.arena, self.network, self.max_blocks = arena, network, geometry.max_blocks
        self.index: int | None = launcher.index
        self.low_latency = decode = Decode(launcher, geometry, network)
        self.set_masked, self.query_masked = decode.set_masked, decode.query_masked
        self.failure, self.forget_failure = launcher.failure, launcher.forget_failure
        self.drain, self.counters, self.abandon = (
            launcher.drain,
            launcher.counters,
            launcher.abandon,
        )
        # Whether peers read a combine's rows in place when they can.
        self.pulls = arena is not None and settings.combine_pulls()
        self._geometry, self._rdma, self._epoch = geometry, RdmaGeometry(self.topology), 0
        self._hook_cells, self._is_rail_only = decode_steps.HookCells(), is_rail_only

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        new, (num_tokens, topk) = torch_calls.allocator(), topk_idx.shape
        num_ranks, num_nodes = self.topology.num_ranks, len(self.topology.nodes)
        layout = Layout(
            new((num_ranks,), (1,), torch.int32),
            new((num_nodes,), (1,), torch.int32) if num_nodes > 1 else None,
            new((num_experts,), (1,), torch.int32),
            new((num_tokens, num_ranks), (num_ranks, 1), torch.bool),
        )
        ids = topk_idx.data_ptr(), num_tokens, topk, topk_idx.element_size()
        self.launcher.endpoint.layout(self.launcher.current_stream(), *ids, num_experts, layout)
        return layout

    def slots(self, maps: RoutingMaps) -> tuple[Tensor, Tensor | None]:
        new, (routing_map, given, probs, topk) = torch_calls.allocator(), maps
        wide: Any = probs if routing_map is None else routing_map
        num_tokens, num_experts = wide.shape
        shape = (num_tokens, topk), (max(topk, 1), 1)
        made = None if routing_map is None else new(*shape, torch.int64)
        weights = None if probs is None else new(*shape, torch.float32)
        tensors = (routing_map, None, given, probs), (None, None, made, weights)
        sizes = num_tokens, topk, 0 if given is None else given.element_size(), num_experts
        launcher = self.launcher
        launcher.endpoint.read_maps(launcher.current_stream(), *tensors, *sizes, self.max_blocks)
        ids: Any = given if made is None else made
        return ids, weights

    def lend(self, demand: Demand) -> tuple[Tensor, Tensor]:
        new, (counts, given, num_experts, num_spares) = torch_calls.allocator(), demand
        num_ranks, launcher = self.topology.num_ranks, self.launcher
        mapping = new((num_ranks, num_spares), (num_spares, 1), torch.int32)
        ids = new(tuple(given.shape), (max(given.shape[1], 1), 1), torch.int64)
        experts = num_spares, counts.shape[1] // num_ranks, num_experts
        sizes = given.numel(), given.element_size(), len(self.topology.nodes), self.max_blocks
        tensors = mapping, given, ids, counts
        launcher.endpoint.lend(launcher.current_stream(), tensors, *experts, *sizes)
        return mapping, ids

    def place(self, arrival: Arrival, target: Tensor, num_sms: int) -> None:
        rows, mapping, per_rank, adds = arrival
        sizes = mapping.shape[1], per_rank, target.shape[1] * target.element_size()
        how = adds, element_of(target.dtype), min(num_sms, self.max_blocks)
        tensors, launcher = (mapping, rows, target), self.launcher
        launcher.endpoint.place(launcher.current_stream(), tensors, *sizes, *how)

    def prepare(self, call: Call, form: Form) -> Step:
        if self._is_rail_only:
            return self._step_on_rails(call, form)
        operation = call.kind
        is_combine = operation in COMBINES
        if call.is_low_latency:
            shape, row_type = expert_shape(call, self.topology.num_ranks), call.signature.row_type
            assert row_type is not None
            native = self.low_latency.prepare(call, shape, row_type.itemsize)
            padded = decode_steps.PaddedCombine if is_combine else decode_steps.PaddedDispatch
            return padded(call, shape, self.launcher, native, self._hook_cells)
        if form.elastic is None or operation == CACHED_ELASTIC_DISPATCH or call.defers_biases:
            return self._throughput_step(call, form, None)
        decode, is_whole = self.low_latency.prepare_elastic(call, form)
        if decode is None or not is_whole:
            return self._throughput_step(call, form, decode)
        step = decode_steps.elastic_combine if is_combine else decode_steps.elastic_dispatch
        return step(call, form, self.launcher, decode)

    def announce(self, call: Call, refusal: EPError | None) -> None:
        waits = call.syncs or refusal is not None or call.signature.operation != BARRIER
        self.launcher.exchange_headers(call, refusal, ends_call=True, waits=waits)

    def reset(self, rendezvous_id: int, timeout: float) -> None:
        self._epoch = first_handshake_epoch(rendezvous_id)
        self.launcher.reset(self._epoch, self.low_latency.start_afresh(rendezvous_id), timeout)

    def recover(self, peers: StoreGroup, operation: str, timeout: float, resumes: bool) -> None:
        """Collective, and followed by `forget_failure`. Unless it `resumes`, it may be broken."""
        recv_buffers = self.low_latency.recv_buffers
        if self.network is not None:
            self.network.start_afresh(peers)
            if resumes:  # Nothing may land after the reset.
                self.launcher.drain_network(timeout)
        self.drain(timeout)
        # A peer's last kernel may have to run into its own timeout first.
        names = peers.gather(operation, recv_buffers.whole(), 2 * timeout)
        recv_buffers.keep_only(set.intersection(*map(set, names)))
        self.reset(peers.rendezvous_id, timeout)
        peers.gather(operation, "reset", timeout)

    def restart(self) -> None:
        """Forget the masks and any failure. The ranks that do so fall into step again."""
        self._epoch = (self._epoch + (1 << _native.GENERATION_BIT)) % (1 << 64)
        self.low_latency.restart(self._epoch)
        self.launcher.forget_failure()

    def release_memory(self, peers: StoreGroup, operation: str, timeout: float) -> None:
        """Collective, once no rank has a kernel running. Memory is free only when none maps it."""
        assert self.arena is not None
        endpoint = self.launcher.endpoint
        self.arena.give_up_pools()
        torch.cuda.empty_cache()
        withdrawn = peers.gather(operation, endpoint.withdraw_idle_segments(), timeout)
        for peer, serials in enumerate(withdrawn):
            endpoint.unmap_segments(peer, serials)
        peers.gather(operation, "unmapped", timeout)
        endpoint.free_withdrawn_segments()

    def release(self) -> None:
        """Never waits."""
        self.launcher.release()
        if self.arena is not None:
            self.arena.release()
        if self.network is not None:
            self.network.release(self.launcher.endpoint.has_ended)

    def calls_in_place(self) -> int:
        return self.launcher.endpoint.calls_in_place

    def bytes_held(self) -> dict[str, int]:
        """By the keys of `Stats.bytes_held`."""
        held = {"receive buffers": self.low_latency.recv_buffers.num_bytes}
        if self.arena is None:
            return {"staging": self._rdma.region_bytes} | held
        staging = self.launcher.endpoint.region_bytes
        return {"arena": self.arena.memory.bytes, "staging": staging} | held

    def _move_shape(self, call: Call, field_bytes: Sequence[int], kernel: str) -> _native.MoveShape:
        geometry, is_gather, chunks = self._geometry, kernel != "scatter", _native.ChunkLayout()
        if self.network is not None:
            grids = [chunk_grid(geometry, call, is_gather)] * 3
            chunks = self._rdma.chunks(field_bytes, is_gather)
        elif is_gather:
            grids = geometry.gathers(field_bytes, call)
        else:
            grids = [geometry.scatter(field_bytes, call)] * 3
        return _native.MoveShape(kernel, is_gather, self.pulls, *grids, chunks)

    def _step_on_rails(self, call: Call, form: Form) -> Step:
        if not call.is_low_latency:
            return self._throughput_step(call, form, None)
        refusal = needs_all_links("low-latency mode")
        if not torch_calls.is_capturing():  # A peer may be in another call, and must hear of it.
            self.announce(call._replace(syncs=True), refusal)
        raise refusal

    def _throughput_step(self, call: Call, form: Form, decode: _native.DecodeCall | None) -> Step:
        # For kernels that wait for no peer. Only work beside the call has a use for other SMs.
        takes_all = form.elastic is not None and not form.overlaps
        local_blocks = self.max_blocks if takes_all else min(call.num_sms, self.max_blocks)

        def make(meta_words: int, types: Fields, kernel: str) -> _native.ThroughputCall:
            more = {"token_meta_words": meta_words, "may_be_decoded": decode is not None}
            field_bytes = [kind.num_bytes if kind else 0 for kind in types]
            return _native.ThroughputCall(
                self.launcher.endpoint,
                describe(call),
                throughput.constants(call, form, self.launcher, **more),
                field_bytes,
                self._move_shape(call, field_bytes, kernel),
                local_blocks,
                warp_buffer_bytes(self._geometry.local_shared_bytes, _native.ELASTIC_THREADS // 32),
                decode,
            )

        parts = call, form, self.launcher, self.arena, make
        if call.kind not in COMBINES:
            return throughput.Dispatch(*parts)
        has_spare_sms = call.num_sms <= min(local_blocks // 4, _FEW_SMS)
        return throughput.Combine(*parts, self.pulls, has_spare_sms, self.max_blocks)

"""A rank of vLLM: its all-to-all managers, modular kernel, micro-batches and fault sentinel."""

import os
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from types import SimpleNamespace

import torch
import torch.distributed as dist
import vllm.utils.import_utils
from vllm import forward_context
from vllm.distributed import utils as group_utils
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import config, modular_kernel, topk_weight_and_reduce
from vllm.utils import torch_utils
from vllm.v1.worker import ubatching, workspace

from deep_ep_reference import loopback

from . import stand_ins
from .model import NVFP4_GLOBAL_SCALE, SIZES
from .stand_ins import server
from .worker import BaseWorker

# The next imports offer `deepep_v2` only with a newer NCCL than torch's.
vllm.utils.import_utils._get_runtime_nccl_version = lambda: 23004

from vllm.model_executor.layers.fused_moe import all2all_utils  # noqa: E402
from vllm.v1.worker.sentinel import gpu_worker_sentinel  # noqa: E402

MANAGERS = {
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    "deepep_v2": all2all.DeepEPV2All2AllManager,
}
SILU = modular_kernel.MoEActivation.SILU


class Worker(BaseWorker):
    def __init__(
        self,
        rank,
        backend,
        payload="fp8",
        *,
        expand=False,
        cpu_sync=False,
        multiple_reduction=False,
        fault_tolerance=False,
        **other_sizes,
    ):
        sizes = SIZES[rank.device.type]._replace(**other_sizes)
        if backend == "deepep_low_latency":  # It has one limit on tokens, and no narrow layers.
            sizes = sizes._replace(prefill=sizes.decode, hidden=max(sizes.hidden, 2048))
        super().__init__(rank, payload, sizes)
        self.can_capture = backend != "deepep_high_throughput" and not cpu_sync
        os.environ.update(
            EP_DISABLE_GIN="1",
            VLLM_DEEPEPLL_NVFP4_DISPATCH="1",
            VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION=str(int(multiple_reduction)),
        )
        self._configure(backend, expand, cpu_sync, fault_tolerance)
        torch_utils.current_stream()  # vLLM then leaves the default stream.
        self._comm_stream = torch.cuda.Stream()
        workspace.reset_workspace_manager()
        workspace.init_workspace_manager(rank.device, num_ubatches=2)

        self.manager = MANAGERS[backend](server.ep_group.cpu_group)
        server.ep_group.device_communicator = SimpleNamespace(all2all_manager=self.manager)
        with torch_utils.set_default_torch_dtype(torch.bfloat16):  # As while it loads a model.
            self._layers = [self._layer(backend, payload, expand) for _ in range(2)]
        self.buffer = self._layers[0].prepare_finalize.buffer

    def begin(self, batch, counts, is_prefill, in_halves):
        if in_halves:
            return self._begin_halves(batch, counts)

        def run():
            with forward_context.override_forward_context(_context_for(counts)):
                return self._forward(batch)

        return run

    def after_profile_run(self):
        workspace.current_workspace_manager().reserve_ubatch_workspaces(lane=0)
        if self.can_capture:
            workspace.lock_workspace()

    def shut_down(self):
        super().shut_down()
        self.manager.destroy()

    def masked_ranks(self):
        mask = self._sentinel().query_mask(None)["mask"]
        return [rank for rank, is_masked in enumerate(mask) if is_masked]

    def retry(self, recovery_round, dead_ranks=()):
        """What vLLM has its live workers do after a fault. The dead must be the last ranks.

        Unless a rank is dead, that also replaces the group on which the buffer was built.
        """
        parameters = {
            "dp_master_ip": loopback.ADDRESS,
            "dp_group_rank": self.rank.index,
            "dp_group_size": self.rank.count - len(dead_ranks),
            "recovery_round": recovery_round,
            "recovery_store_port": self._store_port,
            "dead_dp_ranks": dead_ranks,
        }
        self._sentinel(bool(dead_ranks)).retry(SimpleNamespace(params=parameters))

    def _configure(self, backend, expand, cpu_sync, fault_tolerance):
        rank = self.rank
        parallel = SimpleNamespace(
            all2all_backend=backend,
            all2all_timeout_seconds=None,
            cpu_distributed_timeout=None,
            data_parallel_size=rank.count,
            enable_eplb=True,
            enable_fault_tolerance=fault_tolerance,
            eplb_config=SimpleNamespace(rebalance=True),
            prefill_context_parallel_size=1,
            tensor_parallel_size=1,
            world_size=1,
        )
        server.current_vllm_config = SimpleNamespace(
            parallel_config=parallel,
            kernel_config=SimpleNamespace(
                deepep_v2_do_expand=expand, deepep_v2_do_cpu_sync=cpu_sync
            ),
            speculative_config=None,
        )
        per_node = int(os.environ.get("DEEP_EP_FAST_RANKS_PER_NODE", rank.count))
        server.shares_a_node = [other < per_node for other in range(rank.count)]
        server.tp_group = server.pp_group = SimpleNamespace(rank_in_group=0, world_size=1)
        if fault_tolerance:
            self._start_recovery_store()
        for name in ("dp_group", "ep_group", "eplb_group"):
            group = self._stateless_group(name) if fault_tolerance else rank.group
            place = {"rank_in_group": rank.index, "world_size": rank.count}
            setattr(server, name, SimpleNamespace(cpu_group=group, **place))

    def _start_recovery_store(self):
        self._store = loopback.start_store() if self.rank.index == 0 else None
        ports = [self._store and self._store.port]
        dist.broadcast_object_list(ports, group=self.rank.group, group_src=0)
        (self._store_port,) = ports

    def _stateless_group(self, name):
        """One that torch's registry does not know."""
        host, index = loopback.ADDRESS, self.rank.index
        store = group_utils.get_cached_tcp_store_client(host, self._store_port)
        listener = None
        if index == 0:
            _, (listener,) = group_utils.allocate_group_ports(store, name, host, 1)
        (port,) = group_utils.fetch_group_ports(store, name, 1)
        return group_utils.stateless_init_torch_distributed_process_group(
            host, port, index, self.rank.count, "gloo", listen_socket=listener
        )

    def _sentinel(self, has_scaled_down=False):
        runner = SimpleNamespace(
            req_states=SimpleNamespace(req_id_to_index={}),
            eplb_state=SimpleNamespace(ft_reset_epoch=0, model_states={}),
            eep_eplb_suppressed=has_scaled_down,
        )
        settings = server.current_vllm_config
        return gpu_worker_sentinel.WorkerSentinel(
            SimpleNamespace(
                rank=self.rank.index,
                vllm_config=settings,
                parallel_config=settings.parallel_config,
                model_runner=runner,
            )
        )

    def _layer(self, backend, payload, expand):
        rank, sizes, num_experts = self.rank, self.sizes, self.model.num_experts
        parallel = config.FusedMoEParallelConfig(
            **dict.fromkeys(("tp_size", "pcp_size", "sp_size"), 1),
            **dict.fromkeys(("tp_rank", "pcp_rank"), 0),
            **dict.fromkeys(("dp_size", "ep_size"), rank.count),
            **dict.fromkeys(("dp_rank", "ep_rank"), rank.index),
            use_ep=True,
            all2all_backend=backend,
            enable_eplb=False,
        )
        moe = config.FusedMoEConfig(
            num_experts=num_experts,
            experts_per_token=sizes.topk,
            hidden_dim=sizes.hidden,
            intermediate_size=128,
            num_local_experts=sizes.local_experts,
            num_logical_experts=num_experts,
            activation=SILU,
            device=rank.device,
            routing_method=config.RoutingMethodType.Default,
            moe_parallel_config=parallel,
            in_dtype=torch.bfloat16,
            max_num_tokens=sizes.prefill,
        )
        quantization = self._quantization(payload)
        exchange = all2all_utils.maybe_make_prepare_finalize(
            moe, quantization, expert_input_alignment=128 if expand else 1
        )
        experts = Experts(self.model, payload, exchange, moe, quantization)
        return modular_kernel.FusedMoEKernel(exchange, experts)

    def _quantization(self, payload):
        make = config.FusedMoEQuantConfig.make
        if payload == "nvfp4":
            shape, kind = (self.sizes.local_experts,), torch.float32
            scales = torch.full(shape, NVFP4_GLOBAL_SCALE, dtype=kind, device=self.rank.device)
            return make("nvfp4", a1_gscale=scales)
        if payload == "mxfp8":
            return make("mxfp8", block_shape=[1, 32], is_scale_swizzled=False)
        return make() if payload == "bf16" else make(torch.float8_e4m3fn, block_shape=[128, 128])

    @torch.inference_mode()
    def _forward(self, batch):
        matrices, num_experts = self.model.local_factors[:, None], self.model.num_experts
        return [
            layer.apply(x, matrices, matrices, weights, ids, SILU, num_experts, None, False)
            for layer, (x, ids, weights) in zip(self._layers, batch.by_layer(), strict=True)
        ]

    def _begin_halves(self, batch, counts):
        """Each half has a thread, and they take turns. They start before a capture does."""
        stream, ready = torch.cuda.current_stream(), threading.Barrier(3)
        halves = [count // 2 for count in counts], [count - count // 2 for count in counts]
        contexts = ubatching.make_ubatch_contexts(
            2,
            torch_utils.current_stream(),
            self._comm_stream,
            [_context_for(half) for half in halves],
            ready,
            "dispatch-combine-overlap",
        )
        results = [Future(), Future()]

        def run_half(context, half, result):
            try:
                if self.rank.device.type == "cuda":
                    torch.cuda.set_device(self.rank.device)
                    stream.query()  # Gives this thread its CUDA context.
                torch.cuda.set_stream(context.compute_stream)
                with context:
                    outputs = self._forward(half)
                result.set_result(outputs)
            except BaseException as error:
                result.set_exception(error)

        for work in zip(contexts, batch.halves(), results, strict=True):
            threading.Thread(target=run_half, args=work, daemon=True).start()
        ready.wait(60)

        def run():
            with forward_context.override_forward_context(None):
                contexts[0].cpu_wait_event.set()
                done, _ = wait(results, 60, FIRST_EXCEPTION)
            for result in done:
                result.result()  # Raises the cause, and not the other half's wait for its turn.
            return [torch.cat(parts) for parts in zip(*(r.result(0) for r in results), strict=True)]

        return run


def _context_for(counts):
    tokens = forward_context.DPMetadata(torch.tensor(counts))
    return forward_context.ForwardContext({}, None, {}, dp_metadata=tokens)


class Experts(modular_kernel.FusedMoEExpertsModular):
    """Hands what was dispatched to the stand-ins, and checks what vLLM's GEMMs rely on."""

    def __init__(self, model, payload, exchange, moe, quantization):
        self._model, self._payload, self._format = model, payload, exchange.activation_format
        batched = exchange.max_num_tokens_per_rank(), exchange.num_dispatchers()
        super().__init__(moe, quantization, *(batched if self._format.is_batched else ()))

    def activation_format(self):
        return self._format

    def supports_packed_ue8m0_act_scales(self):
        return self._payload == "ue8m0"

    def workspace_shapes(self, num_rows, *_):
        experts = (len(self._model.local_factors),) if self._format.is_batched else ()
        return (1,), (1,), (*experts, num_rows, self._model.sizes.hidden)

    def finalize_weight_and_reduce_impl(self):
        if self._format.is_batched:
            return topk_weight_and_reduce.TopKWeightAndReduceDelegate()
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def apply(self, output, hidden_states, a1q_scale, topk_ids, topk_weights, **others):
        rows, factors = self._decoded(hidden_states, a1q_scale), self._model.local_factors
        counts = others["expert_tokens_meta"].expert_num_tokens
        if self._format.is_batched:
            output.copy_(stand_ins.batched_experts(rows, counts, factors))
            return
        local_ids = topk_ids - self._model.first_expert
        y = stand_ins.routed_experts(rows, local_ids, topk_weights, factors)
        if counts is not None:  # An assertion would wait for the GPU, which a capture forbids.
            experts = torch.arange(len(factors), device=y.device)
            y = y.masked_fill(((local_ids[..., None] == experts).sum((0, 1)) != counts).any(), 0)
        output.copy_(y)

    def _decoded(self, data, scales):
        if self._payload == "bf16":
            assert (data.dtype, scales) == (torch.bfloat16, None)
            return data
        if self._payload == "nvfp4":
            return stand_ins.from_nvfp4(data, scales) / NVFP4_GLOBAL_SCALE
        kind = {"fp8": torch.float32, "ue8m0": torch.int32, "mxfp8": torch.uint8}[self._payload]
        assert (data.dtype, scales.dtype) == (torch.float8_e4m3fn, kind)
        assert not self._format.is_batched or scales.stride(1) == 1
        return stand_ins.from_fp8(data, scales)


Experts.__abstractmethods__ = frozenset()  # The rest only help vLLM to choose among its kernels.

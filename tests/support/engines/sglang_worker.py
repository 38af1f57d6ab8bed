"""A rank of SGLang: its dispatchers, their buffers, and its two kinds of overlap."""

import json
import os
from types import SimpleNamespace

import torch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2

# isort: split
from sglang.srt.batch_overlap import single_batch_overlap, two_batch_overlap
from sglang.srt.model_executor.runner_utils import deepep_adapter

from . import stand_ins
from .model import NVFP4_GLOBAL_SCALE, SIZES
from .stand_ins import server
from .worker import BaseWorker

ALIGNMENT = 128
BLACKWELL_PAYLOADS = "ue8m0", "mxfp8", "nvfp4", "nvfp4 per token"
# A value of `--deepep-config`.
TUNING = {"num_sms": 16, "num_max_nvl_chunked_send_tokens": 8}


class Worker(BaseWorker):
    def __init__(self, rank, backend, payload="fp8", *, overlaps_combine=False, **other_sizes):
        super().__init__(rank, payload, SIZES[rank.device.type]._replace(**other_sizes))
        self._payload = payload
        self._is_v2, self._overlaps_combine = backend == "deepep_v2", overlaps_combine
        self.can_overlap_halves = not (self._is_v2 or overlaps_combine)
        self._runner = utils.MoeRunnerBackend(
            "flashinfer_cutedsl" if payload.startswith("nvfp4") else "deep_gemm"
        )
        os.environ.update(
            SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(self.sizes.decode),
            SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(self.sizes.prefill),
        )
        self._configure(backend)
        self._side_stream = torch.cuda.Stream()
        self._layers = [self._v2_layer() if self._is_v2 else self._layer() for _ in range(2)]
        self._layers[0].prebuild()
        holder = deepep_v2.DeepEPv2Buffer if self._is_v2 else deepep.DeepEPBuffer
        self.buffer = holder._state().buffer
        self._graph_adapter = deepep_adapter.DeepEPCudaGraphRunnerAdapter()

    def begin(self, batch, counts, is_prefill, in_halves):
        server.is_extend_in_batch = is_prefill
        run_layer = self._run_in_halves if in_halves else self._run
        return lambda: [*map(run_layer, self._layers, batch.by_layer())]

    def after_profile_run(self):
        self._graph_adapter.capture(is_extend_in_batch=False)

    def before_replay(self):
        self._graph_adapter.replay()

    def shut_down(self):
        super().shut_down()
        self.buffer.destroy()  # SGLang itself keeps it until the process ends.
        server.resources.buffers.clear()

    def _configure(self, backend):
        server.is_blackwell = is_blackwell = self._payload in BLACKWELL_PAYLOADS
        server.DEEPGEMM_BLACKWELL = server.DEEPGEMM_SCALE_UE8M0 = is_blackwell
        server.ENABLE_JIT_DEEPGEMM = server.DEEPGEMM_NEED_TMA_ALIGNED_SCALES = True
        tuning = json.dumps(dict.fromkeys(("normal_dispatch", "normal_combine"), TUNING))
        moe = SimpleNamespace(
            a2a_backend=utils.MoeA2ABackend(backend),
            deepep_mode=utils.DeepEPMode.AUTO,
            deepep_config=tuning if is_blackwell else "",
            deepep_v2_mode="hybrid" if "DEEP_EP_FAST_RANKS_PER_NODE" in os.environ else "direct",
            tbo_enabled=self.can_overlap_halves,
            sbo_enabled=self._overlaps_combine,
        )
        server.flags = server.exec = SimpleNamespace(moe=moe)
        server.parallel = SimpleNamespace(attn_dp_size=self.rank.count, tp_group=None)
        vars(server).setdefault("resources", SimpleNamespace(buffers={}))
        deepep.DeepEPConfig._instance = None

    def _arguments(self):
        return {
            "group": self.rank.group,
            "router_topk": self.sizes.topk,
            "num_experts": self.model.num_experts,
            "num_local_experts": self.sizes.local_experts,
            "hidden_size": self.sizes.hidden,
            "params_dtype": torch.bfloat16,
        }

    def _layer(self):
        dispatcher = two_batch_overlap.MaybeTboDeepEPDispatcher(
            runner_backend=self._runner,
            permute_fusion=True,
            deepep_mode=utils.DeepEPMode.AUTO,
            async_finish=True,
            return_recv_hook=True,
            **self._arguments(),
        )
        global_scale = torch.tensor(NVFP4_GLOBAL_SCALE, device=self.rank.device)
        quantization = {
            "bf16": {"dispatcher_output_dtype": "bf16"},
            "nvfp4": {"input_global_scale": global_scale},
            "nvfp4 per token": {
                "dispatcher_output_dtype": "nvfp4",
                "nvfp4_per_token_activation": True,
            },
        }
        dispatcher.set_quant_config(quantization.get(self._payload, {}))
        return dispatcher

    def _v2_layer(self):
        return deepep_v2.DeepEPv2Dispatcher(
            use_fp8_dispatch=self._payload != "bf16",
            activation_scale_block_size=32 if self._payload == "mxfp8" else 128,
            **self._arguments(),
        )

    def _run(self, dispatcher, batch):
        received = dispatcher.dispatch(**_inputs(batch))
        results = self._experts(received)
        if not self._overlaps_combine or server.is_extend_in_batch:
            return dispatcher.combine(combine_input=results)

        # In the order of the hooks of SGLang's DeepSeek model.
        for_combine, for_gemm, details = single_batch_overlap.compute_overlap_args(
            received, self._side_stream, self._runner
        )
        assert for_combine.overlap == (self._payload != "ue8m0")
        dispatcher.set_overlap_args(for_combine, details)
        if for_gemm is None:
            details["record_event_after_down"].record()
        else:
            block_rows, threshold = None, for_gemm.num_sms
            if not server.is_blackwell:  # DeepGEMM chooses these for each call.
                block_rows, threshold = 128 if len(batch.x) == self.sizes.decode else 64, 28
                details.update(block_m=block_rows, threshold=threshold)
            rows = stand_ins.signalling_gemm(
                results.hidden_states, received.masked_m, for_gemm, block_rows, threshold
            )
            results = results._replace(hidden_states=rows)
        y = dispatcher.combine(combine_input=results)
        dispatcher.clear_overlap_args()
        return y

    def _run_in_halves(self, dispatcher, batch):
        """Each half's transfer is under way while the other half computes."""
        halves = [{"tbo_subbatch_index": index} for index in range(2)]
        for half, tokens in zip(halves, batch.halves(), strict=True):
            dispatcher.dispatch_a(**half, **_inputs(tokens))
        for half in halves:
            dispatcher.combine_a(**half, combine_input=self._experts(dispatcher.dispatch_b(**half)))
        return torch.cat([dispatcher.combine_b(**half) for half in halves])

    def _experts(self, received):
        """Hands what was dispatched to the stand-ins, and checks what SGLang's GEMMs rely on."""
        rows, factors = self._decoded(received), self.model.local_factors
        ids, weights = received.topk_ids, received.topk_weights
        if received.format.is_deepep_ll():
            y = stand_ins.batched_experts(rows, received.masked_m, factors)
            return deepep.DeepEPLLCombineInput(y, ids, weights)
        if self._is_v2 and received.is_expanded:
            ids = _experts_of_rows(len(rows), received.psum_num_recv_tokens_per_expert)
            y = stand_ins.routed_experts(rows, ids[:, None], weights[:, None], factors)
            return deepep_v2.DeepEPv2CombineInput(y, None)

        counts = torch.bincount(ids[ids >= 0], minlength=len(factors))
        aligned, y = _aligned(counts), stand_ins.routed_experts(rows, ids, weights, factors)
        if self._is_v2:
            assert received.psum_num_recv_tokens_per_expert.tolist() == aligned.cumsum(0).tolist()
            return deepep_v2.DeepEPv2CombineInput(y, weights)
        assert received.num_recv_tokens_per_expert == aligned.tolist()
        return deepep.DeepEPNormalCombineInput(y, ids, weights)

    def _decoded(self, received):
        data, scales = received.hidden_states, received.hidden_states_scale
        is_low_latency, is_fp4 = received.format.is_deepep_ll(), self._payload.startswith("nvfp4")
        if self._payload == "bf16" or (is_fp4 and not is_low_latency):
            assert (data.dtype, scales) == (torch.bfloat16, None)
            return data
        if self._payload == "nvfp4":
            return stand_ins.from_nvfp4(data.permute(2, 0, 1), scales) / NVFP4_GLOBAL_SCALE
        if is_fp4:
            assert received.per_token_scale.is_contiguous()
            return stand_ins.from_nvfp4(data, scales) * received.per_token_scale[..., None]
        kind = torch.int32 if server.is_blackwell else torch.float32
        assert (data.dtype, scales.dtype) == (torch.float8_e4m3fn, kind)
        if is_low_latency:
            assert scales.stride(1) == 1
        elif self._is_v2 and server.is_blackwell and len(data) > 1:
            assert scales.stride() == (1, len(data) + -len(data) % 4)
        return stand_ins.from_fp8(data, scales)


def _inputs(batch):
    routing = SimpleNamespace(topk_ids=batch.ids.int(), topk_weights=batch.weights)
    return {"hidden_states": batch.x, "topk_output": routing}


def _aligned(counts):
    return (counts + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _experts_of_rows(num_rows, ends):
    """For the expanded layout. A row that holds no token gets -1."""
    rows = torch.arange(num_rows, dtype=ends.dtype, device=ends.device)
    experts = torch.searchsorted(_aligned(ends), rows, right=True).clamp_max(len(ends) - 1)
    return torch.where(rows < ends[experts], experts, -1)

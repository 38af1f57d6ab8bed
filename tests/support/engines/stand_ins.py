"""All that stands in for the engines' compiled parts, and for the server around their classes.

docs/frameworks/README.md lists it. The casts are right only for `model`'s values, which they keep
exactly.
"""

import json
import logging
import threading
from contextlib import nullcontext
from enum import Enum
from types import SimpleNamespace

import torch

from deep_ep_reference import loopback

# What the engines ask of their server. Each worker sets its part.
server = SimpleNamespace()


# Casts


def to_fp8(x, group_size):
    """The data, and each group's scale as a biased exponent."""
    groups = x.float().unflatten(1, (-1, group_size))
    exponents = _exponent_of(groups.abs().amax(2).clamp_min(1e-4)) - 8
    data = groups / power_of_two(exponents)[..., None]
    return data.flatten(1).to(torch.float8_e4m3fn), exponents


def from_fp8(data, scales):
    if scales.dtype == torch.int32:  # Four exponents in each.
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=scales.device)
        scales = (scales[..., None] >> shifts).flatten(-2) & 255
    return _scaled(data.float(), scales if scales.is_floating_point() else power_of_two(scales))


def to_nvfp4_per_token(x, *_, **__):
    token_scales = power_of_two(_exponent_of(x.float().abs().amax(1)) - 8)
    groups = (x / token_scales[:, None]).unflatten(1, (-1, 16))
    scales = power_of_two(_exponent_of(groups.abs().amax(2)) - 2)
    values = (groups / scales[..., None]).flatten(1)
    sizes = values.abs()
    codes = torch.where(sizes <= 2, 2 * sizes, (sizes + 2).clamp_max(7)) + 8 * (values < 0)
    data = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return data, scales.to(torch.float8_e4m3fn), token_scales


def from_nvfp4(data, swizzled_scales):
    """Reads `[L, m, H / 2]` and its scales by address, as FlashInfer's grouped GEMM does."""
    scales = swizzled_scales.view(torch.float8_e4m3fn).permute(5, 2, 4, 0, 1, 3)
    assert data.dtype == torch.uint8 and data.is_contiguous() and scales.is_contiguous()
    assert scales.shape[3:] == (32, 4, 4)
    scales = scales.float().permute(0, 1, 4, 3, 2, 5).flatten(4).flatten(1, 3)
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    sizes = (codes & 7).float()
    sizes = torch.where(sizes <= 4, sizes / 2, sizes - 2 + (sizes == 7))
    return _scaled(torch.where(codes < 8, sizes, -sizes), scales[:, : data.shape[1]])


def power_of_two(biased_exponents):
    return (biased_exponents.int() << 23).view(torch.float32)


def _exponent_of(positive):
    return positive.view(torch.int32) >> 23


def _scaled(values, scales):
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def _vllm_fp8(x, group_size, column_major_scales):
    assert not column_major_scales
    data, exponents = to_fp8(x, group_size)
    return data, power_of_two(exponents)


def _vllm_mxfp8(x, is_swizzled, _alignment):
    assert not is_swizzled
    data, exponents = to_fp8(x, 32)
    return data, exponents.to(torch.uint8)


def _sglang_fp8(x, group_size, column_major_scales, scale_tma_aligned, scale_ue8m0):
    data, exponents = to_fp8(x, group_size)
    scales = exponents.to(torch.uint8).view(torch.int32) if scale_ue8m0 else power_of_two(exponents)
    if column_major_scales:
        padding = -len(x) % 4 if scale_tma_aligned else 0
        scales = scales.new_empty(scales.shape[1], len(x) + padding).T[: len(x)].copy_(scales)
    return data, scales


# Experts. Rows that hold no token become NaN, which shows in any sum that reads them.


def batched_experts(rows, counts, factors):
    """For `[L, m, H]` rows, of which each expert has the first `counts`."""
    assert counts.dtype == torch.int32
    is_token = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
    return torch.where(is_token[..., None], rows.bfloat16() * factors[:, None], torch.nan)


def routed_experts(rows, local_ids, weights, factors):
    """For `[N, H]` rows: the weighted sum over those of each row's experts that are local."""
    is_local = (local_ids >= 0) & (local_ids < len(factors))
    weights = torch.where(is_local, weights, 0).bfloat16()
    slots = zip(weights.T, torch.where(is_local, local_ids, 0).T, strict=True)
    factor = sum(weight[:, None] * factors[ids] for weight, ids in slots)
    return torch.where(is_local.any(1, keepdim=True), rows.bfloat16() * factor, torch.nan)


def signalling_gemm(results, counts, overlap, block_rows, threshold):
    """Starts to copy `results`, late and block by block, and signals as the down GEMMs do.

    With `block_rows` each block that holds a token has a signal, and otherwise each expert. A
    signal stays one short of `threshold` until its rows are written.
    """
    out, (num_experts, num_rows, _) = torch.full_like(results, torch.nan), results.shape
    starts = range(0, num_rows, block_rows or num_rows)
    signals = overlap.signal.view(torch.int32)[: num_experts * len(starts)].view(num_experts, -1)
    has_work = torch.stack([counts > start for start in starts], 1) | (block_rows is None)
    signals += has_work * (threshold - 1)
    overlap.start_event.record()

    def write():
        for block, start in reversed([*enumerate(starts)]):
            rows = slice(start, start + starts.step)
            for expert in reversed(range(num_experts)):
                out[expert, rows] = results[expert, rows]
                signals[expert, block] += has_work[expert, block]

    if out.is_cuda:
        torch.cuda._sleep(4_000_000)
        write()
    else:
        threading.Timer(0.03, write).start()
    return out


class _GlobalIds:
    """vLLM's one Triton kernel on this path. On a GPU the real one runs."""

    def __init__(self, _kernel):
        pass

    def __getitem__(self, _grid):
        return self._run

    @staticmethod
    def _run(ids, running_sums, _num_sums, first_expert, *_, **__):
        is_valid = (ids >= 0) & (torch.arange(len(ids)) < running_sums[-1])[:, None]
        ids.copy_(torch.where(is_valid, ids + first_expert, -1))


# The server


class _GraphMode(Enum):
    NONE = 0

    def is_valid_runtime_mode(self):
        return True


def device_properties(*_, **__):
    return SimpleNamespace(multi_processor_count=132)


def _returning(value, *names):
    return dict.fromkeys(names, lambda *_, **__: value)


def _from_server(*names):
    """For each name, `get_<name>()`."""
    return {f"get_{name}": lambda name=name: getattr(server, name) for name in names}


def _logger(name):
    logger = logging.getLogger(name)
    logger.debug_once = logger.info_once = logger.warning_once = lambda *_, **__: None
    return logger


def _for_vllm(device_type):
    if device_type == "cuda":
        import triton
        import triton.language as tl
    else:
        triton = SimpleNamespace(jit=_GlobalIds, cdiv=lambda count, size: -(-count // size))
        tl = SimpleNamespace(constexpr=None, dtype=None)
    platform = SimpleNamespace(
        **_returning(True, "is_cuda", "is_cuda_alike"),
        **_returning(False, "is_rocm", "is_xpu", "is_cpu"),
        **_returning(torch.float8_e4m3fn, "fp8_dtype"),
        simple_compile_backend=None,
    )
    amd_features = "is_fused_moe_enabled", "is_fusion_moe_shared_experts_enabled"
    flashinfer_features = "has_flashinfer_nvlink_one_sided", "has_flashinfer_nvlink_two_sided"
    return {
        "per_token_group_quant_fp8": _vllm_fp8,
        "mxfp8_e4m3_quantize": _vllm_mxfp8,
        "triton": triton,
        "tl": tl,
        "current_platform": platform,
        "rocm_aiter_ops": SimpleNamespace(**_returning(False, *amd_features)),
        "CUDAGraphMode": _GraphMode,
        "init_logger": _logger,
        "suppress_stdout": nullcontext,
        "get_tcp_uri": lambda host, port: f"tcp://{host}:{port}",
        "in_the_same_node_as": lambda *_, **__: server.shares_a_node,
        **_returning(loopback.ADDRESS, "get_ip"),
        **_returning(device_type == "cuda", "is_pin_memory_available"),
        **_returning(False, "is_torch_equal_or_newer", *flashinfer_features),
        **_from_server("current_vllm_config", "dp_group", "ep_group", "eplb_group"),
        **_from_server("tp_group", "pp_group"),
    }


def _for_sglang(_device_type):
    logging.Logger.info_once = logging.Logger.debug  # SGLang adds it too.
    events = "on_deepep_dispatch_normal", "on_deepep_dispatch_low_latency"
    recorder = SimpleNamespace(**_returning(None, *events))
    context = SimpleNamespace(**_returning(False, "is_config_namespace_published"))
    return {
        "sglang_per_token_group_quant_fp8": _sglang_fp8,
        "nvfp4_quantize": to_nvfp4_per_token,
        "SfLayout": SimpleNamespace(layout_linear=None),
        "deep_gemm_wrapper": server,
        "load_json_config": json.loads,
        "is_blackwell": lambda: server.is_blackwell,
        "is_mnnvl_fabric_supported": lambda _: server.is_blackwell,
        **_returning(1.0, "nvfp4_per_token_scale_inv"),
        **_returning(True, "is_cuda", "is_flashinfer_available"),
        **_returning(False, "is_npu", "is_hip", "is_sail", "use_aiter"),
        **_returning((12, 9), "get_cuda_version"),
        **_returning(None, "get_server_args"),
        **_returning(context, "get_context"),
        **_returning(recorder, "get_global_expert_distribution_recorder"),
        **_from_server("flags", "exec", "parallel", "resources", "is_extend_in_batch"),
    }


BY_ENGINE = {"vllm": _for_vllm, "sglang": _for_sglang}

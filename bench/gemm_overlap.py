"""The experts' last GEMM and a low-latency combine: in turn, and overlapped."""

from functools import partial

import torch
import torch.distributed as dist

import timing
from subjects import Figures, Subject
from workloads import Batch, Workload

_LOCAL_EXPERTS = 8  # As DeepSeek-V3 has on 32 ranks.


def step(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Both include a dispatch. The GEMM has the rank's SMs, less those that send beside it."""
    import signalling_gemm as gemm  # Only torch's builds for CUDA bring Triton.

    (hidden, topk, _, depth), (x, _, weights), device = workload.shape, batch, subject.device
    num_experts, buffer = _LOCAL_EXPERTS * dist.get_world_size(), subject.buffer()
    ids = torch.rand(len(x), num_experts, device=device).topk(topk).indices
    dispatch = partial(buffer.low_latency_dispatch, x, ids, len(x), num_experts)
    out = dispatch(use_fp8=False)[0]
    rows = torch.randn(*out.shape[:2], depth, device=device).bfloat16()
    matrices = torch.randn(_LOCAL_EXPERTS, hidden, depth, device=device).bfloat16()
    share = timing.share_of_sms(device)
    beside, num_signals = torch.cuda.Stream(), len(out) * -(-out.shape[1] // gemm.BLOCK_ROWS)

    def run(combines: bool = True, overlaps: bool = False) -> torch.Tensor | None:
        _, counts, handle, _, _ = dispatch()
        signals = counts.new_zeros(num_signals)
        if overlaps:
            beside.wait_stream(torch.cuda.current_stream())
        gemm.multiply(rows, matrices, counts, out, signals, share - overlaps * num_sms)
        combine = partial(buffer.low_latency_combine, out, ids, weights, handle)
        if not overlaps:
            return combine()[0] if combines else None
        sizes = {"block_m": gemm.BLOCK_ROWS, "threshold": -(-hidden // gemm.BLOCK_COLUMNS)}
        with torch.cuda.stream(beside):
            sums: torch.Tensor
            sums, _, _ = combine(overlap=True, comp_signal=signals, num_sms=num_sms, **sizes)
        torch.cuda.current_stream().wait_stream(beside)
        return sums

    wanted = run()
    subject.check("GEMM", out[0, 0], (matrices[0] @ rows[0, 0]).float())
    out.fill_(torch.nan)
    got = run(overlaps=True)
    assert got is not None and wanted is not None and torch.equal(got, wanted)
    calls = {
        "without combine": (False, False),
        "in turn": (True, False),
        "overlapped": (True, True),
    }
    return subject.time({name: partial(run, *how) for name, how in calls.items()}, in_graph=True)

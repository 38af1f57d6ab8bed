"""What our kernels post through NVSHMEM's IBGDA device code, in groups that no one GPU holds."""

from unittest import mock

import pytest
import torch

import ibgda_queues
import late_network
from deep_ep_conformance import RankPool
from deep_ep_fast import PeerTimeout
from deep_ep_fast.cuda import decode_steps
from deep_ep_fast.cuda.decode import Decode
from deep_ep_fast.cuda.geometry import Geometry
from deep_ep_fast.cuda.recv_buffer import RecvBuffer
from deep_ep_fast.interface import Request
from deep_ep_reference import LOW_LATENCY_DISPATCH, Call, Signature
from deep_ep_reference.low_latency import expert_shape

WHOLE_CALL, SLOT_BYTES = 1 << 18, 64 << 20
RELEASED_SIGNAL = (  # How 0.1.0 set a flag.
    "transport/transport.cuh",
    "nvshmemx_signal_op(flag_of(signal), signal.value, operation_of(signal), pe);",
    "nvshmem_ulonglong_p(signal.flag, signal.value, pe);",
)


@pytest.fixture(scope="module")
def one_rank():
    with RankPool(1, "cuda") as pool:
        yield pool


def test_the_state_compiles_against_nvshmems_headers(tmp_path):
    assert ibgda_queues.compile_state(tmp_path).fill


def time_out_in_a_handshake(_rank, folder, num_ranks):
    """Returns what each queue holds: the kinds of work, and the peers that their keys name."""
    lone = ibgda_queues.LoneRank(ibgda_queues.compile_state(folder), num_ranks)
    with pytest.raises(PeerTimeout):
        lone.launcher.exchange_headers(Call(Signature("start-up", "fast"), 0.05, syncs=True), None)
    queues = lone.queues()
    assert len({queue[0].source for queue in queues[1:]}) == num_ranks - 1
    return [[(one.kind, one.pe) for one in queue] for queue in queues]


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [64, 256])
def test_each_peer_gets_our_header_its_flag_and_our_failure(one_rank, tmp_path, num_ranks):
    (queues,) = one_rank.run(time_out_in_a_handshake, tmp_path, num_ranks)
    wanted = [[("write", pe), ("set", pe), ("set", pe)] for pe in range(1, num_ranks)]
    assert queues == [[], *wanted]


def with_the_released_signal(*arguments):
    with late_network.planted(*RELEASED_SIGNAL):
        return time_out_in_a_handshake(*arguments)


@pytest.mark.gpu
def test_nvshmem_p_would_send_a_full_warps_flags_to_one_peer(one_rank, tmp_path):
    if ibgda_queues.library().release >= (3, 6):
        pytest.skip("NVSHMEM has corrected that")
    (queues,) = one_rank.run(with_the_released_signal, tmp_path, 64, timeout=200)
    # Beside its header and that flag, each peer should have got our failure once.
    assert sorted(len(queue) - 2 for queue in queues[1:]) == [0] * 31 + [1] * 31 + [32]


def dispatch_to_nobody(_rank, folder, num_ranks):
    lone = ibgda_queues.LoneRank(ibgda_queues.compile_state(folder), num_ranks)
    tokens, hidden, topk, launcher = 24, 1024, 8, lone.launcher
    sizes = {"hidden": hidden, "topk": topk, "num_experts": 2 * num_ranks, "max_tokens": tokens}
    signature = Signature(LOW_LATENCY_DISPATCH, "fast", row_type=torch.bfloat16, **sizes)
    call = Call(signature, 0.05)
    shape, decode = (
        expert_shape(call, num_ranks),
        Decode(launcher, Geometry(num_ranks, 131, 0, 0, 0, False), None),
    )
    memory = RecvBuffer(
        SLOT_BYTES, 0, SLOT_BYTES, frozenset(), [lone.heap.data_ptr() + lone.free], 0
    )
    with mock.patch.object(decode.recv_buffers, "provide", return_value=memory):
        native = decode.prepare(call, shape, 2)
    x = torch.randn(tokens, hidden, device="cuda").bfloat16()
    ids = torch.rand(tokens, 2 * num_ranks, device="cuda").topk(topk).indices
    decode_steps.PaddedDispatch(call, shape, launcher, native, None)(Request(x, None, ids))
    launcher.drain(10)
    assert isinstance(launcher.failure(), PeerTimeout)

    for pe, queue in list(enumerate(lone.queues()))[1:]:
        assert {one.pe for one in queue} == {pe}
        assert sum(one.value for one in queue if one.kind == "add") == WHOLE_CALL
        # By their places there: the header, the counts and the slots, and then any rows.
        writes = sorted(one for one in queue if one.kind == "write")
        rows = [lone.heap[one.source : one.source + one.value] for one in writes[2:]]
        sent = torch.cat([lone.heap[:0], *rows]).view(torch.bfloat16).view(-1, hidden)
        assert torch.equal(sent, x[(ids // 2 == pe).any(1)]), pe


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [64, 256])
def test_each_peer_gets_its_own_rows_and_one_whole_call(one_rank, tmp_path, num_ranks):
    one_rank.run(dispatch_to_nobody, tmp_path, num_ranks)

"""`backend="check"` finds planted faults. On a CPU, a reference stands in for the fast path."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from decoding import Decoding
from deep_ep_fast import BackendUnavailable, CheckFailed
from faults import stand_in_for_the_fast_path
from support import new_buffer, on_ranks, raises_promptly

FP8 = torch.float8_e4m3fn


def checking_buffer(rank):
    with stand_in_for_the_fast_path(rank) if rank.device.type == "cpu" else nullcontext():
        return new_buffer(rank, backend="check")


@contextmanager
def spoiled(buffer, operation, field, index):
    """On rank 1, one bit is wrong in that field of the fast path's result."""
    prepare = buffer._session.fast.prepare

    def spoil(call, form, request):
        result = prepare(call, form)(request)
        is_chosen = buffer.rank == 1 and call.signature.operation == operation
        if is_chosen and (tensor := getattr(result, field)) is not None:
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
            tensor.view(bits[tensor.element_size()])[index] ^= 1
        return result

    with mock.patch.object(buffer._session.fast, "prepare", lambda *given: partial(spoil, *given)):
        yield


# Every token goes to every expert, so row 9 of 12 is token 1 of rank 2.
ROW_NINE = "That row is token 1 of source rank 2"
SUM = "That row is token 3, a sum of rows from rank 0, rank 1, rank 2"
FAULTS = {
    "recv_x[9, 5]": ("dispatch", "rows", (9, 5), ROW_NINE),
    "recv_topk_idx[9, 0]": ("dispatch", "topk_idx", (9, 0), ROW_NINE),
    "recv_x's scales[9, 2]": ("cached dispatch", "scales", (9, 2), ROW_NINE),
    "combined_x[3, 7]": ("combine", "rows", (3, 7), SUM),
    "combined_topk_weights[3, 1]": ("combine", "topk_weights", (3, 1), SUM),
    "recv_x[1, 9, 5]": ("low_latency_dispatch", "rows", (1, 9, 5), ROW_NINE),
    "recv_count[1]": ("low_latency_dispatch", "counts", 1, "is 13 on the fast"),
    "combined_x[3, 8]": ("low_latency_combine", "rows", (3, 8), SUM),
}


def use_everything(buffer, batch):
    batch.round_trip(buffer)
    handle = batch.dispatch(buffer, num_worst_tokens=20)[4]
    buffer.dispatch((batch.x.to(FP8), batch.weights), handle)
    batch.send(buffer, use_fp8=True, return_recv_hook=True)[-1]()
    batch.decode(buffer)


@pytest.mark.parametrize("place", FAULTS)
@on_ranks(3)
def test_the_first_difference_is_raised_on_all_ranks(rank, place):
    buffer, batch = checking_buffer(rank), Decoding(rank, topk=6)
    *fault, origin = FAULTS[place]
    said = f"on rank 1: {place} is ", "on the reference", origin
    with spoiled(buffer, *fault), raises_promptly(CheckFailed, *said):
        use_everything(buffer, batch)
    use_everything(buffer, batch)
    assert buffer.backend == "check"


@on_ranks(2)
def test_padding_and_the_payload_of_a_nan_do_not_count(rank):
    buffer, batch = checking_buffer(rank), Decoding(rank, topk=4)
    with spoiled(buffer, "dispatch", "rows", (15, 0)):
        rows, *_, handle, _ = batch.dispatch(buffer, num_worst_tokens=16)
    rows[:, 0] = torch.nan
    with spoiled(buffer, "combine", "rows", (0, 0)):
        assert buffer.combine(rows, handle)[0][:, 0].isnan().all()


@on_ranks(2)
def test_there_is_nothing_to_check_without_the_fast_path(cpu):
    with raises_promptly(BackendUnavailable, "no CUDA GPU"):
        new_buffer(cpu, backend="check")

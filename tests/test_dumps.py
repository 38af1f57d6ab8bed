"""The record of calls on disk, and `deep-ep-fast explain`."""

import os
import resource
import shutil
import signal
import stat
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from decoding import Decoding
from deep_ep_fast.cli.app import app
from deep_ep_fast.diagnosis import dumps
from faults import die, eventually, hasty_buffer, in_own_group, run_losing
from support import Batch, logged, new_buffer, on_ranks, times_out, variables

VERSION_1 = Path(__file__).with_name("data") / "dumps_v1"


def explain(*arguments):
    run = CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False)
    return run.exit_code, run.output


def assert_explains(folder, *fragments):
    status, text = explain(folder)
    assert status == 0 and all(fragment in text for fragment in fragments), text
    return text


def daydream(seconds):
    time.sleep(seconds)


def be_killed_while_waiting(rank, folder, how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with variables(dump_dir=folder):
        buffer, batch = new_buffer(rank), Decoding(rank)
    batch.round_trip(buffer)
    batch.decode(buffer)
    dist.barrier(rank.group)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Timer(1, os.kill, (os.getpid(), how)).start()
    daydream(9) if rank.index == 1 else batch.decode(buffer)


@pytest.mark.parametrize(
    "how", [signal.SIGTERM, signal.SIGABRT, signal.SIGKILL], ids=lambda s: s.name
)
def test_the_report_can_be_had_after_all_ranks_were_killed(pool, how, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))  # They end in mid-kernel.
    run_losing(pool.device, [0, 1, 2], be_killed_while_waiting, tmp_path, how)
    assert_explains(
        tmp_path,
        "low_latency_dispatch: rank 0 waited ",
        "rank 1 (global rank 1, host ",
        "never made the call",
        "Its last call was low_latency_combine (call ",
        "in daydream",
        "Only waiting: rank 2.",
    )


def outlive_a_rank(rank, folder):
    with variables(dump_dir=folder):
        buffer, batch = new_buffer(rank), Batch(rank)
    batch.round_trip(buffer)
    dist.barrier(rank.group)
    threading.Timer(0.2 if rank.index == 2 else 1.4, die).start()
    batch.round_trip(buffer) if rank.index != 2 else daydream(9)


def test_a_rank_that_died_first_is_told_from_those_killed_after_it(tmp_path):
    run_losing("cpu", [0, 1, 2], outlive_a_rank, tmp_path)
    assert_explains(tmp_path, "for rank 2.", "had died or stopped while the others still waited")


@on_ranks(2)
def test_a_failure_leaves_its_report_on_disk(rank, tmp_path):
    with variables(dump_dir=tmp_path):
        buffer = hasty_buffer(rank)
    if rank.index == 0:
        with times_out("rank 1") as caught:
            Batch(rank).dispatch(buffer)
        assert_explains(tmp_path, f"PeerTimeout: {caught.value}")
    dist.barrier(rank.group)


@on_ranks(2)
def test_masks_are_in_the_dump(rank, tmp_path):
    with variables(dump_dir=tmp_path):
        buffer = hasty_buffer(rank, enable_shrink=True)
    if rank.index == 0:
        Decoding(rank).decode(buffer, masked=[1])
        eventually(lambda: "has masked rank 1" in explain(tmp_path)[1])
    dist.barrier(rank.group)


@on_ranks(2)
def test_dumps_are_small_private_and_free_of_data(rank, tmp_path):
    folder = tmp_path / "new" / "dumps"
    with variables(dump_dir=folder):
        buffers = [new_buffer(in_own_group(rank, name)) for name in "AB"]
    batch = Decoding(rank, tokens=7)
    batch.x.view(torch.uint8).fill_(ord("Z"))
    for _ in range(40):
        batch.step(buffers[0])
    buffers[0].check()
    dist.barrier(rank.group)
    files = list(folder.iterdir())
    assert len(files) == 4 and stat.S_IMODE(folder.stat().st_mode) == 0o700
    for file in files:
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.stat().st_size < 40_000
        assert b"ZZZZ" not in file.read_bytes()
    text = assert_explains(
        folder,
        "No rank was waiting",
        "is running",
        "7 tokens, hidden 2048, top-k 2, experts 4, max tokens 8, bfloat16",
    )
    assert text.count("== ") == 2
    dist.barrier(rank.group)
    for buffer in buffers:
        buffer.destroy()
    dist.barrier(rank.group)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("obstacle", ["a file", "a link in place of the default"])
@on_ranks(2)
def test_a_folder_that_cannot_be_used_costs_one_warning(cpu, obstacle, tmp_path):
    ours = tmp_path / str(cpu.index)
    ours.mkdir()
    (ours / "file").touch()
    (ours / f"deep-ep-fast-{os.getuid()}").symlink_to(tmp_path)
    named = ours / "file" / "dumps" if obstacle == "a file" else ""
    with variables(dump_dir=named), logged() as messages, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(ours))
        new_buffer(in_own_group(cpu, "another"))
        buffer = hasty_buffer(cpu)
    assert len(messages) == 1 and "DEEP_EP_FAST_DUMP_DIR" in messages[0]
    assert not list(tmp_path.glob("*.calls"))
    Batch(cpu).round_trip(new_buffer(cpu))
    if cpu.index == 0:
        with times_out("Its last call was combine"):
            Batch(cpu).dispatch(buffer)
    dist.barrier(cpu.group)


def test_dumps_of_format_1_open():
    assert_explains(
        VERSION_1,
        'group 3 "EXPERTS" (3 ranks)',
        "combine: rank 0 waited 41.5 s for rank 1.",
        "rank 1 (global rank 9, host node1, cuda:1 GPU-00000001, pid 101) never made the call.",
        "Its last call was dispatch (call 2, from moe.py:40)",
        'File "train.py", line 12, in load_batch',
    )


def test_missing_and_damaged_files_are_coped_with(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    (first, second, third) = sorted(tmp_path.iterdir())
    whole = second.read_bytes()
    for length in (0, 10, 40, 2048, 2100, dumps.RING_OFFSET + 600, len(whole) - 5):
        second.write_bytes(whole[:length])
        text = assert_explains(tmp_path, "for rank 1.", "host node1")
        assert ("cut off" in text) == (length < len(whole) - 5), text
    for offset in range(0, len(whole), 97):
        second.write_bytes(whole[:offset] + b"\xff" * 9 + whole[offset + 9 :])
        assert_explains(tmp_path, "for rank 1.")
    second.write_bytes(whole.replace(b"calls 1", b"calls 2", 1))
    assert_explains(tmp_path, "needs a newer deep-ep-fast")
    second.unlink()
    third.unlink()
    assert "Buffer" not in assert_explains(tmp_path, "No dump of rank 1, rank 2", "host node1")
    first.unlink()
    with variables(dump_dir=tmp_path):
        for status, text in (explain(), explain(tmp_path / "nowhere")):
            assert status == 1 and "no dumps" in text

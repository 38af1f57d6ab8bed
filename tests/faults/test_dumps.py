"""The record of calls on disk, and `deep-ep-fast explain`."""

import ctypes
import os
import resource
import shutil
import signal
import stat
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding
from deep_ep_fast import EPError
from deep_ep_fast.diagnosis import dump_reader, dumps, offline, processes
from deep_ep_fast.diagnosis.records import Group
from faults import die, eventually, from_all, hasty_buffer, in_own_group, run_losing
from support import Batch, logged, new_buffer, on_ranks, times_out, variables
from written_dumps import RING, VERSION_1, assert_explains, explain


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
        patch.setenv("TMPDIR", str(ours))
        new_buffer(in_own_group(cpu, "another"))
        buffer = hasty_buffer(cpu)
    assert len(messages) == 1 and "DEEP_EP_FAST_DUMP_DIR" in messages[0]
    assert not list(tmp_path.glob("*.calls"))
    Batch(cpu).round_trip(new_buffer(cpu))
    if cpu.index == 0:
        with times_out("Its last call was combine"):
            Batch(cpu).dispatch(buffer)
    dist.barrier(cpu.group)


def buffer_with_own_dump(rank, tmp_path):
    folder = tmp_path / str(rank.index)
    with variables(dump_dir=folder):
        buffer = new_buffer(rank)
    (path,) = folder.iterdir()
    return buffer, path


def operations_in(path):
    with suppress(dump_reader.UnreadableDump):
        dump = dump_reader.read(path)
        if dump.is_whole and dump.identities:
            return [entry.site.operation for entry in dump.snapshot.entries[-2:]]
    return None


ONE_ROUND_TRIP = ["dispatch", "combine"]


@on_ranks(2)
def test_a_live_dump_that_is_truncated_is_restored(rank, tmp_path):
    buffer, path = buffer_with_own_dump(rank, tmp_path)
    os.truncate(path, RING * rank.index)
    Batch(rank).round_trip(buffer)
    eventually(lambda: operations_in(path) == ONE_ROUND_TRIP)


@on_ranks(3)
def test_a_live_dump_may_be_deleted_or_replaced(cpu, tmp_path):
    buffer, path = buffer_with_own_dump(cpu, tmp_path)
    path.unlink()
    [lambda _: path.parent.rmdir(), os.mkfifo, os.mkdir][cpu.index](path)
    Batch(cpu).round_trip(buffer)
    buffer.destroy()


@contextmanager
def no_room_for_files():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_ranks(2)
def test_a_full_disk_costs_only_the_dump(cpu, tmp_path):
    buffer, path = buffer_with_own_dump(cpu, tmp_path)
    with logged() as messages, no_room_for_files(), variables(dump_dir=path.parent):
        Batch(cpu).round_trip(buffer)
        Batch(cpu).round_trip(new_buffer(in_own_group(cpu, "another")))
    assert len(messages) == 1 and "File too large" in messages[0]
    assert list(path.parent.iterdir()) == [path]
    eventually(lambda: operations_in(path) == ONE_ROUND_TRIP)


@on_ranks(1)
def test_a_job_needs_no_temporary_or_working_directory(cpu, tmp_path):
    with pytest.MonkeyPatch.context() as patch, logged() as messages:
        patch.delattr("tempfile.gettempdir")  # It writes a file, and so can fail or hang.
        with variables(dump_dir=""):
            assert dumps.folder().is_absolute()
        patch.chdir(tmp_path)
        tmp_path.rmdir()
        with variables(dump_dir="relative"):
            Batch(cpu).round_trip(new_buffer(cpu))
    assert len(messages) == 1 and "DEEP_EP_FAST_DUMP_DIR" in messages[0]


@on_ranks(1)
def test_calls_reach_the_dump_while_native_code_holds_the_gil(cpu, tmp_path):
    buffer, path = buffer_with_own_dump(cpu, tmp_path)
    time.sleep(0.2)  # The writer falls asleep.
    Batch(cpu).round_trip(buffer)
    look = f"for _ in $(seq 500); do grep -q combine '{path}' && exit; sleep 0.01; done; exit 1"
    assert ctypes.PyDLL(None).system(look.encode()) == 0


@on_ranks(1)
def test_a_forked_child_leaves_the_dump_alone(cpu, tmp_path):
    with variables(dump_dir=tmp_path):
        file = dumps.DumpFile(Group("parent", 1), 0)
    identity = processes.identify(0, uses_gpu=False)
    file.write_head(Group("parent", 1), identity)
    if (child := os.fork()) == 0:
        try:
            file.write_head(Group("child", 1), identity)
            file.remove()
            del file
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    file.write_identities([identity])
    eventually(lambda: operations_in(file.path) == [])
    assert dump_reader.read(file.path).group.name == "parent"


@on_ranks(3)
def test_a_running_healthy_job_has_no_culprit(rank, tmp_path):
    with variables(dump_dir=tmp_path):
        buffer = new_buffer(rank)
    texts = []

    def look():
        for _ in range(40):
            texts.append("".join(offline.explain(tmp_path)))
            time.sleep(0.005)

    looker = threading.Thread(target=look)
    if rank.index == 0:
        looker.start()
    while any(from_all(rank, looker.is_alive())):
        time.sleep(0.02 * rank.index)
        Batch(rank).round_trip(buffer)
    assert len(texts) == 40 * (rank.index == 0)
    assert not [text for text in texts if "No rank was waiting" not in text]


def test_dumps_of_format_1_open():
    assert all(dump_reader.read(path).is_whole for path in VERSION_1.iterdir())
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
    for length in (0, 10, 40, 2048, 2100, RING + 600, len(whole) - 5):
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


@on_ranks(1)
def test_a_report_too_long_for_the_dump_is_cut_and_the_rest_kept(cpu):
    state = new_buffer(cpu)._session.monitor.rank_state
    state.failure = EPError("it failed\n" + "я" * 5000)
    state.save(has_stack=True)
    snapshot, state.failure = dump_reader.read(state.file.path).snapshot, None
    assert snapshot.failure == "EPError: it failed" and "яяя" in snapshot.report


def test_a_thread_that_takes_its_own_stack_gets_its_callers():
    *outer, innermost = processes.stack_of(threading.get_ident())
    assert outer and innermost.endswith("its_own_stack_gets_its_callers")

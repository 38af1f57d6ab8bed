"""`deep-ep-fast explain` blames no healthy rank, and copes with any file."""

import copy
import math
import os
import random
import socket
import struct
import tracemalloc
from pathlib import Path

import pytest

from deep_ep_fast.diagnosis import dump_reader, offline
from written_dumps import (
    ENTERED,
    FINISHED,
    HEAD,
    HEARTBEAT,
    IDENTITIES,
    LAUNCHED,
    RAISED,
    RING,
    STATUS,
    VERSION_1,
    assert_explains,
    dump,
    identity,
    sections,
    waits,
    write_job,
)

pytestmark = pytest.mark.timeout(60)

NOBODY = "No rank was waiting long"
DONE = [(50, FINISHED)]  # Call 2.
IDLE = (DONE, 0, {})
INTERRUPTED = {"ending": "has exited after KeyboardInterrupt"}
CRASHED = {"ending": "has exited after KeyError: 'no such batch'"}
SLOW_STEPS = [(10.5, FINISHED), (7.5, FINISHED), (4.5, FINISHED)]
SENT_7 = {"sent": {"throughput": 7}}


def in_call(seconds, state=ENTERED):
    return [*DONE, (seconds, state)]


HEALTHY = {
    "one rank is a call ahead": [(in_call(0.001), 0, {}), IDLE],
    "one rank has launched a call ahead": [(in_call(0.04, LAUNCHED), 0, {}), IDLE],
    "a short wait was recorded": [(in_call(0.3), 0, waits(3, [1], 0.21)), IDLE],
    "ranks were killed a moment apart": [(in_call(0.6), 0, waits(3, [1], 0.4)), (DONE, 0.6, {})],
    "all ranks were interrupted": [
        (in_call(0.3, RAISED), 0, waits(3, [1], 0.2) | INTERRUPTED),
        (DONE, 0, INTERRUPTED),
    ],
    "the wait is over, but still in the status": [
        ([*in_call(3, FINISHED), (0.1, FINISHED)], 0, waits(3, [1], 2.8)),
        ([*in_call(0.15, FINISHED), (0.1, FINISHED)], 0, {}),
    ],
    "the late rank has just come": [(in_call(3), 0, waits(3, [1], 2.8)), (in_call(0.01), 0, {})],
    "the late rank has just replayed its graph": [
        (DONE, 0, waits(0, [1], 1.5, "throughput", 7, 2) | SENT_7),
        (DONE, 0, SENT_7),
    ],
    "every step is that slow": [
        ([*SLOW_STEPS, (1.5, ENTERED)], 0, waits(5, [1], 1.4)),
        (SLOW_STEPS, 0, {}),
    ],
}


@pytest.mark.parametrize("job", HEALTHY)
def test_no_rank_of_a_healthy_job_is_blamed(job, tmp_path):
    write_job(tmp_path, HEALTHY[job])
    assert " waited " not in assert_explains(tmp_path, NOBODY)


def test_a_rank_is_not_blamed_for_having_no_dump_here(tmp_path):
    write_job(tmp_path, [(in_call(5), 0, {}), (in_call(5), 0, {})])
    (tmp_path / "rank1.calls").unlink()
    assert_explains(tmp_path, NOBODY, "No dump of rank 1")


DIED = "had died or stopped"
CULPRITS = {
    "hangs": ([(in_call(9), 0, waits(3, [1], 8.8)), IDLE], "never made the call"),
    "hangs, and the wait was not recorded": ([(in_call(9), 0, {}), IDLE], "never made the call"),
    "hangs inside the call": (
        [(in_call(9), 0, waits(3, [1], 8.8)), (in_call(9), 0, {})],
        "is inside the call",
    ),
    "hangs in a job of slow steps": (
        [([(90, FINISHED), (60, FINISHED), (30, ENTERED)], 0, waits(4, [1], 30)), IDLE],
        "never made the call",
    ),
    "has died": ([(in_call(9), 0, waits(3, [1], 8.8)), (DONE, 9, {})], DIED),
    "has died in a short wait of its own": (
        [(in_call(8.9), 0, waits(3, [1], 8.8)), (in_call(9.3), 9, waits(3, [0], 0.2))],
        DIED,
    ),
    "has exited": (
        [(in_call(9), 0, waits(3, [1], 8.8)), (DONE, 9, {"ending": "has exited"})],
        "has exited",
    ),
    "has raised just before all were killed": (
        [(in_call(0.1), 0, {}), (DONE, 0.1, CRASHED)],
        "has exited after KeyError",
    ),
    "has outlasted a short timeout": (
        [(in_call(0.2, RAISED), 0, waits(3, [1], 0.1) | {"failure": "PeerTimeout: x"}), IDLE],
        "never made the call",
    ),
    "is awaited for long by one rank, and briefly by another": (
        [(in_call(0.1), 0, {}), IDLE, (in_call(9), 0, waits(3, [1], 8.8))],
        "never made the call",
    ),
}


@pytest.mark.parametrize("culprit", CULPRITS)
def test_a_rank_at_fault_is_named(culprit, tmp_path):
    job, cause = CULPRITS[culprit]
    write_job(tmp_path, job)
    text = assert_explains(tmp_path, "for rank 1.", f"pid 101) {cause}")
    assert "pid 100" not in text and "pid 102" not in text, text


def test_a_rank_that_raised_is_named_although_nobody_waited(tmp_path):
    write_job(tmp_path, [*[IDLE] * 7, (DONE, 0, CRASHED)])
    assert_explains(tmp_path, NOBODY, "pid 107) has exited after KeyError")


def assert_is_skipped(folder, *fragments):
    """Beside the dump of a rank that has waited for it."""
    (folder / "good.calls").write_bytes(dump(sections(0, 2, **waits(3, [1], 9)), in_call(9)))
    assert_explains(folder, "bad.calls was skipped", "for rank 1.", *fragments)
    with pytest.raises(dump_reader.UnreadableDump):
        dump_reader.read(folder / "bad.calls")


@pytest.mark.parametrize("offset", [HEARTBEAT, RING + 2 * 256 + 8], ids=["heartbeat", "call"])
@pytest.mark.parametrize("time", [math.nan, math.inf, 1e300, -1.8e9, 3.6e9, 1e-299])
def test_a_dump_with_an_impossible_time_is_skipped(offset, time, tmp_path):
    data = dump(sections(1, 2), DONE)
    struct.pack_into("<d", data, offset, time)
    (tmp_path / "bad.calls").write_bytes(data)
    assert_is_skipped(tmp_path, "time")


WRONG_SECTIONS = {
    "an unknown field": (STATUS, {"mood": "fine"}),
    "a mistyped field": (STATUS, {"stack": 7}),
    "an unknown state": (STATUS, {"states": [[2, 99]]}),
    "a wait without end": (STATUS, waits(2, [0], math.inf)),
    "a wait for a rank outside the group": (STATUS, waits(2, [5], 1)),
    "a list for an object": (STATUS, [1]),
    "no JSON": (STATUS, b"\xff{"),
    "deep nesting": (STATUS, b"[" * 10_000),
    "no identity": (HEAD, {"group": ["group 1", 2, "job"]}),
    "an absurd group": (HEAD, {"group": ["group 1", 10**12, "job"], "identity": identity(1)}),
    "a negative rank": (HEAD, {"group": ["group 1", 2, "job"], "identity": identity(-1)}),
    "a short identity": (IDENTITIES, [[0]]),
}


@pytest.mark.parametrize("flaw", WRONG_SECTIONS)
def test_a_dump_with_a_right_checksum_and_wrong_content_is_skipped(flaw, tmp_path):
    (tmp_path / "bad.calls").write_bytes(dump(sections(1, 2) | dict([WRONG_SECTIONS[flaw]])))
    assert_is_skipped(tmp_path)


def bind_socket(path):
    with socket.socket(socket.AF_UNIX) as unheard:
        unheard.bind(str(path))


NO_FILES = {
    "a FIFO": os.mkfifo,
    "a socket": bind_socket,
    "a device": lambda path: path.symlink_to("/dev/null"),
    "a dangling link": lambda path: path.symlink_to("nowhere"),
    "a looping link": lambda path: path.symlink_to(path),
}


@pytest.mark.parametrize("kind", NO_FILES)
def test_what_is_no_file_is_skipped(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    NO_FILES[kind](Path("bad.calls"))
    assert_is_skipped(tmp_path)


def test_a_huge_file_is_skipped_unread(tmp_path):
    (tmp_path / "bad.calls").write_bytes(dump(sections(1, 2)))
    os.truncate(tmp_path / "bad.calls", 512 << 20)
    tracemalloc.start()
    try:
        assert_is_skipped(tmp_path, "512 MiB")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_the_dump_of_the_largest_group_opens(tmp_path):
    identities = [identity(rank, dump="é" * 2047) for rank in range(512)]
    (tmp_path / "large.calls").write_bytes(dump(sections(511, 512) | {IDENTITIES: identities}))
    assert len(dump_reader.read(tmp_path / "large.calls").identities) == 512


def test_a_folder_that_cannot_be_listed_is_skipped(tmp_path, monkeypatch):
    write_job(tmp_path, [IDLE])
    (tmp_path / "loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    for _ in range(17):  # Too long a path stops root too, which permissions do not.
        os.mkdir("x" * 250)
        os.chdir("x" * 250)
    assert_explains(tmp_path, "was skipped: File name too long", NOBODY)


def test_a_single_file_is_read(tmp_path):
    assert_explains(VERSION_1 / "rank0.calls", "rank 0 waited 41.5 s for rank 1.")
    (tmp_path / "renamed").write_bytes(dump(sections(0, 1), DONE))
    assert_explains(tmp_path / "renamed", "dispatch (call 2, from moe.py:40)")


def test_control_characters_do_not_reach_the_terminal(tmp_path):
    nasty = "\x1b]0;title\x07\r\x9b2J\u202e\ud800"
    parts = sections(0, 1, ending=nasty, failure=nasty, masks=[nasty])
    parts[HEAD]["group"][0] = parts[HEAD]["identity"][2] = nasty
    (tmp_path / "rank0.calls").write_bytes(dump(parts, DONE).replace(b"moe.py", b"\x1b[2J.."))
    (tmp_path / "\x1b[2J.calls").touch()
    text = "".join(offline.explain(tmp_path))
    assert text.replace("\n", "").isprintable() and r"\x1b]0;title" in text, ascii(text)


ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 10**30, 0.5, 1e308, math.nan, "", "\x1b", [], [0], {}]


def mutate(value, chance):
    """Replaces, drops or adds one value, at any depth."""
    if not value or not isinstance(value, list | dict) or chance.random() < 0.1:
        return copy.deepcopy(chance.choice(ODD_VALUES))
    value = copy.copy(value)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (luck := chance.random()) < 0.1:
        del value[key]
    elif luck < 0.15:
        value = value | {"more": 1} if isinstance(value, dict) else [*value, value[key]]
    else:
        value[key] = mutate(value[key], chance)
    return value


def damaged(rank, size, calls, status, chance):
    parts = sections(rank, size, stack=["frame"], **status)
    kind = chance.choice(["none", "content", "content", "bits", "cut"])
    if kind == "content":
        offset = chance.choice([HEAD, STATUS, STATUS, IDENTITIES])
        parts[offset] = mutate(parts[offset], chance)
    data = dump(parts, calls)
    for _ in range(chance.randint(1, 3) if kind == "bits" else 0):
        start = chance.choice([0, HEARTBEAT, STATUS, RING + 512, RING + 768, IDENTITIES])
        data[start + chance.randrange(32)] ^= 1 << chance.randrange(8)
    return data[: chance.randrange(len(data))] if kind == "cut" else data


def test_no_damage_makes_explain_fail(tmp_path):
    jobs = [*HEALTHY.values(), *(job for job, _ in CULPRITS.values())]
    for seed in range(600):
        chance = random.Random(seed)
        job = chance.choice(jobs)
        for path in list(tmp_path.iterdir()):
            path.unlink()
        for rank, (calls, _, status) in enumerate(job):
            data = damaged(rank, len(job), calls, status, chance)
            (tmp_path / f"seed{seed}-rank{rank}.calls").write_bytes(data)
        text = "".join(offline.explain(tmp_path))
        assert text and text.replace("\n", "").isprintable(), seed

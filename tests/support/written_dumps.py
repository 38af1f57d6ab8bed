"""Dumps made up from the manual's table of format 1, without the library's writer."""

import json
import struct
import zlib
from pathlib import Path

from typer.testing import CliRunner

from deep_ep_fast.cli.app import app

END = 1_800_000_000.0  # When the made-up jobs were last seen.
HEARTBEAT, HEAD, STATUS, RING, IDENTITIES = 24, 32, 2048, 16384, 32768
ENTERED, LAUNCHED, SENT, FINISHED, RAISED = range(1, 6)
SITE = ["dispatch", "moe.py:40", ""]
VERSION_1 = Path(__file__).parents[1] / "data" / "dumps_v1"


def explain(*arguments):
    run = CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False)
    return run.exit_code, run.output


def assert_explains(folder, *fragments):
    status, text = explain(folder)
    assert status == 0 and all(fragment in text for fragment in fragments), text
    return text


def section(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return struct.pack("<II", len(data), zlib.crc32(data)) + data


def identity(rank, dump=None):
    return [rank, rank, f"node{rank // 8}", None, 100 + rank, "elsewhere", "1", dump]


def sections(rank, size, end=END, **status):
    return {
        HEAD: {"group": ["group 1", size, "job"], "identity": identity(rank)},
        STATUS: {"time": end, "entries": [], "wait": None, "states": [], **status},
        IDENTITIES: [identity(peer) for peer in range(size)],
    }


def dump(parts, calls=(), end=END):
    """`calls` are numbered from 2, and each is the seconds before END and a state."""
    data = bytearray(b"deep-ep-fast calls 1\n".ljust(IDENTITIES, b"\0"))
    struct.pack_into("<d", data, HEARTBEAT, end)
    for number, (age, state) in enumerate(calls, 2):
        entry = number, END - age, 4, state, "\n".join(SITE).encode()
        struct.pack_into("<QdiB3x232s", data, RING + number % 64 * 256, *entry)
    for offset, value in parts.items():
        framed = section(value)
        data[offset : offset + len(framed)] = framed
    return data


def write_job(folder, ranks):
    """Each rank is its calls, the seconds by which it ended before END, and its status."""
    for rank, (calls, early, status) in enumerate(ranks):
        parts = sections(rank, len(ranks), END - early, **status)
        (folder / f"rank{rank}.calls").write_bytes(dump(parts, calls, END - early))


def waits(number, awaited, seconds, *kernel):
    return {"wait": [SITE, number, awaited, seconds, *kernel]}

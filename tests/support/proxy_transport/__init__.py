"""Runs NVSHMEM's real proxy thread with no network card, between ranks that it takes for two hosts.

plugin.cpp is preloaded under the name of NVSHMEM's plug-in for UCX, and card.py moves the bytes.
With PROXY_TRANSPORT_TRACE set, the card prints each request.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from deep_ep_conformance import RankPool

RELEASE = (3, 4)  # The interface of plug-ins changes with NVSHMEM's minor version.
_HERE, _PLUGIN, _CARD_SECONDS = Path(__file__).parent, "nvshmem_transport_ucx.so.3", 30


def compile_plugin(folder):
    flags = ["-std=c++17", "-shared", "-fPIC", "-O1", f"-Wl,--as-needed,-soname,{_PLUGIN}"]
    subprocess.check_call(["c++", *flags, _HERE / "plugin.cpp", "-ldl", "-o", folder / _PLUGIN])
    return folder / _PLUGIN


class Cluster:
    """`hosts` has a number for each rank."""

    def __init__(self, pool, hosts, address, card):
        self.pool, self._hosts, self._address, self._card = pool, hosts, address, card

    def plug_in(self):
        """Before each test, since the pool replaces its processes after a failure."""
        self.pool.run(_plug_in, self._hosts, self._address)
        self.take_counts()

    def take_counts(self):
        """What the card has done since the last call, by kind, sender and receiver."""
        self._card.send(b"\0")
        with self._card.makefile() as answers:
            answer = answers.readline()
        assert answer, "the card has ended, and has printed why"
        keys = ((name.split(), count) for name, count in json.loads(answer).items())
        return +Counter({(kind, int(a), int(b)): count for (kind, a, b), count in keys})


@contextmanager
def cluster(folder, hosts, device="cuda"):
    address = str(folder / "card")
    # Each host asks the MPS daemon for its server and that one's share. The daemon can fail one of
    # two queries at once, and NVSHMEM hangs if the hosts' answers differ.
    (control := folder / "nvidia-cuda-mps-control").write_text("#!/bin/sh\necho 1\n")
    control.chmod(0o755)
    environment = {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": f"{compile_plugin(folder)} {os.environ.get('LD_PRELOAD', '')}",
        # Any variable of torch's makes the pool spawn its processes, as a preload needs.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "0",
        "NVSHMEM_REMOTE_TRANSPORT": "ucx",
        "NVSHMEM_IB_ENABLE_IBGDA": "0",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
        "NVSHMEM_DISABLE_CUDA_VMM": "1",  # One IPC handle then shares the whole heap.
        "NVSHMEM_SYMMETRIC_SIZE": "3G",
    }
    ours, theirs = socket.socketpair()
    with theirs, socket.create_server(address, family=socket.AF_UNIX) as listener:
        files = listener.fileno(), theirs.fileno()
        command = [sys.executable, "-I", _HERE / "card.py", *map(str, files)]
        card = subprocess.Popen(command, pass_fds=files)
    ours.settimeout(_CARD_SECONDS)
    try:
        with ours, RankPool(len(hosts), device, environment=environment) as pool:
            yield Cluster(pool, hosts, address, ours)
        card.wait(_CARD_SECONDS)
    finally:
        card.kill()
        card.wait()


def _plug_in(rank, hosts, address):
    name = f"host-{hosts[rank.index]}.invalid"
    ctypes.CDLL(_PLUGIN).plug_in(_connection(address).fileno(), name.encode())
    assert socket.gethostname() == name, "the plug-in has not been preloaded"


@cache
def _connection(address):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection

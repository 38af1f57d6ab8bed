"""Two torchrun agents in network namespaces of their own, which a virtual cable joins."""

import json
import os
import shutil
import subprocess
import sys

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net"]
# Runs in the first namespace. Neither has any other interface, so nothing leaves the two.
SCRIPT = """
set -eu
unshare --net sleep 200 & holder=$!
trap 'kill $holder' EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there() { nsenter --target $holder --net "$@"; }
here() { "$@"; }
ip link add cable type veth peer name cable netns $holder
node=0
for side in here there; do
    $side ip address add 192.0.2.$((node + 1))/24 dev cable
    $side ip link set cable up
    $side ip link set lo up
    $side "$0" -m torch.distributed.run --nnodes=2 --node-rank=$node --nproc-per-node=2 \
        --master-addr=192.0.2.1 -m deep_ep_fast doctor --json &
    agents[node++]=$!
done
for agent in "${agents[@]}"; do wait $agent; done
"""


def can_make_namespaces():
    probe = [*UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_tools and subprocess.run(probe, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_make_namespaces(), reason="needs unshare, ip and veth interfaces")
def test_the_reference_finds_two_nodes_and_runs_across_them():
    run = subprocess.run(
        [*UNSHARE, "bash", "-c", SCRIPT, sys.executable],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "cable"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert run.returncode == 0, run.stdout + run.stderr[-4000:]
    (found,) = [one for one in json.loads(run.stdout)["checks"] if one["check"] == "reference"]
    assert found["status"] == "ok" and "(6 pairs), on 2 nodes" in found["detail"], found

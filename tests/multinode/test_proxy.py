"""The kernels over NVSHMEM's real proxy thread, as two hosts of two ranks."""

from collections import Counter

import pytest
import torch

import proxy_transport
from decoding import Decoding
from deep_ep_conformance import Target, check_random_cases
from deep_ep_fast.rdma.nvshmem.library import library
from proxy_transport.card import PAYLOAD
from support import SHARED_GROUP, assert_same, new_buffer

HOSTS = [0, 0, 1, 1]
REMOTE_PAIRS = {(a, b) for a in range(4) for b in range(4) if HOSTS[a] != HOSTS[b]}
TIMEOUT, HIDDEN, EXPERTS_PER_RANK = 20, 2048, 4


@pytest.fixture(scope="module")
def two_hosts(shared_gpu, tmp_path_factory):
    if library().release != proxy_transport.RELEASE:
        pytest.skip(f"the test plug-in does not fit the interface of NVSHMEM {library().version}")
    with proxy_transport.cluster(tmp_path_factory.mktemp("proxy"), HOSTS) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_hosts):
    two_hosts.plug_in()
    return two_hosts


def of_kind(counts, *kinds):
    """By sender and receiver."""
    found = Counter()
    for (kind, *pair), count in counts.items():
        found[tuple(pair)] += count * (kind in kinds)
    return +found


def test_the_plug_in_compiles(tmp_path):
    assert b"nvshmemt_init" in proxy_transport.compile_plugin(tmp_path).read_bytes()


def start(rank):
    """With no `node_id`: the hosts' names must show the nodes."""
    rank.state["buffer"] = new_buffer(rank, timeout=TIMEOUT)


def marked(rank, tokens):
    batch = Decoding(rank, tokens, HIDDEN, EXPERTS_PER_RANK * rank.count, 3, max_tokens=tokens)
    batch.x.view(torch.int32).fill_(int.from_bytes(PAYLOAD, "little"))
    return batch, (batch.ids // EXPERTS_PER_RANK).tolist()


def dispatch_marked_rows(rank):
    """Returns the ranks of each token, as does the next."""
    batch, owners = marked(rank, 600)
    rows = batch.dispatch(rank.state["buffer"])[0]
    rank.state["buffer"].check()
    assert_same(rows, batch.x[:1].expand_as(rows))
    return owners


def send_marked_rows_with_a_hook(rank):
    batch, owners = marked(rank, 32)
    *_, hook = batch.send(rank.state["buffer"], return_recv_hook=True)
    hook()
    rank.state["buffer"].check()
    return owners


def recover_and_go_on(rank):
    rank.state["buffer"].recover()
    batch = Decoding(rank)
    batch.round_trip(rank.state["buffer"])
    batch.decode(rank.state["buffer"])


def destroy(rank):
    rank.state.pop("buffer").destroy()
    assert not library().has_started()


@pytest.mark.gpu
def test_each_row_passes_the_proxy_once_and_the_world_ends(cluster):
    def run(function, timeout=3 * TIMEOUT):
        results = cluster.pool.run(function, group_key=SHARED_GROUP, timeout=timeout)
        return results, cluster.take_counts()

    def payload(owners, entry):
        """`entry` names the rank to which a sender puts a remote rank's rows."""
        wanted = Counter()
        for sender, tokens in enumerate(owners):
            for ranks in tokens:
                remote = {entry(sender, one) for one in ranks if (sender, one) in REMOTE_PAIRS}
                wanted.update({(sender, one): 2 * HIDDEN for one in remote})
        return wanted

    _, counts = run(start, timeout=200)  # The kernels may have to be compiled.
    assert of_kind(counts, "map") == {(pe, pe): 1 for pe in range(4)}, counts
    owners, counts = run(dispatch_marked_rows)
    assert of_kind(counts, "payload") == payload(owners, lambda sender, _: (sender + 2) % 4), counts
    owners, counts = run(send_marked_rows_with_a_hook)
    assert of_kind(counts, "payload") == payload(owners, lambda _, owner: owner), counts
    assert of_kind(counts, "add").keys() == REMOTE_PAIRS, counts
    _, counts = run(recover_and_go_on)
    assert of_kind(counts, "quiet").keys() >= REMOTE_PAIRS, counts
    _, counts = run(destroy)
    assert of_kind(counts, "unmap") == {(pe, pe): 1 for pe in range(4)}, counts


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["throughput", "low latency", "elastic"])
def test_generated_cases_equal_the_reference(cluster, mode):
    """About half of the low-latency calls have hooks."""
    target = Target("deep_ep_fast", "cuda", options={"backend": "fast", "timeout": TIMEOUT})
    ran = check_random_cases(
        cluster.pool, target, 12, max_tokens=140, shrinks=False, mode=mode, topologies=[HOSTS]
    )
    counts = cluster.take_counts()
    assert ran == {4: 12}
    assert of_kind(counts, "put").keys() == REMOTE_PAIRS, counts

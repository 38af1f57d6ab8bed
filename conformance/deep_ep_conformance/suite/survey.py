"""What the module offers and where the ranks are, and so which cells can run."""

import importlib
import socket
from typing import NamedTuple

from ..buffers import takes
from ..pool import Rank, RankPool
from ..strategies import divisions
from .cells import ERRORS, ONE_NODE, Cell

_NEEDS = {  # The methods that each mode needs.
    "throughput": ["Buffer.dispatch"],
    "low latency": ["Buffer.low_latency_dispatch"],
    "elastic": ["ElasticBuffer.dispatch"],
    "ep": ["EPBuffer.dispatch"],
    "hybrid": ["HybridEPBuffer.dispatch_with_permute"],
    "mixed": ["Buffer.low_latency_dispatch", "ElasticBuffer.dispatch"],
}


class Survey(NamedTuple):
    hosts: list[str]  # By rank.
    methods: set[str]
    keywords: set[str]  # Those of "node_id" and "timeout" that the constructors take.

    @staticmethod
    def of(pool: RankPool, module: str) -> "Survey":
        hosts, methods, keywords = zip(*pool.run(look_around, module), strict=True)
        return Survey(list(hosts), methods[0], keywords[0])

    def topologies(self, cell: Cell) -> list[list[int]]:
        """A group of fewer ranks takes the last ones. On a cluster, nodes are its hosts."""
        hosts = self.hosts
        if cell.topology == ONE_NODE:
            sizes = [n for n in range(1, len(hosts) + 1) if len(set(hosts[-n:])) == 1]
            sizes = [n for n in sizes if n in (2, 4, 8)] if cell.is_plain else [*sizes[1:], 1]
            return [[0] * size for size in sizes]
        if len(set(hosts)) > 1:
            return [[hosts.index(host) for host in hosts]]
        if "node_id" not in self.keywords or len(hosts) == 1:
            return []
        halves = [2 * rank // len(hosts) for rank in range(len(hosts))]
        others = [nodes for nodes in divisions(len(hosts)) if len(set(nodes)) > 1]
        return [halves] if cell.is_plain else [halves, *others]

    def why_not(self, cell: Cell) -> str | None:
        if missing := [name for name in _NEEDS[cell.mode] if name not in self.methods]:
            return f"the module has no {missing[0]}"
        if cell.promise == ERRORS and "timeout" not in self.keywords:
            return "the module takes no timeout"
        if self.topologies(cell):
            return None
        if cell.topology == ONE_NODE or len(self.hosts) == 1:
            return "this cell needs two ranks on one host"
        return "the ranks are on one host, and the module takes no node_id"


def look_around(_: Rank, name: str) -> tuple[str, set[str], set[str]]:
    """Run on each rank. Returns its host, and the module's methods and keywords for `Survey`."""
    module = importlib.import_module(name)
    paths = [path.split(".") for needs in _NEEDS.values() for path in needs]
    methods = {".".join(path) for path in paths if hasattr(getattr(module, path[0], None), path[1])}
    classes = [getattr(module, method.partition(".")[0]) for method in methods]
    keywords = {word for word in ("node_id", "timeout") if all(takes(c, word) for c in classes)}
    return socket.gethostname(), methods, keywords

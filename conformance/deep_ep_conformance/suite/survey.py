"""What the module offers and where the ranks are, and so which cells can run."""

import importlib
import socket
from typing import NamedTuple

from ..buffers import takes
from ..pool import Rank, RankPool
from ..strategies import divisions
from .cells import DEEPEP, ERRORS, ONE_NODE, OWN_SHAPE, Cell

_NEEDS = {  # The methods that each mode needs.
    "throughput": ["Buffer.dispatch", "Buffer.combine", "Buffer.get_dispatch_layout"],
    "low latency": ["Buffer.low_latency_dispatch", "Buffer.low_latency_combine"],
    "elastic": ["ElasticBuffer.dispatch", "ElasticBuffer.combine"],
    "ep": ["EPBuffer.dispatch", "EPBuffer.combine"],
    "hybrid": ["HybridEPBuffer.dispatch_with_permute", "HybridEPBuffer.combine_with_unpermute"],
}
_NEEDS_OF_ANY_SHAPE = {"throughput": ["Config"], "low latency": ["Buffer.low_latency_dispatch_fp4"]}
_MIXED = ("throughput", "low latency", "elastic")


class Survey(NamedTuple):
    hosts: list[str]  # By rank.
    names: set[str]  # Those of the names above that the module has.
    keywords: dict[str, set[str]]  # By class, which of "node_id" and "timeout" it takes.

    @staticmethod
    def of(pool: RankPool, module: str) -> "Survey":
        hosts, names, keywords = zip(*pool.run(look_around, module), strict=True)
        return Survey(list(hosts), names[0], keywords[0])

    def takes(self, cell: Cell, keyword: str) -> bool:
        """Whether the constructors of all buffers that the cell builds do."""
        classes = {name.partition(".")[0] for name in _needs(cell) if "." in name}
        return all(keyword in self.keywords[name] for name in classes)

    def topologies(self, cell: Cell) -> list[list[int]]:
        """Each rank's node, for each group that the cell can run on."""
        num_experts = cell.shape.num_experts if cell.shape else 0
        return [nodes for nodes in self._groups(cell) if num_experts % len(nodes) == 0]

    def why_not(self, cell: Cell) -> str | None:
        if missing := [name for name in _needs(cell) if name not in self.names]:
            return f"the module has no {missing[0]}"
        if cell.promise == ERRORS and not self.takes(cell, "timeout"):
            return "the module takes no timeout"
        if self.topologies(cell):
            return None
        if self._groups(cell):
            return "the experts cannot be divided among this cell's ranks"
        if cell.topology == ONE_NODE or len(self.hosts) == 1:
            return "this cell needs two ranks on one host"
        return "the ranks are on one host, and the module takes no node_id"

    def _groups(self, cell: Cell) -> list[list[int]]:
        """A group of fewer ranks takes the last ones. On a cluster, nodes are its hosts."""
        hosts = self.hosts
        if cell.topology == ONE_NODE:
            sizes = [n for n in range(1, len(hosts) + 1) if len(set(hosts[-n:])) == 1]
            if cell.promise == OWN_SHAPE:
                return [[0] * sizes[-1]]
            sizes = [n for n in sizes if n in (2, 4, 8)] if cell.is_plain else [*sizes[1:], 1]
            if cell.mode == "low latency" and cell.promise == DEEPEP:
                sizes = sizes[-1:]  # NVSHMEM, on which DeepEP's runs, has one group in a process.
            return [[0] * size for size in sizes]
        if len(set(hosts)) > 1:
            return [[hosts.index(host) for host in hosts]]
        if not self.takes(cell, "node_id") or len(hosts) == 1:
            return []
        halves = [2 * rank // len(hosts) for rank in range(len(hosts))]
        others = [nodes for nodes in divisions(len(hosts)) if len(set(nodes)) > 1]
        return [halves] if cell.is_plain else [halves, *others]


def look_around(_: Rank, name: str) -> tuple[str, set[str], dict[str, set[str]]]:
    """Run on each rank. Returns its host, and the module's names and keywords for `Survey`."""
    module = importlib.import_module(name)
    names: set[str] = set()
    keywords: dict[str, set[str]] = {}
    for needs in (*_NEEDS.values(), *_NEEDS_OF_ANY_SHAPE.values()):
        for path in needs:
            class_name, _dot, method = path.partition(".")
            kind = getattr(module, class_name, None)
            if callable(getattr(kind, method, None) if method else kind):
                names.add(path)
                if method:
                    keywords[class_name] = {w for w in ("node_id", "timeout") if takes(kind, w)}
    return socket.gethostname(), names, keywords


def _needs(cell: Cell) -> list[str]:
    modes = _MIXED if cell.mode == "mixed" else (cell.mode,)
    tables = [_NEEDS] if cell.is_plain else [_NEEDS, _NEEDS_OF_ANY_SHAPE]
    return [name for table in tables for mode in modes for name in table.get(mode, ())]

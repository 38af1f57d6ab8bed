"""Times each class of buffer, and a whole layer. Runs alone, or under torchrun or srun.

Beside the fast path it times a plain copy, the reference, and DeepEP if that can be imported.
It also measures their memory. sweeps.py says how the options combine.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import balancing
import classes
import decoding
import gemm_overlap
import host
import layer
import memory
import report
import sweeps
import throughput
import timing
from deep_ep_fast.cli import ranks
from subjects import Figures, Subject, find_subjects
from workloads import MODELS, ROUTINGS, Batch, Workload

_SETTINGS = [
    f"DEEP_EP_FAST_{name}"
    for name in ("RANKS_PER_NODE", "ON_TIMEOUT", "ARENA_BYTES", "COMBINE", "COPIES")
]


class Suite(NamedTuple):
    measure: Callable[[Subject, Workload, Batch, int], Figures]
    needs: str  # Of the module.
    sweep: Callable[[argparse.Namespace], list[sweeps.Setting]]
    least_bytes: Callable[[Batch, Workload], int] | None = None


SUITES = {
    # Memory comes first, or results could fit into gaps that other suites leave in torch's cache.
    "growth": Suite(memory.growth, "Buffer", sweeps.tenfold_tokens),
    "decoding-memory": Suite(memory.low_latency, "Buffer", sweeps.largest_decoding),
    "throughput": Suite(throughput.classic, "Buffer", sweeps.everything, throughput.least_bytes),
    "elastic": Suite(throughput.compact, "ElasticBuffer", sweeps.sm_counts, throughput.least_bytes),
    "expanded": Suite(throughput.expanded, "ElasticBuffer", sweeps.sm_counts),
    "overlapped": Suite(throughput.overlapped, "ElasticBuffer", sweeps.sm_counts),
    "budgeted": Suite(throughput.budgeted, "ExpertParallel", sweeps.sm_counts),  # Only ours.
    "classes": Suite(classes.side_by_side, "ExpertParallel", sweeps.sm_counts),
    "deferred": Suite(classes.deferred, "EPBuffer", sweeps.sm_counts),
    "low-latency": Suite(decoding.low_latency, "Buffer", sweeps.all_decoding, decoding.least_bytes),
    "elastic-decoding": Suite(decoding.elastic, "ElasticBuffer", sweeps.all_decoding),
    "fp4": Suite(decoding.fp4, "ExpertParallel", sweeps.all_decoding),
    "gemm-overlap": Suite(gemm_overlap.step, "ExpertParallel", sweeps.decoding_sm_counts),
    "host": Suite(host.classic, "Buffer", sweeps.smallest_decoding),
    "elastic-host": Suite(host.elastic, "ElasticBuffer", sweeps.smallest_decoding),
    "ep-host": Suite(partial(host.elastic, name="EPBuffer"), "EPBuffer", sweeps.smallest_decoding),
    "hybrid-host": Suite(host.hybrid, "ExpertParallel", sweeps.smallest_decoding),
    "layer": Suite(layer.step, "ExpertParallel", sweeps.sm_counts),
    "balancing": Suite(balancing.step, "ExpertParallel", sweeps.imbalances),
}


def main(options: argparse.Namespace, device: torch.device) -> None:
    run, subjects = _introduce(device), find_subjects(device)
    copy_rate = timing.copy_bytes_per_us(device) * run["devices"]
    for name in options.suites:
        suite = SUITES[name]
        for workload, num_sms in dict.fromkeys(suite.sweep(options)):
            if not _fits(workload, device, run["ranks"] / run["devices"]):
                run["skipped"].append(f"{name} with {workload} would not fit in memory.")
                continue
            batch, floor = workload.batch(device), {}
            if suite.least_bytes is not None:
                least = suite.least_bytes(batch, workload)
                floor[report.FLOOR] = timing.over_ranks(least, dist.ReduceOp.SUM) / copy_rate
            for subject in subjects:
                if hasattr(subject.module, suite.needs) and _is_timed(
                    subject, name, workload, options
                ):
                    figures = suite.measure(subject, workload, batch, num_sms) | floor
                    record = {"suite": name, "subject": subject.name, **workload._asdict()}
                    run["records"].append(record | {"sms": num_sms, "figures": figures})
            if device.type == "cuda":
                torch.cuda.empty_cache()
        if dist.get_rank() == 0:
            print(f"{name}: done", flush=True)
    if dist.get_rank() == 0:
        report.write(run, options.out)
        print(f"\n{report.tables(run)}\nThis, the JSON and the plots are in {options.out}.")


def _introduce(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    devices = timing.from_all(timing.identity_of(device))
    sizes = {"ranks": len(devices), "devices": len(set(devices))}
    settings = {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}
    about = {"card": card, **sizes, "torch": torch.__version__, "settings": settings}
    return about | {"records": [], "skipped": []}


def _is_timed(
    subject: Subject, suite: str, workload: Workload, options: argparse.Namespace
) -> bool:
    if not subject.is_reference or suite == "growth":
        return True
    is_first = (workload.model, workload.routing) == (options.models[0], options.routings[0])
    is_of_kernels = suite.endswith("host") or suite == "gemm-overlap"
    return not is_of_kernels and is_first and workload.tokens <= options.reference_tokens


def _fits(workload: Workload, device: torch.device, sharers: float) -> bool:
    """A rank holds the rows that it receives about four times over."""
    hidden, topk, _, _ = workload.shape
    needed = 4 * workload.tokens * min(topk, dist.get_world_size()) * hidden * 2 * sharers
    return device.type != "cuda" or needed < torch.cuda.get_device_properties(device).total_memory


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(parser.add_argument, nargs="+", help="default: %(default)s")
    add("--suites", choices=SUITES, default=list(SUITES))
    add("--models", choices=MODELS, default=list(MODELS))
    add("--routings", choices=ROUTINGS, default=list(ROUTINGS))
    add("--sms", type=int, default=[16, 8, 4, 2])
    add("--tokens", type=int, default=[4096, 1, 128, 1024, 40960])
    add("--decoding-tokens", type=int, default=[1, 16, 128])
    parser.add_argument("--reference-tokens", type=int, default=128, help="the most; default: 128")
    parser.add_argument("--ranks", type=int, help="default: one a GPU, or 8 on a single GPU")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="default: build/bench"
    )
    return parser.parse_args(arguments)


if __name__ == "__main__":
    given = parse()
    ranks.run(partial(main, given), given.ranks)

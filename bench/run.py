"""Times both modes, ElasticBuffer and a whole layer. Runs alone, or under torchrun or srun.

Beside the fast path it times a plain copy, the reference, and DeepEP if that can be imported.
Each option is swept with the others at their first value; only the tokens are swept for all models.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import decoding
import layer
import report
import throughput
import timing
from deep_ep_fast.cli import ranks
from subjects import Subject, Times, find_subjects
from workloads import MODELS, ROUTINGS, Batch, Workload


class Suite(NamedTuple):
    measure: Callable[[Subject, Workload, Batch, int], Times]
    needs: str  # Of the module.
    least_bytes: Callable[[Batch, Workload, int], int] | None = None
    is_decoding: bool = False
    is_swept: bool = True


SUITES = {
    "throughput": Suite(throughput.classic, "Buffer", throughput.least_bytes),
    "elastic": Suite(throughput.compact, "ElasticBuffer", throughput.least_bytes, is_swept=False),
    "expanded": Suite(throughput.expanded, "ElasticBuffer", is_swept=False),
    "low-latency": Suite(decoding.low_latency, "Buffer", decoding.least_bytes, is_decoding=True),
    "elastic-decoding": Suite(decoding.elastic, "ElasticBuffer", is_decoding=True),
    "host": Suite(decoding.host, "Buffer", is_decoding=True, is_swept=False),
    "layer": Suite(layer.step, "ExpertParallel", is_swept=False),
}


def main(options: argparse.Namespace, device: torch.device) -> None:
    run, subjects = _introduce(device), find_subjects(device)
    copy_rate = timing.copy_bytes_per_us(device) * run["devices"]
    for name in options.suites:
        suite = SUITES[name]
        for workload, num_sms in dict.fromkeys(_settings(suite, options)):
            if not _fits(workload, device, run["ranks"] / run["devices"]):
                run["skipped"].append(f"{name} with {workload} would not fit in memory.")
                continue
            batch, floor = workload.batch(device), {}
            if suite.least_bytes is not None:
                least = suite.least_bytes(batch, workload, run["ranks"])
                floor[report.FLOOR] = timing.over_ranks(least, dist.ReduceOp.SUM) / copy_rate
            for subject in subjects:
                if hasattr(subject.module, suite.needs) and _is_timed(
                    subject, name, workload, options
                ):
                    times = suite.measure(subject, workload, batch, num_sms) | floor
                    record = {"suite": name, "subject": subject.name, **workload._asdict()}
                    run["records"].append(record | {"sms": num_sms, "times": times})
            if device.type == "cuda":
                torch.cuda.empty_cache()
        if dist.get_rank() == 0:
            print(f"{name}: done", flush=True)
    if dist.get_rank() == 0:
        report.write(run, options.out)
        print(f"\n{report.tables(run)}\nThis, the JSON and the plots are in {options.out}.")


def _introduce(device: torch.device) -> dict[str, Any]:
    card, own = "CPU", ""
    if device.type == "cuda":
        card, own = torch.cuda.get_device_name(), str(torch.cuda.get_device_properties(device).uuid)
    devices: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(devices, own)
    sizes = {"ranks": len(devices), "devices": len(set(devices))}
    return {"card": card, **sizes, "torch": torch.__version__, "records": [], "skipped": []}


def _settings(suite: Suite, options: argparse.Namespace) -> Iterator[tuple[Workload, int]]:
    """Decoding chooses its own SM count."""
    tokens, sms = (
        (options.decoding_tokens, [0]) if suite.is_decoding else (options.tokens, options.sms)
    )
    first = Workload(options.models[0], options.routings[0], tokens[0])
    yield from ((first, num_sms) for num_sms in sms)
    if suite.is_swept:
        yield from ((first._replace(routing=routing), sms[0]) for routing in options.routings)
        for model in options.models:
            yield from ((Workload(model, first.routing, count), sms[0]) for count in tokens)


def _is_timed(
    subject: Subject, suite: str, workload: Workload, options: argparse.Namespace
) -> bool:
    if not subject.is_reference:
        return True
    is_first = (workload.model, workload.routing) == (options.models[0], options.routings[0])
    return suite != "host" and is_first and workload.tokens <= options.reference_tokens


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

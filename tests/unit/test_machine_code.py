"""The compiled kernels never trap, keep their memory ordering, and stay within their budgets.

A test on one GPU seldom notices a missing fence, so these tests read the code. They need no GPU.
They see which ordering instructions a kernel has, but not whether one has moved in its function.
"""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import ordering_record
from deep_ep_fast.cuda import compiler
from machine_code import PROGRAMS, Kernel, compile_program

pytestmark = pytest.mark.busy

# The most registers and bytes of local memory for each thread, with a little room for other
# versions of NVRTC. A kernel of 512 threads spills what does not fit into 128 registers.
BUDGETS = {
    "(pcie-)?throughput/exchange_headers": (80, 0),
    ".*/layout_.*": (48, 0),
    "(pcie-)?throughput/plan": (80, 0),
    "(pcie-)?throughput/scatter": (112, 0),
    "(pcie-)?throughput/gather_.*": (128, 16),
    "decode/.*_(dispatch|combine)": (128, 16),
    "decode/mask": (32, 0),
    "decode/head_start": (128, 0),
    "local/balance": (64, 0),
    "local/expand": (88, 0),
    "local/(reduce|sum_nodes|sum_returns)": (128, 0),
    "local/(address|index)_returns": (40, 0),
    # These include the test transport.
    "rdma-.*/(exchange_headers|open_move|mask)": (176, 0),
    "rdma-throughput/(plan|scatter|gather_.*|close_move)": (128, 48),
    "rdma-decode/.*_(dispatch|combine|start)": (128, 224),
}


def faults_in(name: str, kernel: Kernel) -> list[str]:
    """`name` is "program/kernel"."""
    faults = [f"can trap in {function}" for function in sorted(kernel.traps())]

    recorded, found = ordering_record.read().get(name, Counter()), kernel.ordering()
    faults += [
        f"has {found[use]} of `{use}`, but {ordering_record.PATH.name} has {recorded[use]}"
        for use in sorted(recorded | found)
        if found[use] != recorded[use]
    ]
    faults += [
        f"accesses a flag with {opcode}, which the compiler may cache or drop"
        for opcode in sorted(kernel.accesses_in("load_relaxed", "store_relaxed"))
        if not re.search("volatile|relaxed.sys", opcode)
    ]

    budgets = [budget for pattern, budget in BUDGETS.items() if re.fullmatch(pattern, name)]
    assert len(budgets) == 1, f"{name} needs one entry in BUDGETS"
    registers, stack_bytes = budgets[0]
    if kernel.registers > registers:
        faults.append(f"uses {kernel.registers} registers, and may use {registers}")
    if kernel.stack_bytes > stack_bytes:
        faults.append(f"uses {kernel.stack_bytes} bytes of local memory, and may use {stack_bytes}")
    return [f"{name} {fault}" for fault in faults]


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_kernel_traps_loses_its_ordering_or_exceeds_its_budget(program: str) -> None:
    kernels = compile_program(program)
    source, variant = PROGRAMS[program]
    assert kernels.keys() == set(variant.kernels(source))
    faults = [f for name, one in kernels.items() for f in faults_in(f"{program}/{name}", one)]
    assert not faults, "\n".join(faults)


def test_every_program_is_read() -> None:
    assert {path.stem for path in compiler.source_folder().glob("kernels/*.cu")} <= set(PROGRAMS)


# The kernel, a file, the right and the wrong text in it, and the fault that must be found.
MUTANTS = {
    "a scatter that traps": (
        "throughput/scatter",
        "throughput/scatter.cuh",
        "if (!await_peers(handshake, kRings, awaited)) return false;",
        "if (!await_peers(handshake, kRings, awaited)) __trap();",
        "can trap in Scatter::send",
    ),
    "no fence before a block counts as finished": (
        "throughput/scatter",
        "common/tensors.cuh",
        "    kFence();",
        "",
        "has 1 of `is_last_block: fence.acq_rel.sys`",
    ),
    "a fence of too small a scope": (
        "decode/mask",
        "decode/mask.cuh",
        "    fence_system();",
        "    fence_block();",
        "has 0 of `renew_counters: fence.acq_rel.sys`",
    ),
    "no call of a function that fences": (
        "rdma-decode/mask",
        "decode/mask.cuh",
        "  fence_all_links(node);  // Our next",
        "  //",
        "has 3 of `fence_all_links: transport::drain`",
    ),
    "a wrapper of too small a scope": (
        "throughput/exchange_headers",
        "common/ptx.cuh",
        "st.release.sys",
        "st.release.gpu",
        "has 0 of `Handshake::publish: st.release.sys.global.u64`",
    ),
    "a flag that is polled with plain loads": (
        "decode/mask",
        "common/ptx.cuh",
        "return *static_cast<const volatile T*>(word);",
        "return *word;",
        "accesses a flag with ld.",
    ),
    "an array in local memory": (
        "throughput/layout_int32",
        "throughput/layout.cuh",
        "ranks.add(rank);",
        "volatile u32 bits[32]; bits[expert % 32] = 1; ranks.add(bits[slot % 32]);",
        "128 bytes of local memory",
    ),
    "too many loads in flight": (
        "throughput/plan",
        "throughput/planner.cuh",
        "add_up<16>",
        "add_up<96>",
        "registers, and may use 80",
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_mutant_is_caught(mutant: str, tmp_path: Path) -> None:
    name, file, right, wrong, fault = MUTANTS[mutant]
    program, kernel = name.split("/")
    csrc = shutil.copytree(compiler.source_folder(), tmp_path / "csrc")
    mutated, main = csrc / "kernels" / file, csrc / "kernels" / f"{PROGRAMS[program][0]}.cu"
    assert mutated.read_text().count(right) == 1
    mutated.write_text(mutated.read_text().replace(right, wrong))
    # The other entry points would only take time to compile.
    main.write_text(re.sub(rf"(?ms)^KERNEL\((?!{kernel},).*?}}$", "", main.read_text()))
    assert fault in "\n".join(faults_in(name, compile_program(program, csrc)[kernel]))

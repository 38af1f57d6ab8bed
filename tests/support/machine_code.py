"""Compiles kernels without a GPU, and reads their PTX and their cubin."""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cupy

from deep_ep_fast.cuda import compiler

# By a name for each: the source file, and the variant. Decode without atomics is that of a network.
PROGRAMS = {name: (name, compiler.ONE_NODE) for name in compiler.PROGRAMS} | {
    "pcie-throughput": ("throughput", compiler.Variant(peer_atomics=False)),
    "rdma-throughput": ("throughput", compiler.Variant.between_nodes(2)),
    "rdma-decode": ("decode", compiler.Variant.between_nodes(2)),
}
ARCHITECTURE = 90  # The oldest that has bulk copies and programmatic dependent launch.

_TEST_TRANSPORT = Path(__file__).parent / "late_network"
_ORDERING = re.compile(
    r"fence|membar|cp\.async\.bulk\.wait_group|griddepcontrol\.wait"
    r"|(ld|st|atom|red)\b.*\.(acquire|release|acq_rel|sys)\b"
)
_CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\(\w+\),\s+)?(\S+?)[,;]")  # It spans lines.
_STATEMENT = re.compile(r"(?:^|;)[\s{]*(?:@\S+ )?([a-z][\w.:]*) *(\w*)")
_TRAP = re.compile(r"trap|brkpt")
_KEPT = re.compile(rf"{_ORDERING.pattern}|{_TRAP.pattern}|call|(ld|st)\.")
_LOCATION = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:, function_name (\S+), inlined_at (\d+ \d+ \d+))?")
_REGISTER_COUNT, _STACK_SIZE = 0x2F, 0x12  # Attributes in the cubin's section .nv.info.


class Frame(NamedTuple):
    function: str
    position: str  # PTX's number for the file, the line and the column.


class Instruction(NamedTuple):
    opcode: str
    frames: tuple[Frame, ...]  # The calls that lead to it, from the kernel inwards.


@dataclass(frozen=True)
class Kernel:
    instructions: frozenset[Instruction]  # Those in _KEPT, also of the functions that it calls.
    wrappers: str  # PTX's number for the file ptx.cuh.
    registers: int
    stack_bytes: int  # Local memory for each thread: spills, indexed arrays and call frames.

    def traps(self) -> set[str]:
        """The functions that can trap. An `assert` does."""
        return {one.frames[-1].function for one in self.instructions if _TRAP.match(one.opcode)}

    def accesses_in(self, *functions: str) -> set[str]:
        """The opcodes of the loads and stores that these functions make."""
        return {one.opcode for one in self.instructions if one.frames[-1].function in functions}

    def ordering(self) -> Counter[str]:
        """Counts the call paths to each ordering instruction, by the function that asks for it.

        Unrolling copies an instruction but not its path, so the counts follow the source alone.
        The transport is replaceable, so calls of it stand in for its instructions.
        """
        uses = set()
        for opcode, frames in self.instructions:
            depth = next((i for i, f in enumerate(frames) if f.function.startswith("transport")), 0)
            if depth and (_ORDERING.match(opcode) or opcode == "call"):
                uses.add((frames[:depth], frames[depth].function))
            elif _ORDERING.match(opcode):
                callers = tuple(f for f in frames if f.position.split()[0] != self.wrappers)
                uses.add((callers, opcode.replace(".global.sys", ".sys")))
        return Counter(f"{frames[-1].function}: {what}" for frames, what in uses)


def compile_program(name: str, csrc: Path | None = None) -> dict[str, Kernel]:
    """Compiles with the product's flags, and with line information, which changes no code."""
    source, variant = PROGRAMS[name]
    nvrtc, main = cupy.cuda.nvrtc, (csrc or compiler.source_folder()) / "kernels" / f"{source}.cu"
    flags = [
        f"--gpu-architecture=sm_{ARCHITECTURE}",
        *compiler._FLAGS,
        *variant.flags(),
        "-lineinfo",
    ]
    program = nvrtc.createProgram(main.read_text(), main.name, [], [])
    try:
        nvrtc.compileProgram(program, [*flags, f"-I{main.parent}", f"-I{_TEST_TRANSPORT}"])
        ptx, cubin = nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program) + b"\0"
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
    assert b"__cuda_syscall" not in cubin
    functions, attributes = _Ptx(ptx), _attributes(cubin)
    wrappers = "".join(re.findall(r'\.file\s+(\d+) ".*/ptx\.cuh"', ptx))
    return {
        symbol.removeprefix("deep_ep_"): Kernel(
            frozenset(functions.instructions(symbol)),
            wrappers,
            attributes[symbol, _REGISTER_COUNT],
            attributes[symbol, _STACK_SIZE],
        )
        for symbol in re.findall(r"\.entry (\w+)", ptx)
    }


class _Ptx:
    def __init__(self, text: str) -> None:
        definition = r"^(?:\.\w+ )?\.(?:entry|func) +(?:\(.*?\) )?(\w+)\([^;{]*^\{$([\s\S]*?)^\}$"
        self._bodies = dict(re.findall(definition, text, re.MULTILINE))
        self._inlined = {
            label: _demangle(bytes(map(int, re.findall(r"\b\d+", data))).decode())
            for label, data in re.findall(r"(\$L__info_string\d+):\n((?:\.b8 .*\n)+)", text)
        }

    def instructions(self, symbol: str, callers: tuple[Frame, ...] = ()) -> Iterator[Instruction]:
        frames, function = callers, _demangle(symbol)
        latest: dict[str, tuple[Frame, ...]] = {}  # `inlined_at` names an earlier location.
        for line in _CALL.sub(r"call \1", self._bodies[symbol]).splitlines():
            if location := _LOCATION.search(line):
                position, label, caller = location.groups()
                outer = latest[caller] if caller else callers
                frames = (*outer, Frame(self._inlined[label] if label else function, position))
                latest[position] = frames
                continue
            for opcode, operand in _STATEMENT.findall(line):
                if not _KEPT.match(opcode):
                    continue
                if operand == "__assertfail":
                    opcode = "trap"
                yield Instruction(opcode, frames)
                if opcode == "call":  # A KeyError here is a call that cannot be checked.
                    yield from self.instructions(operand, frames)


def _demangle(symbol: str) -> str:
    """A function's name and class, without template arguments. A lambda gets its function's."""
    names, rest = [], re.sub(r"^_Z+N?K?", "", symbol)
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = re.sub(r"^I(NS_\w+?E|Lb[01]E)E(?=\d)", "", rest[end:])
    return "::".join(name for name in names if name != "deep_ep_fast") or symbol


def _attributes(cubin: bytes) -> dict[tuple[str, int], int]:
    """What ptxas has recorded in the ELF file, by function and attribute."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    pitch, count, names = struct.unpack_from("<HHH", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * pitch) for i in range(count)]

    def string(strings: bytes, offset: int) -> str:
        return strings[offset : strings.index(0, offset)].decode()

    contents = [cubin[start : start + size] for _, start, size in headers]
    sections = {string(contents[names], one[0]): contents[i] for i, one in enumerate(headers)}
    symbols = [
        string(sections[".strtab"], offset)
        for (offset,) in struct.iter_unpack("<I20x", sections[".symtab"])
    ]
    found, rest = {}, sections[".nv.info"]
    while rest:
        form, attribute, size = struct.unpack_from("<BBH", rest)
        if attribute in (_REGISTER_COUNT, _STACK_SIZE):
            symbol, value = struct.unpack_from("<II", rest, 4)
            found[symbols[symbol], attribute] = value
        rest = rest[4 + (size if form == 4 else 0) :]  # Other forms hold their value in `size`.
    return found

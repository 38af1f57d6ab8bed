"""Reads the record of each kernel's memory ordering. Run as a script, it writes a new one."""

from collections import Counter, defaultdict
from configparser import ConfigParser
from pathlib import Path

from machine_code import PROGRAMS, compile_program

PATH = Path(__file__).parents[1] / "unit" / "memory_ordering.ini"

_HEADING = """\
# The fences, acquires, releases and system-scope atomics in each kernel's PTX. A line has the
# function that asks for the instruction, and the number of call paths that lead to it.
#
# After a deliberate change, run `python tests/support/ordering_record.py` and read the diff.
# Each count that falls needs a reason why the protocol still holds.
"""


def read() -> dict[str, Counter[str]]:
    """By "program/kernel"."""
    record = ConfigParser(delimiters=["="])
    record.optionxform = str  # Names keep their case.
    record.read_string(PATH.read_text())
    return {
        kernel: Counter({use: int(count) for use, count in record[section].items()})
        for section in record.sections()
        for kernel in section.split()
    }


def write() -> None:
    kernels_with = defaultdict(list)  # Kernels with the same lines share a section.
    for program in PROGRAMS:
        for name, kernel in compile_program(program).items():
            lines = "".join(f"{use} = {n}\n" for use, n in sorted(kernel.ordering().items()))
            if lines:
                kernels_with[lines].append(f"{program}/{name}")
    sections = (f"\n[{' '.join(names)}]\n{lines}" for lines, names in kernels_with.items())
    PATH.write_text(_HEADING + "".join(sections))


if __name__ == "__main__":
    write()

"""Fail on a serialised wgmma, and on a register spill that no measurement justifies.

Reads the output of a clean build that was configured with -DHEADWATER_PTXAS_VERBOSE=ON.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

ALLOWED_SPILLS = Path(__file__).with_name("allowed_spills.txt")

_ARCH = re.compile(r"Compiling entry function '.*' for '(\w+)'")
_NAME = re.compile(r"Function properties for (.*)")
_SPILL = re.compile(r"(\d+) bytes spill stores, (\d+) bytes spill loads")
_SERIALISED = re.compile(r"wgmma.* serialized.*")
_TIME = re.compile(r"\d ?(ms|us)\b")


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    spilled_bytes: int  # stored or loaded, whichever is more


@dataclass(frozen=True)
class Allowance:
    arch: str
    pattern: str
    max_bytes: int

    def names(self, kernel: Kernel) -> bool:
        return kernel.arch == self.arch and fnmatchcase(kernel.name, f"*{self.pattern}*")


def parse_kernels(log: str) -> list[Kernel]:
    kernels, arch, name = [], "", ""
    for line in log.splitlines():
        if found := _ARCH.search(line):
            arch = found[1]
        elif found := _NAME.search(line):
            name = found[1]
        elif found := _SPILL.search(line):
            kernels.append(Kernel(name, arch, max(map(int, found.groups()))))
    return kernels


def parse_allowances(text: str) -> list[Allowance]:
    allowances = []
    for line in text.splitlines():
        match [field.strip() for field in line.partition("#")[0].split("|")]:
            case [""]:
                pass
            case [arch, pattern, size, measurement] if (
                pattern and size.isdigit() and _TIME.search(measurement)
            ):
                allowances.append(Allowance(arch, pattern, int(size)))
            case _:
                sys.exit(f"{line!r}: expected 'arch | kernel | bytes | a measured time in ms or us'")
    return allowances


def find_faults(log: str, allowances: Sequence[Allowance]) -> list[str]:
    kernels = parse_kernels(log)
    if not kernels:
        return ["the log shows no kernel; it must be of a clean build with -DHEADWATER_PTXAS_VERBOSE=ON"]
    spilling = [kernel for kernel in kernels if kernel.spilled_bytes]
    faults: list[str] = _SERIALISED.findall(log)
    for kernel in spilling:
        allowed = max((each.max_bytes for each in allowances if each.names(kernel)), default=0)
        if kernel.spilled_bytes > allowed:
            faults.append(
                f"{kernel.arch}: {kernel.name} spills {kernel.spilled_bytes} bytes; {allowed} allowed"
            )
    for each in allowances:
        if not any(map(each.names, spilling)):
            faults.append(f"{each.arch}: {each.pattern} no longer spills; remove its allowance")
    return faults


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--allowed", type=Path, default=ALLOWED_SPILLS, help="default: %(default)s")
    args = parser.parse_args(argv)
    log = subprocess.check_output(["c++filt"], input=args.log.read_text(), text=True)
    if faults := find_faults(log, parse_allowances(args.allowed.read_text())):
        sys.exit("\n".join(faults))
    print(f"{len(parse_kernels(log))} compiled kernels: no serialised wgmma, and no unjustified spill")


if __name__ == "__main__":
    main()

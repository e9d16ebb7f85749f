"""Run clang-tidy on C++ and CUDA sources, with the flags of a configured build."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Entry = dict[str, str]  # of compile_commands.json

_CUDA_SHIM = Path(__file__).resolve().with_name("clang_cuda")
_PLUGIN = Path(__file__).resolve().with_name("tidy_scope.cpp")
_PRECOMPILED = re.compile(r" -include \S+/cmake_pch\.hxx")  # Clang cannot read GCC's.
# Warnings are left to the compilers that build the library. The analyser gets a third of its usual budget for
# each function: it visits unseen blocks first, and spends the rest on further paths through the same ones.
_FLAGS = ("-w", "-Xclang", "-analyzer-config", "-Xclang", "max-nodes=75000")


def for_clang(entry: Entry) -> Entry:
    """Turn a command into one with which clang parses the same file, kernels included."""
    if not entry["file"].endswith(".cu"):
        return entry | {"command": _PRECOMPILED.sub("", entry["command"])}
    nvcc, *flags = shlex.split(
        entry["command"].replace("-isystem ", "-isystem").replace("-isystem=", "-isystem")
    )
    toolkit = Path(nvcc).resolve().parents[1]
    command = [
        *("clang++", "-std=c++20", "-xcuda", "--cuda-host-only", "-nocudalib", "--cuda-gpu-arch=sm_80"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"),
        # Clang 14 expects the texture API that CUDA 12 removed.
        *(f"-isystem{_CUDA_SHIM}", "-D__CLANG_CUDA_TEXTURE_INTRINSICS_H__"),
        *(flag for flag in flags if flag.startswith(("-I", "-D", "-isystem"))),
        entry["file"],
    ]
    return entry | {"command": shlex.join(command)}


def is_repeat(entry: Entry) -> bool:
    """Only src/cpu differs between instruction sets, so an op is checked for the baseline alone."""
    return "/src/ops/" in entry["file"] and any(
        f"-DHW_ISA={isa}" in entry["command"] for isa in ("avx2", "avx512", "amx")
    )


def for_example(source: Path, entries: list[Entry]) -> Entry:
    """The example is built as a project of its own. Here it takes the flags of one of the library's files."""
    model = next(entry for entry in entries if entry["file"].endswith("/src/core/checks.cpp"))
    file = str(source.resolve())
    return model | {"file": file, "command": shlex.join([*shlex.split(model["command"])[:-1], file])}


def build_plugin(folder: Path) -> Entry:
    """Compile it against the headers of the clang-tidy that will load it."""
    headers = (
        Path(shutil.which("clang-tidy") or sys.exit("clang-tidy is missing")).resolve().parents[1] / "include"
    )
    if not all((headers / part).is_dir() for part in ("clang/AST", "llvm")):
        sys.exit(f"{headers} lacks Clang's or LLVM's headers: install libclang-14-dev and llvm-14-dev")
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-isystem{headers}", "-o", "plugin.so", str(_PLUGIN)]
    subprocess.run(command, cwd=folder, check=True)
    return {"directory": str(folder), "file": str(_PLUGIN), "command": shlex.join(command)}


def is_clean(source: Path, folder: Path) -> bool:
    flags = [f"--extra-arg={flag}" for flag in _FLAGS]
    command = ["clang-tidy", "--quiet", *flags, f"--load={folder}/plugin.so", f"-p={folder}", str(source)]
    result = subprocess.run(command, capture_output=True, text=True)
    print(f"{source}\n{result.stdout}{result.stderr}" if result.returncode else source, flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    entries: list[Entry] = json.loads((args.build / "compile_commands.json").read_text())
    sources: list[Path] = args.sources
    if not any(entry["file"].endswith(".cu") for entry in entries):
        print("clang-tidy: leaving out the CUDA sources, since this build is for the CPU only")
        sources = [source for source in sources if "cuda" not in source.parts]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        database = Path(folder)
        commands = [for_clang(entry) for entry in entries if not is_repeat(entry)]
        commands += [for_example(source, entries) for source in sources if "examples" in source.parts]
        commands.append(build_plugin(database))
        (database / "compile_commands.json").write_text(json.dumps(commands))
        failures = list(pool.map(lambda source: is_clean(source, database), sources)).count(False)
    if failures:
        sys.exit(f"clang-tidy: findings in {failures} of {len(sources)} sources")


if __name__ == "__main__":
    main()

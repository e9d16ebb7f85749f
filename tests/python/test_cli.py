"""`python -m headwater`, and the environment variables."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tvm_ffi
from harness.paths import DEFAULT_PATHS
from torch.utils._pytree import tree_map

import headwater as hw
from headwater import __main__ as cli

MIXERS = ("kda", "gated_delta", "dplr", "rwkv7", "mesa", "attention")
WAYS = ("prefill", "train", "decode")
OTHERS = ("merge_attention", "merge_attention train", "kda_gate", "kda_gate train", "kda_gate_cumsum")
OPS = (*(f"{op} {way}" for op in MIXERS for way in WAYS), *OTHERS)


def run_elsewhere(directory, *args, **variables):
    search_path = os.pathsep.join(str(Path(module.__file__).parents[1]) for module in (hw, tvm_ffi))
    environment = os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-m", "headwater", *args]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def rows(output, verdict):
    """The op and the device of each row that ends with the verdict."""
    lines = (line.rsplit(maxsplit=6) for line in output.splitlines() if line.endswith(f"  {verdict}"))
    return {tuple(fields[:2]) for fields in lines}


@pytest.mark.slow
@pytest.mark.paths(*DEFAULT_PATHS)
def test_checks_every_op_from_another_directory(device, tmp_path):
    result = run_elsewhere(tmp_path, "--device", device, HEADWATER_CPU_ISA="baseline")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"headwater {hw.__version__}" in result.stdout
    assert "CPU   baseline" in result.stdout
    assert rows(result.stdout, "ok") == {(op, device) for op in OPS}


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_result_fails(factor, monkeypatch, capsys):
    right = hw.kda_gate_cumsum
    monkeypatch.setattr(hw, "kda_gate_cumsum", lambda *args, **options: factor * right(*args, **options))
    monkeypatch.setattr(cli, "_CHECKS", [check for check in cli._CHECKS if "kda_gate" in check.name])
    assert cli.main(["--device", "cpu"]) == 1
    assert rows(capsys.readouterr().out, "FAILED") == {("kda_gate_cumsum", "cpu")}


@pytest.mark.parametrize("op", MIXERS)
def test_each_mixer_is_checked_under_its_own_name(op, monkeypatch, capsys):
    right = getattr(hw, op)
    monkeypatch.setattr(
        hw, op, lambda *args, **options: tree_map(lambda x: 1.01 * x, right(*args, **options))
    )
    monkeypatch.setattr(cli, "_CHECKS", [check for check in cli._CHECKS if "decode" in check.name])
    assert cli.main(["--device", "cpu"]) == 1
    assert rows(capsys.readouterr().out, "FAILED") == {(f"{op} decode", "cpu")}


def test_asking_for_an_absent_back_end_says_why(monkeypatch, capsys):
    monkeypatch.setattr(hw.runtime, "built_with_cuda", lambda: False)
    with pytest.raises(SystemExit):
        cli.main(["--device", "cuda"])
    assert "CUDA is not built" in capsys.readouterr().err


@pytest.mark.slow
def test_a_misspelt_variable_is_refused(tmp_path):
    result = run_elsewhere(tmp_path, HEADWATER_CUDA_PATH="hoper")
    assert result.returncode != 0
    assert "HEADWATER_CUDA_PATH is 'hoper'; expected auto, portable or recurrent" in result.stderr

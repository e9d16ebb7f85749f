"""The check of what ptxas reports."""

import shutil
import subprocess

import pytest
from tools import check_kernels

MEASUREMENT = "1.1 ms, against 1.3 ms with fewer warps, on an H100"


def compiled(spilled, arch="sm_90a"):
    return f"""\
ptxas info    : Compiling entry function '_Z4scanILi128EEvPf' for '{arch}'
ptxas info    : Function properties for _Z4scanILi128EEvPf
    64 bytes stack frame, {spilled} bytes spill stores, {spilled // 2} bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers
"""


@pytest.fixture
def check(tmp_path):
    def check(log, allowed=""):
        (tmp_path / "log").write_text(log)
        (tmp_path / "allowed").write_text(allowed)
        check_kernels.main([str(tmp_path / "log"), "--allowed", str(tmp_path / "allowed")])

    return check


def test_clean_kernels_and_justified_spills_pass(check, capsys):
    check(compiled(0, "sm_80") + compiled(16), f"# A comment.\n\nsm_90a | scan<1*> | 16 | {MEASUREMENT}")
    assert capsys.readouterr().out.startswith("2 compiled kernels")


@pytest.mark.parametrize(
    ("log", "allowed", "message"),
    [
        (compiled(16), "", r"sm_90a: void scan<128>\(float\*\) spills 16 bytes; 0 allowed"),
        (compiled(24), f"sm_90a | scan | 16 | {MEASUREMENT}", "spills 24 bytes; 16 allowed"),
        (compiled(16), f"sm_80 | scan | 16 | {MEASUREMENT}", "spills 16 bytes; 0 allowed"),
        (compiled(16), f"sm_90a | scan<64> | 16 | {MEASUREMENT}", "spills 16 bytes; 0 allowed"),
        (compiled(16), "sm_90a | scan | 16 | it seems fine", "a measured time"),
        (compiled(16), "sm_90a | scan | 16", "a measured time"),
        (compiled(0), f"sm_90a | scan | 16 | {MEASUREMENT}", "no longer spills"),
        ("ninja: no work to do.", "", "shows no kernel"),
    ],
    ids=["unlisted", "grown", "other-arch", "other-kernel", "opinion", "no-reason", "stale", "empty-log"],
)
def test_faults(log, allowed, message, check):
    with pytest.raises(SystemExit, match=message):
        check(log, allowed)


FAULTY_KERNELS = r"""
// More live values than 1024 threads have registers for.
__global__ void __launch_bounds__(1024, 2) crowded(volatile float* data) {
  float live[64];
  for (int i = 0; i < 64; ++i) live[i] = data[i];
  for (int i = 0; i < 64; ++i) data[i] = live[63 - i];
}

// Touches the accumulator while a product is in flight.
__global__ void impatient(float4* out, unsigned long long tile, int steps) {
  float4 d = *out;
  for (int step = 0; step < steps; ++step) {
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(tile));
    d.x *= 3;
    asm volatile("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 0;");
  }
  *out = d;
}
"""


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
def test_reads_the_installed_compiler(check, tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY_KERNELS)
    command = ["nvcc", "-cubin", "-arch=sm_90a", "-Xptxas=-v", "faulty.cu"]
    log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    with pytest.raises(SystemExit, match=r"serialized.*impatient.*\nsm_90a: crowded.* spills"):
        check(log)

"""Few and small calls that reach every CUDA kernel variant, for each of compute-sanitizer's tools:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool racecheck python -m pytest -m sanitize
"""

import pytest
import torch
from harness.cases import BF16, DTYPE_NAMES, FP16, FP32, FUSED, KEY_RATE, Case, as_ops, check, each_case
from harness.gates import check_cumsum, check_gate, gate_inputs

pytestmark = pytest.mark.sanitize

# Sizes that vector loads serve, and sizes that they do not, for each padded key size.
ALIGNED = ((64, 64), (128, 128), (256, 72))
RAGGED = ((50, 70), (99, 30), (131, 65))
PACKED = {"offsets": (2, 2, 69, 80), "layout": "vk", "group": 2}
# Chunks with alike keys, with a steep decay, with both and with neither.
DELICATE = {"keys": "alike-at-times", "beta": "near-max", "decay": "resets"}


def sized(dtype, size, **options):
    return Case(dtype, heads=1, key_dim=size[0], value_dim=size[1], **options)


@pytest.mark.paths("cuda-auto", "cuda-portable")
@each_case(
    *as_ops(
        # Both of these decays give mild chunks beside steep ones.
        *(sized(dtype, size, decay="resets") for dtype in (BF16, FP16) for size in ALIGNED),
        *(
            sized(dtype, size, decay="ramp", recompute=True, **PACKED)
            for dtype in (BF16, FP16)
            for size in RAGGED
        ),
        sized(BF16, (128, 128), **FUSED),
        *(sized(dtype, size, **DELICATE) for dtype in (BF16, FP16) for size in ALIGNED),
        sized(BF16, (64, 64), reverse=True, **PACKED),
        Case(heads=1, group=70, tokens=40, key_dim=128, value_dim=128),  # two warpgroups to a head
        sized(BF16, (50, 30), tokens=1100, decay="slow"),  # in segments
        sized(BF16, (128, 128), backward=False, initial_state=False, **FUSED | {"gate": "bounded"}),
    ),
    sized(BF16, (96, 192), op="gated_delta", group=3, **DELICATE),
    *(
        sized(dtype, size, **KEY_RATE, g_dtype=dtype)
        for dtype in (BF16, FP16)
        for size in [(64, 64), (99, 30)]
    ),
    Case(op="rwkv7", batch=2, heads=140, tokens=20, value_dim=64),  # more heads than multiprocessors
)
def test_chunked(case, device):
    check(case, device)


@pytest.mark.paths("cuda-recurrent")
@each_case(
    *as_ops(
        sized(FP32, (32, 20), tokens=40, **FUSED),
        sized(FP32, (50, 70), **PACKED),
        sized(BF16, (64, 64), reverse=True, **PACKED),
        sized(BF16, (128, 128), tokens=20, layout="vk"),
        sized(FP16, (256, 40), tokens=20),
        sized(BF16, (128, 128), batch=2, tokens=1, backward=False, **FUSED),
        sized(BF16, (128, 128), batch=2, tokens=1, backward=False, layout="vk", **FUSED),
        sized(FP16, (131, 65), batch=2, tokens=3, backward=False, beta_per_channel=True),
    ),
    sized(FP32, (50, 70), **KEY_RATE, tokens=40),
    sized(BF16, (64, 64), **KEY_RATE, batch=2, tokens=1, backward=False),
)
def test_recurrent(case, device):
    check(case, device)


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize(("key_dim", "lower_bound"), [(64, None), (50, -5.0)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=DTYPE_NAMES.get)
def test_gate(dtype, key_dim, lower_bound, device):
    inputs = gate_inputs((1, 70, 3, key_dim), dtype, device)
    check_gate(inputs, lower_bound=lower_bound)
    check_cumsum(inputs, lower_bound=lower_bound)
    check_cumsum(inputs, dtype, reverse=True, cu_seqlens=torch.tensor([2, 2, 40, 67], device=device))

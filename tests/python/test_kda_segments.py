"""Long sequences with few heads, which a GPU cuts into segments and chains."""

import pytest
from harness.cases import FP16, FUSED, Case, check

pytestmark = pytest.mark.paths("cuda-auto", "cuda-portable")

LONG = {"tokens": 2100, "heads": 1}


@pytest.mark.parametrize(
    "case",
    [
        Case(key_dim=128, value_dim=128, **LONG, **FUSED),
        # The state outlives many segments, so every link of the chain counts.
        Case(key_dim=128, value_dim=128, decay="slow", beta="small", **LONG),
        Case(FP16, key_dim=50, value_dim=70, decay=0.0, beta="small", layout="vk", batch=2, **LONG),
        Case(key_dim=200, value_dim=24, decay="slow", beta="small", recompute=True, **LONG),
        Case(decay="resets", initial_state=False, final_state=False, group=2, **LONG),
        Case(tokens=6000, heads=1, key_dim=32, value_dim=16, decay="slow", offsets=(3, 4100, 4100, 5990)),
    ],
    ids=str,
)
def test_segments_chain_to_the_whole(case, device):
    check(case, device)

"""Long sequences with few heads, which a GPU cuts into segments and chains."""

from dataclasses import replace

import pytest
import torch
from harness.accuracy import ORDINARY, assert_same_bits, relative_error
from harness.cases import (
    BF16,
    FP16,
    FUSED,
    KEY_RATE,
    Case,
    as_ops,
    check,
    each_case,
    each_rule,
    exact,
    make_call,
)

pytestmark = pytest.mark.paths("cuda-auto", "cuda-portable")

LONG = {"tokens": 2100, "heads": 1}
# The state outlives many segments, so every link of the chain counts.
LASTING = {"decay": "slow", "beta": "small", **LONG}
PACKED = Case(tokens=6000, heads=1, key_dim=32, value_dim=16, decay="slow", offsets=(3, 4100, 4100, 5990))
each_key_dim = pytest.mark.parametrize("key_dim", [32, 72])  # for both kinds of summary


@each_case(
    *as_ops(
        Case(key_dim=128, value_dim=128, **LONG, **FUSED),
        Case(key_dim=128, value_dim=128, **LASTING),
        Case(key_dim=128, value_dim=64, g_dtype=BF16, **LASTING),
        Case(FP16, key_dim=50, value_dim=70, layout="vk", batch=2, **LASTING | {"decay": 0.0}),
        Case(key_dim=200, value_dim=24, recompute=True, **LASTING),
        Case(decay="resets", initial_state=False, final_state=False, group=2, **LONG),
        PACKED,
        replace(PACKED, beta="small", reverse=True),
        # With wider keys, KDA's and the gated delta rule's summaries are transposed.
        replace(PACKED, dtype=FP16, key_dim=99, value_dim=30, group=2),
        replace(PACKED, key_dim=72, beta="small", reverse=True),
        Case(FP16, key_dim=128, keys="alike-at-times", decay="slow", **LONG),
        Case(key_dim=128, keys="nearly-parallel", beta="high", decay="resets", **LONG),
    ),
    Case(op="gated_delta", key_dim=32, value_dim=136, group=3, **LASTING),
    Case(op="dplr", key_dim=64, value_dim=24, low_rank="unrelated", decay="slow", **LONG),
    Case(op="rwkv7", value_dim=64, **LONG),
    Case(**KEY_RATE, value_dim=64, reverse=True, **LASTING),
)
def test_segments_chain_to_the_whole(case, device):
    check(case, device)


@pytest.mark.parametrize("keys", ["identical", "nearly-parallel", "low-rank", "alike-at-times"])
@each_case(*as_ops(Case(key_dim=128, value_dim=32), Case(FP16, key_dim=72, value_dim=32)))
def test_alike_keys_leave_nothing_where_no_key_erases(case, keys, device):
    """A segment's rounding errors in those directions would add up along the chain."""
    lasting = {"tokens": 12000, "heads": 1, "decay": 0.0, "initial_state": False, "backward": False}
    case = replace(case, keys=keys, beta="high", **lasting)
    results = check(case, device)
    if keys != "alike-at-times":
        assert relative_error(results["state"], exact(case)["state"]) < ORDINARY.output


@each_rule
def test_nan_in_a_query_stays_in_its_output(op, device):
    call = make_call(Case(op=op, key_dim=128, backward=False, **LONG)).to(device)
    spoiled = call.map(lambda q: q.index_fill(1, torch.tensor([0], device=device), torch.nan), ["q"]).run()
    results = call.run()
    assert spoiled["o"][:, 0].isnan().all()
    assert_same_bits(spoiled | {"o": spoiled["o"][:, 1:]}, results | {"o": results["o"][:, 1:]})


@each_key_dim
@each_rule
def test_nan_stays_in_its_own_sequence(op, key_dim, device):
    def last_sequence(results):
        return {name: x[2:] if name.endswith("state") else x[:, 4100:] for name, x in results.items()}

    call = make_call(replace(PACKED, key_dim=key_dim).of(op)).to(device)
    spoiled = call.map(lambda k: k.index_fill(1, torch.tensor([4099], device=device), torch.nan), ["k"]).run()
    assert spoiled["state"][0].isnan().all()
    assert_same_bits(last_sequence(spoiled), last_sequence(call.run()))


@pytest.mark.parametrize(
    "offsets", [(0, 5000, 100, 6000), (-70, 10, 9000, 2**30), (6000, 0, 6000, 0)], ids=str
)
@each_key_dim
@each_rule
def test_bad_offsets_harm_nothing_else(op, key_dim, offsets, device):
    good = make_call(replace(PACKED, key_dim=key_dim).of(op)).to(device)
    before = good.run()
    good.with_tensors(cu_seqlens=torch.tensor(offsets, device=device)).run()
    assert_same_bits(good.run(), before)

"""KDA on packed sequences."""

import math
from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.calls import SEQUENCE_INPUTS
from harness.cases import BF16, FP32, FUSED, Case, check, make_call
from harness.paths import CUDA_PATHS, DEFAULT_PATHS

import headwater as hw

PACKINGS = {
    "one": (0, 150),
    "ragged": (0, 1, 18, 33, 98, 150),
    "on-edges": (0, 16, 80, 144, 150),
    "whole-block-off-edge": (0, 63, 127, 150),
    "tiny": (*range(0, 20), *range(20, 151, 13)),
    "empty-first": (0, 0, 0, 70, 150),
    "empty-middle": (0, 70, 70, 70, 150),
    "empty-last": (0, 70, 150, 150, 150),
    "all-empty": (0, 0, 0),
    "all-empty-inside": (70, 70, 70),
    "rows-after": (0, 20, 90),
    "rows-before": (67, 90, 150),
    "rows-around": (5, 75, 75, 131),
}
PACKED = Case(tokens=150, key_dim=32, value_dim=24, offsets=PACKINGS["ragged"])
PER_TOKEN = (*SEQUENCE_INPUTS, "grad_o")


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_packings(dtype, packing, device):
    check(replace(PACKED, dtype=dtype, offsets=PACKINGS[packing]), device)


@pytest.mark.parametrize(
    "options",
    [
        {"offsets_dtype": torch.int64},
        {"initial_state": False, "offsets": PACKINGS["empty-middle"]},
        {"initial_state": False, "final_state": False},
        {"layout": "vk", "group": 2, **FUSED},
        {"recompute": True, "offsets": PACKINGS["rows-around"], **FUSED},
        {"key_dim": 128, "value_dim": 128, **FUSED | {"gate": "bounded"}},
        {"decay": "everything"},
        {"backward": False, "beta_per_channel": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_packing_with_other_options(options, device):
    check(replace(PACKED, **options), device)


@pytest.mark.paths(*DEFAULT_PATHS)
def test_offsets_may_be_strided(device):
    check(PACKED, device, lambda call: call.map(lambda x: x.repeat_interleave(3)[::3], ["cu_seqlens"]))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_an_empty_sequence_keeps_its_state_exactly(dtype, device):
    call = make_call(replace(PACKED, dtype=dtype, offsets=(0, 0, 70, 70, 150, 150))).to(device)
    results = call.run()
    assert torch.equal(results["state"][::2], call["initial_state"][::2])
    assert torch.equal(results["dinitial_state"][::2], call["grad_state"][::2])


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_rows_outside_every_sequence_are_never_read_and_come_out_zero(dtype, device):
    call = make_call(replace(PACKED, dtype=dtype, offsets=(5, 75, 131), **FUSED)).to(device)
    outside = torch.tensor([*range(5), *range(131, 150)], device=device)
    results = call.map(lambda x: x.index_fill(1, outside, math.nan), PER_TOKEN).run()
    assert_same_bits(results, call.run())
    for name in ("o", "dq", "dk", "dv", "dg", "dbeta"):
        assert not results[name][:, outside].any(), name


def without_middle(results, begin, end):
    """Drop the results of the second of three sequences, and the gate's gradients, which all three share."""
    return {
        name: x[::2] if name.endswith("state") else torch.cat([x[:, :begin], x[:, end:]], dim=1)
        for name, x in results.items()
        if name not in ("dA_log", "ddt_bias")
    }


@pytest.mark.parametrize("name", [*PER_TOKEN, "initial_state", "grad_state"])
@pytest.mark.parametrize("options", [{}, FUSED], ids=["plain", "fused"])
def test_nan_reaches_its_own_sequence_and_no_other(options, name, device):
    begin, end = 37, 107
    call = make_call(replace(PACKED, offsets=(0, begin, end, 150), **options)).to(device)
    spoiled = call[name].clone()
    spoiled[1 if name.endswith("state") else (0, slice(begin, end))] = math.nan
    results = call.with_tensors(**{name: spoiled}).run()
    assert_same_bits(without_middle(results, begin, end), without_middle(call.run(), begin, end))
    assert results["dv" if name.startswith("grad") else "o"][0, begin:end].isnan().any()


def test_packed_agrees_with_separate_calls(device):
    call = make_call(PACKED).to(device).forward_only()
    outputs, states = [], []
    for index, (begin, end) in enumerate(zip(PACKED.offsets, PACKED.offsets[1:], strict=False)):
        inputs = (call[name][:, begin:end] for name in SEQUENCE_INPUTS)
        o, state = hw.kda(*inputs, initial_state=call["initial_state"][index : index + 1])
        outputs.append(o)
        states.append(state)
    assert_accurate(call.run(), {"o": torch.cat(outputs, dim=1), "state": torch.cat(states)}, PACKED.limits)


def test_offsets_edited_in_place_take_effect(device):
    call = make_call(PACKED).to(device)
    call.run()
    call["cu_seqlens"].copy_(torch.tensor([0, 64, 64, 65, 130, 149]))
    assert_accurate(call.run(), call.exact(), PACKED.limits)


BAD_OFFSETS = {
    "falling": (0, 100, 40, 150),
    "overrun": (0, 40, 100, 151),
    "negative": (-1, 40, 100, 150),
    "wild": (2**31 - 1, -(2**31), 2**30, 7),
}


@pytest.mark.paths(*DEFAULT_PATHS)
@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_bad_offsets_are_refused_when_checked(fault, device):
    call = make_call(replace(PACKED, offsets=BAD_OFFSETS[fault], backward=False)).to(device)
    with hw.runtime.override(check=device == "cuda"), pytest.raises(ValueError, match=r"kda.*cu_seqlens"):
        call.run()


@pytest.mark.paths(*DEFAULT_PATHS)
def test_good_offsets_pass_the_check(device):
    with hw.runtime.override(check=True):
        check(PACKED, device)


@pytest.mark.paths(*CUDA_PATHS)
@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_unchecked_bad_offsets_harm_nothing_else(fault, device):
    good = make_call(replace(PACKED, offsets=(0, 40, 100, 150))).to(device)
    before = good.run()
    good.with_tensors(cu_seqlens=torch.tensor(BAD_OFFSETS[fault], device=device)).run()
    assert_same_bits(good.run(), before)

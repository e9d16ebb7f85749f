"""The delta rules with any strides, beside dead memory, and at the limits of offsets and grids."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.calls import ARGUMENTS
from harness.cases import (
    BETA_OPS,
    BF16,
    FP32,
    FUSED,
    KEY_RATE,
    RULES,
    Case,
    as_ops,
    check,
    each_case,
    each_rule,
    exact,
    make_call,
)
from harness.layouts import LAYOUTS, embed, huge_storage, repeat, spread, whole_buffer
from harness.paths import DEFAULT_PATHS

CASES = [
    Case(BF16, batch=2, value_dim=64, **FUSED),
    Case(BF16, batch=2, key_dim=50, value_dim=60, group=2),
    Case(FP32, batch=2, key_dim=32, value_dim=24, **FUSED),
    Case(BF16, batch=3, tokens=1, value_dim=64, backward=False, **FUSED),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@each_case(*as_ops(*CASES), replace(CASES[0], reverse=True, **KEY_RATE))
def test_layouts(case, layout, device):
    check(case, device, lambda call: call.map(LAYOUTS[layout]))


@each_case(*as_ops(*CASES, *(replace(case, reverse=True) for case in CASES[:3])))
def test_each_tensor_in_a_layout_of_its_own(case, device):
    layouts = itertools.cycle(reversed(LAYOUTS.values()))
    check(case, device, lambda call: call.map(lambda x: next(layouts)(x)))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *((op, name) for op in RULES for name in (*ARGUMENTS[op], "grad_o", "initial_state", "grad_state")),
        *((op, "dt_bias") for op in BETA_OPS),
    ],
)
def test_one_misaligned_tensor_among_aligned_ones(op, name, device):
    check(CASES[0].of(op), device, lambda call: call.map(LAYOUTS["odd-offset"], [name]))


@each_case(*as_ops(*CASES[:3]))
def test_zero_strides(case, device):
    def broadcast(call):
        call = call.map(lambda x: x[:1].expand_as(x), ["k", "initial_state"])
        call = call.map(lambda x: x[:, :1].expand_as(x), ["beta", "b"])
        call = call.map(lambda x: x[..., :1].expand_as(x), ["g"])  # one decay a head, or a token
        # These are what the gradient of a sum looks like.
        return call.map(lambda x: x[:1, :1, :1, :1].expand_as(x), ["grad_o", "grad_state"])

    call = make_call(case)
    assert_accurate(broadcast(call.to(device)).run(), broadcast(call).exact(), case.limits)


@pytest.mark.parametrize("pad", [3, 16])
@each_case(*as_ops(*CASES, replace(CASES[0], reverse=True)))
def test_dead_memory_changes_no_bit_and_no_input_is_written(case, pad, device):
    call = make_call(case).to(device)
    among_nan = call.map(partial(embed, pad=pad))
    before = among_nan.map(whole_buffer).map(torch.clone)
    assert_same_bits(among_nan.run(), call.map(partial(embed, pad=pad, dead=0.0)).run())
    assert_same_bits(among_nan.map(whole_buffer).tensors, before.tensors)


SPREAD = Case(g_dtype=BF16, batch=3, heads=3, tokens=70, key_dim=32, value_dim=32)


@pytest.mark.usefixtures("release_memory")
@each_case(*as_ops(SPREAD), replace(SPREAD, op="dplr", reverse=True))
def test_offsets_past_32_bits(case, device):
    call = make_call(case).to(device)
    room = call["v"].numel()
    storage = huge_storage(device)
    for axis in range(3):
        views = {
            name: spread(call[name], storage, axis, slot * room) for slot, name in enumerate(call.per_token)
        }
        assert_accurate(call.with_tensors(**views).run(), exact(case), case.limits)


def repeated(tensors, count, token_axis, state_axis):
    """Repeat the tensors along an axis up to `count`, which spares the definition a large call."""
    return {
        name: repeat(x, state_axis if name.endswith("state") else token_axis, count)
        for name, x in tensors.items()
    }


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths(*DEFAULT_PATHS)
@pytest.mark.parametrize(("count", "tokens"), [(65535, 1), (65536, 1), (65537, 1), (65537, 17)])
@pytest.mark.parametrize("many", ["batch", "heads", "packed"])
@each_rule
def test_more_sequences_or_heads_than_a_grid_axis_holds(op, many, count, tokens, device):
    shape = {"batch": 1, "heads": 31} if many == "heads" else {"batch": 31, "heads": 1}
    key_dim = 16 if device == "cuda" else 4  # 16 is chunked
    case = Case(op=op, tokens=tokens, key_dim=key_dim, value_dim=4, **shape)
    axes = (2, 1) if many == "heads" else (0, 0)
    call = make_call(case).to(device)
    call = call.with_tensors(**repeated(call.tensors, count, *axes))
    expected = repeated({name: x.to(device) for name, x in exact(case).items()}, count, *axes)
    if many == "packed":
        call = call.map(lambda x: x.flatten(0, 1)[None], call.per_token)
        call = call.with_tensors(cu_seqlens=torch.arange(count + 1, device=device) * tokens)
    results = {name: x.reshape(expected[name].shape) for name, x in call.run().items()}
    assert_accurate(results, expected, case.limits)


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths("cuda-auto")
@each_rule
def test_more_blocks_than_a_grid_axis_holds(op, device):
    case = Case(op=op, tokens=65, heads=1, key_dim=16, value_dim=4, initial_state=False, final_state=False)
    # A decay of -inf at the start of each repeat makes them independent, if a and b are zero there.
    first = torch.tensor([0])
    call = make_call(case).map(lambda g: g.index_fill(1, first, -torch.inf), ["g"])
    call = call.map(lambda x: x.index_fill(1, first, 0), ["a", "b"])
    tokens = 65 * 65537
    expected = repeated({name: x.to(device) for name, x in call.exact().items()}, tokens, 1, None)
    call = call.with_tensors(**repeated(call.to(device).tensors, tokens, 1, None))
    assert_accurate(call.run(), expected, case.limits)

"""KDA with any strides, beside dead memory, and at the limits of offsets and grids."""

import itertools
from functools import partial

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.calls import SEQUENCE_INPUTS
from harness.cases import BF16, FP32, FUSED, Case, check, exact, make_call
from harness.layouts import LAYOUTS, embed, whole_buffer
from harness.paths import DEFAULT_PATHS

PER_TOKEN = (*SEQUENCE_INPUTS, "grad_o")
CASES = [
    Case(BF16, batch=2, value_dim=64, **FUSED),
    Case(BF16, batch=2, key_dim=50, value_dim=60, group=2),
    Case(FP32, batch=2, key_dim=32, value_dim=24, **FUSED),
    Case(BF16, batch=3, tokens=1, value_dim=64, backward=False, **FUSED),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_layouts(case, layout, device):
    check(case, device, lambda call: call.map(LAYOUTS[layout]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_tensor_in_a_layout_of_its_own(case, device):
    layouts = itertools.cycle(reversed(LAYOUTS.values()))
    check(case, device, lambda call: call.map(lambda x: next(layouts)(x)))


@pytest.mark.parametrize("name", [*PER_TOKEN, "initial_state", "grad_state", "dt_bias"])
def test_one_misaligned_tensor_among_aligned_ones(name, device):
    check(CASES[0], device, lambda call: call.map(LAYOUTS["odd-offset"], [name]))


@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_zero_strides(case, device):
    def broadcast(call):
        call = call.map(lambda x: x[:1].expand_as(x), ["k", "initial_state"])
        call = call.map(lambda x: x[:, :1].expand_as(x), ["beta"])
        call = call.map(lambda x: x[..., :1].expand_as(x), ["g"])  # one decay a head
        # These are what the gradient of a sum looks like.
        return call.map(lambda x: x[:1, :1, :1, :1].expand_as(x), ["grad_o", "grad_state"])

    call = make_call(case)
    assert_accurate(broadcast(call.to(device)).run(), broadcast(call).exact(), case.limits)


@pytest.mark.parametrize("pad", [3, 16])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_dead_memory_changes_no_bit_and_no_input_is_written(case, pad, device):
    call = make_call(case).to(device)
    among_nan = call.map(partial(embed, pad=pad))
    before = among_nan.map(whole_buffer).map(torch.clone)
    assert_same_bits(among_nan.run(), call.map(partial(embed, pad=pad, dead=0.0)).run())
    assert_same_bits(among_nan.map(whole_buffer).tensors, before.tensors)


@pytest.fixture
def release_memory():
    """Hand gigabytes back afterwards, since other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("release_memory")
def test_offsets_past_32_bits(device):
    case = Case(g_dtype=BF16, batch=3, heads=3, tokens=70, key_dim=32, value_dim=32)
    call = make_call(case).to(device)
    room = call["v"].numel()
    # Only the pages that the views cover are ever touched.
    storage = torch.UntypedStorage(2 * (2**32 + 2**20), device=device)

    def spread(tensor, axis, offset):
        strides = list(tensor.stride())
        strides[axis] = (2**32 // (tensor.shape[axis] - 1) // 64 + 1) * 64
        return tensor.new_empty(0).set_(storage, offset, tensor.shape, strides).copy_(tensor)

    for axis in range(3):
        views = {name: spread(call[name], axis, slot * room) for slot, name in enumerate(PER_TOKEN)}
        assert_accurate(call.with_tensors(**views).run(), exact(case), case.limits)


def repeated(tensors, count, token_axis, state_axis):
    """Repeat the tensors along an axis up to `count`, which spares the definition a large call."""

    def repeat(x, axis):
        return x.index_select(axis, torch.arange(count, device=x.device) % x.shape[axis])

    return {
        name: repeat(x, state_axis if name.endswith("state") else token_axis) for name, x in tensors.items()
    }


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths(*DEFAULT_PATHS)
@pytest.mark.parametrize(("count", "tokens"), [(65535, 1), (65536, 1), (65537, 1), (65537, 17)])
@pytest.mark.parametrize("many", ["batch", "heads", "packed"])
def test_more_sequences_or_heads_than_a_grid_axis_holds(many, count, tokens, device):
    shape = {"batch": 1, "heads": 31} if many == "heads" else {"batch": 31, "heads": 1}
    case = Case(tokens=tokens, key_dim=16 if device == "cuda" else 4, value_dim=4, **shape)  # 16 is chunked
    axes = (2, 1) if many == "heads" else (0, 0)
    call = make_call(case).to(device)
    call = call.with_tensors(**repeated(call.tensors, count, *axes))
    expected = repeated({name: x.to(device) for name, x in exact(case).items()}, count, *axes)
    if many == "packed":
        call = call.map(lambda x: x.flatten(0, 1)[None], PER_TOKEN)
        call = call.with_tensors(cu_seqlens=torch.arange(count + 1, device=device) * tokens)
    results = {name: x.reshape(expected[name].shape) for name, x in call.run().items()}
    assert_accurate(results, expected, case.limits)


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths("cuda-auto")
def test_more_blocks_than_a_grid_axis_holds(device):
    case = Case(tokens=65, heads=1, key_dim=16, value_dim=4, initial_state=False, final_state=False)
    # A decay of -inf at the start of each repeat makes them independent.
    call = make_call(case).map(lambda g: g.index_fill(1, torch.tensor([0]), -torch.inf), ["g"])
    tokens = 65 * 65537
    expected = repeated({name: x.to(device) for name, x in call.exact().items()}, tokens, 1, None)
    call = call.with_tensors(**repeated(call.to(device).tensors, tokens, 1, None))
    assert_accurate(call.run(), expected, case.limits)

"""MesaNet with any strides, beside dead memory, and at the limits of offsets and grids."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.cases import BF16, FP32, FUSED
from harness.layouts import LAYOUTS, embed, huge_storage, repeat, spread, whole_buffer
from harness.mesa import STATE_GRADIENTS, Case, check, check_changed, each_case, exact, make_call
from harness.paths import DEFAULT_PATHS, MESA_PATHS

pytestmark = pytest.mark.paths(*MESA_PATHS)

ALIGNED = Case(batch=2, tokens=70, value_dim=32, **FUSED)
RAGGED = Case(FP32, batch=2, tokens=70, key_dim=19, value_dim=30, layout="vk")
STEP = Case(batch=3, tokens=1, key_dim=64, value_dim=64, backward=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@each_case(ALIGNED, STEP)
def test_layouts(case, layout, device):
    check(case, device, lambda call: call.map(LAYOUTS[layout]))


@each_case(ALIGNED, RAGGED, STEP, replace(RAGGED, dtype=BF16, reverse=True))
def test_each_tensor_in_a_layout_of_its_own(case, device):
    layouts = itertools.cycle(reversed(LAYOUTS.values()))
    check(case, device, lambda call: call.map(lambda x: next(layouts)(x)))


@pytest.mark.paths(*DEFAULT_PATHS)
@each_case(ALIGNED, STEP)
def test_one_misaligned_tensor_among_aligned_ones(case, device):
    for name in make_call(case).tensors:
        check(case, device, lambda call, name=name: call.map(LAYOUTS["odd-offset"], [name]))


@each_case(ALIGNED, RAGGED, STEP)
def test_zero_strides(case, device):
    def broadcast(call):
        call = call.map(lambda x: x[:1].expand_as(x), ["k", "initial_kk_state", "initial_kv_state"])
        call = call.map(lambda x: x[:, :1].expand_as(x), ["beta", "lamb"])
        # These are what the gradient of a sum looks like.
        return call.map(lambda x: x[:1, :1, :1, :1].expand_as(x), ["grad_o", *STATE_GRADIENTS])

    check_changed(case, device, broadcast)


@pytest.mark.parametrize("pad", [3, 16])
@each_case(ALIGNED, replace(RAGGED, dtype=BF16), replace(STEP, key_dim=50))
def test_dead_memory_changes_no_bit_and_no_input_is_written(case, pad, device):
    call = make_call(case).to(device)
    among_nan = call.map(partial(embed, pad=pad))
    before = among_nan.map(whole_buffer).map(torch.clone)
    assert_same_bits(among_nan.run(), call.map(partial(embed, pad=pad, dead=0.0)).run())
    assert_same_bits(among_nan.map(whole_buffer).tensors, before.tensors)


SPREAD = Case(g_dtype=BF16, batch=3, heads=3, tokens=70, key_dim=16, value_dim=16)


@pytest.mark.usefixtures("release_memory")
@each_case(SPREAD, replace(SPREAD, tokens=3, backward=False))
def test_offsets_past_32_bits(case, device):
    call = make_call(case).to(device)
    room = call["v"].numel()
    storage = huge_storage(device)
    for axis in range(3):
        views = {
            name: spread(call[name], storage, axis, slot * room) for slot, name in enumerate(call.per_token)
        }
        assert_accurate(call.with_tensors(**views).run(), exact(case), case.limits)


PERIOD = 31


def repeated(tensors, count, many):
    """Repeat the heads or the sequences up to `count`, which spares the definition a large call."""

    def along_its_axis(name, x):
        if many == "heads":
            return repeat(x, 0 if name.endswith("lamb") else 1 if name.endswith("state") else 2, count)
        return x if name.endswith("lamb") else repeat(x, 0, count)

    return {name: along_its_axis(name, x) for name, x in tensors.items()}


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize(("count", "tokens"), [(65535, 1), (65536, 1), (65537, 1), (65537, 9)])
@pytest.mark.parametrize("many", ["batch", "heads", "packed"])
def test_more_sequences_or_heads_than_a_grid_axis_holds(many, count, tokens, device):
    shape = {"batch": 1, "heads": PERIOD} if many == "heads" else {"batch": PERIOD, "heads": 1}
    case = Case(tokens=tokens, key_dim=16, value_dim=4, backward=tokens > 1, **shape)
    few = make_call(case).to(device)
    call = few.with_tensors(**repeated(few.tensors, count, many))
    expected = repeated(exact(case), count, many)
    if case.backward and many != "heads":
        rest = few.map(lambda x: x[: count % PERIOD], few.batched).exact()
        expected["dlamb"] = count // PERIOD * expected["dlamb"] + rest["dlamb"]
    if many == "packed":
        call = call.map(lambda x: x.flatten(0, 1)[None], call.per_token)
        call = call.with_tensors(cu_seqlens=torch.arange(count + 1, device=device) * tokens)
    results = {name: x.reshape(expected[name].shape) for name, x in call.run().items()}
    assert_accurate(results, expected, case.limits)


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths("cuda-auto")
def test_more_chunks_than_a_grid_axis_holds(device):
    case = Case(tokens=65, heads=1, key_dim=16, value_dim=4, initial_state=False, final_state=False)
    call, repeats = make_call(case).to(device), 65537
    call["g"][:, 0] = -torch.inf  # The repeats are then independent.

    def tiled(x):
        return repeat(x, 1, case.tokens * repeats)

    expected = {name: x * repeats if name == "dlamb" else tiled(x) for name, x in call.exact().items()}
    assert_accurate(call.map(tiled, call.per_token).run(), expected, case.limits)

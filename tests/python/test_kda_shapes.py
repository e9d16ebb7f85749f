"""KDA against the float64 definition, over lengths, head sizes, dtypes and options."""

from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.cases import BF16, FP16, FP32, FUSED, Case, check, make_call
from harness.paths import CPU_PATHS, DEFAULT_PATHS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

# One either side of a chunk of 16 and a block of 64, and the few tokens that count as decoding.
LENGTHS = (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 127, 128, 129, 200)
# Each padded key size and value slice, full and ragged.
HEAD_SIZES = (
    *((1, 1), (1, 70), (70, 1), (2, 3), (7, 9), (16, 16), (32, 32), (50, 50), (60, 100), (63, 65), (64, 64)),
    *((65, 63), (96, 192), (100, 60), (128, 128), (129, 8), (8, 129), (192, 128), (255, 255), (256, 256)),
)


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("case", [Case(BF16, batch=2), Case(FP32, batch=2, key_dim=32)], ids=str)
def test_lengths(case, tokens, device):
    check(replace(case, tokens=tokens), device)


@pytest.mark.parametrize(("key_dim", "value_dim"), HEAD_SIZES)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_head_sizes(dtype, key_dim, value_dim, device):
    heads = 1 if key_dim * value_dim > 128 * 128 else 2
    check(Case(dtype, tokens=70, heads=heads, key_dim=key_dim, value_dim=value_dim), device)


@pytest.mark.parametrize(
    "case",
    [
        *(Case(dtype, key_dim=128, value_dim=128, tokens=150, **FUSED) for dtype in (BF16, FP16, FP32)),
        Case(key_dim=128, value_dim=128, tokens=150, **FUSED | {"gate": "bounded"}),
        Case(FP16, key_dim=64, value_dim=64, **FUSED),
        Case(FP16, key_dim=200, value_dim=40, **FUSED),
        Case(key_dim=256, value_dim=72, **FUSED),
        Case(key_dim=50, value_dim=100, **FUSED),
        Case(batch=3, heads=5, key_dim=32, value_dim=16, **FUSED),
    ],
    ids=str,
)
def test_as_a_model_calls_it(case, device):
    check(case, device)


# With few heads a GPU spreads each over more blocks. These have enough to keep a head in one.
MANY_HEADS = {"heads": 70, "key_dim": 128, "value_dim": 128}


@pytest.mark.paths("cuda-auto", "cuda-portable")
@pytest.mark.parametrize(
    "case",
    [
        Case(**MANY_HEADS, **FUSED),
        Case(FP16, **MANY_HEADS, keys="alike-at-times", beta="near-max", decay="resets"),
        Case(**MANY_HEADS | {"heads": 12, "value_dim": 192}, group=2, offsets=(1, 20, 20, 82), layout="vk"),
        Case(**MANY_HEADS | {"key_dim": 64, "value_dim": 100}, decay="everything"),
    ],
    ids=str,
)
def test_enough_heads_to_fill_a_gpu(case, device):
    check(case, device)


OPTIONS = (
    {"l2norm": True},
    {"gate": "softplus"},
    {"gate": "bounded"},
    {"gate": "deeply-bounded"},
    {"beta_activation": "sigmoid"},
    {"beta_activation": "double_sigmoid"},
    {"scale": 1.0},
    {"scale": -0.3},
    {"scale": 0.0},
    {"layout": "vk"},
    {"layout": "vk", "value_dim": 64},  # With K = V, no shape check would notice a swap.
    {"initial_state": False},
    {"final_state": False},
    {"initial_state": False, "final_state": False},
    {"group": 2},
    {"group": 3, "heads": 1},
    {"group": 2, "layout": "vk", **FUSED},
    {"recompute": True},
    {"recompute": True, "tokens": 150, "group": 2, **FUSED},
    {"backward": False},
    {"backward": False, "initial_state": False, "final_state": False, **FUSED},
    {"backward": False, "beta_per_channel": True},
    {"backward": False, "beta_per_channel": True, "group": 2, **FUSED},
)


@pytest.mark.parametrize("case", [Case(d, **options) for d in (BF16, FP32) for options in OPTIONS], ids=str)
def test_options(case, device):
    check(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Case(BF16, g_dtype=BF16, beta_dtype=FP32),
        Case(BF16, g_dtype=FP16, beta_dtype=FP16),
        Case(FP16, g_dtype=BF16, beta_dtype=BF16),
        Case(FP16, g_dtype=FP16, beta_dtype=FP32),
        Case(FP32, g_dtype=BF16, beta_dtype=FP16),
        Case(BF16, g_dtype=FP32, beta_dtype=FP32, **FUSED),
        Case(FP16, g_dtype=BF16, **FUSED),
        Case(FP32, g_dtype=FP16, beta_dtype=BF16, **FUSED),
    ],
    ids=str,
)
def test_g_and_beta_have_their_own_dtypes(case, device):
    check(case, device)


GATE_PARAMETERS = {
    "no-A_log": lambda call: call.with_tensors(A_log=None),
    "no-dt_bias": lambda call: call.with_tensors(dt_bias=None),
    "neither": lambda call: call.with_tensors(A_log=None, dt_bias=None),
    "flat-dt_bias": lambda call: call.map(torch.flatten, ["dt_bias"]),
    "bf16": lambda call: call.map(torch.Tensor.bfloat16, ["A_log", "dt_bias"]),
}


@pytest.mark.parametrize("form", GATE_PARAMETERS)
@pytest.mark.parametrize("gate", ["softplus", "bounded"])
def test_gate_parameters_are_optional_and_take_any_form(gate, form, device):
    case = Case(gate=gate, tokens=70, key_dim=32, value_dim=32)
    call = GATE_PARAMETERS[form](make_call(case))
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.parametrize("unused", ["grad_o", "grad_state"])
def test_a_loss_may_use_either_result_alone(unused, device):
    case = Case(decay="slow")
    call = make_call(case).with_tensors(**{unused: None})
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.paths(*DEFAULT_PATHS)
@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias"])
def test_one_input_alone_may_want_a_gradient(name, device):
    call = make_call(Case(**FUSED)).to(device)
    expected = call.run()[f"d{name}"]
    outputs = call.map(torch.Tensor.requires_grad_, [name]).forward()
    torch.autograd.backward([outputs["o"], outputs["state"]], [call["grad_o"], call["grad_state"]])
    assert_same_bits({name: call[name].grad}, {name: expected})


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_no_tokens_pass_the_state_and_its_gradient_through(dtype, device):
    call = make_call(Case(dtype, batch=2, **FUSED)).to(device)
    call = call.map(lambda x: x[:, :0], ["q", "k", "v", "g", "beta", "grad_o"])
    results = call.run()
    assert results["o"].shape == call["v"].shape
    assert torch.equal(results["state"], call["initial_state"])
    assert torch.equal(results["dinitial_state"], call["grad_state"])
    assert not results["dA_log"].any()
    assert not results["ddt_bias"].any()


def test_an_empty_batch_gives_empty_results_and_zero_gate_gradients(device):
    batched = ["q", "k", "v", "g", "beta", "initial_state", "grad_o", "grad_state"]
    call = make_call(Case(**FUSED)).to(device).map(lambda x: x[:0], batched)
    results = call.run()
    assert results["o"].shape == call["v"].shape
    assert results["state"].shape == call["initial_state"].shape
    assert not results["dA_log"].any()
    assert not results["ddt_bias"].any()


@pytest.mark.paths(*CPU_PATHS)
@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize(
    "case",
    [
        Case(FP32, heads=1, tokens=150, value_dim=128, **FUSED),
        Case(FP32, batch=2, group=2, **FUSED),
        Case(FP32, offsets=(2, 9, 9, 80), **FUSED),
        Case(FP32, batch=5, tokens=1, backward=False, **FUSED),
    ],
    ids=str,
)
def test_any_number_of_threads(case, threads, device, set_threads):
    make_call(case)
    set_threads(threads)
    check(case, device)


@st.composite
def any_case(draw):
    tokens = draw(st.integers(20, 140))
    offsets = draw(st.none() | st.lists(st.integers(0, tokens), min_size=2, max_size=5).map(sorted))
    return Case(
        FP32,
        batch=1 if offsets else draw(st.integers(1, 3)),
        tokens=tokens,
        heads=draw(st.integers(1, 2)),
        group=draw(st.integers(1, 3)),
        key_dim=draw(st.integers(4, 80)),
        value_dim=draw(st.integers(1, 80)),
        offsets=offsets and tuple(offsets),
        decay=draw(st.sampled_from(["ordinary", "slow", "everything", "spikes", "resets", "ramp"])),
        gate=draw(st.sampled_from([None, None, "softplus", "bounded"])),
        l2norm=draw(st.booleans()),
        beta_activation=draw(st.sampled_from([None, "sigmoid", "double_sigmoid"])),
        layout=draw(st.sampled_from(["kv", "vk"])),
        initial_state=draw(st.booleans()),
        final_state=draw(st.booleans()),
        recompute=draw(st.booleans()),
    )


@pytest.mark.paths(*DEFAULT_PATHS)
@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(case=any_case())
def test_any_mix_of_options(case, device):
    check(case, device)

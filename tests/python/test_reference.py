"""The oracle itself, against arithmetic done by hand and against other forms of the same equations."""

import inspect
import itertools
import math

import pytest
import torch
from harness.accuracy import FP32 as FP32_LIMITS
from harness.accuracy import assert_accurate, assert_same_bits
from harness.calls import SEQUENCE_INPUTS
from harness.cases import FP32, FUSED, OPS, Case, exact, make_call

import headwater as hw
from headwater import reference

each_op = pytest.mark.parametrize("op", OPS)


def two_tokens(*pairs):
    return [torch.tensor(pair, dtype=torch.float64).view(1, 2, 1, -1) for pair in pairs]


def in_float64(case):
    return make_call(case).map(torch.Tensor.double)


@pytest.mark.parametrize("name", sorted(set(reference.__all__) - {"dropout_mask"}))
def test_signature_is_that_of_the_op(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name != "output_report"]

    assert parameters(getattr(reference, name)) == parameters(getattr(hw, name))


def test_two_tokens_by_hand():
    q, k, v, g = two_tokens([1, 3], [1, 2], [4, 5], [0, math.log(0.5)])
    o, state = reference.kda(q, k, v, g, torch.tensor([[[0.5], [0.25]]]))
    # S = 0.5 * 1 * 4 = 2. Then Z = 1, and S = 1 + 0.25 * 2 * (5 - 1 * 2) = 2.5.
    assert o.flatten().tolist() == pytest.approx([2, 7.5], rel=1e-14)
    assert state.item() == pytest.approx(2.5, rel=1e-14)


def test_agrees_with_explicit_transition_matrices():
    case = Case(FP32, tokens=9, group=2, key_dim=5, value_dim=3, backward=False)
    call = in_float64(case)
    q, k, v, g, beta = (call[name][0] for name in SEQUENCE_INPUTS)
    for head in range(4):
        state = call["initial_state"][0, head]
        for t in range(case.tokens):
            key, write = k[t, head // 2], beta[t, head] * k[t, head // 2]
            transition = (torch.eye(5) - torch.outer(write, key)) @ torch.diag(g[t, head].exp())
            state = transition @ state + torch.outer(write, v[t, head])
            torch.testing.assert_close(exact(case)["o"][0, t, head], q[t, head // 2] @ state / math.sqrt(5))
        torch.testing.assert_close(exact(case)["state"][0, head], state)


def test_two_tokens_of_dplr_by_hand():
    q, k, v, a, b, g = two_tokens([1, 3], [1, 2], [4, 5], [7, -0.5], [7, 0.25], [0, math.log(0.5)])
    o, state = reference.dplr(q, k, v, a, b, g)
    # S = 4. Then the low-rank term reads that and not its decay: S = 2 + 0.25 * (-0.5 * 4) + 2 * 5 = 11.5.
    assert o.flatten().tolist() == pytest.approx([4, 34.5], rel=1e-14)
    assert state.item() == pytest.approx(11.5, rel=1e-14)

    o, state = reference.dplr(q, k, v, a, b, g, reverse=True)
    # S = 10. Then S = 10 + 7 * 7 * 10 + 4.
    assert o.flatten().tolist() == pytest.approx([504, 30], rel=1e-14)
    assert state.item() == pytest.approx(504, rel=1e-14)


def test_dplr_agrees_with_explicit_transition_matrices():
    case = Case(FP32, "dplr", tokens=9, key_dim=5, value_dim=3, low_rank="unrelated", backward=False)
    call = in_float64(case)
    for head in range(case.heads):
        state = call["initial_state"][0, head]
        for t in range(case.tokens):
            q, k, v, a, b, g = (call[name][0, t, head] for name in "qkvabg")
            state = (torch.diag(g.exp()) + torch.outer(b, a)) @ state + torch.outer(k, v)
            torch.testing.assert_close(exact(case)["o"][0, t, head], q @ state / math.sqrt(5))
        torch.testing.assert_close(exact(case)["state"][0, head], state)


def test_gated_delta_is_kda_with_the_gate_repeated():
    call = in_float64(Case(FP32, "gated_delta", tokens=9, group=2, key_dim=5, backward=False, **FUSED))
    repeated = call.map(lambda x: x[..., None].expand(*x.shape, 5), ["g", "dt_bias"])
    torch.testing.assert_close(call.run(reference.gated_delta), repeated.run(reference.kda))


def test_rwkv7_is_dplr_with_a_scale_of_one():
    call = in_float64(Case(FP32, "rwkv7", tokens=9, low_rank="key_rate", backward=False))
    r, w, k, v, kk, rate = (call[name] for name in call.inputs)
    expected = reference.dplr(r, k, v, -kk, kk * rate, w, scale=1.0)
    torch.testing.assert_close(reference.rwkv7(r, w, k, v, -kk, kk * rate), expected)
    torch.testing.assert_close(reference.rwkv7(r, w, k, v, kk, rate, low_rank="key_rate"), expected)


def test_a_rate_that_moves_between_channels_can_grow_the_state():
    """The example in docs/api.md."""
    kk, rate = (x.repeat(1, 50, 1, 1) for x in two_tokens([[0.6, 0.8], [0.8, 0.6]], [[1, 0], [0, 1]]))
    zeros, start = torch.zeros_like(kk), torch.eye(2)[None, None]

    def norm_after(tokens, rate):
        inputs = (x[:, :tokens] for x in (zeros, zeros, zeros, zeros, kk, rate))
        return reference.rwkv7(*inputs, initial_state=start, low_rank="key_rate")[1].norm().item()

    assert norm_after(100, rate) / norm_after(98, rate) == pytest.approx(1.156, abs=1e-3)
    assert norm_after(100, rate[..., :1].expand_as(rate)) <= start.norm().item()


@each_op
def test_reverse_is_each_sequence_flipped(op):
    case = Case(FP32, tokens=12, offsets=(1, 4, 4, 10), layout="vk", low_rank="key_rate", **FUSED).of(op)
    order = torch.arange(case.tokens)
    for begin, end in itertools.pairwise(case.offsets):
        order[begin:end] = order[begin:end].flip(0)
    call = make_call(case)
    flipped = call.map(lambda x: x[:, order], call.per_token).exact()
    flipped |= {name: flipped[name][:, order] for name in ("o", *(f"d{x}" for x in call.inputs))}
    torch.testing.assert_close(call.with_options(reverse=True).exact(), flipped)


def test_fused_options_equal_their_formulas():
    case = Case(FP32, tokens=9, layout="vk", backward=False, **FUSED | {"beta_activation": "double_sigmoid"})
    call = in_float64(case)
    q, k = (call[name] / (call[name].square().sum(-1, keepdim=True) + 1e-6).sqrt() for name in "qk")
    g = -call["A_log"].exp()[:, None] * (call["g"] + call["dt_bias"]).exp().log1p()
    beta = 2 / (1 + (-call["beta"]).exp())
    o, state = reference.kda(q, k, call["v"], g, beta, initial_state=call["initial_state"].mT)
    torch.testing.assert_close(exact(case), {"o": o, "state": state.mT})


@each_op
def test_gradients_are_finite_without_any_memory(op):
    results = exact(Case(op=op, tokens=9, decay=-math.inf))
    assert all(x.isfinite().all() for x in results.values())
    assert not results["dg"].any()


@each_op
def test_computes_in_fp32_below_float64(op):
    case = Case(FP32, **FUSED).of(op)
    results = make_call(case).run(getattr(reference, op))
    assert {x.dtype for x in results.values()} == {FP32}
    assert_accurate(results, exact(case), FP32_LIMITS)


@each_op
def test_autocast_changes_nothing(op):
    call = make_call(Case(FP32, tokens=9, backward=False, **FUSED).of(op))
    with torch.autocast("cpu", torch.bfloat16):
        results = call.run(call.definition)
    assert_same_bits(results, call.run(call.definition))


def test_cumsum_by_hand():
    raw = torch.zeros(1, 7, 1, 1)  # Each log decay is half the bound.
    options = {"lower_bound": -2.0, "chunk_size": 2, "scale": -3.0, "cu_seqlens": torch.tensor([0, 3, 6])}
    assert reference.kda_gate_cumsum(raw, **options).flatten().tolist() == [3, 6, 3, 3, 6, 3, 0]
    assert reference.kda_gate_cumsum(raw, reverse=True, **options).flatten().tolist() == [6, 3, 3, 6, 3, 3, 0]


@pytest.mark.parametrize("wrong", [1.001, math.nan])
def test_the_comparison_notices_one_wrong_gradient(wrong):
    expected = exact(Case(FP32, tokens=9))
    with pytest.raises(pytest.fail.Exception, match="dbeta"):
        assert_accurate(expected | {"dbeta": expected["dbeta"] * wrong}, expected, FP32_LIMITS)

"""The oracle itself, against arithmetic done by hand and against other forms of the same equations."""

import inspect
import math

import pytest
import torch
from harness.accuracy import FP32 as FP32_LIMITS
from harness.accuracy import assert_accurate, assert_same_bits
from harness.calls import SEQUENCE_INPUTS
from harness.cases import FP32, FUSED, Case, exact, make_call

import headwater as hw
from headwater import reference


@pytest.mark.parametrize("name", reference.__all__)
def test_signature_is_that_of_the_op(name):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(reference, name)) == parameters(getattr(hw, name))


def test_two_tokens_by_hand():
    q, k, v, g = (
        torch.tensor(pair, dtype=torch.float64).view(1, 2, 1, 1)
        for pair in ([1, 3], [1, 2], [4, 5], [0, math.log(0.5)])
    )
    o, state = reference.kda(q, k, v, g, torch.tensor([[[0.5], [0.25]]]))
    # S = 0.5 * 1 * 4 = 2. Then Z = 1, and S = 1 + 0.25 * 2 * (5 - 1 * 2) = 2.5.
    assert o.flatten().tolist() == pytest.approx([2, 7.5], rel=1e-14)
    assert state.item() == pytest.approx(2.5, rel=1e-14)


def test_agrees_with_explicit_transition_matrices():
    case = Case(FP32, tokens=9, group=2, key_dim=5, value_dim=3, backward=False)
    call = make_call(case).map(torch.Tensor.double)
    q, k, v, g, beta = (call[name][0] for name in SEQUENCE_INPUTS)
    for head in range(4):
        state = call["initial_state"][0, head]
        for t in range(case.tokens):
            key, write = k[t, head // 2], beta[t, head] * k[t, head // 2]
            transition = (torch.eye(5) - torch.outer(write, key)) @ torch.diag(g[t, head].exp())
            state = transition @ state + torch.outer(write, v[t, head])
            torch.testing.assert_close(exact(case)["o"][0, t, head], q[t, head // 2] @ state / math.sqrt(5))
        torch.testing.assert_close(exact(case)["state"][0, head], state)


def test_fused_options_equal_their_formulas():
    case = Case(FP32, tokens=9, layout="vk", backward=False, **FUSED | {"beta_activation": "double_sigmoid"})
    call = make_call(case).map(torch.Tensor.double)
    q, k = (call[name] / (call[name].square().sum(-1, keepdim=True) + 1e-6).sqrt() for name in "qk")
    g = -call["A_log"].exp()[:, None] * (call["g"] + call["dt_bias"]).exp().log1p()
    beta = 2 / (1 + (-call["beta"]).exp())
    o, state = reference.kda(q, k, call["v"], g, beta, initial_state=call["initial_state"].mT)
    torch.testing.assert_close(exact(case), {"o": o, "state": state.mT})


def test_gradients_are_finite_without_any_memory():
    results = exact(Case(tokens=9, decay=-math.inf))
    assert all(x.isfinite().all() for x in results.values())
    assert not results["dg"].any()


def test_computes_in_fp32_below_float64():
    case = Case(FP32, **FUSED)
    results = make_call(case).run(reference.kda)
    assert {x.dtype for x in results.values()} == {FP32}
    assert_accurate(results, exact(case), FP32_LIMITS)


def test_autocast_changes_nothing():
    call = make_call(Case(FP32, tokens=9, backward=False, **FUSED))
    with torch.autocast("cpu", torch.bfloat16):
        results = call.run(reference.kda)
    assert_same_bits(results, call.run(reference.kda))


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

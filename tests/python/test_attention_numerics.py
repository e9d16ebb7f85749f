"""Attention at extreme scales: of the scores, of the values and of the gradients."""

from dataclasses import replace

import pytest
import torch
from harness.accuracy import relative_error
from harness.attention.cases import Case, each_case, make_call
from harness.attention.checks import assert_expected, check, expected_of
from harness.cases import BF16, FP16, FP32

import headwater as hw

# One for each kind of kernel.
KERNELS = (
    Case(queries=150, keys=300, heads=1, group=2, causal=True),
    Case(FP16, queries=150, keys=300, heads=1, group=2, splits=2),
    Case(FP32, queries=70, keys=300, heads=1, group=2, causal=True),
    Case(batch=4, queries=2, keys=600, group=4, causal=True, splits=3),
    Case(batch=4, queries=2, keys=600, group=4, causal=True),
)


@each_case(
    *(
        replace(case, scale=scale, **feature)
        for case in KERNELS
        for scale in (0.0, -0.125)
        for feature in ({}, {"softcap": 2.0, "alibi": "heads", "window": (100, 3)})
    ),
    *(replace(case, scale=1e-30, alibi="heads") for case in KERNELS),
    *(replace(case, scale=0.4) for case in KERNELS),
)
def test_any_scale(case, device):
    check(case, device)


@each_case(
    *(replace(case, values=kind) for case in KERNELS for kind in ("raised", "lowered", "rising", "falling"))
)
def test_scores_whose_exponentials_leave_the_range(case, device):
    check(case, device)


@each_case(
    *(
        replace(case, values="integers", scale=sign * 2.0**power, backward=False)
        for case in KERNELS
        for sign in (1, -1)
        for power in (0, 22, 100)  # scores of about 3e5, 1e12 and 3e35
    )
)
def test_huge_scores(case, device):
    """Very negative scores also outdo any finite stand-in for a masked one."""
    check(case, device)


@each_case(
    *(
        replace(case, softcap=5.0, scale=2.0**power, values="integers")
        for case in KERNELS
        for power in (0, 60)
    ),
    *(replace(case, softcap=1e4) for case in KERNELS),
)
def test_softcap_far_below_and_far_above_the_scores(case, device):
    check(case, device)


@pytest.mark.parametrize(("v_power", "grad_power"), [(-20, 0), (0, -20), (-20, -20), (10, 10)])
@each_case(*(case for case in KERNELS if case.dtype != FP16), replace(KERNELS[0], dims=(50, 60), dropout=0.1))
def test_results_scale_with_the_values_and_the_gradient(case, v_power, grad_power, device):
    call = make_call(case).to(device)
    call = call.with_tensors(v=call["v"] * 2.0**v_power, grad_o=call["grad_o"] * 2.0**grad_power)
    both = v_power + grad_power
    powers = {"o": v_power, "lse": 0, "dq": both, "dk": both, "dv": grad_power}
    assert_expected(
        {name: x / 2.0 ** powers[name] for name, x in call.run().items()}, expected_of(case, device)
    )


@each_case(*(case for case in KERNELS if case.dtype == BF16))
def test_queries_and_keys_beyond_fp16(case, device):
    call = make_call(case).to(device)
    results = call.with_tensors(q=call["q"] * 2.0**30, k=call["k"] / 2.0**30).run()
    results |= {"dq": results["dq"] * 2.0**30, "dk": results["dk"] / 2.0**30}
    assert_expected(results, expected_of(case, device))


@each_case(*(replace(case, heads=3) for case in KERNELS if case.dtype != FP16))
def test_heads_that_differ_widely(case, device):
    call = make_call(case).to(device)
    sizes = call["v"].new_tensor([2.0**30, 1, 2.0**-30])[:, None]
    results = call.with_tensors(v=call["v"] * sizes).run()
    results["dk"] /= sizes
    for name in ("o", "dq"):
        results[name] /= sizes.repeat_interleave(case.group, 0)
    assert_expected(results, expected_of(case, device))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.007), (torch.float16, 0.002)], ids=str)
@pytest.mark.parametrize(("keys", "p"), [(1, 0.1), (2, 0.0)])
def test_score_gradients_that_cancel_are_accurate_against_their_terms(keys, p, dtype, limit, device):
    """A score's gradient is its weight times d_o . v - d_o . o, where o has been rounded."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, tokens, 2, 64) for tokens in (300, keys, keys, 300)]
    *qkv, d_o = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    dropout = hw.Dropout(p, torch.tensor([1, 2], device=device))
    exact = [x.double().requires_grad_() for x in qkv]
    o, lse = hw.reference.attention(*exact, dropout=dropout, output_lse=True)
    expected = torch.autograd.grad(o, exact[:2], d_o.double(), retain_graph=True)
    second_terms = torch.autograd.grad(lse, exact[:2], (d_o * o.detach()).sum(-1))

    leaves = [x.requires_grad_() for x in qkv]
    found = torch.autograd.grad(hw.attention(*leaves, dropout=dropout), leaves[:2], d_o)
    for ours, true, term in zip(found, expected, second_terms, strict=True):
        assert (ours - true).norm() <= limit * torch.maximum(true.norm(), term.norm())


@pytest.mark.parametrize("zeros_first", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_scores_of_minus_zero_move_a_low_peak(dim, zeros_first, device):
    q = torch.ones(1, 200, 1, dim, dtype=torch.float16)
    k = torch.ones(1, 1024, 1, dim, dtype=torch.float16)
    k[:, slice(0, 512) if zeros_first else slice(512, None)] = 0
    v = torch.randn(k.shape, generator=torch.Generator().manual_seed(0)).half()
    o = hw.attention(q.to(device), k.to(device), v.to(device), scale=-0.5)
    assert relative_error(o, hw.reference.attention(q.double(), k.double(), v.double(), scale=-0.5)) < 1e-3

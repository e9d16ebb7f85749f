"""The delta rules on the values that break chunkwise algorithms."""

import math
from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_accurate, relative_error
from harness.calls import ARGUMENTS
from harness.cases import (
    BF16,
    FP16,
    FP32,
    FUSED,
    KEY_RATE,
    RULES,
    Case,
    as_ops,
    check,
    each_beta_op,
    each_case,
    each_rule,
    exact,
    make_call,
)
from harness.draws import DECAYS

DTYPES = (BF16, FP32)
MIXTURES = ("channels", "heads", "time", "everything", "spikes", "resets", "ramp")
ALIKE = ("identical", "alternating", "nearly-parallel", "low-rank")


@each_case(*as_ops(*(Case(d, decay=decay) for d in DTYPES for decay in DECAYS)))
def test_constant_decay(case, device):
    check(case, device)


@each_case(
    *as_ops(
        *(Case(d, decay=decay, tokens=140) for d in DTYPES for decay in MIXTURES if decay != "heads"),
        *(Case(d, decay="heads", heads=len(DECAYS), key_dim=32, value_dim=16) for d in DTYPES),
        *(Case(FP16, decay=decay) for decay in (0.0, -1.0, -5.0, "everything", "ramp")),
        Case(FP16, g_dtype=FP16, decay="everything"),
        Case(decay="everything", key_dim=128, value_dim=128),
        Case(decay="resets", key_dim=128, value_dim=128),
        Case(decay="channels", key_dim=256, value_dim=32),
    ),
    Case(op="dplr", g_dtype=BF16, decay="everything", value_dim=64),
    Case(**KEY_RATE, decay="everything", value_dim=64),
)
def test_mixed_decay(case, device):
    check(case, device)


@each_case(
    *(
        Case(dtype, "dplr", low_rank="unrelated", decay=decay)
        for dtype in DTYPES
        for decay in (0.0, -6.0, -math.inf, "ordinary", "logsigmoid", *MIXTURES)
    ),
    Case(FP16, "dplr", low_rank="unrelated", decay="everything", key_dim=128, value_dim=128),
    Case(BF16, "dplr", low_rank="unrelated", decay="ramp", key_dim=256, value_dim=72),
    Case(BF16, "dplr", low_rank="unrelated", decay="slow", tokens=600, heads=1),
)
def test_unrelated_a_and_b(case, device):
    check(case, device)


@pytest.mark.parametrize("decay", [-3.0, -6.0, -20.0, -math.inf, "everything"])
@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
def test_dplr_carries_a_state_through_a_and_b_under_any_decay(dtype, decay, device):
    """a reads the previous token's write undecayed, so a relay of such reads outlives the steepest gate."""
    case = Case(dtype, "dplr", decay=decay, tokens=70)
    call = make_call(case)
    call = call.with_tensors(b=-0.9 * call["a"].roll(-1, dims=1))
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])
@each_rule
def test_slow_decay_with_small_beta(op, dtype, device):
    check(Case(dtype, op, decay="slow", beta="small", tokens=600, heads=1, key_dim=128, value_dim=64), device)


@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
@each_rule
def test_no_drift_over_65536_tokens_without_decay(op, dtype, device):
    case = Case(dtype, op, decay=0.0, beta="small", tokens=65536, heads=1, key_dim=32, value_dim=8)
    check(replace(case, backward=False), device)


@pytest.mark.parametrize("keys", ALIKE)
@pytest.mark.parametrize("beta_activation", ["sigmoid", "double_sigmoid"])
@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
@each_rule
def test_alike_keys_with_beta_near_its_maximum(op, dtype, beta_activation, keys, device):
    case = Case(dtype, op, keys=keys, decay="slow", beta="near-max", l2norm=True, tokens=140)
    check(replace(case, beta_activation=beta_activation, low_rank="kda"), device)


@pytest.mark.parametrize("keys", ["identical", "alternating"])
@each_case(
    *as_ops(
        Case(FP16, key_dim=16, decay=0.0),
        Case(FP16, key_dim=35, decay=0.0),
        Case(FP16, key_dim=128, decay=-1e-4),
        Case(BF16, key_dim=16, decay=-1e-4),
    )
)
def test_reflections_along_one_key_keep_their_length(case, keys, device):
    """Every step has the same rounding error, and none damps it."""
    reflecting = {"beta": "near-max", "beta_activation": "double_sigmoid", "low_rank": "kda"}
    check(replace(case, keys=keys, tokens=300, **reflecting).of(case.op), device)


@pytest.mark.parametrize("keys", ALIKE)
@each_case(
    *(Case(dtype, "dplr", decay=decay) for dtype in DTYPES for decay in ("slow", 0.0)),
    *(Case(dtype, "rwkv7", g_dtype=dtype, value_dim=64) for dtype in DTYPES),
    Case(FP16, **KEY_RATE, value_dim=64),
    Case(BF16, **KEY_RATE, decay="slow"),
)
def test_alike_keys_with_a_rate_near_1(case, keys, device):
    check(replace(case, keys=keys, beta="near-max", tokens=140), device)


@pytest.mark.parametrize(
    ("keys", "beta"),
    [
        ("nearly-parallel", "near-max-in-some-heads"),
        ("nearly-parallel", "near-max-by-turns"),
        ("alike-in-one-head", "near-max"),
        ("alike-at-times", "near-max-in-some-heads"),
    ],
)
@each_case(
    Case(BF16, "gated_delta", group=2, key_dim=128, value_dim=128),
    Case(FP16, "gated_delta", group=3, key_dim=64, value_dim=136),
    Case(BF16, "gated_delta", group=8, key_dim=256, value_dim=16),
    Case(BF16, "kda", group=2),
)
def test_alike_keys_in_part_of_a_group(case, keys, beta, device):
    case = replace(case, keys=keys, beta=beta, decay="slow", beta_activation="double_sigmoid", l2norm=True)
    check(case, device)


@each_case(
    *as_ops(
        Case(keys="nearly-parallel", beta="near-max", key_dim=128, value_dim=128, **FUSED),
        Case(keys="nearly-parallel", beta="near-max", decay="channels"),
        Case(FP16, keys="nearly-parallel", beta="near-max", decay=0.0),
        Case(keys="nearly-parallel", beta="near-max", decay="slow", tokens=2100, heads=1, key_dim=128),
        Case(keys="identical", beta="near-max", decay="resets", key_dim=200, value_dim=150, heads=1),
        Case(FP16, keys="low-rank", beta="near-max", offsets=(1, 30, 83), group=2, recompute=True, **FUSED),
        Case(keys="alike-at-times", beta="near-max", decay="slow", tokens=200, value_dim=128),
    ),
)
def test_alike_keys_under_other_decays(case, device):
    check(case, device)


@pytest.mark.parametrize("keys", ["identical", "nearly-parallel", "low-rank"])
@each_case(
    *as_ops(*(Case(dtype, beta="low", low_rank="kda") for dtype in (BF16, FP16))),
    *(Case(BF16, **KEY_RATE, beta=beta) for beta in ("low", "near-max")),
)
def test_alike_keys_with_nothing_in_the_other_directions(case, keys, device):
    # What rounding puts there is never erased, so it grows with the length. An initial state would hide it.
    case = replace(case, keys=keys, decay="slow", tokens=1100, heads=1, initial_state=False)
    # With one key and one decay, dg is beyond what bf16 states resolve: see "Limits of 16 bits" in delta.md.
    check(replace(case, backward=(case.op, keys) != ("gated_delta", "identical")), device)


@pytest.mark.parametrize("beta", ["high", "near-max"])
@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
def test_random_keys_with_beta_near_2(dtype, beta, device):
    case = Case(dtype, "gated_delta", beta=beta, tokens=300, key_dim=96, value_dim=192, l2norm=True)
    check(replace(case, beta_activation="double_sigmoid"), device)


@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
def test_a_gate_gradient_that_cancels_is_as_accurate_as_its_terms(dtype, device):
    case = Case(dtype, "gated_delta", heads=4, tokens=560, key_dim=32, value_dim=32)
    call = make_call(replace(case, **FUSED | {"gate": "bounded"})).map(lambda bias: bias + 4, ["dt_bias"])
    call = call.with_tensors(A_log=torch.tensor([1.0, 3.0, 8.0, 16.0]).log())
    results, expected = call.to(device).run(), call.exact()
    terms = (expected["dg"] * (call["g"].double() + call["dt_bias"])).norm(dim=(0, 1))
    assert expected["dA_log"][0].abs() < 0.2 * terms[0]
    errors = (results["dA_log"].cpu() - expected["dA_log"]).abs()
    assert (errors <= case.limits.gradient * torch.maximum(terms, expected["dA_log"].abs())).all()


@pytest.mark.parametrize("steepness", [0.0, 5.0], ids=["ordinary", "steep"])
@pytest.mark.parametrize("gate", ["softplus", "bounded"])
@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
@each_beta_op
def test_gate_gradients_are_accurate_in_each_head(op, dtype, gate, steepness, device):
    # With this length and steepness, no head's dA_log is much smaller than the terms it sums; see
    # output_gradient. The bounded gate's terms change sign with raw + dt_bias, and cancel at a bias near 1.
    case = Case(dtype, op, heads=4, tokens=560, key_dim=32, value_dim=32, **FUSED | {"gate": gate})
    call = make_call(case).map(lambda bias: bias + steepness, ["dt_bias"])
    call = call.with_tensors(A_log=torch.tensor([1.0, 3.0, 8.0, 16.0]).log())

    def head_of(results, head):
        return {
            **{name: results[name][:, :, head] for name in ("dv", "dg")},
            **{name: results[name][head : head + 1] for name in ("dA_log", "ddt_bias")},
        }

    results, expected = call.to(device).run(), call.exact()
    for head in range(case.heads):
        assert_accurate(head_of(results, head), head_of(expected, head), case.limits)


@pytest.mark.parametrize("a_log", [0.0, 40.0, 100.0])  # exp(100) overflows fp32
@pytest.mark.parametrize("gate", ["softplus", "bounded"])
@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
@each_beta_op
def test_gate_tails(op, dtype, gate, a_log, device):
    case = Case(dtype, op, gate=gate, tokens=70, key_dim=32, value_dim=32)
    call = make_call(case)
    tails = torch.tensor([-3e4, -300.0, 100.0, 3e4])[torch.bucketize(call["g"].float(), torch.arange(3.0))]
    call = call.with_tensors(g=tails.to(dtype), A_log=torch.full_like(call["A_log"], a_log))
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.parametrize("logit", [-18.0, 18.0])
@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
@each_beta_op
def test_a_saturated_bounded_gate_keeps_its_small_gradient(op, dtype, logit, device):
    case = Case(dtype, op, gate="bounded")
    call = make_call(case).map(torch.zeros_like, ["A_log", "dt_bias"]).map(lambda g: g + logit, ["g"])
    # Alone, so that the floor of 1% of dv does not hide it.
    assert_accurate({"dg": call.to(device).run()["dg"]}, {"dg": call.exact()["dg"]}, case.limits)


@pytest.mark.parametrize("activation", ["sigmoid", "double_sigmoid"])
@each_beta_op
def test_beta_tails(op, activation, device):
    case = Case(op=op, beta_activation=activation)
    call = make_call(case)
    beta = call["beta"].clone()
    beta[:, 0::5], beta[:, 1::5], beta[:, 2::10] = -200, 200, -math.inf
    call = call.with_tensors(beta=beta)
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.parametrize(("values", "loss"), [(-20, 0), (10, 0), (0, -20), (0, 10), (-20, -20), (10, 10)])
@each_case(*as_ops(Case(BF16, **FUSED), Case(FP32, **FUSED)), Case(**KEY_RATE))
def test_results_scale_with_v_and_with_the_loss(case, values, loss, device):
    call = make_call(case).to(device)
    call = call.map(lambda x: x * 2.0**values, ["v", "initial_state"])
    call = call.map(lambda x: x * 2.0**loss, ["grad_o", "grad_state"])
    exponents = {"o": values, "state": values, "dv": loss, "dinitial_state": loss}
    unscaled = {
        name: x.double() / 2.0 ** exponents.get(name, values + loss) for name, x in call.run().items()
    }
    assert_accurate(unscaled, exact(case), case.limits)


@each_case(
    *as_ops(
        Case(BF16, heads=1, group=3), Case(FP32, heads=3), Case(batch=9, tokens=1, heads=3, backward=False)
    ),
    Case(**KEY_RATE, heads=3),
)
def test_heads_that_differ_widely(case, device):
    """The loss shrinks as the values grow, so that a key head's gradients hold each value head's alike."""
    sizes = torch.tensor([2.0**20, 1, 2.0**-20], device=device)
    factors = {"o": sizes[:, None], "state": sizes[:, None, None]}
    factors |= {"dv": 1 / factors["o"], "dinitial_state": 1 / factors["state"]}
    call = make_call(case).to(device)
    for name, like in {
        "v": "o",
        "initial_state": "state",
        "grad_o": "dv",
        "grad_state": "dinitial_state",
    }.items():
        call = call.map(lambda x, factor=factors[like]: x * factor.to(x.dtype), [name])
    results = {name: x / factors.get(name, 1) for name, x in call.run().items()}
    assert_accurate(results, exact(case), case.limits)


@pytest.mark.parametrize("exponent", [-20, 20])
@each_rule
def test_results_scale_with_q(op, exponent, device):
    case = Case(op=op, decay="ramp")
    call = make_call(case).to(device)
    call = call.with_tensors(q=call["q"] * 2.0**exponent, grad_o=call["grad_o"] / 2.0**exponent)
    results = call.run()
    results |= {"o": results["o"] / 2.0**exponent, "dq": results["dq"] * 2.0**exponent}
    assert_accurate(results, exact(case), case.limits)


@pytest.mark.parametrize("exponent", [-20, 20])
@pytest.mark.parametrize("pair", [("a", "b"), ("k", "v")], ids="-".join)
@each_case(
    Case(op="dplr", decay="ramp"),
    Case(op="dplr", decay="slow", keys="nearly-parallel", beta="near-max"),
)
def test_only_the_products_of_a_and_b_and_of_k_and_v_count(case, pair, exponent, device):
    factors = dict(zip(pair, (2.0**exponent, 2.0**-exponent), strict=True))
    call = make_call(case).to(device)
    results = call.with_tensors(**{name: call[name] * factor for name, factor in factors.items()}).run()
    results |= {f"d{name}": results[f"d{name}"] * factor for name, factor in factors.items()}
    assert_accurate(results, exact(case), case.limits)


@pytest.mark.parametrize("exponent", [-12, 12])  # The norm's epsilon dominates; the squares overflow fp16.
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
@each_beta_op
def test_l2norm_of_tiny_and_huge_vectors(op, dtype, exponent, device):
    case = Case(dtype, op, l2norm=True)
    call = make_call(case).map(lambda x: x * 2.0**exponent, ["q", "k"])
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp32"])
@pytest.mark.parametrize(("op", "name"), [(op, x) for op in RULES for x in ARGUMENTS[op] if x != "g"])
def test_zero_vectors(op, name, dtype, device):
    case = Case(dtype, op, l2norm=True)
    rows = torch.tensor([0, 5, 6, *range(16, 32), 82])
    call = make_call(case).map(lambda x: x.index_fill(1, rows, 0), [name])
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.parametrize("decay", [-1.0, -0.5, -0.25])
@pytest.mark.parametrize("op", ["kda", "gated_delta"])
def test_a_state_that_only_decays_does_not_drift(op, decay, device):
    """A constant gate rounds the same way at every token."""
    call = make_call(Case(op=op, g_dtype=BF16, tokens=64, decay=decay, backward=False))
    call = call.map(torch.zeros_like, ["beta"])
    scale = math.exp(-64 * decay)
    assert relative_error(scale * call.to(device).run()["state"], scale * call.exact()["state"]) < 1e-4

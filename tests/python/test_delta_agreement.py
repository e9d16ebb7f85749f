"""One op written as another gives the same results, which holds the definitions to each other as well."""

import pytest
from harness.accuracy import assert_accurate, assert_same_bits
from harness.cases import BF16, FP32, FUSED, KEY_RATE, Case, as_ops, each_case, exact, make_call

import headwater as hw

PACKED = {"offsets": (2, 20, 20, 80), "layout": "vk", "reverse": True}


def kda_as_dplr(q, k, v, g, beta, *, qk_l2norm, beta_activation, **options):
    write = beta[..., None] * k
    return hw.dplr(q, write, v, k * g.exp(), -write, g, **options)


def gated_delta_as_kda(q, k, v, g, beta, *, gate=None, **options):
    def per_channel(x):
        return x[..., None].expand(*x.shape, k.shape[-1])

    if gate is not None:
        gate = hw.Gate(gate.A_log, per_channel(gate.dt_bias), gate.lower_bound)
    return hw.kda(q, k, v, per_channel(g), beta, gate=gate, **options)


def rwkv7_as_dplr(r, w, k, v, a, b, **options):
    return hw.dplr(r, k, v, a, b, w, scale=1.0, **options)


def key_rate_as_ab(r, w, k, v, key, rate, *, low_rank, **options):
    return hw.rwkv7(r, w, k, v, -key, key * rate, **options)


# Where the rewriting multiplies inputs, only fp32 leaves them as they were.
@each_case(Case(FP32), Case(FP32, decay="everything"), Case(FP32, **PACKED))
def test_kda_written_as_dplr(case, device):
    assert_accurate(make_call(case).to(device).run(kda_as_dplr), exact(case), case.limits)


def test_kda_written_as_dplr_on_tensor_cores(device):
    # With no decay and a beta of 1/2 or 1, the rewriting is exact in bf16 too.
    case = Case(BF16, g_dtype=BF16, decay=0.0)
    call = make_call(case).map(lambda beta: (beta > 0.5).to(BF16) / 2 + 0.5, ["beta"])
    assert_accurate(call.to(device).run(kda_as_dplr), call.exact(), case.limits)


@each_case(Case(FP32, **KEY_RATE), Case(FP32, **KEY_RATE, **PACKED))
def test_key_and_rate_written_as_a_and_b(case, device):
    assert_accurate(make_call(case).to(device).run(key_rate_as_ab), exact(case), case.limits)


@pytest.mark.parametrize("options", [{}, {"group": 2, **FUSED}, PACKED], ids=["plain", "fused", "packed"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_gated_delta_written_as_kda(dtype, options, device):
    case = Case(dtype, "gated_delta", g_dtype=FP32, **options)
    assert_accurate(make_call(case).to(device).run(gated_delta_as_kda), exact(case), case.limits)


@each_case(*as_ops(Case(value_dim=64), Case(FP32, **PACKED), Case(tokens=1), ops=["rwkv7"]))
def test_rwkv7_is_dplr_with_another_order_and_scale(case, device):
    call = make_call(case).to(device)
    assert_same_bits(call.run(), call.run(rwkv7_as_dplr))

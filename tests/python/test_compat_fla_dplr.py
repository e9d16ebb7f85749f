"""FLA's calls of DPLR and RWKV-7, as its users write them, against the float64 definition."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import accuracy
from harness.accuracy import assert_accurate, assert_same_bits
from harness.cases import BF16, FP16, FP32, KEY_RATE, Case, exact, make_call
from harness.paths import DEFAULT_PATHS

from headwater.compat import fla

pytestmark = pytest.mark.paths(*DEFAULT_PATHS)

OPS = {
    fla.chunk_dplr_delta_rule: {"op": "dplr"},
    fla.fused_recurrent_dplr_delta_rule: {"op": "dplr"},
    fla.chunk_rwkv7: {"op": "rwkv7"},
    fla.fused_recurrent_rwkv7: {"op": "rwkv7"},
    fla.fused_mul_recurrent_rwkv7: KEY_RATE,
}
CHUNKED = [fla.chunk_dplr_delta_rule, fla.chunk_rwkv7]
REVERSIBLE = [fla.fused_recurrent_dplr_delta_rule, fla.fused_mul_recurrent_rwkv7]
SMALL = Case(FP32, tokens=5, key_dim=9, value_dim=6, scale=0.3, backward=False)
each_entry = pytest.mark.parametrize("entry", OPS)


def for_entry(case, entry, **changes):
    return replace(case, **OPS[entry], **changes)


def in_fla_words(entry, *inputs, state_layout, recompute, low_rank=None, **options):
    """Make a call of headwater.dplr or rwkv7 through one of FLA's functions."""
    return entry(*inputs, disable_recompute=not recompute, **options)


def inputs_of(case, device):
    call = make_call(case).to(device)
    return call, [call[name] for name in call.inputs]


@pytest.mark.parametrize(
    "case",
    [
        Case(FP32, batch=2, scale=0.3, initial_state=False, final_state=False),
        Case(FP16, key_dim=60, value_dim=100, scale=0.3, recompute=True),
        Case(BF16, scale=0.3, offsets=(0, 15, 15, 83), offsets_dtype=torch.int64),
    ],
    ids=str,
)
@each_entry
def test_results_and_gradients(entry, case, device):
    case = for_entry(case, entry)
    assert_accurate(make_call(case).to(device).run(partial(in_fla_words, entry)), exact(case), case.limits)


@each_entry
def test_positional_order(entry, device):
    case = for_entry(SMALL, entry, offsets=(0, 2, 5), reverse=entry in REVERSIBLE)
    call, inputs = inputs_of(case, device)
    reverse = (True,) if case.reverse else ()
    hints = (call["cu_seqlens"].cpu(), True, 16, True, None, -5.0) if entry in CHUNKED else ()
    o, state = entry(*inputs, 0.3, call["initial_state"], True, *reverse, call["cu_seqlens"], *hints)
    assert_accurate({"o": o, "state": state}, exact(case), case.limits)


@pytest.mark.parametrize(
    ("entry", "names", "scale", "final_state"),
    [
        (fla.chunk_dplr_delta_rule, "q k v a b gk", 1 / 3, False),
        (fla.fused_recurrent_dplr_delta_rule, "q k v a b gk", 1 / 3, False),
        (fla.chunk_rwkv7, "r w k v a b", 1.0, False),
        (fla.fused_recurrent_rwkv7, "r w k v a b", 1 / 3, True),
        (fla.fused_mul_recurrent_rwkv7, "r w k v kk a", 1.0, False),
    ],
)
def test_names_and_defaults(entry, names, scale, final_state, device):
    case = for_entry(SMALL, entry, scale=scale, initial_state=False, final_state=final_state)
    o, state = entry(**dict(zip(names.split(), inputs_of(case, device)[1], strict=True)))
    assert_accurate({"o": o} if state is None else {"o": o, "state": state}, exact(case), case.limits)


@each_entry
def test_a_scale_of_none_is_the_inverse_root_of_k(entry, device):
    case = for_entry(SMALL, entry, scale=1 / 3, initial_state=False, final_state=False)
    o, _ = entry(*inputs_of(case, device)[1], scale=None)
    assert_accurate({"o": o}, exact(case), case.limits)


@each_entry
def test_hints_change_nothing(entry, device):
    _, inputs = inputs_of(for_entry(SMALL, entry, decay=-20.0), device)
    broken_promise = {"lower_bound": -1.0} if entry in CHUNKED else {}
    hinted, _ = entry(*inputs, chunk_size=32, safe_gate=True, cu_seqlens_cpu=None, **broken_promise)
    assert_same_bits({"o": hinted}, {"o": entry(*inputs)[0]})


@pytest.mark.parametrize("odd_one", ["q", "k", "v", "a", "b"])
@each_entry
def test_mixed_dtypes(entry, odd_one, device):
    call = make_call(for_entry(SMALL, entry, dtype=BF16))
    call = call.map(torch.Tensor.half, [odd_one, "initial_state"])
    results = call.to(device).run(partial(in_fla_words, entry))
    assert (results["o"].dtype, results["state"].dtype) == (
        call["q" if entry in CHUNKED else "v"].dtype,
        FP32,
    )
    assert_accurate(results, call.exact(), accuracy.ORDINARY)


@pytest.mark.parametrize(
    ("entry", "options", "error", "message"),
    [
        *((entry, {"cp_context": object()}, NotImplementedError, "cp_context is given") for entry in CHUNKED),
        *((entry, {"lower_bound": 0.0}, ValueError, "`lower_bound` must be negative") for entry in CHUNKED),
        *((entry, {"head_first": True}, TypeError, "head_first is unknown") for entry in OPS),
        *(
            (entry, {"reverse": True}, TypeError, "reverse is unknown")
            for entry in OPS
            if entry not in REVERSIBLE
        ),
    ],
)
def test_refusals(entry, options, error, message):
    with pytest.raises(error, match=f"^{entry.__name__}: {message}"):
        entry(*inputs_of(for_entry(SMALL, entry), "cpu")[1], **options)

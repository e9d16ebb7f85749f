"""Attention under PyTorch's machinery: the dispatcher, the compiler and changing settings."""

from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_same_bits
from harness.attention.cases import Case, decoding, each_case, make_call
from harness.attention.checks import assert_expected, expected_of
from harness.cases import FP32
from harness.execution import Recorder, compiled
from harness.paths import DEFAULT_PATHS

import headwater as hw

pytestmark = [pytest.mark.paths(*DEFAULT_PATHS), pytest.mark.usefixtures("fresh_compiler")]

BARE = Case(queries=40, lse=False, deterministic=True)
FEATURES = {"group": 2, "window": (20, 3), "softcap": 3.0, "alibi": "sequences", "scale": 0.1, "splits": 2}
FULL = replace(
    BARE,
    **FEATURES,
    queries=(30, 0, 41),
    keys=(50, 3, 41),
    used=(30, 0, 33),
    used_k=(50, 1, 40),
    dropout=0.1,
    lse=True,
    lse_gradient=True,
    probabilities=True,
)
APPEND = decoding(70, 9, **FEATURES, page_size=16, rows=True, starts=(3, 0), rotary=32)
# Each case, and the ops that it calls.
OPS = {
    BARE: ["attention", "attention_backward"],
    FULL: ["attention", "attention_backward"],
    replace(BARE, backward=False): ["attention"],
    APPEND: ["attention_append"],
    decoding(70, 9, append=False, lse=False): ["attention_cached"],
}


def run(case, device, function=None):
    return make_call(case).to(device).run(function)


@each_case(*OPS)
def test_a_mode_sees_the_ops_and_changes_no_bit(case, device):
    with Recorder() as recorder:
        results = run(case, device)
    assert [op.name().removeprefix("headwater::") for op, _ in recorder.calls] == OPS[case]
    assert_same_bits(results, run(case, device))


@each_case(*OPS)
def test_schemas_and_fake_results_match_the_real_ones(case, device):
    call = make_call(case).to(device).map(torch.Tensor.nan_to_num)  # The check takes NaN for a change.
    with Recorder() as recorder:
        call.run()
    recorder.check_ops()


@each_case(*OPS)
def test_a_call_compiles_to_one_graph(case, device):
    assert_same_bits(run(case, device, compiled(hw.attention)), run(case, device))


@pytest.mark.parametrize(
    "cases",
    [
        [Case(FP32, batch=3, queries=n, keys=n + 9, causal=True) for n in (23, 150)],
        [decoding(*cached, group=2, page_size=16) for cached in [(70, 9, 30), (300, 0, 5, 41, 7)]],
    ],
    ids=["training", "decoding"],
)
def test_one_dynamic_graph_serves_every_length(cases, device):
    function = compiled(hw.attention, dynamic=True)
    assert_expected(run(cases[0], device, function), expected_of(cases[0], device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_expected(run(cases[1], device, function), expected_of(cases[1], device))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method` is deprecated")
@each_case(FULL, APPEND)
def test_inductor(case, device):
    with torch.compiler.config.patch(force_disable_caches=True):
        results = run(case, device, compiled(hw.attention, backend="inductor"))
    assert_expected(results, expected_of(case, device))


def test_a_compiled_call_draws_a_mask_each_time_and_keeps_it_for_the_backward_pass(device):
    case = Case(queries=50, values="one-hot", dropout=0.5)
    call, function = make_call(case).to(device).with_tensors(dropout_state=None), compiled(hw.attention)
    first, second = call.run(function), call.run(function)
    assert not torch.equal(first["o"], second["o"])
    assert torch.equal(first["o"][0, ..., :50] != 0, first["dv"][0, ..., :50].permute(2, 1, 0) != 0)


@each_case(*OPS)
def test_meta_tensors_give_shapes_and_dtypes(case):
    real, meta = ({name: (x.shape, x.dtype) for name, x in run(case, on).items()} for on in ("cpu", "meta"))
    assert meta == real


@pytest.mark.parametrize("changed", ["forward", "backward"])
def test_settings_may_change_between_the_passes(changed, device):
    usual, other = vars(hw.runtime.settings()), {"cuda_path": "portable", "cpu_isa": "baseline"}

    def forward(*args, **options):
        with hw.runtime.override(**(other if changed == "forward" else usual)):
            return hw.attention(*args, **options)

    with hw.runtime.override(**(other if changed == "backward" else {})):
        assert_expected(run(FULL, device, forward), expected_of(FULL, device))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_any_one_input_may_be_the_only_one_to_need_a_gradient(name, device):
    call = make_call(FULL).to(device).map(torch.Tensor.requires_grad_, [name])
    outputs = call.forward()
    assert not outputs["probabilities"].requires_grad
    torch.autograd.backward([outputs["o"], outputs["lse"]], [call["grad_o"], call["grad_lse"]])
    assert_same_bits({name: call[name].grad}, {name: run(FULL, device)[f"d{name}"]})


@pytest.mark.parametrize("name", ["k", "o", "lse", "cu_seqlens", "dropout_state"])
def test_a_tensor_changed_before_the_backward_pass_is_noticed(name, device):
    call = make_call(FULL).to(device).map(torch.Tensor.requires_grad_, ["q"])
    outputs = call.forward()
    (call.tensors | outputs)[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs["o"].sum().backward()


def test_autograd_notices_an_append(device):
    call = make_call(APPEND).to(device)
    product = call["cache_v"] * torch.ones((), device=device, requires_grad=True)
    call.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@each_case(replace(BARE, backward=False), APPEND)
def test_inference_mode_and_autocast_change_no_bit(case, device):
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        results = run(case, device)
    assert_same_bits(results, run(case, device))

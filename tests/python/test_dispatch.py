"""The ops under PyTorch's machinery: the dispatcher, the compiler, checkpointing and changing settings."""

from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.cases import FP32, FUSED, OPS, Case, as_ops, exact, gate_parameters, make_call
from harness.execution import Recorder, compiled
from harness.paths import DEFAULT_PATHS
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import headwater as hw

pytestmark = [pytest.mark.paths(*DEFAULT_PATHS), pytest.mark.usefixtures("fresh_compiler")]

FULL = Case(group=2, offsets=(0, 20, 83), layout="vk", low_rank="key_rate", **FUSED)
BARE = Case(initial_state=False, final_state=False)
CASES = as_ops(
    FULL,
    BARE,
    replace(FULL, recompute=True, reverse=True),
    replace(FULL, backward=False, initial_state=False),
    ops=OPS,
)
each_full_case = pytest.mark.parametrize("case", as_ops(FULL, ops=OPS), ids=str)


def run_gate(device, gate=hw.kda_gate, cumsum=hw.kda_gate_cumsum):
    torch.manual_seed(0)
    inputs = [x.to(device).requires_grad_() for x in (torch.randn(2, 9, 3, 8), *gate_parameters(3, 8))]
    out = gate(*inputs, lower_bound=-5.0)
    with torch.no_grad():
        sums = cumsum(*inputs, chunk_size=4)
    gradients = torch.autograd.grad(out, inputs, out.detach())
    return {"out": out.detach(), "sums": sums} | dict(enumerate(gradients))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_mode_sees_the_ops_and_changes_no_bit(case, device):
    call = make_call(case).to(device)
    with Recorder() as recorder:
        results = call.run()
    seen = [op.name().removeprefix("headwater::") for op, _ in recorder.calls]
    assert seen == ([case.op, f"{case.op}_backward"] if case.backward else [case.op])
    assert_same_bits(results, call.run())


def test_schemas_and_fake_results_match_the_real_ones(device):
    with Recorder() as recorder:
        for case in CASES:
            make_call(case).to(device).run()
        run_gate(device)
    assert len({op for op, _ in recorder.calls}) == 2 * len(OPS) + 3
    recorder.check_ops()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_op_compiles_to_one_graph(case, device):
    call = make_call(case).to(device)
    assert_same_bits(call.run(compiled(getattr(hw, case.op))), call.run())


def test_the_gate_compiles_to_one_graph(device):
    assert_same_bits(run_gate(device, compiled(hw.kda_gate), compiled(hw.kda_gate_cumsum)), run_gate(device))


def test_ops_that_share_code_compile_into_one_graph(device):
    calls = [make_call(case).to(device).forward_only() for case in as_ops(FULL, ops=OPS)]

    def run_all():
        return {call.op: call.forward()["o"] for call in calls}

    assert_same_bits(compiled(run_all)(), run_all())


@pytest.mark.parametrize("op", OPS)
def test_one_dynamic_graph_serves_every_length(op, device):
    function = compiled(getattr(hw, op), dynamic=True)
    first, second = (Case(FP32, batch=3, tokens=tokens, **FUSED).of(op) for tokens in (83, 150))
    assert_accurate(make_call(first).to(device).run(function), exact(first), first.limits)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_accurate(make_call(second).to(device).run(function), exact(second), second.limits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method` is deprecated")
@each_full_case
def test_inductor_trains(case, device):
    with torch.compiler.config.patch(force_disable_caches=True):
        results = make_call(case).to(device).run(compiled(getattr(hw, case.op), backend="inductor"))
    assert_accurate(results, exact(case), case.limits)


@each_full_case
def test_meta_tensors_give_shapes_and_dtypes(case):
    call = make_call(case)
    real, meta = call.run(), call.to("meta").run()
    assert {name: (x.shape, x.dtype) for name, x in meta.items()} == {
        name: (x.shape, x.dtype) for name, x in real.items()
    }


@each_full_case
def test_checkpointing_changes_no_bit(case, device):
    call, op = make_call(case).to(device), getattr(hw, case.op)
    results = call.run(lambda *args, **options: checkpoint(op, *args, use_reentrant=False, **options))
    assert_same_bits(results, call.run())


@pytest.mark.parametrize("wrap", [lambda op: op, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("changed", ["forward", "backward"])
@pytest.mark.parametrize("cuda_path", ["portable", "recurrent"])
@each_full_case
def test_settings_may_change_between_the_passes(case, cuda_path, changed, wrap, device):
    call, op = make_call(case).to(device), wrap(getattr(hw, case.op))
    other = {"cuda_path": cuda_path, "cpu_isa": "baseline"}

    def forward(*args, **options):
        with hw.runtime.override(**(other if changed == "forward" else vars(usual))):
            return op(*args, **options)

    usual = hw.runtime.settings()
    call.run(op)  # A graph compiled for the usual settings must not serve the others.
    with hw.runtime.override(**(other if changed == "backward" else {})):
        assert_accurate(call.run(forward), exact(case), case.limits)


@each_full_case
def test_any_one_input_may_be_the_only_one_to_need_a_gradient(case, device):
    call = make_call(case).to(device)
    everything = call.run()
    for name in (key.removeprefix("d") for key in everything if key.startswith("d")):
        leaf = call[name].detach().requires_grad_()
        outputs = call.with_tensors(**{name: leaf}).forward()
        torch.autograd.backward(list(outputs.values()), [call["grad_o"], call["grad_state"]])
        assert_same_bits({name: leaf.grad}, {name: everything[f"d{name}"]})


@pytest.mark.parametrize("op", OPS)
def test_an_input_changed_before_the_backward_pass_is_noticed(op, device):
    call = make_call(BARE.of(op)).to(device).map(torch.Tensor.requires_grad_, ["q"])
    o = call.forward()["o"]
    call["k"].neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_an_override_ends_with_its_block():
    before = hw.runtime.settings()
    with hw.runtime.override(cpu_isa="baseline"):
        with hw.runtime.override(cuda_path="recurrent", check=True):
            assert hw.runtime.settings() == hw.runtime.Settings("recurrent", "baseline", True)
        assert hw.runtime.settings() == replace(before, cpu_isa="baseline")
        assert hw.runtime.active_cpu_isa() == "baseline"
    assert hw.runtime.settings() == before


def test_forward_mode_is_refused_rather_than_zero(device):
    raw = torch.randn(3, 2, 8, device=device)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(hw.kda_gate, (raw,), (raw,))
    with forward_ad.dual_level():
        assert torch.equal(hw.kda_gate(raw), hw.kda_gate(raw.clone()))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            hw.kda(
                raw[None],
                raw[None],
                forward_ad.make_dual(raw, raw)[None],
                -raw[None].abs(),
                raw[None, ..., 0],
            )


def test_a_lazily_negated_tensor_keeps_its_sign(device):
    raw = torch.randn(3, 2, 8, dtype=torch.complex64, device=device).conj().imag
    assert raw.is_neg()
    assert torch.equal(hw.kda_gate(raw), hw.kda_gate(raw.resolve_neg()))


def test_a_meta_tensor_among_real_ones_is_refused(device):
    x = torch.randn(1, 3, 2, 8, device=device)
    with pytest.raises(ValueError, match=r"kda: .*meta"):
        hw.kda(x.to("meta"), x, x, -x.abs(), x[..., 0])

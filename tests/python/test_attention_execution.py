"""How attention runs: repeatably, on the caller's stream, inside a CUDA graph, and with bad metadata."""

from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_same_bits
from harness.attention.calls import POOLS
from harness.attention.cases import WIDTHS, Case, decoding, each_case, make_call
from harness.attention.checks import LIMITS, assert_expected, check, check_call, expected_of
from harness.cases import BF16, FP16, FP32
from harness.execution import Recorder, capture, count_different_runs, run_on_a_late_stream
from harness.layouts import embed, whole_buffer
from harness.paths import CPU_PATHS, CUDA_PATHS, DEFAULT_PATHS

import headwater as hw

PACKED = Case(queries=(70, 0, 131), keys=(140, 9, 200), group=2, causal=True, margins=(0, 3))
STEP = decoding(300, 0, 45, group=4, page_size=16, rotary=32)
PREFILL = Case(queries=(70, 0, 33), cached=(140, 5, 0), group=2, causal=True, page_size=16)


@pytest.mark.paths(*CPU_PATHS)
@pytest.mark.parametrize("threads", [2, 5])
@each_case(
    PACKED, replace(PACKED, dtype=FP32, heads=1, dropout=0.1), decoding(3000, heads=1, group=4), PREFILL
)
def test_threads_are_accurate_and_give_the_same_bits_every_time(case, threads, device, set_threads):
    set_threads(threads)
    check(case, device)
    call = make_call(replace(case, deterministic=True)).to(device)
    first = call.run()
    for _ in range(5):
        assert_same_bits(call.run(), first)


# Several tiles of keys add to each dq, and several heads to each dk and dv.
CONTENDED = Case(queries=700, heads=1, group=6, deterministic=True)


@pytest.mark.paths("cuda-auto", "cuda-portable")
@each_case(
    replace(CONTENDED, dims=(128, 128), causal=True),
    decoding(3000, 0, 700, 45, group=4, dims=(128, 128), page_size=16),
    Case(batch=3, queries=700, heads=16, causal=True, backward=False),
)
def test_a_busy_gpu_gives_the_same_bits_1000_times(case, device):
    assert count_different_runs(make_call(case).to(device), 1000) == 0


@pytest.mark.paths("cuda-auto", "cuda-portable")
@each_case(
    *(replace(CONTENDED, dims=dims) for dims in (*WIDTHS, (32, 32), (80, 80), (160, 160), (50, 60))),
    *(replace(CONTENDED, dims=dims, heads=6, group=2, batch=3, window=(300, 0)) for dims in WIDTHS),
    replace(CONTENDED, dtype=FP16, queries=(300, 0, 700), keys=(700, 9, 300), causal=True, dropout=0.1),
    replace(CONTENDED, dtype=FP32, causal=True),
    replace(PREFILL, queries=(700, 1, 300), heads=8, splits=2),
)
def test_a_busy_gpu_gives_the_same_bits_at_every_size(case, device):
    assert count_different_runs(make_call(case).to(device), 30) == 0


@pytest.mark.paths("cuda-auto", "cuda-portable")
@each_case(*(replace(CONTENDED, dims=dims, causal=True, deterministic=False) for dims in WIDTHS))
def test_the_default_backward_pass_varies_only_by_rounding(case, device):
    call = make_call(case).to(device)
    first = check_call(call)
    runs = [call.run() for _ in range(30)]
    for name, x in first.items():
        gaps = (torch.stack([run[name] for run in runs]).float() - x).flatten(1).norm(
            dim=1
        ) / x.float().norm()
        assert gaps.max().item() <= (LIMITS[BF16].gradient / 10 if name.startswith("d") else 0), name


@each_case(*(replace(CONTENDED, queries=300, group=3, dims=dims) for dims in WIDTHS))
def test_pytorch_s_deterministic_mode_selects_the_same_backward_pass(case, device, set_threads):
    set_threads(3)
    call = make_call(case).to(device)
    asked = call.run()
    torch.use_deterministic_algorithms(True)  # The fixture undoes it.
    for _ in range(2):
        assert_same_bits(call.with_options(deterministic=False).run(hw.attention), asked)


@pytest.mark.paths(*DEFAULT_PATHS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_harness_poisons_memory_without_choosing_the_backward_pass(deterministic, device):
    call = make_call(Case(queries=5)).to(device)
    with Recorder() as recorder:
        call.run(hw.attention if deterministic else None)
    assert recorder.argument("deterministic") == deterministic
    assert torch.empty(3, device=device).isnan().all()


@each_case(replace(PACKED, deterministic=True, dropout=0.1))
def test_a_second_backward_pass_finds_what_was_saved_unchanged(case, device):
    call = make_call(case).to(device).map(torch.Tensor.requires_grad_, "qkv")
    o = call.forward()["o"]

    def gradients():
        found = torch.autograd.grad(o, [call[name] for name in "qkv"], call["grad_o"], retain_graph=True)
        return dict(enumerate(found))

    assert_same_bits(gradients(), gradients())


@pytest.mark.paths(*CUDA_PATHS)
@each_case(replace(PACKED, splits=2, probabilities=True), STEP)
def test_runs_on_the_current_stream_without_synchronising(case, device):
    assert_expected(run_on_a_late_stream(make_call(case).to(device)), expected_of(case, device))


# Pairs of cases whose tensors have the same shapes.
BEFORE_AND_AFTER = {
    "offsets": (PACKED, replace(PACKED, queries=(1, 190, 0), keys=(0, 300, 39), margins=(4, 9))),
    "used": tuple(Case(batch=2, used=used, alibi="heads", dropout=0.1) for used in [(150, 3), (0, 129)]),
    "step": (STEP, replace(STEP, cached=(45, 300, 0))),
    "contiguous": tuple(decoding(*cached, group=4, splits=4) for cached in [(1, 900, 1), (900, 0, 500)]),
    "prefill": (PREFILL, replace(PREFILL, queries=(0, 33, 70), cached=(5, 0, 140))),
}
each_change = pytest.mark.parametrize(("before", "after"), BEFORE_AND_AFTER.values(), ids=BEFORE_AND_AFTER)


def overwrite(call, case):
    for name, tensor in make_call(case).tensors.items():
        call[name].copy_(tensor)


@each_change
def test_metadata_edited_in_place_takes_effect(before, after, device):
    call = make_call(before).to(device)
    call.run()
    overwrite(call, after)
    assert_expected(call.run(), expected_of(after, device))


@pytest.mark.paths(*CUDA_PATHS)
@each_change
def test_a_graph_replays_with_new_lengths_and_values(before, after, device):
    call = make_call(before).to(device)
    graph, results = capture(call)
    for case in (after, before):
        overwrite(call, case)
        graph.replay()
        assert_expected(results, expected_of(case, device))


@pytest.mark.paths(*CUDA_PATHS)
def test_a_graph_replays_decoding_steps(device):
    case = Case(batch=3, queries=70, group=4, causal=True, backward=False)
    whole = make_call(case).to(device)
    step = make_call(replace(case, cached=(0, 0, 0), page_size=16)).to(device)
    step = step.map(lambda x: x[:, :1].clone(), "qkv")
    graph, results = capture(step)
    steps = []
    for token in range(case.queries):
        for name in "qkv":
            step[name].copy_(whole[name][:, token : token + 1])
        graph.replay()
        step["lengths"].add_(1)
        steps.append({name: results[name].clone() for name in ("o", "lse")})
    joined = {name: torch.cat([each[name] for each in steps], dim=1) for name in ("o", "lse")}
    assert_expected(joined, expected_of(case, device))


WILD = 2**31 - 1
USED = replace(PACKED, used=(70, 0, 100), used_k=(140, 9, 7), deterministic=True)
ROWS = replace(STEP, rows=True, starts=(3, 0, 0))
# The case, the tensor, the index in it and the bad value.
BAD_METADATA = {
    "falling-offsets": (USED, "cu_seqlens", 2, 3),
    "negative-offset": (USED, "cu_seqlens", 0, -1),
    "overrun": (USED, "cu_seqlens", 3, 205),
    "overrun-of-keys": (USED, "cu_seqlens_k", 3, WILD),
    "falling-key-offsets": (USED, "cu_seqlens_k", 1, 150),
    "used-too-many": (USED, "used_lengths", 0, 71),
    "used-negative": (USED, "used_lengths_k", 2, -WILD),
    "row-past-the-end": (ROWS, "rows", 2, 5),
    "negative-row": (ROWS, "rows", 2, -1),
    "start-past-the-end": (ROWS, "starts", 2, WILD),
    "negative-start": (ROWS, "starts", 0, -1),
    "falling-offsets-with-a-cache": (PREFILL, "cu_seqlens", 2, 3),
    "past-a-contiguous-cache": (replace(STEP, page_size=None, rotary=None), "lengths", 2, 304),
    **{
        f"{fault}-{kind}": (case, name, index, value)
        for kind, case in {"step": STEP, "prefill": PREFILL}.items()
        for fault, (name, index, value) in {
            "negative-length": ("lengths", 2, -1),
            "past-the-capacity": ("lengths", 2, WILD),
            "page-past-the-end": ("page_table", (0, 3), WILD),
            "negative-page": ("page_table", (2, 2), -1),  # one that is appended to
        }.items()
    },
}
each_fault = pytest.mark.parametrize(
    ("case", "name", "index", "value"), BAD_METADATA.values(), ids=BAD_METADATA
)


@pytest.mark.paths(*DEFAULT_PATHS)
@each_fault
def test_bad_metadata_is_refused_when_checked_and_nothing_is_written(case, name, index, value, device):
    call = make_call(case).to(device)
    call[name][index] = value
    before = call.to(device)
    with (
        hw.runtime.override(check=device == "cuda"),
        pytest.raises(ValueError, match=rf"attention: .*{name}"),
    ):
        call.run()
    assert_same_bits(call.tensors, before.tensors)


@pytest.mark.paths(*DEFAULT_PATHS)
@each_case(USED, ROWS, PREFILL)
def test_good_metadata_passes_the_check(case, device):
    with hw.runtime.override(check=True):
        check(case, device)


@pytest.mark.parametrize("junk", [-1, WILD])
@each_case(replace(STEP, window=(20, None)), replace(PREFILL, window=(20, None)))
def test_entries_of_a_page_table_that_are_not_needed_may_hold_anything(case, junk, device):
    def change(call):
        call["page_table"][0, :6] = junk  # before the window
        return call.map(lambda table: table.masked_fill(table == 0, junk), ["page_table"])

    check(case, device, change)


@pytest.mark.paths(*CUDA_PATHS)
@each_fault
def test_unchecked_bad_metadata_stays_within_its_tensors(case, name, index, value, device):
    call = make_call(case).to(device).map(embed)
    before = call.map(whole_buffer).map(torch.clone)
    bad = call[name].clone()
    bad[index] = value
    call.with_tensors(**{name: bad}).run()
    for pool in call.tensors.keys() & POOLS:
        call[pool].copy_(make_call(case)[pool])
    assert_same_bits(call.map(whole_buffer).tensors, before.tensors)
    assert_expected(call.run(), expected_of(case, device))


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize("offsets", [(0, 1024, 512, 1024, 1024), (0, 1024, 512, 1024)], ids=str)
def test_falling_offsets_do_not_hang_the_deterministic_backward_pass(offsets, device):
    x = torch.randn(1, 1024, 1, 128, dtype=torch.bfloat16, device=device, requires_grad=True)

    def gradient(bounds):
        o = hw.attention(x, x, x, cu_seqlens=torch.tensor(bounds, device=device), deterministic=True)
        return torch.autograd.grad(o, x, x)[0]

    before = gradient((0, 512, 1024))
    gradient(offsets)
    assert torch.equal(gradient((0, 512, 1024)), before)

"""Dropout: one mask, by position alone, on every path and in both passes."""

import math
from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_same_bits
from harness.attention.cases import DROPOUT_STATE, WIDTHS, Case, each_case, make_call
from harness.attention.checks import check, check_call
from harness.cases import BF16, FP16, FP32
from harness.execution import capture
from harness.paths import DEFAULT_PATHS
from torch.utils.checkpoint import checkpoint

import headwater as hw
from headwater import reference

BASE = Case(batch=2, queries=150, keys=210, heads=1, group=3, dropout=0.1)


@each_case(
    *(replace(BASE, dims=dims, causal=causal) for dims in WIDTHS for causal in (False, True)),
    *(replace(BASE, dtype=dtype, dropout=p) for dtype in (BF16, FP16, FP32) for p in (0.001, 0.9)),
    *(replace(BASE, dims=dims, deterministic=True, window=(37, 5)) for dims in WIDTHS),
    replace(BASE, softcap=2.0, alibi="heads", splits=3, lse_gradient=True),
    replace(BASE, dims=(50, 60), window=(70, None)),
    replace(BASE, batch=1, queries=(70, 0, 133), keys=(201, 7, 150), margins=(3, 5), causal=True),
)
def test_results_and_gradients(case, device):
    check(case, device)


def masks(case):
    dropout = hw.Dropout(case.dropout, torch.tensor(DROPOUT_STATE))
    sizes = zip(case.lengths("q"), case.lengths("k"), strict=True)
    return [
        reference.dropout_mask(dropout, n, case.heads * case.group, *size) for n, size in enumerate(sizes)
    ]


# With no more tokens than channels, one-hot values show each weight alone.
SHOWN = Case(
    queries=120, keys=128, heads=2, dims=(128, 128), values="one-hot", dropout=0.5, probabilities=True
)


@each_case(
    *(replace(SHOWN, batch=2, group=group) for group in (1, 2, 3, 8)),
    *(replace(SHOWN, batch=3, queries=queries, group=group) for queries, group in [(1, 16), (5, 3), (16, 1)]),
    replace(SHOWN, queries=250, keys=256, heads=1, group=2, dims=(256, 256), dropout=0.9, splits=2),
    replace(SHOWN, dtype=FP16, queries=(37, 0, 90), keys=(51, 7, 69), margins=(1, 0), group=2),
    replace(SHOWN, dtype=FP32, batch=2, dropout=0.1, used=(120, 17), used_k=(33, 128)),
)
def test_both_passes_and_the_probabilities_have_the_defined_mask(case, device):
    call = make_call(case).to(device)
    results = {name: x.cpu() for name, x in call.run().items()}
    last_heads = torch.arange(case.heads * case.group, device=device) % case.group == case.group - 1
    dv = call.map(lambda x: x * last_heads[:, None], ["grad_o"]).run()["dv"].cpu()  # It sums over a group.
    for own, own_keys, kept in zip(case.spans("q"), case.spans("k"), masks(case), strict=True):
        keys = own_keys[1]
        channels, queries = torch.arange(keys.start, keys.stop), torch.arange(own[1].start, own[1].stop)
        assert torch.equal(results["o"][own][..., channels] != 0, kept)
        assert torch.equal(dv[own_keys][..., queries].permute(2, 1, 0) != 0, kept[:, last_heads.cpu()])
        assert torch.equal(results["probabilities"][own][..., : len(channels)].sign(), 2.0 * kept - 1)


@each_case(replace(BASE, causal=True, deterministic=True, splits=1), replace(BASE, dtype=FP32, queries=3))
def test_dense_and_packed_drop_the_same_weights(case, device):
    dense = make_call(replace(case, probabilities=True)).to(device)
    packed = dense.packed()
    signs = check_call(packed)["probabilities"][0, ..., : case.keys].sign()
    assert torch.equal(signs, dense.run()["probabilities"].flatten(0, 1).sign())


@pytest.mark.parametrize("p", [0.001, 0.1, 0.9])
def test_the_keep_rate_and_the_gain_agree(p, device):
    """With equal weights and values of 1, each output is the share that is kept times the gain."""
    q = torch.zeros(2, 512, 2, 8, dtype=FP16, device=device)
    dropout = hw.Dropout(p, torch.tensor(DROPOUT_STATE, device=device))
    o, probabilities = hw.attention(q, q, q + 1, dropout=dropout, output_probabilities=True)
    deviation = math.sqrt(p * (1 - p) / probabilities.numel())
    assert (probabilities < 0).double().mean().item() == pytest.approx(p, abs=4 * deviation)
    rounding = 2**-11
    assert o.double().mean().item() == pytest.approx(1, abs=4 * deviation / (1 - p) + rounding)


@pytest.mark.parametrize("state", [(0, 0), (-1, 2**32), (2**32, -(2**63))], ids=str)
def test_every_bit_of_the_state_counts(state, device):
    call = make_call(replace(BASE, queries=40, keys=40)).to(device)
    check_call(call.with_tensors(dropout_state=torch.tensor(state, device=device)))


@pytest.mark.parametrize("p", [0.0, 2**-18])
def test_a_probability_that_rounds_to_zero_drops_nothing(p, device):
    call = make_call(replace(BASE, deterministic=True)).to(device)
    without = call.with_tensors(dropout_state=None).with_options(dropout=0.0)
    assert_same_bits(call.with_options(dropout=p).run(), without.run())


def drawing_call(device):
    return make_call(replace(BASE, deterministic=True)).to(device).with_tensors(dropout_state=None)


@pytest.mark.paths(*DEFAULT_PATHS)
def test_a_plain_probability_follows_manual_seed(device):
    call = drawing_call(device)
    torch.manual_seed(1)
    first, second = call.run(), call.run()
    torch.manual_seed(1)
    assert_same_bits(call.run(), first)
    torch.manual_seed(2)
    for other in (second, call.run()):
        assert not torch.equal(other["o"], first["o"])


@pytest.mark.paths(*DEFAULT_PATHS)
def test_no_dropout_leaves_the_generator_alone(device):
    call = drawing_call(device).with_options(dropout=0.0)
    generator = torch.cuda if device == "cuda" else torch
    before = generator.get_rng_state()
    call.run()
    assert torch.equal(generator.get_rng_state(), before)


@pytest.mark.paths(*DEFAULT_PATHS)
def test_checkpointing_repeats_the_mask(device):
    call = drawing_call(device)
    torch.manual_seed(1)
    results = call.run(
        lambda *args, **options: checkpoint(hw.attention, *args, use_reentrant=False, **options)
    )
    torch.manual_seed(1)
    assert_same_bits(results, call.run())


@pytest.mark.paths("cuda-auto", "cuda-portable")
def test_each_replay_of_a_graph_draws_anew_for_both_passes(device):
    case = replace(SHOWN, probabilities=False)
    graph, results = capture(make_call(case).to(device).with_tensors(dropout_state=None))
    seen = []
    for _ in range(3):
        graph.replay()
        kept = results["o"][0] != 0
        assert torch.equal(results["dv"][0, ..., : case.queries].permute(2, 1, 0) != 0, kept)
        assert not any(torch.equal(kept, earlier) for earlier in seen)
        seen.append(kept)

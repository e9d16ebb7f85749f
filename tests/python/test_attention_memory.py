"""Attention with any strides, beside dead memory and NaN, and at the limits of offsets and grids."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness.accuracy import assert_accurate, assert_same_bits
from harness.attention.calls import KEY_SIDE, POOLS
from harness.attention.cases import WIDTHS, Case, decoding, each_case, make_call
from harness.attention.checks import LIMITS, assert_expected, check, check_call, expected_of
from harness.cases import BF16, FP16, FP32
from harness.layouts import LAYOUTS, embed, huge_storage, repeat, spread, whole_buffer
from harness.paths import DEFAULT_PATHS

import headwater as hw

TRAINING = Case(batch=2, queries=70, keys=140, group=2, causal=True, alibi="sequences", lse_gradient=True)
STEP = decoding(140, 33, 0, queries=2, group=2, causal=True, page_size=16, rotary=32)
PREFILL = Case(queries=(70, 0, 33), cached=(140, 5, 0), group=2, causal=True, page_size=16)
CASES = (
    TRAINING,
    replace(TRAINING, dtype=FP32, dims=(50, 100)),
    STEP,
    PREFILL,
    replace(PREFILL, dtype=FP16, dims=(128, 128), page_size=None),
)


@pytest.mark.parametrize("layout", LAYOUTS)
@each_case(*CASES)
def test_layouts(case, layout, device):
    check(case, device, lambda call: call.map(LAYOUTS[layout]))


@pytest.mark.parametrize(
    "names", [LAYOUTS, ("head-first", "time-first", "aligned-slice", "guarded")], ids=["any", "aligned"]
)
@each_case(*CASES, *(replace(TRAINING, dims=dims) for dims in WIDTHS), replace(TRAINING, queries=3))
def test_each_tensor_in_a_layout_of_its_own(case, names, device):
    layouts = itertools.cycle(names)
    check(case, device, lambda call: call.map(lambda x: LAYOUTS[next(layouts)](x)))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *((TRAINING, name) for name in ("q", "k", "v", "grad_o", "grad_lse")),
        *((STEP, name) for name in ("q", "k", "v", *POOLS, "cos")),
        *((PREFILL, name) for name in POOLS),
    ],
    ids=str,
)
def test_one_misaligned_tensor_among_aligned_ones(case, name, device):
    check(case, device, lambda call: call.map(LAYOUTS["odd-offset"], [name]))


@each_case(
    replace(STEP, rows=True, starts=(17, 0, 0), used=(2, 1, 2)),
    Case(
        queries=(70, 33), keys=(9, 140), used=(60, 33), used_k=(9, 130), dropout=0.1, index_dtype=torch.int64
    ),
)
def test_strided_indices(case, device):
    def change(call):
        names = [name for name, x in call.tensors.items() if not x.is_floating_point()]
        return call.map(partial(embed, step=3, shift=1, outermost=1, dead=2**30), names)

    check(case, device, change)


@each_case(Case(batch=2, group=2, causal=True), Case(batch=2, queries=2, keys=150, dims=(128, 128)))
def test_slices_of_one_projection(case, device):
    def change(call):
        names = "qkv" if case.keys is None else "kv"
        parts = torch.cat([call[name] for name in names], dim=2).split([call[x].shape[2] for x in names], 2)
        return call.with_tensors(**dict(zip(names, parts, strict=True)))

    check(case, device, change)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1, 2, 3)], ids=str)
@each_case(*CASES[:2], replace(TRAINING, queries=3))
def test_zero_strides(case, axes, device):
    def broadcast(x):
        return x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))].expand_as(x)

    # Keys that are alike along time would leave q no gradient to judge.
    names = ["grad_o", "grad_lse", *(("q",) if 1 in axes else KEY_SIDE)]
    check_call(make_call(case).to(device).map(broadcast, names))


GAPS = Case(queries=(70, 0, 131), keys=(131, 9, 70), margins=(3, 140), used=(65, 0, 131), used_k=(129, 9, 1))


@pytest.mark.parametrize("pad", [3, 16])
@each_case(
    *(replace(GAPS, dims=dims, group=2, deterministic=True, lse_gradient=True) for dims in WIDTHS),
    replace(GAPS, dtype=FP32, dims=(40, 24), deterministic=True, causal=True),
    replace(GAPS, dims=(80, 40), deterministic=True, causal=True, dropout=0.1, probabilities=True),
    *(
        replace(case, **cache)
        for case in (STEP, PREFILL)
        for cache in (
            {"window": (21, None)},
            {"page_size": None, "rows": True, "starts": (67, 5, 0), "dims": (128, 128)},
            {"page_size": 128, "window": (3, None), "splits": 3, "dims": (96, 96)},
        )
    ),
)
def test_dead_memory_changes_no_bit_and_is_not_written(case, pad, device):
    """It lies in guard bands, in unused rows and slots, in page 0 and before the window."""
    call = make_call(case).to(device)
    among_nan = call.map(partial(embed, pad=pad))
    among_zeros = call.map(lambda x: embed(x.nan_to_num(), pad=pad, dead=0.0))
    before = among_nan.map(whole_buffer).map(torch.clone)
    results, clean = among_nan.run(), among_zeros.run()
    assert_same_bits(
        *({name: x for name, x in each.items() if name not in POOLS} for each in (results, clean))
    )
    for name in results.keys() & POOLS:  # Undo the append.
        among_nan[name].copy_(call[name])
    assert_same_bits(among_nan.map(whole_buffer).tensors, before.tensors)


NEIGHBOURS = Case(queries=(70, 33, 131), keys=(131, 20, 70), group=2, deterministic=True)


@pytest.mark.parametrize("name", ["q", "k", "v", "grad_o"])
@each_case(
    *(replace(NEIGHBOURS, dims=dims, causal=dims[0] < 192) for dims in WIDTHS),
    replace(NEIGHBOURS, dtype=FP32, dims=(16, 16)),
    replace(NEIGHBOURS, queries=(2, 1, 3), splits=2),
    Case(batch=3, queries=70, deterministic=True),
)
def test_a_nan_reaches_its_own_sequence_and_no_other(case, name, device):
    call = make_call(case).to(device)
    clean = call.run()
    spans = {side: case.spans(side)[1] for side in "qk"}
    call[name][spans["k" if name in KEY_SIDE else "q"]] = math.nan
    results = call.run()
    assert results["dq"][spans["q"]].isnan().any()
    assert name == "grad_o" or results["o"][spans["q"]].isnan().any()
    for each, result in itertools.product((results, clean), results):
        each[result][spans["k" if result in ("dk", "dv") else "q"]] = 0
    assert_same_bits(results, clean)


SPREAD = Case(batch=3, queries=70, heads=3, causal=True)


@pytest.mark.usefixtures("release_memory")
def test_offsets_past_32_bits(device):
    storage = huge_storage(device)
    step = decoding(70, 33, 5, heads=3, group=2, append=False)
    cases = (SPREAD, replace(SPREAD, queries=3, keys=70), step, replace(step, page_size=16))
    for case, axis in itertools.product((*cases, replace(cases[3], queries=40)), range(3)):
        call = make_call(case).to(device)
        names = POOLS if case.cached else call.per_token
        room = max(call[name].numel() for name in names)
        views = {name: spread(call[name], storage, axis, slot * room) for slot, name in enumerate(names)}
        assert_expected(call.with_tensors(**views).run(), expected_of(case, device))


@pytest.mark.usefixtures("release_memory")
@pytest.mark.parametrize(("page_size", "dim"), [(16, 64), (1, 8)])
def test_pages_past_32_bits_of_a_pool(page_size, dim, device):
    """Keys and values share each page, and the pages in use lie either side of 2^31 and 2^32 elements."""
    page = 2 * page_size * dim
    pool = torch.empty(0, dtype=BF16, device=device).set_(huge_storage(device)).view(-1, 2, page_size, 1, dim)
    for queries in (1, 40):
        case = decoding(70, 33, queries=queries, heads=1, group=2, dims=(dim, dim), page_size=page_size)
        call = make_call(case).to(device)
        count = len(call["cache_k"])
        ids = torch.arange(count, device=device)
        ids = (2**31 // page) * (1 + ids % 2) + ids - count // 2
        for side, name in enumerate(POOLS):
            for old, new in enumerate(ids.tolist()):
                pool[new, side] = call[name][old]
        table = ids[call["page_table"]].int()
        results = call.with_tensors(cache_k=pool[:, 0], cache_v=pool[:, 1], page_table=table).run()
        assert_expected(results | {name: results[name][ids] for name in POOLS}, expected_of(case, device))


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths(*DEFAULT_PATHS, "cuda-recurrent")
@pytest.mark.parametrize(("count", "queries"), [(65535, 1), (65536, 1), (65537, 1), (65537, 17)])
@pytest.mark.parametrize("many", ["batch", "heads", "packed"])
def test_more_sequences_or_heads_than_a_grid_axis_holds(many, count, queries, device):
    axis, shape = (2, {"heads": 31}) if many == "heads" else (0, {"batch": 31, "heads": 1})
    case = Case(queries=queries, keys=5, dims=(8, 8) if device == "cuda" else (2, 2), **shape)
    call = make_call(case).to(device).map(partial(repeat, axis=axis, count=count))
    expected = expected_of(case, device).map(lambda _, x: repeat(x.to(device), axis, count))
    results = (call.packed() if many == "packed" else call).run()
    assert_expected({name: x.reshape(expected.exact[name].shape) for name, x in results.items()}, expected)


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths(*DEFAULT_PATHS, "cuda-recurrent")
@pytest.mark.parametrize("splits", [None, 2])
def test_more_cached_sequences_than_a_grid_axis_holds(splits, device):
    case = decoding(*range(31), heads=1, dims=(8, 8), rotary=4, splits=splits)
    names = ["q", *KEY_SIDE, *POOLS, "lengths"]
    call = make_call(case).to(device).map(partial(repeat, axis=0, count=65537), names)
    assert_expected(call.run(), expected_of(case, device).map(lambda _, x: repeat(x.to(device), 0, 65537)))


@pytest.mark.usefixtures("release_memory")
@pytest.mark.paths("cuda-auto", "cuda-portable")
def test_more_tiles_along_time_than_a_grid_axis_holds(device):
    """Each query sees its own key alone, with a weight of 1."""
    q, k, v, grad_o = torch.randn(4, 1, 192 * 65537, 1, 8, dtype=BF16, device=device)
    o, lse = hw.attention(q, k, v.requires_grad_(), window=(0, 0), scale=1.0, output_lse=True)
    results = {"o": o.detach(), "lse": lse.detach(), "dv": torch.autograd.grad(o, v, grad_o)[0]}
    assert_accurate(results, {"o": v.detach(), "lse": (q.float() * k).sum(-1), "dv": grad_o}, LIMITS[BF16])


@pytest.mark.paths("cuda-auto", "cuda-portable")
@pytest.mark.parametrize("deterministic", [False, True])
def test_memory_is_linear_in_length(deterministic, device):
    def peak(tokens):
        case = Case(queries=tokens, causal=True, dropout=0.1, deterministic=deterministic, splits=1)
        call = make_call(case).to(device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.run()
        return torch.cuda.max_memory_allocated() - before

    assert peak(16384) < 4.4 * peak(4096)

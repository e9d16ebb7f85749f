"""Attention over a KV cache: contiguous and paged, with appending and the rotary embedding.

Every check also compares the whole cache with what the definition leaves in it.
"""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from harness.accuracy import assert_same_bits
from harness.attention.calls import POOLS
from harness.attention.cases import WIDTHS, Case, decoding, each_case, make_call
from harness.attention.checks import assert_expected, check, check_call, expected_of
from harness.cases import BF16, FP16, FP32

LENGTHS = (0, 300, 15, 128, 1)
PAGE_SIZES = (None, 1, 2, 7, 16, 48, 64, 100, 128, 256, 1024)
PREFILL = Case(queries=(140, 1, 0, 33), cached=(200, 77, 9, 0), heads=1, group=2, causal=True)


@each_case(
    *(
        replace(case, page_size=page_size, dims=WIDTHS[(n + shift) % 5], append=bool((n + shift) % 3))
        for n, page_size in enumerate(PAGE_SIZES)
        for shift, case in enumerate([decoding(*LENGTHS, group=4), PREFILL])
    )
)
def test_page_sizes(case, device):
    check(case, device)


@each_case(
    *(
        replace(case, dtype=dtype, dims=dims, page_size=page_size)
        for case in (decoding(*LENGTHS, queries=2, group=3, causal=True), PREFILL)
        for dtype, dims, page_size in [
            *((FP16, dims, 16) for dims in WIDTHS),
            (FP32, (64, 64), 16),
            (FP32, (33, 5), None),
            (BF16, (50, 60), 5),
            (BF16, (80, 40), 32),
        ]
    )
)
def test_dtypes_and_head_sizes(case, device):
    check(case, device)


@each_case(
    *(
        decoding(260, 31, queries=queries, heads=1, group=group, dims=(128, 128), page_size=16, causal=True)
        for group in (1, 2, 3, 4, 7, 8, 16, 48)
        for queries in (1, max(16 // group, 1), 16 // group + 1)
    )
)
def test_groups_and_a_few_queries(case, device):
    check(case, device)


@each_case(
    *(
        Case(
            queries=(1, 1, 37, 0, *[1] * 12),
            cached=tuple(range(3, 320, 20)),
            group=group,
            causal=True,
            **cache,
        )
        for group in (1, 3, 4)
        for cache in ({"page_size": 16}, {"window": (30, None), "alibi": "sequences", "splits": 2})
    )
)
def test_one_prefill_among_decoding_steps(case, device):
    check(case, device)


CACHE_OPTIONS = (
    {"rows": True},
    {"starts": (130, 77, 4, 0)},
    {"starts": (1, 17, 9, 0), "rows": True, "alibi": "sequences", "index_dtype": torch.int64},
    {"window": (70, None), "alibi": "heads", "splits": 4},
    {"window": (0, 0)},
    {"window": (40, 5), "causal": False, "starts": (190, 3, 0, 0), "softcap": 2.0},
    {"causal": False, "softcap": 3.0, "splits": 2, "scale": -0.1},
    {"append": False, "lse": False},
)
STEP = decoding(*PREFILL.cached, queries=3, group=2, causal=True)


@each_case(
    *(
        replace(case, page_size=page_size, **options)
        for case in (STEP, PREFILL)
        for options in CACHE_OPTIONS
        for page_size in (None, 16)
    )
)
def test_options(case, device):
    check(case, device)


@each_case(
    replace(STEP, keys=40, page_size=16),
    replace(STEP, keys=1),
    replace(STEP, keys=0),
    replace(STEP, queries=0, keys=20, page_size=16),
    replace(STEP, used=(3, 0, 1, 2), page_size=4),
    replace(STEP, queries=50, used=(50, 0, 17, 2), used_k=(1, 50, 17, 0)),
    replace(PREFILL, keys=(140, 30, 5, 0), margins=(3, 4), page_size=16),
    replace(PREFILL, queries=(1, 2, 0, 1), margins=(0, 4), page_size=16),
    decoding(0, 0, append=False),
    decoding(0, 0, append=False, page_size=16, splits=4),
    decoding(40, 7, append=False, starts=(40, 7)),
)
def test_counts_of_new_keys(case, device):
    check(case, device)


@each_case(
    *(
        replace(case, rotary=channels, interleaved=interleaved, advance_queries=advance, page_size=page_size)
        for case in (STEP, PREFILL)
        for interleaved in (False, True)
        for channels, advance, page_size in [(64, True, 16), (32, False, None), (6, True, 3)]
    ),
    replace(STEP, dtype=FP16, dims=(192, 128), rotary=64, starts=(130, 77, 4, 0), rows=True),
    replace(STEP, dtype=FP32, dims=(51, 20), rotary=50, interleaved=True),
    replace(STEP, rotary=64, append=False),
    replace(PREFILL, dtype=FP32, rotary=64, used=(70, 1, 0, 32), margins=(2, 2)),
)
def test_rotary(case, device):
    check(case, device)


@each_case(decoding(255, 255, group=4), decoding(226, 226, queries=30, causal=True))
@pytest.mark.parametrize("page_size", [None, 16])
def test_a_cache_that_fills_to_the_last_slot(case, page_size, device):
    call = make_call(replace(case, page_size=page_size)).to(device)
    name, size = (["page_table"], 256 // page_size) if page_size else (POOLS, 256)
    check_call(call.map(lambda x: x[:, :size], name))


@each_case(decoding(100, 70, 64, group=4), replace(PREFILL, cached=(200, 77, 64, 64)))
def test_sequences_may_share_the_pages_of_a_prefix(case, device):
    call = make_call(replace(case, page_size=16)).to(device)
    call["page_table"][1:, :4] = call["page_table"][0, :4]
    check_call(call)


@each_case(replace(STEP, page_size=16, rows=True, starts=(1, 17, 9, 0), rotary=32))
def test_only_the_cache_is_written(case, device):
    call = make_call(case).to(device)
    call.run()
    others = [name for name in call.tensors if name not in POOLS]
    assert_same_bits({x: call[x].cpu() for x in others}, {x: make_call(case)[x] for x in others})


def ragged(count, longest):
    draw = random.Random(count)
    return [int(longest * draw.random() ** 4) for _ in range(count)]


@pytest.mark.paths("cuda-auto", "cuda-portable", "cuda-recurrent")
@each_case(
    decoding(*ragged(150, 900), heads=2, group=4, dims=(128, 128), page_size=16),
    decoding(*ragged(40, 5000), heads=1, group=8, page_size=64, queries=2, causal=True, splits=7),
    decoding(*ragged(33, 3000), heads=3, page_size=1, window=(1000, None), alibi="sequences"),
    decoding(0, 0, 70000, 1, 0, heads=1, group=4, dims=(128, 128), page_size=16),
    # The light kernel cuts these into more parts than fill the GPU.
    decoding(*ragged(20, 9000), 9000, heads=4, group=4, dims=(128, 128), page_size=16),
    decoding(*ragged(9, 5000), 5000, heads=8, group=8, dims=(256, 256), queries=5, causal=True),
    decoding(20000, heads=1, group=8, dims=(256, 256), splits=256),
    Case(queries=tuple(ragged(31, 500)), cached=tuple(ragged(31, 900)[::-1]), heads=4, group=4, page_size=16),
)
def test_ragged_batches_that_fill_the_gpu(case, device):
    check(case, device)


@pytest.mark.parametrize("page_size", [None, 16])
@each_case(
    Case(batch=2, queries=200, group=4, causal=True, backward=False),
    Case(FP16, batch=2, queries=200, window=(50, 0), alibi="heads", softcap=3.0, backward=False),
    Case(FP32, batch=2, queries=200, dims=(24, 40), causal=True, backward=False),
)
def test_prefill_and_decoding_agree(case, page_size, device):
    whole = make_call(case).to(device)
    cached = make_call(replace(case, cached=(0, 0), page_size=page_size)).to(device)
    steps = []
    for begin, end in itertools.pairwise((0, 1, 131, 132, 133, 136, 144, 199, 200)):
        cached["lengths"].fill_(begin)
        steps.append(cached.with_tensors(**{name: whole[name][:, begin:end] for name in "qkv"}).run())
    results = {name: torch.cat([step[name] for step in steps], dim=1) for name in ("o", "lse")}
    assert_expected(results, expected_of(case, device))

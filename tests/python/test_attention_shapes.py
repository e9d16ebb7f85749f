"""Attention at every kind of size: head sizes, groups, lengths, packed batches and empty things."""

import random
from dataclasses import replace

import pytest
from harness.attention.cases import WIDTHS, Case, each_case
from harness.attention.checks import check
from harness.cases import BF16, FP16, FP32

GROUPS = (1, 2, 3, 4, 7, 8, 16, 48)
# Either side of every tile of queries or keys: 16, 32, 48, 64, 80, 96, 128 and 192, and some doubles.
EDGES = (1, 2, *(tile + step for tile in (16, 32, 48, 64, 80, 96, 128, 160, 192, 256) for step in (-1, 0, 1)))


def ragged(count, longest, seed=0):
    """Mostly short lengths, with some empty and some near the longest."""
    draw = random.Random(seed)
    return tuple(int(longest * draw.random() ** 3) for _ in range(count))


@each_case(
    *(
        Case(dtype, queries=210, keys=275, heads=1, group=2, dims=dims, causal=causal)
        for dims in WIDTHS
        for dtype in (BF16, FP16, FP32)
        for causal in (False, True)
    )
)
def test_tuned_head_sizes(case, device):
    check(case, device)


ALIGNED = ((8, 8), (16, 256), (32, 32), (40, 72), (80, 80), (96, 96), (128, 64), (160, 128), (192, 192))
UNALIGNED = ((1, 1), (3, 7), (50, 60), (65, 63), (100, 100), (129, 127), (193, 129), (255, 255), (256, 1))


@each_case(
    *(
        Case(dtype, queries=queries, keys=140, heads=1, group=2, dims=dims, causal=True)
        for n, dims in enumerate((*ALIGNED, (224, 200), (256, 8), *UNALIGNED))
        for dtype, queries in [(BF16, 135), (FP16, 5) if n % 2 else (BF16, 5), (FP32 if n % 2 else FP16, 70)]
    )
)
def test_other_head_sizes(case, device):
    check(case, device)


@each_case(
    *(
        Case(batch=2, queries=queries, keys=133, group=group, dims=WIDTHS[n % 4], causal=True)
        for n, group in enumerate(GROUPS)
        # rows for the decode kernel, just too many for it, and a few tiles of them
        for queries in (max(16 // group, 1), 16 // group + 1, 260 // group + 1)
    ),
    *(Case(queries=(33, 0, 70, 1), heads=1, group=group, window=(20, 3)) for group in GROUPS),
    *(Case(FP32, queries=40, heads=3, group=group, dims=(32, 32), causal=True) for group in (3, 16)),
)
def test_groups(case, device):
    check(case, device)


@each_case(
    *(
        Case(queries=queries, keys=keys, heads=1, group=2, dims=WIDTHS[n % 4], causal=causal)
        for n, (queries, keys) in enumerate(
            [(1, 1), (1, 300), (300, 9), (129, 200), (200, 129), (128, 128), (17, 513), (385, 81), (192, 160)]
        )
        for causal in (False, True)
    )
)
def test_different_query_and_key_lengths(case, device):
    check(case, device)


@each_case(
    *(Case(queries=EDGES, heads=1, dims=dims, causal=True) for dims in WIDTHS),
    *(Case(queries=EDGES, keys=EDGES[::-1], heads=1, dims=dims) for dims in WIDTHS),
    Case(FP16, queries=EDGES, keys=EDGES[::-1], heads=1, dims=(128, 128), causal=True, deterministic=True),
    Case(FP32, queries=EDGES, keys=EDGES[::-1], heads=1, dims=(32, 32), causal=True),
)
def test_lengths_either_side_of_every_tile(case, device):
    check(case, device)


PACKINGS = (
    {"queries": (70, 1, 131, 64)},
    {"queries": (70, 1, 131, 64), "keys": (200, 90, 3, 64), "margins": (5, 9)},
    {"queries": (70, 9, 131), "used": (33, 9, 130), "margins": (0, 140)},
    {"queries": (70, 9, 131), "keys": (10, 150, 140), "used_k": (10, 129, 1)},
    {"queries": (1, 2, 1, 3), "keys": (300, 17, 1, 129), "used": (1, 1, 0, 3), "used_k": (257, 17, 1, 128)},
    {"batch": 3, "queries": 140, "used": (140, 1, 65)},
    {"batch": 3, "queries": 20, "keys": 200, "used_k": (200, 129, 7)},
    {"batch": 3, "queries": 4, "keys": 200, "used": (4, 0, 2), "used_k": (64, 200, 191)},
)


@each_case(
    *(
        Case(dtype, group=2, dims=dims, causal=causal, **packing)
        for packing in PACKINGS
        for dtype, dims, causal in [(BF16, (128, 128), True), (FP16, (64, 64), False), (FP32, (20, 12), True)]
    )
)
def test_packed_batches_and_used_lengths(case, device):
    check(case, device)


EMPTIES = (
    {"queries": (0, 40, 0, 0, 70, 0)},
    {"queries": (0, 0, 0), "margins": (2, 3)},
    {"queries": (0, 0, 0)},
    {"queries": (30, 0, 140), "keys": (0, 140, 0)},
    {"queries": (2, 1), "keys": (0, 0)},
    {"batch": 2, "queries": 40, "used": (0, 0)},
    {"batch": 2, "queries": 3, "keys": 40, "used_k": (0, 40), "splits": 3},
    {"queries": 140, "keys": 0},
    {"queries": 1, "keys": 0, "splits": 2},
    {"queries": 0, "keys": 140},
    {"queries": 0},
    {"batch": 0},
    {"queries": 400, "keys": 30, "causal": True, "splits": 4},  # Whole tiles of rows see no key.
    {"queries": 30, "keys": 400, "window": (3, 0), "splits": 7},  # No row sees whole tiles of keys.
)


@each_case(
    *(
        Case(dtype, group=2, lse_gradient=True, deterministic=deterministic, **empty)
        for empty in EMPTIES
        for dtype, deterministic in [(BF16, False), (FP16, True), (FP32, False)]
    )
)
def test_empty_things(case, device):
    check(case, device)


@pytest.mark.paths("cuda-auto", "cuda-portable")
@each_case(
    *(Case(batch=5, queries=390, heads=13, group=2, dims=dims, causal=True) for dims in WIDTHS),
    *(Case(queries=ragged(30, 600), heads=5, group=3, dims=dims, causal=True) for dims in WIDTHS),
    Case(FP16, queries=ragged(40, 300), keys=ragged(40, 700, seed=1), heads=9, margins=(3, 200)),
    Case(queries=ragged(40, 500), heads=8, dims=(128, 128), window=(70, 0), deterministic=True),
    Case(queries=ragged(150, 40), keys=ragged(150, 300, seed=1), group=4, causal=True),
    Case(batch=40, queries=200, used=ragged(40, 200), heads=7, dims=(128, 128), causal=True, splits=3),
    Case(queries=1300, heads=1, group=16, dims=(128, 128), causal=True),  # A group is split across blocks.
    Case(queries=1300, heads=1, group=16, dims=(128, 128), causal=True, deterministic=True),
    Case(batch=9, queries=520, heads=4, group=8, dims=(128, 128), causal=True),  # One block sums a group.
    Case(queries=130, keys=9000, heads=1, group=2, dims=(128, 128), causal=True),
    *(Case(queries=9000, keys=130, heads=1, group=2, dims=dims) for dims in WIDTHS),
    # Tiles so short that a block claims several at once, and more than once.
    *(Case(batch=50, queries=40, heads=23, dims=dims, causal=True) for dims in WIDTHS),
    # Every tile has one step, or else most do.
    *(Case(batch=20, queries=128, heads=dim // 2, dims=(dim, dim), backward=False) for dim in (96, 128)),
    Case(queries=(128,) * 9 + (400, 0, 90) * 3, heads=30, dims=(128, 128), causal=True, splits=1),
    Case(batch=15, queries=1, keys=700, used_k=ragged(15, 700), heads=8, group=4),  # a decode in one wave
    Case(queries=ragged(300, 150), heads=7, causal=True),
    Case(queries=ragged(30, 600), heads=5, dims=(256, 256), causal=True, deterministic=True),
    Case(queries=3000, heads=1, dims=(256, 256), window=(700, 200), deterministic=True),
    Case(batch=2, queries=2500, heads=2, group=4, dims=(128, 128), window=(1000, 0), deterministic=True),
)
def test_more_tiles_than_multiprocessors(case, device):
    check(case, device)


NARROW = Case(batch=3, queries=700, heads=16, causal=True, backward=False)
PREFIXES = {"cached": (300, 0, 77), "queries": 140, "heads": 48}


@pytest.mark.paths("cuda-auto")
@each_case(
    NARROW,
    *(replace(NARROW, values=values) for values in ("raised", "rising", "falling")),
    replace(NARROW, dtype=FP16, causal=False, keys=1100, dims=(40, 64)),
    replace(NARROW, keys=300, heads=5, group=3, dims=(64, 24)),  # Whole tiles of rows see no key.
    replace(NARROW, window=(300, 50), causal=False, softcap=3.0, alibi="sequences"),
    replace(NARROW, dropout=0.2, window=(333, 0), backward=True),
    replace(NARROW, used=(700, 0, 65), used_k=(129, 700, 0), scale=-0.1),
    replace(NARROW, batch=1, queries=ragged(20, 700), keys=ragged(20, 900, seed=1), margins=(3, 200)),
    replace(NARROW, **PREFIXES, rows=True, starts=(130, 0, 4)),
    *(replace(NARROW, **PREFIXES, page_size=size) for size in (16, 48, 256)),
)
def test_narrow_heads_that_fill_the_gpu(case, device):
    """On Hopper, two warpgroups of the light kernel share each tile."""
    check(case, device)


SHORT = Case(batch=9, queries=50, heads=170, causal=True, backward=False)
TALL = replace(SHORT, queries=300, keys=560, heads=40)


@pytest.mark.paths("cuda-auto")
@each_case(
    *(replace(SHORT, dtype=dtype, dims=dims) for dtype in (BF16, FP16) for dims in WIDTHS if dims[0] <= 128),
    *(replace(SHORT, values=values, keys=200, dims=(128, 72)) for values in ("raised", "rising", "falling")),
    replace(SHORT, queries=250, heads=130),  # in more than one round of bundles
    replace(SHORT, queries=77, heads=60, dims=(96, 96), causal=False),
    replace(SHORT, queries=130, heads=61, causal=False),  # Fewer blocks than fit take three each.
    replace(SHORT, queries=250, heads=13, dims=(128, 128), causal=False),  # in one wave
    replace(SHORT, queries=250, heads=8, group=4, dims=(128, 128)),
    replace(SHORT, queries=200, keys=30, heads=20, group=3, dims=(88, 40)),  # Whole tiles see no key.
    replace(SHORT, causal=False, window=(20, 5), softcap=3.0, alibi="sequences"),
    replace(SHORT, dropout=0.2, dims=(128, 128), backward=True),
    replace(SHORT, used=ragged(9, 50), used_k=ragged(9, 50, seed=1), heads=450),
    replace(SHORT, batch=1, queries=ragged(60, 120), keys=ragged(60, 300, seed=1), heads=70, margins=(3, 9)),
    *(replace(TALL, values=values) for values in ("normal", "rising", "falling")),
    replace(TALL, dtype=FP16, causal=False, queries=100, heads=100),
    replace(TALL, queries=700, dropout=0.2, alibi="heads"),
    replace(TALL, batch=1, queries=ragged(12, 1500), keys=ragged(12, 2000, seed=1), heads=50, causal=False),
    replace(TALL, batch=3, queries=130, cached=(300, 0, 77), heads=270),
)
def test_short_tiles_that_fill_the_gpu(case, device):
    """On Hopper, a block of the light kernel takes several."""
    check(case, device)


LONG = Case(queries=530, keys=2100, group=16, dims=(128, 128), causal=True, splits=1, backward=False)


@pytest.mark.paths("cuda-auto")
@each_case(
    *(replace(LONG, dtype=dtype, dims=dims) for dtype in (BF16, FP16) for dims in WIDTHS if dims[0] >= 128),
    *(replace(LONG, values=values) for values in ("raised", "rising", "falling")),
    replace(LONG, queries=513, group=17, dims=(104, 72)),  # Tiles have spare rows.
    replace(LONG, queries=2200, heads=1, group=4),  # Some queries see no key.
    replace(LONG, keys=2700, window=(2100, 9), causal=False),
    replace(LONG, queries=8200, heads=2, group=1, causal=False),
    replace(LONG, batch=3, heads=1, used=(530, 0, 3), used_k=(129, 2100, 0)),
    replace(LONG, heads=1, queries=(1500, 0, 1, 700), keys=(3000, 40, 5000, 300), margins=(3, 9)),
    replace(LONG, keys=None, cached=(2000,), starts=(77,)),
)
def test_long_tiles_that_fill_the_gpu(case, device):
    """On Hopper, pairs of blocks share their keys."""
    check(case, device)

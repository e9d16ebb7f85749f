"""Attention's options: alone, in pairs that meet in a kernel, and all together at random."""

import random
from dataclasses import replace

import pytest
import torch
from harness.accuracy import relative_error
from harness.attention.cases import WIDTHS, Case, decoding, each_case, make_call
from harness.attention.checks import assert_expected, check, check_call, expected_of
from harness.cases import BF16, FP16, FP32

import headwater as hw

FEATURES = (
    {"softcap": 2.0},
    {"softcap": 30.0, "causal": True},
    {"alibi": "heads", "causal": True},
    {"alibi": "sequences"},
    {"lse_gradient": True, "causal": True},
    {"lse": False, "window": (40, 7)},
    {"deterministic": True, "causal": True},
    {"splits": 3, "softcap": 3.0, "alibi": "sequences", "window": (150, 20), "lse_gradient": True},
)
PREFILL = Case(batch=2, queries=140, keys=200, heads=1, group=3)


@each_case(
    *(replace(PREFILL, dims=dims, **feature) for feature in FEATURES for dims in WIDTHS),
    *(replace(PREFILL, dtype=dtype, **feature) for feature in FEATURES for dtype in (FP16, FP32)),
    *(replace(PREFILL, dims=(50, 30), **feature) for feature in FEATURES),
)
def test_features(case, device):
    check(case, device)


@each_case(
    *(
        Case(dtype, batch=3, queries=2, keys=700, group=4, dims=dims, **feature)
        for feature in FEATURES
        for dtype, dims in [(BF16, (128, 128)), (FP16, (64, 64))]
    )
)
def test_features_with_few_queries(case, device):
    check(case, device)


@each_case(
    Case(queries=70, keys=90, group=2, causal=True),
    Case(FP16, queries=(3, 0, 40), keys=(50, 9, 33), margins=(2, 2), softcap=2.0, alibi="sequences"),
    Case(FP32, batch=2, queries=2, keys=70, used_k=(70, 5), window=(20, 0), splits=2, scale=-0.2),
)
def test_probabilities(case, device):
    case = replace(case, probabilities=True)
    ours = check(case, device)["probabilities"]
    assert torch.equal(ours == 0, expected_of(case, device).exact["probabilities"] == 0)
    check(replace(case, lse=False), device)


@each_case(Case(group=2, causal=True, lse_gradient=True), Case(FP32, queries=(3, 70), lse_gradient=True))
def test_the_lse_alone_has_gradients(case, device):
    results = check_call(make_call(case).to(device).with_tensors(grad_o=None))
    assert not results["dv"].any()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@each_case(Case(alibi="heads", causal=True), decoding(90, 7, group=2, alibi="sequences"))
def test_slopes_in_16_bits(case, dtype, device):
    check_call(make_call(case).to(device).map(lambda x: x.to(dtype), ["alibi_slopes"]))


LONG_ROWS = (
    Case(queries=40, keys=20000, heads=1, group=2, causal=True, alibi="heads"),
    Case(FP16, queries=2, keys=20000, heads=1, group=4, causal=True, alibi="heads", splits=9),
    Case(FP32, queries=20, keys=20000, heads=1, group=2, dims=(16, 16), causal=True, alibi="heads"),
    Case(queries=5000, keys=40, heads=1, group=2, alibi="heads"),  # Most rows lie far before the first key.
)


@each_case(*LONG_ROWS)
def test_alibi_on_long_rows(case, device):
    check(case, device)


@each_case(*(replace(case, backward=False) for case in LONG_ROWS[:3]))
def test_parts_with_alibi_merge_by_their_lse(case, device):
    """One part is each query's nearest keys. The other ends that far back, and lacks only that much bias."""
    call, near = make_call(case).to(device), case.queries
    early = call.map(lambda x: x[:, :-near], "kv").run()
    late = call.with_options(window=(near - 1, 0)).run()
    lses = [early["lse"] - call["alibi_slopes"] * near, late["lse"]]
    o, lse = hw.merge_attention([early["o"], late["o"]], lses)
    assert_expected({"o": o, "lse": lse}, expected_of(case, device)._replace(plain=None))


CHANGES = {
    "scale": {"scale": 0.2},
    "causal": {"causal": True},
    "left": {"window": (5, None)},
    "right": {"window": (None, 0)},
    "softcap": {"softcap": 1.0},
    "dropout": {"dropout": 0.2},
    "alibi_slopes": {"alibi_slopes": (0.1, 0.2)},
    "used_lengths": {"used_lengths": (2,)},
    "used_lengths_k": {"used_lengths_k": (20,)},
    "cu_seqlens": {"cu_seqlens": (0, 2, 4)},
}


@pytest.mark.parametrize("queries", [4, 40])
@pytest.mark.parametrize("option", CHANGES)
def test_no_option_is_ignored(option, queries, device):
    call = make_call(Case(queries=queries, keys=40)).to(device)
    ((name, value),) = CHANGES[option].items()
    is_tensor = name == option and isinstance(value, tuple)
    changed = call.with_options(**{name: torch.tensor(value, device=device) if is_tensor else value})
    usual = call.run()
    assert all(
        not relative_error(x, usual[name]) < 0.01 for name, x in changed.run().items() if name != "lse"
    )


def random_case(seed):
    draw = random.Random(seed)

    def maybe(value, chance=0.3):
        return value if draw.random() < chance else None

    def lengths(longest):
        return tuple(draw.choice([draw.randint(0, longest), longest]) for _ in range(sequences))

    def parts_of(sizes):
        return tuple(draw.randint(0, size) for size in (sizes if packed else [sizes] * sequences))

    sequences, packed, cached = draw.randint(1, 4), draw.random() < 0.5, draw.random() < 0.45
    group, most_queries = draw.choice([1, 1, 2, 3, 4, 7, 8]), draw.choice([1, 2, 4, 30, 150, 220])
    queries = lengths(most_queries) if packed else most_queries
    keys = queries if cached else maybe(lengths(300) if packed else draw.randint(2, 300), 0.7) or queries
    used, dims = maybe(parts_of(queries), 0.2), draw.choice([*WIDTHS, *WIDTHS[:2], (96, 40), (50, 60)])
    case = Case(
        draw.choice([BF16, BF16, FP16, FP32]),
        batch=1 if packed else sequences,
        queries=queries,
        keys=None if keys == queries else keys,
        margins=(packed and maybe((draw.randint(0, 9), draw.randint(0, 9)))) or (0, 0),
        used=used,
        used_k=None if keys == queries else maybe(parts_of(keys), 1 if used else 0.2),
        heads=draw.randint(1, 2) if group * most_queries < 400 else 1,
        group=group,
        dims=dims,
        index_dtype=draw.choice([torch.int32, torch.int64]),
        scale=maybe(draw.choice([0.05, -0.07])),
        causal=draw.random() < 0.5,
        window=maybe((maybe(draw.randint(4, 200), 0.7), maybe(draw.randint(0, 100), 0.5)), 0.4),
        softcap=maybe(draw.choice([2.0, 20.0])),
        alibi=maybe(draw.choice(["heads", "sequences"])),
        splits=maybe(draw.choice([1, 2, 3, 8, 40])),
    )
    if not cached:
        if max(case.lengths("k")) < 8:  # See test_attention_numerics.py for gradients that cancel.
            return replace(case, backward=False)
        flags = {name: draw.random() < 0.3 for name in ("deterministic", "lse_gradient", "probabilities")}
        return replace(case, dropout=maybe(draw.choice([0.1, 0.4])) or 0.0, **flags)
    old, rotary = lengths(draw.choice([40, 700])), maybe(draw.choice([16, dims[0]]), 0.4)
    return replace(
        case,
        cached=old,
        append=rotary is not None or draw.random() < 0.7,
        page_size=maybe(draw.choice([1, 3, 16, 64, 100, 256]), 0.7),
        rows=draw.random() < 0.3,
        starts=maybe(tuple(draw.randint(0, length) for length in old)),
        rotary=rotary,
        interleaved=rotary is not None and draw.random() < 0.5,
        advance_queries=rotary is None or draw.random() < 0.7,
    )


@each_case(*map(random_case, range(120)))
def test_random_combinations(case, device):
    check(case, device)

"""The oracle itself, against PyTorch's attention and against the equations in plain Python."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from harness.attention.cases import DROPOUT_STATE, Case, decoding, each_case, make_call
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import headwater as hw
from headwater import reference

TINY = Case(batch=2, queries=5, keys=7, group=2, dims=(4, 3))
TIGHT = {"rtol": 1e-11, "atol": 1e-12}


def in_float64(case):
    return make_call(case).map(lambda x: x.to(torch.float64, copy=True))


@each_case(
    TINY,
    replace(TINY, keys=None, causal=True, scale=0.3),
    replace(TINY, causal=True),
    replace(TINY, window=(2, 1), alibi="sequences"),
)
def test_against_sdpa(case):
    def sdpa(q, k, v, **_):
        distance = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        left, right = case.window or (math.inf, 0 if case.causal else math.inf)
        bias = q.new_zeros(distance.shape).masked_fill((-distance > left) | (distance > right), -math.inf)
        if case.alibi:
            bias = bias - call["alibi_slopes"][..., None, None] * distance.abs()
        mask = {"is_causal": True} if case.keys is None else {"attn_mask": bias}
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(
            *heads_first, **mask, scale=case.scale, enable_gqa=True
        ).transpose(1, 2)

    call = in_float64(replace(case, lse=False))
    assert_close(call.run(reference.attention), call.run(sdpa), **TIGHT)


def literal_row(case, query, keys, values, own, slope, kept):
    """Return o, the lse and the signed weights of a query that lies on key `own`."""
    left, right = (math.inf if side is None else side for side in case.window or (None, None))
    scores = {}
    for j, key in enumerate(keys):
        if own - left <= j <= own + (0 if case.causal else right):
            s = (case.scale or len(query) ** -0.5) * sum(a * b for a, b in zip(query, key, strict=True))
            scores[j] = (case.softcap * math.tanh(s / case.softcap) if case.softcap else s) - slope * abs(
                own - j
            )
    lse = math.log(sum(map(math.exp, scores.values()))) if scores else -math.inf
    weights = {j: math.exp(s - lse) * (1 if kept[j] else -1) for j, s in scores.items()}
    o = [sum(max(w, 0) * values[j][c] for j, w in weights.items()) for c in range(case.dims[1])]
    return [x / (1 - case.dropout) for x in o], lse, weights


def literal_rotation(call, case, vector, position):
    rotated, pairs = list(vector), (case.rotary or 0) // 2
    for c in range(pairs):
        a, b = (2 * c, 2 * c + 1) if case.interleaved else (c, c + pairs)
        z = complex(vector[a], vector[b]) * complex(call["cos"][position, c], call["sin"][position, c])
        rotated[a], rotated[b] = z.real, z.imag
    return rotated


def literal_cache(call, case, n, k, v):
    """Append one sequence's tokens to the call's cache, and return all of its keys and values."""
    row, old = int(call["rows"][n]) if case.rows else n, case.cached[n]

    def slot(position):
        if case.page_size is None:
            return row, position
        return call["page_table"][row, position // case.page_size], position % case.page_size

    for position, (key, value) in enumerate(zip(k, v, strict=True), start=old):
        call["cache_k"][slot(position)] = k.new_tensor(
            [literal_rotation(call, case, x, position) for x in key.tolist()]
        )
        call["cache_v"][slot(position)] = value
    positions = range(case.starts[n] if case.starts else 0, old + len(k))
    return ([call[pool][slot(position)] for position in positions] for pool in ("cache_k", "cache_v"))


def literal_bits(stream, i, j):
    """The 16 random bits of one weight, with Philox on Python's integers."""
    (seed, offset), word = DROPOUT_STATE, 2**32
    x = [j // 16 * 32 + i % 8 * 4 + j % 8 // 2, i // 16 * 16, stream, offset % word]
    key = [seed % word, (seed ^ offset) // word]
    for _ in range(7):
        (high_0, low_0), (high_1, low_1) = divmod(x[0] * 0xD2511F53, word), divmod(x[2] * 0xCD9E8D57, word)
        x = [high_1 ^ x[1] ^ key[0], low_1, high_0 ^ x[3] ^ key[1], low_0]
        key = [(key[0] + 0x9E3779B9) % word, (key[1] + 0xBB67AE85) % word]
    return x[j % 16 // 8 * 2 + i % 16 // 8] >> j % 2 * 16 & 0xFFFF


def literal(case):
    call, heads = in_float64(case), case.heads * case.group
    q = call["q"]
    o, lse = q.new_zeros(*q.shape[:3], case.dims[1]), q.new_full(q.shape[:3], -math.inf)
    probabilities = q.new_zeros(*q.shape[:3], case.tokens("k"))
    slopes = call.tensors.get("alibi_slopes", q.new_zeros(1)).expand(case.sequences, heads).tolist()
    for n, (own, own_keys) in enumerate(zip(case.spans("q"), case.spans("k"), strict=True)):
        k, v = call["k"][own_keys], call["v"][own_keys]
        if case.cached:
            k, v = literal_cache(call, case, n, k, v)
        for i, h in itertools.product(range(len(q[own])), range(heads)):
            query = q[own][i, h].tolist()
            if case.rotary:
                query = literal_rotation(call, case, query, case.cached[n] + i * case.advance_queries)
            keys, values = ([x[h // case.group].tolist() for x in side] for side in (k, v))
            kept = [literal_bits(n * heads + h, i, j) >= case.dropout * 2**16 for j in range(len(k))]
            row, lse[own][i, h], weights = literal_row(
                case, query, keys, values, i + len(k) - len(q[own]), slopes[n][h], kept
            )
            o[own][i, h] = o.new_tensor(row)
            for j in weights if case.probabilities else ():
                probabilities[own][i, h, j] = weights[j]
    return call.tensors | {"o": o, "lse": lse, "probabilities": probabilities}


FEATURES = {"softcap": 1.5, "alibi": "sequences", "scale": -0.7}
PACKED = replace(TINY, batch=1, queries=(4, 0, 6, 2), keys=(7, 3, 2, 0), margins=(1, 2))
STEP = decoding(9, 0, 4, queries=3, group=2, dims=(6, 3))


@each_case(
    replace(TINY, probabilities=True),
    replace(TINY, queries=9, causal=True, alibi="heads"),
    *(replace(TINY, window=window) for window in [(1, None), (None, 1), (0, 0), (2, 1)]),
    replace(TINY, window=(3, 2), causal=True, used=(5, 2)),
    replace(TINY, queries=19, keys=35, heads=1, dropout=0.25, probabilities=True),
    replace(PACKED, causal=True, probabilities=True, **FEATURES),
    replace(PACKED, used=(3, 0, 6, 1), used_k=(7, 1, 1, 0), dropout=0.5),
    replace(PACKED, keys=None, used=(3, 0, 6, 1)),
    replace(STEP, causal=True, rotary=6),
    replace(STEP, rotary=4, interleaved=True, advance_queries=False, rows=True, starts=(5, 0, 1)),
    replace(STEP, page_size=4, rows=True, window=(2, 1), keys=5, **FEATURES),
    replace(STEP, batch=1, queries=(4, 1, 0), keys=(4, 2, 1), page_size=1, rotary=2, starts=(2, 0, 0)),
)
def test_against_a_literal_loop(case):
    results, expected = in_float64(case).forward(reference.attention), literal(case)
    assert_close(results, {name: expected[name] for name in results}, **TIGHT, equal_nan=True)


@each_case(replace(PACKED, causal=True, dropout=0.25, heads=1, **FEATURES))
def test_gradients_are_those_of_finite_differences(case):
    call = in_float64(case).map(torch.Tensor.nan_to_num)

    def results(*inputs):
        o, lse = reference.attention(*inputs, **call.arguments())
        return o, lse.clamp(min=-1e3)

    torch.autograd.gradcheck(results, [call[name].requires_grad_() for name in "qkv"], fast_mode=True)


@pytest.mark.parametrize("axis", ["sequence", "head", "query", "key", "seed", "offset"])
def test_masks_are_unrelated_along(axis):
    def mask(sequence=0, seed=5, offset=7):
        return reference.dropout_mask(hw.Dropout(0.5, torch.tensor([seed, offset])), sequence, 4, 128, 128)

    usual = mask()
    if axis in ("query", "head", "key"):
        others = [usual.roll(step, ("query", "head", "key").index(axis)) for step in (1, 2, 3, 9, 17)]
    else:
        others = [mask(**{axis: value}) for value in (4, 6, 2**20 + 5)]
    deviation = 0.5 / math.sqrt(usual.numel() / 2)  # A roll by half an axis pairs each element twice.
    assert all(abs((other == usual).double().mean() - 0.5) < 4 * deviation for other in others)


def test_merging_parts_gives_the_whole():
    call = in_float64(replace(TINY, keys=12, softcap=2.0))
    parts = [call.map(lambda x, keys=keys: x[:, keys], "kv") for keys in (slice(5), slice(0), slice(5, None))]
    o, lse = zip(*(part.forward(reference.attention).values() for part in parts), strict=True)
    assert_close(
        reference.merge_attention(o, lse), tuple(call.forward(reference.attention).values()), **TIGHT
    )

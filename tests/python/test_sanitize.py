"""Few and small calls that reach every CUDA kernel. `make test-sanitize` runs them under each of
compute-sanitizer's tools, and names any kernel that they miss.
"""

from dataclasses import replace

import pytest
import torch
from harness import mesa, pools
from harness.accuracy import ORDINARY, assert_accurate
from harness.attention import cases as attention
from harness.attention import checks
from harness.attention.merges import check_merge, draw_parts
from harness.cases import BF16, DTYPE_NAMES, FP16, FP32, FUSED, KEY_RATE, Case, as_ops, check, each_case
from harness.gates import FORMS, check_cumsum, check_gate, gate_inputs

pytestmark = pytest.mark.sanitize

# Sizes that vector loads serve, and sizes that they do not, for each padded key size.
ALIGNED = ((64, 64), (128, 128), (256, 72))
RAGGED = ((50, 70), (99, 30), (131, 65))
PACKED = {"offsets": (2, 2, 69, 80), "layout": "vk", "group": 2}
# Chunks with alike keys, with a steep decay, with both and with neither.
DELICATE = {"keys": "alike-at-times", "beta": "near-max", "decay": "resets"}


def check_attention(case, device):
    """The definition runs on the CPU, since initcheck does not see all that cuBLAS writes."""
    checks.assert_expected(attention.make_call(case).to(device).run(), checks.expected_of(case, "cpu"))


def sized(dtype, size, **options):
    return Case(dtype, heads=1, key_dim=size[0], value_dim=size[1], **options)


@pytest.mark.paths("cuda-auto", "cuda-portable")
@each_case(
    *as_ops(
        # Both of these decays give mild chunks beside steep ones.
        *(sized(dtype, size, decay="resets") for dtype in (BF16, FP16) for size in ALIGNED),
        *(
            sized(dtype, size, decay="ramp", recompute=True, **PACKED)
            for dtype in (BF16, FP16)
            for size in RAGGED
        ),
        sized(BF16, (128, 128), **FUSED),
        *(sized(dtype, size, **DELICATE) for dtype in (BF16, FP16) for size in ALIGNED),
        sized(BF16, (64, 64), reverse=True, **PACKED),
        Case(heads=1, group=70, tokens=40, key_dim=128, value_dim=128),  # two warpgroups to a head
        sized(BF16, (50, 30), tokens=1100, decay="slow"),  # in segments
        sized(BF16, (64, 64), tokens=40, beta="near-max", beta_activation="double_sigmoid", low_rank="kda"),
        sized(BF16, (128, 128), backward=False, initial_state=False, **FUSED | {"gate": "bounded"}),
    ),
    # In segments with transposed summaries, some of whose chunks are split.
    sized(FP16, (72, 24), tokens=1100, keys="alike-at-times", decay="slow", backward=False),
    sized(BF16, (72, 24), op="gated_delta", tokens=1100, keys="alike-at-times", decay="slow"),
    sized(BF16, (136, 16), op="gated_delta", tokens=1100, decay="slow", backward=False),
    sized(BF16, (96, 192), op="gated_delta", group=3, **DELICATE),
    Case(
        op="gated_delta", heads=70, group=2, key_dim=72, value_dim=136, **FUSED
    ),  # persistent blocks go round
    *(
        sized(dtype, size, **KEY_RATE, g_dtype=dtype)
        for dtype in (BF16, FP16)
        for size in [(64, 64), (99, 30)]
    ),
    Case(op="rwkv7", batch=2, heads=140, tokens=20, value_dim=64),  # more heads than multiprocessors
)
def test_chunked(case, device):
    check(case, device)


@pytest.mark.paths("cuda-recurrent")
@each_case(
    *as_ops(
        sized(FP32, (32, 20), tokens=40, **FUSED),
        sized(FP32, (50, 70), **PACKED),
        sized(BF16, (64, 64), reverse=True, **PACKED),
        sized(BF16, (128, 128), tokens=20, layout="vk"),
        sized(FP16, (256, 40), tokens=20),
        sized(BF16, (128, 128), batch=2, tokens=1, backward=False, **FUSED),
        sized(BF16, (128, 128), batch=2, tokens=1, backward=False, layout="vk", **FUSED),
        sized(FP16, (131, 65), batch=2, tokens=3, backward=False, beta_per_channel=True),
    ),
    sized(FP32, (50, 70), **KEY_RATE, tokens=40),
    sized(BF16, (64, 64), **KEY_RATE, batch=2, tokens=1, backward=False),
)
def test_recurrent(case, device):
    check(case, device)


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=DTYPE_NAMES.get)
@pools.each_case(
    pools.STEP,
    pools.STEP | {"layout": "vk"},
    {"tokens": 5, "offsets": (0, 3, 3, 4, 4, 5), "key_dim": 131, "value_dim": 33},
    ops=("kda", "dplr"),
)
def test_decoding_step(case, dtype, device):
    pools.check(case, pools.Plan(dtype=dtype), device)


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize("lower_bound", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("key_dim", [64, 50], ids=["aligned", "ragged"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=DTYPE_NAMES.get)
def test_gate(dtype, key_dim, lower_bound, device):
    inputs = gate_inputs((1, 70, 3, key_dim), dtype, device)
    check_gate(inputs, lower_bound=lower_bound)
    check_cumsum(inputs, lower_bound=lower_bound)
    check_cumsum(inputs, dtype, reverse=True, cu_seqlens=torch.tensor([2, 2, 40, 67], device=device))


def regression(dtype, size, **options):
    return mesa.Case(dtype, **{"heads": 1, "key_dim": size[0], "value_dim": size[1]} | options)


PACKED_VK = {"offsets": PACKED["offsets"], "layout": "vk"}


@pytest.mark.paths("cuda-auto", "cuda-portable")
@mesa.each_case(
    *(regression(dtype, size, **FUSED) for dtype in (BF16, FP16) for size in ALIGNED[:2]),
    regression(BF16, (50, 70), recompute=True, **PACKED_VK),
    regression(FP16, (99, 30), reverse=True, **PACKED_VK),
)
def test_mesa(case, device):
    mesa.check(case, device)


@pytest.mark.paths("cuda-auto")  # These kernels are the same on both paths.
@mesa.each_case(
    regression(BF16, (16, 8), batch=133, heads=2, tokens=5),  # The precise kernels queue its heads.
    *(regression(BF16, size, batch=2, tokens=1, backward=False, **FUSED) for size in ALIGNED),
)
def test_mesa_s_queue_and_steps(case, device):
    mesa.check(case, device)


def quickly_solved(case):
    """Under racecheck a step in fp32 is slow. With this lamb a solve takes at most three."""
    call = mesa.make_call(case)
    return call.with_tensors(lamb=torch.full_like(call["lamb"], 256.0))


@pytest.mark.slow
@pytest.mark.paths("cuda-auto")
def test_mesa_with_a_doubtful_head(device):
    """A NaN sends the second head on to the precise kernels, whose backward pass takes it in two segments."""
    call = quickly_solved(regression(BF16, (32, 24), heads=2, tokens=520))
    spoilt = call["v"].clone()
    spoilt[0, -1, 1, 0] = torch.nan
    results = call.with_tensors(v=spoilt).to(device).run()
    assert results["o"][0, -1, 1, 0].isnan()
    assert_accurate(mesa.head_of(results, 0), mesa.head_of(call.exact(), 0), ORDINARY)


@pytest.mark.slow
@pytest.mark.paths("cuda-auto")
@mesa.each_case(
    # One kernel serves every size, and a tile's cost does not depend on how full it is.
    regression(BF16, (256, 72), tokens=9),
    regression(FP32, (70, 65), tokens=66),
    regression(FP32, (131, 30), tokens=9, reverse=True),
    regression(FP32, (7, 9), **PACKED_VK),
    *(regression(FP32, size, batch=2, tokens=3, backward=False, layout="vk") for size in RAGGED),
)
def test_precise_mesa(case, device):
    call = quickly_solved(case)
    assert_accurate(call.to(device).run(), call.exact(), case.limits)


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32-pool", "bf16-pool"])
@pools.each_case(
    pools.SHORT | {"heads": 1},
    pools.SHORT | {"heads": 1, "key_dim": 50, "value_dim": 30, "layout": "vk"},
    {"heads": 1, "tokens": 90, "offsets": (2, 2, 69, 70, 80, 88)},
    {"heads": 1, "tokens": 90, "offsets": (2, 2, 69, 70, 80, 88), "key_dim": 50, "value_dim": 30},
    ops=("kda", "dplr", "mesa"),
)
def test_pools(case, dtype, device):
    """No guard bands, so that memcheck sees a stray access."""
    plan = pools.Plan(read=(9, 2, -1, 0, 4), write=(9, 8, 1, 0, -1), dtype=dtype)
    for each in (plan, pools.with_stops(case, replace(plan, apart=dtype == BF16))):
        pools.check(case, each, device, lay_out=torch.clone)


def tiled(dtype, dims, **options):
    """Three tiles of keys, so that a pipeline's stages come round again, and two of rows."""
    return attention.Case(dtype, **{"queries": 100, "keys": 270, "heads": 1, "group": 2} | options, dims=dims)


EVERY_FEATURE = {"softcap": 3.0, "alibi": "heads", "window": (150, 9)}
GAPS = {
    "queries": (70, 0, 33),
    "keys": (140, 5, 0),
    "margins": (2, 3),
    "used": (69, 0, 33),
    "used_k": (140, 2, 0),
}
PREFIX = {"queries": (70, 0, 3), "keys": None, "cached": (200, 5, 0), "causal": True}


@pytest.mark.paths("cuda-auto", "cuda-portable")
@attention.each_case(
    # A bound on the splits keeps Hopper's light kernel from these.
    *(tiled(dtype, dims, causal=True, splits=1) for dtype in (BF16, FP16) for dims in attention.WIDTHS),
    *(
        tiled(BF16, dims, dropout=0.1, deterministic=True, splits=1, **EVERY_FEATURE)
        for dims in attention.WIDTHS
    ),
    *(tiled(FP16, dims, softcap=3.0, splits=1, backward=False) for dims in attention.WIDTHS),
    *(
        tiled(BF16, dims, page_size=size, splits=1, **PREFIX)
        for dims, size in zip(attention.WIDTHS, (1, 16, 128, None, 5), strict=True)
    ),
    tiled(BF16, (128, 128), group=3, lse_gradient=True, probabilities=True, **GAPS),
    tiled(BF16, (80, 40), group=1, splits=2),
    tiled(BF16, (64, 64), queries=20, keys=20, heads=140, splits=1),  # more tiles than multiprocessors
    tiled(BF16, (104, 8), queries=17, keys=17, heads=400, group=1, splits=1, backward=False),  # of one step
    # Blocks on Hopper claim these from a counter, since packed tiles differ in cost.
    tiled(BF16, (64, 64), queries=(20, 30), keys=None, heads=70, splits=1),
)
def test_tiled_attention(case, device):
    check_attention(case, device)


PAIRED = tiled(BF16, (128, 8), queries=65, keys=2048, used_k=(400,), group=128, backward=False, splits=1)


@pytest.mark.paths("cuda-auto")
@attention.each_case(
    replace(PAIRED, queries=140),  # more tiles than the GPU has pairs
    # These leave a second block without queries.
    *(
        replace(PAIRED, dtype=dtype, dims=(dim, 8), used=(3,))
        for dtype in (BF16, FP16)
        for dim in (128, 136, 200)
    ),
)
def test_attention_in_pairs_of_blocks(case, device):
    check_attention(case, device)


@pytest.mark.paths("cuda-auto")
@attention.each_case(
    *(
        tiled(dtype, dims, keys=450, causal=True, backward=False)
        for dtype in (BF16, FP16)
        for dims in attention.WIDTHS
    ),
    tiled(BF16, (128, 128), dropout=0.1, backward=False, **EVERY_FEATURE),
    tiled(BF16, (192, 128), page_size=16, **PREFIX),
    attention.decoding(300, 0, 70, group=4, dims=(128, 128), page_size=16),  # in parts
    # With two warpgroups to a tile.
    *(
        tiled(dtype, (8, 8), queries=66, keys=400, heads=200, group=1, softcap=softcap, backward=False)
        for dtype in (BF16, FP16)
        for softcap in (None, 3.0)
    ),
    # In bundles.
    *(
        tiled(dtype, (dim, 8), queries=17, keys=70, heads=heads, group=1, softcap=softcap, backward=False)
        for dtype in (BF16, FP16)
        for dim in (8, 72, 104)
        for heads, softcap in [(670, None), (400, 3.0)]
    ),
)
def test_light_attention(case, device):
    check_attention(case, device)


@pytest.mark.paths("cuda-recurrent")
@attention.each_case(
    *(tiled(dtype, dims, causal=True) for dtype in (BF16, FP16, FP32) for dims in RAGGED),
    tiled(FP32, (30, 50)),
    tiled(FP32, (256, 256), dropout=0.1, deterministic=True, **EVERY_FEATURE | GAPS),
    tiled(FP32, (32, 32), page_size=3, rotary=16, splits=2, **PREFIX),
)
def test_portable_attention(case, device):
    check_attention(case, device)


@pytest.mark.paths("cuda-auto")
@attention.each_case(
    # The light kernel would take pages of 16.
    *(
        attention.decoding(300, 0, 70, dtype=dtype, group=group, dims=dims, page_size=8)
        for dtype, group in [(BF16, 4), (FP16, 16)]
        for dims in attention.WIDTHS
    ),
    attention.decoding(700, queries=2, group=3, rotary=32, interleaved=True, splits=3, **EVERY_FEATURE),
    attention.decoding(90, 3, dims=(80, 40), page_size=1, rotary=80, rows=True, starts=(7, 0), splits=1),
    attention.Case(queries=(1, 0, 3), keys=(300, 9, 0), margins=(1, 2), group=2, causal=True),
)
def test_attention_decoding(case, device):
    check_attention(case, device)


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize(("parts", "dim"), [(2, 128), (11, 256), (3, 50)], ids=["few", "many", "ragged"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=DTYPE_NAMES.get)
def test_merge(dtype, parts, dim, device):
    check_merge(draw_parts((parts, 2, 5, 3, dim), dtype, device))

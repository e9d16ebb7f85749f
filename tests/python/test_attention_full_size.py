"""The benchmark's calls at their full size, checked on one group of heads."""

import pytest
import torch
from benchmarks.attention_workloads import SPEED
from benchmarks.inputs import draw
from harness.attention.calls import POOLS, AttentionCall
from harness.attention.checks import Expected, assert_expected

pytestmark = [pytest.mark.paths("cuda-auto", "cuda-portable"), pytest.mark.usefixtures("release_memory")]

# A training row covers its forward row. The dropout mask of a sample is not that of the whole.
WORKLOADS = {
    workload.name.removesuffix("-train"): workload
    for workload in SPEED
    if workload.device == "cuda" and not workload.dropout
}
BY_KEY_HEAD = ("k", "v", "dk", "dv", *POOLS)


def as_call(workload):
    x = draw(workload)
    tensors = dict(zip(("q", *(POOLS if workload.cached else "kv")), x.pick("q k v"), strict=True))
    options = {name: getattr(workload, name) for name in ("causal", "softcap", "deterministic")}
    options |= {"window": (workload.window, None), "output_lse": True}
    return AttentionCall(tensors, options).with_tensors(
        grad_o=x.output_gradient,
        cu_seqlens=x.cu_seqlens,
        alibi_slopes=x.alibi_slopes,
        lengths=x.cache_lengths,
        page_table=x.page_table,
    )


def sample(tensors, workload, heads):
    """Take these query heads and the last key head, and without a cache only the last row of the batch."""
    rows = slice(None if workload.cached else -1, None)

    def take(name, x):
        if x.is_floating_point():
            return x[heads] if x.ndim == 1 else x[rows, :, slice(-1, None) if name in BY_KEY_HEAD else heads]
        return x

    return {name: take(name, x) for name, x in tensors.items()}


def expected_of_last_group(call, workload):
    """Long rows take gigabytes in float64, so the heads go one at a time."""
    step = workload.group if workload.decoding else 1
    parts = [
        Expected.of(call.with_tensors(**sample(call.tensors, workload, slice(head, head + step))))
        for head in range(workload.heads - workload.group, workload.heads, step)
    ]

    def join(results):
        stacks = {name: [each[name] for each in results] for name in results[0] if name not in POOLS}
        return {name: sum(xs) if name in BY_KEY_HEAD else torch.cat(xs, dim=2) for name, xs in stacks.items()}

    return Expected(join([part.exact for part in parts]), join([part.plain for part in parts]))


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_benchmark_shapes(workload, device):
    call = as_call(workload)
    results = {name: x for name, x in call.run().items() if name not in POOLS}
    assert all(x.isfinite().all() for x in results.values())
    last_group = sample(results, workload, slice(-workload.group, None))
    assert_expected(last_group, expected_of_last_group(call, workload))

"""Inputs for merge_attention, and its check against the definition."""

import math

import torch

import headwater as hw
from harness import accuracy
from harness.attention.checks import LIMITS
from headwater import reference


def draw_parts(shape, dtype, device, empty=0.3):
    """Draw [P, B, T, H, V] outputs and their lses. This share of them is empty, with NaN for an output."""
    torch.manual_seed(0)
    lses = (2 * torch.randn(shape[:4])).masked_fill(torch.rand(shape[:4]) < empty, -math.inf)
    tensors = {
        "outputs": torch.randn(shape).masked_fill(lses.isinf()[..., None], math.nan).to(dtype),
        "lses": lses,
        "grad_o": torch.randn(shape[1:]).bfloat16().float(),
        "grad_lse": torch.randn(shape[1:4]) * math.sqrt(shape[4]),
    }
    return {name: x.to(device) for name, x in tensors.items()}


def run_merge(tensors, merge=None, **options):
    """Return both results, and the gradients from whichever of `grad_o` and `grad_lse` is present."""
    leaves = {name: tensors[name].detach().requires_grad_() for name in ("outputs", "lses")}
    results = dict(zip(("o", "lse"), (merge or hw.merge_attention)(*leaves.values(), **options), strict=True))
    seeds = {results[name]: tensors[f"grad_{name}"] for name in results if f"grad_{name}" in tensors}
    gradients = torch.autograd.grad(
        list(seeds),
        list(leaves.values()),
        [seed.to(result.dtype) for result, seed in seeds.items()],
        materialize_grads=merge is reference.merge_attention,
    )
    results = {name: x.detach() for name, x in results.items()}
    return results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}


def check_merge(tensors, **options):
    """The arithmetic is fp32, so each result is only as coarse as its storage."""
    __tracebackhide__ = True
    results = {name: x.cpu() for name, x in run_merge(tensors, **options).items()}
    dtype = tensors["outputs"].dtype
    wanted = [options.get("out_dtype") or dtype, torch.float32, dtype, torch.float32]
    assert [x.dtype for x in results.values()] == wanted
    exact = run_merge({name: x.cpu().double() for name, x in tensors.items()}, reference.merge_attention)
    empty = exact["lse"] == -math.inf
    assert torch.equal(results["lse"] == -math.inf, empty)
    for each in (results, exact):
        each["lse"] = each["lse"].masked_fill(empty, 0)
    accuracy.assert_accurate(results, exact, lambda result: LIMITS[result.dtype])

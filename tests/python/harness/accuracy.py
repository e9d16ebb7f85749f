"""How results are judged: by relative L2 error against float64, each output and gradient alone."""

import math
from typing import NamedTuple

import pytest
import torch


class Limits(NamedTuple):
    output: float
    gradient: float


FP32 = Limits(2e-5, 1e-4)
MESA_FP32 = Limits(1e-4, 1e-3)
# For bf16 and fp16:
ORDINARY = Limits(0.005, 0.007)
SLOW_DECAY = Limits(0.005, 0.008)  # with a small beta
PARALLEL_KEYS = Limits(0.012, 0.02)
RWKV7_PARALLEL_KEYS = Limits(0.008, 0.02)  # under RWKV-7's decay

# A gradient whose true norm is below this share of dv's is judged against that share.
GRADIENT_FLOOR = 0.01


def relative_error(actual, expected, floor=0.0):
    # Mostly on the CPU, where workers that share a GPU need not wait for their turn on it.
    actual, expected = actual.to(expected.device).double(), expected.double()
    difference = (actual - expected).norm().item()
    size = max(expected.norm().item(), floor)
    if difference == 0:
        return 0.0
    return difference / size if size > 0 else math.inf


def assert_accurate(actual, expected, limits):
    """Compare two dicts of results, in which gradients' names start with "d".

    `limits` holds for all of them, or is a function of the actual tensor.
    """
    __tracebackhide__ = True
    assert {name: x.shape for name, x in actual.items()} == {name: x.shape for name, x in expected.items()}
    floor = GRADIENT_FLOOR * expected["dv"].double().norm().item() if "dv" in expected else 0.0
    lines, failed = [], []
    for name, result in actual.items():
        own = limits(result) if callable(limits) else limits
        is_gradient = name.startswith("d")
        limit = own.gradient if is_gradient else own.output
        error = relative_error(result, expected[name], floor if is_gradient else 0.0)
        line = f"  {name:<16}{error:>10.2e}  limit {limit:g}"
        if not error <= limit:
            failed.append(f"{name} {error:.2e}")
            line += f"  FAILS: {_locate(result, expected[name])}"
        lines.append(line)
    if failed:
        pytest.fail("\n".join([", ".join(failed), *lines]), pytrace=False)


def _locate(actual, expected):
    difference = (actual.double().cpu() - expected.cpu()).abs()
    worst = torch.unravel_index(difference.nan_to_num(math.inf).argmax(), difference.shape)
    index = tuple(int(i) for i in worst)
    return (
        f"{actual[index].item():.4g} for {expected[index].item():.4g} at {list(index)}; "
        f"{int((~difference.isfinite()).sum())} of {list(actual.shape)} not finite"
    )


def bits(tensor):
    """View a tensor as integers, for which NaN equals NaN."""
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(actual, expected):
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    different = [name for name in actual if not torch.equal(bits(actual[name]), bits(expected[name]))]
    assert not different, f"the bits of {different} differ"

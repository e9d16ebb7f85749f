"""How attention's results are judged."""

import math
from functools import lru_cache
from typing import NamedTuple

import pytest
import torch

from harness import accuracy
from harness.attention.calls import POOLS
from harness.attention.cases import make_call
from harness.cases import BF16, FP16, FP32

LIMITS = {BF16: accuracy.Limits(0.004, 0.007), FP16: accuracy.Limits(1e-3, 2e-3), FP32: accuracy.FP32}
# In bf16, the largest error as a multiple of plain PyTorch's.
LARGEST_ERROR_RATIOS = {"o": 2, "dq": 3, "dk": 3, "dv": 3}
_LARGE = 2**21  # elements


class Expected(NamedTuple):
    exact: dict
    plain: dict | None = None  # in bf16
    rotated: bool = False

    @classmethod
    def of(cls, call):
        return cls(call.exact(), call.plain() if call["q"].dtype == BF16 else None, "cos" in call.tensors)

    def map(self, function):
        """Apply a function of a name and a tensor to every result."""

        def mapped(results):
            return results and {name: function(name, x) for name, x in results.items()}

        return self._replace(exact=mapped(self.exact), plain=mapped(self.plain))


@lru_cache(maxsize=4)
def expected_of(case, device):
    """Computed on the device. Small results go to the CPU, where comparing needs no turn on a shared GPU."""
    expected = Expected.of(make_call(case).to(device))
    is_small = sum(x.numel() for x in expected.exact.values()) < _LARGE
    return expected.map(lambda _, x: x.cpu()) if is_small else expected


def assert_expected(results, expected, dtype=None):
    """Hold the results to the limits of `dtype`, which is that of o by default."""
    __tracebackhide__ = True
    dtype, exact = dtype or results["o"].dtype, dict(expected.exact)
    results = {name: x.to(exact["o"].device) for name, x in results.items()}
    assert results.keys() == exact.keys()
    for name in results.keys() & POOLS:
        _assert_cache(name, results.pop(name), exact.pop(name), expected.rotated and name == "cache_k")
    if "lse" in results:
        empty = exact["lse"] == -math.inf
        _assert_empty_rows(results, empty)
        results["lse"], exact["lse"] = (each["lse"].masked_fill(empty, 0) for each in (results, exact))
    accuracy.assert_accurate(results, exact, LIMITS[dtype])
    if expected.plain:
        _assert_largest_errors(results, exact, expected.plain)


def _assert_cache(name, actual, exact, rotated):
    """Rotated keys are rounded once. Any other element is a copy, or untouched."""
    __tracebackhide__ = True
    slack = {"rtol": torch.finfo(actual.dtype).eps, "atol": 1e-6} if rotated else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual.double(), exact, **slack, equal_nan=True, msg=f"{name}: {{}}".format)


def _assert_empty_rows(results, empty):
    __tracebackhide__ = True
    wrong = ((results["lse"] == -math.inf) != empty).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} rows are wrongly empty or not, from {wrong[0].tolist()}"
    for name in results.keys() & {"o", "probabilities", "dq"}:
        assert not results[name][empty].any(), f"{name} is not zero in a row that sees no key"


def _assert_largest_errors(results, exact, plain):
    __tracebackhide__ = True

    def largest(x):
        return x.abs().max().item() if x.numel() else 0.0

    # Where a gradient cancels, plain PyTorch can be exact. As for the L2 error, a share of dv then counts.
    floor = LIMITS[BF16].gradient * accuracy.GRADIENT_FLOOR * largest(exact["dv"]) if "dv" in exact else 0.0
    for name in results.keys() & LARGEST_ERROR_RATIOS:
        ours, theirs = (largest(each[name].double() - exact[name]) for each in (results, plain))
        if not ours <= max(LARGEST_ERROR_RATIOS[name] * theirs, 0.0 if name == "o" else floor):
            pytest.fail(f"{name}'s largest error is {ours:.3g}; plain PyTorch's is {theirs:.3g}", False)


def check(case, device, change=lambda call: call):
    """Hold a case to its limits, after a change that should leave the results as they are."""
    __tracebackhide__ = True
    expected = expected_of(case, device)
    results = change(make_call(case).to(device)).run()
    results = {name: x.to(expected.exact["o"].device) for name, x in results.items()}
    dtypes = {name: FP32 if name in ("lse", "probabilities") else case.dtype for name in results}
    assert {name: x.dtype for name, x in results.items()} == dtypes
    assert_expected(results, expected)
    return results


def check_call(call, function=None):
    """Hold a call that no case describes to its limits."""
    __tracebackhide__ = True
    expected = Expected.of(call)
    results = call.run(function)
    assert_expected(results, expected)
    return results

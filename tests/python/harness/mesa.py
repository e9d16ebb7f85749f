"""Recipes for MesaNet's inputs, and the check of one recipe against a direct solve."""

from dataclasses import dataclass, replace
from functools import lru_cache

import pytest
import torch
from torch.nn.functional import normalize, softplus

import headwater as hw
from harness import accuracy, calls, cases
from harness.cases import BF16, FP32

STATES = ("kk_state", "kv_state")
INITIAL_STATES = tuple(f"initial_{name}" for name in STATES)
STATE_GRADIENTS = tuple(f"grad_{name}" for name in STATES)


class Call(calls.Call):
    """The two matrices of a state go by the names in STATES."""

    def keywords(self):
        state = [self[name] for name in INITIAL_STATES if name in self.tensors]
        return super().keywords() | {"initial_state": hw.MesaState(*state) if state else None}

    def forward(self, function=None):
        outputs = super().forward(function)
        state = outputs.pop("state", ())
        return outputs | dict(zip(STATES, state, strict=False))

    def solved_by(self, **solver):
        return self.with_options(solver=hw.Solver(**solver))

    def report(self):
        return hw.mesa(*(self[name] for name in self.inputs), **self.keywords(), output_report=True)[2]


@dataclass(frozen=True)
class Case(cases.Case):
    op: str = "mesa"
    key_dim: int = 32
    value_dim: int = 24
    lamb_dtype: torch.dtype = FP32

    @property
    def decay_kind(self):
        return "gentle" if self.decay == "ordinary" else self.decay

    @property
    def never_fast(self):
        """Whether a GPU has no kernels with 16-bit operands for it."""
        decodes = self.tokens == 1 and not self.backward
        return self.dtype == FP32 or not 16 <= self.key_dim <= 128 or self.value_dim > 128 or decodes

    @property
    def limits(self):
        if self.dtype == FP32:
            return lambda result: accuracy.MESA_FP32 if result.dtype == FP32 else accuracy.ORDINARY
        return accuracy.ORDINARY if self.keys == "random" else accuracy.PARALLEL_KEYS


def each_case(*cases):
    return pytest.mark.parametrize("case", dict.fromkeys(cases), ids=str)


def in_both_precisions(*cases):
    return [replace(case, dtype=dtype) for case in cases for dtype in (BF16, FP32)]


def _state(case):
    """Draw what a dozen tokens leave, so that key_key is symmetric and has no negative eigenvalue."""
    sequences = case.batch if case.offsets is None else len(case.offsets) - 1
    k = normalize(torch.randn(sequences, case.heads, 12, case.key_dim), dim=-1)
    key_key, key_value = k.mT @ k, k.mT @ torch.randn(*k.shape[:3], case.value_dim)
    return (key_key + key_key.mT) / 2, key_value if case.layout == "kv" else key_value.mT.contiguous()


@lru_cache(maxsize=8)
def make_call(case):
    """Draw the case's inputs on the CPU. They are shared, so copy one before changing it."""
    tokens = cases.make_call(replace(case, op="gated_delta", initial_state=False, backward=False))
    torch.manual_seed(1)
    lamb = 0.25 + softplus(torch.randn(case.heads, case.key_dim))
    call = Call(tokens.tensors | {"lamb": lamb.to(case.lamb_dtype)}, tokens.options, "mesa")
    state = _state(case)
    if case.initial_state:
        call = call.with_tensors(**dict(zip(INITIAL_STATES, state, strict=True)))
    if case.backward and case.final_state:  # key_key's is not symmetric.
        seeds = (torch.randn(x.shape) * 2 / case.key_dim**0.5 for x in state)
        call = call.with_tensors(**dict(zip(STATE_GRADIENTS, seeds, strict=True)))
    return call.with_tensors(grad_o=cases.output_gradient(call)) if case.backward else call


@lru_cache(maxsize=8)
def exact(case):
    return make_call(case).exact()


def check(case, device, change=lambda call: call):
    """Hold a case to its limits, after a change that should leave the results as they are."""
    __tracebackhide__ = True
    call = change(make_call(case).to(device))
    results = call.run()
    dtypes = {"o": case.dtype} | dict.fromkeys(STATES, FP32)
    dtypes |= {f"d{name}": x.dtype for name, x in call.tensors.items()}
    assert {name: x.dtype for name, x in results.items()} == {name: dtypes[name] for name in results}
    accuracy.assert_accurate(results, exact(case), case.limits)
    return results


def check_changed(case, device, change):
    """Hold a case to its limits, after a change that the definition sees too."""
    __tracebackhide__ = True
    call = change(make_call(case).to(device))
    accuracy.assert_accurate(call.run(), call.exact(), case.limits)


def head_of(results, head):
    """Select one head, so that a larger one beside it cannot hide its error."""
    axes = {name: 1 if name.endswith("state") else 2 if x.ndim > 2 else 0 for name, x in results.items()}
    return {name: x.narrow(axes[name], head, 1) for name, x in results.items()}


def conjugate_gradients(call, steps):
    """Return each token's output and relative residual after so many steps, in float64."""
    x = call.map(torch.Tensor.double)
    key_key, key_value = x["initial_kk_state"], x["initial_kv_state"]
    outputs, residuals = [], []
    for q, k, v, g, beta in zip(*(x[name].unbind(1) for name in ("q", "k", "v", "g", "beta")), strict=True):
        decay, write = g.exp()[..., None, None], (beta[..., None] * k)[..., None]
        key_key = decay * key_key + write * k[..., None, :]
        key_value = decay * key_value + write * v[..., None, :]
        system = key_key + x["lamb"].diag_embed()
        start = q / system.diagonal(dim1=-2, dim2=-1) if x["q"].shape[1] == 1 else torch.zeros_like(q)
        solution = start[..., None]
        direction = residual = q[..., None] - system @ solution
        for _ in range(steps):
            image, square = system @ direction, residual.mT @ residual
            length = square / (direction.mT @ image)
            solution, residual = solution + length * direction, residual - length * image
            direction = residual + (residual.mT @ residual) / square * direction
        outputs.append((key_value.mT @ solution)[..., 0])
        residuals.append(residual[..., 0].norm(dim=-1) / q.norm(dim=-1))
    return torch.stack(outputs, dim=1), torch.stack(residuals, dim=1)

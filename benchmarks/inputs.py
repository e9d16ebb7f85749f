"""A workload's tensors."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .workloads import Workload


@dataclass(frozen=True)
class Inputs:
    """q, k, g and beta are raw: no norm or activation has been applied."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor
    dt_bias: Tensor  # flat, as models hold it
    lower_bound: float | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    output_gradient: Tensor | None

    def double(self) -> "Inputs":
        return Inputs(**{name: _double(value) for name, value in vars(self).items()})


def _double(value: Any) -> Any:
    return value.detach().double() if isinstance(value, Tensor) and value.is_floating_point() else value


def draw(workload: Workload) -> Inputs:
    """Standard normal values, and gate parameters as a model starts them: slow channels beside steep ones."""
    torch.manual_seed(0)
    batch, tokens, heads, dim = shape = workload.shape
    with torch.device(workload.device):
        q, k, v, g = (torch.randn(shape, dtype=workload.dtype) for _ in range(4))
        step = torch.empty(heads * dim).uniform_(math.log(0.001), math.log(0.1)).exp()
        offsets = list(itertools.accumulate(workload.lengths, initial=0))
        out_dtype = torch.float32 if workload.op == "gate" else workload.dtype
        inputs = Inputs(
            q,
            k,
            v,
            g,
            beta=torch.randn(batch, tokens, heads, dtype=workload.dtype),
            A_log=torch.empty(heads).uniform_(1, 16).log(),
            dt_bias=step.expm1().log(),  # the inverse of softplus
            lower_bound=workload.lower_bound,
            initial_state=torch.randn(batch, heads, dim, dim) if workload.op == "decode" else None,
            cu_seqlens=torch.tensor(offsets) if len(workload.lengths) > 1 else None,
            output_gradient=torch.randn(shape, dtype=out_dtype) if workload.train else None,
        )
    match workload.values:
        case "no-decay":
            return _constant_gate(inputs, -1e4)
        case "decay-20":  # softplus(20) is 20, and sigmoid(20) is 1.
            return replace(_constant_gate(inputs, 20.0), lower_bound=inputs.lower_bound and -20.0)
        case "slow-decay":
            return replace(_slow_gate(inputs), beta=inputs.beta - 4)
        case "parallel-keys":
            return replace(_slow_gate(inputs), k=k[:, :1] + 0.1 * k, beta=inputs.beta + 5)
        case "ordinary":
            return inputs


def _constant_gate(x: Inputs, raw: float) -> Inputs:
    """The gate stays inside the call, so that the work is that of the ordinary row."""
    return replace(x, g=torch.full_like(x.g, raw), A_log=0 * x.A_log, dt_bias=0 * x.dt_bias)


def _slow_gate(x: Inputs) -> Inputs:
    """Log decays of about -0.001. Far below zero, both softplus and the sigmoid are the exponential."""
    bias = math.log(0.001 / abs(x.lower_bound or 1.0))
    return replace(x, A_log=0 * x.A_log, dt_bias=torch.full_like(x.dt_bias, bias))

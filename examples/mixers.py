"""A layer for each of Headwater's recurrent token mixers.

In each, one call trains, reads a prompt and decodes. `op` is the function that the layer is named after, or
anything with its signature.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, silu, softplus

import headwater as hw

Op = Callable[..., tuple[Tensor, Any]]  # the output, and the op's own kind of state

TAPS = 4  # of the short convolution
RANK = 16  # of RWKV-7's low-rank projections
LEAST_LAMB = 0.25  # keeps MesaNet's systems well conditioned


class Memory(NamedTuple):
    """All that a layer keeps of the text so far. Its size does not grow with the text."""

    recent: Tensor  # the last inputs of the convolution or the token shift
    state: Any  # a tensor, or MesaNet's pair; None before the first token


def recall(x: Tensor, memory: Memory | None, count: int) -> tuple[Tensor, Any]:
    """Return [batch, time, width] inputs behind the `count` that came before them, and the state."""
    recent, state = memory or (x.new_zeros(len(x), count, x.shape[-1]), None)
    return torch.cat([recent, x], dim=1), state


class Convolved(nn.Module):
    """A projection to heads of `dim`, then a short causal convolution. It gives strided views."""

    def __init__(self, width: int, heads: int, dim: int) -> None:
        super().__init__()
        self.dim, channels = dim, heads * dim
        self.linear = nn.Linear(width, channels, bias=False)
        self.convolution = nn.Conv1d(channels, channels, TAPS, groups=channels, bias=False)

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        window, state = recall(self.linear(x), memory, TAPS - 1)
        heads = silu(self.convolution(window.mT)).mT.unflatten(-1, (-1, self.dim))
        return heads, Memory(window[:, 1 - TAPS :], state)


def gate_parameters(heads: int, decays: int) -> tuple[nn.Parameter, nn.Parameter]:
    """Return A_log and dt_bias. Some decays start out remembering a byte or two, and some hundreds."""
    step = torch.empty(decays).uniform_(math.log(0.001), math.log(0.1)).exp()
    return nn.Parameter(torch.empty(heads).uniform_(1, 16).log()), nn.Parameter(step.expm1().log())


class Kda(nn.Module):
    """As in Kimi Linear, less its output gate: a decay for each channel."""

    def __init__(self, width: int, heads: int, op: Op, projections: int = 3) -> None:
        super().__init__()
        self.heads, self.op = heads, op
        self.inputs = Convolved(width, projections * heads, width // heads)
        self.decay = nn.Linear(width, width, bias=False)
        self.beta = nn.Linear(width, heads)
        self.norm = nn.RMSNorm(width // heads, eps=1e-5)
        self.out = nn.Linear(width, width, bias=False)
        self.A_log, self.dt_bias = gate_parameters(heads, width)

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        inputs, (recent, state) = self.inputs(x, memory)
        raw_gate = self.decay(x).unflatten(-1, (self.heads, -1))
        o, state = self.mix(inputs.split(self.heads, dim=2), raw_gate, self.beta(x), state)
        return self.out(self.norm(o.float()).flatten(2)), Memory(recent, state)

    def mix(
        self, inputs: tuple[Tensor, ...], raw_gate: Tensor, beta: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        gate = hw.Gate(self.A_log, self.dt_bias)
        return self.op(
            *inputs, raw_gate, beta, initial_state=state, qk_l2norm=True, gate=gate, beta_activation="sigmoid"
        )


class Dplr(Kda):
    """KDA, but it erases with one key and writes with another, which takes the general rule.

    The transition is (I - beta e e^T) diag(exp g) for a unit erase key e, so it never grows the state.
    """

    def __init__(self, width: int, heads: int, op: Op) -> None:
        super().__init__(width, heads, op, projections=4)

    def mix(
        self, inputs: tuple[Tensor, ...], raw_gate: Tensor, beta: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        *keys, v = inputs
        q, k, erase = (normalize(key.float(), dim=-1) for key in keys)
        g = hw.kda_gate(raw_gate, self.A_log, self.dt_bias)
        rate = beta.float().sigmoid()[..., None]
        q, k, a, b = (x.to(v.dtype) for x in (q, rate * k, -erase * g.exp(), rate * erase))
        return self.op(q, k, v, a, b, g, initial_state=state)


class GatedDelta(nn.Module):
    """As in Qwen3-Next: a decay for each head, two value heads to each key head, and an output gate."""

    def __init__(self, width: int, heads: int, op: Op) -> None:
        super().__init__()
        self.qkv_heads, self.op = (heads // 2, heads // 2, heads), op
        self.inputs = Convolved(width, sum(self.qkv_heads), width // heads)
        self.decay_and_beta = nn.Linear(width, 2 * heads, bias=False)
        self.output_gate = nn.Linear(width, width, bias=False)
        self.norm = nn.RMSNorm(width // heads, eps=1e-5)
        self.out = nn.Linear(width, width, bias=False)
        self.A_log, self.dt_bias = gate_parameters(heads, heads)

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        qkv, (recent, state) = self.inputs(x, memory)
        o, state = self.op(
            *qkv.split(self.qkv_heads, dim=2),
            *self.decay_and_beta(x).chunk(2, dim=-1),
            initial_state=state,
            qk_l2norm=True,
            gate=hw.Gate(self.A_log, self.dt_bias),
            beta_activation="sigmoid",
        )
        return self.out(self.norm(o.float()).flatten(2) * silu(self.output_gate(x))), Memory(recent, state)


class Mesa(nn.Module):
    """MesaNet, less its output gate: each head reads out a ridge regression, and learns its regulariser."""

    def __init__(self, width: int, heads: int, op: Op) -> None:
        super().__init__()
        self.heads, self.op = heads, op
        self.inputs = Convolved(width, 3 * heads, width // heads)
        self.decay_and_beta = nn.Linear(width, 2 * heads, bias=False)
        self.raw_lamb = nn.Parameter(torch.zeros(heads, width // heads))
        self.norm = nn.RMSNorm(width // heads, eps=1e-5)
        self.out = nn.Linear(width, width, bias=False)
        self.A_log, self.dt_bias = gate_parameters(heads, heads)

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        qkv, (recent, state) = self.inputs(x, memory)
        o, state = self.op(
            *qkv.split(self.heads, dim=2),
            *self.decay_and_beta(x).chunk(2, dim=-1),
            LEAST_LAMB + softplus(self.raw_lamb),
            initial_state=state,
            qk_l2norm=True,
            gate=hw.Gate(self.A_log, self.dt_bias),
            beta_activation="sigmoid",
        )
        return self.out(self.norm(o.float()).flatten(2)), Memory(recent, state)


def low_rank(width: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, RANK, bias=False), activation, nn.Linear(RANK, width, bias=False))


class Rwkv7(nn.Module):
    """RWKV-7's time mixing, less the residual from the first layer's values."""

    def __init__(self, width: int, heads: int, op: Op) -> None:
        super().__init__()
        self.heads, self.op = heads, op
        # How much of the token before goes into r, w, k, v, the rate and the output gate.
        self.shift = nn.Parameter(torch.rand(6, 1, 1, width))
        self.r, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.w = low_rank(width, nn.Tanh())
        self.rate = low_rank(width, nn.Identity())
        self.output_gate = low_rank(width, nn.Sigmoid())
        self.w_bias = nn.Parameter(torch.linspace(-6, 1, width // heads).repeat(heads))
        self.rate_bias = nn.Parameter(torch.zeros(width))
        self.removal = nn.Parameter(torch.ones(width))
        self.replacement = nn.Parameter(torch.ones(width))
        self.bonus = nn.Parameter(torch.zeros(heads, width // heads))
        self.norm = nn.GroupNorm(heads, width, eps=64e-5)

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        window, state = recall(x, memory, 1)
        change = window[:, :-1] - x
        xr, xw, xk, xv, x_rate, x_gate = (torch.addcmul(x, change, share) for share in self.shift)
        r, k, v = self.r(xr), self.k(xk), self.v(xv)
        w = -math.exp(-0.5) * (self.w(xw) + self.w_bias).sigmoid()
        rate = (self.rate(x_rate) + self.rate_bias).sigmoid()
        kk, k = k * self.removal, k * (1 + (rate - 1) * self.replacement)

        r, w, k, v, kk, rate = (y.unflatten(-1, (self.heads, -1)) for y in (r, w, k, v, kk, rate))
        k, kk, rate = (y.to(v.dtype) for y in (k, normalize(kk, dim=-1), rate))
        o, state = self.op(r, w, k, v, kk, rate, initial_state=state, low_rank="key_rate")

        bonus = (r * k * self.bonus).sum(-1, keepdim=True) * v
        mixed = self.norm(o.float().flatten(2).flatten(0, 1)).view_as(x) + bonus.flatten(2)
        return self.out(mixed * self.output_gate(x_gate)), Memory(window[:, -1:], state)

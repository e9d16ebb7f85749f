"""The kinds of decay, key and beta that cases are made from."""

import math

import torch
from torch.nn.functional import logsigmoid

from headwater import reference

DECAYS = (0.0, -1e-4, -1.0, -3.0, -5.0, -6.0, -20.0, -100.0, -1e4, -math.inf)


def gate_parameters(heads, key_dim):
    """Draw A_log and dt_bias as a model starts them, with slow channels beside steep ones."""
    a_log = torch.empty(heads).uniform_(1, 16).log()
    dt = torch.empty(heads, key_dim).uniform_(math.log(0.001), math.log(0.1)).exp()
    return a_log, dt.expm1().log()


def log_decay(kind, shape):
    _, tokens, heads, key_dim = shape
    mixed_over = {"channels": (key_dim,), "heads": (heads, 1), "time": (tokens, 1, 1), "everything": shape}
    if kind in mixed_over:
        count = math.prod(mixed_over[kind])
        picks = torch.randperm(max(count, len(DECAYS)))[:count] % len(DECAYS)
        return torch.tensor(DECAYS)[picks].reshape(mixed_over[kind]).expand(shape).contiguous()
    slow = -0.002 * torch.rand(shape)
    match kind:
        case "ordinary":
            return reference.kda_gate(torch.randn(shape), *gate_parameters(heads, key_dim))
        case "mild":  # RWKV-7's range
            return -0.6065 * torch.randn(shape).sigmoid()
        case "logsigmoid":
            return logsigmoid(torch.randn(shape))
        case "gentle":  # as MesaNet's layer starts
            return logsigmoid(torch.randn(shape) + 3)
        case "none-in-odd-heads":
            return log_decay("gentle", shape).index_fill(2, torch.arange(heads)[1::2], 0.0)
        case "slow":
            return slow
        case "spikes":  # A difference of running sums loses the slow decay that follows a steep one.
            return torch.where(torch.rand(shape) < 0.02, -1e4, 50 * slow)
        case "resets":  # Some chunks are mild and some are not.
            return slow.index_fill(1, torch.arange(21, max(tokens, 21), 43), -math.inf)
        case "ramp":  # Crosses, chunk by chunk, whatever threshold a fast path has.
            return -torch.linspace(0, 8, tokens)[:, None, None] * (1 + 100 * slow)
    return torch.full(shape, kind)


def keys(kind, shape):
    batch, tokens, heads, key_dim = shape
    base = torch.randn(batch, 1, heads, key_dim).expand(shape)
    signs = 1 - 2 * (torch.arange(tokens) % 2)[:, None, None]
    match kind:
        case "random":
            return torch.randn(shape)
        case "identical":
            return base.contiguous()
        case "alternating":
            return (base * signs).contiguous()
        case "nearly-parallel":
            return base + 0.1 * torch.randn(shape)
        case "alike-at-times":  # Blocks of 64 tokens with some, all and none of their chunks alike.
            times = torch.arange(tokens)[:, None, None]
            alike = (times % 48 < 16) & (times < 64) | (times // 64 == 1)
            return torch.where(alike, base + 0.1 * torch.randn(shape), torch.randn(shape))
        case "alike-in-one-head":
            alike = torch.arange(heads)[:, None] == heads - 1
            return torch.where(alike, base + 0.1 * torch.randn(shape), torch.randn(shape))
        case "low-rank":
            return torch.randn(batch, tokens, heads, 3) @ torch.randn(3, key_dim)
        case "low-rank-in-odd-heads":
            odd = torch.arange(heads)[:, None] % 2 == 1
            return torch.where(odd, keys("low-rank", shape), torch.randn(shape))
    raise ValueError(kind)


def beta_logits(kind, shape):
    """Draw what a sigmoid turns into beta, or into DPLR's rate."""
    times = torch.arange(shape[1]).reshape(-1, *(1 for _ in shape[2:]))
    heads = torch.arange(shape[2]).reshape(-1, *(1 for _ in shape[3:]))
    means = {
        "ordinary": 0.0,
        "small": -4.0,
        "low": -1.5,
        "high": 2.0,
        "near-max": 5.0,
        # The value heads of a group share their keys, but not whether those keys undo one another's writes.
        "near-max-in-some-heads": torch.where(heads % 3 == 1, 5.0, -4.0),
        "near-max-by-turns": torch.where((times // 16 + heads) % 3 == 0, 5.0, -4.0),
    }
    return torch.randn(shape) + means[kind]

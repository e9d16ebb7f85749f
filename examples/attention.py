"""A softmax attention layer with rotary positions, grouped heads and a sliding window."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import headwater as hw

# The demo trains on this many tokens at a time. A longer text must show the layer no greater distance.
WINDOW = 128


class Past(NamedTuple):
    """The rotated keys and the values of the text so far. Unlike a recurrent state, they grow with it."""

    k: Tensor  # [batch, capacity, heads, dim]
    v: Tensor
    rotary: hw.Rotary  # for every position that there is room for
    length: int

    def with_room_for(self, tokens: int) -> "Past":
        capacity = self.k.shape[1]
        if self.length + tokens <= capacity:
            return self
        k, v = (pad(x, (0, 0, 0, 0, 0, max(capacity, tokens))) for x in (self.k, self.v))
        return Past(k, v, rotary_for(k), self.length)


def rotary_for(k: Tensor) -> hw.Rotary:
    _, positions, _, dim = k.shape
    frequencies = 10000 ** -torch.arange(0, 1, 2 / dim, device=k.device)
    angles = torch.arange(positions, device=k.device)[:, None] * frequencies
    return hw.Rotary(angles.cos(), angles.sin())


def rotate(x: Tensor, rotary: hw.Rotary) -> Tensor:
    """What a call with a cache does by itself, in a form that has a gradient."""
    cos, sin = rotary.cos[:, None], rotary.sin[:, None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


class Attention(nn.Module):
    """Two query heads share each key head. `op` is `hw.attention`, or anything with its signature."""

    def __init__(self, width: int, heads: int, op: Callable[..., Tensor]) -> None:
        super().__init__()
        self.qkv_heads, self.dim, self.op = (heads, heads // 2, heads // 2), width // heads, op
        self.inputs = nn.Linear(width, sum(self.qkv_heads) * self.dim, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, past: Past | None) -> tuple[Tensor, Past]:
        batch, tokens, _ = x.shape
        q, k, v = self.inputs(x).unflatten(-1, (-1, self.dim)).split(self.qkv_heads, dim=2)
        window = (WINDOW - 1, 0)
        if past is None:
            rotary = rotary_for(k)
            past = Past(rotate(k, rotary), v, rotary, length=0)
            o = self.op(rotate(q, rotary), past.k, v, window=window)
        else:
            past = past.with_room_for(tokens)
            cache = hw.KVCache(past.k, past.v, torch.full((batch,), past.length, device=x.device))
            o = self.op(q, k, v, window=window, cache=cache, rotary=past.rotary)
        return self.out(o.flatten(2)), past._replace(length=past.length + tokens)

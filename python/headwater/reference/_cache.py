"""The definition of attention's KV cache, and of the rotary embedding."""

import torch
from torch import Tensor

from headwater._options import KVCache, Rotary
from headwater.reference._common import working_dtype


def append(cache: KVCache, rotary: Rotary | None, sequence: int, k: Tensor, v: Tensor) -> None:
    """Write one sequence's new keys and values, ``[T, HK, dim]``, to the cache."""
    positions = cache.lengths[sequence] + torch.arange(len(k), device=k.device)
    slots = _slots(cache, sequence, positions)
    cache.k[slots] = k if rotary is None else _rotate(k, rotary, positions)
    cache.v[slots] = v


def read(cache: KVCache, sequence: int, appended: int, most: int | None) -> tuple[Tensor, Tensor]:
    """Return one sequence's keys and values, or only the last ``most`` of them."""
    begin = 0 if cache.starts is None else int(cache.starts[sequence])
    end = int(cache.lengths[sequence]) + appended
    if most is not None:
        begin = max(begin, end - most)
    slots = _slots(cache, sequence, torch.arange(begin, end, device=cache.k.device))
    return cache.k[slots], cache.v[slots]


def rotate_queries(cache: KVCache, rotary: Rotary, sequence: int, q: Tensor) -> Tensor:
    """Apply the rotary embedding to one sequence's queries, ``[T, H, K]``."""
    steps = torch.arange(len(q), device=q.device) * int(rotary.advance_queries)
    return _rotate(q, rotary, cache.lengths[sequence] + steps)


def _slots(cache: KVCache, sequence: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first two indices in the cache of each position."""
    row = sequence if cache.rows is None else int(cache.rows[sequence])
    if cache.page_table is None:
        return torch.full_like(positions, row), positions
    page_size = cache.k.shape[1]
    return cache.page_table[row, positions // page_size].long(), positions % page_size


def _rotate(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    dtype = working_dtype(x)
    cos, sin = (table[positions, None].to(dtype) for table in (rotary.cos, rotary.sin))
    pairs = cos.shape[-1]
    if rotary.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated

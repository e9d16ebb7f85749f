"""FlashAttention's call for decoding."""

from typing import Any

import torch
from torch import Tensor

from headwater import KVCache, Rotary, attention
from headwater.compat.flash_attn._arguments import WindowSize, score_options

_OP = "flash_attn_with_kvcache"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """:func:`headwater.attention` with a cache, to which k and v are first appended. Autograd ignores it.

    Without ``cache_seqlens``, the cache is full. The rotary embedding gives all of a sequence's queries the
    position of its first, unless the call is causal or has a window. ``return_softmax_lse`` adds the lse, as
    ``[B, H, Sq]``.
    """
    if cache_seqlens is None:
        if k is not None:
            raise ValueError(f"{_OP}: k is given; expected cache_seqlens with it")
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int64)
    cache = KVCache(k_cache, v_cache, cache_seqlens, block_table, cache_batch_idx, cache_leftpad)

    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if rotary_cos is not None and rotary_sin is not None:
        options["rotary"] = Rotary(
            rotary_cos, rotary_sin, rotary_interleaved, causal or max(window_size) >= 0
        )
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError(f"{_OP}: one of rotary_cos and rotary_sin is None; expected both or neither")

    with torch.no_grad():
        results = attention(
            q, k, v, cache=cache, splits=num_splits or None, output_lse=return_softmax_lse, **options
        )
    return (results[0], results[1].mT.contiguous()) if return_softmax_lse else results

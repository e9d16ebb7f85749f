"""FlashAttention's calls for a dense batch."""

from typing import Any

from torch import Tensor

from headwater import attention
from headwater.compat.flash_attn._arguments import WindowSize, result_options, score_options, unpack


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`headwater.attention` of ``[B, S, H, D]`` tensors.

    With ``return_attn_probs`` it returns ``out``, the lse as ``[B, H, Sq]``, and ``S_dmask``: the
    probabilities as ``[B, H, Sq, Sk]``, negated where dropped, or an empty tensor if there is no dropout.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    results = attention(q, k, v, **options, **result_options(dropout_p, deterministic, return_attn_probs))
    if not return_attn_probs:
        return results
    out, lse, *probabilities = results
    return out, lse.mT.contiguous(), probabilities[0].transpose(1, 2) if probabilities else out.new_empty(0)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`flash_attn_func`, with k and v as ``[B, Sk, 2, HK, D]``."""
    k, v = unpack("flash_attn_kvpacked_func", "kv", kv, "[B, Sk, 2, HK, D]")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`flash_attn_func`, with q, k and v as ``[B, S, 3, H, D]``."""
    q, k, v = unpack("flash_attn_qkvpacked_func", "qkv", qkv, "[B, S, 3, H, D]")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)

"""FLA's calls of DPLR and RWKV-7.

Each returns ``o`` and the final state or None. ``o`` has the query's dtype in the chunked calls, and v's in
the recurrent ones, which unlike FLA's have a gradient. A scale of None is ``K ** -0.5``, for RWKV-7 too.
"""

from typing import Any

import torch
from torch import Tensor

from headwater import dplr, rwkv7
from headwater.compat.fla._arguments import as_dtype, one_dtype, require_hints, require_one_device

Results = tuple[Tensor | None, Tensor | None]


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **hints: object,
) -> Results:
    """``lower_bound`` is a promise about ``gk``, which Headwater does not need."""
    _check_chunked("chunk_dplr_delta_rule", hints, cp_context, lower_bound)
    options = _options(q, scale, initial_state, output_final_state, cu_seqlens)
    o, state = _dplr(q, k, v, a, b, gk, recompute=not disable_recompute, **options)
    return as_dtype(o, q.dtype), state


def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    **hints: object,
) -> Results:
    require_hints("fused_recurrent_dplr_delta_rule", hints)
    options = _options(q, scale, initial_state, output_final_state, cu_seqlens)
    o, state = _dplr(q, k, v, a, b, gk, reverse=reverse, **options)
    return as_dtype(o, v.dtype), state


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **hints: object,
) -> Results:
    """``lower_bound`` is a promise about ``w``, which Headwater does not need."""
    _check_chunked("chunk_rwkv7", hints, cp_context, lower_bound)
    options = _options(r, scale, initial_state, output_final_state, cu_seqlens)
    o, state = _rwkv7(r, w, k, v, a, b, recompute=not disable_recompute, **options)
    return as_dtype(o, r.dtype), state


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    **hints: object,
) -> Results:
    """As in FLA, its defaults for the scale and the final state differ from those of its two siblings."""
    require_hints("fused_recurrent_rwkv7", hints)
    options = _options(r, scale, initial_state, output_final_state, cu_seqlens)
    o, state = _rwkv7(r, w, k, v, a, b, **options)
    return as_dtype(o, v.dtype), state


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    **hints: object,
) -> Results:
    """``kk`` is the removal key, and ``a`` the in-context rate."""
    require_hints("fused_mul_recurrent_rwkv7", hints)
    options = _options(r, scale, initial_state, output_final_state, cu_seqlens)
    o, state = _rwkv7(r, w, k, v, kk, a, low_rank="key_rate", reverse=reverse, **options)
    return as_dtype(o, v.dtype), state


def _check_chunked(op: str, hints: dict[str, object], cp_context: object, lower_bound: float | None) -> None:
    require_hints(op, hints)
    require_one_device(op, cp_context)
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"{op}: `lower_bound` must be negative, but is {lower_bound!r}")


def _options(
    q: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> dict[str, Any]:
    return {
        # The op refuses a head size of 0 by name.
        "scale": max(q.shape[-1], 1) ** -0.5 if scale is None else scale,
        "initial_state": as_dtype(initial_state, torch.float32),
        "output_final_state": output_final_state,
        "cu_seqlens": cu_seqlens,
    }


def _dplr(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor, **options: Any) -> Results:
    q, k, v, a, b = one_dtype(q, k, v, a, b)
    return dplr(q, k, v, a, b, g, **options)


def _rwkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **options: Any) -> Results:
    r, k, v, a, b = one_dtype(r, k, v, a, b)
    return rwkv7(r, w, k, v, a, b, **options)

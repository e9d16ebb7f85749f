"""FLA's calls of MesaNet.

Each returns ``o`` and the two final states side by side. As in FLA, they take ``beta`` and ``lamb`` in
opposite orders. ``max_CG_iteration`` is a cap: a solve stops sooner at the default tolerance.
"""

from typing import Any

import torch
from torch import Tensor

from headwater import Solver, mesa
from headwater.compat.fla._arguments import as_dtype, one_dtype, require_hints

Results = tuple[Tensor, Tensor | None, Tensor | None]


def chunk_mesa_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    h_kk_init: Tensor | None = None,
    h_kv_init: Tensor | None = None,
    output_final_state: bool = False,
    max_CG_iteration: int = 30,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **hints: object,
) -> Results:
    """``o`` has v's dtype."""
    require_hints("chunk_mesa_net", hints)
    o, key_key, key_value = _mesa(
        (q, k, v, g, beta, lamb),
        h_kk_init,
        h_kv_init,
        max_CG_iteration,
        output_final_state=output_final_state,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
    )
    return o.to(v.dtype), key_key, key_value


def mesa_net_decoding_one_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    prev_h_kk: Tensor | None,
    prev_h_kv: Tensor | None,
    max_CG_iteration: int = 30,
) -> Results:
    """The tensors have no time axis, and ``o`` has q's dtype. The given states are not modified."""
    token = (x.unsqueeze(1) for x in (q, k, v, g, beta))
    o, key_key, key_value = _mesa((*token, lamb), prev_h_kk, prev_h_kv, max_CG_iteration)
    return o.squeeze(1).to(q.dtype), key_key, key_value


def _mesa(
    inputs: tuple[Tensor, ...], key_key: Tensor | None, key_value: Tensor | None, steps: int, **options: Any
) -> Results:
    q, k, v = one_dtype(*inputs[:3])
    g, beta, lamb = inputs[3:]
    initial_state = _pair(as_dtype(key_key, torch.float32), as_dtype(key_value, torch.float32), k, v)
    o, state = mesa(q, k, v, g, beta, lamb, initial_state=initial_state, solver=Solver(steps), **options)
    return (o, None, None) if state is None else (o, *state)


def _pair(
    key_key: Tensor | None, key_value: Tensor | None, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Zeros stand in for a state that is missing alone."""
    if key_value is None:
        return None if key_key is None else (key_key, _zeros_beside(key_key, v))
    return _zeros_beside(key_value, k) if key_key is None else key_key, key_value


def _zeros_beside(state: Tensor, values: Tensor) -> Tensor:
    return state.new_zeros(*state.shape[:-1], values.shape[-1])
